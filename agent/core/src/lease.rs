//! The agent's side of the [heartbeat protocol](wireup_protocol::heartbeat): the agent runs only
//! while the launcher's failure detector echoes its heartbeats.

use std::{
    collections::BTreeSet,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use wireup_protocol::{
    heartbeat::{HeartbeatMessage, heartbeat_interval, lease_duration},
    host::AgentEvent,
};
use wireup_types::NodeId;

use crate::{
    context::Context,
    error::{AgentError, Result},
    interface::Output,
    timers::{Timer, TimerId},
};

/// The lease has two limits. The agent exits when it has *run* for the lease duration without an
/// echo. In a job that outlives the loss of a node, the ranks are also stopped when that much
/// *wall-clock* time has passed: an agent that resumes after a stall cannot know whether the whole
/// job was suspended, or has continued without it.
#[derive(Debug)]
pub(crate) struct Lease {
    /// Each heartbeat carries the wall-clock time since this instant.
    epoch: Instant,
    /// The running time of the last echo.
    last_echo: Instant,
    /// The wall-clock time until which the ranks may run. `None` if a loss ends the job.
    valid_until: Option<Instant>,
    is_valid: bool,
    /// The running time since which some call has been overdue at every heartbeat.
    overdue_since: Option<Instant>,
    expiry_timer: Option<TimerId>,
}

impl Lease {
    /// The first heartbeat opens the link to the launcher. A job that keeps going learns of losses
    /// over that link, so it sends the heartbeat at once. Any other job first has one interval in which
    /// to connect its nodes to each other.
    pub fn start(context: &mut Context, keep_going: bool) -> Self {
        let (epoch, duration) =
            (context.timers.wall_time(), lease_duration(context.loss_timeout()));
        let mut lease = Self {
            epoch,
            last_echo: context.timers.now(),
            valid_until: keep_going.then_some(epoch + duration),
            is_valid: true,
            overdue_since: None,
            expiry_timer: None,
        };
        let delay =
            if keep_going { Duration::ZERO } else { heartbeat_interval(context.node_timeout()) };
        context.timers.start(delay, Timer::Heartbeat);
        lease.update_validity(context);
        lease
    }

    /// `overdue_nodes` are the nodes without which a call whose timeout has passed cannot end.
    pub fn send_heartbeat(
        &mut self,
        context: &mut Context,
        overdue_nodes: &BTreeSet<NodeId>,
    ) -> Result<()> {
        let (now, node_timeout) = (context.timers.now(), context.node_timeout());
        context.timers.start(heartbeat_interval(node_timeout), Timer::Heartbeat);
        let sent_at = context.timers.wall_time() - self.epoch;
        context.emit(Output::SendToDetector(HeartbeatMessage::Heartbeat(sent_at)));
        if overdue_nodes.is_empty() {
            self.overdue_since = None;
            return Ok(());
        }
        context.emit(Output::SendToDetector(HeartbeatMessage::Overdue(to_ranges(overdue_nodes))));
        // Only the detector can end such a call, so its silence blocks the call too.
        let blocked_since = self.last_echo.max(*self.overdue_since.get_or_insert(now));
        match now - blocked_since >= node_timeout {
            true => Err(AgentError::LeaseExpired(now - self.last_echo)),
            false => Ok(()),
        }
    }

    /// Extends the lease. The ranks' limit counts from when the echoed heartbeat was sent.
    pub fn handle_echo(&mut self, context: &mut Context, sent_at: Duration) {
        self.last_echo = context.timers.now();
        if let Some(valid_until) = &mut self.valid_until {
            let duration = lease_duration(context.loss_timeout());
            *valid_until = (self.epoch + sent_at + duration).max(*valid_until);
        }
        self.update_validity(context);
    }

    pub fn handle_timeout(&mut self, context: &mut Context) -> Result<()> {
        let duration = lease_duration(context.loss_timeout());
        if self.last_echo + duration <= context.timers.now() {
            return Err(AgentError::LeaseExpired(duration));
        }
        self.update_validity(context);
        Ok(())
    }

    /// Tells the host if the ranks must stop or may continue, and starts the timer for the earlier
    /// of the two limits. Call it after a stall.
    pub fn update_validity(&mut self, context: &mut Context) {
        let wall_time = context.timers.wall_time();
        let validity = self.valid_until.map_or(Duration::MAX, |limit| limit - wall_time);
        if self.is_valid == validity.is_zero() {
            self.is_valid = !self.is_valid;
            context.send_to_host(AgentEvent::LeaseValid(self.is_valid));
        }
        let expiry = self.last_echo + lease_duration(context.loss_timeout());
        let remaining = expiry - context.timers.now();
        let delay = if self.is_valid { remaining.min(validity) } else { remaining };
        let timer = context.timers.start(delay, Timer::Lease);
        context.timers.cancel(self.expiry_timer.replace(timer));
    }
}

pub(crate) fn to_ranges(nodes: &BTreeSet<NodeId>) -> Vec<RangeInclusive<NodeId>> {
    let nodes: Vec<NodeId> = nodes.iter().copied().collect();
    let runs = nodes.chunk_by(|node, next| node.0 + 1 == next.0);
    runs.map(|run| run[0]..=run[run.len() - 1]).collect()
}
