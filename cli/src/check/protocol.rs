//! The messages and results of `wireup check`.

use serde::{Deserialize, Serialize};
use wireup_transport::Links;
use wireup_types::{ListenAddresses, NodeId, encoding};

pub const COORDINATOR: NodeId = NodeId(0);
/// Holds the link settings and the coordinator's addresses, as JSON.
pub const SETUP_VARIABLE: &str = "WIREUP_CHECK_SETUP";

/// Returns the node ID of the host with this rank.
pub fn to_node(rank: usize) -> NodeId {
    NodeId(rank as u32 + 1)
}

/// What the launcher and the ranks tell the coordinator without a link: each is a line of JSON on the
/// job's standard output.
#[derive(Serialize, Deserialize)]
pub enum JobEvent {
    /// The name of each rank's host.
    Hosts(Vec<String>),
    /// The launcher cannot start, or has lost, the host with this name, for this reason.
    HostLost(String, String),
    /// The rank with this index cannot reach the coordinator, for this reason.
    Isolated(usize, String),
}

impl JobEvent {
    pub fn print(&self) {
        let line = serde_json::to_string(self).expect("plain data always serializes") + "\n";
        // The coordinator has exited if this fails.
        let _ = std::io::Write::write_all(&mut std::io::stdout(), line.as_bytes());
    }
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Register {
        addresses: ListenAddresses,
        host: HostReport,
    },
    /// Tells a host to measure its link to this host.
    Measure(usize, ListenAddresses),
    Report(LinkReport),
    /// Asks for a response with this many bytes of padding.
    Request(usize),
    Response,
    /// Asks for the MTU of the route to these addresses.
    MtuRequest(ListenAddresses),
    MtuResponse(Option<u32>),
    Exit,
}

impl Message {
    /// Sends the message, followed by `padding_bytes` that the receiver ignores.
    pub fn send(&self, links: &mut Links, peer: NodeId, padding_bytes: usize) {
        let mut bytes = Vec::new();
        encoding::append(self, &mut bytes);
        let padding = [vec![0; padding_bytes].into()];
        links.send_parts(
            peer,
            &[&(bytes.len() as u32).to_le_bytes(), &bytes[..]].concat(),
            &padding,
        );
    }

    pub fn parse(bytes: &[u8]) -> std::io::Result<Self> {
        let body = bytes
            .split_first_chunk()
            .and_then(|(len, rest)| rest.get(..u32::from_le_bytes(*len) as usize));
        wireup_protocol::frame::decode(body.unwrap_or_default())
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HostReport {
    pub name: String,
    pub version: String,
    pub kernel: String,
    /// `None` if it is unlimited.
    pub memlock_bytes: Option<u64>,
    /// The ports that a job with the same flags would use, the best first.
    pub verbs_ports: Vec<VerbsPort>,
    pub verbs_problems: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VerbsPort {
    pub name: String,
    /// Zero if it is unknown.
    pub mbit_per_s: u32,
    pub mtu: u32,
}

/// A measurement is `None` if it timed out or was not reached.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LinkReport {
    /// Indices of the two hosts. The other arrays have the same order.
    pub hosts: [usize; 2],
    /// The MTU of each host's route to the other.
    pub mtu: [Option<u32>; 2],
    pub round_trip_us: Option<f64>,
    /// The bandwidth from each host to the other.
    pub mbit_per_s: [Option<f64>; 2],
    pub uses_verbs: bool,
    /// Why the link is unreachable or uses TCP, if the transport has said so.
    pub notice: Option<String>,
}

impl LinkReport {
    /// The bandwidth of the slower direction.
    pub fn get_bandwidth(&self) -> Option<f64> {
        Some(self.mbit_per_s[0]?.min(self.mbit_per_s[1]?))
    }
}

#[derive(Default, Serialize)]
pub struct Survey {
    pub hosts: Vec<HostReport>,
    pub links: Vec<LinkReport>,
    /// The name of each host that could not be tested, or not to the end, and the reason.
    pub failures: Vec<(String, String)>,
}
