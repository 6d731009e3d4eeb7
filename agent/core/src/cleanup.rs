//! The files and directories that ranks have registered for removal at their exit.

use wireup_protocol::{
    host::AgentEvent,
    service::{ServiceResponse, ServiceResult},
};
use wireup_types::{CleanupEntry, Members, Status, limits::OVERHEAD_BYTES};

use crate::{
    clients::PendingRequest,
    context::Context,
    interface::{ClientId, Output},
    quota::Resource,
};

#[derive(Default)]
pub(crate) struct CleanupTable {
    last_id: u64,
    requests: Vec<CleanupRequest>,
}

struct CleanupRequest {
    id: u64,
    /// The rank whose quota holds `size_bytes` for this request.
    owner: ClientId,
    size_bytes: usize,
    /// The entries are removed when the processes of these ranks have ended.
    running_clients: Vec<ClientId>,
    entries: Vec<CleanupEntry>,
}

impl CleanupTable {
    pub fn register(
        &mut self,
        context: &mut Context,
        request: PendingRequest,
        targets: &Members,
        entries: Vec<CleanupEntry>,
    ) -> ServiceResult {
        let mut running_clients = context.get_participants(targets).clients.clone();
        running_clients.retain(|&client| context.clients[client].exit.is_none());
        if running_clients.is_empty() {
            return Err(Status::ERR_NOT_FOUND);
        }
        let size_bytes = request.reservation.size_bytes()
            + size_of_val(&*running_clients)
            + entries.len().max(1) * OVERHEAD_BYTES;
        let (owner, quota) = (request.client, &mut context.clients[request.client].quota);
        if let Err(limit) = quota.add(Resource::CleanupBytes, size_bytes) {
            quota.subtract(Resource::CleanupBytes, size_bytes);
            context.report_refused_call(owner, limit);
            return Err(Status::ERR_OUT_OF_RESOURCE);
        }
        self.last_id += 1;
        let id = self.last_id;
        context.send_to_host(AgentEvent::PendingCleanup(id, entries.clone()));
        self.requests.push(CleanupRequest { id, owner, size_bytes, running_clients, entries });
        Ok(ServiceResponse::Done)
    }

    pub fn handle_exit(&mut self, context: &mut Context, client: ClientId) {
        let is_due = |request: &mut CleanupRequest| {
            request.running_clients.retain(|&other| other != client);
            request.running_clients.is_empty()
        };
        for request in self.requests.extract_if(.., is_due) {
            context.clients[request.owner]
                .quota
                .subtract(Resource::CleanupBytes, request.size_bytes);
            context.emit(Output::RemovePaths(request.entries));
            context.send_to_host(AgentEvent::PendingCleanup(request.id, Vec::new()));
        }
    }

    pub fn take_all(&mut self) -> Vec<CleanupEntry> {
        self.requests.drain(..).flat_map(|request| request.entries).collect()
    }

    pub fn retained_count(&self) -> usize {
        self.requests.len()
    }
}
