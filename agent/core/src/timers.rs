//! The agent's timers, in one queue that is ordered by deadline. They run on a [`RunningClock`], so
//! that no call times out and no peer is reported silent because this process was stopped.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use wireup_collectives::{Flood, OperationId};
use wireup_types::{NodeId, RunningClock};

use crate::interface::ClientId;

/// A call that waits for its collective to open: the collective, the caller, and a serial number that
/// orders the caller's calls.
pub(crate) type QueuedCallKey = (OperationId, ClientId, u64);

/// What happens when a timer expires.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Timer {
    /// A collective is announced to its other nodes, or times out.
    Collective(OperationId, Flood),
    /// A call times out before its collective has opened.
    QueuedCall(QueuedCallKey),
    /// The construct by name with this ID stops waiting.
    Bootstrap(u64),
    /// The direct-modex query of this node with this ID stops waiting.
    Dmodex(NodeId, u64),
    /// A rank whose keys are awaited is checked for collectives that block it.
    DmodexOwner(ClientId),
    /// A lookup's `PMIX_TIMEOUT` expires at the primary.
    Lookup,
    /// A failure ends the local lookup with this ID.
    LookupAbort(u64),
    /// A status query stops waiting for ranks or nodes.
    Status,
    /// The host has not reported the exit of a rank that closed its connection.
    ExitReport(ClientId),
    /// The ranks have the result of a modex, so its blocks can be added to the store's directory.
    IndexBlockArray,
    /// The next heartbeat is due.
    Heartbeat,
    /// The lease may have expired.
    Lease,
    /// A call may have timed out while other nodes are still starting.
    Startup,
    /// Ranks stop waiting for the other nodes' addresses.
    ConnectionHold,
    /// The next step of the shutdown is due.
    Shutdown,
}

impl Timer {
    fn is_periodic(self) -> bool {
        matches!(self, Self::Heartbeat | Self::Lease | Self::Startup)
    }
}

/// Identifies a timer. IDs are ordered by deadline, and then by creation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TimerId {
    deadline: Instant,
    sequence: u64,
}

/// The pending timers and the current time.
#[derive(Debug)]
pub(crate) struct Timers {
    clock: RunningClock,
    /// The job is suspended, so the clock does not advance.
    is_paused: bool,
    next_sequence: u64,
    queue: BTreeMap<TimerId, Timer>,
}

impl Timers {
    /// Longer delays are cut to this, so that adding one to the time cannot overflow.
    const MAX_DELAY: Duration = Duration::from_secs(1 << 32);

    pub fn new(now: Instant, node_timeout: Duration) -> Self {
        let clock = RunningClock::new(now, node_timeout);
        Self { clock, is_paused: false, next_sequence: 0, queue: BTreeMap::new() }
    }

    /// The running time of the input that is being handled.
    pub fn now(&self) -> Instant {
        self.clock.running_time()
    }

    /// The wall-clock time of that input.
    pub fn wall_time(&self) -> Instant {
        self.clock.wall_time()
    }

    /// Advances to the wall-clock time `now`. Returns whether some of the time did not count.
    #[inline]
    pub fn set_now(&mut self, now: Instant) -> bool {
        if self.is_paused {
            self.clock.skip_to(now);
            return true;
        }
        self.clock.advance(now)
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    pub fn start(&mut self, delay: Duration, timer: Timer) -> TimerId {
        self.next_sequence += 1;
        let deadline = self.now() + delay.min(Self::MAX_DELAY);
        let id = TimerId { deadline, sequence: self.next_sequence };
        self.queue.insert(id, timer);
        id
    }

    /// Cancels a timer. Does nothing for `None` or for a timer that has expired.
    pub fn cancel(&mut self, id: Option<TimerId>) {
        if let Some(id) = id {
            self.queue.remove(&id);
        }
    }

    pub fn has_expired(&self, id: Option<TimerId>) -> bool {
        id.is_some_and(|id| id.deadline <= self.now())
    }

    pub fn remaining_time(&self, id: TimerId) -> Duration {
        id.deadline.saturating_duration_since(self.now())
    }

    /// Returns the wall-clock time at which the agent must next run.
    pub fn next_deadline(&self) -> Option<Instant> {
        let id =
            self.queue.keys().next().filter(|id| !self.is_paused || id.deadline <= self.now())?;
        Some(self.clock.get_wake_time(id.deadline))
    }

    pub fn pop_expired(&mut self) -> Option<Timer> {
        let now = self.now();
        let entry = self.queue.first_entry().filter(|entry| entry.key().deadline <= now)?;
        Some(entry.remove())
    }

    /// Whether a timer is pending whose expiry is certain to complete or advance a call.
    pub fn has_call_timers(&self) -> bool {
        self.queue
            .values()
            .any(|timer| !timer.is_periodic() && !matches!(timer, Timer::DmodexOwner(_)))
    }

    /// Counts the timers that belong to calls. The others run for as long as the agent does.
    pub fn retained_count(&self) -> usize {
        self.queue.values().filter(|timer| !timer.is_periodic()).count()
    }
}
