//! Finds the ranks that stay stopped, for example after reading from a terminal. Other ranks would
//! wait for them with no explanation.

use std::{collections::BTreeMap, time::Duration};

use wireup_types::ProcId;

/// A rank is reported when this many consecutive checks have found it stopped.
const CHECKS_PER_REPORT: u32 = 5;

/// Counts checks instead of time, so a suspension of the node daemon does not count.
#[derive(Default)]
pub struct StoppedRanks {
    check_counts: BTreeMap<ProcId, u32>,
}

impl StoppedRanks {
    /// Returns the interval of [`check`](Self::check) that gives a report within `node_timeout`.
    pub fn get_check_interval(node_timeout: Duration) -> Duration {
        node_timeout / CHECKS_PER_REPORT
    }

    /// Takes the stopped ranks with their signals, and returns those to report, each once.
    pub fn check(&mut self, stopped: impl Iterator<Item = (ProcId, i32)>) -> Vec<(ProcId, i32)> {
        let previous = std::mem::take(&mut self.check_counts);
        let mut due = Vec::from_iter(stopped.filter(|&(id, _)| {
            let count = previous.get(&id).map_or(1, |count| count.saturating_add(1));
            self.check_counts.insert(id, count);
            count == CHECKS_PER_REPORT
        }));
        due.sort_unstable();
        due
    }
}

#[test]
fn check_reports_a_rank_once_and_only_if_it_stays_stopped() {
    use wireup_types::{JobId, Rank};

    let rank = (ProcId { job: JobId(0), rank: Rank(3) }, libc::SIGTTIN);
    let mut ranks = StoppedRanks::default();
    let states = [1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1];
    let counts = states.map(|count| ranks.check(std::iter::repeat_n(rank, count)).len());
    assert_eq!(counts, [0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]);
}
