//! What the sessions of one node share.

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};
use wireup_agent_core::Agent;
use wireup_protocol::store::{self, Root, StoreKey};
use wireup_shm::ArenaReader;
use wireup_types::{Borrowed, JobId, JobInfo, ProcId, Rank, Status, Value};

use crate::{error::CommandResult, mapping::ProcessMapping};

/// The state that the [sessions](crate::Session) of one node share.
///
/// The store needs a key's owner, which a PMI request does not name. Most keys contain the owner's
/// rank in decimal. The owners of the others are indexed when a lookup first needs one, so that no
/// lookup has to try every rank.
#[derive(Debug, Default)]
pub struct NodeState {
    owners: HashMap<JobId, HashMap<Box<[u8]>, Rank>>,
    /// Whether `owners` has been updated since the last barrier.
    are_owners_current: bool,
    /// The process mapping of the namespace that asked for it last.
    mapping: Option<(JobId, ProcessMapping)>,
    /// The ranks that wait for a node attribute.
    attribute_waiters: HashSet<ProcId>,
}

/// Returns the decimal numbers in `key`, the last one first.
fn list_named_ranks(key: &[u8]) -> impl Iterator<Item = Rank> {
    let words = key.rsplit(|byte| !byte.is_ascii_digit());
    let ranks = words.filter_map(|word| word.to_str().ok()?.parse().ok().map(Rank));
    ranks.filter(|rank| rank.is_valid())
}

impl NodeState {
    /// Returns the value that any rank of `job` has put under `key`.
    pub(crate) fn find_value<'a>(
        &mut self,
        agent: &'a Agent,
        job: JobId,
        key: &str,
    ) -> CommandResult<&'a str> {
        let store = agent.store();
        let read = |rank| store::find(store, &StoreKey::new(ProcId { job, rank }, key));
        let value = list_named_ranks(key.as_bytes()).find_map(read).or_else(|| {
            self.update_owners(agent);
            read(*self.owners.get(&job)?.get(key.as_bytes())?)
        });
        // An empty entry marks a key that a PMIx client has deleted.
        match value.filter(|value| !value.0.is_empty()).ok_or(Status::ERR_NOT_FOUND)?.borrowed() {
            Some(Borrowed::String(bytes)) => bytes.to_str().map_err(|_| Status::ERR_TYPE_MISMATCH),
            _ => Err(Status::ERR_TYPE_MISMATCH),
        }
    }

    fn update_owners(&mut self, agent: &Agent) {
        if std::mem::replace(&mut self.are_owners_current, true) {
            return;
        }
        for entry in Root::of(agent.store()).list_entries() {
            // The host's entries have version zero.
            if entry.version > 0
                && entry.key.context == 0
                && agent.get_job(entry.key.owner.job).is_some()
            {
                self.add_owner(entry.key.owner, entry.key.name);
            }
        }
    }

    /// Records that `owner` has put `key`. If several ranks put one key, the lowest is its owner, so
    /// that all nodes read the same value.
    pub(crate) fn add_owner(&mut self, owner: ProcId, key: &[u8]) {
        if list_named_ranks(key).all(|rank| rank != owner.rank) {
            let owners = self.owners.entry(owner.job).or_default();
            match owners.get_mut(key) {
                Some(rank) => *rank = owner.rank.min(*rank),
                None => drop(owners.insert(key.into(), owner.rank)),
            }
        }
    }

    /// Drops what is recorded for a namespace that has expired.
    pub fn remove_job(&mut self, job: JobId) {
        self.owners.remove(&job);
    }

    /// A barrier may have added other nodes' values to the store.
    pub(crate) fn handle_barrier(&mut self) {
        self.are_owners_current = false;
    }

    pub(crate) fn get_process_mapping(&mut self, id: JobId, job: &JobInfo) -> CommandResult<&str> {
        self.mapping.take_if(|(cached_id, _)| *cached_id != id);
        let (_, mapping) =
            self.mapping.get_or_insert_with(|| (id, ProcessMapping::new(&job.proc_map)));
        mapping.as_str().ok_or(Status::ERR_NOT_FOUND)
    }

    /// Makes `id` wait for a node attribute. Returns false, and ends its wait, if no local rank of
    /// its namespace is left to put one.
    pub(crate) fn add_attribute_waiter(&mut self, agent: &Agent, id: ProcId) -> bool {
        self.attribute_waiters.insert(id);
        let mut local_ranks = agent.list_live_ranks().filter(|other| other.job == id.job);
        let may_be_put = local_ranks.any(|other| !self.attribute_waiters.contains(&other));
        if !may_be_put {
            self.attribute_waiters.remove(&id);
        }
        may_be_put
    }

    /// Ends every wait for a node attribute, and returns the ranks whose sessions must be stepped
    /// again. Call it when a local rank has terminated, and after [`Step::PutNodeAttribute`].
    ///
    /// [`Step::PutNodeAttribute`]: crate::Step::PutNodeAttribute
    pub fn take_attribute_waiters(&mut self) -> impl Iterator<Item = ProcId> + use<> {
        std::mem::take(&mut self.attribute_waiters).into_iter()
    }
}

/// Returns the value that the host has registered under `key` for `id`, or else for its namespace.
pub(crate) fn find_host_value(store: &ArenaReader, id: ProcId, key: &str) -> Option<Value> {
    let read = |rank| store::find(store, &StoreKey::new(ProcId { rank, ..id }, key));
    [id.rank, Rank::WILDCARD].into_iter().find_map(read)?.decode().ok()
}
