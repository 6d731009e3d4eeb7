//! Every node's part in the directory: forwards its ranks' calls, and keeps what they have published.

use std::collections::BTreeMap;

use wireup_protocol::{
    peer::{DirectoryMessage, PeerMessage, ProcLocation},
    service::{DirectoryRequest, ServiceResult},
};
use wireup_types::{
    JobId, NodeId, ProcId, Range, Status,
    limits::{CALL_BYTES, PUBLISHED_BYTES},
    rank_list::{MAX_LISTED_ITEMS, join_truncated},
};

use super::table::{RecordTable, create_records};
use crate::{
    clients::PendingRequest,
    context::Context,
    interface::ClientId,
    liveness::Liveness,
    timers::{Timer, TimerId},
};

pub(crate) struct DirectoryReplica {
    primary: NodeId,
    last_call_id: u64,
    pending: BTreeMap<u64, PendingCall>,
    records: RecordTable,
}

struct PendingCall {
    pending: PendingRequest,
    request: DirectoryRequest,
    /// Runs for the node timeout once a process has failed, since that may have been about to publish.
    abort_timer: Option<TimerId>,
    /// Set once the primary has been told to fail the lookup.
    cancel_status: Option<Status>,
}

impl PendingCall {
    fn check_failures(&mut self, context: &mut Context, liveness: &Liveness, call_id: u64) {
        if self.abort_timer.is_none()
            && matches!(self.request, DirectoryRequest::Lookup { wait_for: 1.., timeout: None, .. })
            && liveness.has_unacknowledged_failure(self.pending.client)
        {
            self.abort_timer =
                Some(context.timers.start(context.node_timeout(), Timer::LookupAbort(call_id)));
        }
    }
}

impl DirectoryReplica {
    pub fn new() -> Self {
        let (pending, records) = Default::default();
        Self { primary: NodeId(0), last_call_id: 0, pending, records }
    }

    fn send_to_primary(&self, context: &mut Context, message: DirectoryMessage) {
        context.send_to_node(self.primary, PeerMessage::Directory(Box::new(message)));
    }

    fn send_call(&self, context: &mut Context, call_id: u64) {
        let PendingCall { pending, request, cancel_status, .. } = &self.pending[&call_id];
        let caller = context.clients[pending.client].id;
        self.send_to_primary(context, DirectoryMessage::Request(call_id, caller, request.clone()));
        if let Some(status) = *cancel_status {
            self.send_to_primary(context, DirectoryMessage::Cancel(call_id, status));
        }
    }

    pub fn handle_request(
        &mut self,
        context: &mut Context,
        liveness: &Liveness,
        pending: PendingRequest,
        request: DirectoryRequest,
    ) {
        self.last_call_id += 1;
        let mut call = PendingCall { pending, request, abort_timer: None, cancel_status: None };
        call.check_failures(context, liveness, self.last_call_id);
        self.pending.insert(self.last_call_id, call);
        self.send_call(context, self.last_call_id);
    }

    pub fn handle_failure(&mut self, context: &mut Context, liveness: &Liveness) {
        for (&call_id, call) in &mut self.pending {
            call.check_failures(context, liveness, call_id);
        }
    }

    /// Only the primary ends a lookup, so that none consumes a first-read value and then fails.
    pub fn cancel_lookup(&mut self, context: &mut Context, call_id: u64, status: Status) {
        self.pending.entry(call_id).and_modify(|call| call.cancel_status = Some(status));
        self.send_to_primary(context, DirectoryMessage::Cancel(call_id, status));
    }

    /// Cancels the lookups of the ranks that are blocked.
    pub fn break_deadlock(&mut self, context: &mut Context) {
        let blocked = self
            .pending
            .iter()
            .filter(|(_, call)| context.activity.is_blocked(call.pending.client));
        for call_id in blocked.map(|(&call_id, _)| call_id).collect::<Vec<_>>() {
            self.cancel_lookup(context, call_id, Status::ERR_NOT_FOUND);
        }
    }

    /// Returns the rank of each lookup that waits, and what it waits for.
    pub fn describe_waits(&self) -> impl Iterator<Item = (ClientId, String)> {
        self.pending.values().filter_map(|call| {
            let DirectoryRequest::Lookup { keys, wait_for: 1.., .. } = &call.request else {
                return None;
            };
            let keys =
                join_truncated(keys.iter().map(|key| format!("{key:?}")), ", ", MAX_LISTED_ITEMS);
            Some((call.pending.client, format!("a publisher of {keys}")))
        })
    }

    pub fn handle_response(
        &mut self,
        context: &mut Context,
        liveness: &mut Liveness,
        call_id: u64,
        result: ServiceResult,
    ) {
        let Some(PendingCall { pending, request, abort_timer, .. }) = self.pending.remove(&call_id)
        else {
            return;
        };
        context.timers.cancel(abort_timer);
        let id = context.clients[pending.client].id;
        match (request, &result) {
            (DirectoryRequest::Publish(range, persistence, values), Ok(_)) => {
                let publisher = ProcLocation { id, node: context.local_node() };
                self.records.extend(create_records(publisher, range, persistence, &values));
            }
            (DirectoryRequest::Unpublish(range, keys), Ok(_)) => {
                self.records.unpublish(id, range, &keys);
            }
            (DirectoryRequest::Publish(..), Err(Status::ERR_OUT_OF_RESOURCE)) => {
                context.report_refused_call(pending.client, PUBLISHED_BYTES);
            }
            (_, Err(Status::ERR_OUT_OF_RESOURCE)) => {
                context.report_refused_call(pending.client, CALL_BYTES);
            }
            (_, Err(Status::ERR_LOST_CONNECTION)) => liveness.acknowledge_all(pending.client),
            _ => {}
        }
        context.respond_to_service(pending, result);
    }

    pub fn handle_consumed(&mut self, key: &str, publisher: ProcId, range: Range) {
        self.records.remove(key, publisher, range);
    }

    /// Most ranks leave nothing at the primary, and their exit costs no message.
    pub fn handle_exit(&mut self, context: &mut Context, client: ClientId) {
        let id = context.clients[client].id;
        let mut dropped_count = 0;
        for (_, call) in self.pending.extract_if(.., |_, call| call.pending.client == client) {
            context.timers.cancel(call.abort_timer);
            context.discard(call.pending);
            dropped_count += 1;
        }
        if self.records.expire_process(id) || dropped_count > 0 {
            self.send_to_primary(context, DirectoryMessage::ProcEnded(id));
        }
    }

    /// A lookup returns the publisher's name, so these namespaces must not expire.
    pub fn list_publisher_jobs(&self) -> impl Iterator<Item = JobId> {
        self.records.list_publisher_jobs()
    }

    /// Removes a key that every node removes by itself.
    pub fn remove_key(&mut self, key: &str) {
        self.records.remove_key(key);
    }

    pub fn handle_job_end(&mut self, job: JobId) {
        self.records.expire_namespace(job);
    }

    pub fn handle_node_loss(&mut self, context: &mut Context, node: NodeId) {
        if node == self.primary {
            self.primary = context.live_nodes().next().expect("this node is not lost");
            let records = self.records.iter().cloned().collect();
            self.send_to_primary(context, DirectoryMessage::Replica(records));
            self.pending.keys().for_each(|&call_id| self.send_call(context, call_id));
        }
    }

    /// The primary, if it owes this node a response.
    pub fn awaited_node(&self) -> Option<NodeId> {
        (!self.pending.is_empty()).then_some(self.primary)
    }

    pub fn retained_count(&self) -> usize {
        self.pending.len()
    }
}
