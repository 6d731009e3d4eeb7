//! The byte streams that carry frames: a TCP connection or an RDMA channel.

use std::io::{self, IoSlice};

use mio::net::TcpStream;
use zerocopy::IntoBytes;

use super::{
    frame::{Deframer, FrameKind, Header},
    retransmit_queue::RemoteWrite,
};
use wireup_types::TrafficCounters;

/// A reliable, ordered byte stream that may break.
pub(super) trait ByteStream {
    /// Accepts as many bytes as fit. A poll event or a completion signals when more fit.
    fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize>;

    /// Whether it can perform this remote write without a copy.
    fn can_write_remote(&self, _: &RemoteWrite) -> bool {
        false
    }

    /// Performs the remote write, and queues `notification` behind it, possibly by appending that to
    /// `unsent`. Returns false if the stream is full.
    fn write_remote(
        &mut self,
        _: &RemoteWrite,
        _notification: &[u8],
        _unsent: &mut Vec<u8>,
    ) -> bool {
        false
    }

    /// Counts a message that this stream has accepted.
    fn count_message(&mut self) {}
}

pub(super) struct TcpByteStream<'a> {
    pub stream: &'a TcpStream,
    pub traffic: &'a mut TrafficCounters,
}

impl ByteStream for TcpByteStream<'_> {
    fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        let written = crate::tcp::write(self.stream, slices)?;
        self.traffic.tcp_bytes += written as u64;
        Ok(written)
    }

    fn count_message(&mut self) {
        self.traffic.tcp_messages += 1;
    }
}

/// The partially received and partially sent frames of one byte stream.
#[derive(Default)]
pub(super) struct StreamState {
    pub deframer: Deframer,
    /// Bytes that must be sent before any others. They end on a frame boundary.
    pub unsent: Vec<u8>,
}

impl StreamState {
    /// Queues a frame without a sequence number, which is never retransmitted.
    pub fn queue_unsequenced(&mut self, kind: FrameKind, ack: u32, payload: &[u8]) {
        let mut header = Header::new(kind, payload.len());
        header.ack.set(ack);
        self.unsent.extend_from_slice(header.as_bytes());
        self.unsent.extend_from_slice(payload);
    }

    /// Writes only what is in `unsent`.
    pub fn drain(&mut self, stream: &mut impl ByteStream) -> io::Result<()> {
        if !self.unsent.is_empty() {
            let written = stream.write(&[IoSlice::new(&self.unsent)])?;
            self.unsent.drain(..written);
        }
        Ok(())
    }
}
