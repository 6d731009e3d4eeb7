//! The link to one peer: its session, its TCP connection and its optional RDMA channel.

use std::io::{self, IoSliceMut};

use mio::net::TcpStream;

use super::{
    backoff::ReconnectBackoff,
    byte_stream::{StreamState, TcpByteStream},
    direct_read::{DirectRead, find_target},
    frame::{FrameKind, Header},
    outage::Outage,
    reassembler::ReceiveSink,
    session::Session,
    upgrade::Upgrade,
};
use crate::tcp::{self, Precedence};
use wireup_types::{NodeId, TrafficCounters};

/// While the peer may write to a buffer, a read takes this many bytes, so that it finds the header of a write
/// and leaves most of the payload for a [`DirectRead`].
const HEADER_READ_BYTES: usize = 4 << 10;

pub(super) struct TcpConnection {
    pub stream: TcpStream,
    pub precedence: Precedence,
    pub stream_state: StreamState,
    pub direct_read: Option<DirectRead>,
    /// Retransmission waits for the peer's first acknowledgement on this connection.
    pub awaits_resume_ack: bool,
}

#[derive(Default)]
pub(super) struct Link {
    pub session: Session,
    pub connection: Option<TcpConnection>,
    /// It is negotiated over `connection`, and is reset when that closes.
    pub upgrade: Upgrade,
    pub backoff: ReconnectBackoff,
    pub outage: Option<Box<Outage>>,
    /// The highest epoch of any connection with this peer.
    pub epoch: u32,
    /// It stays on TCP, and is excluded from the traffic counters.
    pub is_tcp_only: bool,
    /// Its frames are held until the first RDMA channel is up.
    pub awaits_verbs: bool,
    /// It connects even if it has nothing to send.
    pub connect_requested: bool,
    /// It is in the context's `dirty_links`.
    pub is_dirty: bool,
    /// It has been connected since the last connection attempt, so the next is a reconnection.
    pub was_connected: bool,
}

impl Link {
    /// Transmits on the TCP connection: every frame, or only control frames while verbs are in use.
    pub fn write_tcp(&mut self, traffic: &mut TrafficCounters) -> io::Result<()> {
        let Some(TcpConnection { stream, stream_state, awaits_resume_ack, .. }) =
            &mut self.connection
        else {
            return Ok(());
        };
        let uncounted = &mut TrafficCounters::default();
        let socket = &mut TcpByteStream {
            stream,
            traffic: if self.is_tcp_only { uncounted } else { traffic },
        };
        if self.awaits_verbs || *awaits_resume_ack || self.upgrade.is_active() {
            stream_state.drain(socket)
        } else {
            self.session.transmit(socket, stream_state)
        }
    }

    /// Makes one read. Returns its length, and whether it was short. The payloads of control frames are
    /// appended to `controls`.
    pub fn read_tcp(
        &mut self,
        peer: NodeId,
        mut buffer: &mut [u8],
        sink: &mut ReceiveSink,
        controls: &mut Vec<Vec<u8>>,
    ) -> io::Result<(usize, bool)> {
        let Some(connection) = &mut self.connection else { return Ok((0, true)) };
        let TcpConnection { stream, stream_state, direct_read, awaits_resume_ack, .. } = connection;
        if sink.regions.has_writer(peer) {
            buffer = &mut buffer[..HEADER_READ_BYTES];
        }
        let find_target = |header: &Header| find_target(peer, header, &self.session, &sink.regions);
        if direct_read.is_none() {
            *direct_read = DirectRead::try_start(&mut stream_state.deframer, find_target);
        }
        let direct_len = direct_read.as_ref().map_or(0, DirectRead::unread_len);
        let count = match direct_read {
            Some(direct) => direct.read(stream, find_target(direct.header()), buffer),
            None => tcp::read(stream, &mut [IoSliceMut::new(buffer)]),
        }?;
        let mut deliver = |header: Header, payload: &[u8]| {
            if header.kind == FrameKind::ControlMessage {
                controls.push(payload.to_vec());
                return Ok(());
            }
            self.session.receive(peer, header, payload, sink)?;
            self.backoff.reset_delay();
            *awaits_resume_ack = false;
            Ok(())
        };
        if let Some(direct) = direct_read.take_if(|direct| direct.unread_len() == 0) {
            deliver(direct.header().to_write_complete(), &[])?;
        }
        stream_state.deframer.feed(&buffer[..count.saturating_sub(direct_len)], deliver)?;
        Ok((count, count < direct_len + buffer.len()))
    }

    /// Drops the connection and its queue pair.
    pub fn disconnect(&mut self) {
        self.upgrade.reset(&mut self.session);
        self.connection = None;
        self.session.restart();
    }

    /// Whether a byte stream has accepted every released frame.
    pub fn is_drained(&mut self) -> bool {
        !self.session.retransmit_queue.has_backlog()
            && self
                .connection
                .as_ref()
                .is_none_or(|connection| connection.stream_state.unsent.is_empty())
            && self.upgrade.is_drained()
    }
}
