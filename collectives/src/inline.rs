//! The inline allgather: blocks travel in the agreement's votes and in its decision.
//!
//! It needs no message of its own. To save bandwidth, a decision omits the blocks that its receiver
//! sent up the tree, and the receiver restores those blocks from its own votes.

use std::ops::RangeInclusive;

use bytes::Bytes;
use foldhash::HashMap;
use wireup_types::NodeId;

type InlineBlock = (NodeId, Option<Bytes>);

/// Omits the data of the nodes in `subtree`.
pub(crate) fn omit_blocks(blocks: &mut [InlineBlock], subtree: RangeInclusive<NodeId>) {
    for (_, data) in blocks.iter_mut().filter(|(owner, _)| subtree.contains(owner)) {
        *data = None;
    }
}

/// Reverses [`omit_blocks`], given the blocks that this node sent up the tree.
pub(crate) fn restore_blocks(blocks: &mut [InlineBlock], sent_blocks: &[InlineBlock]) {
    if blocks.iter().all(|(_, data)| data.is_some()) {
        return;
    }
    let sent_blocks: HashMap<NodeId, &Option<Bytes>> =
        sent_blocks.iter().map(|(owner, data)| (*owner, data)).collect();
    for (owner, data) in blocks {
        if let (None, Some(&sent_data)) = (&data, sent_blocks.get(owner)) {
            data.clone_from(sent_data);
        }
    }
}

/// Returns the data of the other nodes' blocks in a decision.
pub(crate) fn list_remote_data(blocks: Vec<InlineBlock>, local_node: NodeId) -> Vec<Bytes> {
    blocks.into_iter().filter_map(|(owner, data)| data.filter(|_| owner != local_node)).collect()
}
