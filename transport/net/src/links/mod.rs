//! Reliable, ordered links between the nodes of a job, over TCP or verbs.
//!
//! A message goes from `retransmit_queue` through a `byte_stream` to the peer's `reassembler`.
//! `context` keeps a link connected, `upgrade` moves it to verbs and back, and `polling` is the
//! event loop that drives them.

mod backoff;
mod byte_stream;
mod context;
mod control;
mod direct_read;
mod error;
mod frame;
mod link;
mod outage;
mod polling;
mod port_table;
mod rail;
mod rdma;
mod reassembler;
mod regions;
mod retransmit_queue;
mod session;
mod upgrade;
mod worker;

use std::{ops::Range, time::Instant};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use crate::poll_source::{self, PollSource};
pub use error::LinkError;

use crate::tcp::Listener;
use context::LinkContext;
use link::Link;
use wireup_shm::Region;
use wireup_types::{
    LinkSettings, ListenAddresses, NodeId, RegionId, RemoteBuffer, Secret, TrafficCounters,
    Transport,
};

const MAX_MESSAGE_BYTES: usize = 1 << 30;
const READ_BUFFER_BYTES: usize = 256 << 10;

/// An event that [`Links::next_event`] returns.
#[derive(Debug, PartialEq, Eq)]
pub enum LinkEvent {
    /// A peer's next message.
    Message(NodeId, Bytes),
    /// A peer's [`Links::write_remote`] has filled a registered buffer up to an offset.
    RemoteWrite {
        /// The id that [`Links::register_buffer`] returned.
        region: RegionId,
        /// The offset after the last byte that arrived.
        end: usize,
    },
    /// Queued data has waited [`LinkSettings::link_timeout`] to be delivered, not counting time in
    /// which this process did not run. The text says what failed and what to check. It is reported
    /// once for each outage, and reconnection continues.
    Unreachable(NodeId, String),
    /// The outage of a peer that was reported as unreachable is over.
    Reachable(NodeId),
    /// A warning for the user, such as why TCP is used. Each topic is reported once.
    Notice(String),
}

/// One node's links to all others. It runs on the caller's thread and never blocks on a peer.
///
/// [`open`](Self::open) it, exchange [`listen_addresses`](Self::listen_addresses) out of band, and
/// pass them to [`set_peers`](Self::set_peers). Then call [`send`](Self::send),
/// [`poll`](Self::poll) and [`next_event`](Self::next_event) in a loop. Messages and remote writes
/// to one peer arrive exactly once and in order, however often the connection breaks. A node has no
/// link to itself. The launcher counts as a node here.
pub struct Links {
    links: HashMap<NodeId, Link>,
    removed_peers: HashSet<NodeId>,
    context: LinkContext,
    listener: Option<Listener>,
    accept_stalled: bool,
    ready: Option<mio::Events>,
    buffer: Vec<u8>,
    last_socket_event: Instant,
    next_socket_poll: Instant,
    deferred_socket_polls: u8,
}

impl Links {
    /// The caller's tokens in the [`registry`](Self::registry) must be lower than this.
    pub const FIRST_TOKEN: usize = poll_source::FIRST_TOKEN;

    /// Starts listening. Only [`Transport::Verbs`] opens the device here.
    pub fn open(me: NodeId, settings: LinkSettings) -> Result<Self, LinkError> {
        let mut listener = Listener::open(&settings)?;
        let mut links = Self::new(me, settings)?;
        let token = PollSource::Listener.into();
        links.registry().register(&mut listener.socket, token, mio::Interest::READABLE)?;
        links.listener = Some(listener);
        links.buffer = vec![0; READ_BUFFER_BYTES];
        // Touched now, so that the first message takes no page fault.
        links.buffer[..4096].fill(1);
        if links.context.settings.transport == Transport::Verbs {
            links.context.require_device()?;
        }
        Ok(links)
    }

    /// Creates only the poll set, for a single-node job: it opens no socket and no device.
    pub fn without_peers() -> Result<Self, LinkError> {
        let settings = LinkSettings {
            transport: Transport::Tcp,
            ..LinkSettings::loopback(Secret::generate()?)
        };
        Self::new(NodeId(0), settings)
    }

    /// Returns false if all links will use TCP. It opens no device, so true is no promise.
    pub fn may_use_verbs(&self) -> bool {
        self.context.settings.transport != Transport::Tcp && crate::verbs::has_devices()
    }

    fn new(me: NodeId, settings: LinkSettings) -> Result<Self, LinkError> {
        let now = Instant::now();
        Ok(Self {
            links: HashMap::default(),
            removed_peers: HashSet::default(),
            context: LinkContext::new(me, settings)?,
            listener: None,
            accept_stalled: false,
            ready: None,
            buffer: Vec::new(),
            last_socket_event: now,
            next_socket_poll: now,
            deferred_socket_polls: 0,
        })
    }

    /// The poll set, for the caller's own descriptors.
    pub fn registry(&self) -> &mio::Registry {
        self.context.poll.registry()
    }

    /// The addresses at which this node listens.
    pub fn listen_addresses(&self) -> ListenAddresses {
        self.listener.as_ref().map(|listener| listener.listen_addresses.clone()).unwrap_or_default()
    }

    /// Sets the addresses of every node, indexed by [`NodeId`]. A later call replaces the list.
    pub fn set_peers(&mut self, peer_addresses: Vec<ListenAddresses>) {
        let is_first =
            std::mem::replace(&mut self.context.peer_addresses, peer_addresses).is_empty();
        for (&peer, link) in &mut self.links {
            if is_first {
                // Time spent waiting for the addresses does not count as an outage.
                self.context.end_outage(peer, link);
            }
            link.backoff.reset_delay();
            self.context.mark_dirty(peer, link);
        }
    }

    /// Replaces the secret, for nodes that agree on one only after they start listening.
    pub fn set_secret(&mut self, secret: Secret) {
        self.context.handshakes.secret = secret;
    }

    /// Connects to `peer` ahead of the first send. Both nodes may do so simultaneously.
    pub fn connect(&mut self, peer: NodeId) {
        self.with_link(peer, |_, link| link.connect_requested = link.connection.is_none());
    }

    /// Makes the link to `peer` stay on TCP, and excludes it from [`traffic`](Self::traffic).
    pub fn set_tcp_only(&mut self, peer: NodeId) {
        self.with_link(peer, |_, link| (link.is_tcp_only, link.awaits_verbs) = (true, false));
    }

    /// Queues a message until the next flush. Panics if it is longer than 1 GiB.
    pub fn send(&mut self, peer: NodeId, message: &[u8]) {
        self.send_parts(peer, message, &[]);
    }

    /// Queues `head` and `tail` as one message, without copying the large blocks of `tail`.
    pub fn send_parts(&mut self, peer: NodeId, head: &[u8], tail: &[Bytes]) {
        self.with_link(peer, |_, link| {
            link.session.retransmit_queue.push_message(head, tail, false);
            link.session.retransmit_queue.release();
        });
    }

    /// Queues a message to be piggybacked on the next one. It is sent alone after 250 ms, or once 4
    /// KiB of such messages are queued.
    pub fn send_lazily(&mut self, peer: NodeId, message: &[u8]) {
        self.with_link(peer, |_, link| {
            link.session.retransmit_queue.push_message(message, &[], true)
        });
    }

    /// Transmits the queued data, in one write or work request for each peer.
    pub fn flush(&mut self) {
        if self.context.dirty_links.is_empty() {
            return;
        }
        let now = Instant::now();
        let mut next = 0;
        while let Some(&peer) = self.context.dirty_links.get(next) {
            next += 1;
            if let Some(link) = self.links.get_mut(&peer) {
                link.is_dirty = false;
                self.context.advance_link(peer, link, now);
            }
        }
        self.context.dirty_links.clear();
    }

    /// Flushes, and returns whether any link has data that its socket or ring buffer cannot accept.
    /// Unlike [`is_drained`](Self::is_drained), it ignores data that is merely in flight.
    pub fn is_backed_up(&mut self) -> bool {
        self.flush();
        self.links.values().any(|link| link.session.retransmit_queue.has_backlog())
    }

    /// Flushes, and returns whether everything except lazy messages has been transmitted. A node that
    /// is about to exit polls until this holds or its own timeout expires, and then drops its links.
    /// A later poll could be too late, because a peer may close the link on the last message.
    pub fn is_drained(&mut self) -> bool {
        self.flush();
        self.links.values_mut().all(Link::is_drained)
    }

    /// Registers the page-aligned `region` as a target for remote writes by node `from`, and as a
    /// source for [`write_remote`](Self::write_remote).
    pub fn register_buffer(&mut self, from: NodeId, region: Region) -> RemoteBuffer {
        let id = self.context.sink.regions.register(from, region.clone());
        RemoteBuffer { id, len: region.len(), remote: self.register(id, &region) }
    }

    /// Lets node `from` write to the registered buffer `id` too. Each writer must have ranges of its
    /// own, so that the end offset in a [`LinkEvent::RemoteWrite`] identifies the range.
    pub fn add_writer(&mut self, id: RegionId, from: NodeId) {
        self.context.sink.regions.add_writer(id, from);
    }

    /// Queues a write of `range` of the registered buffer `source` to `offset` in `buffer`, which
    /// `peer` registered. Does nothing if `source` is deregistered. Panics if the bytes lie outside
    /// either buffer.
    pub fn write_remote(
        &mut self,
        peer: NodeId,
        buffer: RemoteBuffer,
        source: RegionId,
        range: Range<usize>,
        offset: usize,
    ) {
        self.with_link(peer, |context, link| {
            if buffer.remote.is_some_and(|keys| keys.count_keys() > 1)
                && buffer.len >= rdma::MIN_STRIPED_BYTES
            {
                context.request_striping(peer, link);
            }
            if let Some(region) = context.sink.regions.get(source) {
                link.session.retransmit_queue.push_remote_write(
                    (source, region),
                    range,
                    buffer,
                    offset,
                );
                link.session.retransmit_queue.release();
            }
        });
    }

    /// Stops all remote writes to buffer `id` and discards its events. Queued writes from it are
    /// still sent, and keep its memory mapped until they are acknowledged.
    pub fn deregister_buffer(&mut self, id: RegionId) {
        self.context.deregister(id);
        self.context.sink.regions.deregister(id);
        let is_stale =
            |event: &_| matches!(event, &LinkEvent::RemoteWrite { region, .. } if region == id);
        self.context.sink.events.retain(|event| !is_stale(event));
    }

    /// Flushes, and closes the connection to `peer` to free its descriptor. No message is lost: the end
    /// that next has one reconnects.
    pub fn close_connection(&mut self, peer: NodeId) {
        self.flush();
        self.links.get_mut(&peer).into_iter().for_each(Link::disconnect);
    }

    /// Permanently drops the link to `peer` and its queues, rejects its connections and ignores
    /// later sends to it.
    pub fn remove_peer(&mut self, peer: NodeId) {
        self.removed_peers.insert(peer);
        self.links.remove(&peer);
        self.context.handshakes.cancel_connects(peer);
    }

    /// Whether [`next_event`](Self::next_event) would return an event.
    #[inline]
    pub fn has_event(&self) -> bool {
        !self.context.sink.events.is_empty()
    }

    /// Removes and returns the oldest event.
    pub fn next_event(&mut self) -> Option<LinkEvent> {
        self.context.sink.events.pop_front()
    }

    /// The counters of what this node has sent.
    pub fn traffic(&self) -> TrafficCounters {
        self.context.traffic
    }

    /// Applies `update` to the link to `peer`, creating it if necessary, and marks it for the next
    /// flush.
    fn with_link(&mut self, peer: NodeId, update: impl FnOnce(&mut LinkContext, &mut Link)) {
        assert_ne!(peer, self.context.me, "a node has no link to itself");
        if !self.removed_peers.contains(&peer) {
            let awaits_verbs = self.context.settings.transport == Transport::Verbs;
            let link =
                self.links.entry(peer).or_insert_with(|| Link { awaits_verbs, ..Link::default() });
            update(&mut self.context, link);
            self.context.mark_dirty(peer, link);
        }
    }
}

impl Drop for Links {
    /// Passes the queued data and a final acknowledgement to the kernel. This uses TCP, since a
    /// socket's buffered data outlives its process and a queue pair's does not.
    fn drop(&mut self) {
        self.poll_completions();
        for (&peer, link) in &mut self.links {
            link.upgrade.reset(&mut link.session);
            link.awaits_verbs = false;
            // Closing a socket with unread data resets the connection, which discards unsent data.
            let _ = link.read_tcp(peer, &mut self.buffer, &mut self.context.sink, &mut Vec::new());
            link.session.prepare_final_write();
            let _ = link.write_tcp(&mut self.context.traffic);
        }
    }
}
