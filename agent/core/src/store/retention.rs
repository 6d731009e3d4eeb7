//! Drops the entries of namespaces that have ended.
//!
//! A parent may read what its children have committed after they have exited. So the values of a
//! namespace are kept until it [expires](crate::expiry), or exceeds [`ENDED_NAMESPACE_BYTES`] together
//! with the namespaces that ended later.

use foldhash::{HashMap, HashSet};
use wireup_protocol::store::{Root, StoreKey};
use wireup_types::{JobId, ProcId, Rank, keys, limits::ENDED_NAMESPACE_BYTES};

use super::{CommitLogs, Store};
use crate::{context::Context, error::Result};

/// Less growth is not worth a sweep.
const MIN_GROWTH_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub(crate) struct EndedNamespaces {
    /// The namespaces whose values are kept, in the order in which they ended.
    retained: Vec<JobId>,
    /// The size of the store after the last sweep, or its least size at a later end of a namespace.
    baseline_bytes: usize,
    /// A namespace has expired since the last sweep.
    has_expired_entries: bool,
}

/// Without this entry, a rank would derive another value from the process map.
fn is_universe_size(key: &StoreKey<'_>) -> bool {
    key.owner.rank == Rank::WILDCARD && key.name == keys::UNIV_SIZE.as_bytes()
}

impl EndedNamespaces {
    pub fn handle_job_end(
        &mut self,
        context: &Context,
        store: &mut Store,
        logs: &mut CommitLogs,
        job: JobId,
    ) -> Result<()> {
        self.retained.push(job);
        self.sweep_if_grown(context, store, logs)
    }

    /// Handles the expiry of the ascending `jobs`, whose commit logs have been removed.
    pub fn handle_expiry(
        &mut self,
        context: &Context,
        store: &mut Store,
        logs: &mut CommitLogs,
        jobs: &[JobId],
    ) -> Result<()> {
        self.retained.retain(|job| jobs.binary_search(job).is_err());
        jobs.iter().for_each(|&job| store.hide_namespace(job));
        self.has_expired_entries = true;
        self.sweep_if_grown(context, store, logs)
    }

    /// A sweep reads every entry, so it waits until the store has grown in proportion.
    fn sweep_if_grown(
        &mut self,
        context: &Context,
        store: &mut Store,
        logs: &mut CommitLogs,
    ) -> Result<()> {
        self.baseline_bytes = self.baseline_bytes.min(store.used_bytes());
        let has_grown = store.used_bytes() - self.baseline_bytes
            >= MIN_GROWTH_BYTES.max(self.baseline_bytes / 2);
        let may_exceed_limit = store.used_bytes() > ENDED_NAMESPACE_BYTES;
        if !has_grown || !may_exceed_limit && !self.has_expired_entries {
            return Ok(());
        }
        let (jobs, dropped) = (&context.jobs, self.take_oldest(store));
        for &job in &dropped {
            let info = jobs.get(job).into_iter();
            for rank in info.flat_map(|info| info.proc_map.ranks_on(context.local_node())) {
                if let Some(client) = context.clients.find(ProcId { job, rank }) {
                    logs.clear(store, client);
                }
            }
            store.hide_namespace(job);
        }
        if std::mem::take(&mut self.has_expired_entries) || !dropped.is_empty() {
            // Another node may have sent values of a namespace that an earlier sweep has dropped.
            let retained = HashSet::from_iter(self.retained.iter().copied());
            store.retain(|entry| {
                let job = entry.key.owner.job;
                !jobs.has_expired(entry.find_described_job().unwrap_or(job))
                    && (!jobs.has_ended(job)
                        || retained.contains(&job)
                        || is_universe_size(&entry.key))
            })?;
            store.retain_namespaces(|job| !jobs.has_expired(job))?;
        }
        self.baseline_bytes = store.used_bytes();
        Ok(())
    }

    /// Removes the namespaces that exceed the limit. The one that ended last is always kept.
    fn take_oldest(&mut self, store: &Store) -> Vec<JobId> {
        let mut sizes = HashMap::<JobId, usize>::default();
        for entry in Root::of(store.reader()).list_entries() {
            *sizes.entry(entry.key.owner.job).or_default() += entry.size();
        }
        let mut total_bytes = 0;
        let fits_limit = |job: &&JobId| {
            total_bytes += sizes.get(job).unwrap_or(&0);
            total_bytes <= ENDED_NAMESPACE_BYTES
        };
        let kept_count = self.retained.iter().rev().take_while(fits_limit).count();
        let dropped_count = self.retained.len().saturating_sub(kept_count.max(1));
        self.retained.drain(..dropped_count).collect()
    }
}
