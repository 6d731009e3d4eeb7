//! What the controller does about nodes that are silent or stay unresponsive.

use std::collections::{BTreeMap, btree_map::Entry};

use wireup_protocol::failure_detector::EvictionReason;
use wireup_types::{NodeId, rank_list::MAX_LISTED_ITEMS};

use super::{Failure, JobController};
use crate::channel::WatchedProcess;

/// The nodes that are silent. Up to three watchers observe each node, and the user gets one line.
#[derive(Default)]
pub struct SilentNodes(BTreeMap<NodeId, SilentNode>);

struct SilentNode {
    /// `None` stands for the node's heartbeats.
    sources: Vec<Option<WatchedProcess>>,
    is_reported: bool,
}

impl JobController<'_> {
    /// Reports the start and the end of a node's silence. `source` is `None` for its heartbeats.
    pub(super) fn handle_silence(
        &mut self,
        node: NodeId,
        source: Option<WatchedProcess>,
        is_silent: bool,
    ) {
        // A node that finishes kills its agent first.
        let is_expected = self.is_finishing() && source != Some(WatchedProcess::Daemon);
        if is_silent && (is_expected || !self.state.is_running(node)) {
            return;
        }
        let (host, silent_count) =
            (self.plan.placement.get_hostname(node), self.silent_nodes.0.len());
        match (self.silent_nodes.0.entry(node), is_silent) {
            (Entry::Vacant(entry), true) => {
                let is_reported = silent_count < MAX_LISTED_ITEMS;
                entry.insert(SilentNode { sources: vec![source], is_reported });
                if is_reported {
                    self.outputs.print_message(&self.format_silence(host, source));
                } else if silent_count == MAX_LISTED_ITEMS {
                    self.outputs.print_message("more hosts are not responding");
                }
            }
            (Entry::Occupied(mut entry), true) => entry.get_mut().sources.push(source),
            (Entry::Occupied(mut entry), false) => {
                entry.get_mut().sources.retain(|&other| other != source);
                if entry.get().sources.is_empty() && entry.remove().is_reported {
                    self.outputs.print_message(&format!("{host} is responding again"));
                }
            }
            (Entry::Vacant(_), false) => {}
        }
    }

    fn format_silence(&self, host: &str, source: Option<WatchedProcess>) -> String {
        let symptom = match source {
            None => "no heartbeat",
            Some(WatchedProcess::Daemon) => "no answer from its node daemon",
            Some(WatchedProcess::Agent) => "no answer from its agent",
        };
        format!(
            "{host} is not responding: {symptom} for {:?}; the job waits for up to {:?}, see \
             --node-timeout",
            self.plan.node_timeout, self.plan.loss_timeout
        )
    }

    pub(super) fn handle_eviction(&mut self, node: NodeId, reason: EvictionReason) {
        let reason = match reason {
            EvictionReason::HeartbeatTimeout(timeout) => {
                format!("it sent no heartbeat for {timeout:?}; see --node-timeout")
            }
            EvictionReason::BlocksTimedOutCall(timeout) => format!(
                "it sent no heartbeat for {timeout:?}, and blocks a call whose PMIX_TIMEOUT has \
                 passed; see --node-timeout"
            ),
            EvictionReason::PeerUnreachable(peer) => format!(
                "the link between it and {} delivers no data; check the firewall and the MTU \
                 between the two hosts, and see --interface and --port-range",
                self.plan.placement.get_hostname(peer)
            ),
        };
        self.evict_running_node(node, reason);
    }

    pub(super) fn handle_unresponsive_daemon(&mut self, node: NodeId) {
        let timeout = self.plan.loss_timeout;
        let reason = format!("its node daemon did not respond for {timeout:?}; see --node-timeout");
        self.evict_running_node(node, reason);
    }

    /// A loss that ends the job does so at once, because the eviction may have to pass through
    /// another unresponsive node.
    fn evict_running_node(&mut self, node: NodeId, reason: String) {
        if !self.plan.keep_going
            && self.is_running()
            && self.state.is_running(node)
            && self.state.is_required(node)
        {
            let message = format!("lost {}: {reason}", self.plan.placement.get_hostname(node));
            self.failures.push_node_failure(Failure { exit_status: 1, message });
        }
        self.evict_node(node, reason);
    }

    /// A call whose timeout has passed waits for the nodes that are still starting.
    pub(super) fn handle_overdue_startup(&mut self) {
        let timeout = self.plan.node_timeout;
        if self.get_elapsed_time() >= timeout
            && !std::mem::replace(&mut self.is_startup_overdue, true)
        {
            self.evict_starting_nodes(&format!(
                "no answer within {timeout:?}, and a call whose PMIX_TIMEOUT has passed waits for \
                 it; see --node-timeout"
            ));
        }
    }

    pub(super) fn evict_starting_nodes(&mut self, reason: &str) {
        for node in self.state.starting_nodes().collect::<Vec<_>>() {
            self.evict_node(node, reason.into());
        }
    }
}
