//! Waits for the nodes to start, and sends the agents each other's addresses.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use tracing::{debug, info};
use wireup_protocol::host::AgentCommand;
use wireup_types::{ListenAddresses, NodeId};

use super::{ConsoleItem, ControllerOutput, JobController, Timer};

/// A launch that takes longer than this shows its progress.
pub(super) const PROGRESS_DELAY: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// How long the addresses wait for the hosts that have no ranks. It limits the number of broadcasts.
const OPTIONAL_NODE_DELAY: Duration = Duration::from_millis(500);

impl JobController<'_> {
    pub(super) fn handle_node_ready(&mut self, node: NodeId, addresses: ListenAddresses) {
        debug!(host = %self.plan.placement.get_hostname(node), elapsed = ?self.get_elapsed_time(), "node is ready");
        self.state.mark_running(node, addresses);
        self.has_unsent_addresses = true;
        if self.are_peers_sent {
            // The node finds the earlier addresses in its channel, and so starts its lease.
            self.outputs.push(ControllerOutput::WatchNodes(vec![node]));
        }
    }

    /// Sends the addresses once all nodes are ready, or shortly after all nodes with ranks are.
    pub(super) fn advance_startup(&mut self) {
        if self.is_startup_complete || self.state.has_starting_ranks() {
            return;
        }
        if self.state.starting_nodes().next().is_none() {
            self.send_peers();
        } else if self.has_unsent_addresses && self.timers.get_deadline(&Timer::SendPeers).is_none()
        {
            self.set_timer(Timer::SendPeers, OPTIONAL_NODE_DELAY);
        }
    }

    pub(super) fn send_peers(&mut self) {
        // The agents' leases start with `SetPeers`, so it must wait until a suspension is over.
        if self.suspending_nodes.is_some() {
            return;
        }
        self.timers.cancel(&Timer::SendPeers);
        self.timers.cancel(&Timer::Progress);
        if std::mem::take(&mut self.is_progress_shown) {
            self.outputs.write(ConsoleItem::Progress(String::new()));
        }
        let nodes: Vec<_> = self.state.running_nodes().collect();
        info!(nodes = nodes.len(), elapsed = ?self.get_elapsed_time(), "agents are ready; sending addresses");
        if !std::mem::replace(&mut self.are_peers_sent, true) {
            self.outputs.push(ControllerOutput::WatchNodes(nodes));
        }
        let addresses = self.state.list_addresses();
        self.has_unsent_addresses = false;
        self.is_startup_complete = self.state.starting_nodes().next().is_none();
        if self.is_startup_complete {
            self.timers.cancel(&Timer::Launch);
            self.report_alias(&addresses);
        }
        let failure_detector = self.detector_addresses.clone();
        self.outputs.broadcast_to_agents(AgentCommand::SetPeers { addresses, failure_detector });
    }

    /// Names the first two nodes that have turned out to be one host, although their names form a
    /// numbered series and resolve to different addresses.
    fn report_alias(&mut self, addresses: &[ListenAddresses]) {
        let mut nodes_by_addresses = HashMap::new();
        let alias = self.plan.placement.nodes.iter().zip(addresses).find_map(|(node, listener)| {
            let ips = Vec::from_iter(listener.addresses.iter().map(SocketAddr::ip));
            let is_routable = ips.iter().any(|ip| !ip.is_loopback());
            let first = is_routable.then(|| nodes_by_addresses.insert(ips, node))??;
            (!first.is_local() || !node.is_local()).then_some((&first.name, &node.name))
        });
        if let Some((first, second)) = alias {
            self.outputs.print_message(&format!(
                "warning: {first} and {second} have the same addresses, but their ranks are placed \
                 as if on two hosts; list each host under one name"
            ));
        }
    }

    pub(super) fn show_progress(&mut self) {
        let Some(awaited_node) = self.state.starting_nodes().next() else { return };
        self.outputs.write(ConsoleItem::Progress(format!(
            "wireup: {} of {} hosts ready, waiting for {}",
            self.state.running_nodes().count(),
            self.plan.placement.node_count(),
            self.plan.placement.get_hostname(awaited_node),
        )));
        self.is_progress_shown = true;
        self.set_timer(Timer::Progress, PROGRESS_INTERVAL);
    }
}
