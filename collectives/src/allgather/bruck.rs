//! Bruck's allgather, which takes ⌈log₂ N⌉ steps for any number of nodes N.
//!
//! The number of blocks that a node holds follows the sequence ..., ⌈N/4⌉, ⌈N/2⌉, N, so each step
//! doubles it, or doubles it less one. A node sends all that it holds, or in the second case all but
//! its own block, which the receiver already has. Each node thus receives each byte once, and needs
//! to know no size but that of its own block and the totals of earlier steps.

use std::{iter, ops::Range};

use wireup_types::NodeId;

use super::transfers::Transfer;
use crate::Team;

/// One node's peers in one step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub source: NodeId,
    pub destination: NodeId,
    omits_own_block: bool,
}

impl Step {
    /// Returns the range that the step with `index` sends. `ends` holds the size of the node's own
    /// block, and then the number of bytes that the node holds after each step.
    pub(super) fn get_sent_range(self, index: usize, ends: &[usize]) -> Range<usize> {
        (if self.omits_own_block { ends[0] } else { 0 })..ends[index]
    }
}

pub(crate) fn list_steps(team: &Team, local_node: NodeId) -> Vec<Step> {
    let (nodes, index) = (team.nodes(), team.index_of(local_node));
    let block_counts = iter::successors(Some(nodes.len()), |count| Some(count.div_ceil(2)));
    let mut steps: Vec<Step> = (block_counts.take_while(|&count| count > 1))
        .map(|count| Step {
            source: nodes[(index + nodes.len() - count / 2) % nodes.len()],
            destination: nodes[(index + count / 2) % nodes.len()],
            omits_own_block: count % 2 == 1,
        })
        .collect();
    steps.reverse();
    steps
}

pub(super) fn list_transfers(steps: &[Step], ends: &[usize]) -> Vec<Transfer> {
    let create_transfer = |(index, step): (usize, &Step)| Transfer {
        source: step.source,
        unreceived: ends[index]..ends[index + 1],
        unsent: step.get_sent_range(index, ends),
        // Each piece would be forwarded in every later step, which doubles the pieces in each step.
        is_pipelined: false,
    };
    steps.iter().enumerate().map(create_transfer).collect()
}
