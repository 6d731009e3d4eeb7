//! Judges what agents decide without a launcher.

use wireup_protocol::{membership::MembershipMessage, peer::PeerMessage};
use wireup_types::NodeId;

use super::{NodeState, Simulation};

impl Simulation<'_> {
    pub(super) fn record_commit(&mut self, message: &PeerMessage) {
        if let PeerMessage::Membership(MembershipMessage::Commit(nodes)) = message {
            self.excluded_nodes.extend(nodes);
        }
    }

    /// The agent of `observer` has dropped its link to `node`, which is lost or has shut down.
    pub(super) fn check_removed_peer(
        &mut self,
        observer: NodeId,
        node: NodeId,
    ) -> Result<(), String> {
        self.removed_peers.insert((observer, node));
        if self.scenario.under_resource_manager
            && self.nodes[node.0 as usize].state() == NodeState::Running
        {
            require!(self.may_lose_live_nodes(), "healthy {node:?} is excluded");
            self.excluded_nodes.insert(node);
        }
        Ok(())
    }

    /// Whether a node has failed that some running agent has yet to count as lost.
    pub(super) fn has_unnoticed_failure(&self) -> bool {
        let list_nodes = |state| {
            let nodes = (0..).map(NodeId).zip(&self.nodes);
            nodes.filter(move |(_, node)| node.state() == state).map(|(id, _)| id)
        };
        list_nodes(NodeState::Failed).any(|failed| {
            list_nodes(NodeState::Running).any(|id| !self.removed_peers.contains(&(id, failed)))
        })
    }

    /// Whether a node may exit for lack of a quorum: because of a long fault, or because half of
    /// the nodes are gone.
    pub(super) fn may_lose_quorum(&self) -> bool {
        let count = |state| self.nodes.iter().filter(|node| node.state() == state).count();
        let has_ended = self.active_count == 0 && count(NodeState::ShutDown) > 0;
        self.may_lose_live_nodes()
            || has_ended
            || count(NodeState::Running) <= count(NodeState::Failed)
    }
}
