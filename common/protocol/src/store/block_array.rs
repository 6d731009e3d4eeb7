//! A block array: one block of equal size from each of a range of nodes.
//!
//! A reader computes the offset of a node's block, so the agent can publish any number of blocks in
//! constant time. It adds them to the block directory later, while its ranks read them.

use std::ops::Range;

use wireup_types::NodeId;
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U32, U64},
};

/// The description of a block array, as the store holds it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct BlockArray {
    offset: U64,
    block_bytes: U32,
    first_node: U32,
    node_count: U32,
    /// The index of the local node among the array's nodes.
    local_index: U32,
}

impl BlockArray {
    /// Describes the blocks of `nodes`, which start at `offset` and have `block_bytes` each. The
    /// block of `local_node` comes first, then that of its predecessor, and so on, wrapping around.
    pub fn new(offset: u64, block_bytes: usize, nodes: Range<u32>, local_node: NodeId) -> Self {
        Self {
            offset: offset.into(),
            block_bytes: (block_bytes as u32).into(),
            first_node: nodes.start.into(),
            node_count: (nodes.len() as u32).into(),
            local_index: (local_node.0 - nodes.start).into(),
        }
    }

    /// Returns the bytes that the store holds.
    pub fn encode(&self) -> &[u8] {
        self.as_bytes()
    }

    /// Returns the offset of the block of `node`. The local node's block is never searched, because
    /// it holds the values of scope `PMIX_REMOTE`.
    #[inline]
    pub(super) fn find_offset(&self, node: NodeId) -> Option<u64> {
        let (count, local_index) = (self.node_count.get(), self.local_index.get());
        let index = node.0.checked_sub(self.first_node.get())?;
        if index >= count || index == local_index {
            return None;
        }
        let distance = local_index.wrapping_sub(index);
        let position = if index < local_index { distance } else { distance.wrapping_add(count) };
        self.offset.get().checked_add(u64::from(position) * u64::from(self.block_bytes.get()))
    }

    /// Returns the offsets of the other nodes' blocks.
    pub(super) fn list_offsets(self) -> impl Iterator<Item = u64> {
        let nodes = (self.first_node.get()..=u32::MAX).take(self.node_count.get() as usize);
        nodes.filter_map(move |node| self.find_offset(NodeId(node)))
    }
}

#[test]
fn find_offset_counts_backwards_from_the_local_node() {
    let array = BlockArray::new(1_000, 10, 4..8, NodeId(5));
    let offsets = [3, 4, 5, 6, 7, 8].map(|node| array.find_offset(NodeId(node)));
    assert_eq!(offsets, [None, Some(1_010), None, Some(1_030), Some(1_020), None]);
}
