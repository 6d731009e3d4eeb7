//! Selects the tree's radix, and the allgather algorithm for each block.

use std::num::NonZeroU32;

use crate::Radix;

/// The maximum total size of an operation's inline blocks, which must fit in one message.
const MAX_TOTAL_INLINE_BYTES: usize = 512 << 20;

/// One row of a selection table. Blocks between the two sizes use Bruck's algorithm.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    /// The largest team to which the row applies.
    pub max_nodes: usize,
    /// The size of the largest block that is sent inline.
    pub max_inline_bytes: usize,
    /// The bulk blocks go around the ring if the largest of them has at least this size.
    pub min_ring_bytes: usize,
}

impl Thresholds {
    /// Returns a row for teams of any size.
    pub const fn for_any_team(max_inline_bytes: usize, min_ring_bytes: usize) -> Self {
        Self { max_nodes: usize::MAX, max_inline_bytes, min_ring_bytes }
    }

    const fn auto(max_nodes: usize, max_inline_bytes: usize) -> Self {
        // A hop takes under 3% of the time that such a block spends on a 100 Gb/s link. The ring
        // then costs no more than Bruck's algorithm, and sends nothing across the fabric's core.
        Self { max_nodes, max_inline_bytes, min_ring_bytes: 1 << 20 }
    }
}

/// The root sends every inline block to each of its children. Each size is about where that takes
/// as long as a bulk allgather in `wireup-simulator scale`.
const AUTO_TABLE: &[Thresholds] = &[
    Thresholds::auto(2, 128 << 10),
    Thresholds::auto(4, 48 << 10),
    Thresholds::auto(8, 12 << 10),
    Thresholds::auto(16, 2304),
    Thresholds::auto(32, 768),
    Thresholds::auto(64, 192),
    Thresholds::auto(usize::MAX, 0),
];

/// Like [`AUTO_TABLE`], for `--latency 25000 --overhead 3000 --bandwidth 3125`. The sizes are rounded
/// up, because a job's first bulk allgather must also open connections.
const TCP_TABLE: &[Thresholds] = &[
    Thresholds::auto(2, 256 << 10),
    Thresholds::auto(4, 128 << 10),
    Thresholds::auto(8, 32 << 10),
    Thresholds::auto(16, 8 << 10),
    Thresholds::auto(32, 4 << 10),
    Thresholds::auto(64, 2 << 10),
    Thresholds::auto(128, 768),
    Thresholds::auto(256, 256),
    Thresholds::auto(usize::MAX, 0),
];

/// The algorithm that moves an operation's bulk blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BulkAlgorithm {
    Bruck,
    Ring,
}

/// The parameters of algorithm selection. They must be equal on all nodes, except for the size of an
/// inline block.
#[derive(Clone, Copy, Debug)]
pub struct AlgorithmConfig {
    /// The radix of the agreement's tree.
    pub radix: Radix,
    /// The rows in ascending order of `max_nodes`. The last row must apply to any team.
    pub table: &'static [Thresholds],
}

impl AlgorithmConfig {
    /// Sends small blocks inline, medium ones by Bruck's algorithm, and large ones around the ring.
    pub const AUTO: Self = Self { radix: Radix(NonZeroU32::new(16).unwrap()), table: AUTO_TABLE };
    /// Like [`AUTO`](Self::AUTO), for a node whose messages have the latency of TCP.
    pub const AUTO_FOR_TCP: Self = Self { table: TCP_TABLE, ..Self::AUTO };
    /// Sends every block inline, up to the size limit of one message.
    pub const TREE: Self =
        Self { table: &[Thresholds::for_any_team(usize::MAX, usize::MAX)], ..Self::AUTO };
    /// Sends every block by Bruck's algorithm.
    pub const BRUCK: Self =
        Self { table: &[Thresholds::for_any_team(0, usize::MAX)], ..Self::AUTO };
    /// Sends every block around the ring. The agreement's tree is a chain in ring order.
    pub const RING: Self =
        Self { radix: Radix(NonZeroU32::MIN), table: &[Thresholds::for_any_team(0, 0)] };

    fn find_row(&self, node_count: usize) -> &Thresholds {
        let row = self.table.iter().find(|row| node_count <= row.max_nodes);
        row.expect("the last row applies to any team")
    }

    /// Returns the size in bytes of the largest inline block in a team of `node_count` nodes.
    pub fn max_inline_bytes(&self, node_count: usize) -> usize {
        self.find_row(node_count).max_inline_bytes.min(MAX_TOTAL_INLINE_BYTES / node_count)
    }

    pub(crate) fn select_bulk(&self, node_count: usize, max_block_bytes: usize) -> BulkAlgorithm {
        match max_block_bytes >= self.find_row(node_count).min_ring_bytes {
            true => BulkAlgorithm::Ring,
            false => BulkAlgorithm::Bruck,
        }
    }
}
