//! Asynchronous I/O on pipes.

use std::{io, os::fd::OwnedFd};

use tokio::net::unix::pipe;

/// Registers a pipe, socket or terminal for non-blocking reads.
pub fn to_async_reader(fd: impl Into<OwnedFd>) -> io::Result<pipe::Receiver> {
    pipe::Receiver::from_owned_fd_unchecked(set_nonblocking(fd.into())?)
}

/// Registers a pipe, socket or terminal for non-blocking writes.
pub fn to_async_writer(fd: impl Into<OwnedFd>) -> io::Result<pipe::Sender> {
    pipe::Sender::from_owned_fd_unchecked(set_nonblocking(fd.into())?)
}

fn set_nonblocking(fd: OwnedFd) -> io::Result<OwnedFd> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    Ok(fd)
}
