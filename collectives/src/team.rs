//! The set of nodes that take part in an operation.

use std::{ops::Range, sync::Arc};

use wireup_types::NodeId;

/// The nodes that take part in an operation, sorted and without duplicates.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Team(Arc<[NodeId]>);

impl FromIterator<NodeId> for Team {
    fn from_iter<I: IntoIterator<Item = NodeId>>(nodes: I) -> Self {
        let mut nodes: Vec<NodeId> = nodes.into_iter().collect();
        nodes.sort_unstable();
        nodes.dedup();
        Self(nodes.into())
    }
}

impl Team {
    /// Returns the nodes in ascending order.
    pub fn nodes(&self) -> &[NodeId] {
        &self.0
    }

    /// Returns whether `node` is in the team.
    pub fn contains(&self, node: NodeId) -> bool {
        self.0.binary_search(&node).is_ok()
    }

    /// Returns whether all nodes of `other` are in the team.
    pub fn includes(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || self.0 == other.0
            || self.0.len() > other.0.len() && other.0.iter().all(|&node| self.contains(node))
    }

    /// Returns the IDs of the nodes, if they are consecutive.
    pub fn to_range(&self) -> Option<Range<u32>> {
        let range = self.0.first()?.0..self.0.last()?.0 + 1;
        (range.len() == self.0.len()).then_some(range)
    }

    /// Returns the index of `node`, which must be in the team.
    pub(crate) fn index_of(&self, node: NodeId) -> usize {
        self.0.binary_search(&node).expect("a node opens only operations of its own teams")
    }
}
