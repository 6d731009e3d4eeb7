//! Propagates the notification that a node has shut down, because a link can lose that node's own message.

use std::{collections::BTreeSet, time::Instant};

use wireup_types::NodeId;

struct Departure {
    node: NodeId,
    /// By this time, the node's last messages have arrived over every link that works.
    due_time: Instant,
    /// The coordinator that was last told.
    reported_to: Option<NodeId>,
}

/// The departures that this node has not broadcast. Any node may become the coordinator, which does.
#[derive(Default)]
pub(super) struct Departures(Vec<Departure>);

impl Departures {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, node: NodeId, due_time: Instant) {
        self.0.push(Departure { node, due_time, reported_to: None });
    }

    /// Removes the nodes that the coordinator must broadcast at `now`.
    pub fn take_due(&mut self, now: Instant) -> BTreeSet<NodeId> {
        let due = self.0.extract_if(.., |departure| departure.due_time <= now);
        due.map(|departure| departure.node).collect()
    }

    /// Returns the nodes that this node must report to `coordinator` at `now`, each once.
    pub fn take_unreported(&mut self, now: Instant, coordinator: NodeId) -> BTreeSet<NodeId> {
        let due = self.0.iter_mut().filter(|departure| departure.due_time <= now);
        due.filter_map(|departure| {
            let previous = departure.reported_to.replace(coordinator);
            (previous != Some(coordinator)).then_some(departure.node)
        })
        .collect()
    }
}
