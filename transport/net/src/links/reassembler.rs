//! Reassembles one peer's sequenced frames into events, each exactly once.

use std::{collections::VecDeque, io, mem};

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;

use super::{
    LinkEvent, MAX_MESSAGE_BYTES,
    frame::{FrameKind, Header, MAX_PAYLOAD, protocol_error},
    regions::RegionTable,
};
use wireup_types::{NodeId, RegionId};

/// The approximate memory that the sender holds for a frame, excluding its payload.
const FRAME_OVERHEAD_BYTES: usize = 256;
const ARENA_LEN: usize = 8 << 10;

/// The destination of the frames of all links: the event queue and the registered buffers.
pub(super) struct ReceiveSink {
    pub events: VecDeque<LinkEvent>,
    pub regions: RegionTable,
    /// Small messages share this. It is reused once the caller has dropped them.
    arena: BytesMut,
}

impl ReceiveSink {
    pub fn new() -> Self {
        let mut arena = BytesMut::with_capacity(ARENA_LEN);
        // Touched now, so that the first messages take no page fault.
        arena.resize(ARENA_LEN, 0);
        arena.clear();
        Self { events: VecDeque::with_capacity(16), regions: RegionTable::default(), arena }
    }

    fn copy_message(&mut self, message: &[u8]) -> Bytes {
        if message.len() > ARENA_LEN / 8 {
            return Bytes::copy_from_slice(message);
        }
        if !self.arena.try_reclaim(ARENA_LEN) && self.arena.capacity() < message.len() {
            self.arena = BytesMut::with_capacity(ARENA_LEN);
        }
        self.arena.extend_from_slice(message);
        self.arena.split().freeze()
    }
}

#[derive(Default)]
pub(super) struct Reassembler {
    /// The sequence number of the next frame.
    pub expected_seq: u32,
    /// Approximately how many bytes the peer retains because they are unacknowledged.
    pub unacked_bytes: usize,
    partial_message: Vec<u8>,
    /// The frames that have overtaken one on another rail, by sequence number.
    held_frames: HashMap<u32, (Header, Vec<u8>)>,
}

impl Reassembler {
    /// Keeps the frame for [`take_next_held`](Self::take_next_held) if an earlier one is missing.
    pub fn hold_if_early(&mut self, header: Header, payload: &[u8]) -> bool {
        let is_early = header.seq.get().wrapping_sub(self.expected_seq) as i32 > 0;
        if is_early {
            self.held_frames.insert(header.seq.get(), (header, payload.to_vec()));
        }
        is_early
    }

    pub fn take_next_held(&mut self) -> Option<(Header, Vec<u8>)> {
        if self.held_frames.is_empty() { None } else { self.held_frames.remove(&self.expected_seq) }
    }

    pub fn handle_frame(
        &mut self,
        peer: NodeId,
        header: Header,
        payload: &[u8],
        sink: &mut ReceiveSink,
    ) -> io::Result<()> {
        self.unacked_bytes += FRAME_OVERHEAD_BYTES + payload.len();
        match header.seq.get().wrapping_sub(self.expected_seq) as i32 {
            ..0 => return Ok(()),
            0 => {}
            1.. => return Err(protocol_error("a frame out of order")),
        }
        let offset = usize::try_from(header.offset.get()).unwrap_or(usize::MAX);
        match header.kind {
            FrameKind::Message if self.partial_message.is_empty() => {
                let message = sink.copy_message(payload);
                sink.events.push_back(LinkEvent::Message(peer, message));
            }
            FrameKind::Message | FrameKind::Part => {
                if offset > MAX_MESSAGE_BYTES || self.partial_message.len() + payload.len() > offset
                {
                    return Err(protocol_error("a message that is too long"));
                }
                self.partial_message.try_reserve_exact(offset - self.partial_message.len())?;
                self.partial_message.extend_from_slice(payload);
                if header.kind == FrameKind::Message {
                    let message = mem::take(&mut self.partial_message).into();
                    sink.events.push_back(LinkEvent::Message(peer, message));
                }
            }
            FrameKind::Write | FrameKind::WriteComplete => {
                if header.kind == FrameKind::WriteComplete {
                    self.unacked_bytes += MAX_PAYLOAD;
                }
                let id = RegionId(header.region.get());
                if let Some(region) = sink.regions.writable_by(peer, id) {
                    let end = offset.saturating_add(payload.len());
                    if end > region.len() {
                        return Err(protocol_error(
                            "a write beyond the end of a registered buffer",
                        ));
                    }
                    region.write(offset, payload);
                    sink.events.push_back(LinkEvent::RemoteWrite { region: id, end });
                }
            }
            FrameKind::Ack | FrameKind::ControlMessage => {
                return Err(protocol_error("a control frame in the sequenced stream"));
            }
        }
        self.expected_seq = self.expected_seq.wrapping_add(1);
        Ok(())
    }
}
