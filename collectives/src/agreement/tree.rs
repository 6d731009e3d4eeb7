//! The communication pattern of an agreement: a k-nomial tree that skips lost nodes.

use std::{iter, num::NonZeroU32, ops::RangeInclusive};

use foldhash::HashSet;
use smallvec::SmallVec;

use wireup_types::NodeId;

use crate::Team;

/// The radix k of a k-nomial tree. Radix 1 gives a chain in ring order.
///
/// The parent of an index is that index with its lowest non-zero base-k digit cleared. This numbers
/// the tree in preorder, so each subtree is a contiguous range of indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Radix(pub NonZeroU32);

impl Radix {
    /// Returns the weight (a power of k) of the lowest non-zero base-k digit of `index`.
    fn lowest_digit_weight(self, index: usize) -> usize {
        let k = self.0.get() as usize;
        let mut weight = 1;
        while index.is_multiple_of(weight * k) {
            weight *= k;
        }
        weight
    }

    fn parent(self, index: usize) -> Option<usize> {
        match (index, self.0.get() as usize) {
            (0, _) => None,
            (_, 1) => Some(index - 1),
            (_, k) => Some(index - index % (self.lowest_digit_weight(index) * k)),
        }
    }

    /// Returns the exclusive end of the subtree of `index`, in a tree of `size` nodes.
    fn subtree_end(self, index: usize, size: usize) -> usize {
        if index == 0 || self.0.get() == 1 {
            size
        } else {
            size.min(index + self.lowest_digit_weight(index))
        }
    }
}

pub(crate) type NodeList = SmallVec<NodeId, 4>;

/// The state that all of a node's agreements share.
#[derive(Debug)]
pub(crate) struct MembershipView {
    pub local_node: NodeId,
    pub radix: Radix,
    pub lost: HashSet<NodeId>,
}

/// A node's neighbours in the tree of one team.
///
/// A node's parent is its nearest live ancestor. The lowest live node is the root, and is the
/// parent of every node that has no live ancestor. In a team of two, each node is the other's
/// parent and both decide, which saves one hop. That is safe because, if either node is lost, no
/// node remains that could disagree with the survivor.
#[derive(Debug)]
pub(crate) struct TreePosition {
    pub team: Team,
    pub parent: Option<NodeId>,
    pub children: NodeList,
}

impl TreePosition {
    pub fn new(team: Team, view: &MembershipView) -> Self {
        let nodes = team.nodes();
        let local_index = team.index_of(view.local_node);
        let is_live = |index: &usize| !view.lost.contains(&nodes[*index]);
        if nodes.len() == 2 {
            let parent = Some(1 - local_index).filter(is_live).map(|other| nodes[other]);
            return Self { team, parent, children: NodeList::new() };
        }

        let parent = iter::successors(view.radix.parent(local_index), |&ancestor| {
            view.radix.parent(ancestor)
        })
        .chain(0..local_index)
        .find(is_live)
        .map(|index| nodes[index]);
        let end = parent.map_or(nodes.len(), |_| view.radix.subtree_end(local_index, nodes.len()));
        let mut children = NodeList::new();
        let mut candidate = local_index + 1;
        while candidate < end {
            if is_live(&candidate) {
                children.push(nodes[candidate]);
                candidate = view.radix.subtree_end(candidate, nodes.len());
            } else {
                candidate += 1;
            }
        }
        // The last child has the deepest subtree, so it is sent the decision first.
        children.reverse();
        Self { team, parent, children }
    }

    pub fn is_pair(&self) -> bool {
        self.team.nodes().len() == 2
    }

    pub fn neighbours(&self) -> impl Iterator<Item = NodeId> {
        self.children.iter().copied().chain(self.parent)
    }

    /// Returns the nodes whose votes can only have arrived through `child`.
    pub fn subtree_nodes(&self, child: NodeId, radix: Radix) -> RangeInclusive<NodeId> {
        let nodes = self.team.nodes();
        child..=nodes[radix.subtree_end(self.team.index_of(child), nodes.len()) - 1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tree_position_links_parents_and_children_for_any_lost_set() {
        for (radix, size) in (1..=5).flat_map(|k| [1, 3, 4, 7, 10].map(|size| (k, size))) {
            let radix = Radix(NonZeroU32::new(radix).unwrap());
            let team: Team = (0..size).map(|index| NodeId(index * 3)).collect();
            for lost_mask in 0..(1u32 << size) - 1 {
                let (lost, live): (Vec<NodeId>, Vec<NodeId>) =
                    team.nodes().iter().partition(|node| lost_mask >> (node.0 / 3) & 1 == 1);
                let (mut parent_edges, mut child_edges) = (Vec::new(), Vec::new());
                for &node in &live {
                    let view = MembershipView {
                        local_node: node,
                        radix,
                        lost: lost.iter().copied().collect(),
                    };
                    let position = TreePosition::new(team.clone(), &view);
                    parent_edges.extend(position.parent.map(|parent| (parent, node)));
                    child_edges.extend(position.children.iter().map(|&child| (node, child)));
                }
                parent_edges.sort();
                child_edges.sort();
                assert_eq!(parent_edges, child_edges, "{radix:?}, lost {lost:?}");
                assert_eq!(parent_edges.len(), live.len() - 1);
            }
        }
    }
}
