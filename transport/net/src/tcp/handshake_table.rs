//! The incoming and outgoing connections whose handshake is in progress, with their timeouts and
//! the limit on unauthenticated ones.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use mio::{Interest, Registry, net::TcpStream};
use rustix::{
    io::Errno,
    process::{Resource, getrlimit},
};
use tracing::debug;

use super::{
    channel_binding::{ChannelBinding, HostId},
    handshake::{Handshake, Precedence},
    handshake_message::HandshakeMessage,
};
use crate::poll_source::PollSource;
use wireup_sys::ConnectionLimiter;
use wireup_types::{LinkSettings, NodeId, Secret};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// How many descriptors unauthenticated connections may hold in a process whose `RLIMIT_NOFILE` is
/// `limit`.
pub fn max_unauthenticated_descriptors(limit: u64) -> u64 {
    limit.div_ceil(16).min(128)
}

/// An authenticated connection, still registered under its handshake's token.
pub(crate) struct AuthenticatedStream {
    pub peer: NodeId,
    pub address: SocketAddr,
    pub precedence: Precedence,
    pub stream: TcpStream,
}

pub(crate) enum HandshakeResult {
    Connected(AuthenticatedStream),
    ConnectFailed { peer: NodeId, address: SocketAddr, cause: io::Error },
}

struct Entry {
    handshake: Handshake,
    binding: ChannelBinding,
    /// The remote address.
    address: SocketAddr,
    /// The node that an outgoing connection is meant to reach; `None` for an incoming one.
    target: Option<NodeId>,
    deadline: Instant,
}

pub(crate) struct HandshakeTable {
    me: NodeId,
    host: HostId,
    pub secret: Secret,
    link_timeout: Duration,
    /// An entry is pending, and so can be evicted, while its handshake is unauthenticated.
    entries: ConnectionLimiter<IpAddr, Entry>,
    /// The highest epoch of each node's requests to each local address. A replayed request does
    /// not exceed it, so it is rejected and holds no descriptor.
    highest_epochs: HashMap<(NodeId, IpAddr), u32>,
}

impl HandshakeTable {
    pub fn new(me: NodeId, settings: &LinkSettings) -> Self {
        let (secret, link_timeout) = (settings.secret.clone(), settings.link_timeout);
        let (entries, highest_epochs) = Default::default();
        Self { me, host: HostId::read_local(), secret, link_timeout, entries, highest_epochs }
    }

    /// Starts connecting to `peer` at `address`, unless such an attempt is in progress. `epoch`
    /// must increase with each attempt.
    pub fn connect(
        &mut self,
        registry: &Registry,
        peer: NodeId,
        address: SocketAddr,
        epoch: u32,
    ) -> io::Result<()> {
        let target = Some(peer);
        if self.entries.iter().any(|(_, entry)| (entry.target, entry.address) == (target, address))
        {
            return Ok(());
        }
        let stream = self.open_or_evict(|| TcpStream::connect(address))?;
        let binding = ChannelBinding::new(stream.local_addr()?.ip(), address.ip(), self.host);
        let key = binding.derive_key(&self.secret);
        let request = HandshakeMessage::new_request(&key, self.me, peer, epoch)?;
        let handshake = Handshake::new(stream, Some(request));
        let id = self.insert(registry, handshake, binding, address, target)?;
        self.entries.clear_pending(id);
        Ok(())
    }

    /// Adds an incoming connection from `address`, and returns its id. The caller must
    /// [advance](Self::advance) it immediately.
    pub fn accept(
        &mut self,
        registry: &Registry,
        stream: TcpStream,
        address: SocketAddr,
    ) -> io::Result<usize> {
        let binding = ChannelBinding::new(address.ip(), stream.local_addr()?.ip(), self.host);
        self.insert(registry, Handshake::new(stream, None), binding, address, None)
    }

    /// Runs `open`. If descriptors are exhausted, evicts the oldest unauthenticated connection and
    /// retries once.
    pub fn open_or_evict<T>(&mut self, open: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match open() {
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE))
                    && let Some(oldest) = self.entries.find_oldest_pending() =>
            {
                self.evict(oldest);
                open()
            }
            result => result,
        }
    }

    /// Closes the outgoing connections to `peer`.
    pub fn cancel_connects(&mut self, peer: NodeId) {
        self.entries.retain(|entry| entry.target != Some(peer));
    }

    /// Closes the connections whose handshake has timed out, and returns the next deadline.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.entries.retain(|entry| entry.deadline > now);
        self.entries.iter().map(|(_, entry)| entry.deadline).min()
    }

    /// When [`expire`](Self::expire) is due for a handshake that starts at `now`.
    pub fn deadline(now: Instant) -> Instant {
        now + HANDSHAKE_TIMEOUT
    }

    /// Continues handshake `id`, whose socket may be ready.
    pub fn advance(
        &mut self,
        id: usize,
        is_allowed_peer: impl Fn(NodeId) -> bool,
    ) -> Option<HandshakeResult> {
        let entry = self.entries.get_mut(id)?;
        let is_fresh = |request: &HandshakeMessage| {
            let route = (request.sender(), entry.binding.listener);
            let highest = self.highest_epochs.entry(route).or_default();
            std::mem::replace(highest, request.epoch().max(*highest)) < request.epoch()
        };
        let key = entry.binding.derive_key(&self.secret);
        match entry.handshake.advance(self.me, &key, is_allowed_peer, is_fresh) {
            Ok(Some((peer, precedence))) => {
                let Entry { handshake, address, .. } = self.entries.remove(id)?;
                let stream = handshake.stream;
                let authenticated = AuthenticatedStream { peer, address, precedence, stream };
                Some(HandshakeResult::Connected(authenticated))
            }
            Ok(None) => {
                if entry.handshake.is_unauthenticated() {
                    self.enforce_limit();
                } else {
                    self.entries.clear_pending(id);
                }
                None
            }
            Err(cause) => {
                let Entry { target, address, .. } = self.entries.remove(id)?;
                debug!(%address, %cause, "handshake failed");
                Some(HandshakeResult::ConnectFailed { peer: target?, address, cause })
            }
        }
    }

    fn insert(
        &mut self,
        registry: &Registry,
        mut handshake: Handshake,
        binding: ChannelBinding,
        address: SocketAddr,
        target: Option<NodeId>,
    ) -> io::Result<usize> {
        super::configure_socket(&handshake.stream, self.link_timeout)?;
        let token = PollSource::Handshake(self.entries.next_id()).into();
        registry.register(&mut handshake.stream, token, Interest::READABLE | Interest::WRITABLE)?;
        let deadline = Self::deadline(Instant::now());
        let entry = Entry { handshake, binding, address, target, deadline };
        Ok(self.entries.insert(address.ip(), entry))
    }

    /// Evicts one unauthenticated connection if there are too many. A flood from one host evicts
    /// that host's own connections, not that of another node whose request is still in flight.
    fn enforce_limit(&mut self) {
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_pending = max_unauthenticated_descriptors(descriptor_limit) as usize;
        if let Some(id) = self.entries.select_eviction(max_pending) {
            self.evict(id);
        }
    }

    fn evict(&mut self, id: usize) {
        if let Some(Entry { address, .. }) = self.entries.remove(id) {
            debug!(%address, "evicted an unauthenticated connection");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, net};

    use super::*;

    struct Fixture {
        table: HandshakeTable,
        poll: mio::Poll,
        listener: net::TcpListener,
    }

    impl Fixture {
        fn new() -> Self {
            let settings = LinkSettings::loopback(Secret::generate().unwrap());
            let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
            let table = HandshakeTable::new(NodeId(0), &settings);
            Self { table, poll: mio::Poll::new().unwrap(), listener }
        }

        /// Accepts a loopback connection as if it came from `address`.
        fn accept_from(&mut self, address: SocketAddr) -> (net::TcpStream, usize) {
            let client = net::TcpStream::connect(self.listener.local_addr().unwrap()).unwrap();
            let accepted = self.listener.accept().unwrap().0;
            accepted.set_nonblocking(true).unwrap();
            let accepted = TcpStream::from_std(accepted);
            let id = self.table.accept(self.poll.registry(), accepted, address).unwrap();
            self.table.advance(id, |_| true);
            (client, id)
        }
    }

    #[test]
    fn advance_does_not_extend_deadline_on_partial_request() {
        let mut fixture = Fixture::new();
        let (mut client, id) = fixture.accept_from(([10, 0, 0, 1], 1).into());
        let deadline = fixture.table.expire(Instant::now()).unwrap();
        client.write_all(b"wire").unwrap();
        fixture.table.advance(id, |_| true);
        assert_eq!(fixture.table.expire(Instant::now()), Some(deadline));
        assert_eq!(fixture.table.expire(deadline), None);
    }

    #[test]
    fn evict_prefers_connections_from_flooding_host() {
        let (mut fixture, other_host) = (Fixture::new(), ([10, 0, 0, 1], 1).into());
        let _other = fixture.accept_from(other_host);
        let _flood: Vec<_> =
            (0..200).map(|port| fixture.accept_from(([10, 0, 0, 2], port).into())).collect();
        assert!(fixture.table.entries.iter().count() <= 128);
        assert!(fixture.table.entries.iter().any(|(_, entry)| entry.address == other_host));
    }
}
