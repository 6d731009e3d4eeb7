//! The messages that wireup processes exchange, and the layouts of their shared memory. Each
//! module's comment is the specification of its format.

pub mod client;
pub mod collective;
pub mod deadlock;
pub mod deadlock_detector;
pub mod failure_detector;
pub mod frame;
mod group_formation;
pub mod handshake;
pub mod heartbeat;
pub mod host;
pub mod membership;
pub mod peer;
pub mod pending_collective;
pub mod segments;
pub mod sequence_numbers;
pub mod service;
pub mod spawn;
mod status;
pub mod store;
pub mod tool;
pub mod upcall;
pub mod watchdog;

pub use handshake::{VERSION, VersionMismatch, check_version};
