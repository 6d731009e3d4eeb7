//! The messages that two nodes exchange over TCP to set up queue pairs.

use std::io;

use serde::{Deserialize, Serialize};

use super::{
    frame::{FrameKind, protocol_error},
    link::Link,
};
use crate::verbs::{Endpoint, FailureStage, PortOffer, PortPair};

/// The node with the lower ID, the *initiator*, numbers the rails of one TCP connection.
#[derive(Serialize, Deserialize)]
pub(super) enum ControlMessage {
    /// The sender's ports, or why it has none. This replaces any earlier list.
    Ports(Result<Vec<PortOffer>, String>),
    /// The sender has created a queue pair for a rail.
    Offer { rail_id: u32, ports: PortPair, endpoint: Endpoint },
    /// The sender's queue pair can receive.
    Ready { rail_id: u32 },
    /// The sender has destroyed its queue pair.
    Close { rail_id: u32, stage: FailureStage, reason: String },
    /// The sender has a large block to send, and asks the initiator for every rail.
    Stripe,
    /// The initiator has tried every pair of ports in vain.
    NoPath(String),
    /// The sender is configured to keep this link on TCP.
    Declined,
}

impl ControlMessage {
    pub fn parse(payload: &[u8]) -> io::Result<Self> {
        postcard::from_bytes(payload).map_err(|_| protocol_error("a malformed control frame"))
    }

    pub fn send(&self, link: &mut Link) {
        if let Some(connection) = &mut link.connection {
            let payload = postcard::to_vec(self).expect("plain data always serializes");
            connection.stream_state.queue_unsequenced(FrameKind::ControlMessage, 0, &payload);
        }
    }
}
