//! Plays stalls and suspensions, and judges whether they may cost the job a node.

use std::time::Duration;

use wireup_agent_core::Input;
use wireup_protocol::host::AgentCommand;
use wireup_types::NodeId;

use super::{Event, NodeState, Simulation};
use crate::job::scenario::{NEVER, NODE_TIMEOUT};

/// The reasons for which a node daemon keeps its ranks stopped, and the events that they miss.
#[derive(Default)]
pub(super) struct StoppedRanks {
    pub is_suspended: bool,
    pub lacks_lease: bool,
    events: Vec<Event>,
}

impl StoppedRanks {
    /// Returns `event`, unless it is for a rank that is stopped.
    pub fn filter_event(&mut self, event: Event) -> Option<Event> {
        let is_for_rank = matches!(
            event,
            Event::NextCall(_)
                | Event::ClientMessage(..)
                | Event::InvitationTimeout(..)
                | Event::ReportBlocked(_)
        );
        if is_for_rank && (self.is_suspended || self.lacks_lease || !self.events.is_empty()) {
            self.events.push(event);
            return None;
        }
        Some(event)
    }

    /// Takes the missed events, if the ranks may run.
    pub fn take_events(&mut self) -> Vec<Event> {
        match self.is_suspended || self.lacks_lease {
            true => Vec::new(),
            false => std::mem::take(&mut self.events),
        }
    }
}

impl Simulation<'_> {
    pub(super) fn schedule_stalls(&mut self) {
        let scenario = self.scenario;
        for stall in &scenario.stalls {
            self.queue.schedule_at(stall.period.end, (stall.node, Event::Resume));
        }
        let Some(suspension) = &scenario.suspension else { return };
        for node in (0..=scenario.node_count).map(NodeId) {
            if suspension.is_announced && node != scenario.launcher() {
                self.queue.schedule_at(suspension.period.start, (node, Event::Suspend(true)));
                self.queue.schedule_at(suspension.period.end, (node, Event::Suspend(false)));
            } else {
                self.queue.schedule_at(suspension.period.end, (node, Event::Resume));
            }
        }
    }

    pub(super) fn is_stalled(&self, node: NodeId) -> bool {
        let (now, scenario) = (self.queue.now(), self.scenario);
        let is_suspended = scenario.suspension.as_ref().is_some_and(|suspension| {
            suspension.period.contains(&now)
                && (!suspension.is_announced || node == scenario.launcher())
        });
        is_suspended
            || scenario.stalls.iter().any(|stall| stall.node == node && stall.period.contains(&now))
    }

    pub(super) fn suspend_node(&mut self, node: NodeId, is_suspended: bool) -> Result<(), String> {
        self.nodes[node.0 as usize].stopped_ranks.is_suspended = is_suspended;
        let command = match (self.scenario.under_resource_manager, is_suspended) {
            (true, _) => AgentCommand::RanksStopped(is_suspended),
            (false, true) => AgentCommand::Suspend,
            (false, false) => AgentCommand::Resume,
        };
        self.dispatch(node, Input::HostCommand(command))
    }

    /// Records that a rank starts a call with this `timeout`.
    pub(super) fn record_call_timeout(&mut self, timeout: Option<Duration>) {
        let deadline = timeout.map_or(NEVER, |timeout| self.queue.now() + timeout);
        self.first_call_deadline = self.first_call_deadline.min(deadline);
    }

    pub(super) fn may_lose_live_nodes(&self) -> bool {
        let now = self.queue.now();
        self.scenario.may_lose_live_nodes(now, self.first_call_deadline <= now)
    }

    /// Whether a fault that never ends still affects a running node, and so must cause a loss.
    pub(super) fn has_unresolved_fault(&self) -> bool {
        let is_running = |node: NodeId| {
            self.nodes.get(node.0 as usize).is_none_or(|node| node.state() == NodeState::Running)
        };
        let mut stalls = self.scenario.stalls.iter();
        let mut links = self.network.blocked_links(NEVER / 2);
        stalls.any(|stall| stall.period.end == NEVER && is_running(stall.node))
            || links.any(|(sender, receiver)| is_running(sender) && is_running(receiver))
    }

    /// Adds the long faults of a job that has lost no node to the coverage counts.
    pub(super) fn count_survived_faults(&mut self) {
        let scenario = self.scenario;
        let is_long =
            |period: &std::ops::Range<Duration>| period.end - period.start > 2 * NODE_TIMEOUT;
        if scenario.stalls.iter().any(|stall| is_long(&stall.period)) {
            self.count("survived stall");
        }
        if let Some(suspension) = &scenario.suspension
            && is_long(&suspension.period)
        {
            self.count(match suspension.is_announced {
                true => "survived announced suspension",
                false => "survived unannounced suspension",
            });
        }
    }
}
