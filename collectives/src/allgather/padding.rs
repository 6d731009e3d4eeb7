//! Decides whether the bulk blocks are padded to one size.
//!
//! The nodes of a job usually contribute about the same amount. With equal sizes, they need not
//! exchange sizes, and a receiver finds each block without reading the blocks before it.

use serde::{Deserialize, Serialize};
use wireup_types::NodeId;

use crate::Team;

/// A block may always be padded by this much, which takes less time to send than a receiver needs
/// to index a block.
const FIXED_PADDING_BYTES: usize = 256;
/// A larger block may be padded by this part of its size.
const PADDING_DIVISOR: usize = 32;
/// In a team of this size, padding one block adds no more than that part to the total.
const LARGE_TEAM_NODES: usize = PADDING_DIVISOR;
/// Beside the transfer of larger blocks, the time that padding saves is negligible.
const MAX_PADDED_BLOCK_BYTES: usize = 1 << 20;

/// The range of the sizes of bulk blocks. A node with no bulk block counts as size zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BulkSizes {
    /// The least size in bytes.
    pub min_bytes: usize,
    /// The greatest size in bytes.
    pub max_bytes: usize,
}

impl BulkSizes {
    pub(crate) const NO_VOTES: Self = Self { min_bytes: usize::MAX, max_bytes: 0 };
    pub(crate) const NO_BLOCKS: Self = Self { min_bytes: 0, max_bytes: 0 };

    /// Returns the vote of `node`, whose bulk block has `size_bytes`.
    ///
    /// The last node often has fewer ranks than the others. In a large team, any padding of that
    /// one block is a small part of the total, so its size does not count towards the minimum.
    pub(crate) fn for_vote(team: &Team, node: NodeId, size_bytes: usize) -> Self {
        let nodes = team.nodes();
        let is_exempt =
            size_bytes > 0 && nodes.len() >= LARGE_TEAM_NODES && nodes.last() == Some(&node);
        Self { min_bytes: if is_exempt { usize::MAX } else { size_bytes }, max_bytes: size_bytes }
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.min_bytes = self.min_bytes.min(other.min_bytes);
        self.max_bytes = self.max_bytes.max(other.max_bytes);
    }

    /// Returns the size to which all blocks are padded, or `None` if each keeps its own size.
    pub(crate) fn find_padded_size(self) -> Option<usize> {
        let Self { min_bytes, max_bytes } = self;
        let padding_limit = FIXED_PADDING_BYTES.max(max_bytes / PADDING_DIVISOR);
        let is_padded = min_bytes > 0
            && max_bytes <= MAX_PADDED_BLOCK_BYTES
            && max_bytes.saturating_sub(min_bytes) <= padding_limit;
        is_padded.then_some(max_bytes)
    }
}

#[test]
fn find_padded_size_accepts_only_similar_sizes_and_a_small_last_block() {
    let find_padded_size = |sizes: &[usize]| {
        let (team, mut merged): (Team, _) =
            ((0..sizes.len() as u32).map(NodeId).collect(), BulkSizes::NO_VOTES);
        for (&node, &size_bytes) in team.nodes().iter().zip(sizes) {
            merged.merge(BulkSizes::for_vote(&team, node, size_bytes));
        }
        merged.find_padded_size()
    };
    let with_last = |size_bytes| [vec![9_000; 40], vec![size_bytes]].concat();
    assert_eq!(find_padded_size(&[300, 500, 400]), Some(500));
    assert_eq!(find_padded_size(&[64_000, 63_000]), Some(64_000));
    assert_eq!(find_padded_size(&with_last(100)), Some(9_000));
    for sizes in [&[9_000, 100][..], &[100, 0], &[2 << 20; 2], &with_last(0), &with_last(20_000)] {
        assert_eq!(find_padded_size(sizes), None, "{sizes:?}");
    }
}
