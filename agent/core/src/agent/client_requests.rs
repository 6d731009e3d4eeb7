//! Dispatches the requests of local ranks.

use std::sync::Arc;

use bytes::Bytes;
use wireup_protocol::{
    client::{ClientRequest, GroupLeave, LeaderProposal, RequestId, Response},
    collective::{Annotation, Contribution},
    host::{AgentEvent, HostRequestId},
    peer::PeerMessage,
    service::{HostRequest, ServiceRequest},
    store::{Entry, StoreKey},
};
use wireup_types::{Encoded, Scope, Status, limits::Limit};

use super::Agent;
use crate::{
    clients::PendingRequest,
    collective::Caller,
    dmodex::CommittedValues,
    error::{ClientFault, Result},
    events,
    interface::{ClientId, Output},
    quota::{Reservation, Resource},
    validate::validate_request,
};

impl Agent {
    pub(super) fn handle_client_request(
        &mut self,
        client: ClientId,
        request: ClientRequest,
        size_bytes: usize,
    ) -> Result<()> {
        let context = &mut self.context;
        if !context.clients[client].is_connected() {
            return Ok(());
        }
        if let Err(invalid) = validate_request(&context.jobs, context.clients[client].id, &request)
        {
            context.disconnect_client(client, ClientFault::InvalidRequest(invalid));
            return Ok(());
        }
        if !matches!(request, ClientRequest::Blocked { .. }) {
            context.activity.record_client_message(client);
        }
        let reservation = Reservation::for_request(&request, size_bytes);
        if let Err(limit) = context.clients[client].quota.reserve(reservation) {
            self.refuse_request(client, &request, reservation, limit);
        } else if self.charge_group_info(client, &request) {
            self.execute_request(client, request, reservation)?;
        }
        Ok(())
    }

    /// A collective call cannot be refused, because the other members would wait for it. They do not
    /// wait for a rank that is disconnected.
    fn refuse_request(
        &mut self,
        client: ClientId,
        request: &ClientRequest,
        reservation: Reservation,
        limit: Limit,
    ) {
        const REFUSED: Status = Status::ERR_OUT_OF_RESOURCE;
        let (id, response) = match *request {
            ClientRequest::Dmodex(id, _) | ClientRequest::Topology(id) => {
                (id, Response::Status(REFUSED))
            }
            ClientRequest::Service(id, _) => (id, Response::Service(Box::new(Err(REFUSED)))),
            _ => return self.context.disconnect_client(client, ClientFault::LimitExceeded(limit)),
        };
        self.context.report_refused_call(client, limit);
        let request = self.context.clients.create_request(client, id, reservation);
        self.context.respond(request, response);
    }

    /// Each `PMIX_GROUP_INFO` value stays in the store under the group's context ID. Returns false
    /// if that exceeds the rank's quota.
    fn charge_group_info(&mut self, client: ClientId, request: &ClientRequest) -> bool {
        let (ClientRequest::Collective(.., contribution)
        | ClientRequest::Invitation(_, contribution)
        | ClientRequest::ConstructByName(.., contribution)) = request
        else {
            return true;
        };
        contribution.annotations.iter().all(|annotation| {
            let Annotation::GroupInfo(owner, name, value) = annotation else { return true };
            let entry =
                Entry { key: StoreKey::new(*owner, name), version: 0, value: Encoded(value) };
            self.context.charge(client, Resource::StoredBytes, entry.size())
        })
    }

    fn execute_request(
        &mut self,
        client: ClientId,
        request: ClientRequest,
        reservation: Reservation,
    ) -> Result<()> {
        let template = self.context.clients.create_request(client, RequestId(0), reservation);
        let pending = |id| template.with_id(id);
        let context = &mut self.context;
        if let Some(id) = request.get_id() {
            context.timed_calls.insert(context.timers.now(), &pending(id), &request);
        }
        match request {
            ClientRequest::Ping(id) => {
                context.respond(pending(id), Response::Status(Status::SUCCESS))
            }
            ClientRequest::Commit(puts) => return self.commit(client, &puts),
            ClientRequest::Collective(id, signature, contribution) => {
                let (collectives, mut deps) = self.borrow_collectives();
                let caller = Caller::WithMembers(pending(id));
                collectives.handle_call(&mut deps, caller, &signature, contribution);
            }
            ClientRequest::Invitation(signature, contribution) => {
                let (collectives, mut deps) = self.borrow_collectives();
                collectives.handle_invitation(&mut deps, template, &signature, contribution);
            }
            ClientRequest::ConstructByName(id, name, proposal, contribution) => {
                self.construct_by_name(pending(id), name, proposal, contribution);
            }
            ClientRequest::Dmodex(id, request) => {
                self.dmodex_client.handle_request(context, &self.store, pending(id), request);
            }
            ClientRequest::Notify(targets, event) => {
                events::forward_event(context, targets.as_ref(), &event);
            }
            ClientRequest::Leave(leave) => {
                context.clients[client].remove_group(leave.group);
                self.leave_group(leave);
            }
            ClientRequest::Abort(targets, status, message) => {
                // No response slows the rank down, so repeated requests are not passed on.
                if context.clients[client].add_abort_targets(&targets) {
                    let id = context.clients[client].id;
                    context.send_to_host(AgentEvent::Abort { id, status, message, targets });
                }
            }
            ClientRequest::Topology(id) => self.topology.handle_request(context, pending(id)),
            ClientRequest::Traffic(id) => {
                if context.clients.expects_response(&template) {
                    context.emit(Output::RespondWithTraffic(client, id));
                }
            }
            ClientRequest::Service(id, request) => self.execute_service(pending(id), *request),
            ClientRequest::GroupList(query_id, groups) => {
                self.status_queries.handle_group_list(context, client, query_id, groups);
            }
            ClientRequest::Blocked { has_other_threads } => {
                self.handle_blocked(client, has_other_threads)
            }
            ClientRequest::Quiesce(id) => {
                context.respond(pending(id), Response::Status(Status::SUCCESS));
                context.clients[client].quiesce();
            }
            ClientRequest::Finalize(sequence_numbers, groups) => {
                self.handle_finalize(client, sequence_numbers, &groups);
            }
        }
        Ok(())
    }

    fn commit(&mut self, client: ClientId, puts: &[(Scope, String, Bytes)]) -> Result<()> {
        if self.logs.commit(&mut self.context, &mut self.store, client, puts)? {
            let values = CommittedValues { store: &self.store, logs: &self.logs };
            let names = puts.iter().map(|(_, name, _)| name);
            self.dmodex_server.handle_commit(&mut self.context, values, client, names);
            self.try_export(client);
        }
        Ok(())
    }

    fn construct_by_name(
        &mut self,
        request: PendingRequest,
        name: Arc<str>,
        proposal: Option<LeaderProposal>,
        contribution: Contribution,
    ) {
        let (collectives, mut deps) = self.borrow_collectives();
        deps.bootstrap.take_retry_timeout(deps.context, &name, &[request.client]);
        match collectives.find_bootstrap(request.client, &name) {
            Some(signature) => {
                collectives.handle_call(
                    &mut deps,
                    Caller::ByName(request),
                    &signature,
                    contribution,
                );
            }
            None => deps.bootstrap.add_waiter(
                deps.context,
                deps.liveness,
                request,
                name,
                proposal,
                contribution,
            ),
        }
    }

    /// The member's own node records the leave at once, before the member's next request.
    fn leave_group(&mut self, leave: GroupLeave) {
        if self.liveness.groups.find_absence(leave.group, leave.member).is_some() {
            return;
        }
        for &node in self.context.get_participants(&leave.members).team.nodes() {
            if node != self.context.local_node() {
                self.context.send_to_node(node, PeerMessage::MemberLeft(leave.clone()));
            }
        }
        self.handle_leave(leave);
    }

    fn execute_service(&mut self, pending: PendingRequest, request: ServiceRequest) {
        let context = &mut self.context;
        let result = match request {
            ServiceRequest::Directory(request) => {
                return self.directory_replica.handle_request(
                    context,
                    &self.liveness,
                    pending,
                    request,
                );
            }
            ServiceRequest::Status(query) => {
                return self.status_queries.handle_client_request(context, pending, &query);
            }
            ServiceRequest::Host(request) => return self.forward_to_host(pending, request),
            ServiceRequest::GetCredential if self.host_issues_credentials => {
                return self.forward_to_host(pending, HostRequest::GetCredential);
            }
            ServiceRequest::ValidateCredential(credential) if self.host_issues_credentials => {
                return self.forward_to_host(pending, HostRequest::ValidateCredential(credential));
            }
            ServiceRequest::GetCredential => Ok(self
                .credentials
                .issue(context.jobs.get_proc(context.clients[pending.client].id))),
            ServiceRequest::ValidateCredential(credential) => {
                self.credentials.validate(&credential)
            }
            ServiceRequest::RegisterCleanup(targets, entries) => {
                self.cleanup.register(context, pending, &targets, entries)
            }
        };
        context.respond_to_service(pending, result);
    }

    fn forward_to_host(&mut self, pending: PendingRequest, request: HostRequest) {
        self.last_host_request_id += 1;
        let id = HostRequestId(self.last_host_request_id);
        self.host_requests.insert(id, pending);
        let caller = self.context.clients[pending.client].id;
        self.context.send_to_host(AgentEvent::HostRequest(id, caller, request));
    }
}
