//! Failures that no link can recover from.

use std::{io, ops::RangeInclusive};

use wireup_types::NodeId;

/// Why this node cannot take part in the job.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The poll set failed.
    #[error("cannot poll the network: {}", format_cause(.0))]
    Poll(#[from] io::Error),
    /// The listening socket cannot be created.
    #[error("cannot listen for TCP connections: {}", format_cause(.0))]
    Listen(io::Error),
    /// None of the allowed ports can be used.
    #[error(
        "cannot listen on any TCP port from {} to {}: {}; allow a wider range",
        ports.start(), ports.end(), format_cause(.cause)
    )]
    Ports {
        /// The ports that were allowed.
        ports: RangeInclusive<u16>,
        /// The error for the last port.
        cause: io::Error,
    },
    /// None of the allowed interfaces has an address.
    #[error(
        "no network interface named {} has an address; choose from {}",
        requested.join(" or "), available.join(", ")
    )]
    Interfaces {
        /// The interfaces that were allowed.
        requested: Vec<String>,
        /// The interfaces that have an address.
        available: Vec<String>,
    },
    /// A peer's message does not fit in memory.
    #[error("out of memory for a message from node {}; see `ulimit -v`", .0.0)]
    Memory(NodeId),
    /// [`Transport::Verbs`](wireup_types::Transport::Verbs) is set and verbs cannot be used.
    #[error("cannot use verbs: {0}; `--transport auto` would fall back to TCP")]
    Verbs(String),
}

/// Formats `cause`, followed by the limit to raise if it reports a resource limit.
fn format_cause(cause: &io::Error) -> String {
    match rustix::io::Errno::from_io_error(cause).and_then(wireup_sys::suggest_remedy) {
        Some(remedy) => format!("{cause}; {remedy}"),
        None => cause.to_string(),
    }
}
