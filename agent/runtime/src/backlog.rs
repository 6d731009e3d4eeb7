//! Messages that wait for space in a rank's pipe, or for the rank to connect.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use wireup_types::limits::OVERHEAD_BYTES;

/// A queue of frames, of which the first may be partly written. The backlogs of several ranks share
/// the memory of one event.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    frames: VecDeque<Bytes>,
    payload_bytes: usize,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Estimates the memory that the backlog takes.
    pub fn size_bytes(&self) -> usize {
        self.payload_bytes + self.frames.len() * OVERHEAD_BYTES
    }

    pub fn push_back(&mut self, frame: Bytes) {
        self.payload_bytes += frame.len();
        self.frames.push_back(frame);
    }

    pub fn push_front(&mut self, frame: Bytes) {
        self.payload_bytes += frame.len();
        self.frames.push_front(frame);
    }

    /// Passes the bytes to `write` in order, until that takes fewer than it is given. Returns whether
    /// it took any.
    pub fn drain(&mut self, mut write: impl FnMut(&[u8]) -> usize) -> bool {
        /// Bounds the time that one call spends on a rank that keeps reading.
        const MAX_BYTES_PER_CALL: usize = 64 << 10;

        let initial_bytes = self.payload_bytes;
        while initial_bytes - self.payload_bytes < MAX_BYTES_PER_CALL
            && let Some(frame) = self.frames.front_mut()
        {
            let written = write(frame);
            self.payload_bytes -= written;
            frame.advance(written);
            if !frame.is_empty() {
                break;
            }
            self.frames.pop_front();
        }
        if self.is_empty() {
            self.frames = VecDeque::new();
        }
        self.payload_bytes < initial_bytes
    }
}
