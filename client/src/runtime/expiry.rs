//! Drops what this process has recorded about namespaces that have expired.
//!
//! The agent sends no notice, because that would queue up for a rank that makes no calls. The calls
//! that add such records look for expired namespaces instead, at intervals that keep the cost per call
//! constant.

use std::collections::BTreeSet;

use wireup_types::{JobId, Members};

use super::shared::{Runtime, State};

/// The fewest calls between two sweeps.
pub(super) const MIN_SWEEP_INTERVAL: usize = 64;

impl Runtime {
    /// Counts a call that may add a record about another namespace.
    pub fn count_cross_namespace_call(&self, state: &mut State) {
        state.calls_until_sweep -= 1;
        if state.calls_until_sweep == 0 {
            self.remove_expired_records(state);
        }
    }

    #[cold]
    fn remove_expired_records(&self, state: &mut State) {
        let (resolver, mut known_jobs) = (self.resolver(), BTreeSet::new());
        let mut is_known = |job: JobId| {
            known_jobs.contains(&job) || !resolver.has_expired(job) && known_jobs.insert(job)
        };
        for members in [&mut state.collected_peers, state.barriers.lost_mut()] {
            Members::retain_jobs(members, &mut is_known);
        }
        state.sequence_numbers.retain_connections(&mut is_known);
        let owner_count = self.local_store.write().retain_jobs(&mut is_known);
        state.calls_until_sweep = MIN_SWEEP_INTERVAL + known_jobs.len() + owner_count;
    }
}
