//! The socket on which a rank may use PMI-1 or PMI-2.
//!
//! The agent serves it. Many ranks never use it, so it is passed on only when the first byte arrives.

use std::{
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net,
    },
};

use rustix::{
    io::{FdFlags, fcntl_setfd},
    net::{RecvFlags, recv},
};
use tokio::{io::Interest, net::UnixStream, task::JoinSet};
use wireup_types::ProcId;

/// The node daemon's ends of the sockets on which nothing has arrived.
#[derive(Default)]
pub struct IdlePmiSockets(JoinSet<Option<(ProcId, net::UnixStream)>>);

impl IdlePmiSockets {
    /// Returns the socket that rank `id` inherits. Drop it
    /// before starting any other process.
    pub fn create_socket(&mut self, id: ProcId) -> io::Result<OwnedFd> {
        /// Shell scripts use the descriptors below this one.
        const MIN_DESCRIPTOR: i32 = 10;

        let (daemon_end, mut rank_end) =
            net::UnixStream::pair().map(|(a, b)| (a, OwnedFd::from(b)))?;
        if rank_end.as_raw_fd() < MIN_DESCRIPTOR {
            rank_end = rustix::io::fcntl_dupfd_cloexec(rank_end, MIN_DESCRIPTOR)?;
        }
        fcntl_setfd(&rank_end, FdFlags::empty())?;
        daemon_end.set_nonblocking(true)?;
        let socket = UnixStream::from_std(daemon_end)?;
        self.0.spawn_local(async move {
            let peek = || Ok(recv(&socket, &mut [0; 1], RecvFlags::PEEK)?.0);
            let has_data = socket.async_io(Interest::READABLE, peek).await.ok()? > 0;
            has_data.then(|| socket.into_std().ok())?.map(|socket| (id, socket))
        });
        Ok(rank_end)
    }

    /// Waits until a rank has written to its socket. This is cancel safe.
    pub async fn wait_for_request(&mut self) -> (ProcId, net::UnixStream) {
        loop {
            match self.0.join_next().await {
                Some(Ok(Some(socket))) => return socket,
                Some(_) => {}
                None => std::future::pending().await,
            }
        }
    }
}
