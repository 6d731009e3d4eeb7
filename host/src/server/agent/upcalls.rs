//! Passes the calls of an agent's ranks to the resource manager.

use std::sync::Arc;

use bytes::Bytes;
use wireup_protocol::{
    frame,
    host::{AgentCommand, HostRequestId},
    service::{HostRequest, ServiceResponse, ServiceResult},
    upcall::{GatherRequest, Upcall},
};
use wireup_types::{Proc, ProcId, Status};

use super::{HostedAgent, RegisteredClient, State};
use crate::server::{Callback, HostKind, ResourceManager, Result, sanitize::sanitize_upcall};

/// With this many upcalls about one client pending, the next one is delayed.
const MAX_PENDING_UPCALLS: u8 = 16;

impl HostedAgent {
    pub(super) fn handle_host_request(
        self: &Arc<Self>,
        state: &mut State,
        request_id: HostRequestId,
        id: ProcId,
        request: HostRequest,
    ) {
        if let Some(result) = self.start_request(state, request_id, id, request).transpose() {
            state.send_command(AgentCommand::HostResponse(request_id, result));
        }
    }

    /// Returns `None` if an upcall will respond.
    fn start_request(
        self: &Arc<Self>,
        state: &mut State,
        request_id: HostRequestId,
        id: ProcId,
        request: HostRequest,
    ) -> Result<Option<ServiceResponse>> {
        let client = state.clients.get_mut(&id).ok_or(Status::ERR_NOT_FOUND)?;
        let (proc, manager, agent) =
            (client.info.proc.clone(), &self.settings.manager, self.clone());
        let reservation = match &request {
            // A client has at most one of these pending.
            HostRequest::Upcall(Upcall::Finalize) => None,
            HostRequest::GetCredential => Some(self.upcall_quota.reserve(0)?),
            request => Some(self.upcall_quota.reserve(frame::encoded_len(request))?),
        };
        let respond: Callback<ServiceResponse> = Box::new(move |result: ServiceResult| {
            drop(reservation);
            if let Ok(ServiceResponse::Namespace(name)) = &result {
                agent.settings.other_namespaces.attach_spawned(&agent, name);
            }
            agent.state.lock().send_command(AgentCommand::HostResponse(request_id, result));
        });
        match request {
            HostRequest::GetCredential => {
                let callback = |result: Result<_>| respond(result.map(ServiceResponse::Credential));
                manager.get_credential(proc, Box::new(callback));
            }
            HostRequest::ValidateCredential(credential) => {
                let callback =
                    |owner: Result<_>| respond(owner.map(ServiceResponse::CredentialOwner));
                manager.validate_credential(proc, credential, Box::new(callback));
            }
            HostRequest::Upcall(Upcall::Finalize) => {
                client.initialized = false;
                // A resource manager that has not completed the last upcall may never complete one.
                if !client.reported_initialized
                    || client.is_finalize_pending
                    || client.pending_upcall_count == MAX_PENDING_UPCALLS
                {
                    return Ok(Some(ServiceResponse::Done));
                }
                client.is_finalize_pending = true;
                self.report_client_state(id, client, Some(respond));
            }
            HostRequest::Upcall(Upcall::QueryServer(queries)) => {
                let jobs = state.jobs.values().map(|job| &job.namespace.registration.job);
                let mut results = self.settings.process_sets.query(&Vec::from_iter(jobs), &queries);
                results.extend(self.settings.inventory.query(self.get_hostname(), &queries));
                results.first().ok_or(Status::ERR_NOT_FOUND)?;
                return Ok(Some(ServiceResponse::Infos(results)));
            }
            // These read the state of other agents, so they must not hold this one's lock.
            HostRequest::Upcall(Upcall::DescribeNamespace(name))
                if self.host_kind == HostKind::Generic =>
            {
                let agent = self.clone();
                manager.defer(Box::new(move || {
                    let info = agent.settings.other_namespaces.describe(&agent, &name);
                    respond(info.map(|info| ServiceResponse::JobInfo(info.into())));
                }));
            }
            HostRequest::Upcall(Upcall::Gather(request)) if self.host_kind == HostKind::Generic => {
                let agent = self.clone();
                manager.defer(Box::new(move || agent.start_gather((id, proc), *request, respond)));
            }
            HostRequest::Upcall(Upcall::PushInput(..)) => return Err(Status::ERR_NOT_SUPPORTED),
            HostRequest::Upcall(mut upcall) if self.host_kind == HostKind::Generic => {
                sanitize_upcall(&mut upcall, &proc, self.user)?;
                manager.start_upcall(proc, upcall, respond);
            }
            _ => return Err(Status::ERR_NOT_SUPPORTED),
        }
        Ok(None)
    }

    /// Adds the caller to a gather, once the agent has exported the caller's entries.
    fn start_gather(
        self: Arc<Self>,
        (id, caller): (ProcId, Proc),
        request: GatherRequest,
        respond: Callback<ServiceResponse>,
    ) {
        let (agent, includes_entries) = (self.clone(), request.includes_entries);
        let on_exported: Callback<Bytes> = Box::new(move |entries| {
            let reserve = |entries: Bytes| {
                agent.upcall_quota.reserve(entries.len()).map(|quota| (entries, quota))
            };
            let entries = entries.and_then(reserve);
            agent.settings.manager.clone().defer(Box::new(move || match entries {
                Ok(entries) => {
                    agent
                        .settings
                        .other_namespaces
                        .clone()
                        .gather(&agent, caller, request, entries, respond);
                }
                Err(status) => respond(Err(status)),
            }));
        });
        match includes_entries {
            // This fails only if the caller or its agent has ended, so that nothing awaits a response.
            true => _ = self.state.lock().request_export(id, on_exported),
            false => on_exported(Ok(Bytes::new())),
        }
    }

    /// Reports that a client has initialized or finalized, and calls `respond` when the resource
    /// manager has completed that upcall. Slurm completes only the finalize upcall.
    pub(super) fn report_client_state(
        self: &Arc<Self>,
        id: ProcId,
        client: &mut RegisteredClient,
        respond: Option<Callback<ServiceResponse>>,
    ) {
        if client.reported_initialized == client.initialized
            || client.pending_upcall_count == MAX_PENDING_UPCALLS
        {
            return;
        }
        (client.reported_initialized, client.pending_upcall_count) =
            (client.initialized, client.pending_upcall_count + 1);
        let agent = self.clone();
        let on_complete = move |_| {
            let mut state = agent.state.lock();
            let State { clients, closing, .. } = &mut *state;
            if let Some(client) = clients.get_mut(&id).filter(|_| !*closing) {
                client.pending_upcall_count -= 1;
                client.is_finalize_pending &= respond.is_none();
                agent.report_client_state(id, client, None);
            }
            drop(state);
            respond.into_iter().for_each(|respond| respond(Ok(ServiceResponse::Done)));
        };
        let notify = if client.reported_initialized {
            ResourceManager::notify_connected
        } else {
            ResourceManager::notify_finalized
        };
        notify(&*self.settings.manager, client.info.clone(), Box::new(on_complete));
    }
}
