//! The sequenced frames for one peer, kept until the peer acknowledges them.
//!
//! Whenever a link changes its byte stream, it retransmits from the oldest unacknowledged frame,
//! and the peer discards duplicates. That one rule covers moving to verbs, falling back to TCP and
//! reconnecting.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    ops::Range,
};

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::{
    byte_stream::ByteStream,
    frame::{FrameKind, HEADER_LEN, Header, MAX_PAYLOAD},
};
use wireup_shm::Region;
use wireup_types::{RegionId, RemoteBuffer, RemoteKeys};

/// A shorter block is cheaper to copy than to send in a frame of its own.
const MIN_SHARED_BLOCK_BYTES: usize = 4 << 10;
const FRAMES_PER_WRITE: usize = 16;
const SPARE_BUFFERS: usize = 32;
const SPARE_CAPACITY: Range<usize> = 128..2048;

/// One frame's worth of a write from a registered buffer to a peer's buffer.
pub(super) struct RemoteWrite {
    pub source: RegionId,
    region: Region,
    range: Range<usize>,
    /// `None` if the bytes must be sent as a frame's payload.
    pub target: Option<RemoteKeys>,
}

impl RemoteWrite {
    pub fn bytes(&self) -> &[u8] {
        self.region.read(self.range.clone())
    }
}

enum Payload {
    Copied(Vec<u8>),
    Shared(Bytes),
    RemoteWrite(Box<RemoteWrite>),
}

struct QueuedFrame {
    header: Header,
    payload: Payload,
    /// It may be delayed, to be piggybacked on a later frame.
    is_lazy: bool,
    /// It has been transmitted at least once.
    was_sent: bool,
}

impl QueuedFrame {
    fn slices(&self) -> [&[u8]; 2] {
        let payload = match &self.payload {
            Payload::Copied(bytes) => bytes,
            Payload::Shared(bytes) => &bytes[..],
            Payload::RemoteWrite(write) => write.bytes(),
        };
        [self.header.as_bytes(), payload]
    }

    /// Returns the write if `stream` can perform it without a copy. A retransmission is always sent
    /// as a payload, since the peer may have deregistered the buffer in the meantime.
    fn as_zero_copy_write(&self, stream: &impl ByteStream) -> Option<&RemoteWrite> {
        match &self.payload {
            Payload::RemoteWrite(write) if !self.was_sent && stream.can_write_remote(write) => {
                Some(write)
            }
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct RetransmitQueue {
    frames: VecDeque<QueuedFrame>,
    /// The sequence number of the first frame.
    first_seq: u32,
    /// How many frames the current byte stream has accepted.
    transmitted: usize,
    /// How many frames may be transmitted. The others are lazy and still deferred.
    released: usize,
    lazy_bytes: usize,
    spare_buffers: Vec<Vec<u8>>,
    /// The highest id of a peer's buffer for which a write has been queued.
    newest_buffer: Option<RegionId>,
    /// The remote keys of buffers up to this id may be invalid.
    last_stale_buffer: Option<RegionId>,
}

impl RetransmitQueue {
    /// Allocates what the first messages will need.
    pub fn preallocate(&mut self) {
        self.frames.reserve(4);
        self.spare_buffers.resize_with(4, || Vec::with_capacity(SPARE_CAPACITY.start));
    }

    /// Queues `head` and `tail` as one message.
    pub fn push_message(&mut self, head: &[u8], tail: &[Bytes], is_lazy: bool) {
        let total = head.len() + tail.iter().map(Bytes::len).sum::<usize>();
        assert!(
            total <= super::MAX_MESSAGE_BYTES,
            "a message of {total} bytes is too long for a link"
        );
        let start = self.frames.len();
        self.append_copy(start, head);
        let small_blocks =
            tail.iter().map(Bytes::len).take_while(|&len| len < MIN_SHARED_BLOCK_BYTES);
        if let Some(QueuedFrame { payload: Payload::Copied(buffer), .. }) =
            self.frames.range_mut(start..).next_back()
        {
            buffer.reserve(small_blocks.sum::<usize>().min(MAX_PAYLOAD - buffer.len()));
        }
        for block in tail {
            if block.len() < MIN_SHARED_BLOCK_BYTES {
                self.append_copy(start, block);
                continue;
            }
            for chunk in block.chunks(MAX_PAYLOAD) {
                self.push(FrameKind::Part, chunk.len(), Payload::Shared(block.slice_ref(chunk)));
            }
        }
        if total == 0 {
            self.push(FrameKind::Part, 0, Payload::Shared(Bytes::new()));
        }
        let last = self.frames.len() - 1;
        self.frames[last].header.kind = FrameKind::Message;
        for frame in self.frames.range_mut(start..) {
            frame.header.offset.set(total as u64);
            frame.is_lazy = is_lazy;
        }
        self.lazy_bytes += HEADER_LEN + total;
    }

    /// Copies `bytes` to the end of the message whose first frame has index `start`.
    fn append_copy(&mut self, start: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if let Some(QueuedFrame { header, payload: Payload::Copied(buffer), .. }) =
                self.frames.range_mut(start..).next_back()
                && buffer.len() < MAX_PAYLOAD
            {
                let (chunk, rest) = bytes.split_at(bytes.len().min(MAX_PAYLOAD - buffer.len()));
                buffer.extend_from_slice(chunk);
                header.len.set(buffer.len() as u16);
                bytes = rest;
            } else {
                let allocate = || Vec::with_capacity(SPARE_CAPACITY.start);
                let buffer = self.spare_buffers.pop().unwrap_or_else(allocate);
                self.push(FrameKind::Part, 0, Payload::Copied(buffer));
            }
        }
    }

    /// Queues a write of `range` of `region` to `offset` in `buffer`. The peer is notified even of
    /// an empty range.
    pub fn push_remote_write(
        &mut self,
        (source, region): (RegionId, &Region),
        range: Range<usize>,
        buffer: RemoteBuffer,
        offset: usize,
    ) {
        assert!(
            range.start <= range.end && range.end <= region.len(),
            "`range` is outside the source buffer"
        );
        assert!(
            offset <= buffer.len && range.len() <= buffer.len - offset,
            "the write is outside the remote buffer"
        );
        self.newest_buffer = self.newest_buffer.max(Some(buffer.id));
        let remote = buffer.remote.filter(|_| Some(buffer.id) > self.last_stale_buffer);
        for progress in (0..range.len().max(1)).step_by(MAX_PAYLOAD) {
            let (start, len) = (range.start + progress, MAX_PAYLOAD.min(range.len() - progress));
            let target =
                remote.filter(|_| len > 0).map(|remote| remote.with_offset(offset + progress));
            let write =
                RemoteWrite { source, region: region.clone(), range: start..start + len, target };
            let header = self.push(FrameKind::Write, len, Payload::RemoteWrite(Box::new(write)));
            header.region.set(buffer.id.0);
            header.offset.set((offset + progress) as u64);
        }
    }

    fn push(&mut self, kind: FrameKind, len: usize, payload: Payload) -> &mut Header {
        let (mut header, index) = (Header::new(kind, len), self.frames.len());
        header.seq.set(self.first_seq.wrapping_add(index as u32));
        self.frames.push_back(QueuedFrame { header, payload, is_lazy: false, was_sent: false });
        &mut self.frames[index].header
    }

    /// Makes every queued frame eligible for transmission.
    pub fn release(&mut self) {
        self.released = self.frames.len();
        self.lazy_bytes = 0;
    }

    /// The size of the deferred lazy messages.
    pub fn lazy_bytes(&self) -> usize {
        self.lazy_bytes
    }

    /// Whether a released frame has not been transmitted on the current byte stream.
    pub fn has_backlog(&self) -> bool {
        self.transmitted < self.released
    }

    /// The sequence number of the oldest unacknowledged frame.
    pub fn first_seq(&self) -> u32 {
        self.first_seq
    }

    /// Whether a frame that is not lazy is unacknowledged.
    pub fn has_urgent_frames(&self) -> bool {
        self.frames.iter().any(|frame| !frame.is_lazy)
    }

    /// Whether an unacknowledged frame has been transmitted, and so may have arrived.
    pub fn has_replay(&self) -> bool {
        self.frames.front().is_some_and(|frame| frame.was_sent)
    }

    /// Restarts transmission from the oldest unacknowledged frame.
    pub fn rewind(&mut self) {
        self.transmitted = 0;
    }

    /// Stops using the remote keys seen so far, since an invalid key breaks every queue pair that
    /// uses it.
    pub fn invalidate_remote_keys(&mut self) {
        self.last_stale_buffer = self.newest_buffer;
        for frame in &mut self.frames {
            if let Payload::RemoteWrite(write) = &mut frame.payload {
                write.target = None;
            }
        }
    }

    /// Drops the frames before sequence number `ack`. A stale `ack` from an earlier byte stream is
    /// ignored.
    pub fn acknowledge(&mut self, ack: u32) {
        let count = ack.wrapping_sub(self.first_seq) as usize;
        if count == 0 || count > self.released {
            return;
        }
        for frame in self.frames.drain(..count) {
            if let Payload::Copied(mut buffer) = frame.payload
                && self.spare_buffers.len() < SPARE_BUFFERS
                && SPARE_CAPACITY.contains(&buffer.capacity())
            {
                buffer.clear();
                self.spare_buffers.push(buffer);
            }
        }
        self.first_seq = ack;
        self.transmitted = self.transmitted.saturating_sub(count);
        self.released -= count;
    }

    /// Writes `unsent` and then the backlog until `stream` is full. Returns whether any frame was
    /// started, and so carries `ack`.
    pub fn transmit(
        &mut self,
        stream: &mut impl ByteStream,
        unsent: &mut Vec<u8>,
        ack: u32,
    ) -> io::Result<bool> {
        let before = self.transmitted;
        while (self.has_backlog() || !unsent.is_empty())
            && self.try_zero_copy_write(stream, unsent, ack)
            && self.write_batch(stream, unsent, ack)?
        {}
        Ok(self.transmitted > before)
    }

    /// Performs the next frame as a zero-copy write with a completion notification, if possible.
    /// Returns false if `stream` is full.
    fn try_zero_copy_write(
        &mut self,
        stream: &mut impl ByteStream,
        unsent: &mut Vec<u8>,
        ack: u32,
    ) -> bool {
        if !unsent.is_empty() {
            return true;
        }
        let frame = &mut self.frames[self.transmitted];
        let Some(write) = frame.as_zero_copy_write(stream) else { return true };
        let mut notification = frame.header.to_write_complete();
        notification.ack.set(ack);
        if !stream.write_remote(write, notification.as_bytes(), unsent) {
            return false;
        }
        frame.was_sent = true;
        self.transmitted += 1;
        true
    }

    /// Makes one vectored write. Returns false if `stream` is full.
    fn write_batch(
        &mut self,
        stream: &mut impl ByteStream,
        unsent: &mut Vec<u8>,
        ack: u32,
    ) -> io::Result<bool> {
        let batch = (self.frames.range_mut(self.transmitted..self.released))
            .take(FRAMES_PER_WRITE)
            .take_while(|frame| frame.as_zero_copy_write(stream).is_none());
        let mut slices = [IoSlice::new(&[]); 1 + 2 * FRAMES_PER_WRITE];
        let (mut used, mut offered) = (0, 0);
        let frame_slices = batch.flat_map(|frame| {
            frame.header.ack.set(ack);
            QueuedFrame::slices(frame)
        });
        for slice in [&unsent[..]].into_iter().chain(frame_slices).filter(|slice| !slice.is_empty())
        {
            slices[used] = IoSlice::new(slice);
            used += 1;
            offered += slice.len();
        }
        let written = stream.write(&slices[..used])?;

        let mut remaining = written - unsent.drain(..written.min(unsent.len())).len();
        while remaining > 0 {
            let frame = &mut self.frames[self.transmitted];
            for slice in frame.slices() {
                let consumed = remaining.min(slice.len());
                unsent.extend_from_slice(&slice[consumed..]);
                remaining -= consumed;
            }
            if frame.header.kind == FrameKind::Message && !frame.is_lazy && !frame.was_sent {
                stream.count_message();
            }
            frame.was_sent = true;
            self.transmitted += 1;
        }
        Ok(written == offered)
    }
}
