//! What the server does differently under Slurm.
//!
//! | Slurm's behaviour | Workaround |
//! |---|---|
//! | Its fence can hang while a node forks its tasks | [`SlurmStartupBarrier`] |
//! | Its direct modex response blocks while it sends | [`HostKind::is_modex_response_blocking`] |
//! | It does not tell slurmstepd of `--no-kill` | [`is_no_kill_set`] |
//! | It ends the server when the local tasks have exited | [`is_step_running`] |
//! | It discards slurmstepd's standard error until the tasks start | [`HostKind::discards_early_output`] |
//!
//! Slurm also never deregisters a client, never completes `client_connected`, and registers some
//! job-level keys with wrong values. The server tolerates those from every resource manager.

mod controller;
mod no_kill;

use std::time::{Duration, Instant};

use wireup_types::{JobSpec, NodeId, Proc};

use controller::QueryError;

/// The maximum number of children of a node in the startup barrier's tree.
const RADIX: usize = 32;

/// The resource manager that registered a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostKind {
    /// Slurm's `mpi/pmix` plugin, inside slurmstepd.
    Slurm,
    /// Any other resource manager.
    Generic,
}

impl HostKind {
    /// Identifies the resource manager by the name that it gave to a namespace.
    pub fn from_namespace(namespace: &str) -> Self {
        if namespace.starts_with("slurm.pmix.") { Self::Slurm } else { Self::Generic }
    }

    /// Whether the callback of `PMIx_server_dmodex_request` may block, and so needs its own thread.
    pub fn is_modex_response_blocking(self) -> bool {
        self == Self::Slurm
    }

    /// Whether this process's standard error is discarded until the namespace's ranks run.
    pub(super) fn discards_early_output(self) -> bool {
        self == Self::Slurm
    }

    /// Creates the barrier that `node` must pass before it calls the `fence_nb` upcall, if this
    /// resource manager needs one.
    pub(super) fn create_startup_barrier<R>(
        self,
        job: &JobSpec,
        node: NodeId,
        timeout: Duration,
    ) -> Option<SlurmStartupBarrier<R>> {
        if self != Self::Slurm {
            return None;
        }
        let nodes: Vec<NodeId> = job.proc_map.nodes().collect();
        let index = nodes.iter().position(|&other| other == node)?;
        let parent_rank =
            get_parent_index(index).and_then(|parent| job.proc_map.ranks_on(nodes[parent]).next());
        Some(SlurmStartupBarrier {
            parent: parent_rank.map(|rank| Proc::new(job.namespace.as_str(), rank)),
            child_count: count_children(index, nodes.len()),
            child_requests: Vec::new(),
            timeout,
            phase: Phase::NoLocalRank,
        })
    }
}

/// Returns whether the step of `namespace` runs with `--no-kill`. It blocks for one request to
/// slurmctld. `get_variable` reads the environment of the step's tasks.
pub(super) fn is_no_kill_set(
    namespace: &str,
    get_variable: impl FnOnce(&str) -> Option<String>,
) -> Result<bool, QueryError> {
    let variable = get_variable(no_kill::VARIABLE).map(|value| no_kill::parse_value(&value));
    match controller::query_submit_line(namespace) {
        Ok(line) => Ok(no_kill::parse_submit_line(&line).or(variable).unwrap_or(false)),
        Err(QueryError::StepEnded) => Ok(false),
        Err(error) => variable.ok_or(error),
    }
}

/// Returns whether other nodes may still run tasks of the step of `namespace`. It blocks for one
/// request to slurmctld.
pub(super) fn is_step_running(namespace: &str) -> bool {
    matches!(controller::query_submit_line(namespace), Ok(_) | Err(QueryError::Failed(_)))
}

fn get_parent_index(index: usize) -> Option<usize> {
    index.checked_sub(1).map(|previous| previous / RADIX)
}

fn count_children(index: usize, node_count: usize) -> usize {
    node_count.saturating_sub(index * RADIX + 1).min(RADIX)
}

/// Delays Slurm's fence until every node has started its tasks.
///
/// While slurmstepd forks a non-root user's tasks, it has that user's uid and cannot verify a
/// connection's credential. Its ring still forwards a fence in that state. The neighbour then
/// connects back and is rejected, and the fence never completes. In a direct modex only the sender
/// verifies a credential, so a node where a rank already runs can safely send one.
///
/// The nodes form a tree. A node sends a direct modex request to its parent once a local rank has
/// connected and all its children have sent theirs. It responds to its children when its parent has
/// responded. `R` is a child's pending request.
pub(super) struct SlurmStartupBarrier<R> {
    /// A rank on the parent node, or `None` at the root.
    parent: Option<Proc>,
    child_count: usize,
    child_requests: Vec<R>,
    timeout: Duration,
    phase: Phase,
}

enum Phase {
    NoLocalRank,
    /// At `deadline` the node proceeds anyway, and Slurm's fence timeout handles a missing node.
    Waiting {
        deadline: Instant,
    },
    Complete,
}

/// What the owner of a [`SlurmStartupBarrier`] must do next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum BarrierAction<R> {
    /// Send a direct modex request for this rank, and call
    /// [`complete`](SlurmStartupBarrier::complete) when it ends.
    NotifyParent(Proc),
    /// The barrier is complete: respond to these requests.
    Release(Vec<R>),
}

impl<R> SlurmStartupBarrier<R> {
    /// The first local rank has connected.
    pub fn handle_local_rank(&mut self, now: Instant) -> Option<BarrierAction<R>> {
        self.phase = Phase::Waiting { deadline: now + self.timeout };
        self.advance()
    }

    pub fn handle_child_request(&mut self, request: R) -> Option<BarrierAction<R>> {
        self.child_requests.push(request);
        match self.phase {
            Phase::Complete => Some(self.complete()),
            _ => self.advance(),
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) -> Option<BarrierAction<R>> {
        matches!(self.phase, Phase::Waiting { deadline } if deadline <= now)
            .then(|| self.complete())
    }

    pub fn complete(&mut self) -> BarrierAction<R> {
        self.phase = Phase::Complete;
        BarrierAction::Release(std::mem::take(&mut self.child_requests))
    }

    fn advance(&mut self) -> Option<BarrierAction<R>> {
        let is_subtree_ready = matches!(self.phase, Phase::Waiting { .. })
            && self.child_requests.len() == self.child_count;
        is_subtree_ready.then(|| match self.parent.clone() {
            Some(parent) => BarrierAction::NotifyParent(parent),
            None => self.complete(),
        })
    }
}

#[cfg(test)]
mod tests {
    use wireup_types::{JobId, Rank};

    use super::{BarrierAction::*, *};

    const NAMESPACE: &str = "slurm.pmix.1.0";
    const TIMEOUT: Duration = Duration::from_secs(30);

    /// The barrier of `node` in a job of three nodes with one rank each.
    fn create_barrier(namespace: &str, node: u32) -> Option<SlurmStartupBarrier<char>> {
        let job = JobSpec {
            id: JobId(0),
            namespace: namespace.into(),
            proc_map: (0..3).map(NodeId).collect(),
            app_starts: vec![Rank(0)],
            info: Vec::new(),
        };
        HostKind::from_namespace(namespace).create_startup_barrier(&job, NodeId(node), TIMEOUT)
    }

    #[test]
    fn count_children_agrees_with_get_parent_index() {
        for node_count in [1, 2, RADIX + 1, RADIX + 2, 1100] {
            let mut expected = vec![0; node_count];
            (0..node_count).filter_map(get_parent_index).for_each(|parent| expected[parent] += 1);
            let actual = (0..node_count).map(|index| count_children(index, node_count));
            assert_eq!(Vec::from_iter(actual), expected);
        }
    }

    #[test]
    fn generic_host_has_no_barrier() {
        assert!(create_barrier("job", 0).is_none());
    }

    #[test]
    fn root_releases_after_all_children_and_a_local_rank() {
        let mut root = create_barrier(NAMESPACE, 0).unwrap();
        assert_eq!(root.handle_child_request('a'), None);
        assert_eq!(root.handle_child_request('b'), None);
        assert_eq!(root.handle_local_rank(Instant::now()), Some(Release(vec!['a', 'b'])));
    }

    #[test]
    fn leaf_notifies_its_parent_after_a_local_rank() {
        let action = create_barrier(NAMESPACE, 2).unwrap().handle_local_rank(Instant::now());
        assert_eq!(action, Some(NotifyParent(Proc::new(NAMESPACE, Rank(0)))));
    }

    #[test]
    fn timeout_releases_waiting_children_and_later_ones() {
        let (mut root, start) = (create_barrier(NAMESPACE, 0).unwrap(), Instant::now());
        assert_eq!(root.handle_local_rank(start), None);
        assert_eq!(root.handle_child_request('a'), None);
        assert_eq!(root.handle_timeout(start + TIMEOUT / 2), None);
        assert_eq!(root.handle_timeout(start + TIMEOUT), Some(Release(vec!['a'])));
        assert_eq!(root.handle_child_request('b'), Some(Release(vec!['b'])));
    }
}
