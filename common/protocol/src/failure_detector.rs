//! The coordinating side of [`crate::heartbeat`], with no I/O, clock or thread.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use wireup_types::{NodeId, RunningClock};

use crate::heartbeat::{DetectorMessage, HeartbeatMessage, heartbeat_interval};

/// Decides which nodes leave the job, and renews the leases of the others.
///
/// Pass it each message with [`handle_message`](Self::handle_message). Call
/// [`handle_timeout`](Self::handle_timeout) at the time that [`poll_timeout`](Self::poll_timeout)
/// returns, after the messages that have arrived by then. After each call, drain
/// [`poll_output`](Self::poll_output).
///
/// Losing a node takes two steps. The detector outputs [`DetectorOutput::Evict`]; once the node's
/// ranks have been stopped, the caller calls [`remove_node`](Self::remove_node).
#[derive(Debug)]
pub struct FailureDetector {
    node_timeout: Duration,
    loss_timeout: Duration,
    /// Deadlines use running time, so that they do not expire while the launcher is stopped or
    /// starved of CPU and cannot receive heartbeats.
    clock: RunningClock,
    /// The running time of the next check for overdue heartbeats.
    next_check: Instant,
    /// The watched nodes that have sent no heartbeat for the node timeout.
    silent_nodes: BTreeSet<NodeId>,
    /// The watched nodes whose first heartbeat has taken the node timeout. They are reported only after
    /// twice that time, but may already be evicted for a timed-out call.
    slow_starting_nodes: BTreeSet<NodeId>,
    /// By reporter and peer, the running time at which each link was reported as down.
    down_links: BTreeMap<(NodeId, NodeId), Instant>,
    watched_nodes: BTreeMap<NodeId, WatchedNode>,
    /// The nodes that have sent a heartbeat. The agent opens the link, so no other can be reached.
    connected_nodes: BTreeSet<NodeId>,
    lost_nodes: BTreeSet<NodeId>,
    outputs: VecDeque<DetectorOutput>,
}

#[derive(Debug)]
struct WatchedNode {
    /// The running time from which the node's silence counts.
    last_heartbeat: Instant,
    /// How many other nodes were evicted because they had no link to this one.
    link_failure_count: u32,
}

/// An action that the caller of a [`FailureDetector`] must perform.
#[derive(Debug)]
pub enum DetectorOutput {
    /// Send the message to the node's agent.
    Send(NodeId, DetectorMessage),
    /// Stop the node's ranks, then call [`FailureDetector::remove_node`]. Its heartbeats are no
    /// longer echoed, so its lease expires even if it cannot be reached.
    Evict(NodeId, EvictionReason),
    /// Close the link to the node permanently.
    Disconnect(NodeId),
    /// Tell the user that the node has become silent (true), or sends heartbeats again (false).
    ReportSilence(NodeId, bool),
}

/// Why a node is evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionReason {
    /// No heartbeat arrived within this loss timeout.
    HeartbeatTimeout(Duration),
    /// No heartbeat arrived within this node timeout, and a timed-out call waits for the node.
    BlocksTimedOutCall(Duration),
    /// The link to this other node stayed down, and the other node remains in the job.
    PeerUnreachable(NodeId),
}

impl FailureDetector {
    /// Creates a detector that watches no node.
    pub fn new(node_timeout: Duration, loss_timeout: Duration, now: Instant) -> Self {
        Self {
            node_timeout,
            loss_timeout,
            clock: RunningClock::new(now, node_timeout / 2),
            next_check: now,
            silent_nodes: BTreeSet::new(),
            slow_starting_nodes: BTreeSet::new(),
            down_links: BTreeMap::new(),
            watched_nodes: BTreeMap::new(),
            connected_nodes: BTreeSet::new(),
            lost_nodes: BTreeSet::new(),
            outputs: VecDeque::new(),
        }
    }

    /// Starts to expect heartbeats from `node`. The first may take one node timeout longer, because
    /// the node is still starting its ranks and has not connected.
    pub fn watch_node(&mut self, now: Instant, node: NodeId) {
        self.clock.advance(now);
        let last_heartbeat = self.clock.running_time() + self.node_timeout;
        self.watched_nodes.insert(node, WatchedNode { last_heartbeat, link_failure_count: 0 });
    }

    /// Declares `node` lost and notifies every other agent, including those that connect later.
    pub fn remove_node(&mut self, now: Instant, node: NodeId) {
        self.clock.advance(now);
        if !self.lost_nodes.insert(node) {
            return;
        }
        self.stop_watching(node);
        self.connected_nodes.remove(&node);
        self.outputs.push_back(DetectorOutput::Disconnect(node));
        for &survivor in &self.connected_nodes {
            self.outputs.push_back(DetectorOutput::Send(survivor, DetectorMessage::NodeLost(node)));
        }
    }

    /// Handles a message from the agent of node `from`. It is ignored unless `from` is watched.
    pub fn handle_message(&mut self, now: Instant, from: NodeId, message: HeartbeatMessage) {
        self.clock.advance(now);
        match message {
            HeartbeatMessage::Heartbeat(sent_time) => self.handle_heartbeat(from, sent_time),
            HeartbeatMessage::LinkDown(peer) => {
                if [from, peer].iter().all(|node| self.watched_nodes.contains_key(node)) {
                    self.down_links.entry((from, peer)).or_insert(self.clock.running_time());
                }
            }
            HeartbeatMessage::LinkUp(peer) => _ = self.down_links.remove(&(from, peer)),
            HeartbeatMessage::Overdue(nodes) => self.handle_overdue_calls(from, &nodes),
        }
    }

    /// Reports or evicts each node whose heartbeat is overdue, and evicts one end of each link that
    /// has stayed down. An early call is harmless.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.clock.advance(now);
        let now = self.clock.running_time();
        if now < self.next_check {
            return;
        }
        self.next_check = now + self.clock.tick();
        let is_slow = |(id, node): &(&NodeId, &WatchedNode)| {
            node.last_heartbeat <= now && !self.connected_nodes.contains(*id)
        };
        self.slow_starting_nodes
            .extend(self.watched_nodes.iter().filter(is_slow).map(|(id, _)| id));
        let silences = self.watched_nodes.iter().map(|(&id, node)| (id, now - node.last_heartbeat));
        let overdue: Vec<_> =
            silences.filter(|&(_, silence)| silence >= self.node_timeout).collect();
        for (node, silence) in overdue {
            if silence >= self.loss_timeout {
                self.evict_node(node, EvictionReason::HeartbeatTimeout(self.loss_timeout));
            } else if self.silent_nodes.insert(node) {
                self.outputs.push_back(DetectorOutput::ReportSilence(node, true));
            }
        }
        // A link is reported when it has been down for the node timeout.
        let remaining_time = self.loss_timeout.saturating_sub(self.node_timeout);
        self.fail_links(|_, reported_at| reported_at + remaining_time <= now);
    }

    /// Returns when [`handle_timeout`](Self::handle_timeout) is next due: at least twice in each
    /// heartbeat interval while any node is watched.
    pub fn poll_timeout(&self) -> Option<Instant> {
        (!self.watched_nodes.is_empty()).then(|| self.clock.get_wake_time(self.next_check))
    }

    /// Returns the next action to perform.
    pub fn poll_output(&mut self) -> Option<DetectorOutput> {
        self.outputs.pop_front()
    }

    fn stop_watching(&mut self, node: NodeId) {
        self.watched_nodes.remove(&node);
        self.silent_nodes.remove(&node);
        self.slow_starting_nodes.remove(&node);
        self.down_links.retain(|&(reporter, peer), _| reporter != node && peer != node);
    }

    fn evict_node(&mut self, node: NodeId, reason: EvictionReason) {
        self.stop_watching(node);
        self.outputs.push_back(DetectorOutput::Evict(node, reason));
    }

    /// Evicts whatever blocks the timed-out calls of `caller`, which involve `nodes`.
    fn handle_overdue_calls(&mut self, caller: NodeId, nodes: &[RangeInclusive<NodeId>]) {
        if !self.watched_nodes.contains_key(&caller) {
            return;
        }
        let is_involved = |node: NodeId| {
            let index = nodes.partition_point(|range| *range.end() < node);
            node == caller || nodes.get(index).is_some_and(|range| range.contains(&node))
        };
        let unresponsive = self.silent_nodes.union(&self.slow_starting_nodes).copied();
        let blocking: Vec<_> = unresponsive.filter(|&node| is_involved(node)).collect();
        for node in blocking {
            self.evict_node(node, EvictionReason::BlocksTimedOutCall(self.node_timeout));
        }
        self.fail_links(|(reporter, peer), _| is_involved(reporter) && is_involved(peer));
    }

    /// Evicts one end of each down link for which `predicate` holds, in the order of their reports.
    fn fail_links(&mut self, predicate: impl Fn((NodeId, NodeId), Instant) -> bool) {
        let failed = self.down_links.extract_if(.., |&link, time| predicate(link, *time));
        let mut failed: Vec<_> = failed.collect();
        failed.sort_by_key(|&(_, reported_at)| reported_at);
        for ((reporter, peer), _) in failed {
            self.handle_link_failure(reporter, peer);
        }
    }

    fn handle_heartbeat(&mut self, from: NodeId, sent_time: Duration) {
        let Some(node) = self.watched_nodes.get_mut(&from) else { return };
        node.last_heartbeat = self.clock.running_time();
        if self.silent_nodes.remove(&from) {
            self.outputs.push_back(DetectorOutput::ReportSilence(from, false));
        }
        if self.connected_nodes.insert(from) {
            self.slow_starting_nodes.remove(&from);
            for &lost in &self.lost_nodes {
                self.outputs.push_back(DetectorOutput::Send(from, DetectorMessage::NodeLost(lost)));
            }
        }
        self.outputs.push_back(DetectorOutput::Send(from, DetectorMessage::Echo(sent_time)));
    }

    /// Evicts one end of a failed link: the node that has missed three heartbeats, else the one
    /// with more earlier link failures, else the one with the higher ID.
    fn handle_link_failure(&mut self, reporter: NodeId, peer: NodeId) {
        let get_suspicion = |id| {
            let node = self.watched_nodes.get(&id)?;
            let silence = self.clock.running_time() - node.last_heartbeat;
            let misses_heartbeats = silence > 3 * heartbeat_interval(self.node_timeout);
            Some((misses_heartbeats, node.link_failure_count, id))
        };
        let (Some(first), Some(second)) = (get_suspicion(reporter), get_suspicion(peer)) else {
            return;
        };
        let (evicted, survivor) = if first > second { (reporter, peer) } else { (peer, reporter) };
        self.watched_nodes.entry(survivor).and_modify(|node| node.link_failure_count += 1);
        self.evict_node(evicted, EvictionReason::PeerUnreachable(survivor));
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::{EvictionReason::*, *};

    const SECOND: Duration = Duration::from_secs(1);
    const NODE_TIMEOUT: Duration = Duration::from_secs(10);
    const LOSS_TIMEOUT: Duration = Duration::from_secs(300);

    struct Fixture {
        detector: FailureDetector,
        now: Instant,
    }

    impl Fixture {
        /// Watches `node_count` nodes, none of which has connected.
        fn new(node_count: u32) -> Self {
            Self::with_loss_timeout(node_count, NODE_TIMEOUT)
        }

        fn with_loss_timeout(node_count: u32, loss_timeout: Duration) -> Self {
            let now = Instant::now();
            let mut detector = FailureDetector::new(NODE_TIMEOUT, loss_timeout, now);
            (0..node_count).for_each(|node| detector.watch_node(now, NodeId(node)));
            Self { detector, now }
        }

        fn send(&mut self, from: u32, message: HeartbeatMessage) {
            self.detector.handle_message(self.now, NodeId(from), message);
        }

        fn send_heartbeat(&mut self, from: u32) {
            self.send(from, HeartbeatMessage::Heartbeat(SECOND));
        }

        /// Advances one second at a time, with a heartbeat from each of `live_nodes`.
        fn run_for(&mut self, seconds: u32, live_nodes: &[u32]) {
            for _ in 0..seconds {
                self.now += SECOND;
                live_nodes.iter().for_each(|&node| self.send_heartbeat(node));
                self.detector.handle_timeout(self.now);
            }
        }

        fn take_outputs(&mut self) -> Vec<DetectorOutput> {
            iter::from_fn(|| self.detector.poll_output()).collect()
        }

        fn take_evictions(&mut self) -> Vec<(u32, EvictionReason)> {
            let evictions = self.take_outputs().into_iter().filter_map(|output| match output {
                DetectorOutput::Evict(node, reason) => Some((node.0, reason)),
                _ => None,
            });
            evictions.collect()
        }
    }

    #[test]
    fn handle_timeout_evicts_a_silent_node_once_and_not_early() {
        let mut fixture = Fixture::new(2);
        fixture.send_heartbeat(1);
        fixture.run_for(9, &[0]);
        assert_eq!(fixture.take_evictions(), []);
        fixture.run_for(1, &[0]);
        assert_eq!(fixture.take_evictions(), [(1, HeartbeatTimeout(NODE_TIMEOUT))]);
        fixture.run_for(1, &[1]);
        assert!(fixture.take_outputs().is_empty());
    }

    #[test]
    fn silent_node_is_reported_at_the_node_timeout_and_evicted_at_the_loss_timeout() {
        let mut fixture = Fixture::with_loss_timeout(1, LOSS_TIMEOUT);
        fixture.send_heartbeat(0);
        fixture.take_outputs();
        fixture.run_for(10, &[]);
        assert!(matches!(fixture.take_outputs()[..], [DetectorOutput::ReportSilence(_, true)]));
        fixture.send_heartbeat(0);
        assert!(matches!(fixture.take_outputs()[0], DetectorOutput::ReportSilence(_, false)));
        fixture.run_for(299, &[]);
        assert_eq!(fixture.take_evictions(), []);
        fixture.run_for(1, &[]);
        assert_eq!(fixture.take_evictions(), [(0, HeartbeatTimeout(LOSS_TIMEOUT))]);
    }

    #[test]
    fn overdue_call_evicts_only_the_silent_nodes_that_it_involves() {
        let mut fixture = Fixture::with_loss_timeout(4, LOSS_TIMEOUT);
        fixture.run_for(1, &[0, 1, 2, 3]);
        for (seconds, expected) in [(9, &[][..]), (1, &[(2, BlocksTimedOutCall(NODE_TIMEOUT))])] {
            fixture.run_for(seconds, &[0, 1]);
            fixture.send(0, HeartbeatMessage::Overdue(vec![NodeId(1)..=NodeId(2)]));
            assert_eq!(fixture.take_evictions(), expected);
        }
    }

    #[test]
    fn overdue_call_evicts_a_node_that_has_never_connected_after_one_node_timeout() {
        let mut fixture = Fixture::with_loss_timeout(2, LOSS_TIMEOUT);
        for (seconds, expected) in [(9, &[][..]), (1, &[(1, BlocksTimedOutCall(NODE_TIMEOUT))])] {
            fixture.run_for(seconds, &[0]);
            fixture.send(0, HeartbeatMessage::Overdue(vec![NodeId(1)..=NodeId(1)]));
            assert_eq!(fixture.take_evictions(), expected);
        }
    }

    #[test]
    fn down_link_evicts_a_node_only_at_the_loss_timeout_or_if_it_blocks_an_overdue_call() {
        let (mut fixture, nodes) =
            (Fixture::with_loss_timeout(6, LOSS_TIMEOUT), [0, 1, 2, 3, 4, 5]);
        for reporter in [0, 2, 4] {
            fixture.send(reporter, HeartbeatMessage::LinkDown(NodeId(reporter + 1)));
        }
        fixture.run_for(289, &nodes);
        fixture.send(0, HeartbeatMessage::LinkUp(NodeId(1)));
        fixture.send(3, HeartbeatMessage::Overdue(vec![NodeId(0)..=NodeId(2)]));
        assert_eq!(fixture.take_evictions(), [(3, PeerUnreachable(NodeId(2)))]);
        fixture.run_for(1, &nodes);
        assert_eq!(fixture.take_evictions(), [(5, PeerUnreachable(NodeId(4)))]);
    }

    #[test]
    fn poll_timeout_allows_twice_the_timeout_for_the_first_heartbeat() {
        let Fixture { mut detector, now: start } = Fixture::new(1);
        let mut now = start;
        while let Some(deadline) = detector.poll_timeout() {
            now = deadline;
            detector.handle_timeout(now);
        }
        assert_eq!(now - start, 2 * NODE_TIMEOUT);
    }

    #[test]
    fn poll_timeout_is_not_postponed_by_messages() {
        let mut fixture = Fixture::new(2);
        fixture.detector.handle_timeout(fixture.now);
        let deadline = fixture.detector.poll_timeout();
        fixture.now += SECOND / 4;
        fixture.send_heartbeat(0);
        assert_eq!(fixture.detector.poll_timeout(), deadline);
    }

    #[test]
    fn handle_timeout_ignores_time_in_which_the_detector_was_stopped() {
        let mut fixture = Fixture::new(2);
        fixture.run_for(1, &[0, 1]);
        fixture.detector.handle_timeout(fixture.now + 3600 * SECOND);
        assert_eq!(fixture.take_evictions(), []);
    }

    #[test]
    fn link_failures_of_an_isolated_node_evict_at_most_one_other_node() {
        let mut fixture = Fixture::new(4);
        (1..4).for_each(|peer| fixture.send(0, HeartbeatMessage::LinkDown(NodeId(peer))));
        fixture.detector.handle_timeout(fixture.now);
        assert_eq!(
            fixture.take_evictions(),
            [(1, PeerUnreachable(NodeId(0))), (0, PeerUnreachable(NodeId(2)))]
        );
    }

    #[test]
    fn link_failure_evicts_the_node_that_misses_heartbeats() {
        let mut fixture = Fixture::new(2);
        fixture.send_heartbeat(0);
        fixture.run_for(5, &[1]);
        fixture.send(1, HeartbeatMessage::LinkDown(NodeId(0)));
        fixture.run_for(1, &[1]);
        assert_eq!(fixture.take_evictions(), [(0, PeerUnreachable(NodeId(1)))]);
    }

    #[test]
    fn remove_node_notifies_connected_nodes_now_and_others_when_they_connect() {
        use {DetectorMessage::*, DetectorOutput::*};

        let mut fixture = Fixture::new(3);
        fixture.run_for(1, &[0, 2]);
        fixture.take_outputs();
        fixture.detector.remove_node(fixture.now, NodeId(2));
        fixture.run_for(1, &[1, 2]);
        assert!(matches!(
            fixture.take_outputs()[..],
            [
                Disconnect(NodeId(2)),
                Send(NodeId(0), NodeLost(NodeId(2))),
                Send(NodeId(1), NodeLost(NodeId(2))),
                Send(NodeId(1), Echo(SECOND)),
            ]
        ));
    }
}
