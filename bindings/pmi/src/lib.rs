//! The PMI-1 and PMI-2 wire protocols of MPICH, its derivatives and Slurm, with no I/O, clock or
//! thread.
//!
//! The agent reads each rank's socket itself, and a [`Session`] translates the rank's commands into
//! the requests that a PMIx client would send. The rank therefore has the same store, collectives
//! and failure handling: a barrier is a fence that collects data, and a rank that exits between
//! `init` and `finalize` has failed.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `decoder` | Splits the byte stream into requests. |
//! | `request`, `reply` | The syntax of the two versions. |
//! | `session` | Executes one rank's commands. |
//! | `node` | What the sessions of a node share: lookups in the store, and node attributes. |
//! | `mapping`, `spawn`, `cleanup` | The process mapping, spawn, and MPICH's shared-memory files. |

#![forbid(unsafe_code)]

mod cleanup;
mod decoder;
mod error;
mod mapping;
mod node;
mod reply;
mod request;
mod session;
mod spawn;

pub use error::SessionError;
pub use mapping::ProcessMapping;
pub use node::NodeState;
pub use reply::MAX_VALUE_BYTES;
pub use session::{Session, Step};
