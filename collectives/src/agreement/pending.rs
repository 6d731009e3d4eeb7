//! The reduce phase of one agreement.

use super::{ActionQueue, MembershipView, TreePosition, tree::NodeList};
use crate::{Block, BulkSizes, EngineTypes, Flood, LamportTime, MergedVotes, Message, OperationId};
use wireup_types::NodeId;

/// An agreement that is not yet decided on this node.
///
/// The handlers only update the state. [`advance`](Self::advance) then sends each current neighbour
/// the messages that it has not been sent, so the loss of a neighbour needs no separate code path.
#[derive(Debug)]
pub(crate) struct PendingAgreement<C: EngineTypes> {
    pub position: TreePosition,
    pub open_timestamp: LamportTime,
    pub votes: MergedVotes<C::Annotation>,
    signature: C::Signature,
    has_voted: bool,
    /// The nodes whose votes are merged into `votes`.
    received_from: NodeList,
    /// The parent that was last sent the merged votes.
    votes_sent_to: Option<NodeId>,
    flood_reason: Option<Flood>,
    /// The nodes known to have `flood_reason`.
    flooded_nodes: NodeList,
}

impl<C: EngineTypes> PendingAgreement<C> {
    pub fn new(
        position: TreePosition,
        open_timestamp: LamportTime,
        signature: C::Signature,
    ) -> Self {
        Self {
            position,
            open_timestamp,
            votes: MergedVotes::new(open_timestamp),
            signature,
            has_voted: false,
            received_from: NodeList::new(),
            votes_sent_to: None,
            flood_reason: None,
            flooded_nodes: NodeList::new(),
        }
    }

    /// Returns whether the decision with `decision_timestamp` belongs to this use of the ID.
    pub fn is_ended_by(&self, decision_timestamp: LamportTime) -> bool {
        self.has_voted && self.open_timestamp <= decision_timestamp
    }

    pub fn cast_vote(
        &mut self,
        node: NodeId,
        annotations: Vec<C::Annotation>,
        block: Option<Block>,
    ) {
        self.has_voted = true;
        self.votes.annotations.extend(annotations);
        let mut bulk_bytes = 0;
        match block {
            Some(Block::Inline(data)) => self.votes.blocks.push((node, Some(data))),
            Some(Block::Bulk(size_bytes)) => bulk_bytes = size_bytes,
            None => {}
        }
        self.votes.bulk_sizes.merge(BulkSizes::for_vote(&self.position.team, node, bulk_bytes));
    }

    pub fn handle_votes(&mut self, sender: NodeId, votes: MergedVotes<C::Annotation>) {
        self.received_from.push(sender);
        self.votes.merge(votes);
    }

    /// Records a flood that `sender`, or else this node, started or forwarded. Returns whether
    /// `reason` supersedes every earlier reason.
    pub fn handle_flood(&mut self, reason: Flood, sender: Option<NodeId>) -> bool {
        let is_new = Some(reason) > self.flood_reason;
        if is_new {
            self.flood_reason = Some(reason);
            self.flooded_nodes.clear();
        }
        if Some(reason) == self.flood_reason {
            self.flooded_nodes.extend(sender);
        }
        is_new
    }

    /// Sends the outstanding floods and votes. Returns whether `self.votes` is now the decision.
    pub fn advance(
        &mut self,
        id: OperationId,
        view: &MembershipView,
        actions: &mut ActionQueue<C>,
    ) -> bool {
        let is_complete = self.has_voted
            && self.received_from.len() >= self.position.children.len()
            && self.position.children.iter().all(|child| self.received_from.contains(child));
        let is_decided = is_complete
            && self.position.parent.is_none_or(|parent| {
                self.position.is_pair() && self.received_from.contains(&parent)
            });

        if let Some(reason) = self.flood_reason.filter(|_| !is_decided) {
            for node in self.position.neighbours() {
                if !self.received_from.contains(&node) && !self.flooded_nodes.contains(&node) {
                    self.flooded_nodes.push(node);
                    actions.send(
                        node,
                        Message::Flood(id, self.open_timestamp, reason, self.signature.clone()),
                    );
                }
            }
        }

        let destination = self
            .position
            .parent
            .filter(|&parent| is_complete && self.votes_sent_to != Some(parent));
        if destination.is_some() || is_decided {
            self.votes
                .lost
                .extend(view.lost.iter().filter(|&&node| self.position.team.contains(node)));
            self.votes.normalize();
        }
        if let Some(parent) = destination {
            self.votes_sent_to = Some(parent);
            let mut votes = self.votes.clone();
            votes.blocks.retain(|(node, _)| *node != parent);
            actions.send(parent, Message::Votes(id, votes));
        }
        is_decided
    }
}
