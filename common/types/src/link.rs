//! The settings, addresses and counters of the links between nodes.

use std::{fmt, io, net::SocketAddr, ops::RangeInclusive, time::Duration};

use serde::{Deserialize, Serialize};

/// Identifies a link endpoint: a node's agent, or the launcher. IDs start at zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);

impl NodeId {
    /// The number of bits that a node ID may use.
    pub const BITS: u32 = 20;
}

/// The transport that carries messages between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// Start each link on TCP, and migrate it to verbs if verbs works between its endpoints.
    #[default]
    Auto,
    /// Wait for a verbs connection, or fail and report the cause.
    Verbs,
    /// Use only TCP.
    Tcp,
}

/// The key that authenticates a process on one job's links.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

impl Secret {
    /// Generates a secret from the kernel's random number generator.
    pub fn generate() -> io::Result<Self> {
        let mut key = [0; 32];
        getrandom::fill(&mut key)?;
        Ok(Self(key))
    }

    /// Returns the key material.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Appends a message authentication code to `message`. The code is valid only for `purpose`.
    pub fn sign(&self, purpose: &str, mut message: Vec<u8>) -> Vec<u8> {
        message.extend(self.compute_tag(purpose, &message).as_bytes());
        message
    }

    /// Returns the message in `signed`, if [`sign`](Self::sign) produced it with this secret and
    /// `purpose`.
    pub fn verify<'a>(&self, purpose: &str, signed: &'a [u8]) -> Option<&'a [u8]> {
        let (message, tag) = signed.split_last_chunk::<{ blake3::OUT_LEN }>()?;
        // A `Hash` compares in constant time.
        (self.compute_tag(purpose, message) == *tag).then_some(message)
    }

    fn compute_tag(&self, purpose: &str, message: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&blake3::derive_key(purpose, &self.0), message)
    }
}

impl From<[u8; 32]> for Secret {
    fn from(key: [u8; 32]) -> Self {
        Self(key)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The parameters of a queue pair's path. `None` selects the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathSettings {
    /// The InfiniBand service level, or the Ethernet priority.
    pub service_level: Option<u8>,
    /// The traffic class in the global route header or IP header.
    pub traffic_class: Option<u8>,
    /// How long a device retransmits a packet before the queue pair fails.
    pub retry_time: Option<Duration>,
}

/// The settings of a job's links.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkSettings {
    /// Proves that a peer belongs to the job.
    pub secret: Secret,
    /// The transport that carries the messages.
    pub transport: Transport,
    /// Whether to listen only on the loopback interface, because the whole job runs on one machine.
    pub loopback_only: bool,
    /// The network interfaces that TCP may use. An empty list allows all interfaces.
    pub interfaces: Vec<String>,
    /// The range of TCP ports from which to choose the listening port.
    pub ports: Option<RangeInclusive<u16>>,
    /// The verbs devices to use. An empty list allows all devices.
    pub devices: Vec<String>,
    /// The port number on the verbs device.
    pub device_port: Option<u8>,
    /// The index into the port's GID table.
    pub gid_index: Option<u8>,
    /// The parameters of each queue pair's path.
    pub path: PathSettings,
    /// How long a link may stay down before it is reported as unreachable.
    pub link_timeout: Duration,
}

impl LinkSettings {
    /// Returns the default settings for a job on one machine.
    pub fn loopback(secret: Secret) -> Self {
        Self {
            secret,
            transport: Transport::Auto,
            loopback_only: true,
            interfaces: Vec::new(),
            ports: None,
            devices: Vec::new(),
            device_port: None,
            gid_index: None,
            path: PathSettings::default(),
            link_timeout: Duration::from_secs(10),
        }
    }
}

/// The addresses on which a link endpoint listens.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ListenAddresses {
    /// The endpoint's TCP addresses. A peer may be able to reach only some of them.
    pub addresses: Vec<SocketAddr>,
}

/// The traffic that a link endpoint has sent so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrafficCounters {
    /// Messages sent over TCP, excluding messages that were piggybacked on another message.
    pub tcp_messages: u64,
    /// Bytes sent over TCP.
    pub tcp_bytes: u64,
    /// Work requests posted to queue pairs.
    pub verbs_requests: u64,
    /// Bytes written into peers' message rings.
    pub verbs_bytes: u64,
    /// Bytes written directly into peers' registered buffers, without a copy.
    pub verbs_remote_write_bytes: u64,
}
