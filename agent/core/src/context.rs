//! What every protocol uses: the time and timers, the output queue, and the job and client tables.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use wireup_protocol::{
    client::{AgentMessage, Response},
    host::{AgentConfig, AgentEvent},
    membership::MembershipMessage,
    peer::PeerMessage,
    service::ServiceResult,
};
use wireup_types::{Members, NodeId, limits::Limit};

use crate::{
    activity::Activity,
    clients::{ClientTable, PendingRequest},
    error::ClientFault,
    interface::{ClientId, Output},
    jobs::{JobTable, Participants},
    quota::Resource,
    timed_calls::TimedCalls,
    timers::Timers,
};

pub(crate) struct Context {
    pub jobs: JobTable,
    pub clients: ClientTable,
    pub timers: Timers,
    pub timed_calls: TimedCalls,
    pub activity: Activity,
    node_timeout: Duration,
    loss_timeout: Duration,
    lost_nodes: HashSet<NodeId>,
    outputs: VecDeque<Output>,
    /// Messages from this node to itself. Queueing them keeps handlers from re-entering each other.
    loopback: VecDeque<PeerMessage>,
    /// Ranks that are disconnected, and that do not count as failed yet.
    faults: VecDeque<(ClientId, ClientFault)>,
}

impl Context {
    pub fn new(config: &AgentConfig, now: Instant) -> Self {
        Self {
            jobs: JobTable::new(config.node, config.hostnames.clone()),
            clients: ClientTable::default(),
            timers: Timers::new(now, config.node_timeout),
            timed_calls: TimedCalls::default(),
            activity: Activity::new(config.hostnames.len()),
            node_timeout: config.node_timeout,
            loss_timeout: config.loss_timeout,
            lost_nodes: HashSet::default(),
            outputs: VecDeque::new(),
            loopback: VecDeque::new(),
            faults: VecDeque::new(),
        }
    }

    pub fn local_node(&self) -> NodeId {
        self.jobs.local_node()
    }

    pub fn node_timeout(&self) -> Duration {
        self.node_timeout
    }

    pub fn loss_timeout(&self) -> Duration {
        self.loss_timeout
    }

    pub fn set_loss_timeout(&mut self, loss_timeout: Duration) {
        self.loss_timeout = loss_timeout;
    }

    pub fn get_participants(&mut self, members: &Members) -> Arc<Participants> {
        self.jobs.get_participants(members, &self.clients)
    }

    pub fn mark_node_lost(&mut self, node: NodeId) {
        self.lost_nodes.insert(node);
        self.emit(Output::RemovePeer(node));
    }

    pub fn is_node_lost(&self, node: NodeId) -> bool {
        self.lost_nodes.contains(&node)
    }

    /// The nodes that are not lost, ascending. This node is among them.
    pub fn live_nodes(&self) -> impl Iterator<Item = NodeId> {
        (0..self.jobs.node_count()).map(NodeId).filter(|&node| !self.is_node_lost(node))
    }

    pub fn count_live_nodes(&self) -> usize {
        self.jobs.node_count() as usize - self.lost_nodes.len()
    }

    #[inline]
    pub fn emit(&mut self, output: Output) {
        self.outputs.push_back(output);
    }

    #[inline]
    pub fn pop_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn pop_loopback(&mut self) -> Option<PeerMessage> {
        self.loopback.pop_front()
    }

    pub fn pop_fault(&mut self) -> Option<(ClientId, ClientFault)> {
        self.faults.pop_front()
    }

    /// Sends a message to any node, including this one. A message to a lost node is dropped.
    pub fn send_to_node(&mut self, node: NodeId, message: PeerMessage) {
        if node == self.local_node() {
            self.loopback.push_back(message);
        } else if !self.is_node_lost(node) {
            if !message.is_periodic() {
                self.activity.record_peer_message(node, 1);
            }
            self.emit(Output::SendToPeer(node, message));
        }
    }

    pub fn send_membership(&mut self, node: NodeId, message: MembershipMessage) {
        self.send_to_node(node, PeerMessage::Membership(message));
    }

    /// Sends a message to each node that has one of `members`, including this one.
    pub fn send_to_nodes_of(
        &mut self,
        members: &Members,
        create_message: impl Fn() -> PeerMessage,
    ) {
        for &node in self.get_participants(members).team.nodes() {
            self.send_to_node(node, create_message());
        }
    }

    pub fn send_to_host(&mut self, event: AgentEvent) {
        self.emit(Output::SendToHost(event));
    }

    /// Shows the user a line, to which the host adds the name of this node.
    pub fn send_notice(&mut self, text: String) {
        self.send_to_host(AgentEvent::Notice(text));
    }

    /// Completes a request. Each request is completed exactly once, here or by
    /// [`discard`](Self::discard).
    pub fn respond(&mut self, request: PendingRequest, response: Response) {
        self.discard(request);
        if self.clients.expects_response(&request) {
            self.activity.record_client_message(request.client);
            self.emit(Output::Respond(
                request.client,
                AgentMessage::Response(request.id, response),
            ));
        }
    }

    pub fn respond_to_service(&mut self, request: PendingRequest, result: ServiceResult) {
        self.respond(request, Response::Service(Box::new(result)));
    }

    /// Completes a request without a response.
    pub fn discard(&mut self, request: PendingRequest) {
        self.timed_calls.remove(&request);
        self.clients[request.client].quota.release(request.reservation);
    }

    /// Sends an unsolicited message to those of `clients` that have not terminated.
    pub fn notify(&mut self, clients: impl IntoIterator<Item = ClientId>, message: AgentMessage) {
        let is_live = |&client: &ClientId| !self.clients[client].is_terminated();
        self.notify_live(clients.into_iter().filter(is_live).collect(), message, false);
    }

    /// Like [`notify`](Self::notify), for `clients` that are live. See [`Output::Notify`].
    pub fn notify_live(&mut self, clients: Vec<ClientId>, message: AgentMessage, may_drop: bool) {
        if !clients.is_empty() {
            clients.iter().for_each(|&client| self.activity.record_client_message(client));
            self.emit(Output::Notify { clients, message, may_drop });
        }
    }

    /// Stops serving a rank. It counts as failed once the current input has been handled.
    pub fn disconnect_client(&mut self, client: ClientId, fault: ClientFault) {
        self.clients[client].disconnect();
        self.faults.push_back((client, fault));
    }

    /// Adds to a rank's use of `resource`. If that exceeds the limit, it disconnects the rank and
    /// returns false.
    pub fn charge(&mut self, client: ClientId, resource: Resource, amount: usize) -> bool {
        let result = self.clients[client].quota.add(resource, amount);
        result
            .map_err(|limit| self.disconnect_client(client, ClientFault::LimitExceeded(limit)))
            .is_ok()
    }

    /// Tells the user, the first time that a rank exceeds `limit`, what the `consequence` is.
    pub fn report_limit(&mut self, client: ClientId, limit: Limit, consequence: &str) {
        let state = &mut self.clients[client];
        if state.quota.mark_reported(limit) {
            let rank = state.id.rank;
            self.send_notice(format!("rank {rank} has exceeded {limit}; {consequence}"));
        }
    }

    /// Like [`report_limit`](Self::report_limit), for a call that returns an error.
    pub fn report_refused_call(&mut self, client: ClientId, limit: Limit) {
        self.report_limit(client, limit, "such calls are refused");
    }
}
