//! All collectives of this node: opens them, votes in them, and drives the engine.

mod admission;
mod agent_agreements;
mod fence_order;
mod new_groups;

use std::sync::Arc;

use foldhash::HashMap;
use tracing::{info, trace};
use wireup_collectives::{
    AlgorithmConfig, Block, Engine, Flood, LamportTime, Message, OperationId, Outcome,
    Output as EngineOutput, Team,
};
use wireup_protocol::{
    client::AgentMessage,
    collective::{Annotation, CollectiveKind, CollectiveResult, ContextId, Digest, Signature},
    host::{Algorithm, CollectiveStatus},
    peer::{PeerMessage, PmixTypes},
};
use wireup_types::{JobId, Members, NodeId, RegionId, RemoteBuffer, rank_list::RankListStyle};

use self::{
    admission::DeferredOpening,
    agent_agreements::{EXPIRY_OPERATION, SHUTDOWN_OPERATION},
    new_groups::record_group_holders,
};
use super::{
    call_queue::CallQueue,
    local::{Caller, LocalCollective},
    modex::ModexState,
    result::build_result,
    timed_out::TimedOutCollectives,
};
use crate::{
    bootstrap::BootstrapTable,
    context::Context,
    error::Result,
    interface::{ClientId, Output},
    liveness::Liveness,
    store::{CommitLogs, Store},
    timers::QueuedCallKey,
};

/// A program may use timeouts to poll, so only this many are reported to the user.
const MAX_REPORTED_TIMEOUTS: u64 = 20;

/// The state outside this module that a collective reads or updates.
pub(crate) struct Dependencies<'a> {
    pub context: &'a mut Context,
    pub liveness: &'a mut Liveness,
    pub bootstrap: &'a mut BootstrapTable,
    pub store: &'a mut Store,
    pub logs: &'a CommitLogs,
}

/// What one step of the engine has done.
pub(crate) enum EngineEvent {
    /// Nothing that concerns other protocols.
    Progress,
    NodeLost(NodeId),
    /// All agents have voted to shut down.
    ShutdownAgreed,
    /// All agents have voted on an expiry, and these candidates, in ascending order, are in use.
    ExpiryAgreed(Vec<JobId>),
}

pub(crate) struct CollectiveTable {
    engine: Engine<PmixTypes>,
    /// An engine output that waits until the driver has deregistered its collective's buffer.
    deferred_output: Option<EngineOutput<PmixTypes>>,
    open: HashMap<OperationId, LocalCollective>,
    timed_out: TimedOutCollectives,
    queue: CallQueue,
    deferred_openings: Vec<DeferredOpening>,
    /// The outcomes that wait for a collective that they [follow](Annotation::Follows).
    deferred_outcomes: Vec<(OperationId, Outcome<Annotation>)>,
    /// The greatest timestamp of any outcome so far.
    latest_timestamp: LamportTime,
    modex: ModexState,
    timeout_count: u64,
}

fn compute_id(signature: &Signature) -> OperationId {
    OperationId(Digest::of(signature).0.to_le_bytes())
}

/// Returns the engine's parameters for the user's choice of algorithm.
pub(crate) fn select_algorithm(algorithm: Algorithm, may_use_verbs: bool) -> AlgorithmConfig {
    match algorithm {
        Algorithm::Auto if may_use_verbs => AlgorithmConfig::AUTO,
        Algorithm::Auto => AlgorithmConfig::AUTO_FOR_TCP,
        Algorithm::Tree => AlgorithmConfig::TREE,
        Algorithm::Bruck => AlgorithmConfig::BRUCK,
        Algorithm::Ring => AlgorithmConfig::RING,
    }
}

impl CollectiveTable {
    pub fn new(context: &Context, config: AlgorithmConfig) -> Self {
        info!(
            radix = config.radix.0,
            "nodes agree over a k-nomial tree; among all {} nodes, --algorithm lets a node's modex \
             block go along that tree up to {} bytes, and by a bulk allgather above that",
            context.jobs.node_count(),
            config.max_inline_bytes(context.jobs.node_count() as usize),
        );
        Self {
            engine: Engine::new(context.local_node(), config),
            deferred_output: None,
            open: HashMap::default(),
            timed_out: TimedOutCollectives::default(),
            queue: CallQueue::default(),
            deferred_openings: Vec::new(),
            deferred_outcomes: Vec::new(),
            latest_timestamp: LamportTime(0),
            modex: ModexState::new(context.local_node()),
            timeout_count: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn has_completed_any(&self) -> bool {
        self.latest_timestamp > LamportTime(0)
    }

    /// Opens the links that the collectives of `team` will use.
    pub fn connect_peers(&self, context: &mut Context, team: &Team) {
        if team.contains(context.local_node()) {
            for node in self.engine.neighbours(team) {
                context.emit(Output::ConnectPeer(node));
            }
        }
    }

    pub fn handle_message(&mut self, sender: NodeId, message: Message<PmixTypes>) {
        self.engine.handle_message(sender, message);
    }

    /// [`step_engine`](Self::step_engine) then reports the loss, unless it has done so before.
    pub fn handle_node_loss(&mut self, node: NodeId) {
        self.engine.handle_node_loss(node);
    }

    pub fn handle_buffer_registered(&mut self, id: OperationId, buffer: RemoteBuffer) {
        self.modex.add_registration(id, buffer.id);
        self.engine.handle_buffer_allocated(id, buffer);
    }

    pub fn handle_remote_write(&mut self, region: RegionId, end: usize) {
        if let Some(id) = self.modex.find_operation(region) {
            self.engine.handle_remote_write(id, end);
        }
    }

    /// Stops waiting for members that have terminated or are out of a group.
    pub fn handle_absence(&mut self, deps: &mut Dependencies<'_>) {
        self.update_absences(deps, Liveness::may_lack_members);
    }

    /// Like [`handle_absence`](Self::handle_absence), after a member has left `group`.
    pub fn handle_leave(&mut self, deps: &mut Dependencies<'_>, group: ContextId) {
        self.update_absences(deps, |_, signature| signature.kind.group() == Some(group));
    }

    pub fn handle_queue_timeout(&mut self, context: &mut Context, key: QueuedCallKey) {
        self.queue.handle_timeout(context, key);
    }

    fn list_ids(&self, predicate: impl Fn(&Signature) -> bool) -> Vec<OperationId> {
        let matching = self.open.iter().filter(|(_, collective)| predicate(collective.signature()));
        let mut ids: Vec<_> = matching.map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    fn update_absences(
        &mut self,
        deps: &mut Dependencies<'_>,
        is_affected: impl Fn(&Liveness, &Signature) -> bool,
    ) {
        let predicate = |signature: &Signature| is_affected(deps.liveness, signature);
        self.timed_out.mark_absent_members(deps.context, deps.liveness, predicate);
        for id in self.list_ids(predicate) {
            self.mark_absent_members(deps, id);
            self.advance(deps, id);
        }
    }

    fn get_mut(&mut self, id: OperationId) -> &mut LocalCollective {
        self.open.get_mut(&id).expect("the collective is open")
    }

    /// Returns the collective, which it opens if that is not open yet.
    fn open(
        &mut self,
        deps: &mut Dependencies<'_>,
        id: OperationId,
        signature: &Arc<Signature>,
    ) -> &mut LocalCollective {
        if self.open.contains_key(&id) {
            return self.get_mut(id);
        }
        let context = &mut *deps.context;
        let mut collective =
            LocalCollective::open(context, id, signature.clone(), self.latest_timestamp);
        let participants = collective.participants().clone();
        trace!(nodes = participants.team.nodes().len(), "opened {}", signature.kind);
        self.engine.open(id, participants.team.clone(), signature.clone());
        for (client, call) in self.queue.take_first_calls(context, id) {
            match call {
                Some((caller, contribution)) => {
                    collective.add_caller(context, caller, contribution)
                }
                None => collective.add_timed_out_caller(context, client),
            }
        }
        match &signature.kind {
            CollectiveKind::Invite { leader, .. } => {
                let leader = context.clients.find(*leader);
                let invitees =
                    participants.clients.iter().filter(|&&client| Some(client) != leader);
                context.notify(invitees.copied(), AgentMessage::Invited(signature.clone()));
            }
            CollectiveKind::Bootstrap { name, .. } => {
                let bootstrap = &mut *deps.bootstrap;
                if let Some(timeout) =
                    bootstrap.take_retry_timeout(context, name, &participants.clients)
                {
                    collective.set_earliest_timeout(context, timeout);
                }
                for (request, contribution) in
                    bootstrap.take_waiters(context, name, &signature.members)
                {
                    collective.add_caller(context, Caller::ByName(request), contribution);
                }
            }
            _ => {}
        }
        self.open.insert(id, collective);
        if signature.kind.needs_announcement() {
            self.flood(deps, id, Flood::Announce);
        }
        if deps.liveness.may_lack_members(signature) {
            self.mark_absent_members(deps, id);
        }
        self.get_mut(id)
    }

    fn mark_absent_members(&mut self, deps: &mut Dependencies<'_>, id: OperationId) {
        let collective = self.get_mut(id);
        collective.mark_absent_members(deps.context, deps.liveness);
        if deps.liveness.find_lost_leader(collective.signature()).is_some() {
            self.flood(deps, id, Flood::Timeout);
        } else if deps.liveness.has_node_without_callers(deps.context, collective.signature()) {
            self.flood(deps, id, Flood::Announce);
        }
    }

    /// Votes, if no local member is awaited any longer.
    fn advance(&mut self, deps: &mut Dependencies<'_>, id: OperationId) {
        if self.get_mut(id).is_ready_to_vote() && !self.must_delay_vote(id) {
            self.vote(deps, id);
        }
    }

    /// Tells all nodes of an open collective that it exists, or that it has timed out.
    pub fn flood(&mut self, deps: &mut Dependencies<'_>, id: OperationId, flood: Flood) {
        self.engine.flood(id, flood);
        let collective = self.get_mut(id);
        collective.cancel_timers(deps.context, flood);
        if flood == Flood::Timeout && !collective.has_voted() {
            self.vote(deps, id);
        }
    }

    fn vote(&mut self, deps: &mut Dependencies<'_>, id: OperationId) {
        let collective = self.open.get_mut(&id).expect("the collective is open");
        let (mut annotations, collects_data) = collective.take_vote(deps.context);
        annotations.extend(deps.liveness.remote_annotations(collective.signature()));
        let participants = collective.participants();
        let block = collects_data.then(|| {
            let (values, max_inline_bytes) =
                ((&*deps.store, deps.logs), self.engine.max_inline_bytes(&participants.team));
            self.modex.create_block(values, id, participants, max_inline_bytes, &mut annotations)
        });
        let block = block.flatten();
        let block_bytes = block.as_ref().map_or(0, Block::size_bytes);
        trace!(block_bytes, "voted in {}", collective.signature().kind);
        self.engine.vote(id, annotations, block);
    }

    /// Handles one output of the engine. Returns `None` if there is none.
    #[inline]
    pub fn step_engine(&mut self, deps: &mut Dependencies<'_>) -> Result<Option<EngineEvent>> {
        match self.deferred_output.take().or_else(|| self.engine.poll_output()) {
            Some(output) => self.handle_engine_output(deps, output).map(Some),
            None => Ok(None),
        }
    }

    fn handle_engine_output(
        &mut self,
        deps: &mut Dependencies<'_>,
        output: EngineOutput<PmixTypes>,
    ) -> Result<EngineEvent> {
        // No rank may read, and no other collective reuse, memory that a peer can still write.
        if let EngineOutput::AllocateBuffer { id, .. } | EngineOutput::Done(id, _) = output
            && let Some(region) = self.modex.take_registration(id)
        {
            deps.context.emit(Output::DeregisterBuffer(region));
            self.deferred_output = Some(output);
            return Ok(EngineEvent::Progress);
        }
        match output {
            EngineOutput::Send(node, message) => {
                deps.context.send_to_node(node, PeerMessage::Collective(message));
            }
            EngineOutput::Flood(id, flood, signature) => {
                self.open_for_peer(deps, id, signature, Some(flood));
            }
            EngineOutput::AllocateBuffer { id, len, local_len, writers } => {
                trace!(size_bytes = len, "starting a bulk allgather");
                let region = self.modex.allocate_extent(deps.store, id, local_len, len)?;
                deps.context.emit(Output::RegisterBuffer { id, writers, region });
            }
            EngineOutput::WriteRemote { id, to: peer, buffer: target, range, offset } => {
                let source = self.modex.get_region(id);
                deps.context.emit(Output::WriteRemote { peer, target, source, range, offset });
            }
            EngineOutput::Done(SHUTDOWN_OPERATION, _) => return Ok(EngineEvent::ShutdownAgreed),
            EngineOutput::Done(EXPIRY_OPERATION, outcome) => {
                let jobs =
                    outcome.annotations.into_iter().filter_map(|annotation| match annotation {
                        Annotation::JobInUse(job) => Some(job),
                        _ => None,
                    });
                return Ok(EngineEvent::ExpiryAgreed(jobs.collect()));
            }
            EngineOutput::Done(id, decision) => self.handle_outcome(deps, id, decision)?,
            EngineOutput::NodeLost(node) => return Ok(EngineEvent::NodeLost(node)),
        }
        Ok(EngineEvent::Progress)
    }

    /// Completes a collective as soon as those that it follows are complete on this node.
    fn handle_outcome(
        &mut self,
        deps: &mut Dependencies<'_>,
        id: OperationId,
        outcome: Outcome<Annotation>,
    ) -> Result<()> {
        self.latest_timestamp = self.latest_timestamp.max(outcome.timestamp);
        self.deferred_outcomes.push((id, outcome));
        while let Some(index) =
            self.deferred_outcomes.iter().position(|(_, outcome)| !self.must_defer(outcome))
        {
            let (id, outcome) = self.deferred_outcomes.remove(index);
            self.complete(deps, id, outcome)?;
        }
        Ok(())
    }

    /// The timestamp tells the followed collective from a later one that reuses its ID.
    fn must_defer(&self, outcome: &Outcome<Annotation>) -> bool {
        outcome.annotations.iter().any(|annotation| match annotation {
            Annotation::Follows(id, timestamp) => {
                self.open.get(id).is_some_and(|other| other.awaits_outcome(*timestamp))
            }
            _ => false,
        })
    }

    /// Publishes the values that a collective has delivered, and sends its result to local members.
    fn complete(
        &mut self,
        deps: &mut Dependencies<'_>,
        id: OperationId,
        decision: Outcome<Annotation>,
    ) -> Result<()> {
        let mut collective =
            self.open.remove(&id).expect("the engine completes only open collectives");
        let (signature, participants) = (collective.signature(), collective.participants());
        self.modex.publish(
            deps.store,
            &mut deps.context.timers,
            id,
            &participants.team,
            &decision,
        )?;
        let mut nodes = participants.team.nodes().iter().copied();
        let first_survivor = nodes.find(|node| decision.lost.binary_search(node).is_err());
        let result = build_result(&deps.context.jobs, deps.store, signature, decision)?;
        trace!(lost = result.lost.len(), late = result.late.len(), "completed {}", signature.kind);

        deps.liveness.handle_result(signature, &result);
        if !result.lost.is_empty() {
            for request in collective
                .callers()
                .filter(|request| deps.context.clients.expects_response(request))
            {
                deps.liveness.acknowledge_lost(request.client, &result.lost);
            }
        }
        if result.late.is_empty() {
            if let CollectiveKind::Destruct { group, .. } = signature.kind {
                deps.liveness.groups.handle_destruct(deps.context, group, &result);
                for &client in &participants.clients {
                    deps.context.clients[client].remove_group(group);
                }
            }
        } else if first_survivor == Some(deps.context.local_node())
            && !result.is_leader_lost(signature)
        {
            self.report_timeout(deps.context, signature, &result);
        }
        if signature.kind.forms_group() {
            self.abandon_group_of_finalized_callers(deps, &collective, &result);
            record_group_holders(deps.context, &collective, &result);
        }
        let is_invitation = signature.kind.leader().is_some();
        if is_invitation {
            // An invitee need never answer, so all get the result now, and nothing is kept for them.
            let message = AgentMessage::InvitationEnded(signature.clone(), result.clone());
            deps.context.notify(participants.clients.iter().copied(), message);
        }
        collective.complete(deps.context, &result);
        self.advance_following_fences(deps, collective.signature().clone());
        if collective.awaits_members() && !is_invitation {
            self.timed_out.insert(id, collective, result);
        }
        self.open_next_collective(deps, id);
        Ok(())
    }

    fn report_timeout(
        &mut self,
        context: &mut Context,
        signature: &Signature,
        result: &CollectiveResult,
    ) {
        self.timeout_count += 1;
        context.send_notice(match self.timeout_count {
            ..MAX_REPORTED_TIMEOUTS => {
                let late = result.late.format_by_host(context.jobs.known(), RankListStyle::Message);
                format!("{} timed out; not arrived: {late}", signature.kind)
            }
            MAX_REPORTED_TIMEOUTS => "further operations that time out are not reported".into(),
            _ => return,
        });
    }

    /// Returns this node's part in each collective that has no result yet.
    pub fn list_pending(&self, context: &Context) -> Vec<CollectiveStatus> {
        self.list_ids(|_| true).into_iter().map(|id| self.open[&id].get_status(context)).collect()
    }

    /// Whether `client` has called the collective `id` and waits for its result.
    pub fn has_entered(&self, id: OperationId, client: ClientId) -> bool {
        self.open
            .get(&id)
            .is_some_and(|collective| collective.callers().any(|request| request.client == client))
    }

    /// Returns the collectives whose results `client` waits for, each with the time at which it opened and
    /// its members.
    pub fn list_entered(&self, client: ClientId) -> Vec<(OperationId, LamportTime, &Members)> {
        let ids = self.list_ids(|_| true).into_iter().filter(|&id| self.has_entered(id, client));
        let collectives = ids.map(|id| (id, &self.open[&id]));
        collectives
            .map(|(id, open)| (id, open.preceding_timestamp(), &open.signature().members))
            .collect()
    }

    /// Lists the namespaces of the members of all collectives, in no particular order.
    pub fn list_member_jobs(&self) -> impl Iterator<Item = JobId> {
        let collectives = self.open.values().chain(self.timed_out.iter_latest());
        collectives.flat_map(|collective| collective.signature().members.jobs())
    }

    /// Makes the collectives time out in which a blocked rank waits.
    pub fn break_deadlock(&mut self, deps: &mut Dependencies<'_>) {
        for id in self.list_ids(|_| true) {
            if self.open[&id]
                .callers()
                .any(|request| deps.context.activity.is_blocked(request.client))
            {
                self.flood(deps, id, Flood::Timeout);
            }
        }
    }

    /// Returns the offsets in the store that collectives in flight still need.
    pub fn list_pins(&self) -> impl Iterator<Item = u64> {
        self.modex.list_pins()
    }

    /// Whether a bulk allgather is in progress. Its remote writes are not counted as messages.
    pub fn is_transferring(&self) -> bool {
        self.modex.has_extents()
    }

    /// Whether this node holds a decision that a live node may still lack.
    pub fn holds_decisions(&self) -> bool {
        self.engine.holds_decisions()
    }

    /// The nodes whose silence would block a collective that is open here.
    pub fn awaited_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.engine.awaited_nodes()
    }

    /// The teams of the collectives whose timeout has passed and that have no result yet.
    pub fn overdue_teams(&self) -> impl Iterator<Item = &Team> {
        let overdue = self.open.values().filter(|collective| collective.is_overdue());
        overdue.map(|collective| &collective.participants().team)
    }

    pub fn retained_count(&self) -> usize {
        self.open.len()
            + self.timed_out.retained_count()
            + self.queue.retained_count()
            + self.deferred_openings.len()
            + self.engine.retained_count()
            + self.modex.retained_count()
    }
}
