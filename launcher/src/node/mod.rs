//! `wireup node`, which the launcher starts on each node.
//!
//! It consists of two processes. The node [`daemon`] is the agent's host and the ranks' parent. Its
//! own parent, the [`supervisor`], only waits. Each adopts orphans, and cleans up if the other dies.

mod agent;
mod agent_socket;
mod binding;
mod daemon;
mod fork;
mod iof;
mod local;
mod mpirun_variables;
mod namespace;
mod pmi;
mod probe;
mod program;
mod ranks;
mod reattach;
mod relay;
mod session_dirs;
mod stacks;
mod start_queue;
mod stopped_ranks;
mod supervisor;
mod uplink;

pub use fork::AgentMain;
pub use local::fork_local_node;
pub use stacks::COLLECTION_TIMEOUT;
pub use supervisor::serve_node;
