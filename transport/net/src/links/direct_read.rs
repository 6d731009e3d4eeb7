//! Reads the payload of a remote write from a socket straight into its registered buffer.

use std::{
    io::{self, IoSliceMut},
    ops::Range,
};

use mio::net::TcpStream;
use wireup_shm::Region;
use wireup_types::{NodeId, RegionId};

use super::{
    frame::{Deframer, FrameKind, Header},
    regions::RegionTable,
    session::Session,
};
use crate::tcp;

/// A [`FrameKind::Write`] whose header has been read.
pub(super) struct DirectRead {
    header: Header,
    /// The range of the buffer whose bytes are still in the socket.
    unread: Range<usize>,
}

/// Returns the buffer of the write with `header`, unless the frame is a duplicate or invalid. The answer can
/// change between two reads, because a buffer is deregistered or the frame is retransmitted over verbs.
pub(super) fn find_target<'a>(
    peer: NodeId,
    header: &Header,
    session: &Session,
    regions: &'a RegionTable,
) -> Option<&'a Region> {
    let end = header.offset.get().checked_add(header.len.get().into())?;
    let region = regions.writable_by(peer, RegionId(header.region.get()))?;
    (header.kind == FrameKind::Write && session.expects(header) && end <= region.len() as u64)
        .then_some(region)
}

impl DirectRead {
    /// Takes over the incomplete frame of `deframer`, if `find_target` returns a buffer for it.
    #[inline]
    pub fn try_start<'a>(
        deframer: &mut Deframer,
        find_target: impl FnOnce(&Header) -> Option<&'a Region>,
    ) -> Option<Self> {
        let (header, received) = deframer.peek_partial()?;
        let (target, start) = (find_target(&header)?, header.offset.get() as usize);
        target.write(start, received);
        let unread = start + received.len()..start + usize::from(header.len.get());
        deframer.discard_partial();
        Some(Self { header, unread })
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn unread_len(&self) -> usize {
        self.unread.len()
    }

    /// Reads the rest of the payload into `target`, or else discards it, and the bytes after it into `tail`.
    /// Returns the total length.
    pub fn read(
        &mut self,
        stream: &TcpStream,
        target: Option<&Region>,
        tail: &mut [u8],
    ) -> io::Result<usize> {
        let mut read = |payload: &mut [u8]| {
            tcp::read(stream, &mut [IoSliceMut::new(payload), IoSliceMut::new(tail)])
        };
        let count = match target {
            Some(region) => region.write_with(self.unread.clone(), read),
            None => read(&mut vec![0; self.unread.len()]),
        }?;
        self.unread.start += count.min(self.unread.len());
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use zerocopy::IntoBytes;

    use super::*;

    const PEER: NodeId = NodeId(1);

    #[test]
    fn read_leaves_a_buffer_unchanged_once_it_is_deregistered() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let stream = TcpStream::from_std(listener.accept().unwrap().0);
        let (mut regions, region) = (RegionTable::default(), Region::anonymous(8).unwrap());
        let (id, session) = (regions.register(PEER, region.clone()), Session::default());
        let (mut header, mut deframer) = (Header::new(FrameKind::Write, 6), Deframer::default());
        (header.region, header.offset) = (id.0.into(), 1.into());
        deframer.feed(&[header.as_bytes(), b"ab"].concat(), |_, _| unreachable!()).unwrap();

        let find = |header: &Header| find_target(PEER, header, &session, &regions);
        let (mut direct, mut tail) = (DirectRead::try_start(&mut deframer, find).unwrap(), [0; 4]);
        sender.write_all(b"cd").unwrap();
        assert_eq!(direct.read(&stream, find(&header), &mut tail).unwrap(), 2);
        regions.deregister(id);
        sender.write_all(b"efnext").unwrap();
        let target = find_target(PEER, &header, &session, &regions);
        assert_eq!(direct.read(&stream, target, &mut tail).unwrap(), 6);
        assert_eq!((region.read(0..8), &tail), (&b"\0abcd\0\0\0"[..], b"next"));
        assert_eq!(direct.unread_len(), 0);
    }

    #[test]
    fn find_target_rejects_a_duplicate_and_a_write_beyond_the_buffer() {
        let mut regions = RegionTable::default();
        let id = regions.register(PEER, Region::anonymous(8).unwrap());
        for (seq, offset, is_valid) in
            [(0, 2, true), (u32::MAX, 2, false), (0, 3, false), (0, u64::MAX, false)]
        {
            let mut header = Header::new(FrameKind::Write, 6);
            (header.seq, header.region, header.offset) = (seq.into(), id.0.into(), offset.into());
            assert_eq!(
                find_target(PEER, &header, &Session::default(), &regions).is_some(),
                is_valid
            );
        }
    }
}
