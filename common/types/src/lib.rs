//! The types that every other crate shares: PMIx values, statuses and keys, process IDs, member sets
//! and limits. This crate performs no I/O.

mod cleanup;
pub mod encoding;
mod id_map;
mod job;
pub mod limits;
mod link;
mod members;
mod pmix;
pub mod rank_list;
mod remote_buffer;
mod running_clock;

pub use cleanup::CleanupEntry;
pub use id_map::IdMap;
pub use job::{JobId, JobInfo, JobSpec, ProcId, ProcMap, RankCounts};
pub use link::{
    LinkSettings, ListenAddresses, NodeId, PathSettings, Secret, TrafficCounters, Transport,
};
pub use members::{Members, MembersBuilder};
pub use pmix::*;
pub use remote_buffer::{MAX_RAILS, RegionId, RemoteBuffer, RemoteKeys, RemoteMemory};
pub use running_clock::RunningClock;
