//! Queries the processes, groups and pending collectives of all nodes.
//!
//! Ranks of one node form groups without their agent, so the agent has to ask them for their groups.
//! That puts the cost on the rare query instead of on every construct.

use std::{collections::BTreeMap, time::Duration};

use wireup_protocol::{
    client::AgentMessage,
    host::{AgentEvent, CollectiveStatus},
    peer::{PeerMessage, StatusMessage},
    service::{GroupStatus, NodeStatus, ProcStatus, ServiceResponse, StatusQuery},
    tool::JobStatus,
};
use wireup_types::NodeId;

use crate::{
    clients::PendingRequest,
    context::Context,
    interface::ClientId,
    timers::{Timer, TimerId},
};

/// How long a rank has to list its groups. It may be stopped, or blocked in a callback.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a tool waits for a node. A user needs the answer most when a node is unresponsive.
const TOOL_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(crate) struct StatusQueries {
    last_id: u64,
    job_queries: BTreeMap<u64, JobQuery>,
    node_queries: BTreeMap<u64, NodeQuery>,
}

/// A query that this node has started, and that waits for other nodes.
struct JobQuery {
    origin: Origin,
    pending_nodes: Vec<NodeId>,
    status: NodeStatus,
}

enum Origin {
    Client(PendingRequest),
    /// The host asks for a tool, which gets what is known when the timer expires.
    Host {
        timer: TimerId,
        /// The nodes that were not asked, because their addresses are unknown.
        skipped_nodes: Vec<NodeId>,
    },
}

/// This node's part of a query, which waits for local ranks to list their groups.
struct NodeQuery {
    requester: NodeId,
    job_query_id: u64,
    pending_clients: Vec<ClientId>,
    timer: TimerId,
    status: NodeStatus,
}

fn merge_groups(groups: &mut Vec<GroupStatus>, other: Vec<GroupStatus>) {
    groups.extend(other);
    // The shortest member list accounts for the most leaves.
    groups.sort_by_key(|group| (group.context_id, group.members.len()));
    groups.dedup_by_key(|group| group.context_id);
}

impl StatusQueries {
    pub fn handle_client_request(
        &mut self,
        context: &mut Context,
        request: PendingRequest,
        query: &StatusQuery,
    ) {
        let team = &context.get_participants(&query.processes).team;
        let nodes =
            context.live_nodes().filter(|&node| query.groups || team.contains(node)).collect();
        self.start(context, Origin::Client(request), query, nodes);
    }

    /// The nodes that have yet to answer a rank's query.
    pub fn awaited_nodes(&self) -> impl Iterator<Item = NodeId> {
        let queries = self.job_queries.values();
        let of_ranks = queries.filter(|query| matches!(query.origin, Origin::Client(_)));
        of_ranks.flat_map(|query| query.pending_nodes.iter().copied())
    }

    /// Without `has_peer_addresses`, only this node is asked.
    pub fn handle_host_request(&mut self, context: &mut Context, has_peer_addresses: bool) {
        let query =
            StatusQuery { processes: context.jobs.all_procs(), groups: true, collectives: true };
        let (nodes, skipped_nodes) = context
            .live_nodes()
            .partition(|&node| has_peer_addresses || node == context.local_node());
        let timer = context.timers.start(TOOL_TIMEOUT, Timer::Status);
        self.start(context, Origin::Host { timer, skipped_nodes }, &query, nodes);
    }

    fn start(
        &mut self,
        context: &mut Context,
        origin: Origin,
        query: &StatusQuery,
        pending_nodes: Vec<NodeId>,
    ) {
        self.last_id += 1;
        for &node in &pending_nodes {
            let message = StatusMessage::Query(self.last_id, query.clone());
            context.send_to_node(node, PeerMessage::Status(Box::new(message)));
        }
        let status = NodeStatus::default();
        self.job_queries.insert(self.last_id, JobQuery { origin, pending_nodes, status });
        self.complete_ready(context);
    }

    /// `list_collectives` returns this node's part in each pending collective.
    pub fn handle_message(
        &mut self,
        context: &mut Context,
        sender: NodeId,
        message: StatusMessage,
        list_collectives: impl FnOnce(&Context) -> Vec<CollectiveStatus>,
    ) {
        match message {
            StatusMessage::Query(id, query) => {
                let collectives =
                    if query.collectives { list_collectives(context) } else { Vec::new() };
                self.start_node_query(context, sender, id, &query, collectives);
            }
            StatusMessage::Response(id, status) => {
                if let Some(query) = self.job_queries.get_mut(&id) {
                    query.pending_nodes.retain(|&node| node != sender);
                    query.status.processes.extend(status.processes);
                    query.status.collectives.extend(status.collectives);
                    merge_groups(&mut query.status.groups, status.groups);
                }
            }
        }
        self.complete_ready(context);
    }

    fn start_node_query(
        &mut self,
        context: &mut Context,
        requester: NodeId,
        job_query_id: u64,
        query: &StatusQuery,
        collectives: Vec<CollectiveStatus>,
    ) {
        let mut status = NodeStatus { collectives, ..NodeStatus::default() };
        let mut pending_clients = Vec::new();
        for (client, state) in context.clients.iter() {
            let (id, initialized) = (state.id, state.is_initialized());
            if query.processes.contains(id) {
                status.processes.push(ProcStatus {
                    id,
                    pid: state.pid,
                    initialized,
                    exit: state.exit,
                });
            }
            if query.groups && initialized && !state.is_terminated() {
                pending_clients.push(client);
            }
        }
        self.last_id += 1;
        context.notify(pending_clients.iter().copied(), AgentMessage::QueryGroups(self.last_id));
        let timer = context.timers.start(CLIENT_TIMEOUT, Timer::Status);
        let query = NodeQuery { requester, job_query_id, pending_clients, timer, status };
        self.node_queries.insert(self.last_id, query);
    }

    pub fn handle_group_list(
        &mut self,
        context: &mut Context,
        client: ClientId,
        id: u64,
        groups: Vec<GroupStatus>,
    ) {
        let query = self.node_queries.get_mut(&id);
        if let Some(query) = query.filter(|query| query.pending_clients.contains(&client)) {
            query.pending_clients.retain(|&other| other != client);
            merge_groups(&mut query.status.groups, groups);
            self.complete_ready(context);
        }
    }

    /// Completes the queries that have timed out, or that wait for no live rank or node.
    pub fn complete_ready(&mut self, context: &mut Context) {
        let cannot_answer = |&client: &ClientId| {
            !context.clients.is_live(client) || !context.clients[client].is_initialized()
        };
        let is_ready = |query: &NodeQuery| {
            query.pending_clients.iter().all(cannot_answer)
                || context.timers.has_expired(Some(query.timer))
        };
        let ready: Vec<_> = self.node_queries.extract_if(.., |_, query| is_ready(query)).collect();
        for (_, query) in ready {
            context.timers.cancel(Some(query.timer));
            let message = StatusMessage::Response(query.job_query_id, query.status);
            context.send_to_node(query.requester, PeerMessage::Status(Box::new(message)));
        }

        let is_ready = |query: &JobQuery| {
            query.pending_nodes.iter().all(|&node| context.is_node_lost(node))
                || matches!(query.origin, Origin::Host { timer, .. } if context.timers.has_expired(Some(timer)))
        };
        let ready: Vec<_> = self.job_queries.extract_if(.., |_, query| is_ready(query)).collect();
        for (_, JobQuery { origin, pending_nodes, status }) in ready {
            match origin {
                Origin::Client(request) => {
                    context.respond_to_service(request, Ok(ServiceResponse::Status(status)));
                }
                Origin::Host { timer, skipped_nodes } => {
                    context.timers.cancel(Some(timer));
                    send_job_status(context, [pending_nodes, skipped_nodes].concat(), status);
                }
            }
        }
    }

    pub fn retained_count(&self) -> usize {
        self.job_queries.len() + self.node_queries.len()
    }
}

fn send_job_status(context: &mut Context, mut unresponsive: Vec<NodeId>, status: NodeStatus) {
    let NodeStatus { processes, groups, collectives, .. } = status;
    let select = |predicate: fn(&&ProcStatus) -> bool| {
        processes.iter().filter(predicate).map(|process| process.id).collect()
    };
    let jobs = &context.jobs;
    let on_lost_nodes = jobs.filter_by_node(&jobs.all_procs(), |node| context.is_node_lost(node));
    unresponsive.retain(|&node| !context.is_node_lost(node));
    let status = JobStatus {
        namespaces: jobs.known().clone(),
        initialized: select(|process| process.initialized && process.exit.is_none()),
        ended: on_lost_nodes.union(&select(|process| process.exit.is_some())),
        groups,
        collectives,
        unresponsive,
        processes,
        values: Vec::new(),
    };
    context.send_to_host(AgentEvent::JobStatus(Box::new(status)));
}
