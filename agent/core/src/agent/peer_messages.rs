//! Dispatches the messages of other agents and of the failure detector.

use wireup_protocol::{
    client::GroupLeave,
    heartbeat::DetectorMessage,
    peer::{DirectoryMessage, PeerMessage, ProcLocation},
};
use wireup_types::NodeId;

use super::Agent;
use crate::{
    dmodex::CommittedValues,
    error::{AgentError, Result},
    events,
};

impl Agent {
    pub(super) fn handle_peer_message(
        &mut self,
        sender: NodeId,
        message: PeerMessage,
    ) -> Result<()> {
        let context = &mut self.context;
        match message {
            _ if context.is_node_lost(sender) => {}
            PeerMessage::Collective(message) => self.collectives.handle_message(sender, message),
            PeerMessage::Membership(message) => {
                return self.handle_membership_message(sender, message);
            }
            PeerMessage::Shutdown { is_aborted } => {
                if let Some(mode) = &mut self.resource_manager {
                    mode.handle_departure(context, sender, is_aborted);
                }
                self.collectives.handle_node_loss(sender);
            }
            PeerMessage::DmodexQuery(query) => {
                let values = CommittedValues { store: &self.store, logs: &self.logs };
                let is_terminated = self.liveness.is_terminated(query.request.owner);
                self.dmodex_server.handle_query(context, values, sender, query, is_terminated);
            }
            PeerMessage::DmodexResponse(response) => {
                return self.dmodex_client.handle_response(context, &mut self.store, &response);
            }
            PeerMessage::DmodexOwnerBlocked(query_id, collective, open_time) => {
                let has_entered = |client| self.collectives.has_entered(collective, client);
                self.dmodex_client.handle_owner_blocked(
                    context,
                    query_id,
                    (collective, open_time),
                    has_entered,
                );
            }
            PeerMessage::DmodexCancel(query_id) => {
                let values = CommittedValues { store: &self.store, logs: &self.logs };
                self.dmodex_server.stop_waiting(context, values, (sender, query_id));
            }
            PeerMessage::Bootstrap(name, message) => {
                if let Some(signature) = self.bootstrap.handle_message(context, name, message) {
                    let (collectives, mut deps) = self.borrow_collectives();
                    collectives.start_bootstrap(&mut deps, signature);
                }
            }
            PeerMessage::Event(targets, event) => {
                events::deliver_event(context, targets.as_ref(), event)
            }
            PeerMessage::MemberLeft(leave) => self.handle_leave(leave),
            PeerMessage::Directory(message) => self.handle_directory_message(sender, *message),
            PeerMessage::Status(message) => {
                let list_collectives = |context: &_| self.collectives.list_pending(context);
                self.status_queries.handle_message(context, sender, *message, list_collectives);
            }
            PeerMessage::ProcFailed(failure, namespace) => {
                self.handle_proc_failure(failure, namespace)
            }
        }
        Ok(())
    }

    pub(super) fn handle_leave(&mut self, leave: GroupLeave) {
        let (group, (collectives, mut deps)) = (leave.group, self.borrow_collectives());
        let is_empty = deps.liveness.groups.handle_leave(deps.context, leave);
        collectives.handle_leave(&mut deps, group);
        if is_empty {
            deps.liveness.groups.close(deps.context, group, false);
        }
    }

    fn handle_directory_message(&mut self, sender: NodeId, message: DirectoryMessage) {
        let Self {
            context, liveness, directory_primary: primary, directory_replica: replica, ..
        } = self;
        match message {
            DirectoryMessage::Request(call_id, id, request) => {
                primary.handle_request(
                    context,
                    call_id,
                    ProcLocation { id, node: sender },
                    request,
                );
            }
            DirectoryMessage::Replica(records) => primary.handle_replica(context, sender, records),
            DirectoryMessage::Cancel(call_id, status) => {
                primary.handle_cancel(context, sender, call_id, status)
            }
            DirectoryMessage::ProcEnded(id) => primary.handle_exit(context, id),
            DirectoryMessage::Response(call_id, result) => {
                replica.handle_response(context, liveness, call_id, result)
            }
            DirectoryMessage::Consumed(key, id, range) => replica.handle_consumed(&key, id, range),
        }
    }

    pub(super) fn handle_detector_message(&mut self, message: &DetectorMessage) -> Result<()> {
        match *message {
            DetectorMessage::Echo(sent_at) => {
                self.lease
                    .iter_mut()
                    .for_each(|lease| lease.handle_echo(&mut self.context, sent_at));
            }
            DetectorMessage::NodeLost(node) if node == self.context.local_node() => {
                return Err(AgentError::Evicted);
            }
            DetectorMessage::NodeLost(node) => self.collectives.handle_node_loss(node),
        }
        Ok(())
    }
}
