//! Plays the ranks' and the launcher's parts in deadlock detection.

use std::time::Duration;

use wireup_protocol::{
    client::ClientRequest,
    deadlock::CallClass,
    host::{AgentCommand, AgentEvent},
};
use wireup_types::NodeId;

use super::{Event, NodeState, Simulation};

/// How often a rank that waits for a call tells its agent so.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

impl Simulation<'_> {
    /// Starts the one timer that stands for those of all ranks and of the launcher.
    pub(super) fn schedule_deadlock_check(&mut self) {
        self.queue
            .schedule_after(REPORT_INTERVAL, (self.scenario.launcher(), Event::DeadlockCheck));
    }

    pub(super) fn check_for_deadlock(&mut self) {
        if self.active_count == 0 {
            return;
        }
        self.schedule_deadlock_check();
        for index in (0..self.processes.len()).filter(|&index| self.processes[index].is_active()) {
            self.queue.schedule_after(
                Duration::ZERO,
                (self.scenario.ranks[index].node, Event::ReportBlocked(index)),
            );
        }
        // A rank that only stays for events would keep the others from being deadlocked.
        if self.scenario.may_deadlock && self.queue.now() > 30 * REPORT_INTERVAL {
            for index in
                (0..self.processes.len()).filter(|&index| !self.processes[index].is_active())
            {
                self.queue.schedule_after(
                    Duration::ZERO,
                    (self.scenario.ranks[index].node, Event::Exit(index)),
                );
            }
        }
        let nodes = (0..)
            .map(NodeId)
            .zip(&self.nodes)
            .filter(|(id, _)| !self.launcher.is_declared_lost(*id));
        let nodes = nodes.map(|(id, node)| {
            (id, node.process_indexes.iter().any(|&index| !self.processes[index].has_exited()))
        });
        if self.deadlock_detector.is_suspicious() && self.deadlock_detector.start_query(nodes) {
            self.send_to_all_hosts(|| AgentCommand::QueryPendingCalls);
        }
    }

    pub(super) fn report_blocked(&mut self, index: usize) -> Result<(), String> {
        match self.processes[index].is_waiting(&self.scenario.script) {
            true => self.send_request(index, ClientRequest::Blocked { has_other_threads: false }),
            false => Ok(()),
        }
    }

    pub(super) fn handle_agent_event(
        &mut self,
        node: NodeId,
        event: AgentEvent,
    ) -> Result<(), String> {
        let detector = &mut self.deadlock_detector;
        let deadlock = match event {
            _ if self.launcher.is_declared_lost(node) => None,
            AgentEvent::PendingCalls(calls) => detector.handle_answer(node, calls),
            _ => {
                detector.handle_idle(node);
                None
            }
        };
        let Some(class) = deadlock.and_then(|deadlock| deadlock.failing_calls) else {
            return Ok(());
        };
        self.count("deadlock");
        self.check_deadlock(class)?;
        self.send_to_all_hosts(|| AgentCommand::BreakDeadlock(class));
        Ok(())
    }

    /// Checks and records the decision to fail the calls of `class`.
    pub(super) fn check_deadlock(&mut self, class: CallClass) -> Result<(), String> {
        // A node or rank that fails after its answer can end the deadlock.
        let has_failure = self.nodes.iter().any(|node| node.state() == NodeState::Failed)
            || self.scenario.has_rank_kills();
        let is_genuine = self.scenario.may_deadlock
            && (has_failure
                || self.processes.iter().all(|process| {
                    process.has_exited() || process.is_waiting(&self.scenario.script)
                }));
        require!(is_genuine, "a reported deadlock of {class:?} does not exist");
        if class == CallClass::Collectives {
            self.history.record_deadlock();
        }
        // The calls that fail count as timed out, and so does a construct that then lacks them.
        self.record_call_timeout(Some(Duration::ZERO));
        Ok(())
    }
}
