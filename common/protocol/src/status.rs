//! The states of processes and collectives, which hosts, ranks and tools all receive.

use serde::{Deserialize, Serialize};
use wireup_types::Members;

/// How a process terminated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcExit {
    /// The process exited with this status.
    Code(i32),
    /// The process was killed by this signal.
    Signal(i32),
}

/// One node's state in an unfinished collective.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CollectiveStatus {
    /// The collective's ID, which is equal on every participating node.
    pub id: u128,
    /// A description for the user, such as `destruct of group "solver"`.
    pub operation: String,
    /// All the members of the collective.
    pub members: Members,
    /// The members on this node that have entered the collective, or are no longer waited for.
    pub arrived: Members,
}
