//! Answers queries for the values of local ranks.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytes::Bytes;
use foldhash::HashMap;
use wireup_collectives::{LamportTime, OperationId};
use wireup_protocol::{
    client::{DmodexRequest, DmodexWait, MISSING_KEY_TIMEOUT},
    peer::{DmodexQuery, DmodexResponse, PeerMessage},
    store::StoreKey,
};
use wireup_types::{Members, NodeId, Status, limits::CONTRIBUTION_BYTES};

use crate::{
    context::Context,
    interface::ClientId,
    store::{CommitLogs, Store},
    timers::{Timer, TimerId},
};

/// A Get also fetches this much of the owner's other values, which the same node is likely to need.
const PREFETCH_BYTES: usize = 256 << 10;

/// Two reports of a blocked owner end a Get.
const OWNER_CHECK_INTERVAL: Duration = MISSING_KEY_TIMEOUT.checked_div(2).unwrap();

/// The requesting node, and the query's ID on that node.
type QueryId = (NodeId, u64);

/// The committed values from which queries are answered.
#[derive(Clone, Copy)]
pub(crate) struct CommittedValues<'a> {
    pub store: &'a Store,
    pub logs: &'a CommitLogs,
}

#[derive(Default)]
pub(crate) struct DmodexServer {
    deferred: BTreeMap<QueryId, DeferredQuery>,
    owners: HashMap<ClientId, Owner>,
}

/// A query that waits for its owner to commit the key.
struct DeferredQuery {
    requester: NodeId,
    owner: ClientId,
    query: DmodexQuery,
    timer: Option<TimerId>,
}

/// The state of a local rank whose values have been queried.
#[derive(Default)]
struct Owner {
    /// The version up to which each node has been sent the rank's entries. A query can cross a
    /// response in flight.
    sent_versions: HashMap<NodeId, u64>,
    /// The deferred queries, by key.
    deferred_ids: BTreeMap<String, BTreeSet<QueryId>>,
    /// Runs from the first [`DmodexWait::WhileExpected`] among them until there are none.
    check_timer: Option<TimerId>,
}

impl Owner {
    fn list_deferred(&self) -> Vec<QueryId> {
        self.deferred_ids.values().flatten().copied().collect()
    }
}

impl DmodexServer {
    /// `is_terminated` says whether the query's owner will never commit again.
    pub fn handle_query(
        &mut self,
        context: &mut Context,
        values: CommittedValues<'_>,
        requester: NodeId,
        query: DmodexQuery,
        is_terminated: bool,
    ) {
        let Some(owner) = context.clients.find(query.request.owner) else {
            let (query_id, status) = (query.query_id, Status::ERR_NOT_FOUND);
            let response = DmodexResponse { query_id, status, version: 0, entries: Bytes::new() };
            return context.send_to_node(requester, PeerMessage::DmodexResponse(response));
        };
        let query = DeferredQuery { requester, owner, query, timer: None };
        if is_available(context, values, &query) {
            self.send_response(context, values, &query, Status::SUCCESS);
        } else if is_terminated {
            self.send_response(context, values, &query, Status::ERR_NOT_FOUND);
        } else {
            self.defer(context, query);
        }
    }

    fn defer(&mut self, context: &mut Context, mut query: DeferredQuery) {
        let (id, request) = ((query.requester, query.query.query_id), &query.query.request);
        let owner = self.owners.entry(query.owner).or_default();
        let mut start_timer = |delay| Some(context.timers.start(delay, Timer::Dmodex(id.0, id.1)));
        match request.wait {
            DmodexWait::Timeout(timeout) => query.timer = start_timer(timeout),
            DmodexWait::AfterCollection => query.timer = start_timer(MISSING_KEY_TIMEOUT),
            DmodexWait::WhileExpected if owner.check_timer.is_none() => {
                owner.check_timer = Some(
                    context.timers.start(OWNER_CHECK_INTERVAL, Timer::DmodexOwner(query.owner)),
                );
            }
            DmodexWait::WhileExpected | DmodexWait::Unlimited => {}
        }
        owner.deferred_ids.entry(request.key.clone().unwrap_or_default()).or_default().insert(id);
        self.deferred.insert(id, query);
    }

    /// Answers the deferred queries for the keys in `names`, which `client` has just committed.
    pub fn handle_commit<'a>(
        &mut self,
        context: &mut Context,
        values: CommittedValues<'_>,
        client: ClientId,
        names: impl Iterator<Item = &'a String>,
    ) {
        let Some(owner) = self.owners.get(&client) else { return };
        let ids: BTreeSet<QueryId> =
            names.filter_map(|name| owner.deferred_ids.get(name)).flatten().copied().collect();
        for id in ids {
            if is_available(context, values, &self.deferred[&id]) {
                self.complete(context, values, id, Status::SUCCESS);
            }
        }
    }

    /// Tells each Get without a directive which of `collectives`, in all of which `client` waits,
    /// has that Get's caller as a member.
    pub fn check_owner(
        &mut self,
        context: &mut Context,
        client: ClientId,
        collectives: &[(OperationId, LamportTime, &Members)],
    ) {
        let owner = self.owners.entry(client).or_default();
        owner.check_timer =
            Some(context.timers.start(OWNER_CHECK_INTERVAL, Timer::DmodexOwner(client)));
        for id in if collectives.is_empty() { Vec::new() } else { owner.list_deferred() } {
            let DmodexQuery { query_id, caller, ref request, .. } = self.deferred[&id].query;
            if request.wait == DmodexWait::WhileExpected
                && let Some(&(collective, open_time, _)) =
                    collectives.iter().find(|(.., members)| members.contains(caller))
            {
                let message = PeerMessage::DmodexOwnerBlocked(query_id, collective, open_time);
                context.send_to_node(id.0, message);
            }
        }
    }

    pub fn handle_termination(
        &mut self,
        context: &mut Context,
        values: CommittedValues<'_>,
        client: ClientId,
    ) {
        for id in self.owners.get(&client).map(Owner::list_deferred).unwrap_or_default() {
            self.complete(context, values, id, Status::ERR_NOT_FOUND);
        }
    }

    /// Answers a query whose timer has expired or which its node has cancelled, if it still waits.
    pub fn stop_waiting(
        &mut self,
        context: &mut Context,
        values: CommittedValues<'_>,
        id: QueryId,
    ) {
        let Some(DeferredQuery { query, .. }) = self.deferred.get(&id) else { return };
        let status = match query.request.wait {
            DmodexWait::Timeout(_) => Status::ERR_TIMEOUT,
            _ => Status::ERR_NOT_FOUND,
        };
        self.complete(context, values, id, status);
    }

    pub fn handle_node_loss(&mut self, context: &mut Context, node: NodeId) {
        let ids: Vec<QueryId> =
            self.deferred.range((node, 0)..=(node, u64::MAX)).map(|(&id, _)| id).collect();
        for id in ids {
            self.remove_deferred(context, id);
        }
    }

    /// Forgets `clients`, which have terminated, so that no query waits for them.
    pub fn remove_clients(&mut self, clients: &[ClientId]) {
        clients.iter().for_each(|client| _ = self.owners.remove(client));
    }

    pub fn retained_count(&self) -> usize {
        self.deferred.len()
            + self.owners.values().map(|owner| owner.deferred_ids.len()).sum::<usize>()
    }

    fn complete(
        &mut self,
        context: &mut Context,
        values: CommittedValues<'_>,
        id: QueryId,
        status: Status,
    ) {
        let query = self.remove_deferred(context, id);
        self.send_response(context, values, &query, status);
    }

    fn remove_deferred(&mut self, context: &mut Context, id: QueryId) -> DeferredQuery {
        let query = self.deferred.remove(&id).expect("each listed query is deferred");
        context.timers.cancel(query.timer);
        let owner = self.owners.entry(query.owner).or_default();
        let name = query.query.request.key.as_deref().unwrap_or_default();
        if let Some(ids) = owner.deferred_ids.get_mut(name)
            && ids.remove(&id)
            && ids.is_empty()
        {
            owner.deferred_ids.remove(name);
        }
        if owner.deferred_ids.is_empty() {
            context.timers.cancel(owner.check_timer.take());
        }
        query
    }

    fn send_response(
        &mut self,
        context: &mut Context,
        values: CommittedValues<'_>,
        DeferredQuery { requester, owner, query, .. }: &DeferredQuery,
        status: Status,
    ) {
        let is_local = *requester == context.local_node();
        let mut send = |query_id, version, entries: Vec<u8>| {
            let response = DmodexResponse { query_id, status, version, entries: entries.into() };
            context.send_to_node(*requester, PeerMessage::DmodexResponse(response));
        };
        if is_local {
            return send(query.query_id, 0, Vec::new());
        }
        let (log, name) = (values.logs.get(*owner), query.request.key.as_deref());
        let requested =
            name.and_then(|name| log.find_exported(values.store, query.request.owner, name));
        let sent_versions = &mut self.owners.entry(*owner).or_default().sent_versions;
        let sent_version = sent_versions.entry(*requester).or_insert(query.known_version);
        let mut entries = Vec::new();
        let max_bytes = if name.is_some() { PREFETCH_BYTES } else { CONTRIBUTION_BYTES };
        let mut version = log.pack_from(values.store, *sent_version, max_bytes, &mut entries);
        // A refresh names no key, so it completes only when the whole log has been sent.
        while name.is_none() && version < log.last_version() {
            send(DmodexResponse::PARTIAL, version, std::mem::take(&mut entries));
            version = log.pack_from(values.store, version, max_bytes, &mut entries);
        }
        if let Some(entry) = requested.filter(|entry| entry.version > version) {
            entry.write(|bytes| entries.extend_from_slice(bytes));
        }
        *sent_version = version;
        send(query.query_id, version, entries);
    }
}

/// Whether the owner has committed the key in a scope that includes the requester.
fn is_available(context: &Context, values: CommittedValues<'_>, query: &DeferredQuery) -> bool {
    let DmodexRequest { owner, key, .. } = &query.query.request;
    match key {
        None => true,
        Some(name) if query.requester == context.local_node() => {
            values.store.contains(&StoreKey::new(*owner, name))
        }
        Some(name) => {
            values.logs.get(query.owner).find_exported(values.store, *owner, name).is_some()
        }
    }
}
