//! A node's protocol logic, as a state machine without I/O, clock or thread.
//!
//! [`Agent`] is the entry point, and its comment says how to drive it. `agent/runtime` drives it with
//! sockets and shared memory, and `tests/simulator` with queues and a virtual clock.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `agent` | Dispatches each input to the protocols below. It is the only module that knows them all. |
//! | `collective` | Fence, construct, invite, destruct and connect: gathers local members, votes, returns results. |
//! | `bootstrap` | Constructs whose callers know the group's name but not its members. |
//! | `dmodex` | Direct modex: fetches a value from its owner's node. |
//! | `directory` | Publish, lookup and unpublish, with fail-over. |
//! | `liveness`, `group_absences` | Which processes have terminated, or are out of a group. |
//! | `expiry` | When all nodes drop a namespace that has ended. |
//! | `events` | Delivers events to local ranks. |
//! | `status` | Queries the processes, groups and collectives of all nodes. |
//! | `activity` | Whether the node is idle, for deadlock detection. |
//! | `lease` | Heartbeats to the launcher's failure detector. |
//! | `membership` | Detects lost nodes and deadlocks in a job that has no launcher. |
//! | `timed_calls` | The Gets and lookups whose timeout another node enforces. |
//! | `resource_manager` | Start-up and shutdown without a launcher, as under Slurm. |
//! | `cleanup`, `credentials`, `topology` | Paths to remove at exit; credentials; the node's topology. |
//! | `node_ranks` | Assigns `PMIX_NODE_RANK`. |
//! | `store` | Writes the key-value store that ranks map. |
//! | `context` | What every protocol uses: the time, timers, outputs, and the job and client tables. |
//! | `validate`, `quota` | Reject requests that are invalid or exceed a limit. |

// The iteration order of a hash table differs between runs, and the order of outputs must not.
#![warn(clippy::iter_over_hash_type)]

mod activity;
mod agent;
mod bootstrap;
mod cleanup;
mod clients;
mod collective;
mod context;
mod credentials;
mod directory;
mod dmodex;
mod error;
mod events;
mod expiry;
mod group_absences;
mod interface;
mod jobs;
mod lease;
mod liveness;
mod membership;
mod node_ranks;
mod quota;
mod resource_manager;
mod status;
mod store;
mod timed_calls;
mod timers;
mod topology;
mod validate;

pub use agent::Agent;
pub use error::{AgentError, ClientFault, ConnectError, InvalidRequest, RequestProblem};
pub use expiry::ExpiryPolicy;
pub use interface::{ClientId, Environment, Input, Output};
pub use store::{Store, StoreExtent};
pub use validate::is_request_length_valid;
