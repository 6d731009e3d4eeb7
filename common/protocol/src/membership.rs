//! The protocol with which agents detect failures and deadlocks in a job that has no launcher.
//!
//! The lowest live node is the *coordinator*. Its agent runs the
//! [failure detector](crate::failure_detector) and the [deadlock detector](crate::deadlock_detector),
//! and every agent sends it the [heartbeats](crate::heartbeat) that a launcher would get.
//!
//! By default, the first loss aborts the job. In a job that keeps going, a loss takes two phases,
//! so that the two sides of a partition never both continue:
//!
//! 1. The coordinator proposes to exclude nodes. If the coordinator itself is silent, another node
//!    proposes to exclude the coordinator. A node that accepts ignores all later membership
//!    messages of the excluded nodes, and answers with all nodes that it excludes.
//! 2. The proposer commits the loss once a *quorum* excludes the same nodes: more than half of the
//!    nodes that are not lost yet, or exactly half if that includes the lowest of them.
//!
//! A proposer that finds no quorum within the node timeout exits.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use wireup_types::NodeId;

use crate::{
    deadlock::{CallClass, PendingCalls},
    heartbeat::HeartbeatMessage,
};

/// A message of this protocol.
#[derive(Debug, Serialize, Deserialize)]
pub enum MembershipMessage {
    /// To the coordinator: the sender is alive, and its ranks are in this state.
    Heartbeat(RankActivity),
    /// To the coordinator: a link outage or an overdue call, for its failure detector.
    Report(HeartbeatMessage),
    /// Acknowledges a heartbeat.
    Echo {
        /// All live ranks of the job are stopped, so no call's timeout advances.
        is_suspended: bool,
    },
    /// Asks the receiver to exclude these nodes.
    Propose(BTreeSet<NodeId>),
    /// Accepts a proposal. The sender excludes these nodes.
    Accept(BTreeSet<NodeId>),
    /// These nodes are lost.
    Commit(BTreeSet<NodeId>),
    /// From the coordinator: requests [`PendingCalls`](Self::PendingCalls).
    QueryPendingCalls,
    /// The sender's unfinished calls.
    PendingCalls(Box<PendingCalls>),
    /// From the coordinator: the job is deadlocked, and these calls fail.
    BreakDeadlock(CallClass),
    /// Lines for the user. Only the host of a node with live ranks can still show them.
    Notice(String),
    /// To and from the coordinator: these nodes have shut down. A link may have lost their own message.
    Departed(BTreeSet<NodeId>),
}

/// The state of all live ranks of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RankActivity {
    /// Some rank may make progress.
    Running,
    /// The node is [idle](crate::deadlock::IdleState).
    Idle,
    /// All are stopped by a signal.
    Stopped,
    /// The node has no live rank.
    Ended,
}
