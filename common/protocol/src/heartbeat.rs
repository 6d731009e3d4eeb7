//! The protocol between each agent and the failure detector. The detector runs in the launcher, and
//! is the only process that declares a node lost. Without a launcher, the agents run it as
//! [`membership`](crate::membership) describes.
//!
//! The messages travel on the job's links, each as one link message in
//! [unframed](crate::frame::encode_unframed) encoding. The detector's [`NodeId`] equals the number
//! of nodes.
//!
//! Two timeouts apply. A node that has sent no heartbeat for the *node timeout* is silent, and is
//! reported. It is declared lost after the *loss timeout*, or as soon as it is silent and blocks a
//! call whose `PMIX_TIMEOUT` has passed. Both are measured on a
//! [`RunningClock`](wireup_types::RunningClock).
//!
//! The two sides of a network partition never both continue. By default a lost node ends the job.
//! In a job that continues, a node's ranks run only for the [`lease_duration`] of wall-clock time
//! after a heartbeat that the detector has echoed.

use std::{ops::RangeInclusive, time::Duration};

use serde::{Deserialize, Serialize};

use wireup_types::NodeId;

/// The node timeout, unless the user sets one.
pub const DEFAULT_NODE_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the loss timeout, given the node timeout that the user has set, if any.
///
/// A loss ends a job without `keep_going`, so waiting long costs that job nothing. The survivors in
/// a job with `keep_going` cannot recover until the loss is declared.
pub fn select_loss_timeout(node_timeout: Option<Duration>, keep_going: bool) -> Duration {
    const DEFAULT_LOSS_TIMEOUT: Duration = Duration::from_secs(300);
    node_timeout.unwrap_or(if keep_going { DEFAULT_NODE_TIMEOUT } else { DEFAULT_LOSS_TIMEOUT })
}

/// Returns the interval between an agent's heartbeats.
pub fn heartbeat_interval(node_timeout: Duration) -> Duration {
    node_timeout / 10
}

/// Returns how long an agent may continue after sending a heartbeat that was echoed.
pub fn lease_duration(loss_timeout: Duration) -> Duration {
    loss_timeout * 9 / 10
}

/// A message from an agent to the failure detector.
#[derive(Debug, Serialize, Deserialize)]
pub enum HeartbeatMessage {
    /// The agent is alive. Carries the send time on the agent's clock.
    Heartbeat(Duration),
    /// The agent's link to this node has delivered nothing for the node timeout. If that lasts for
    /// the loss timeout, the detector evicts one of the two nodes.
    LinkDown(NodeId),
    /// That link delivers again.
    LinkUp(NodeId),
    /// Calls whose `PMIX_TIMEOUT` has passed cannot end without these nodes. The ranges ascend.
    Overdue(Vec<RangeInclusive<NodeId>>),
}

/// A message from the failure detector to an agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum DetectorMessage {
    /// Acknowledges a heartbeat, and returns that heartbeat's send time.
    Echo(Duration),
    /// This node and its ranks are permanently lost.
    NodeLost(NodeId),
}
