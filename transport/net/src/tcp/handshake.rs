//! The exchange of [handshake messages](super::handshake_message) on one connection, in either
//! role.

use std::io::{self, IoSlice, IoSliceMut};

use mio::net::TcpStream;
use zerocopy::{FromZeros, IntoBytes};

use super::handshake_message::{HandshakeMessage, Preamble, Tag};
use wireup_types::{NodeId, Secret};

/// Orders the connections between two nodes, so that both keep the same one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Precedence {
    /// Higher than the epoch of any connection that the initiator knew of.
    pub epoch: u32,
    initiator: NodeId,
}

enum Stage {
    Connecting(HandshakeMessage),
    AwaitingResponse(HandshakeMessage),
    AwaitingRequest,
    AwaitingProof { response: HandshakeMessage },
}

pub(super) struct Handshake {
    pub stream: TcpStream,
    stage: Stage,
    receive_buffer: HandshakeMessage,
    received_len: usize,
}

impl Handshake {
    /// `request` is the initiator's first message, and `None` for the listener.
    pub fn new(stream: TcpStream, request: Option<HandshakeMessage>) -> Self {
        let stage = request.map_or(Stage::AwaitingRequest, Stage::Connecting);
        Self { stream, stage, receive_buffer: HandshakeMessage::new_zeroed(), received_len: 0 }
    }

    /// Whether this is an incoming connection that has not yet sent a valid request.
    pub fn is_unauthenticated(&self) -> bool {
        matches!(self.stage, Stage::AwaitingRequest)
    }

    /// Performs all possible steps, and returns the peer once it is authenticated. `is_fresh` is
    /// called once for a request with a valid tag, to reject replays.
    pub fn advance(
        &mut self,
        me: NodeId,
        secret: &Secret,
        is_allowed_peer: impl Fn(NodeId) -> bool,
        mut is_fresh: impl FnMut(&HandshakeMessage) -> bool,
    ) -> io::Result<Option<(NodeId, Precedence)>> {
        match self.stage {
            Stage::Connecting(request) => {
                if !self.try_send(request.as_bytes())? {
                    return Ok(None);
                }
                self.stage = Stage::AwaitingResponse(request);
            }
            Stage::AwaitingResponse(request) => {
                let Some(response) = self.receive_message()? else { return Ok(None) };
                response.verify(secret, me, Some(&request))?;
                self.send(response.compute_proof(secret).as_bytes())?;
                let precedence = Precedence { epoch: request.epoch(), initiator: me };
                return Ok(Some((request.receiver(), precedence)));
            }
            Stage::AwaitingRequest => {
                let received = self.receive_message();
                if received.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Unsupported)
                {
                    self.send(Preamble::LOCAL.as_bytes())?;
                }
                let Some(request) = received? else { return Ok(None) };
                request.verify(secret, me, None)?;
                if !is_allowed_peer(request.sender()) || !is_fresh(&request) {
                    return Err(io::ErrorKind::PermissionDenied.into());
                }
                let response = request.create_response(secret)?;
                self.send(response.as_bytes())?;
                self.stage = Stage::AwaitingProof { response };
            }
            Stage::AwaitingProof { response } => {
                let Some(proof) = self.receive(size_of::<Tag>())? else { return Ok(None) };
                let peer = response.receiver();
                if response.compute_proof(secret) != *proof || !is_allowed_peer(peer) {
                    return Err(io::ErrorKind::PermissionDenied.into());
                }
                return Ok(Some((peer, Precedence { epoch: response.epoch(), initiator: peer })));
            }
        }
        // Data that the peer sent early has already raised its edge-triggered event.
        self.advance(me, secret, is_allowed_peer, is_fresh)
    }

    /// Returns false if the socket is still connecting. Once connected, its send buffer holds a
    /// whole handshake.
    fn try_send(&self, bytes: &[u8]) -> io::Result<bool> {
        match super::write(&self.stream, &[IoSlice::new(bytes)])? {
            0 => Ok(false),
            written if written == bytes.len() => Ok(true),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        self.try_send(bytes)?.then_some(()).ok_or(io::ErrorKind::WriteZero.into())
    }

    /// Accumulates exactly `len` bytes, since the bytes that follow belong to the link.
    fn receive(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        let buffer = &mut self.receive_buffer.as_mut_bytes()[..len];
        while self.received_len < len {
            match super::read(
                &self.stream,
                &mut [IoSliceMut::new(&mut buffer[self.received_len..])],
            )? {
                0 => return Ok(None),
                count => self.received_len += count,
            }
        }
        Ok(Some(buffer))
    }

    fn receive_message(&mut self) -> io::Result<Option<HandshakeMessage>> {
        let is_complete = self.receive(size_of::<HandshakeMessage>()).map(|bytes| bytes.is_some());
        // A peer of another version sends its preamble and closes. Report the version mismatch
        // rather than the end of stream.
        Preamble::check(&self.receive_buffer.as_bytes()[..self.received_len])?;
        Ok(is_complete?.then(|| {
            self.received_len = 0;
            self.receive_buffer
        }))
    }
}
