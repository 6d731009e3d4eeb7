//! The coordinating side of [`crate::deadlock`], with no I/O, clock or thread.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use wireup_types::{NodeId, rank_list::ProcLocator};

use crate::deadlock::{CallClass, IdleState, PendingCalls, format_calls};

/// Finds a moment at which every live rank is blocked and no message is in flight.
///
/// Pass it each `Idle` event with [`handle_idle`](Self::handle_idle). While it
/// [`is_suspicious`](Self::is_suspicious), call [`start_query`](Self::start_query) every
/// [`CHECK_INTERVAL`](Self::CHECK_INTERVAL), and pass it the answers with
/// [`handle_answer`](Self::handle_answer).
#[derive(Debug, Default)]
pub struct DeadlockDetector {
    /// The nodes that have reported that they are idle, and have not reported otherwise since.
    idle_nodes: BTreeSet<NodeId>,
    /// The nodes that have yet to answer the current query.
    awaited_nodes: BTreeSet<NodeId>,
    answers: BTreeMap<NodeId, PendingCalls>,
    /// A node was lost during the current query, so the nodes may disagree on which are live.
    is_query_invalid: bool,
    /// The states in the previous query, if all nodes were idle.
    previous_states: BTreeMap<NodeId, IdleState>,
    /// The deadlock in `previous_states` has been returned.
    is_reported: bool,
}

/// A state in which no call can complete, unless another thread of some rank makes a new one.
#[derive(Debug)]
pub struct Deadlock {
    /// Each node's unfinished calls.
    pub calls: Vec<PendingCalls>,
    /// The calls to fail, or `None` if some rank has another thread.
    pub failing_calls: Option<CallClass>,
}

impl Deadlock {
    /// Formats the report for the user, with one line for each unfinished call.
    pub fn format(&self, locator: &impl ProcLocator) -> String {
        let heading = match self.failing_calls {
            Some(_) => {
                "deadlock: every rank is blocked in a PMIx call that cannot complete, so calls fail"
            }
            None => {
                "every rank waits for a PMIx call that cannot complete until some rank makes another call"
            }
        };
        [vec![heading.into()], format_calls(&self.calls, locator)].concat().join("\n")
    }
}

impl DeadlockDetector {
    /// How often to call [`start_query`](Self::start_query).
    pub const CHECK_INTERVAL: Duration = Duration::from_secs(1);

    /// Records that the agent of `node` has sent `Idle`.
    pub fn handle_idle(&mut self, node: NodeId) {
        self.idle_nodes.insert(node);
    }

    /// Stops waiting for a node that is lost.
    pub fn remove_node(&mut self, node: NodeId) {
        self.idle_nodes.remove(&node);
        self.is_query_invalid |= !self.awaited_nodes.is_empty();
        self.awaited_nodes.remove(&node);
    }

    /// Whether any node may be idle.
    pub fn is_suspicious(&self) -> bool {
        !self.idle_nodes.is_empty()
    }

    /// Returns whether the caller must send `QueryPendingCalls` to all `nodes` now. `nodes` lists each
    /// running node, and whether it has live ranks.
    pub fn start_query(&mut self, nodes: impl Iterator<Item = (NodeId, bool)>) -> bool {
        if !self.awaited_nodes.is_empty() {
            return false;
        }
        let may_be_idle = |(node, has_ranks): (NodeId, bool)| {
            (!has_ranks || self.idle_nodes.contains(&node)).then_some(node)
        };
        self.awaited_nodes = nodes.map(may_be_idle).collect::<Option<_>>().unwrap_or_default();
        self.answers.clear();
        self.is_query_invalid = false;
        !self.awaited_nodes.is_empty()
    }

    /// Records the answer of `node`. Returns each deadlock once.
    pub fn handle_answer(&mut self, node: NodeId, calls: PendingCalls) -> Option<Deadlock> {
        if calls.idle.is_none() {
            self.idle_nodes.remove(&node);
        }
        self.awaited_nodes.take(&node)?;
        self.answers.insert(node, calls);
        if !self.awaited_nodes.is_empty() || self.is_query_invalid {
            return None;
        }
        let answers = std::mem::take(&mut self.answers);
        let states = answers.iter().map(|(&node, calls)| Some((node, calls.idle?)));
        let states = states.collect::<Option<BTreeMap<_, _>>>().unwrap_or_default();
        if states.is_empty() || states != self.previous_states {
            (self.previous_states, self.is_reported) = (states, false);
            return None;
        }
        let is_drained = states.values().map(|state| state.message_balance).sum::<i64>() == 0;
        let calls: Vec<_> = answers.into_values().collect();
        let class = match calls.iter().any(|calls| !calls.waits.is_empty()) {
            true => CallClass::Waits,
            false if calls.iter().any(|calls| !calls.collectives.is_empty()) => {
                CallClass::Collectives
            }
            false => return None,
        };
        if !is_drained || std::mem::replace(&mut self.is_reported, true) {
            return None;
        }
        let failing_calls = states.values().all(|state| !state.has_other_threads).then_some(class);
        if failing_calls.is_some() {
            self.idle_nodes.clear();
        }
        Some(Deadlock { calls, failing_calls })
    }
}

#[cfg(test)]
mod tests {
    use crate::deadlock::PendingWait;

    use super::*;

    const NODES: [NodeId; 2] = [NodeId(0), NodeId(1)];
    const IDLE: IdleState =
        IdleState { activity_count: 5, message_balance: 0, has_other_threads: false };

    /// Runs one query, in which node 0 is idle and node 1 has `state`. Returns the calls to fail if
    /// there is a deadlock.
    fn query(
        detector: &mut DeadlockDetector,
        state: Option<IdleState>,
    ) -> Option<Option<CallClass>> {
        NODES.into_iter().for_each(|node| detector.handle_idle(node));
        assert!(detector.start_query(NODES.into_iter().map(|node| (node, true))));
        let waits = vec![PendingWait { target: "a key".into(), callers: Default::default() }];
        let calls = PendingCalls { waits, collectives: Vec::new(), idle: Some(IDLE) };
        assert!(detector.handle_answer(NODES[0], calls).is_none());
        let calls = PendingCalls { idle: state, ..PendingCalls::default() };
        detector.handle_answer(NODES[1], calls).map(|deadlock| deadlock.failing_calls)
    }

    #[test]
    fn handle_answer_reports_a_deadlock_once_after_two_equal_queries() {
        let detector = &mut DeadlockDetector::default();
        let results = [(); 3].map(|()| query(detector, Some(IDLE)));
        assert_eq!(results, [None, Some(Some(CallClass::Waits)), None]);
    }

    #[test]
    fn handle_answer_reports_nothing_while_anything_can_progress() {
        let in_flight = Some(IdleState { message_balance: 1, ..IDLE });
        let advanced = Some(IdleState { activity_count: 6, ..IDLE });
        for states in [[in_flight; 2], [Some(IDLE), advanced], [Some(IDLE), None], [None; 2]] {
            let detector = &mut DeadlockDetector::default();
            assert_eq!(states.map(|state| query(detector, state)), [None; 2], "{states:?}");
        }
    }

    #[test]
    fn handle_answer_fails_no_call_while_a_rank_has_another_thread() {
        let detector = &mut DeadlockDetector::default();
        let state = Some(IdleState { has_other_threads: true, ..IDLE });
        assert_eq!([(); 2].map(|()| query(detector, state)), [None, Some(None)]);
    }
}
