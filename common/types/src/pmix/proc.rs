//! The names of processes.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::table::constants;

/// A process's number within its namespace, or one of the special `PMIX_RANK_*` constants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Rank(pub u32);

constants! { Rank, "PMIX_RANK_":
    UNDEF = u32::MAX,
    WILDCARD = u32::MAX - 1,
    LOCAL_NODE = u32::MAX - 2,
    INVALID = u32::MAX - 3,
    LOCAL_PEERS = u32::MAX - 4,
}

impl Rank {
    /// Returns whether this is the rank of one process, and not in the range reserved for special
    /// constants.
    pub fn is_valid(self) -> bool {
        self.0 < u32::MAX - 50
    }
}

/// A process, or with [`Rank::WILDCARD`] all the processes of a namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Proc {
    /// The name of the process's job, or of a group.
    pub namespace: Arc<str>,
    /// The process's rank in that namespace.
    pub rank: Rank,
}

impl Proc {
    /// Creates the name of `rank` in `namespace`.
    pub fn new(namespace: impl Into<Arc<str>>, rank: Rank) -> Self {
        Self { namespace: namespace.into(), rank }
    }

    /// Returns the name of `rank` in the same namespace.
    pub fn with_rank(&self, rank: Rank) -> Self {
        Self { namespace: self.namespace.clone(), rank }
    }
}

impl fmt::Display for Proc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.namespace, self.rank)
    }
}
