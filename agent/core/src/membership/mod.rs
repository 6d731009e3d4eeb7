//! This node's part in the [membership protocol](wireup_protocol::membership), which takes the place
//! of the launcher under a resource manager.
//!
//! | Module | Responsibility |
//! |---|---|
//! | This one | Sends heartbeats, watches the coordinator, and decides when to propose a loss. |
//! | `coordinator` | Drives the detectors on the lowest live node. |
//! | `departures` | Propagates the notification that a node has shut down. |
//! | `view` | Agrees on a loss with a quorum of nodes. |

mod coordinator;
mod departures;
mod view;

use std::{collections::BTreeSet, iter, time::Instant};

use wireup_protocol::{
    failure_detector::EvictionReason,
    heartbeat::HeartbeatMessage,
    membership::{MembershipMessage, RankActivity},
};
use wireup_types::{NodeId, RunningClock};

use self::{
    coordinator::{Coordinator, format_eviction_reason, format_silence},
    departures::Departures,
    view::{View, is_quorum},
};
use crate::{
    context::Context,
    error::{AgentError, Result},
    lease::to_ranges,
};

/// A node refuses to exclude a coordinator that has echoed within this many ticks.
const RECENT_ECHO_TICKS: u32 = 3;

/// All instants are running times of `clock`.
pub(crate) struct Membership {
    /// Unlike the agent's timers, this clock advances while the job is suspended.
    clock: RunningClock,
    next_tick: Instant,
    keep_going: bool,
    view: View,
    coordinator_node: NodeId,
    /// Present if this node is the coordinator.
    coordinator: Option<Coordinator>,
    /// The coordinator's silence counts from here.
    last_echo: Instant,
    is_silence_reported: bool,
    /// Some call has been overdue at every tick since then.
    overdue_since: Option<Instant>,
    down_links: BTreeSet<NodeId>,
    /// The nodes that the failure detector has evicted, and that have yet to be proposed.
    suspects: BTreeSet<NodeId>,
    /// The messages for the user about losses that this node has yet to commit.
    loss_notices: Vec<String>,
    /// This node exits then, unless a quorum has accepted all its suspects and proposals.
    quorum_deadline: Option<Instant>,
    departures: Departures,
}

impl Membership {
    /// The first heartbeat is due after one tick, so a short job opens no link for it.
    pub fn start(context: &mut Context, keep_going: bool) -> Self {
        let now = context.timers.wall_time();
        let clock = RunningClock::new(now, context.node_timeout());
        let mut membership = Self {
            clock,
            next_tick: now + clock.tick(),
            keep_going,
            view: View::default(),
            coordinator_node: NodeId(0),
            coordinator: None,
            // The coordinator may get the addresses later than this node.
            last_echo: now + context.node_timeout(),
            is_silence_reported: false,
            overdue_since: None,
            down_links: BTreeSet::new(),
            suspects: BTreeSet::new(),
            loss_notices: Vec::new(),
            quorum_deadline: None,
            departures: Departures::default(),
        };
        membership.update_coordinator(context);
        membership
    }

    fn advance_clock(&mut self, context: &Context) -> Instant {
        self.clock.advance(context.timers.wall_time());
        self.clock.running_time()
    }

    /// Returns the wall-clock time at which [`poll_tick`](Self::poll_tick) is next due.
    pub fn poll_timeout(&self) -> Instant {
        let tick_time = self.clock.get_wake_time(self.next_tick);
        let detector_time = self.coordinator.as_ref().and_then(Coordinator::poll_timeout);
        detector_time.map_or(tick_time, |time| time.min(tick_time))
    }

    /// Runs the failure detector, and returns whether [`handle_tick`](Self::handle_tick) is due.
    pub fn poll_tick(&mut self, context: &mut Context) -> Result<bool> {
        let now = self.advance_clock(context);
        self.coordinator.iter_mut().for_each(|coordinator| coordinator.handle_timeout(context));
        self.handle_evictions(context)?;
        Ok(self.next_tick <= now)
    }

    /// `overdue_nodes` are the nodes without which a call whose timeout has passed cannot end.
    pub fn handle_tick(
        &mut self,
        context: &mut Context,
        activity: RankActivity,
        overdue_nodes: &BTreeSet<NodeId>,
    ) -> Result<()> {
        let now = self.advance_clock(context);
        self.next_tick = now + self.clock.tick();
        self.send_heartbeat(context, activity);
        // A new coordinator knows nothing of earlier reports, so they are repeated.
        let overdue = Some(to_ranges(overdue_nodes)).filter(|ranges| !ranges.is_empty());
        self.overdue_since = overdue.as_ref().and(self.overdue_since.or(Some(now)));
        let reports = self.down_links.iter().copied().map(HeartbeatMessage::LinkDown);
        for report in reports.chain(overdue.map(HeartbeatMessage::Overdue)) {
            context.send_membership(self.coordinator_node, MembershipMessage::Report(report));
        }
        if self.view.is_proposing() {
            self.view.send_proposal(context);
            self.view.commit_if_accepted(context);
        }
        let has_all_nodes = self.has_all_nodes(context);
        match &mut self.coordinator {
            Some(coordinator) => {
                coordinator.send_departures(context, self.departures.take_due(now));
                if has_all_nodes {
                    coordinator.check_for_deadlock(context);
                }
            }
            None => {
                let nodes = self.departures.take_unreported(now, self.coordinator_node);
                if !nodes.is_empty() {
                    let message = MembershipMessage::Departed(nodes);
                    context.send_membership(self.coordinator_node, message);
                }
                self.check_coordinator(context, now)?;
            }
        }
        self.propose_suspects(context);
        self.check_quorum_deadline(context, now)
    }

    /// Whether the coordinator's detectors cover every node that another node may count as live. The
    /// notification of a loss or a departure may still end a wait, and the coordinator may be the node
    /// that is cut off.
    fn has_all_nodes(&self, context: &Context) -> bool {
        self.suspects.is_empty()
            && self.departures.is_empty()
            && !self.view.has_uncommitted_loss(context)
    }

    pub fn record_departure(&mut self, context: &Context, node: NodeId) {
        let now = self.advance_clock(context);
        // The report must reach a node that waits for a departed coordinator before that node acts.
        self.departures.add(node, now + context.node_timeout() / 2);
    }

    pub fn send_heartbeat(&self, context: &mut Context, activity: RankActivity) {
        context.send_membership(self.coordinator_node, MembershipMessage::Heartbeat(activity));
    }

    pub fn handle_link_down(&mut self, node: NodeId) {
        self.down_links.insert(node);
    }

    pub fn handle_link_up(&mut self, context: &mut Context, node: NodeId) {
        self.down_links.remove(&node);
        let report = MembershipMessage::Report(HeartbeatMessage::LinkUp(node));
        context.send_membership(self.coordinator_node, report);
    }

    /// Handles a node that is lost or has shut down.
    pub fn handle_node_loss(&mut self, context: &mut Context, node: NodeId) {
        self.down_links.remove(&node);
        self.suspects.remove(&node);
        self.coordinator.iter_mut().for_each(|coordinator| coordinator.remove_node(context, node));
        self.update_coordinator(context);
    }

    /// Returns the message if it concerns the agent's other protocols, and its sender is entitled
    /// to it.
    pub fn handle_message(
        &mut self,
        context: &mut Context,
        sender: NodeId,
        message: MembershipMessage,
    ) -> Result<Option<MembershipMessage>> {
        use MembershipMessage::*;

        let now = self.advance_clock(context);
        let is_from_coordinator = sender == self.coordinator_node;
        let has_all_nodes = self.has_all_nodes(context);
        match (message, &mut self.coordinator) {
            _ if !self.view.is_member(context, sender) => {}
            (Heartbeat(activity), Some(coordinator)) => {
                coordinator.handle_heartbeat(context, now, sender, activity);
            }
            (Report(report), Some(coordinator)) => {
                coordinator.handle_report(context, sender, report);
            }
            (PendingCalls(mut calls), Some(coordinator)) => {
                calls.idle.take_if(|_| !has_all_nodes);
                coordinator.handle_pending_calls(context, now, sender, *calls);
            }
            (Notice(text), _) => text.lines().for_each(|line| context.send_notice(line.into())),
            (Propose(nodes) | Accept(nodes) | Commit(nodes), _)
                if nodes.contains(&context.local_node()) => {}
            (Propose(nodes), _) => {
                let is_coordinator_alive =
                    now - self.last_echo < RECENT_ECHO_TICKS * self.clock.tick();
                if !(is_coordinator_alive && nodes.contains(&self.coordinator_node)) {
                    self.view.exclude(context, &nodes);
                    context.send_membership(sender, Accept(self.view.excluded().clone()));
                    self.update_coordinator(context);
                }
            }
            (Accept(nodes), _) => {
                self.view.handle_accept(context, sender, &nodes);
                self.update_coordinator(context);
            }
            (Commit(nodes), _) => {
                self.view.exclude(context, &nodes);
                self.update_coordinator(context);
                for text in self.loss_notices.drain(..) {
                    match &self.coordinator {
                        Some(coordinator) => coordinator.send_notice(context, now, text),
                        None => context.send_notice(text),
                    }
                }
                return Ok(Some(Commit(nodes)));
            }
            (message @ Echo { .. }, _) if is_from_coordinator => {
                self.last_echo = now;
                self.view.clear_acceptors();
                if std::mem::take(&mut self.is_silence_reported) {
                    context.send_notice(format_silence(context, sender, false));
                }
                return Ok(Some(message));
            }
            (message @ Departed(_), _) => return Ok(Some(message)),
            (message @ (QueryPendingCalls | BreakDeadlock(_)), _) if is_from_coordinator => {
                return Ok(Some(message));
            }
            _ => {}
        }
        self.handle_evictions(context).map(|()| None)
    }

    fn update_coordinator(&mut self, context: &Context) {
        let now = self.advance_clock(context);
        let lowest = self.view.members(context).next().expect("this node is a member");
        if std::mem::replace(&mut self.coordinator_node, lowest) != lowest {
            (self.last_echo, self.next_tick, self.is_silence_reported) = (now, now, false);
        }
        if lowest == context.local_node() {
            let create = || Coordinator::new(context, now, self.view.members(context));
            let coordinator = self.coordinator.get_or_insert_with(create);
            self.view.excluded().iter().for_each(|&node| coordinator.remove_node(context, node));
        }
    }

    fn handle_evictions(&mut self, context: &mut Context) -> Result<()> {
        let (now, suspect_count) = (self.clock.running_time(), self.suspects.len());
        while let Some(coordinator) = &mut self.coordinator
            && let Some((node, reason)) = coordinator.poll_eviction(context, now)
        {
            coordinator.remove_node(context, node);
            let error = AgentError::NodeLost(context.jobs.hostname(node).into(), reason);
            if !self.keep_going || node == context.local_node() {
                return Err(error);
            }
            self.loss_notices.push(error.to_string());
            self.suspects.insert(node);
        }
        if self.suspects.len() > suspect_count {
            self.propose_suspects(context);
        }
        Ok(())
    }

    /// Shows the user the error with which this agent exits, if only another node's host can.
    pub fn forward_error(&self, context: &mut Context, error: &AgentError) {
        if let Some(coordinator) = &self.coordinator
            && context.clients.iter_live().next().is_none()
        {
            coordinator.send_notice(context, self.clock.running_time(), error.to_string());
        }
    }

    /// A coordinator that receives from too few nodes may be the one that is cut off. Its proposal
    /// could still reach the others, and make them exclude each other.
    fn propose_suspects(&mut self, context: &mut Context) {
        let Some(coordinator) = &self.coordinator else { return };
        let is_abandoned = !self.view.is_proposing() && self.view.has_uncommitted_loss(context);
        let responsive = coordinator.responsive_nodes(context, self.clock.running_time());
        if (is_abandoned || !self.suspects.is_empty())
            && is_quorum(context, responsive.map(|(node, _)| node))
        {
            self.view.propose(context, std::mem::take(&mut self.suspects));
        }
    }

    fn check_quorum_deadline(&mut self, context: &Context, now: Instant) -> Result<()> {
        let needs_quorum = self.view.is_proposing() || !self.suspects.is_empty();
        let deadline = self.quorum_deadline.unwrap_or(now + context.node_timeout());
        self.quorum_deadline = needs_quorum.then_some(deadline);
        if needs_quorum && deadline <= now { Err(AgentError::QuorumLost) } else { Ok(()) }
    }

    /// Nodes act on a silent coordinator in ascending order, in groups that double in size, so that
    /// usually only one does.
    fn check_coordinator(&mut self, context: &mut Context, now: Instant) -> Result<()> {
        let (node_timeout, loss_timeout) = (context.node_timeout(), context.loss_timeout());
        if now - self.last_echo < node_timeout {
            return Ok(());
        }
        let index = self.view.members(context).position(|node| node == context.local_node());
        let delay = self.clock.tick() * index.and_then(usize::checked_ilog2).unwrap_or(0);
        let has_elapsed = |since: Instant, timeout| now - since >= timeout + delay;
        let blocked_since = self.overdue_since.map(|since| since.max(self.last_echo));
        let reason = if has_elapsed(self.last_echo, loss_timeout) {
            EvictionReason::HeartbeatTimeout(loss_timeout)
        } else if blocked_since.is_some_and(|since| has_elapsed(since, node_timeout)) {
            EvictionReason::BlocksTimedOutCall(node_timeout)
        } else {
            if delay.is_zero() && !std::mem::replace(&mut self.is_silence_reported, true) {
                context.send_notice(format_silence(context, self.coordinator_node, true));
            }
            return Ok(());
        };
        let hostname = context.jobs.hostname(self.coordinator_node).into();
        let error = AgentError::NodeLost(hostname, format_eviction_reason(context, reason));
        if !self.keep_going {
            return Err(error);
        }
        self.loss_notices.push(error.to_string());
        // The next coordinators may have failed with the last one, as in one rack.
        let successors = self.view.members(context).skip(1);
        let silent = successors.take_while(|&node| {
            node != context.local_node() && self.view.has_ignored_proposal(node)
        });
        let nodes: Vec<_> = iter::once(self.coordinator_node).chain(silent).collect();
        self.view.propose(context, nodes);
        self.update_coordinator(context);
        Ok(())
    }
}
