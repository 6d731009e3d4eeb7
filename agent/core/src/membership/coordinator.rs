//! Drives the failure detector and the deadlock detector on the lowest live node.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use wireup_protocol::{
    deadlock::PendingCalls,
    deadlock_detector::DeadlockDetector,
    failure_detector::{DetectorOutput, EvictionReason, FailureDetector},
    heartbeat::{DetectorMessage, HeartbeatMessage},
    membership::{MembershipMessage, RankActivity},
};
use wireup_types::NodeId;

use crate::context::Context;

/// Each `now` is a running time of the membership protocol. The failure detector has a running
/// clock of its own, and gets the wall-clock time.
pub(super) struct Coordinator {
    failure_detector: FailureDetector,
    deadlock_detector: DeadlockDetector,
    /// The running time and the content of each watched node's last heartbeat.
    heartbeats: BTreeMap<NodeId, (Instant, RankActivity)>,
    /// The number of watched nodes that may have a rank that is not stopped.
    active_count: usize,
    /// The number of watched nodes whose ranks are stopped.
    stopped_count: usize,
}

impl Coordinator {
    pub fn new(context: &Context, now: Instant, nodes: impl Iterator<Item = NodeId>) -> Self {
        let wall_time = context.timers.wall_time();
        let mut failure_detector =
            FailureDetector::new(context.node_timeout(), context.loss_timeout(), wall_time);
        let heartbeats: BTreeMap<_, _> =
            nodes.map(|node| (node, (now, RankActivity::Running))).collect();
        heartbeats.keys().for_each(|&node| failure_detector.watch_node(wall_time, node));
        Self {
            failure_detector,
            deadlock_detector: DeadlockDetector::default(),
            active_count: heartbeats.len(),
            stopped_count: 0,
            heartbeats,
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.failure_detector.poll_timeout()
    }

    pub fn handle_timeout(&mut self, context: &Context) {
        self.failure_detector.handle_timeout(context.timers.wall_time());
    }

    pub fn handle_heartbeat(
        &mut self,
        context: &Context,
        now: Instant,
        sender: NodeId,
        activity: RankActivity,
    ) {
        let Some(entry) = self.heartbeats.get_mut(&sender) else { return };
        let (_, previous) = std::mem::replace(entry, (now, activity));
        self.add_to_counts(previous, -1);
        self.add_to_counts(activity, 1);
        if activity == RankActivity::Idle {
            self.deadlock_detector.handle_idle(sender);
        }
        self.handle_report(context, sender, HeartbeatMessage::Heartbeat(Duration::ZERO));
    }

    fn add_to_counts(&mut self, activity: RankActivity, change: isize) {
        let count = match activity {
            RankActivity::Running | RankActivity::Idle => &mut self.active_count,
            RankActivity::Stopped => &mut self.stopped_count,
            RankActivity::Ended => return,
        };
        *count = count.strict_add_signed(change);
    }

    pub fn handle_report(&mut self, context: &Context, sender: NodeId, report: HeartbeatMessage) {
        self.failure_detector.handle_message(context.timers.wall_time(), sender, report);
    }

    /// Stops watching a node that is excluded, or has shut down.
    pub fn remove_node(&mut self, context: &Context, node: NodeId) {
        if let Some((_, activity)) = self.heartbeats.remove(&node) {
            self.add_to_counts(activity, -1);
            self.failure_detector.remove_node(context.timers.wall_time(), node);
            self.deadlock_detector.remove_node(node);
        }
    }

    /// The nodes that have sent a heartbeat within half of the node timeout, with their ranks' state.
    pub fn responsive_nodes(
        &self,
        context: &Context,
        now: Instant,
    ) -> impl Iterator<Item = (NodeId, RankActivity)> + use<'_> {
        let max_silence = context.node_timeout() / 2;
        let responsive = self.heartbeats.iter().filter(move |(_, last)| now - last.0 < max_silence);
        responsive.map(|(&node, &(_, activity))| (node, activity))
    }

    /// Shows `text` to the user, through a node whose host still forwards output.
    pub fn send_notice(&self, context: &mut Context, now: Instant, text: String) {
        let mut nodes = self.responsive_nodes(context, now);
        let node = nodes.find(|&(_, activity)| activity != RankActivity::Ended);
        let node = node.map_or(context.local_node(), |(node, _)| node);
        context.send_membership(node, MembershipMessage::Notice(text));
    }

    /// Performs the failure detector's outputs up to its next eviction. Returns the evicted node
    /// and the reason.
    pub fn poll_eviction(
        &mut self,
        context: &mut Context,
        now: Instant,
    ) -> Option<(NodeId, String)> {
        loop {
            match self.failure_detector.poll_output()? {
                DetectorOutput::Send(node, DetectorMessage::Echo(_)) => {
                    let is_suspended = self.active_count == 0 && self.stopped_count > 0;
                    context.send_membership(node, MembershipMessage::Echo { is_suspended });
                }
                // A loss takes effect when a quorum has accepted it.
                DetectorOutput::Send(_, DetectorMessage::NodeLost(_))
                | DetectorOutput::Disconnect(_) => {}
                DetectorOutput::ReportSilence(node, is_silent) => {
                    self.send_notice(context, now, format_silence(context, node, is_silent));
                }
                DetectorOutput::Evict(node, reason) => {
                    return Some((node, format_eviction_reason(context, reason)));
                }
            }
        }
    }

    pub fn check_for_deadlock(&mut self, context: &mut Context) {
        let nodes = self.heartbeats.iter();
        let nodes = nodes.map(|(&node, &(_, activity))| (node, activity != RankActivity::Ended));
        if self.deadlock_detector.is_suspicious() && self.deadlock_detector.start_query(nodes) {
            self.broadcast(context, || MembershipMessage::QueryPendingCalls);
        }
    }

    pub fn handle_pending_calls(
        &mut self,
        context: &mut Context,
        now: Instant,
        sender: NodeId,
        calls: PendingCalls,
    ) {
        let Some(deadlock) = self.deadlock_detector.handle_answer(sender, calls) else { return };
        self.send_notice(context, now, deadlock.format(context.jobs.known()));
        if let Some(class) = deadlock.failing_calls {
            self.broadcast(context, || MembershipMessage::BreakDeadlock(class));
        }
    }

    pub fn send_departures(&self, context: &mut Context, nodes: BTreeSet<NodeId>) {
        if !nodes.is_empty() {
            self.broadcast(context, || MembershipMessage::Departed(nodes.clone()));
        }
    }

    fn broadcast(&self, context: &mut Context, create_message: impl Fn() -> MembershipMessage) {
        self.heartbeats.keys().for_each(|&node| context.send_membership(node, create_message()));
    }
}

pub(super) fn format_silence(context: &Context, node: NodeId, is_silent: bool) -> String {
    let hostname = context.jobs.hostname(node);
    match is_silent {
        true => format!(
            "{hostname} has not responded for {:?}; the job waits for up to {:?}, see \
             WIREUP_NODE_TIMEOUT",
            context.node_timeout(),
            context.loss_timeout()
        ),
        false => format!("{hostname} is responding again"),
    }
}

pub(super) fn format_eviction_reason(context: &Context, reason: EvictionReason) -> String {
    match reason {
        EvictionReason::HeartbeatTimeout(timeout) => {
            format!("it has not responded for {timeout:?}; see WIREUP_NODE_TIMEOUT")
        }
        EvictionReason::BlocksTimedOutCall(timeout) => format!(
            "it has not responded for {timeout:?}, and blocks a call whose PMIX_TIMEOUT has \
             passed; see WIREUP_NODE_TIMEOUT"
        ),
        EvictionReason::PeerUnreachable(peer) => format!(
            "the link between it and {} delivers no data; check the firewall and the MTU between \
             the two hosts",
            context.jobs.hostname(peer)
        ),
    }
}
