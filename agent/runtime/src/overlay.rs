//! Encodes and decodes the messages on the links to other agents and to the failure detector.

use std::io;

use bytes::Bytes;
use wireup_agent_core::Input;
use wireup_protocol::{frame, heartbeat::HeartbeatMessage, host::AgentConfig, peer::PeerMessage};
use wireup_transport::Links;
use wireup_types::{ListenAddresses, NodeId, encoding};

use crate::error::{ErrorContext, Result, RuntimeError};

pub(crate) struct Overlay {
    pub links: Links,
    /// The failure detector's ID follows those of the nodes.
    detector: NodeId,
    forwarded_bytes: usize,
    header: Vec<u8>,
}

impl Overlay {
    pub fn open(config: &AgentConfig) -> Result<Self> {
        let links = match config.hostnames.len() {
            1 => Links::without_peers()?,
            _ => Links::open(config.node, config.links.clone())?,
        };
        let detector = NodeId(config.hostnames.len() as u32);
        Ok(Self { links, detector, forwarded_bytes: 0, header: Vec::new() })
    }

    pub fn set_peers(&mut self, nodes: &[ListenAddresses], detector: Option<&ListenAddresses>) {
        self.links.set_peers(nodes.iter().chain(detector).cloned().collect());
        if detector.is_some() {
            self.links.set_tcp_only(self.detector);
        }
    }

    /// The size of all messages to other agents so far, except those of collectives. The agreement
    /// already keeps a rank from sending those faster than they are delivered.
    pub fn forwarded_bytes(&self) -> usize {
        self.forwarded_bytes
    }

    pub fn send_to_peer(&mut self, node: NodeId, message: PeerMessage) -> Result<()> {
        let (is_lazy, is_collective) =
            (message.is_lazy(), matches!(message, PeerMessage::Collective(_)));
        self.header.clear();
        let payloads = message.encode(&mut self.header);
        let size_bytes = self.header.len() + payloads.iter().map(Bytes::len).sum::<usize>();
        if size_bytes > frame::MAX_LEN {
            return Err(RuntimeError::MessageTooLong);
        }
        self.forwarded_bytes += if is_collective { 0 } else { size_bytes };
        match is_lazy {
            true => self.links.send_lazily(node, &self.header),
            false => self.links.send_parts(node, &self.header, &payloads),
        }
        Ok(())
    }

    pub fn send_to_detector(&mut self, message: &HeartbeatMessage) {
        self.header.clear();
        encoding::append(message, &mut self.header);
        self.links.send(self.detector, &self.header);
    }

    pub fn decode_message(&self, sender: NodeId, bytes: &Bytes) -> Result<Input> {
        if sender == self.detector {
            let message = frame::decode(bytes).context("decode a message of the launcher")?;
            return Ok(Input::DetectorMessage(message));
        }
        let message = PeerMessage::decode(bytes).ok_or(io::ErrorKind::InvalidData);
        Ok(Input::PeerMessage(sender, message.context("decode a message of another agent")?))
    }
}
