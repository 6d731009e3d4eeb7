//! Tracks which bytes of a buffer have arrived, and which have been forwarded.

use std::ops::Range;

use wireup_types::NodeId;

/// What one node receives and sends in one step of an algorithm. The destination is the node that
/// offers its buffer for that step. Both ranges are in the node's own
/// buffer, and shrink from their start. The received ranges of a node's transfers are consecutive.
#[derive(Debug)]
pub(super) struct Transfer {
    pub source: NodeId,
    pub unreceived: Range<usize>,
    pub unsent: Range<usize>,
    /// Whether bytes are forwarded as they arrive, or else in one write once all have arrived.
    pub is_pipelined: bool,
}

/// The transfers of one node, which it sends in order. An event takes constant time.
#[derive(Debug)]
pub(super) struct Transfers {
    pub list: Vec<Transfer>,
    /// The index of the first transfer that has bytes left to receive.
    receive_index: usize,
    /// The index of the first transfer that has bytes left to send.
    send_index: usize,
}

impl Transfers {
    pub fn new(list: Vec<Transfer>) -> Self {
        let mut transfers = Self { list, receive_index: 0, send_index: 0 };
        transfers.skip_finished();
        transfers
    }

    fn skip_finished(&mut self) {
        while self.list.get(self.receive_index).is_some_and(|next| next.unreceived.is_empty()) {
            self.receive_index += 1;
        }
        while self.list.get(self.send_index).is_some_and(|next| next.unsent.is_empty()) {
            self.send_index += 1;
        }
    }

    /// Records a remote write that ends at offset `end`. Each writer fills its range in order.
    pub fn mark_received(&mut self, end: usize) {
        let mut ranges =
            self.list[self.receive_index..].iter_mut().map(|next| &mut next.unreceived);
        if let Some(range) = ranges.find(|range| range.start < end && end <= range.end) {
            range.start = end;
        }
        self.skip_finished();
    }

    pub fn is_complete(&self) -> bool {
        self.receive_index == self.list.len()
    }

    /// Returns the index of the transfer that [`take_next_write`](Self::take_next_write) continues.
    pub fn send_index(&self) -> usize {
        self.send_index
    }

    /// Returns the bytes that can be sent now, and their offset in the destination's buffer. That
    /// offset is taken from `target`, the part of the destination's offer that is not yet filled.
    pub fn take_next_write(&mut self, target: &mut Range<usize>) -> Option<(Range<usize>, usize)> {
        let first_incomplete = self.list.get(self.receive_index);
        let filled_end = first_incomplete.map_or(usize::MAX, |next| next.unreceived.start);
        let Transfer { unsent, is_pipelined, .. } = self.list.get_mut(self.send_index)?;
        let length = unsent.len().min(target.len());
        let range = unsent.start..filled_end.min(unsent.start + length);
        if range.is_empty() || !*is_pipelined && range.len() < length {
            return None;
        }
        let offset = target.start;
        (unsent.start, target.start) = (range.end, offset + range.len());
        self.skip_finished();
        Some((range, offset))
    }
}
