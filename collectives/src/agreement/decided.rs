//! The broadcast phase of one agreement, and the retention of its decision.

use super::{ActionQueue, MembershipView, TreePosition, tree::NodeList};
use crate::{EngineTypes, MergedVotes, Message, OperationId, inline};
use wireup_types::NodeId;

/// A decision that a live node may still lack.
///
/// This node has already returned the outcome to its callers, but it sends the decision to each new
/// neighbour that a node loss gives it. A new root thus receives either votes or the old decision
/// from every child, and never makes a new decision while a live node holds the old one. The
/// decision is discarded after acknowledgements have reached the root and its release has come
/// back.
#[derive(Debug)]
pub(crate) struct DecidedAgreement<C: EngineTypes> {
    pub position: TreePosition,
    pub decision: MergedVotes<C::Annotation>,
    /// The nodes that this node sent the decision to, or received it from.
    shared_with: NodeList,
    acked_by: NodeList,
    /// The parent that was last sent an acknowledgement.
    ack_sent_to: Option<NodeId>,
}

impl<C: EngineTypes> DecidedAgreement<C> {
    /// Retains `decision`. `source` is a node that already has the decision.
    pub fn new(
        position: TreePosition,
        decision: MergedVotes<C::Annotation>,
        source: Option<NodeId>,
    ) -> Self {
        let shared_with = source.into_iter().collect();
        Self { position, decision, shared_with, acked_by: NodeList::new(), ack_sent_to: None }
    }

    pub fn handle_decision(&mut self, sender: NodeId) {
        if !self.shared_with.contains(&sender) {
            self.shared_with.push(sender);
        }
    }

    pub fn handle_ack(&mut self, sender: NodeId) {
        self.acked_by.push(sender);
    }

    /// Sends the outstanding decisions and acknowledgement. Returns whether every live node has the
    /// decision.
    pub fn advance(
        &mut self,
        id: OperationId,
        view: &MembershipView,
        actions: &mut ActionQueue<C>,
    ) -> bool {
        for node in self.position.neighbours() {
            if !self.shared_with.contains(&node) {
                self.shared_with.push(node);
                actions.send(node, Message::Decision(id, self.build_decision_for(node, view)));
            }
        }
        let children = &self.position.children;
        if self.acked_by.len() < children.len()
            || !children.iter().all(|child| self.acked_by.contains(child))
        {
            return false;
        }
        let Some(parent) = self.position.parent else { return true };
        if self.ack_sent_to.replace(parent) != Some(parent) {
            actions.send(parent, Message::DecisionAck(id, self.decision.timestamp));
        }
        self.position.is_pair() && self.acked_by.contains(&parent)
    }

    /// Sends `ReleaseDecision` to every node in `shared_with` except `source`, which has already
    /// released the decision. Those nodes need not be current neighbours: a node can learn of a
    /// loss, and contact this node, before this node learns of that loss.
    pub fn send_release(
        &self,
        id: OperationId,
        source: Option<NodeId>,
        actions: &mut ActionQueue<C>,
    ) {
        if !self.position.is_pair() {
            for &node in self.shared_with.iter().filter(|&&node| Some(node) != source) {
                actions.send(node, Message::ReleaseDecision(id, self.decision.timestamp));
            }
        }
    }

    fn build_decision_for(
        &self,
        node: NodeId,
        view: &MembershipView,
    ) -> MergedVotes<C::Annotation> {
        let mut decision = self.decision.clone();
        if !decision.blocks.is_empty() && Some(node) != self.position.parent {
            let subtree = self.position.subtree_nodes(node, view.radix);
            inline::omit_blocks(&mut decision.blocks, subtree);
        }
        decision
    }
}
