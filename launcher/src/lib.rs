//! Starts a job and runs it to completion: host lists, placement, remote start, input and output
//! forwarding, signals and failure detection.
//!
//! ```text
//! launcher ── launch channel ── supervisor ── node daemon ─┬─ agent
//!                                                          ├─ ranks
//!                                                          └─ launch channels to more nodes
//! ```
//!
//! [`JobRequest::place`] maps ranks to [`hosts`], and [`launch`] runs them. On each node it starts
//! the `wireup` executable again, which calls [`serve_node`].
//!
//! The launcher's decisions are made by two state machines with no I/O, clock or thread: the
//! `JobController` in `controller`, and the [failure detector](wireup_protocol::failure_detector).
//! `driver` connects them to the console, signals, tools and the network.

mod app;
mod channel;
mod controller;
mod driver;
mod environment;
mod error;
mod format;
pub mod hosts;
mod inherited_state;
pub mod library;
mod node;
mod node_errors;
mod open_mpi_parameters;
mod output;
mod pipe;
mod placement;
mod plan;
mod process;
mod remote;
mod rlimit;
pub mod text_file;

pub use app::{AppContext, Binding};
pub use channel::serve_step_task;
pub use driver::{LaunchError, ProbeSettings, launch};
pub use error::{ErrorContext, SystemError, suggest_remedy};
pub use format::format_count;
pub use inherited_state::{leave_enclosing_job, reset_signals};
pub use node::{AgentMain, serve_node};
pub use open_mpi_parameters::list_open_mpi_files;
pub use output::{InvalidPattern, OutputFormat, OutputOptions, Pattern};
pub use placement::{
    AppRequirements, HostProbe, JobRequest, MapBy, Mapping, MappingDefaults, MappingOptions,
    OptionError, Placement, PlacementError, RankBy, RankfileError, TopologySource, find_variable,
};
pub use plan::LaunchPlan;
pub use remote::{LaunchAgent, LaunchAgentKind, NODE_SUBCOMMAND, STEP_SUBCOMMAND};
pub use rlimit::install_rlimit_handlers;
