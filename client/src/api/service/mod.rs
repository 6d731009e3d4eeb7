//! The calls that are neither part of the modex nor collectives.

mod control;
mod credential;
mod directory;
mod log;
mod monitor;
mod query;
mod request;
mod spawn;
mod tool;
mod traffic;
mod upcall;

pub use monitor::HeartbeatMonitor;
pub use query::{Query, query_library};
pub use spawn::App;
pub use tool::ToolClient;
