//! The two phases in which a quorum of nodes agrees on a loss.

use std::collections::BTreeSet;

use wireup_protocol::membership::MembershipMessage;
use wireup_types::NodeId;

use crate::context::Context;

#[derive(Default)]
pub(super) struct View {
    /// The nodes that this node has proposed or accepted to exclude, including the lost ones.
    excluded: BTreeSet<NodeId>,
    /// The nodes that have accepted this node's last proposal.
    acceptors: BTreeSet<NodeId>,
    /// This node's last proposal has not been committed.
    is_proposing: bool,
}

/// Whether `nodes` form a quorum. They must ascend, and none may be lost.
pub(super) fn is_quorum(context: &Context, nodes: impl Iterator<Item = NodeId>) -> bool {
    let mut nodes = nodes.peekable();
    let has_lowest = nodes.peek().copied() == context.live_nodes().next();
    2 * nodes.count() + usize::from(has_lowest) > context.count_live_nodes()
}

impl View {
    pub fn is_member(&self, context: &Context, node: NodeId) -> bool {
        !self.excluded.contains(&node) && !context.is_node_lost(node)
    }

    /// The nodes that are neither excluded nor lost, ascending. This node is among them.
    pub fn members(&self, context: &Context) -> impl Iterator<Item = NodeId> {
        context.live_nodes().filter(|node| !self.excluded.contains(node))
    }

    pub fn excluded(&self) -> &BTreeSet<NodeId> {
        &self.excluded
    }

    pub fn is_proposing(&self) -> bool {
        self.is_proposing
    }

    /// Whether a node is excluded whose loss has not been committed.
    pub fn has_uncommitted_loss(&self, context: &Context) -> bool {
        self.excluded.iter().any(|&node| !context.is_node_lost(node))
    }

    /// Whether this node has made a proposal, and `node` has not accepted the last one.
    pub fn has_ignored_proposal(&self, node: NodeId) -> bool {
        !self.acceptors.is_empty() && !self.acceptors.contains(&node)
    }

    /// Forgets the answers to a proposal that has been committed.
    pub fn clear_acceptors(&mut self) {
        if !self.is_proposing {
            self.acceptors.clear();
        }
    }

    /// Proposes to exclude `nodes`, and all nodes that are excluded here already.
    pub fn propose(&mut self, context: &mut Context, nodes: impl IntoIterator<Item = NodeId>) {
        self.excluded.extend(nodes);
        self.acceptors.clear();
        self.is_proposing = true;
        self.send_proposal(context);
    }

    /// Sends the proposal to the members that have yet to accept it.
    pub fn send_proposal(&self, context: &mut Context) {
        let members = self.members(context).filter(|node| !self.acceptors.contains(node));
        for node in members.collect::<Vec<_>>() {
            context.send_membership(node, MembershipMessage::Propose(self.excluded.clone()));
        }
    }

    /// Adds `nodes` to the excluded nodes, and to this node's proposal if it has one.
    pub fn exclude(&mut self, context: &mut Context, nodes: &BTreeSet<NodeId>) {
        if self.is_proposing && !nodes.is_subset(&self.excluded) {
            self.propose(context, nodes.iter().copied());
        }
        self.excluded.extend(nodes);
    }

    /// `sender` excludes `nodes`. Commits the proposal if a quorum excludes the same nodes.
    pub fn handle_accept(
        &mut self,
        context: &mut Context,
        sender: NodeId,
        nodes: &BTreeSet<NodeId>,
    ) {
        if self.is_proposing {
            self.exclude(context, nodes);
        }
        if *nodes == self.excluded {
            self.acceptors.insert(sender);
            self.commit_if_accepted(context);
        }
    }

    pub fn commit_if_accepted(&mut self, context: &mut Context) {
        // The first test is cheap, and rules out most calls.
        let acceptors = self.acceptors.iter().copied().filter(|&node| !context.is_node_lost(node));
        if self.is_proposing
            && 2 * self.acceptors.len() >= context.count_live_nodes()
            && is_quorum(context, acceptors)
        {
            self.is_proposing = false;
            for node in self.members(context).collect::<Vec<_>>() {
                context.send_membership(node, MembershipMessage::Commit(self.excluded.clone()));
            }
        }
    }
}
