//! Drives the [`DeadlockDetector`], and acts on what it finds.

use wireup_protocol::{
    deadlock::PendingCalls, deadlock_detector::DeadlockDetector, host::AgentCommand,
};
use wireup_types::NodeId;

use super::{JobController, Phase, Timer};

impl JobController<'_> {
    pub(super) fn check_for_deadlock(&mut self) {
        if !self.is_running() || !self.deadlock_detector.is_suspicious() {
            return;
        }
        self.set_timer(Timer::DeadlockCheck, DeadlockDetector::CHECK_INTERVAL);
        let state = &self.state;
        let nodes = state.running_nodes().map(|node| (node, state.count_live_ranks(node) > 0));
        if self.are_peers_sent && self.deadlock_detector.start_query(nodes) {
            self.outputs.broadcast_to_agents(AgentCommand::QueryPendingCalls);
        }
    }

    pub(super) fn handle_pending_calls(&mut self, node: NodeId, calls: PendingCalls) {
        if let Phase::ReportingTimeout(report) = &mut self.phase {
            report.add_answer(node, calls);
        } else if self.is_running()
            && let Some(deadlock) = self.deadlock_detector.handle_answer(node, calls)
        {
            self.outputs.print_message(&deadlock.format(&self.state));
            if let Some(class) = deadlock.failing_calls {
                self.outputs.broadcast_to_agents(AgentCommand::BreakDeadlock(class));
            }
        }
    }
}
