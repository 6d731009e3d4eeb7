//! The pipelined ring allgather.
//!
//! The bytes that a node must send to its successor are a prefix of its own buffer: everything except
//! the last block, which is the successor's. A node forwards each chunk as it arrives, so all links
//! are busy at once, and each byte crosses each link at most once.

use super::{bruck::Step, transfers::Transfer};

/// Returns the ring's only transfer. `first_step` receives from the node's predecessor.
pub(super) fn list_transfers(first_step: Step, ends: &[usize]) -> Vec<Transfer> {
    let buffer_size = ends[ends.len() - 1];
    vec![Transfer {
        source: first_step.source,
        unreceived: ends[0]..buffer_size,
        // The successor's offer limits this to the bytes that the successor lacks.
        unsent: 0..buffer_size,
        is_pipelined: true,
    }]
}
