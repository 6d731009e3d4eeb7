//! The state of a link that outlives its byte streams: what was sent, received and acknowledged.

use std::{
    io,
    time::{Duration, Instant},
};

use super::{
    byte_stream::{ByteStream, StreamState},
    frame::{FrameKind, Header},
    reassembler::{Reassembler, ReceiveSink},
    retransmit_queue::RetransmitQueue,
};
use wireup_types::NodeId;

/// How long lazy messages and acknowledgements wait to be piggybacked.
const MAX_DEFERRAL: Duration = Duration::from_millis(250);
const MAX_LAZY_BYTES: usize = 4 << 10;
/// Below this many unacknowledged bytes, an acknowledgement is only ever piggybacked.
const DELAYED_ACK_BYTES: usize = 32 << 10;
/// At this many unacknowledged bytes, an acknowledgement is sent immediately.
const IMMEDIATE_ACK_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Session {
    pub retransmit_queue: RetransmitQueue,
    reassembler: Reassembler,
    /// When the deferred messages and acknowledgement are sent without piggybacking.
    defer_deadline: Option<Instant>,
    ack_due: bool,
    /// The link has reconnected, and the peer counts it as down until a new frame is acknowledged.
    acks_next_frame: bool,
}

impl Session {
    pub fn receive(
        &mut self,
        peer: NodeId,
        header: Header,
        payload: &[u8],
        sink: &mut ReceiveSink,
    ) -> io::Result<()> {
        self.retransmit_queue.acknowledge(header.ack.get());
        if header.kind == FrameKind::Ack {
            return Ok(());
        }
        if self.acks_next_frame && self.expects(&header) {
            (self.acks_next_frame, self.ack_due) = (false, true);
        }
        self.reassembler.handle_frame(peer, header, payload, sink)?;
        while let Some((header, payload)) = self.reassembler.take_next_held() {
            self.retransmit_queue.acknowledge(header.ack.get());
            self.reassembler.handle_frame(peer, header, &payload, sink)?;
        }
        Ok(())
    }

    /// Whether the frame with `header` is the next one to be delivered.
    pub fn expects(&self, header: &Header) -> bool {
        header.seq.get() == self.reassembler.expected_seq
    }

    /// Like [`receive`](Self::receive), for a frame that may have overtaken those on another rail.
    pub fn receive_unordered(
        &mut self,
        peer: NodeId,
        header: Header,
        payload: &[u8],
        sink: &mut ReceiveSink,
    ) -> io::Result<()> {
        if header.kind != FrameKind::Ack && self.reassembler.hold_if_early(header, payload) {
            return Ok(());
        }
        self.receive(peer, header, payload, sink)
    }

    /// Releases the deferred messages and acknowledgement if they are due. Otherwise returns their
    /// deadline.
    pub fn poll_deferred(&mut self, now: Instant) -> Option<Instant> {
        let (lazy_bytes, unacked_bytes) =
            (self.retransmit_queue.lazy_bytes(), self.reassembler.unacked_bytes);
        if lazy_bytes == 0 && unacked_bytes < DELAYED_ACK_BYTES {
            self.defer_deadline = None;
        } else if now >= *self.defer_deadline.get_or_insert(now + MAX_DEFERRAL)
            || lazy_bytes >= MAX_LAZY_BYTES
            || unacked_bytes >= IMMEDIATE_ACK_BYTES
        {
            self.release_deferred();
        }
        self.defer_deadline
    }

    /// Makes the deferred messages and acknowledgement due immediately.
    fn release_deferred(&mut self) {
        self.retransmit_queue.release();
        self.ack_due |= self.reassembler.unacked_bytes > 0;
        self.reassembler.unacked_bytes = 0;
        self.defer_deadline = None;
    }

    pub fn transmit(
        &mut self,
        stream: &mut impl ByteStream,
        stream_state: &mut StreamState,
    ) -> io::Result<()> {
        let ack = self.reassembler.expected_seq;
        if self.retransmit_queue.transmit(stream, &mut stream_state.unsent, ack)? {
            (self.reassembler.unacked_bytes, self.ack_due) = (0, false);
        }
        if self.ack_due && stream_state.unsent.is_empty() {
            self.ack_due = false;
            stream_state.queue_unsequenced(FrameKind::Ack, ack, &[]);
            stream_state.drain(stream)?;
        }
        Ok(())
    }

    /// Prepares for another byte stream: frames sent on the previous one may be lost.
    pub fn restart(&mut self) {
        self.retransmit_queue.rewind();
    }

    /// Starts a reconnection with an acknowledgement. Returns whether to wait for the peer's
    /// acknowledgement before retransmitting: if connections keep breaking, retransmitting from the
    /// oldest frame might never make progress.
    pub fn resume(&mut self, stream_state: &mut StreamState) -> bool {
        self.acks_next_frame = true;
        stream_state.queue_unsequenced(FrameKind::Ack, self.reassembler.expected_seq, &[]);
        self.retransmit_queue.has_replay()
    }

    /// Prepares for the final write, which acknowledges everything received.
    pub fn prepare_final_write(&mut self) {
        self.release_deferred();
        self.ack_due = true;
    }
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

    use super::{super::LinkEvent, *};

    #[test]
    fn receive_unordered_delivers_shuffled_and_duplicated_frames_once_and_in_order() {
        for seed in 0..100 {
            let (mut session, mut sink, peer) = (Session::default(), ReceiveSink::new(), NodeId(1));
            let first_seq = u32::MAX - 10;
            session.reassembler.expected_seq = first_seq;
            let mut indices: Vec<u8> = (0..30).chain(0..30).collect();
            indices.shuffle(&mut StdRng::seed_from_u64(seed));
            for index in indices {
                let mut header = Header::new(FrameKind::Message, 1);
                header.seq.set(first_seq.wrapping_add(index.into()));
                session.receive_unordered(peer, header, &[index], &mut sink).unwrap();
            }
            let expected = (0..30).map(|index| LinkEvent::Message(peer, vec![index].into()));
            assert!(sink.events.into_iter().eq(expected), "seed {seed}");
        }
    }
}
