//! A rank's PMI socket, which never blocks.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use mio::{Interest, Registry, Token, unix::SourceFd};
use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags, recv, send, sockopt},
};

/// The size of the buffer that [`PmiSocket::read`] needs.
pub const READ_BYTES: usize = 4096;
/// The output capacity that is retained between replies.
const RETAINED_OUTPUT_BYTES: usize = 4096;
/// An upper bound of the space that a write of one byte takes in a socket's send buffer.
const WRITE_OVERHEAD_BYTES: usize = 1536;

/// Removing a request from a Unix socket wakes the sender even if it is blocked in `read`, so a
/// barrier would wake each rank twice. Short requests are therefore only peeked at, and several are
/// removed together.
#[derive(Debug)]
pub struct PmiSocket {
    descriptor: OwnedFd,
    token: Token,
    /// The bytes that have been returned, but are still queued in the socket.
    peeked_bytes: usize,
    /// This many bytes cannot fill the rank's send buffer, even if each was written separately.
    max_peeked_bytes: usize,
    /// The poll set is edge-triggered, so this stays set until a read drains the socket.
    pub may_be_readable: bool,
    is_polled_for_writing: bool,
    /// The replies that have not been sent.
    pub output: Vec<u8>,
}

pub enum ReadResult<'a> {
    Data(&'a [u8]),
    WouldBlock,
    Closed,
}

impl PmiSocket {
    pub fn register(descriptor: OwnedFd, registry: &Registry, token: Token) -> io::Result<Self> {
        // Both ends of a socket pair start with the same size.
        let send_buffer_bytes = sockopt::socket_send_buffer_size(&descriptor)?;
        registry.register(&mut SourceFd(&descriptor.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self {
            descriptor,
            token,
            peeked_bytes: 0,
            max_peeked_bytes: (send_buffer_bytes / WRITE_OVERHEAD_BYTES).min(READ_BYTES / 16),
            may_be_readable: true,
            is_polled_for_writing: false,
            output: Vec::new(),
        })
    }

    /// Returns the bytes that have arrived since the last call.
    pub fn read<'a>(&mut self, buffer: &'a mut [u8; READ_BYTES]) -> ReadResult<'a> {
        let mut is_peek = self.peeked_bytes < self.max_peeked_bytes * 3 / 4;
        loop {
            let flags = if is_peek { RecvFlags::PEEK } else { RecvFlags::empty() };
            let end = match recv(&self.descriptor, &mut *buffer, flags | RecvFlags::DONTWAIT) {
                Ok((end @ 1.., _)) => end,
                Err(Errno::AGAIN) => {
                    self.may_be_readable = false;
                    return ReadResult::WouldBlock;
                }
                _ => return ReadResult::Closed,
            };
            let start = self.peeked_bytes;
            if !is_peek {
                self.peeked_bytes = start.saturating_sub(end);
            }
            // Queued bytes hide the end of the stream, so without new ones they are removed.
            if end <= start || is_peek && end > self.max_peeked_bytes {
                is_peek = false;
                continue;
            }
            self.peeked_bytes = if is_peek { end } else { 0 };
            self.may_be_readable = end == READ_BYTES;
            return ReadResult::Data(&buffer[start..end]);
        }
    }

    /// Sends as much output as the socket takes. The socket is polled for writing only while some
    /// remains, because otherwise each reply that the rank reads would be an event.
    pub fn flush(&mut self, registry: &Registry) -> io::Result<()> {
        if self.output.is_empty() {
            return Ok(());
        }
        match send(&self.descriptor, &self.output, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent_bytes) => drop(self.output.drain(..sent_bytes)),
            Err(Errno::AGAIN) => {}
            // The rank has closed the socket, but its last requests may be unread.
            Err(Errno::PIPE | Errno::CONNRESET) => {
                self.output.clear();
                self.may_be_readable = true;
            }
            Err(error) => return Err(error.into()),
        }
        let is_blocked = !self.output.is_empty();
        if !is_blocked {
            self.output.shrink_to(RETAINED_OUTPUT_BYTES);
        }
        if std::mem::replace(&mut self.is_polled_for_writing, is_blocked) == is_blocked {
            return Ok(());
        }
        let interest = match is_blocked {
            true => Interest::READABLE | Interest::WRITABLE,
            false => Interest::READABLE,
        };
        registry.reregister(&mut SourceFd(&self.descriptor.as_raw_fd()), self.token, interest)
    }
}

impl Drop for PmiSocket {
    /// With bytes left in the socket, the rank would read `ECONNRESET` instead of the end of the stream.
    fn drop(&mut self) {
        if self.peeked_bytes > 0 {
            let _ = recv(&self.descriptor, &mut [0; READ_BYTES], RecvFlags::DONTWAIT);
        }
    }
}
