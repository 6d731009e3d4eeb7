//! Constructs whose callers know the name of the group but not its members.
//!
//! A member that a leader adds waits here until the construct reaches its node. Each bootstrap leader
//! also sends a proposal to a coordinator node, which is chosen by hashing the name. When the
//! coordinator has the proposals of all leaders, it starts the construct on their nodes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use wireup_protocol::{
    client::{LeaderProposal, Response},
    collective::{CollectiveKind, Contribution, Digest, Signature},
    peer::{BootstrapMessage, PeerMessage},
};
use wireup_types::{JobId, Members, NodeId, ProcId, Status};

use crate::{
    clients::PendingRequest,
    context::Context,
    interface::ClientId,
    liveness::Liveness,
    quota::Resource,
    timers::{Timer, TimerId},
};

#[derive(Default)]
pub(crate) struct BootstrapTable {
    last_call_id: u64,
    waiters: BTreeMap<u64, BootstrapWaiter>,
    /// For each name that this node coordinates: each leader's call ID and proposal.
    proposals: HashMap<Arc<str>, BTreeMap<ProcId, (u64, LeaderProposal)>>,
    /// How long each rank waited that has timed out on a name and has not called again.
    timed_out: HashMap<(Arc<str>, ClientId), Duration>,
}

/// A call that waits for its construct to start.
struct BootstrapWaiter {
    request: PendingRequest,
    name: Arc<str>,
    contribution: Contribution,
    /// Present if the caller is a leader.
    proposal: Option<LeaderProposal>,
    /// The node to which the proposal was last sent.
    coordinator: Option<NodeId>,
    /// Runs for the caller's `PMIX_TIMEOUT`.
    timeout_timer: Option<TimerId>,
    /// Runs for the node timeout once a process has failed, since that may have been a leader.
    abort_timer: Option<TimerId>,
}

impl BootstrapTable {
    pub fn add_waiter(
        &mut self,
        context: &mut Context,
        liveness: &Liveness,
        request: PendingRequest,
        name: Arc<str>,
        proposal: Option<LeaderProposal>,
        contribution: Contribution,
    ) {
        self.last_call_id += 1;
        let id = self.last_call_id;
        let mut waiter = BootstrapWaiter {
            request,
            name,
            proposal,
            coordinator: None,
            timeout_timer: (contribution.timeout)
                .map(|timeout| context.timers.start(timeout, Timer::Bootstrap(id))),
            abort_timer: None,
            contribution,
        };
        waiter.send_proposal(context, id);
        waiter.check_failures(context, liveness, id);
        self.waiters.insert(id, waiter);
    }

    /// Returns the construct that this node must now open, if any.
    pub fn handle_message(
        &mut self,
        context: &mut Context,
        name: Arc<str>,
        message: BootstrapMessage,
    ) -> Option<Arc<Signature>> {
        match message {
            BootstrapMessage::Propose(leader, call_id, proposal) => {
                let leader_count = proposal.leader_count;
                let proposals = self.proposals.entry(name.clone()).or_default();
                proposals.insert(leader, (call_id, proposal));
                if proposals.len() >= leader_count {
                    self.start_construct(context, name);
                }
            }
            BootstrapMessage::Withdraw(leader, call_id) => {
                let proposals = self.proposals.get_mut(&name)?;
                proposals
                    .retain(|&id, (other_call_id, _)| (id, *other_call_id) != (leader, call_id));
                if proposals.is_empty() {
                    self.proposals.remove(&name);
                }
            }
            // If the leader no longer waits, the construct may have completed here already.
            BootstrapMessage::Start(call_id, signature) => {
                return self.waiters.contains_key(&call_id).then_some(signature);
            }
        }
        None
    }

    fn start_construct(&mut self, context: &mut Context, name: Arc<str>) {
        let proposals = self.proposals.remove(&name).unwrap_or_default();
        let leaders: Members = proposals.keys().copied().collect();
        let added = proposals.values().flat_map(|(_, proposal)| proposal.added.ranges());
        let signature = Arc::new(Signature {
            kind: CollectiveKind::Bootstrap {
                name: name.clone(),
                origin: Digest::of(&proposals).0,
            },
            members: added.chain(leaders.ranges()).collect(),
        });
        for (leader, (call_id, _)) in proposals {
            if let Some(node) = context.jobs.find_node(leader) {
                let message = BootstrapMessage::Start(call_id, signature.clone());
                context.send_to_node(node, PeerMessage::Bootstrap(name.clone(), message));
            }
        }
    }

    /// Removes the calls of `members` that wait for the group `name`, and returns those of live
    /// ranks. The timeout of each is reduced by the time that it has waited.
    pub fn take_waiters(
        &mut self,
        context: &mut Context,
        name: &str,
        members: &Members,
    ) -> Vec<(PendingRequest, Contribution)> {
        let is_match = |waiter: &BootstrapWaiter| {
            &*waiter.name == name && members.contains(context.clients[waiter.request.client].id)
        };
        let waiters: Vec<_> = self.waiters.extract_if(.., |_, waiter| is_match(waiter)).collect();
        let mut calls = Vec::new();
        for (id, waiter) in waiters {
            waiter.stop_waiting(context, id);
            if context.clients[waiter.request.client].is_terminated() {
                context.discard(waiter.request);
            } else {
                let timeout =
                    waiter.timeout_timer.map(|timer| context.timers.remaining_time(timer));
                calls.push((waiter.request, Contribution { timeout, ..waiter.contribution }));
            }
        }
        calls
    }

    /// Forgets that any of `clients` timed out on `name`, and returns the shortest time that one of
    /// them waited. The construct waits that long for such a rank, which may or may not call again.
    pub fn take_retry_timeout(
        &mut self,
        context: &mut Context,
        name: &Arc<str>,
        clients: &[ClientId],
    ) -> Option<Duration> {
        let take = |&client: &ClientId| {
            let waited = self.timed_out.remove(&(name.clone(), client))?;
            context.clients[client].quota.subtract(Resource::AbandonedGroups, 1);
            Some(waited)
        };
        clients.iter().filter_map(take).min()
    }

    pub fn handle_failure(&mut self, context: &mut Context, liveness: &Liveness) {
        for (&id, waiter) in &mut self.waiters {
            waiter.check_failures(context, liveness, id);
        }
    }

    /// Aborts the calls of the ranks that are blocked.
    pub fn break_deadlock(&mut self, context: &mut Context) {
        let blocked = self
            .waiters
            .iter()
            .filter(|(_, waiter)| context.activity.is_blocked(waiter.request.client));
        for id in blocked.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail_call(context, id);
        }
    }

    /// Returns each call's rank, and what it waits for.
    pub fn describe_waits(&self) -> impl Iterator<Item = (ClientId, String)> {
        self.waiters
            .values()
            .map(|waiter| (waiter.request.client, format!("a leader of group {:?}", waiter.name)))
    }

    /// Sends the proposals that `node` coordinated to the next coordinator.
    pub fn handle_node_loss(&mut self, context: &mut Context, node: NodeId) {
        for (&id, waiter) in &mut self.waiters {
            if waiter.coordinator == Some(node) {
                waiter.send_proposal(context, id);
            }
        }
    }

    pub fn handle_timeout(&mut self, context: &mut Context, liveness: &mut Liveness, id: u64) {
        let waiter = &self.waiters[&id];
        if !context.timers.has_expired(waiter.timeout_timer)
            && !context.clients[waiter.request.client].is_terminated()
        {
            liveness.acknowledge_all(waiter.request.client);
        }
        self.fail_call(context, id);
    }

    fn fail_call(&mut self, context: &mut Context, id: u64) {
        let waiter = self.waiters.remove(&id).expect("a waiter's timers end with it");
        waiter.stop_waiting(context, id);
        let (status, waited) = match waiter.contribution.timeout {
            Some(timeout) if context.timers.has_expired(waiter.timeout_timer) => {
                (Status::ERR_TIMEOUT, timeout)
            }
            _ => (Status::GROUP_CONSTRUCT_ABORT, context.node_timeout()),
        };
        context.respond(waiter.request, Response::Status(status));
        let client = waiter.request.client;
        if !context.clients[client].is_terminated()
            && self.timed_out.insert((waiter.name, client), waited).is_none()
        {
            context.charge(client, Resource::AbandonedGroups, 1);
        }
    }

    /// The rank's calls keep waiting: if one is a leader's, the other members can still start the
    /// construct, and learn from its result that this rank is lost.
    pub fn handle_termination(&mut self, client: ClientId) {
        self.timed_out.retain(|&(_, other), _| other != client);
    }

    /// Drops the calls and proposals of a namespace that has ended.
    pub fn handle_job_end(&mut self, context: &mut Context, job: JobId) {
        let is_in_job =
            |waiter: &BootstrapWaiter| context.clients[waiter.request.client].id.job == job;
        for (id, waiter) in
            self.waiters.extract_if(.., |_, waiter| is_in_job(waiter)).collect::<Vec<_>>()
        {
            waiter.stop_waiting(context, id);
            context.discard(waiter.request);
        }
        self.proposals.retain(|_, proposals| {
            proposals.retain(|leader, _| leader.job != job);
            !proposals.is_empty()
        });
    }

    pub fn retained_count(&self) -> usize {
        self.waiters.len() + self.timed_out.len()
    }

    /// The proposal of a leader whose node is lost stays until that leader's namespace ends.
    pub fn count_proposals(&self) -> usize {
        self.proposals.len()
    }
}

impl BootstrapWaiter {
    fn check_failures(&mut self, context: &mut Context, liveness: &Liveness, call_id: u64) {
        if self.abort_timer.is_none() && liveness.has_unacknowledged_failure(self.request.client) {
            self.abort_timer =
                Some(context.timers.start(context.node_timeout(), Timer::Bootstrap(call_id)));
        }
    }

    /// The coordinator is the first live node at or after the hash of the name.
    fn send_proposal(&mut self, context: &mut Context, call_id: u64) {
        let Some(proposal) = self.proposal.clone() else { return };
        let node_count = context.jobs.node_count();
        let first = (Digest::of(&self.name).0 % u128::from(node_count)) as u32;
        let mut candidates = (first..node_count).chain(0..first).map(NodeId);
        let coordinator =
            candidates.find(|&node| !context.is_node_lost(node)).expect("this node is not lost");
        self.coordinator = Some(coordinator);
        let leader = context.clients[self.request.client].id;
        let message = BootstrapMessage::Propose(leader, call_id, proposal);
        context.send_to_node(coordinator, PeerMessage::Bootstrap(self.name.clone(), message));
    }

    fn stop_waiting(&self, context: &mut Context, call_id: u64) {
        context.timers.cancel(self.timeout_timer);
        context.timers.cancel(self.abort_timer);
        if let Some(coordinator) = self.coordinator {
            let message =
                BootstrapMessage::Withdraw(context.clients[self.request.client].id, call_id);
            context.send_to_node(coordinator, PeerMessage::Bootstrap(self.name.clone(), message));
        }
    }
}
