//! Authenticated TCP connections between the nodes of one job.

mod channel_binding;
mod handshake;
mod handshake_message;
mod handshake_table;
mod listener;

use std::{
    io::{self, IoSlice, IoSliceMut},
    time::Duration,
};

use mio::net::TcpStream;
use rustix::{
    io::Errno,
    net::{RecvFlags, SendAncillaryBuffer, SendFlags, sockopt},
};

pub(crate) use handshake::Precedence;
pub use handshake_table::max_unauthenticated_descriptors;
pub(crate) use handshake_table::{AuthenticatedStream, HandshakeResult, HandshakeTable};
pub(crate) use listener::Listener;
pub use listener::open_listener;

/// Writes as many bytes as the socket accepts, possibly none. Never raises `SIGPIPE`.
pub(crate) fn write(stream: &TcpStream, slices: &[IoSlice]) -> io::Result<usize> {
    let flags = SendFlags::NOSIGNAL;
    let written = match slices {
        [slice] => rustix::net::send(stream, slice, flags),
        _ => rustix::net::sendmsg(stream, slices, &mut SendAncillaryBuffer::default(), flags),
    };
    match written {
        Err(Errno::AGAIN) => Ok(0),
        other => Ok(other?),
    }
}

/// Reads the available bytes, possibly none. End of stream is an error.
pub(crate) fn read(stream: &TcpStream, buffers: &mut [IoSliceMut]) -> io::Result<usize> {
    let count = match buffers {
        [buffer] => {
            rustix::net::recv(stream, &mut **buffer, RecvFlags::empty()).map(|(count, _)| count)
        }
        _ => rustix::io::readv(stream, buffers),
    };
    match count {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed by the peer")),
        Err(Errno::AGAIN) => Ok(0),
        other => Ok(other?),
    }
}

/// How long sent data may remain unacknowledged before the kernel closes the connection. The other
/// half of `link_timeout` is left for reconnecting by another path.
pub(crate) fn tcp_user_timeout(link_timeout: Duration) -> Duration {
    (link_timeout / 2).clamp(Duration::from_secs(1), Duration::from_secs(600))
}

fn configure_socket(stream: &TcpStream, link_timeout: Duration) -> io::Result<()> {
    // Sandboxed kernels lack this option. Without it, a dead path is only detected later.
    let _ =
        sockopt::set_tcp_user_timeout(stream, tcp_user_timeout(link_timeout).as_millis() as u32);
    stream.set_nodelay(true)
}
