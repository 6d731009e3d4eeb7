//! The outputs of the [`Engine`](crate::Engine).

use std::ops::Range;

use bytes::Bytes;
use wireup_types::NodeId;

use crate::{EngineTypes, Flood, LamportTime, Message, OperationId};

/// The result of an operation. Every surviving node obtains the same result.
#[derive(Debug)]
pub struct Outcome<Annotation> {
    /// The timestamp of the operation's first decision, which is unique in the job.
    pub timestamp: LamportTime,
    /// The team's nodes that were lost before the operation ended, in ascending order.
    pub lost: Vec<NodeId>,
    /// The union of the annotations of all votes, in ascending order.
    pub annotations: Vec<Annotation>,
    /// The other nodes' inline blocks. Bulk blocks are in the buffer that
    /// [`Output::AllocateBuffer`] requested.
    pub blocks: Vec<Bytes>,
    /// How the buffer holds the bulk blocks. `None` if the operation had no bulk block, or if a node
    /// loss left no survivor's block to move.
    pub bulk_layout: Option<BulkLayout>,
}

/// The sizes of the blocks in a buffer. The node's own block comes first, then that of its predecessor
/// among the survivors, and so on backwards, wrapping around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BulkLayout {
    /// Each block has its own size, and some nodes may have none.
    Packed,
    /// Every survivor has a block of this many bytes.
    Padded(usize),
}

/// An action that the engine's driver must perform.
#[derive(Debug)]
pub enum Output<C: EngineTypes> {
    /// Send the message to the node.
    Send(NodeId, Message<C>),
    /// Another node has flooded an operation. Open the operation if it is not open, and call
    /// [`Engine::flood`](crate::Engine::flood) with the same reason, which forwards the flood.
    Flood(OperationId, Flood, C::Signature),
    /// Allocate a buffer that starts with this node's bulk block, if it has one. Allow `writers` to
    /// fill the remainder, and call
    /// [`Engine::handle_buffer_allocated`](crate::Engine::handle_buffer_allocated). After a
    /// node loss, the new buffer replaces the operation's previous buffer.
    AllocateBuffer {
        /// The operation.
        id: OperationId,
        /// The size of the buffer in bytes.
        len: usize,
        /// The size in bytes to which this node's block must be padded.
        local_len: usize,
        /// The nodes that will write to the buffer, each to ranges of its own.
        writers: Vec<NodeId>,
    },
    /// Copy `range` of the operation's local buffer to `offset` in another node's buffer.
    WriteRemote {
        /// The operation.
        id: OperationId,
        /// The destination node.
        to: NodeId,
        /// The destination node's buffer.
        buffer: C::RemoteBuffer,
        /// The bytes of the local buffer to copy.
        range: Range<usize>,
        /// The offset in the destination buffer.
        offset: usize,
    },
    /// The operation has ended, and its ID may be reused.
    Done(OperationId, Outcome<C::Annotation>),
    /// A node is lost. This is output once for each node, whether the driver reported the loss or
    /// a decision listed it.
    NodeLost(NodeId),
}
