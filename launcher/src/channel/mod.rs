//! The launch channel: the standard input and output of `wireup node`, on any host.
//!
//! The node first writes its [version line](format_version_line). Only then does it receive a
//! [`NodeSetup`], which contains the job's secret, followed by [`CommandEnvelope`]s. It sends
//! [`EventEnvelope`]s. All three are [frames](wireup_protocol::frame).
//!
//! The ranks' input and output are flow-controlled with credits, so the channel never fills: no
//! command or event waits behind a slow reader, and no intermediate queue needs its own bound.

mod channel_task;
mod child;
mod framing;
mod messages;
mod process;
mod replay;
mod stderr_tail;
mod step;
mod tree;
mod tree_state;
mod watchdog;

#[cfg(test)]
pub use crate::node_errors::ChannelError;
pub use crate::node_errors::{AgentFailure, DaemonFailure, StartError};
pub use crate::output::Stream;
pub use channel_task::CLOSE_TIMEOUT;
pub use framing::{FrameReader, READ_CHUNK_BYTES, format_version_line};
pub use messages::{
    AppSpec, CommandEnvelope, EventEnvelope, EventSender, MachineLoad, NamespaceSpec, NodeCommand,
    NodeEvent, NodeSetup, NodeTarget, OUTPUT_WINDOW_BYTES, ProbeRequest, SharedConfig, StartMode,
    WatchedProcess,
};
pub use process::{ChannelProcess, UnwatchedChild};
pub use replay::{DuplicateFilter, ReplayLog};
pub use step::serve_step_task;
pub use tree::LaunchTree;
pub use watchdog::WatchdogTimer;
