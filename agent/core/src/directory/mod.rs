//! The directory behind `PMIx_Publish`, `PMIx_Lookup` and `PMIx_Unpublish`.
//!
//! The lowest live node is the primary. It serializes all calls, so that a key is unique and a
//! `PMIX_PERSIST_FIRST_READ` value is read once. Every node keeps a replica of what its own ranks
//! have published. When the primary is lost, each node sends its replica and its pending calls to
//! the next primary, which serves calls once it has the replicas of all live nodes.

mod primary;
mod replica;
mod table;

pub(crate) use primary::DirectoryPrimary;
pub(crate) use replica::DirectoryReplica;
