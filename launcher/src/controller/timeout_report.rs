//! Reports what a job waits for, when its `--timeout` expires.

use std::{collections::BTreeSet, time::Duration};

use wireup_protocol::deadlock::{PendingCalls, format_calls};
use wireup_types::{
    NodeId,
    rank_list::{MAX_LISTED_ITEMS, ProcLocator, join_truncated},
};

use super::job_state::JobState;

/// Collects each node's unfinished calls.
pub struct TimeoutReport {
    awaited_nodes: BTreeSet<NodeId>,
    calls: Vec<PendingCalls>,
}

impl TimeoutReport {
    /// Expects an answer from each running node.
    pub fn new(state: &JobState) -> Self {
        Self { awaited_nodes: state.running_nodes().collect(), calls: Vec::new() }
    }

    pub fn add_answer(&mut self, node: NodeId, calls: PendingCalls) {
        self.awaited_nodes.remove(&node);
        self.calls.push(calls);
    }

    pub fn is_complete(&self) -> bool {
        self.awaited_nodes.is_empty()
    }

    /// Formats the report, with one line for each unfinished call.
    pub fn format(&self, timeout: Duration, state: &JobState) -> String {
        let mut lines = vec![format!("the job exceeded its --timeout of {timeout:?}")];
        lines.extend(format_calls(&self.calls, state));
        if lines.len() == 1 && state.has_live_ranks() {
            let ranks = state.format_ranks(state.live_ranks());
            lines.push(format!("no PMIx call is waiting; still running: {ranks}"));
        }
        let unresponsive = self.awaited_nodes.iter().copied().chain(state.starting_nodes());
        let hostnames = unresponsive.map(|node| state.hostname(node).to_owned());
        let hostnames = join_truncated(hostnames, ", ", MAX_LISTED_ITEMS);
        lines.extend((!hostnames.is_empty()).then(|| format!("no answer from {hostnames}")));
        lines.join("\n")
    }
}
