//! Reliable, ordered links between nodes, over TCP and verbs. Independent of PMIx.

mod links;
mod poll_source;
mod tcp;
pub mod verbs;

pub use links::{LinkError, LinkEvent, Links};
pub use tcp::{max_unauthenticated_descriptors, open_listener};
