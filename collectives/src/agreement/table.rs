//! Routes messages and node losses to all the agreements of one node.

use std::collections::VecDeque;

use foldhash::HashMap;
use smallvec::SmallVec;

use wireup_types::NodeId;

use super::{
    Action, ActionQueue, MembershipView, TreePosition, decided::DecidedAgreement,
    pending::PendingAgreement,
};
use crate::{
    Block, EngineTypes, Flood, LamportTime, MergedVotes, Message, OperationId, Radix, Team, inline,
};

/// Votes for an operation that this node has not opened, by sender.
type UnexpectedVotes<Annotation> = SmallVec<(NodeId, MergedVotes<Annotation>), 1>;

/// The pending and decided agreements of one node.
#[derive(Debug)]
pub(crate) struct AgreementTable<C: EngineTypes> {
    view: MembershipView,
    pub actions: ActionQueue<C>,
    clock: LamportTime,
    unexpected_votes: HashMap<OperationId, UnexpectedVotes<C::Annotation>>,
    pending: HashMap<OperationId, PendingAgreement<C>>,
    /// Oldest first: an ID may be reused before its previous decision is released.
    decided: HashMap<OperationId, SmallVec<DecidedAgreement<C>, 1>>,
}

impl<C: EngineTypes> AgreementTable<C> {
    pub fn new(local_node: NodeId, radix: Radix) -> Self {
        Self {
            view: MembershipView { local_node, radix, lost: Default::default() },
            actions: ActionQueue(VecDeque::new()),
            clock: LamportTime(0),
            unexpected_votes: HashMap::default(),
            pending: HashMap::default(),
            decided: HashMap::default(),
        }
    }

    pub fn view(&self) -> &MembershipView {
        &self.view
    }

    pub fn retained_count(&self) -> usize {
        self.unexpected_votes.len()
            + self.pending.len()
            + self.decided.values().map(SmallVec::len).sum::<usize>()
    }

    pub fn holds_decisions(&self) -> bool {
        !self.decided.is_empty()
    }

    pub fn pending_neighbours(&self) -> impl Iterator<Item = NodeId> {
        self.pending.values().flat_map(|agreement| agreement.position.neighbours())
    }

    pub fn is_pending(&self, id: OperationId) -> bool {
        self.pending.contains_key(&id)
    }

    /// Returns whether this node has voted in, and still awaits, the decision with `timestamp`.
    fn awaits_decision(&self, id: OperationId, timestamp: LamportTime) -> bool {
        self.pending.get(&id).is_some_and(|agreement| agreement.is_ended_by(timestamp))
    }

    /// Returns whether a message with `timestamp` belongs to an agreement that is already decided
    /// on this node.
    pub fn is_stale(&self, id: OperationId, timestamp: LamportTime) -> bool {
        let latest = self.decided.get(&id).and_then(|agreements| agreements.last());
        latest.is_some_and(|agreement| timestamp <= agreement.decision.timestamp)
    }

    pub fn open(&mut self, id: OperationId, team: Team, signature: C::Signature) {
        self.clock = self.clock.next(self.view.local_node);
        let mut agreement =
            PendingAgreement::new(TreePosition::new(team, &self.view), self.clock, signature);
        for (sender, votes) in self.unexpected_votes.remove(&id).unwrap_or_default() {
            agreement.handle_votes(sender, votes);
        }
        let replaced = self.pending.insert(id, agreement);
        assert!(replaced.is_none(), "an ID is reused only after its outcome");
    }

    pub fn cast_vote(
        &mut self,
        id: OperationId,
        annotations: Vec<C::Annotation>,
        block: Option<Block>,
    ) {
        let local_node = self.view.local_node;
        self.update_pending(id, |agreement| agreement.cast_vote(local_node, annotations, block));
    }

    /// Starts or forwards a flood. Returns whether `reason` supersedes every earlier reason.
    pub fn flood(&mut self, id: OperationId, reason: Flood, sender: Option<NodeId>) -> bool {
        let mut is_new = false;
        self.update_pending(id, |agreement| is_new = agreement.handle_flood(reason, sender));
        is_new
    }

    pub fn handle_votes(
        &mut self,
        sender: NodeId,
        id: OperationId,
        votes: MergedVotes<C::Annotation>,
    ) {
        if self.is_stale(id, votes.timestamp) {
            // The sender receives the decision once this node learns of the loss that made this
            // node the sender's parent.
        } else if self.is_pending(id) {
            self.update_pending(id, |agreement| agreement.handle_votes(sender, votes));
        } else {
            self.unexpected_votes.entry(id).or_default().push((sender, votes));
        }
    }

    pub fn handle_decision(
        &mut self,
        sender: NodeId,
        id: OperationId,
        mut decision: MergedVotes<C::Annotation>,
    ) {
        if self.awaits_decision(id, decision.timestamp) {
            let agreement = self.pending.remove(&id).expect("an awaited agreement is pending");
            inline::restore_blocks(&mut decision.blocks, &agreement.votes.blocks);
            self.decide(id, agreement.position, decision, Some(sender));
        } else {
            self.update_decided(sender, id, decision.timestamp, |agreement| {
                agreement.handle_decision(sender)
            });
        }
    }

    pub fn handle_ack(&mut self, sender: NodeId, id: OperationId, timestamp: LamportTime) {
        self.update_decided(sender, id, timestamp, |agreement| agreement.handle_ack(sender));
    }

    pub fn release_decision(
        &mut self,
        source: Option<NodeId>,
        id: OperationId,
        timestamp: LamportTime,
    ) {
        let Some(agreements) = self.decided.get_mut(&id) else { return };
        if let Some(index) =
            agreements.iter().position(|agreement| agreement.decision.timestamp == timestamp)
        {
            agreements.remove(index).send_release(id, source, &mut self.actions);
        }
        if agreements.is_empty() {
            self.decided.remove(&id);
        }
    }

    pub fn handle_node_loss(&mut self, node: NodeId) {
        if !self.view.lost.insert(node) {
            return;
        }
        self.actions.push(Action::NodeLost(node));
        self.unexpected_votes.retain(|_, votes| {
            votes.retain(|(sender, _)| *sender != node);
            !votes.is_empty()
        });

        // Decisions are sent first: a new parent must end the previous use of an ID before it
        // receives votes for the next use. Sorting makes the order of messages deterministic, so a
        // seed replays a simulation.
        let mut ids: Vec<OperationId> = self.decided.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            let agreements = self.decided.get_mut(&id).expect("the ID was listed above");
            agreements.retain_mut(|agreement| {
                agreement.position = TreePosition::new(agreement.position.team.clone(), &self.view);
                let is_released = agreement.advance(id, &self.view, &mut self.actions);
                if is_released {
                    agreement.send_release(id, None, &mut self.actions);
                }
                !is_released
            });
        }
        self.decided.retain(|_, agreements| !agreements.is_empty());

        for agreement in self.pending.values_mut() {
            agreement.position = TreePosition::new(agreement.position.team.clone(), &self.view);
        }
        let mut ids: Vec<OperationId> = self.pending.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            self.update_pending(id, |_| ());
        }
    }

    fn update_pending(&mut self, id: OperationId, update: impl FnOnce(&mut PendingAgreement<C>)) {
        let Some(agreement) = self.pending.get_mut(&id) else { return };
        update(agreement);
        if agreement.advance(id, &self.view, &mut self.actions) {
            let agreement = self.pending.remove(&id).expect("the agreement was found above");
            // Only in a team of two does a node that decides have a parent, which decides too.
            let pair_peer = agreement.position.parent;
            self.decide(id, agreement.position, agreement.votes, pair_peer);
        }
    }

    fn update_decided(
        &mut self,
        sender: NodeId,
        id: OperationId,
        timestamp: LamportTime,
        update: impl FnOnce(&mut DecidedAgreement<C>),
    ) {
        let mut agreements = self.decided.get_mut(&id).into_iter().flatten();
        match agreements.find(|agreement| agreement.decision.timestamp == timestamp) {
            Some(agreement) => {
                update(agreement);
                if agreement.advance(id, &self.view, &mut self.actions) {
                    self.release_decision(None, id, timestamp);
                }
            }
            // No decision is made without this node's vote, so this node had the decision and has
            // released it.
            None => self.actions.send(sender, Message::ReleaseDecision(id, timestamp)),
        }
    }

    fn decide(
        &mut self,
        id: OperationId,
        position: TreePosition,
        decision: MergedVotes<C::Annotation>,
        source: Option<NodeId>,
    ) {
        self.clock = self.clock.max(decision.timestamp);
        let (team, outcome) = (position.team.clone(), decision.clone());
        let mut agreement = DecidedAgreement::new(position, decision, source);
        if !agreement.advance(id, &self.view, &mut self.actions) {
            self.decided.entry(id).or_default().push(agreement);
        }
        // A node that the decision excludes can have messages in flight with later timestamps.
        // Marking the node as lost discards those messages.
        for &node in &outcome.lost {
            self.handle_node_loss(node);
        }
        self.actions.push(Action::Decided(id, team, outcome));
    }
}
