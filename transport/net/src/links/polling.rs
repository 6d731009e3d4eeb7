//! One iteration of the event loop: timers, completions and socket events.

use std::{
    io,
    time::{Duration, Instant},
};

use mio::{Interest, Token};
use tracing::{debug, info};

use super::{Links, PollSource, context::READ_WRITE};
use crate::{
    LinkError,
    tcp::{HandshakeResult, HandshakeTable},
};
use wireup_types::NodeId;

/// The limits on reads and accepts keep one busy socket from starving the others.
const READ_BYTES_PER_ROUND: usize = 1 << 20;
const ACCEPTS_PER_ROUND: usize = 32;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// While all traffic uses verbs, a busy poll calls `epoll_wait` only this often.
const SOCKET_POLL_INTERVAL: Duration = Duration::from_micros(200);
/// All traffic counts as using verbs once the job's sockets have been idle for this long.
const SOCKET_IDLE_THRESHOLD: Duration = Duration::from_millis(10);
/// An iteration that delivers an event defers `epoll_wait`, at most this many times in a row.
const MAX_DEFERRED_SOCKET_POLLS: u8 = 16;

impl Links {
    /// Flushes, runs one iteration of I/O and timers, and appends the caller's ready tokens to
    /// `caller_tokens`. They are edge-triggered.
    ///
    /// It sleeps for at most `timeout` (`None` is no limit), does not sleep while events are
    /// queued, and may return early with nothing to report. `Some(Duration::ZERO)` is for busy
    /// polling. An error is fatal.
    pub fn poll(
        &mut self,
        timeout: Option<Duration>,
        caller_tokens: &mut Vec<Token>,
    ) -> Result<(), LinkError> {
        self.flush();
        let now = Instant::now();
        if self.context.next_timeout.is_some_and(|next_timeout| next_timeout <= now) {
            self.run_timers(now);
        }
        let busy = timeout == Some(Duration::ZERO);
        if !busy {
            self.arm_devices();
        }
        let has_failed_channels = self.poll_completions();
        if !(busy && self.has_channels() && self.can_skip_socket_poll(now)) {
            let idle = !has_failed_channels
                && self.context.sink.events.is_empty()
                && self.context.dirty_links.is_empty()
                && self.context.fatal_error.is_none();
            let until_timeout = self
                .context
                .next_timeout
                .map(|next_timeout| next_timeout.saturating_duration_since(now));
            let limit = timeout.into_iter().chain(until_timeout).min();
            self.poll_sockets(if idle { limit } else { Some(Duration::ZERO) }, now, caller_tokens)?;
        }
        self.context.fatal_error.take().map_or(Ok(()), Err)
    }

    /// Notes that a socket of the caller carries traffic, so that busy polling does not skip it.
    pub fn record_socket_activity(&mut self, now: Instant) {
        (self.last_socket_event, self.next_socket_poll) = (now, now);
    }

    fn can_skip_socket_poll(&mut self, now: Instant) -> bool {
        if now < self.next_socket_poll {
            return true;
        }
        let is_deferred =
            self.has_event() && self.deferred_socket_polls < MAX_DEFERRED_SOCKET_POLLS;
        self.deferred_socket_polls = if is_deferred { self.deferred_socket_polls + 1 } else { 0 };
        is_deferred
    }

    fn poll_sockets(
        &mut self,
        limit: Option<Duration>,
        now: Instant,
        caller_tokens: &mut Vec<Token>,
    ) -> io::Result<()> {
        let mut ready = self.ready.take().unwrap_or_else(|| mio::Events::with_capacity(256));
        match self.context.poll.poll(&mut ready, limit) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => ready.clear(),
            other => other?,
        }
        if !ready.is_empty() {
            // A peer's final messages over verbs must be delivered before its TCP close is handled.
            self.poll_completions();
        }
        for event in &ready {
            match PollSource::from_token(event.token()) {
                None => caller_tokens.push(event.token()),
                Some(PollSource::Listener) => self.accept_connections(),
                Some(PollSource::Handshake(id)) => self.advance_handshake(id),
                Some(PollSource::Link(peer)) => self.handle_socket_event(peer, event),
                Some(PollSource::CompletionChannel(slot)) => self.handle_completion_event(slot),
                Some(PollSource::Workers) => self.handle_work_results(),
                Some(PollSource::AsyncEvents) => self.handle_async_events(),
            }
        }
        self.ready = Some(ready);
        // This follows the socket events, which distinguish a failed queue pair from a peer that
        // has exited.
        self.recover_failed_channels();
        if now.saturating_duration_since(self.last_socket_event) > SOCKET_IDLE_THRESHOLD {
            self.next_socket_poll = now + SOCKET_POLL_INTERVAL;
        }
        Ok(())
    }

    fn run_timers(&mut self, now: Instant) {
        self.context.next_timeout = self.context.handshakes.expire(now);
        if std::mem::take(&mut self.accept_stalled) {
            self.accept_connections();
        }
        self.run_rdma_timers(now);
        for (&peer, link) in &mut self.links {
            self.context.advance_link(peer, link, now);
        }
    }

    fn accept_connections(&mut self) {
        let now = Instant::now();
        self.context.schedule_timeout(Some(HandshakeTable::deadline(now)));
        if let Err(cause) = self.accept_batch() {
            let text = format!("cannot accept a connection: {cause}; see `ulimit -n`");
            self.context.notify_once("accept", text);
            self.context.schedule_timeout(Some(now + ACCEPT_RETRY_DELAY));
            self.accept_stalled = true;
        }
    }

    fn accept_batch(&mut self) -> io::Result<()> {
        for _ in 0..ACCEPTS_PER_ROUND {
            let (Some(listener), context) = (&self.listener, &mut self.context) else {
                return Ok(());
            };
            match context.handshakes.open_or_evict(|| listener.socket.accept()) {
                // A peer whose connection is dropped here reconnects.
                Ok((stream, peer_address)) if listener.is_allowed_interface(&stream) => {
                    if let Ok(id) =
                        context.handshakes.accept(context.poll.registry(), stream, peer_address)
                    {
                        self.advance_handshake(id);
                    }
                }
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        // Reregistering raises a new edge-triggered event for the remaining connections.
        let (registry, token) = (self.context.poll.registry(), PollSource::Listener.into());
        (self.listener.iter_mut()).try_for_each(|listener| {
            registry.reregister(&mut listener.socket, token, Interest::READABLE)
        })
    }

    fn advance_handshake(&mut self, id: usize) {
        let me = self.context.me;
        let is_allowed_peer = |peer| peer != me && !self.removed_peers.contains(&peer);
        match self.context.handshakes.advance(id, is_allowed_peer) {
            Some(HandshakeResult::Connected(connection)) => {
                self.with_link(connection.peer, |context, link| {
                    context.adopt_connection(link, connection)
                });
            }
            Some(HandshakeResult::ConnectFailed { peer, address, cause }) => {
                if cause.kind() == io::ErrorKind::Unsupported {
                    self.context.notify_once(
                        "version",
                        format!("rejected the connection to {address}: {cause}"),
                    );
                }
                self.with_link(peer, |_, link| {
                    link.outage
                        .iter_mut()
                        .for_each(|outage| outage.record_failure(address, &cause));
                });
            }
            None => {}
        }
    }

    fn handle_socket_event(&mut self, peer: NodeId, event: &mio::event::Event) {
        let (Some(link), context) = (self.links.get_mut(&peer), &mut self.context) else { return };
        context.mark_dirty(peer, link);
        let closing = event.is_read_closed() || event.is_error();
        if !event.is_readable() && !closing {
            return;
        }
        let now = Instant::now();
        if !link.is_tcp_only {
            self.last_socket_event = now;
        }
        let mut read = || {
            let (mut controls, mut total_bytes) = (Vec::new(), 0);
            while total_bytes < READ_BYTES_PER_ROUND {
                let (count, is_short) =
                    link.read_tcp(peer, &mut self.buffer, &mut context.sink, &mut controls)?;
                for control in controls.drain(..) {
                    context.handle_control(peer, link, &control)?;
                }
                // A short read has drained the socket. Only a pending end of stream would raise no
                // further event.
                if count == 0 || is_short && !closing {
                    return Ok(());
                }
                total_bytes += count;
            }
            let Some(connection) = &mut link.connection else { return Ok(()) };
            context.poll.registry().reregister(&mut connection.stream, event.token(), READ_WRITE)
        };
        if let Err(cause) = read() {
            match cause.kind() {
                // A new connection would only retransmit the same message.
                io::ErrorKind::OutOfMemory => context.fatal_error = Some(LinkError::Memory(peer)),
                io::ErrorKind::InvalidData => {
                    let text = format!("dropped the connection to node {}: {cause}", peer.0);
                    context.notify_once("frames", text);
                }
                _ => {}
            }
            // A peer that exits closes its end, which is an outage only if data is queued later.
            match cause.kind() {
                io::ErrorKind::UnexpectedEof => {
                    debug!(peer = peer.0, "the peer has closed the link")
                }
                _ => info!(peer = peer.0, %cause, "link down"),
            }
            context.record_connection_error(link, &cause, now);
            link.disconnect();
        }
    }
}
