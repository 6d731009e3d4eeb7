//! Fault-tolerant agreement and allgather, as state machines with no I/O, clock or thread.
//!
//! [`Engine`] holds one node's state in all collectives. Its comment describes how to drive it.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `engine` | Sequences an operation: agreement, bulk allgather, closing agreement. |
//! | `agreement` | Gives all surviving nodes of a team the same decision. |
//! | `inline` | Moves small blocks of data, in the agreement's messages. |
//! | `allgather` | Moves large blocks of data by Bruck's algorithm or around a ring. |
//! | `selection` | Chooses the tree's radix, and the allgather algorithm for each block. |
//! | `message` | The messages between engines. |
//! | `output` | The actions that an engine requests from its driver. |
//! | `team` | The nodes of an operation. |

mod agreement;
mod allgather;
mod engine;
mod inline;
mod message;
mod output;
mod selection;
mod team;

use std::fmt::Debug;

pub use agreement::{Block, MergedVotes, Radix};
pub use allgather::BulkSizes;
pub use engine::Engine;
pub use message::{BulkMessage, Flood, Message};
pub use output::{BulkLayout, Outcome, Output};
pub use selection::{AlgorithmConfig, Thresholds};
use serde::{Deserialize, Serialize};
pub use team::Team;
use wireup_types::NodeId;

/// The driver's types, which the engine transports without interpreting them.
pub trait EngineTypes {
    /// A value that a node attaches to its vote. The outcome holds the union of the annotations of
    /// all votes.
    type Annotation: Clone + Debug + Ord;
    /// Describes an operation to a node that has not opened it.
    type Signature: Clone + Debug;
    /// Authorizes a node to write to a buffer of another node.
    type RemoteBuffer: Copy + Debug;

    /// Returns whether an outcome with this annotation makes its nodes act on nodes outside the team.
    /// A node that is about to be lost can otherwise obtain an outcome that no survivor obtains. Such
    /// an outcome costs a second agreement, after which all nodes have its timestamp and annotations.
    fn requires_uniformity(_annotation: &Self::Annotation) -> bool {
        false
    }
}

/// Identifies an operation, with the same value on every node of its team. A node may reuse an ID
/// once it has the operation's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OperationId(pub [u8; 16]);

/// A Lamport timestamp. Its low bits hold the ID of the node that generated it, so no two
/// timestamps are equal.
///
/// A node generates a timestamp when it opens an operation, and a decision carries the latest
/// timestamp among its votes. Every message of an operation therefore has a timestamp no later than
/// the decision's, and every message of the next use of the same [`OperationId`] has a later
/// timestamp. A decision's timestamp is unique in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LamportTime(pub u64);

impl LamportTime {
    /// Returns a timestamp of `node` that is later than `self`, by incrementing the counter.
    fn next(self, node: NodeId) -> Self {
        Self(((self.0 >> NodeId::BITS) + 1) << NodeId::BITS | u64::from(node.0))
    }
}
