//! Tool support: each host runs a [`ToolServer`], to which a [`Tool`] attaches.
//!
//! The messages are those of [`wireup_protocol::tool`].

mod child_launcher;
mod server;
mod tool;

pub use child_launcher::{find_debugger, parse_launcher_name, start_launcher, wait_for_launcher};
pub use server::{ToolBackend, ToolCredentials, ToolServer};
pub use tool::{Address, Tool};

/// The name of a tool server's socket is this prefix, the process ID and a random suffix.
const PREFIX: &str = "wireup-tools-";

/// The time that a host has to respond to a request.
pub const REQUEST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
/// The time that a host has to respond to a [command](wireup_protocol::tool::ToolCommand).
pub const COMMAND_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
