//! Sequences each collective: an agreement, then a bulk allgather and its closing agreement if any
//! block is too large to send inline, then a confirming agreement if the outcome must be uniform.

use std::{collections::VecDeque, mem, ops::ControlFlow};

use foldhash::HashMap;
use wireup_types::NodeId;

use crate::{
    AlgorithmConfig, Block, EngineTypes, Flood, MergedVotes, Message, OperationId, Outcome, Output,
    Team,
    agreement::{Action, AgreementTable, TreePosition},
    allgather::{BulkAllgather, BulkPlan, ReceivedMessage, list_steps},
};

/// In a team up to this size most blocks are sent inline, so the links of a bulk allgather are opened
/// only when one starts.
const SMALL_TEAM_NODES: usize = 16;

/// The state of an operation from [`Engine::open`] to [`Output::Done`].
#[derive(Debug)]
struct Operation<C: EngineTypes> {
    signature: C::Signature,
    team: Team,
    /// The size of this node's block if it is too large to send inline, and otherwise zero.
    bulk_block_bytes: usize,
    /// A message can arrive before the decision that it refers to. A node that is about to be lost
    /// can send one for a decision that no survivor obtains, so no message replaces another.
    bulk_messages: Vec<ReceivedMessage<C>>,
    allgather: Option<BulkAllgather<C>>,
    /// An outcome that [must be uniform](EngineTypes::requires_uniformity), until every live node
    /// has voted in the confirming agreement, and so has this outcome's first decision.
    unconfirmed_outcome: Option<Outcome<C::Annotation>>,
    /// Floods for the next use of this ID, from nodes that have finished the operation.
    deferred_floods: Vec<(NodeId, Message<C>)>,
}

/// One node's state in all the collectives of a job.
///
/// To drive the engine:
///
/// - Call [`open`](Self::open) when the first local member enters an operation, and
///   [`vote`](Self::vote) when the last local member has entered it.
/// - Pass each received message to [`handle_message`](Self::handle_message).
/// - Pass each node that has certainly stopped to [`handle_node_loss`](Self::handle_node_loss).
/// - After each of these calls, perform the outputs of [`poll_output`](Self::poll_output) until it
///   returns `None`.
#[derive(Debug)]
pub struct Engine<C: EngineTypes> {
    config: AlgorithmConfig,
    agreements: AgreementTable<C>,
    operations: HashMap<OperationId, Operation<C>>,
    /// Maps the ID of each closing or confirming agreement to the ID of its operation.
    closing_agreements: HashMap<OperationId, OperationId>,
    outputs: VecDeque<Output<C>>,
}

impl<C: EngineTypes> Engine<C> {
    /// Creates the engine of `local_node`, with no operation in progress.
    pub fn new(local_node: NodeId, config: AlgorithmConfig) -> Self {
        Self {
            config,
            agreements: AgreementTable::new(local_node, config.radix),
            operations: HashMap::default(),
            closing_agreements: HashMap::default(),
            outputs: VecDeque::new(),
        }
    }

    /// Returns the nodes with which this node is expected to exchange messages in operations of
    /// `team`, provided that no node is lost.
    pub fn neighbours(&self, team: &Team) -> Vec<NodeId> {
        let view = self.agreements.view();
        let mut nodes: Vec<NodeId> = TreePosition::new(team.clone(), view).neighbours().collect();
        let max_inline_bytes = self.max_inline_bytes(team);
        if max_inline_bytes == 0
            || max_inline_bytes < usize::MAX && team.nodes().len() > SMALL_TEAM_NODES
        {
            let steps = list_steps(team, view.local_node).into_iter();
            nodes.extend(steps.flat_map(|step| [step.source, step.destination]));
        }
        nodes.sort_unstable();
        nodes.dedup();
        nodes.retain(|&node| node != view.local_node);
        nodes
    }

    /// Returns the number of operations and agreements for which the engine holds state. The count
    /// falls to zero when the job is idle.
    pub fn retained_count(&self) -> usize {
        self.agreements.retained_count() + self.operations.len()
    }

    /// Returns whether the engine holds a decision that a live node may still lack.
    pub fn holds_decisions(&self) -> bool {
        self.agreements.holds_decisions()
    }

    /// Returns the nodes that would block an open operation if they stopped responding.
    pub fn awaited_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.agreements.pending_neighbours()
    }

    /// Returns whether `node` is known to be lost.
    pub fn is_lost(&self, node: NodeId) -> bool {
        self.agreements.view().lost.contains(&node)
    }

    /// Opens operation `id` among `team`, which must include this node.
    pub fn open(&mut self, id: OperationId, team: Team, signature: C::Signature) {
        self.agreements.open(id, team.clone(), signature.clone());
        let operation = Operation {
            signature,
            team,
            bulk_block_bytes: 0,
            bulk_messages: Vec::new(),
            allgather: None,
            unconfirmed_outcome: None,
            deferred_floods: Vec::new(),
        };
        self.operations.insert(id, operation);
    }

    /// Returns the size in bytes of the largest block that this node may send inline to `team`.
    pub fn max_inline_bytes(&self, team: &Team) -> usize {
        self.config.max_inline_bytes(team.nodes().len())
    }

    /// Casts this node's vote in the open operation `id`. Call it once for each operation. `block`
    /// must be [`Block::Bulk`] if it exceeds [`max_inline_bytes`](Self::max_inline_bytes).
    pub fn vote(&mut self, id: OperationId, annotations: Vec<C::Annotation>, block: Option<Block>) {
        if let Some(Block::Bulk(size)) = block {
            self.operations.get_mut(&id).expect("open precedes vote").bulk_block_bytes = size;
        }
        self.agreements.cast_vote(id, annotations, block);
    }

    /// Notifies all the nodes of the open operation `id`, without waiting for their votes.
    pub fn flood(&mut self, id: OperationId, reason: Flood) {
        self.agreements.flood(id, reason, None);
    }

    /// Handles a message from `sender`. Messages from lost nodes are ignored.
    pub fn handle_message(&mut self, sender: NodeId, message: Message<C>) {
        if self.is_lost(sender) {
            return;
        }
        let agreements = &mut self.agreements;
        match message {
            Message::Votes(id, votes) => agreements.handle_votes(sender, id, votes),
            Message::Decision(id, decision) => agreements.handle_decision(sender, id, decision),
            Message::DecisionAck(id, timestamp) => agreements.handle_ack(sender, id, timestamp),
            Message::ReleaseDecision(id, timestamp) => {
                agreements.release_decision(Some(sender), id, timestamp);
            }
            Message::Flood(id, timestamp, ..) if agreements.is_stale(id, timestamp) => {}
            Message::Flood(id, timestamp, reason, signature) => {
                if let Some(operation) = self.operations.get_mut(&id)
                    && (operation.allgather.is_some() || operation.unconfirmed_outcome.is_some())
                {
                    let message = Message::Flood(id, timestamp, reason, signature);
                    operation.deferred_floods.push((sender, message));
                } else if !agreements.is_pending(id) || agreements.flood(id, reason, Some(sender)) {
                    self.outputs.push_back(Output::Flood(id, reason, signature));
                }
            }
            Message::Bulk(id, timestamp, step, message) => {
                let Some(operation) = self.operations.get_mut(&id) else { return };
                operation.bulk_messages.push(ReceivedMessage { sender, timestamp, step, message });
                self.advance_allgather(id);
            }
        }
    }

    /// Records that `node` has stopped permanently.
    pub fn handle_node_loss(&mut self, node: NodeId) {
        self.agreements.handle_node_loss(node);
    }

    /// Supplies the buffer that [`Output::AllocateBuffer`] requested for operation `id`.
    pub fn handle_buffer_allocated(&mut self, id: OperationId, buffer: C::RemoteBuffer) {
        let operation = self.operations.get_mut(&id);
        if let Some(allgather) = operation.and_then(|operation| operation.allgather.as_mut()) {
            allgather.offer_buffer(id, buffer, &mut self.outputs);
            self.advance_allgather(id);
        }
    }

    /// Records a remote write to the buffer of operation `id` that ends at offset `end`. Each writer
    /// must fill its range in order.
    pub fn handle_remote_write(&mut self, id: OperationId, end: usize) {
        if let Some(allgather) = self.find_allgather(id) {
            allgather.handle_remote_write(end);
            self.advance_allgather(id);
        }
    }

    /// Returns the next action that the driver must perform.
    pub fn poll_output(&mut self) -> Option<Output<C>> {
        loop {
            if let Some(output) = self.outputs.pop_front() {
                return Some(output);
            }
            match self.agreements.actions.pop()? {
                Action::Send(node, message) => return Some(Output::Send(node, message)),
                Action::Decided(id, team, decision) => match self.closing_agreements.remove(&id) {
                    Some(operation_id) => self.handle_closing_decision(operation_id, decision),
                    None => {
                        let local_node = self.agreements.view().local_node;
                        self.execute_plan(id, BulkPlan::new(team, decision, local_node));
                    }
                },
                Action::NodeLost(node) => {
                    let mut ids: Vec<_> = self.closing_agreements.values().copied().collect();
                    ids.sort_unstable();
                    ids.into_iter().for_each(|id| self.advance_allgather(id));
                    return Some(Output::NodeLost(node));
                }
            }
        }
    }

    fn find_allgather(&mut self, id: OperationId) -> Option<&mut BulkAllgather<C>> {
        self.operations.get_mut(&id)?.allgather.as_mut()
    }

    /// Starts a bulk allgather, or ends the operation if `plan` has no block to move.
    fn execute_plan(&mut self, id: OperationId, plan: BulkPlan<C>) {
        let operation = self.operations.get_mut(&id).expect("open precedes the decision");
        let local_node = self.agreements.view().local_node;
        match plan.start(&self.config, local_node, operation.bulk_block_bytes) {
            ControlFlow::Break(outcome)
                if outcome.annotations.iter().any(C::requires_uniformity) =>
            {
                self.start_confirmation(id, outcome);
            }
            ControlFlow::Break(outcome) => self.finish_operation(id, outcome),
            ControlFlow::Continue(allgather) => {
                let (closing_id, team) = (allgather.closing_id(), allgather.team().clone());
                self.closing_agreements.insert(closing_id, id);
                self.agreements.open(closing_id, team, operation.signature.clone());
                operation.allgather = Some(allgather);
                self.advance_allgather(id);
            }
        }
    }

    fn start_confirmation(&mut self, id: OperationId, outcome: Outcome<C::Annotation>) {
        let operation = self.operations.get_mut(&id).expect("open precedes the decision");
        // Like the ID of a closing agreement, this ID collides with none of the driver's hashes.
        let confirming_id = OperationId((1 << 64 | u128::from(outcome.timestamp.0)).to_le_bytes());
        operation.unconfirmed_outcome = Some(outcome);
        self.closing_agreements.insert(confirming_id, id);
        self.agreements.open(confirming_id, operation.team.clone(), operation.signature.clone());
        self.agreements.cast_vote(confirming_id, Vec::new(), None);
    }

    fn finish_operation(&mut self, id: OperationId, outcome: Outcome<C::Annotation>) {
        self.operations.remove(&id);
        self.outputs.push_back(Output::Done(id, outcome));
    }

    fn advance_allgather(&mut self, id: OperationId) {
        let Some(operation) = self.operations.get_mut(&id) else { return };
        let Some(allgather) = &mut operation.allgather else { return };
        allgather.advance(id, &mut operation.bulk_messages, &mut self.outputs);
        if allgather.poll_closing_vote(self.agreements.view()) {
            self.agreements.cast_vote(allgather.closing_id(), Vec::new(), None);
        }
    }

    fn handle_closing_decision(&mut self, id: OperationId, decision: MergedVotes<C::Annotation>) {
        let operation = self.operations.get_mut(&id).expect("an operation outlives its agreements");
        let deferred_floods = mem::take(&mut operation.deferred_floods);
        if let Some(outcome) = operation.unconfirmed_outcome.take() {
            self.finish_operation(id, outcome);
        } else {
            let allgather = operation.allgather.take().expect("an allgather is closed once");
            self.execute_plan(id, allgather.close(decision));
        }
        for (sender, message) in deferred_floods {
            self.handle_message(sender, message);
        }
    }
}
