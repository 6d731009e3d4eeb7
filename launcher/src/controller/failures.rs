//! A job's failures, in the order in which they occurred.

use std::collections::{HashSet, VecDeque};

use wireup_types::{JobId, Members, ProcId};

/// A failure, and the job's exit status if it is the first.
#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    pub exit_status: u8,
    pub message: String,
}

/// Orders failures, and keeps at most one for each rank.
///
/// An agent sees a rank's connection close before the rank's exit status is known. The rank
/// reserves its position in the queue meanwhile, so the failures that it causes follow its own.
#[derive(Default)]
pub struct FailureQueue {
    entries: VecDeque<Entry>,
    failed_ranks: HashSet<ProcId>,
    ignored_ranks: Members,
}

#[derive(PartialEq)]
enum Entry {
    Reserved(ProcId),
    Known(Failure),
}

impl FailureQueue {
    /// Reserves a position for a failed rank whose exit status is unknown. Returns `false` if the
    /// rank is ignored or has already failed.
    pub fn reserve(&mut self, id: ProcId) -> bool {
        let is_new = !self.ignored_ranks.contains(id) && self.failed_ranks.insert(id);
        if is_new {
            self.entries.push_back(Entry::Reserved(id));
        }
        is_new
    }

    pub fn is_reserved(&self, id: ProcId) -> bool {
        self.entries.contains(&Entry::Reserved(id))
    }

    /// Records the failure of rank `id`, unless it is ignored or already has one.
    pub fn push_rank_failure(&mut self, id: ProcId, failure: Failure) {
        self.reserve(id);
        if let Some(entry) = self.entries.iter_mut().find(|entry| **entry == Entry::Reserved(id)) {
            *entry = Entry::Known(failure);
        }
    }

    pub fn push_node_failure(&mut self, failure: Failure) {
        self.entries.push_back(Entry::Known(failure));
    }

    /// Ignores later failures of `ranks`, which are being killed on request.
    pub fn ignore_ranks(&mut self, ranks: &Members) {
        self.ignored_ranks = self.ignored_ranks.union(ranks);
    }

    /// Forgets which ranks of the ascending `jobs` have failed or are ignored.
    pub fn handle_expiry(&mut self, jobs: &[JobId]) {
        let is_known = |job| jobs.binary_search(&job).is_err();
        self.failed_ranks.retain(|id| is_known(id.job));
        self.ignored_ranks.retain_jobs(is_known);
    }

    /// Removes and returns the earliest failure, once it is known.
    pub fn pop(&mut self) -> Option<Failure> {
        match self.entries.pop_front_if(|entry| matches!(entry, Entry::Known(_)))? {
            Entry::Known(failure) => Some(failure),
            Entry::Reserved(_) => None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use wireup_types::Rank;

    use super::*;

    #[test]
    fn pop_returns_a_disconnected_rank_before_the_failures_that_it_causes() {
        let [first, second] = [0, 1].map(|rank| ProcId { job: JobId(0), rank: Rank(rank) });
        let create_failure = |exit_status| Failure { exit_status, message: String::new() };
        let mut failures = FailureQueue::default();
        failures.reserve(first);
        failures.push_rank_failure(second, create_failure(1));
        assert_eq!(failures.pop(), None);

        failures.push_rank_failure(first, create_failure(139));
        failures.push_rank_failure(first, create_failure(2));
        let statuses = std::iter::from_fn(|| failures.pop()).map(|failure| failure.exit_status);
        assert_eq!(statuses.collect::<Vec<_>>(), [139, 1]);
    }
}
