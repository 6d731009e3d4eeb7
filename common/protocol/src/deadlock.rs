//! The reports from which the launcher detects a deadlock.
//!
//! 1. A rank that waits for a call sends [`Blocked`](crate::client::ClientRequest::Blocked) once a
//!    second. Its agent counts it as blocked after two such requests with no other traffic between
//!    them, since the first may have crossed a response.
//! 2. An agent whose node is idle sends [`Idle`](crate::host::AgentEvent::Idle) to its host.
//! 3. When every node with live ranks has done so, the launcher queries the [`PendingCalls`] of all
//!    nodes twice. If every node is idle with the same [`IdleState`] both times, all were idle at
//!    once. If their message balances also add up to zero, no message was in flight then.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wireup_types::{
    Members,
    rank_list::{MAX_LISTED_ITEMS, ProcLocator, RankListStyle},
};

use crate::{pending_collective::PendingCollective, status::CollectiveStatus};

/// The unfinished calls of one node's ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PendingCalls {
    /// This node's state in each unfinished collective.
    pub collectives: Vec<CollectiveStatus>,
    /// The first few of the calls in [`CallClass::Waits`].
    pub waits: Vec<PendingWait>,
    /// Present if the node is idle.
    pub idle: Option<IdleState>,
}

/// Calls that wait for the same thing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingWait {
    /// What they wait for, such as `key "port" of rank 3 on n1`.
    pub target: String,
    /// The ranks that have made them.
    pub callers: Members,
}

/// The state of a node on which every live rank is blocked, and on which no timer, host request or
/// transfer can complete a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdleState {
    /// Counts the agent's requests, responses and messages.
    pub activity_count: u64,
    /// The messages sent to live nodes, less those received from live nodes.
    pub message_balance: i64,
    /// Some rank has an application thread that is not blocked.
    pub has_other_threads: bool,
}

/// The calls that fail to break a deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallClass {
    /// Gets, lookups, and constructs by name that have not started. They fail first, because their
    /// callers may then enter the collectives that wait for them.
    Waits,
    /// Collectives, which time out.
    Collectives,
}

/// Returns one line for each collective, and one for each thing that other calls wait for.
pub fn format_calls(calls: &[PendingCalls], locator: &impl ProcLocator) -> Vec<String> {
    let statuses: Vec<_> =
        calls.iter().flat_map(|calls| calls.collectives.iter().cloned()).collect();
    let collectives = PendingCollective::merge_statuses(&statuses);
    let mut callers_by_target = BTreeMap::<&str, Vec<&Members>>::new();
    for wait in calls.iter().flat_map(|calls| &calls.waits) {
        callers_by_target.entry(&wait.target).or_default().push(&wait.callers);
    }
    let omitted_count =
        (collectives.len() + callers_by_target.len()).saturating_sub(MAX_LISTED_ITEMS);
    let waits = callers_by_target.into_iter().map(|(target, callers)| {
        let callers: Members = callers.into_iter().flat_map(Members::ranges).collect();
        let verb = if callers.len() == 1 { "waits" } else { "wait" };
        format!("{} {verb} for {target}", callers.format_by_host(locator, RankListStyle::Message))
    });
    let collectives = collectives
        .iter()
        .map(|collective| collective.format_line(locator, RankListStyle::Message));
    let plural = if omitted_count == 1 { "" } else { "s" };
    let omitted =
        (omitted_count > 0).then(|| format!("and {omitted_count} more operation{plural}"));
    collectives.chain(waits).take(MAX_LISTED_ITEMS).chain(omitted).collect()
}
