//! The value on which the nodes agree.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{BulkSizes, LamportTime};
use wireup_types::NodeId;

/// The merged votes of a set of nodes. The root's merged votes are the decision.
///
/// Merging is idempotent, so a node may send its votes again after a node loss.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MergedVotes<Annotation> {
    /// The latest timestamp among the votes.
    pub timestamp: LamportTime,
    /// The nodes of the team that any voter knew to be lost.
    pub lost: Vec<NodeId>,
    /// The annotations of all the voters.
    pub annotations: Vec<Annotation>,
    /// The inline block of each voter that has one. A decision omits the data of the blocks that its
    /// receiver sent up the tree and still has.
    pub blocks: Vec<(NodeId, Option<Bytes>)>,
    /// The sizes of the voters' bulk blocks.
    pub bulk_sizes: BulkSizes,
}

/// One node's contribution to an allgather.
#[derive(Clone, Debug)]
pub enum Block {
    /// The data itself, sent inline in the votes and the decision.
    Inline(Bytes),
    /// The size in bytes of a block that the bulk allgather will move.
    Bulk(usize),
}

impl Block {
    /// Returns the size of the data.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Inline(data) => data.len(),
            Self::Bulk(size_bytes) => *size_bytes,
        }
    }
}

impl<Annotation: Ord> MergedVotes<Annotation> {
    pub(crate) fn new(timestamp: LamportTime) -> Self {
        let (lost, annotations, blocks) = Default::default();
        Self { timestamp, lost, annotations, blocks, bulk_sizes: BulkSizes::NO_VOTES }
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.timestamp = self.timestamp.max(other.timestamp);
        self.lost.extend(other.lost);
        self.annotations.extend(other.annotations);
        self.blocks.extend(other.blocks);
        self.bulk_sizes.merge(other.bulk_sizes);
    }

    /// Sorts each list and removes duplicates, so that equal sets of votes compare equal.
    pub(crate) fn normalize(&mut self) {
        self.lost.sort_unstable();
        self.lost.dedup();
        self.annotations.sort();
        self.annotations.dedup();
        self.blocks.sort_by_key(|(node, _)| *node);
        self.blocks.dedup_by_key(|(node, _)| *node);
    }
}
