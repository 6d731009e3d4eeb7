//! The frame format of every byte stream, and its incremental parser.

use std::io;

use zerocopy::{Immutable, IntoBytes, LE, TryFromBytes, U16, U32, U64};

/// The largest multiple of 4 KiB that fits in a frame's length field.
pub(super) const MAX_PAYLOAD: usize = 60 << 10;
pub(super) const HEADER_LEN: usize = size_of::<Header>();

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(super) enum FrameKind {
    /// A message, or the last part of one.
    Message,
    /// An earlier part of a message whose whole length is `offset`.
    Part,
    /// Bytes for `region` at `offset`.
    Write,
    /// An RDMA write or a [direct read](super::direct_read) has filled `region` up to `offset`.
    WriteComplete,
    /// Carries only the header's acknowledgement. It has no sequence number.
    Ack,
    /// A step in setting up a queue pair. It has no sequence number, and is lost with its
    /// connection.
    ControlMessage,
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub kind: FrameKind,
    reserved: u8,
    pub len: U16<LE>,
    /// This frame's sequence number, which wraps around.
    pub seq: U32<LE>,
    /// The sequence number that the sender expects to receive next.
    pub ack: U32<LE>,
    pub region: U32<LE>,
    pub offset: U64<LE>,
}

impl Header {
    pub fn new(kind: FrameKind, len: usize) -> Self {
        assert!(len <= MAX_PAYLOAD);
        let (len, zero) = (U16::new(len as u16), U32::ZERO);
        Self { kind, reserved: 0, len, seq: zero, ack: zero, region: zero, offset: U64::ZERO }
    }

    /// Converts the header of a write to the notification that its payload is in the buffer.
    pub fn to_write_complete(self) -> Self {
        let offset = self.offset + u64::from(self.len.get());
        Self { kind: FrameKind::WriteComplete, len: U16::ZERO, offset, ..self }
    }

    /// Returns `None` if `bytes` is shorter than a header.
    fn parse(bytes: &[u8]) -> io::Result<Option<Self>> {
        let header = bytes.get(..HEADER_LEN).map(Self::try_read_from_bytes);
        header.transpose().map_err(|_| protocol_error("a frame of an unknown kind"))
    }

    fn frame_len(&self) -> usize {
        HEADER_LEN + usize::from(self.len.get())
    }
}

pub(super) fn protocol_error(description: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer sent {description}"))
}

/// Splits a byte stream into frames, and copies only those that span several reads.
#[derive(Default)]
pub(super) struct Deframer {
    partial: Vec<u8>,
}

impl Deframer {
    /// Returns the header of an incomplete frame, and the part of its payload that has arrived.
    pub fn peek_partial(&self) -> Option<(Header, &[u8])> {
        Some((Header::parse(&self.partial).ok()??, &self.partial[HEADER_LEN..]))
    }

    /// Drops the incomplete frame, whose remainder the caller reads.
    pub fn discard_partial(&mut self) {
        self.partial.clear();
    }

    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        mut deliver: impl FnMut(Header, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        while !self.partial.is_empty() {
            let header = Header::parse(&self.partial)?;
            let missing =
                header.map_or(HEADER_LEN, |header| header.frame_len()) - self.partial.len();
            if let (Some(header), 0) = (header, missing) {
                deliver(header, &self.partial[HEADER_LEN..])?;
                self.partial.clear();
            } else if bytes.is_empty() {
                return Ok(());
            } else {
                let (chunk, rest) = bytes.split_at(missing.min(bytes.len()));
                self.partial.extend_from_slice(chunk);
                bytes = rest;
            }
        }
        while let Some(header) = Header::parse(bytes)?
            && let Some((frame, rest)) = bytes.split_at_checked(header.frame_len())
        {
            deliver(header, &frame[HEADER_LEN..])?;
            bytes = rest;
        }
        self.partial.extend_from_slice(bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn feed_reassembles_frames_from_chunks_of_any_size() {
        let payloads = [&b"first"[..], b"", &[7; 40], b""];
        let frame = |payload: &&[u8]| {
            [Header::new(FrameKind::Message, payload.len()).as_bytes(), payload].concat()
        };
        let stream: Vec<u8> = payloads.iter().flat_map(frame).collect();
        for size in 1..=stream.len() {
            let (mut deframer, mut received) = (Deframer::default(), Vec::new());
            for chunk in stream.chunks(size) {
                let collect = |_, payload: &[u8]| {
                    received.push(payload.to_vec());
                    Ok(())
                };
                deframer.feed(chunk, collect).unwrap();
            }
            assert_eq!(received, payloads, "in chunks of {size}");
        }
    }

    #[test]
    fn feed_rejects_unknown_frame_kind() {
        assert!(Deframer::default().feed(&[0xff; HEADER_LEN], |_, _| Ok(())).is_err());
    }
}
