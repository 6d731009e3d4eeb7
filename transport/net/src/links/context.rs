//! The state that all of a node's links share, and the connection management of each link.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use mio::Interest;
use tracing::{debug, info};

use super::{
    LinkEvent, PollSource,
    link::{Link, TcpConnection},
    outage::Outage,
    rdma::RdmaState,
    reassembler::ReceiveSink,
};
use crate::{
    LinkError,
    tcp::{self, AuthenticatedStream, HandshakeTable},
};
use wireup_types::{LinkSettings, ListenAddresses, NodeId, TrafficCounters};

pub(super) const READ_WRITE: Interest = Interest::READABLE.add(Interest::WRITABLE);

pub(super) struct LinkContext {
    pub me: NodeId,
    pub settings: LinkSettings,
    pub poll: mio::Poll,
    pub handshakes: HandshakeTable,
    pub rdma: RdmaState,
    pub peer_addresses: Vec<ListenAddresses>,
    pub sink: ReceiveSink,
    pub traffic: TrafficCounters,
    /// The links to advance at the next flush.
    pub dirty_links: Vec<NodeId>,
    /// No timer expires before this.
    pub next_timeout: Option<Instant>,
    /// The error that the next poll returns.
    pub fatal_error: Option<LinkError>,
    notified_topics: HashSet<&'static str>,
}

impl LinkContext {
    pub fn new(me: NodeId, settings: LinkSettings) -> io::Result<Self> {
        Ok(Self {
            handshakes: HandshakeTable::new(me, &settings),
            me,
            settings,
            poll: mio::Poll::new()?,
            rdma: RdmaState::default(),
            peer_addresses: Vec::new(),
            sink: ReceiveSink::new(),
            traffic: TrafficCounters::default(),
            dirty_links: Vec::with_capacity(16),
            next_timeout: None,
            fatal_error: None,
            notified_topics: HashSet::default(),
        })
    }

    pub fn mark_dirty(&mut self, peer: NodeId, link: &mut Link) {
        if !std::mem::replace(&mut link.is_dirty, true) {
            self.dirty_links.push(peer);
        }
    }

    pub fn schedule_timeout(&mut self, time: Option<Instant>) {
        self.next_timeout = self.next_timeout.into_iter().chain(time).min();
    }

    /// Emits a [`LinkEvent::Notice`], unless one has been emitted for `topic`.
    pub fn notify_once(&mut self, topic: &'static str, text: String) {
        if self.notified_topics.insert(topic) {
            self.sink.events.push_back(LinkEvent::Notice(text));
        }
    }

    /// Transmits and connects as far as `link` can now, and schedules a timeout for the rest.
    pub fn advance_link(&mut self, peer: NodeId, link: &mut Link, now: Instant) {
        let defer_deadline = link.session.poll_deferred(now);
        self.schedule_timeout(defer_deadline);
        self.write_rdma(peer, link, now);
        if let Err(cause) = link.write_tcp(&mut self.traffic) {
            // The peer's final messages may be unread, so the read path closes the connection.
            self.record_connection_error(link, &cause, now);
        }
        if link.connection.is_none()
            && (link.connect_requested || link.session.retransmit_queue.has_backlog())
        {
            self.connect_tcp(peer, link, now);
        }
        if link.outage.is_some() {
            self.advance_outage(peer, link, now);
        }
    }

    /// Starts an outage that has already lasted for `elapsed`, unless there is one or no data waits.
    fn start_outage(&self, link: &mut Link, now: Instant, elapsed: Duration) {
        let queue = &link.session.retransmit_queue;
        if link.outage.is_none() && queue.has_urgent_frames() {
            let timeout = self.settings.link_timeout.saturating_sub(elapsed);
            link.outage = Some(Box::new(Outage::start(now, timeout, queue.first_seq())));
        }
    }

    pub fn end_outage(&mut self, peer: NodeId, link: &mut Link) {
        if link.outage.take().is_some_and(|outage| outage.is_reported()) {
            info!(peer = peer.0, "peer reachable again");
            self.sink.events.push_back(LinkEvent::Reachable(peer));
        }
    }

    /// Ends the outage if the peer has acknowledged a frame, and otherwise reports it when due.
    fn advance_outage(&mut self, peer: NodeId, link: &mut Link, now: Instant) {
        let Some(outage) = &mut link.outage else { return };
        if outage.first_seq != link.session.retransmit_queue.first_seq() {
            return self.end_outage(peer, link);
        }
        if outage.poll_report(now) {
            let report = outage.format_report(get_addresses(&self.peer_addresses, peer));
            info!(peer = peer.0, "peer unreachable: {report}");
            self.sink.events.push_back(LinkEvent::Unreachable(peer, report));
        }
        self.schedule_timeout(outage.next_timeout());
    }

    /// Backdates the outage if the connection timed out, since that consumed part of
    /// `link_timeout`.
    pub fn record_connection_error(&self, link: &mut Link, cause: &io::Error, now: Instant) {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        if matches!(cause.kind(), TimedOut | HostUnreachable | NetworkUnreachable) {
            self.start_outage(link, now, tcp::tcp_user_timeout(self.settings.link_timeout));
        }
    }

    fn connect_tcp(&mut self, peer: NodeId, link: &mut Link, now: Instant) {
        self.start_outage(link, now, Duration::ZERO);
        let addresses = get_addresses(&self.peer_addresses, peer);
        if link.backoff.try_start_attempt(now) {
            link.epoch += 1;
            if std::mem::take(&mut link.was_connected) {
                info!(peer = peer.0, "link reconnecting");
            }
            for &address in addresses {
                debug!(peer = peer.0, epoch = link.epoch, %address, "connecting");
                let registry = self.poll.registry();
                if let Err(cause) = self.handshakes.connect(registry, peer, address, link.epoch) {
                    debug!(peer = peer.0, %address, %cause, "connection attempt failed");
                    link.outage
                        .iter_mut()
                        .for_each(|outage| outage.record_failure(address, &cause));
                }
            }
        }
        self.schedule_timeout(link.backoff.next_attempt());
    }

    /// Moves `link` to a new connection, unless its current one takes precedence.
    pub fn adopt_connection(&mut self, link: &mut Link, connection: AuthenticatedStream) {
        let AuthenticatedStream { peer, address, precedence, mut stream } = connection;
        let token = PollSource::Link(peer).into();
        if link.connection.as_ref().is_some_and(|connection| connection.precedence > precedence)
            || self.poll.registry().reregister(&mut stream, token, READ_WRITE).is_err()
        {
            return;
        }
        info!(peer = peer.0, %address, epoch = precedence.epoch, "link connected over TCP");
        self.handshakes.cancel_connects(peer);
        link.disconnect();
        let mut stream_state = Default::default();
        // Both ends see the same epoch, so an end that waits for the acknowledgement receives one.
        let awaits_resume_ack = precedence.epoch > 1 && link.session.resume(&mut stream_state);
        link.connection = Some(TcpConnection {
            stream,
            precedence,
            stream_state,
            direct_read: None,
            awaits_resume_ack,
        });
        link.epoch = link.epoch.max(precedence.epoch);
        link.connect_requested = false;
        link.was_connected = true;
        match &mut link.outage {
            Some(outage) if precedence.epoch > 1 => outage.record_connection(),
            // The peer acknowledges promptly only on a later connection. If this first one delivers
            // nothing, it times out and starts another outage.
            _ => self.end_outage(peer, link),
        }
        link.session.retransmit_queue.preallocate();
        // Queued data is sent before the device is set up, which is slow.
        self.advance_link(peer, link, Instant::now());
        self.begin_upgrade(peer, link);
        self.mark_dirty(peer, link);
    }
}

fn get_addresses(peer_addresses: &[ListenAddresses], peer: NodeId) -> &[SocketAddr] {
    peer_addresses.get(peer.0 as usize).map_or(&[], |entry| &entry.addresses)
}
