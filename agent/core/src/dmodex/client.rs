//! Sends the queries of local ranks.

use std::collections::BTreeMap;

use foldhash::HashMap;
use wireup_collectives::{LamportTime, OperationId};
use wireup_protocol::{
    client::{DmodexRequest, Response},
    peer::{DmodexQuery, DmodexResponse, PeerMessage},
    store::StoreKey,
};
use wireup_types::{Members, NodeId, ProcId, Status, rank_list::RankListStyle};

use crate::{
    clients::PendingRequest, context::Context, error::Result, interface::ClientId, store::Store,
};

#[derive(Default)]
pub(crate) struct DmodexClient {
    last_query_id: u64,
    pending: BTreeMap<u64, PendingGet>,
    /// The version up to which responses have brought each remote rank's entries.
    known_versions: HashMap<ProcId, u64>,
}

struct PendingGet {
    pending: PendingRequest,
    request: DmodexRequest,
    owner_node: NodeId,
    /// The collective in which the owner was last reported to wait for the caller.
    blocking_collective: Option<(OperationId, LamportTime)>,
}

impl DmodexClient {
    pub fn handle_request(
        &mut self,
        context: &mut Context,
        store: &Store,
        pending: PendingRequest,
        request: DmodexRequest,
    ) {
        let owner = request.owner;
        let Some(owner_node) = context.jobs.find_node(owner) else {
            return context.respond(pending, Response::Status(Status::ERR_NOT_FOUND));
        };
        // Another rank's query may have fetched the value since the caller looked for it.
        let is_stored =
            request.key.as_ref().is_some_and(|name| store.contains(&StoreKey::new(owner, name)));
        if is_stored || context.is_node_lost(owner_node) {
            return context.respond(pending, Response::Status(Status::SUCCESS));
        }
        self.last_query_id += 1;
        let query = DmodexQuery {
            query_id: self.last_query_id,
            caller: context.clients[pending.client].id,
            request: request.clone(),
            known_version: self.known_versions.get(&owner).copied().unwrap_or(0),
        };
        context.send_to_node(owner_node, PeerMessage::DmodexQuery(query));
        self.pending.insert(
            self.last_query_id,
            PendingGet { pending, request, owner_node, blocking_collective: None },
        );
    }

    pub fn handle_response(
        &mut self,
        context: &mut Context,
        store: &mut Store,
        response: &DmodexResponse,
    ) -> Result<()> {
        store.insert_entries(&response.entries)?;
        if let Some(get) = self.pending.remove(&response.query_id) {
            let version = self.known_versions.entry(get.request.owner).or_default();
            *version = response.version.max(*version);
            context.respond(get.pending, Response::Status(response.status));
        }
        Ok(())
    }

    /// The owner waits in `collective`. `has_entered` returns whether a local rank is in it too. One
    /// report proves nothing, since the collective may have completed here while it was in flight.
    pub fn handle_owner_blocked(
        &mut self,
        context: &mut Context,
        query_id: u64,
        collective: (OperationId, LamportTime),
        has_entered: impl Fn(ClientId) -> bool,
    ) {
        let Some(get) = self.pending.get_mut(&query_id) else { return };
        if has_entered(get.pending.client) {
            get.blocking_collective = None;
        } else if get.blocking_collective.replace(collective) == Some(collective) {
            context.send_to_node(get.owner_node, PeerMessage::DmodexCancel(query_id));
        }
    }

    /// Makes the Gets of the ranks that satisfy `predicate` stop waiting.
    pub fn cancel(&self, context: &mut Context, predicate: impl Fn(&Context, ClientId) -> bool) {
        for (&query_id, get) in &self.pending {
            if predicate(context, get.pending.client) {
                context.send_to_node(get.owner_node, PeerMessage::DmodexCancel(query_id));
            }
        }
    }

    pub fn handle_node_loss(&mut self, context: &mut Context, node: NodeId) {
        for (_, get) in self.pending.extract_if(.., |_, get| get.owner_node == node) {
            context.respond(get.pending, Response::Status(Status::ERR_NOT_FOUND));
        }
    }

    pub fn handle_expiry(&mut self, context: &Context) {
        self.known_versions.retain(|owner, _| !context.jobs.has_expired(owner.job));
    }

    /// The nodes that owe this node a response.
    pub fn awaited_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.pending.values().map(|get| get.owner_node)
    }

    /// Returns the rank of each Get, and what it waits for.
    pub fn describe_waits(&self, context: &Context) -> impl Iterator<Item = (ClientId, String)> {
        self.pending.values().map(|PendingGet { pending, request, .. }| {
            let owner = Members::from_iter([request.owner])
                .format_by_host(context.jobs.known(), RankListStyle::Message);
            let target = match &request.key {
                Some(name) => format!("key {name:?} of {owner}"),
                None => format!("the values of {owner}"),
            };
            (pending.client, target)
        })
    }

    pub fn retained_count(&self) -> usize {
        self.pending.len()
    }
}
