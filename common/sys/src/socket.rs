//! Peer credentials and descriptor passing on Unix sockets.
#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use rustix::{
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
    process::Uid,
};

/// The identity of the process at the other end of a Unix socket.
#[derive(Clone, Copy, Debug)]
pub struct PeerCredentials {
    /// The peer's effective user ID.
    pub uid: Uid,
    /// The peer's effective group ID.
    pub gid: u32,
    /// The peer's process ID, or zero if the peer is outside this PID namespace. rustix's
    /// credentials type cannot represent zero.
    pub pid: i32,
}

impl PeerCredentials {
    /// Returns the credentials that the peer had when it called `connect` or `listen`.
    pub fn from_socket(socket: impl AsFd) -> io::Result<Self> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (socket, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        let (level, option, destination) =
            (libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast());
        // SAFETY: the kernel writes at most `len` bytes, which is the size of `peer`.
        match unsafe { libc::getsockopt(socket, level, option, destination, &mut len) } {
            0 => Ok(Self { uid: Uid::from_raw_unchecked(peer.uid), gid: peer.gid, pid: peer.pid }),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

const MAX_DESCRIPTORS: usize = 4;
type ControlBuffer = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];

/// Sends a short message and up to four descriptors over a Unix socket.
pub fn send_with_descriptors(
    socket: impl AsFd,
    message: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let sent_bytes = send_some_with_descriptors(socket, message, descriptors)?;
    if sent_bytes == message.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// Like [`send_with_descriptors`], but may send only the start of `message`. Returns its length.
pub fn send_some_with_descriptors(
    socket: impl AsFd,
    message: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let mut control_buffer: ControlBuffer = std::array::from_fn(|_| MaybeUninit::uninit());
    let mut control = SendAncillaryBuffer::new(&mut control_buffer);
    assert!(descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors)));
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)?)
}

/// Receives a message of up to 4,096 bytes and its descriptors from [`send_with_descriptors`].
pub fn receive_with_descriptors(socket: impl AsFd) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut control_buffer: ControlBuffer = std::array::from_fn(|_| MaybeUninit::uninit());
    let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
    let mut message = vec![0; 4096];
    let received = rustix::io::retry_on_intr(|| {
        let mut buffers = [IoSliceMut::new(&mut message)];
        rustix::net::recvmsg(&socket, &mut buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    message.truncate(received.bytes);
    let descriptors = control.drain().filter_map(|control_message| match control_message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    Ok((message, descriptors.flatten().collect()))
}
