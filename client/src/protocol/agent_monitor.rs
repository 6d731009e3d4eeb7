//! Bounds a call with `PMIX_TIMEOUT` that a stalled process blocks.
//!
//! Agents enforce the timeouts of collectives, Gets and lookups. While such a call waits, the rank
//! therefore pings its agent, which is lost once the timeout has passed and a ping has had no response
//! for the node timeout. No other process depends on the result of any other call, so the rank ends
//! that itself.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use wireup_protocol::{
    client::{ClientRequest, RequestId},
    collective::{Digest, Signature},
};
use wireup_types::RunningClock;

/// Limits the rate of pings, since a thread checks each time that it wakes.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Identifies a call by the message that ends it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum CallId {
    Request(RequestId),
    Invitation(Digest),
    /// An abort must take effect at once, and nothing ends the call.
    Abort,
}

impl CallId {
    pub fn of_invitation(signature: &Signature) -> Self {
        Self::Invitation(Digest::of(signature))
    }
}

pub struct AgentMonitor {
    node_timeout: Duration,
    calls: HashMap<CallId, TimedCall>,
    clock: Option<RunningClock>,
    /// The running time at which the unanswered ping was sent.
    ping_time: Option<Instant>,
    /// The running time since which the pipe to the agent has been full.
    full_pipe_time: Option<Instant>,
    /// The shortest timeout of the calls that wait behind the full pipe, and the running time at which
    /// it was first seen.
    unsent_call: Option<(Duration, Instant)>,
}

struct TimedCall {
    timeout: Duration,
    /// The running time of the first check that saw the call. Starting a call thus reads no clock.
    start_time: Option<Instant>,
    is_ended_by_rank: bool,
}

impl TimedCall {
    fn is_overdue(&self, now: Instant) -> bool {
        self.start_time.is_some_and(|start_time| now - start_time >= self.timeout)
    }
}

/// What the rank does after [`AgentMonitor::handle_tick`].
#[derive(Debug, PartialEq, Eq)]
pub enum MonitorAction {
    SendPing,
    /// Fail these requests with `PMIX_ERR_TIMEOUT`.
    Expire(Vec<RequestId>),
    /// Close the connection. The agent has not responded for this long.
    Disconnect(Duration),
}

impl AgentMonitor {
    pub fn new(node_timeout: Duration) -> Self {
        Self {
            node_timeout,
            calls: HashMap::default(),
            clock: None,
            ping_time: None,
            full_pipe_time: None,
            unsent_call: None,
        }
    }

    /// Records `request`, if it has a timeout that the agent enforces.
    #[inline]
    pub fn add_call(&mut self, request: &ClientRequest) {
        let (id, timeout) = match (request, request.get_timeout()) {
            (ClientRequest::Abort(..), _) => (CallId::Abort, Duration::ZERO),
            (_, None) => return,
            (ClientRequest::Invitation(signature, _), Some(timeout)) => {
                (CallId::of_invitation(signature), timeout)
            }
            (_, Some(timeout)) => {
                (CallId::Request(request.get_id().expect("such a call has a response")), timeout)
            }
        };
        self.calls.insert(id, TimedCall { timeout, start_time: None, is_ended_by_rank: false });
    }

    /// Makes request `id` expire after `timeout`.
    pub fn set_timeout(&mut self, id: RequestId, timeout: Duration) {
        let call = TimedCall { timeout, start_time: None, is_ended_by_rank: true };
        self.calls.insert(CallId::Request(id), call);
    }

    #[inline]
    pub fn remove_call(&mut self, id: CallId) {
        if !self.calls.is_empty() {
            self.calls.remove(&id);
        }
    }

    pub fn handle_ping_response(&mut self) {
        self.ping_time = None;
    }

    /// Call this at least once a second while a call waits, after handling the agent's messages.
    pub fn handle_tick(&mut self, now: Instant) -> Option<MonitorAction> {
        if self.clock.is_some_and(|clock| now < clock.wall_time() + MIN_CHECK_INTERVAL) {
            return None;
        }
        let now = self.advance_clock(now);
        let expired =
            self.calls.extract_if(|_, call| call.is_ended_by_rank && call.is_overdue(now));
        let expired = Vec::from_iter(expired.filter_map(|(id, _)| match id {
            CallId::Request(id) => Some(id),
            _ => None,
        }));
        if !expired.is_empty() {
            return Some(MonitorAction::Expire(expired));
        }
        let Some(ping_time) = self.ping_time else {
            self.ping_time = (!self.calls.is_empty()).then_some(now);
            return self.ping_time.map(|_| MonitorAction::SendPing);
        };
        let silence = now - ping_time;
        (silence >= self.node_timeout && self.has_overdue_call(now))
            .then_some(MonitorAction::Disconnect(silence))
    }

    /// Call this each time that a send has timed out waiting for space in the pipe. `is_first` is false
    /// if no byte has been sent since the last call. `unsent_timeout` is the shortest timeout of the
    /// calls that the agent has not been sent. Returns the agent's silence if the agent is lost.
    pub fn handle_full_pipe(
        &mut self,
        now: Instant,
        is_first: bool,
        unsent_timeout: Option<Duration>,
    ) -> Option<Duration> {
        let now = self.advance_clock(now);
        self.full_pipe_time.take_if(|_| is_first);
        self.unsent_call.take_if(|(timeout, _)| is_first || Some(*timeout) != unsent_timeout);
        let silence = now - *self.full_pipe_time.get_or_insert(now);
        let is_unsent_overdue = unsent_timeout.is_some_and(|timeout| {
            now - self.unsent_call.get_or_insert((timeout, now)).1 >= timeout
        });
        (silence >= self.node_timeout && (is_unsent_overdue || self.has_overdue_call(now)))
            .then_some(silence)
    }

    /// Returns the running time.
    fn advance_clock(&mut self, now: Instant) -> Instant {
        let clock = self.clock.get_or_insert_with(|| RunningClock::new(now, Duration::MAX));
        clock.advance(now);
        let now = clock.running_time();
        self.calls.values_mut().for_each(|call| _ = call.start_time.get_or_insert(now));
        now
    }

    fn has_overdue_call(&self, now: Instant) -> bool {
        self.calls.values().any(|call| call.is_overdue(now))
    }
}

#[cfg(test)]
mod tests {
    use wireup_protocol::collective::Contribution;

    use super::{MonitorAction::*, *};

    const SECOND: Duration = Duration::from_secs(1);

    fn create_monitor(timeout: Option<Duration>) -> AgentMonitor {
        let mut monitor = AgentMonitor::new(10 * SECOND);
        let contribution = Contribution { timeout, ..Contribution::default() };
        let request = ClientRequest::ConstructByName(RequestId(1), "g".into(), None, contribution);
        monitor.add_call(&request);
        monitor
    }

    /// Checks at each of `seconds`, and returns the first two actions with their times.
    fn list_actions(
        monitor: &mut AgentMonitor,
        seconds: impl Iterator<Item = u32>,
    ) -> Vec<(u32, MonitorAction)> {
        let start = Instant::now();
        let check = |second| Some((second, monitor.handle_tick(start + second * SECOND)?));
        seconds.filter_map(check).take(2).collect()
    }

    #[test]
    fn handle_tick_disconnects_after_both_the_call_timeout_and_the_node_timeout() {
        for (timeout, expected) in [(3, 10), (25, 25)] {
            let actions = list_actions(&mut create_monitor(Some(timeout * SECOND)), 0..100);
            assert_eq!(actions, [(0, SendPing), (expected, Disconnect(expected * SECOND))]);
        }
    }

    #[test]
    fn handle_tick_excludes_a_stall_of_the_rank() {
        let actions = list_actions(&mut create_monitor(Some(SECOND)), (0..1).chain(500..600));
        assert_eq!(actions, [(0, SendPing), (508, Disconnect(10 * SECOND))]);
    }

    #[test]
    fn handle_tick_ignores_an_untimed_or_completed_call() {
        assert_eq!(list_actions(&mut create_monitor(None), 0..100), []);
        let mut monitor = create_monitor(Some(SECOND));
        monitor.remove_call(CallId::Request(RequestId(1)));
        assert_eq!(list_actions(&mut monitor, 0..100), []);
    }

    #[test]
    fn handle_tick_keeps_an_agent_that_responds() {
        let (mut monitor, start) = (create_monitor(Some(SECOND)), Instant::now());
        for second in 0..100 {
            assert_eq!(monitor.handle_tick(start + second * SECOND), Some(SendPing));
            monitor.handle_ping_response();
        }
    }

    #[test]
    fn handle_tick_expires_a_request_that_the_rank_ends() {
        let mut monitor = create_monitor(None);
        monitor.set_timeout(RequestId(1), 3 * SECOND);
        assert_eq!(
            list_actions(&mut monitor, 0..100),
            [(0, SendPing), (3, Expire(vec![RequestId(1)]))]
        );
    }

    #[test]
    fn handle_full_pipe_measures_the_silence_from_the_last_progress() {
        let (mut monitor, start) = (create_monitor(Some(SECOND)), Instant::now());
        let mut is_lost =
            |second| monitor.handle_full_pipe(start + second * SECOND, second == 5, None).is_some();
        assert_eq!((0..100).find(|&second| is_lost(second)), Some(15));
    }

    #[test]
    fn handle_full_pipe_times_an_unsent_call_from_its_start() {
        for (timeout, expected) in [(None, None), (Some(30 * SECOND), Some(50))] {
            let (mut monitor, start) = (create_monitor(None), Instant::now());
            let mut is_lost = |second| {
                let timeout = timeout.filter(|_| second >= 20);
                monitor.handle_full_pipe(start + second * SECOND, second == 0, timeout).is_some()
            };
            assert_eq!((0..100).find(|&second| is_lost(second)), expected);
        }
    }
}
