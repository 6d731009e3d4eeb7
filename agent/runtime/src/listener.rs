//! The socket on which ranks connect, and their connections.
//!
//! Any process on the machine can connect. A connection of another user is closed unread. The job's
//! user gets one descriptor for each connected rank, and a bounded number, for a short time, for
//! connections that have not sent their `ConnectRequest`.

use std::{
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::SocketAddr,
    },
    time::{Duration, Instant},
};

use foldhash::HashMap;
use mio::{
    Interest, Registry,
    net::{UnixListener, UnixStream},
};
use rustix::io::Errno;
use wireup_agent_core::ClientId;
use wireup_protocol::handshake;
use wireup_sys::{ConnectionLimiter, PeerCredentials, send_with_descriptors};

use crate::{error::RuntimeError, source::Source};

/// How long a connection has to send its `ConnectRequest`. A rank that misses this connects again.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// How many connections may be pending at once, in addition to one for each rank.
const EXTRA_PENDING_CONNECTIONS: usize = 16;

#[derive(Debug)]
pub(crate) struct ClientListener {
    /// Abstract, so that no file is left behind, and random, so that nobody can take it first.
    name: String,
    socket: UnixListener,
    /// Closed when descriptors run out, so that one more connection can be told the reason.
    spare_descriptor: Option<OwnedFd>,
    pending: ConnectionLimiter<(), PendingConnection>,
    established: HashMap<usize, (ClientId, UnixStream)>,
    connection_ids: HashMap<ClientId, usize>,
}

/// A connection that has not been accepted or refused as a rank.
#[derive(Debug)]
pub(crate) struct PendingConnection {
    socket: UnixStream,
    pub pid: i32,
    deadline: Instant,
}

impl PendingConnection {
    /// Sends the `ConnectResponse` that admits the rank, with its segments and doorbell.
    pub fn send_acceptance(&self, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        send_response(&self.socket, Ok(()), descriptors)
    }

    pub fn refuse(self, reason: &str) {
        let _closed = send_response(&self.socket, Err(reason), &[]);
    }
}

fn send_response(
    socket: &UnixStream,
    result: Result<(), &str>,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    send_with_descriptors(socket, &handshake::encode_versioned(&result), descriptors)
}

/// Returns what has arrived, which is empty if the peer has closed the socket, or `None` if nothing has.
fn read_available(mut socket: &UnixStream) -> Option<Vec<u8>> {
    let mut buffer = [0; 512];
    match socket.read(&mut buffer) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
        result => Some(buffer[..result.unwrap_or(0)].to_vec()),
    }
}

impl ClientListener {
    pub fn bind(registry: &Registry) -> io::Result<Self> {
        let name = format!("wireup-{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
        let mut socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        registry.register(&mut socket, Source::Listener.into(), Interest::READABLE)?;
        let spare_descriptor = Some(socket.as_fd().try_clone_to_owned()?);
        let (pending, established, connection_ids) = Default::default();
        Ok(Self { name, socket, spare_descriptor, pending, established, connection_ids })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the next connection, or `None` if that was refused for lack of a descriptor.
    pub fn accept(&mut self) -> io::Result<Option<UnixStream>> {
        let error = match self.socket.accept() {
            Ok((socket, _)) => return Ok(Some(socket)),
            Err(error) => error,
        };
        if !matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) {
            return Err(error);
        }
        self.spare_descriptor = None;
        let reason = RuntimeError::System("accept a rank's connection", error).to_string();
        let result =
            self.socket.accept().map(|(socket, _)| _ = send_response(&socket, Err(&reason), &[]));
        self.spare_descriptor = self.socket.as_fd().try_clone_to_owned().ok();
        result.map(|()| None)
    }

    /// Causes another edge in the poll set if more connections wait.
    pub fn rearm(&mut self, registry: &Registry) -> io::Result<()> {
        registry.reregister(&mut self.socket, Source::Listener.into(), Interest::READABLE)
    }

    /// Adds a pending connection and returns its ID, unless it belongs to another user.
    pub fn add_pending(
        &mut self,
        registry: &Registry,
        mut socket: UnixStream,
        now: Instant,
    ) -> io::Result<Option<usize>> {
        let peer = PeerCredentials::from_socket(&socket).ok();
        let Some(peer) = peer.filter(|peer| peer.uid == rustix::process::geteuid()) else {
            return Ok(None);
        };
        let token = Source::Connection(self.pending.next_id()).into();
        registry.register(&mut socket, token, Interest::READABLE)?;
        let connection =
            PendingConnection { socket, pid: peer.pid, deadline: now + HANDSHAKE_TIMEOUT };
        Ok(Some(self.pending.insert((), connection)))
    }

    pub fn list_pending(&self) -> Vec<usize> {
        self.pending.iter().map(|(id, _)| id).collect()
    }

    /// Returns the oldest pending connection if there are too many for `rank_count` ranks.
    pub fn select_eviction(&self, rank_count: usize) -> Option<usize> {
        self.pending.select_eviction(rank_count + EXTRA_PENDING_CONNECTIONS)
    }

    /// Returns the pending connection that times out first, and its deadline.
    pub fn next_deadline(&self) -> Option<(usize, Instant)> {
        self.pending.iter().next().map(|(id, connection)| (id, connection.deadline))
    }

    pub fn close_pending(&mut self, id: usize) {
        self.pending.remove(id);
    }

    /// If the pending connection `id` has sent its request or closed, removes it and returns both.
    pub fn take_request(&mut self, id: usize) -> Option<(PendingConnection, Vec<u8>)> {
        let request = read_available(&self.pending.get(id)?.socket)?;
        Some((self.pending.remove(id)?, request))
    }

    /// Makes `connection` the only one of `client`.
    pub fn establish(&mut self, id: usize, client: ClientId, connection: PendingConnection) {
        self.close_established(client);
        self.established.insert(id, (client, connection.socket));
        self.connection_ids.insert(client, id);
    }

    pub fn close_established(&mut self, client: ClientId) {
        if let Some(id) = self.connection_ids.remove(&client) {
            self.established.remove(&id);
        }
    }

    /// A rank sends nothing after its request, so any further input ends its connection. Returns the
    /// rank if the established connection `id` has ended.
    pub fn poll_closed(&mut self, id: usize) -> Option<ClientId> {
        let &(client, ref socket) = self.established.get(&id)?;
        read_available(socket)?;
        self.close_established(client);
        Some(client)
    }
}
