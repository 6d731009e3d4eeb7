//! The messages between the engines of two nodes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{EngineTypes, LamportTime, MergedVotes, OperationId};

/// The reason for notifying all the nodes of an operation before they have voted. A later variant
/// supersedes an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Flood {
    /// The operation exists. A node whose members have all terminated has no other way to learn of
    /// the operation.
    Announce,
    /// A timeout has expired. Each node must vote now, and annotate its missing members.
    Timeout,
}

/// A message about one operation. Links must deliver messages exactly once and in order.
#[derive(Debug, Serialize, Deserialize)]
#[serde(bound(
    serialize = "C::Annotation: Serialize, C::Signature: Serialize, C::RemoteBuffer: Serialize",
    deserialize = "C::Annotation: Deserialize<'de>, C::Signature: Deserialize<'de>, C::RemoteBuffer: Deserialize<'de>"
))]
pub enum Message<C: EngineTypes> {
    /// The merged votes of the sender's subtree.
    Votes(OperationId, MergedVotes<C::Annotation>),
    /// The decision. It travels up the tree only to a new parent that may lack it.
    Decision(OperationId, MergedVotes<C::Annotation>),
    /// A flood along the tree, with the timestamp at which the sender opened the operation.
    Flood(OperationId, LamportTime, Flood, C::Signature),
    /// Every node in the sender's subtree has the decision with this timestamp.
    DecisionAck(OperationId, LamportTime),
    /// Every live node has the decision with this timestamp, so the receiver may discard it.
    ReleaseDecision(OperationId, LamportTime),
    /// Part of the bulk allgather that follows the decision with this timestamp, for the step with
    /// this index.
    Bulk(OperationId, LamportTime, usize, BulkMessage<C::RemoteBuffer>),
}

/// A message about one step of a bulk allgather.
#[derive(Debug, Serialize, Deserialize)]
pub enum BulkMessage<RemoteBuffer> {
    /// The total size in bytes of the blocks that the step carries from the sender.
    Size(usize),
    /// The receiver may fill this range of the sender's buffer.
    ClearToSend(RemoteBuffer, Range<usize>),
}

impl<C: EngineTypes> Message<C> {
    /// Returns whether no caller waits for this message, so that the link should piggyback it on
    /// the next urgent message.
    pub fn is_lazy(&self) -> bool {
        matches!(self, Self::DecisionAck(..) | Self::ReleaseDecision(..))
    }
}
