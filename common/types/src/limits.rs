//! The limits of a job. `docs/limits.md` describes what happens when each limit is exceeded.

use std::fmt;

/// The maximum number of nodes.
pub const NODES: u32 = 1 << crate::NodeId::BITS;
/// The maximum number of ranks in one namespace.
pub const RANKS: u32 = 1 << 24;
/// The maximum stored size of one value. A larger Put fails with `PMIX_ERR_OUT_OF_RESOURCE`.
pub const VALUE_BYTES: usize = 256 << 20;
/// The maximum size of one node's contribution to one collective. New keys beyond this size are
/// fetched by direct modex.
pub const CONTRIBUTION_BYTES: usize = 512 << 20;
/// The number of namespaces that ended last, and that do not expire.
pub const ENDED_NAMESPACES: usize = 64;
/// The size up to which a node keeps the values of the namespaces that ended last.
pub const ENDED_NAMESPACE_BYTES: usize = 32 << 20;
/// The maximum number of topics for which the launcher suppresses duplicate log messages.
pub const LOG_TOPICS: usize = 1 << 16;
/// A commit is split into requests. Values are added to a request until it reaches this size.
pub const COMMIT_BATCH_BYTES: usize = 1 << 20;
/// The fixed number of bytes charged for each published key, clean-up request or queued message, in
/// addition to its own size.
pub const OVERHEAD_BYTES: usize = 128;

/// A quota that applies to each rank. `Display` prints its value and its description.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// The maximum, as a count or in bytes.
    pub max: usize,
    is_bytes: bool,
    description: &'static str,
}

/// The groups that a rank holds or is constructing.
pub const GROUPS: Limit = limit_count(100_000, "groups");
/// The groups that a rank is no longer a member of but that are not yet destructed, and the groups
/// that the rank stopped waiting for.
pub const ABANDONED_GROUPS: Limit =
    limit_count(1_000_000, "abandoned groups that are not yet destructed");
/// A rank's unfinished fences, constructs, destructs, invitations and connects.
pub const COLLECTIVES: Limit = limit_count(100_000, "collectives in flight");
/// A rank's consecutive collectives that timed out. The agent retains each one until its late
/// members have entered it.
pub const TIMEOUTS: Limit = limit_count(100_000, "collectives in a row that time out");
/// A rank's unfinished Gets whose values are not in the node's store.
pub const GETS: Limit = limit_count(250_000, "Gets in flight");
/// A rank's unfinished service requests and constructs by name. A lookup counts once for each key.
pub const OTHER_CALLS: Limit = limit_count(16_384, "other calls in flight");
/// The size of one request other than a commit, and of one lookup's result.
pub const CALL_BYTES: Limit = limit_mib(32, "in one call");
/// The total size of a rank's requests that have no response yet.
pub const IN_FLIGHT_BYTES: Limit = limit_mib(256, "in calls in flight");
/// The bytes that a rank's values occupy in the store. A value that was replaced does not count.
pub const STORED_BYTES: Limit = limit_mib(4096, "of current values");
/// The bytes that a rank has published in the directory.
pub const PUBLISHED_BYTES: Limit = limit_mib(64, "published");
/// The total size of a rank's clean-up paths that are not yet removed.
pub const CLEANUP_BYTES: Limit = limit_mib(16, "of paths registered for clean-up");
/// The total size of the events queued for a rank, at the agent and again in the rank. Further
/// events from other ranks are dropped.
pub const EVENT_BYTES: Limit = limit_mib(64, "of queued events");
/// The total size of the messages that the agent has queued for a rank.
pub const UNREAD_BYTES: Limit = limit_mib(256, "of unread messages");
/// The events that matched no handler, which a rank keeps for handlers that it registers later.
pub const UNHANDLED_EVENTS: Limit = limit_count(4096, "unhandled events");

const fn limit_count(max: usize, description: &'static str) -> Limit {
    Limit { max, is_bytes: false, description }
}

const fn limit_mib(max: usize, description: &'static str) -> Limit {
    Limit { max: max.saturating_mul(1 << 20), is_bytes: true, description }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_bytes {
            true => write!(f, "the limit of {} MiB {}", self.max >> 20, self.description),
            false => write!(f, "the limit of {} {}", self.max, self.description),
        }
    }
}
