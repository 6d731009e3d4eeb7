//! Allgather: every node of a team obtains the block of data that each other node contributes.
//!
//! Each node decides whether its own block is sent [inline](crate::inline) or in bulk, so one
//! operation can use both. The largest bulk block selects the bulk algorithm.
//!
//! Each node has one buffer. The buffer holds the node's own block, then the block of its
//! predecessor in the team, and so on backwards, wrapping around. An algorithm is a list of
//! transfers, each from a range of one node's buffer to a range of another's.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `padding` | Decides whether the blocks are padded to one size. |
//! | `sizes` | Tells each node the layout of its buffer. |
//! | `bruck` | The logarithmic algorithm, for blocks of medium size. |
//! | `ring` | The pipelined ring, for large blocks. |
//! | `transfers` | Tracks the progress of a list of transfers. |
//! | `bulk` | Runs these between two agreements, and restarts them after a node loss. |

mod bruck;
mod bulk;
mod padding;
mod ring;
mod sizes;
mod transfers;

pub(crate) use bruck::list_steps;
pub(crate) use bulk::{BulkAllgather, BulkPlan, ReceivedMessage};
pub use padding::BulkSizes;
