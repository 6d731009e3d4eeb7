//! Operating-system services that several crates need: Unix sockets, peer credentials, fork handlers
//! and diagnostics.

pub mod allocator;
mod cleanup;
mod connection_limiter;
mod diagnostics;
mod fork;
pub mod install_paths;
pub mod logging;
pub mod rank_environment;
mod rlimit;
mod socket;
pub mod thread_sanitizer;
mod threads;

pub use cleanup::remove_path;
pub use connection_limiter::ConnectionLimiter;
pub use diagnostics::{print_diagnostic, report_value_limit};
pub use fork::{ForkHandler, LivenessSocket};
pub use rlimit::{OUT_OF_MEMORY_REMEDY, reset_oom_exemption, suggest_remedy};
pub use socket::{
    PeerCredentials, receive_with_descriptors, send_some_with_descriptors, send_with_descriptors,
};
pub use threads::count_threads;
