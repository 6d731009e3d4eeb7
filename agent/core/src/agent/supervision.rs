//! Passes stalls, link outages and overdue calls to whatever watches the other nodes: the lease
//! under a launcher, and the membership protocol under a resource manager.

use std::{collections::BTreeSet, time::Instant};

use wireup_protocol::{
    heartbeat::{HeartbeatMessage, heartbeat_interval},
    host::AgentEvent,
};
use wireup_types::NodeId;

use super::Agent;
use crate::{error::Result, interface::Output, timed_calls::Responder, timers::Timer};

impl Agent {
    #[inline]
    pub(super) fn advance_clock(&mut self, now: Instant) {
        if self.context.timers.set_now(now)
            && let Some(lease) = &mut self.lease
        {
            lease.update_validity(&mut self.context);
        }
    }

    /// The nodes that owe a response to a Get or lookup whose timeout has passed.
    fn overdue_responders(&self) -> impl Iterator<Item = NodeId> {
        let context = &self.context;
        let responders = context.timed_calls.overdue_responders(context.timers.now());
        responders.filter_map(|responder| match responder {
            Responder::NodeOf(owner) => context.jobs.find_node(owner),
            Responder::DirectoryPrimary => context.live_nodes().next(),
        })
    }

    /// The other live nodes without which a call whose timeout has passed cannot end.
    pub(super) fn list_overdue_nodes(&self) -> BTreeSet<NodeId> {
        let context = &self.context;
        let teams = self.collectives.overdue_teams().flat_map(|team| team.nodes().iter().copied());
        let nodes = teams.chain(self.overdue_responders());
        nodes.filter(|&node| node != context.local_node() && !context.is_node_lost(node)).collect()
    }

    pub(super) fn send_heartbeat(&mut self) -> Result<()> {
        let overdue_nodes = self.list_overdue_nodes();
        let lease = self.lease.as_mut().expect("the lease starts the heartbeat timer");
        lease.send_heartbeat(&mut self.context, &overdue_nodes)
    }

    /// Under a resource manager, bounds the calls that wait for the other nodes' addresses.
    pub(super) fn check_address_exchange(&mut self) -> Result<()> {
        let is_overdue = !self.list_overdue_nodes().is_empty();
        let is_blocked = (self.collectives.awaited_nodes())
            .chain(self.dmodex_client.awaited_nodes())
            .chain(self.directory_replica.awaited_node())
            .chain(self.status_queries.awaited_nodes())
            .any(|node| node != self.context.local_node());
        let mode = self.resource_manager.as_mut().expect("the caller has checked the mode");
        mode.check_startup(&mut self.context, is_blocked, is_overdue)
    }

    /// Until the lease starts, tells the launcher of overdue calls through the host.
    pub(super) fn check_startup(&mut self) {
        if self.lease.is_some() || self.resource_manager.is_some() {
            return;
        }
        if !self.list_overdue_nodes().is_empty() {
            self.context.send_to_host(AgentEvent::StartupOverdue);
        }
        let context = &mut self.context;
        if context.jobs.node_count() > 1 {
            context.timers.start(heartbeat_interval(context.node_timeout()), Timer::Startup);
        }
    }

    pub(super) fn handle_link_down(&mut self, node: NodeId, report: String) {
        let context = &mut self.context;
        match (&mut self.resource_manager, &self.lease) {
            (Some(mode), _) => mode.handle_link_down(context, node, &report),
            // The launcher is still starting some node, and has sent no addresses.
            (None, None) => {}
            (None, Some(_)) if node.0 == context.jobs.node_count() => {
                context.send_notice(format!("cannot reach the launcher: {report}"));
            }
            (None, Some(_)) => {
                let hostname = context.jobs.hostname(node);
                context.send_notice(format!("cannot reach {hostname}: {report}"));
                context.emit(Output::SendToDetector(HeartbeatMessage::LinkDown(node)));
            }
        }
    }

    pub(super) fn handle_link_up(&mut self, node: NodeId) {
        if let Some(mode) = &mut self.resource_manager {
            mode.membership
                .iter_mut()
                .for_each(|membership| membership.handle_link_up(&mut self.context, node));
        } else if self.lease.is_some() {
            self.context.emit(Output::SendToDetector(HeartbeatMessage::LinkUp(node)));
        }
    }
}
