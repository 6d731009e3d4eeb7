//! The primary's part in the directory: holds all records, and executes the calls of all nodes.

use foldhash::HashSet;
use wireup_protocol::{
    peer::{DirectoryMessage, DirectoryRecord, PeerMessage, ProcLocation},
    service::{DirectoryRequest, Persistence, Published, ServiceResponse, ServiceResult},
};
use wireup_types::{
    Encoded, JobId, NodeId, ProcId, Range, Status, Value,
    limits::{CALL_BYTES, PUBLISHED_BYTES},
};

use super::table::{RecordTable, create_records, estimate_size};
use crate::{
    context::Context,
    interface::Output,
    timers::{Timer, TimerId},
};

#[derive(Default)]
pub(crate) struct DirectoryPrimary {
    records: RecordTable,
    /// The nodes whose replicas have arrived since a fail-over.
    replica_senders: HashSet<NodeId>,
    queued_calls: Vec<QueuedCall>,
    /// The bytes that lookups have returned since the links were last drained.
    returned_bytes: usize,
}

struct QueuedCall {
    id: u64,
    caller: ProcLocation,
    request: DirectoryRequest,
    timer: Option<TimerId>,
    cancel_status: Option<Status>,
}

fn send_message(context: &mut Context, node: NodeId, message: DirectoryMessage) {
    context.send_to_node(node, PeerMessage::Directory(Box::new(message)));
}

impl DirectoryPrimary {
    pub fn handle_request(
        &mut self,
        context: &mut Context,
        id: u64,
        caller: ProcLocation,
        request: DirectoryRequest,
    ) {
        let timer = match request {
            DirectoryRequest::Lookup { timeout: Some(timeout), .. } => {
                Some(context.timers.start(timeout, Timer::Lookup))
            }
            _ => None,
        };
        self.queued_calls.push(QueuedCall { id, caller, request, timer, cancel_status: None });
        self.execute_ready(context);
    }

    pub fn handle_replica(
        &mut self,
        context: &mut Context,
        sender: NodeId,
        records: Vec<DirectoryRecord>,
    ) {
        self.records.extend(records);
        self.replica_senders.insert(sender);
        self.execute_ready(context);
    }

    pub fn handle_exit(&mut self, context: &mut Context, id: ProcId) {
        self.records.expire_process(id);
        self.drop_calls(context, |caller| caller.id == id);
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
        self.records.remove_if(|record| {
            record.publisher.node == node && record.persistence == Persistence::Process
        });
        self.drop_calls(context, |caller| caller.node == node);
        self.execute_ready(context);
    }

    /// Makes a lookup of `node` fail with `status`, if it waits for a key.
    pub fn handle_cancel(&mut self, context: &mut Context, node: NodeId, id: u64, status: Status) {
        if let Some(call) =
            self.queued_calls.iter_mut().find(|call| (call.caller.node, call.id) == (node, id))
        {
            call.cancel_status = Some(status);
            self.execute_ready(context);
        }
    }

    /// Whether results wait until the links have sent earlier ones.
    pub fn is_throttled(&self) -> bool {
        self.returned_bytes > CALL_BYTES.max
    }

    pub fn handle_links_drained(&mut self, context: &mut Context) {
        self.returned_bytes = 0;
        self.execute_ready(context);
    }

    pub fn retained_count(&self) -> usize {
        self.queued_calls.len()
    }

    fn drop_calls(&mut self, context: &mut Context, predicate: impl Fn(ProcLocation) -> bool) {
        for call in self.queued_calls.extract_if(.., |call| predicate(call.caller)) {
            context.timers.cancel(call.timer);
        }
    }

    /// Executes the calls that need not wait any longer.
    pub fn execute_ready(&mut self, context: &mut Context) {
        let has_all_records = || {
            context.local_node() == NodeId(0)
                || context.live_nodes().all(|node| self.replica_senders.contains(&node))
        };
        let mut may_progress = !self.queued_calls.is_empty() && has_all_records();
        while std::mem::take(&mut may_progress) {
            for call in std::mem::take(&mut self.queued_calls) {
                let Some(result) = self.try_execute(context, &call) else {
                    self.queued_calls.push(call);
                    continue;
                };
                may_progress |= matches!(call.request, DirectoryRequest::Publish(..));
                context.timers.cancel(call.timer);
                send_message(
                    context,
                    call.caller.node,
                    DirectoryMessage::Response(call.id, result),
                );
            }
        }
    }

    /// Returns `None` if the call has to wait.
    fn try_execute(&mut self, context: &mut Context, call: &QueuedCall) -> Option<ServiceResult> {
        match &call.request {
            DirectoryRequest::Publish(range, persistence, values) => {
                Some(self.publish(call.caller, *range, *persistence, values))
            }
            DirectoryRequest::Unpublish(range, keys) => {
                let is_found = self.records.unpublish(call.caller.id, *range, keys);
                Some(is_found.then_some(ServiceResponse::Done).ok_or(Status::ERR_NOT_FOUND))
            }
            DirectoryRequest::Lookup { range, keys, wait_for, .. } => {
                let find = |key: &String| self.records.find(key, call.caller, *range).cloned();
                let found: Vec<_> = keys.iter().filter_map(find).collect();
                if found.len() >= *wait_for {
                    return self.try_return(context, found);
                }
                let is_expired = context.timers.has_expired(call.timer);
                call.cancel_status.or(is_expired.then_some(Status::ERR_TIMEOUT)).map(Err)
            }
        }
    }

    fn publish(
        &mut self,
        publisher: ProcLocation,
        range: Range,
        persistence: Persistence,
        values: &[(String, Value)],
    ) -> ServiceResult {
        let mut keys = HashSet::default();
        for (key, _) in values {
            if !keys.insert(key) || self.records.is_duplicate(key, publisher, range) {
                return Err(Status::ERR_DUPLICATE_KEY);
            }
        }
        let records = create_records(publisher, range, persistence, values);
        let size_bytes: usize = records.iter().map(estimate_size).sum();
        if self.records.get_published_bytes(publisher.id) + size_bytes > PUBLISHED_BYTES.max {
            return Err(Status::ERR_OUT_OF_RESOURCE);
        }
        self.records.extend(records);
        Ok(ServiceResponse::Done)
    }

    /// Turns the records that a lookup has `found` into its result. Each result is a copy, and many
    /// lookups may wait for one large value, so this returns `None` while too much is unsent.
    fn try_return(
        &mut self,
        context: &mut Context,
        found: Vec<DirectoryRecord>,
    ) -> Option<ServiceResult> {
        let size_bytes: usize = found.iter().map(estimate_size).sum();
        if found.is_empty() {
            return Some(Err(Status::ERR_NOT_FOUND));
        } else if size_bytes > CALL_BYTES.max {
            return Some(Err(Status::ERR_OUT_OF_RESOURCE));
        } else if self.is_throttled() {
            return None;
        }
        self.returned_bytes += size_bytes;
        if self.is_throttled() {
            context.emit(Output::AwaitLinksDrained);
        }
        let values: Result<_, _> =
            found.into_iter().map(|record| self.read_record(context, record)).collect();
        Some(values.map(ServiceResponse::Found))
    }

    fn read_record(
        &mut self,
        context: &mut Context,
        DirectoryRecord { publisher, range, persistence, key, value }: DirectoryRecord,
    ) -> Result<Published, Status> {
        if persistence == Persistence::FirstRead {
            self.records.remove(&key, publisher.id, range);
            let message = DirectoryMessage::Consumed(key.clone(), publisher.id, range);
            send_message(context, publisher.node, message);
        }
        let value = Encoded(&value).decode()?;
        Ok(Published { publisher: context.jobs.get_proc(publisher.id), key, value })
    }
}
