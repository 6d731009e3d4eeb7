//! This node's part in each collective.
//!
//! A collective opens here when its first local member calls, or when another node announces it.
//! When every local member has called or is known to be absent, the node votes in the agreement of
//! [`Engine`]. The decision becomes the result that all local members get.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `table` | All collectives of the node: opens them, votes, and drives the engine. |
//! | `local` | One collective's local members. |
//! | `call_queue` | The calls whose collective cannot be opened yet. |
//! | `timed_out` | The collectives that have ended and still await late members. |
//! | `modex` | The committed values that a collective sends and receives. |
//! | `deliveries` | The versions of those values that other nodes have. |
//! | `result` | Converts a decision into a result. |
//!
//! [`Engine`]: wireup_collectives::Engine

mod call_queue;
mod deliveries;
mod local;
mod modex;
mod result;
mod table;
mod timed_out;

pub(crate) use local::Caller;
pub(crate) use table::{CollectiveTable, Dependencies, EngineEvent, select_algorithm};
