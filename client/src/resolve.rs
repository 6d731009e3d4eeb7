//! Translates between the names that callers use (namespaces, groups, hosts) and the numeric IDs
//! that agents use.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use foldhash::HashMap;
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use smallvec::SmallVec;
use wireup_protocol::{
    collective::Digest,
    frame,
    store::{self, StoreKey},
};
use wireup_shm::ArenaReader;
use wireup_types::{IdMap, JobId, JobInfo, Members, NodeId, Proc, ProcId, Rank, Status};

use crate::{
    error::Result,
    procs::{Membership, Procs},
    protocol::groups::{GroupState, GroupTable},
};

/// Which process this is, and where it runs.
pub struct Identity {
    pub proc: Proc,
    pub id: ProcId,
    pub node: NodeId,
    /// The process's own namespace.
    pub job: Arc<JobInfo>,
}

/// The descriptions of namespaces other than the process's own.
#[derive(Default)]
pub struct JobInfoCache {
    /// Up to [`MAX_CACHED_JOBS`] of those in the node's store.
    stored: HashMap<JobId, Arc<JobInfo>>,
    /// Those that no store has: a tool's, and the [foreign](is_foreign) ones that were looked up.
    unstored: HashMap<JobId, Arc<JobInfo>>,
    unstored_ids: HashMap<Arc<str>, JobId>,
    /// For a tool, the namespaces that have not ended.
    running_jobs: Option<Vec<JobId>>,
}

/// A job can spawn any number of namespaces.
const MAX_CACHED_JOBS: usize = 64;

/// Marks the ID of a foreign namespace.
const FOREIGN_BIT: u32 = 1 << 31;

/// Whether `job` is a namespace of the resource manager that this process's agent does not serve. The
/// agent does not know its ID.
#[inline]
pub fn is_foreign(job: JobId) -> bool {
    job.0 & FOREIGN_BIT != 0
}

/// Whether one of `members` belongs to a [foreign](is_foreign) namespace.
#[inline]
pub fn has_foreign_member(members: &Members) -> bool {
    members.ranges().any(|(job, _)| is_foreign(job))
}

impl JobInfoCache {
    /// Creates a tool's cache, which has all `namespaces` of a job.
    pub fn from_namespaces(namespaces: &IdMap<JobId, JobInfo>, running_jobs: Vec<JobId>) -> Self {
        Self {
            stored: HashMap::default(),
            unstored: namespaces.iter().map(|(job, info)| (job, info.clone().into())).collect(),
            unstored_ids: namespaces
                .iter()
                .map(|(job, info)| (info.namespace.clone(), job))
                .collect(),
            running_jobs: Some(running_jobs),
        }
    }
}

/// What a list of processes refers to.
pub struct ResolvedProcs {
    /// `None` if the list is empty.
    pub members: Option<Members>,
    /// The group's name, if the list consists only of one group's wildcard.
    pub whole_group: Option<Arc<str>>,
}

/// Resolves names. The process's own namespace takes no lock.
#[derive(Clone, Copy)]
pub struct Resolver<'a> {
    me: &'a Identity,
    cache: &'a RwLock<JobInfoCache>,
    store: Option<&'a ArenaReader>,
}

fn read_encoded<T: DeserializeOwned>(store: &ArenaReader, key: StoreKey<'_>) -> Option<T> {
    frame::decode(&store::read_copy(store, &key).ok()??).ok()
}

/// Reads the description of the process's own namespace `job`.
pub fn read_own_job_info(store: &ArenaReader, job: JobId) -> Option<Arc<JobInfo>> {
    let hostnames = read_encoded(store, StoreKey::HOSTNAMES)?;
    Some(JobInfo { hostnames, ..read_encoded(store, StoreKey::for_job_info(job))? }.into())
}

impl<'a> Resolver<'a> {
    #[inline]
    pub fn new(
        me: &'a Identity,
        cache: &'a RwLock<JobInfoCache>,
        store: Option<&'a ArenaReader>,
    ) -> Self {
        Self { me, cache, store }
    }

    pub fn identity(self) -> &'a Identity {
        self.me
    }

    /// Calls `read` with the description of namespace `job`, if that exists.
    pub fn with_job<R>(self, job: JobId, read: impl FnOnce(&JobInfo) -> R) -> Option<R> {
        if job == self.me.id.job {
            return Some(read(&self.me.job));
        }
        let cache = self.cache.read();
        let cached = cache.stored.get(&job).or_else(|| cache.unstored.get(&job)).cloned();
        drop(cache);
        cached.or_else(|| self.load_job(job)).map(|info| read(&info))
    }

    #[cold]
    fn load_job(self, job: JobId) -> Option<Arc<JobInfo>> {
        let stored = read_encoded(self.store?, StoreKey::for_job_info(job))?;
        let info = Arc::new(JobInfo { hostnames: self.me.job.hostnames.clone(), ..stored });
        let cache = &mut self.cache.write().stored;
        if cache.len() == MAX_CACHED_JOBS {
            cache.clear();
        }
        cache.insert(job, info.clone());
        Some(info)
    }

    /// Whether the agent has removed the description of `job`, which this process has once resolved.
    pub fn has_expired(self, job: JobId) -> bool {
        let is_absent = |store| store::read_copy(store, &StoreKey::for_job_info(job)) == Ok(None);
        !is_foreign(job) && self.store.is_some_and(is_absent)
    }

    /// Lists the namespaces that have not ended, except foreign ones.
    pub fn list_running_jobs(self) -> Vec<JobId> {
        (self.store.and_then(|store| read_encoded(store, StoreKey::RUNNING_JOBS)))
            .or_else(|| self.cache.read().running_jobs.clone())
            .unwrap_or_else(|| vec![self.me.id.job])
    }

    /// Adds a [foreign](is_foreign) namespace. Its ID follows from its name, because the counters of
    /// collectives depend on the ID and outlive `PMIx_Finalize`.
    pub fn add_foreign_job(self, info: JobInfo) -> Result<()> {
        let (job, name) =
            (JobId(Digest::of(&info.namespace).0 as u32 | FOREIGN_BIT), info.namespace.clone());
        let mut cache = self.cache.write();
        if cache.unstored.entry(job).or_insert_with(|| info.into()).namespace != name {
            return Err(Status::ERR_EXISTS);
        }
        cache.unstored_ids.insert(name, job);
        Ok(())
    }

    /// Returns the ID of `namespace`. An empty name means the caller's namespace.
    #[inline]
    pub fn find_job(self, namespace: &str) -> Option<JobId> {
        let own = &*self.me.proc.namespace;
        if std::ptr::eq(namespace, own) || namespace == own || namespace.is_empty() {
            return Some(self.me.id.job);
        }
        self.find_other_job(namespace)
    }

    fn find_other_job(self, namespace: &str) -> Option<JobId> {
        (self.store.and_then(|store| read_encoded(store, StoreKey::for_job_id(namespace))))
            .or_else(|| self.cache.read().unstored_ids.get(namespace).copied())
    }

    pub fn get_proc(self, id: ProcId) -> Proc {
        Proc::new(self.with_job(id.job, |job| job.namespace.clone()).unwrap_or_default(), id.rank)
    }

    /// Returns all processes of the caller's namespace.
    pub fn get_own_members(self) -> Members {
        [(self.me.id.job, 0..self.me.job.proc_map.size())].into_iter().collect()
    }

    /// Returns the set that `procs` refers to. An empty list means the caller's namespace.
    pub fn resolve_members(
        self,
        groups: &GroupTable,
        procs: &(impl Procs + ?Sized),
    ) -> Result<Members> {
        Ok(self.resolve_procs(groups, procs)?.members.unwrap_or_else(|| self.get_own_members()))
    }

    /// Resolves each of `procs`: a rank or a wildcard, of a namespace or of one of `groups`.
    pub fn resolve_procs(
        self,
        groups: &GroupTable,
        procs: &(impl Procs + ?Sized),
    ) -> Result<ResolvedProcs> {
        let (mut members, mut count, mut group_name) = (Members::builder(), 0, None);
        let (own_job, size) = (self.me.id.job, self.me.job.proc_map.size());
        procs.each(|namespace, rank| {
            count += 1;
            match self.find_job(namespace) {
                Some(job) if job == own_job && rank.0 < size => {
                    members.add_one(ProcId { job, rank })
                }
                Some(job) => self.expand_rank(job, rank, |ranks| members.add(job, ranks))?,
                None if rank == Rank::WILDCARD => {
                    let group = groups.get(namespace)?;
                    group
                        .current_members()
                        .ranges()
                        .for_each(|(job, ranks)| members.add(job, ranks));
                    group_name = Some(group.name().clone());
                }
                None => members.add_one(groups.get(namespace)?.get_member(rank)?),
            }
            Ok(())
        })?;
        Ok(ResolvedProcs {
            members: (count > 0).then(|| members.build()),
            whole_group: group_name.filter(|_| count == 1),
        })
    }

    /// Passes `add` the ranks of `job` that `rank`, which may be a wildcard, stands for.
    fn expand_rank(self, job: JobId, rank: Rank, mut add: impl FnMut(Range<u32>)) -> Result<()> {
        let result = self.with_job(job, |JobInfo { proc_map, .. }| {
            match rank {
                Rank::WILDCARD => add(0..proc_map.size()),
                Rank::LOCAL_PEERS | Rank::LOCAL_NODE => {
                    proc_map.ranks_on(self.me.node).for_each(|rank| add(rank.0..rank.0 + 1));
                }
                Rank(rank) if rank < proc_map.size() => add(rank..rank + 1),
                _ => return Err(Status::ERR_BAD_PARAM),
            }
            Ok(())
        });
        result.unwrap_or(Err(Status::ERR_NOT_FOUND))
    }

    /// Returns the current members of `group` in its order, with the names of their namespaces.
    pub fn get_membership(self, group: &GroupState) -> Membership {
        let members = group.current_members();
        let order = (group.order())
            .map(|order| order.iter().copied().filter(|&id| members.contains(id)).collect());
        let mut jobs: SmallVec<JobId, 2> = members.ranges().map(|(job, _)| job).collect();
        jobs.dedup();
        let add_name = |job| (job, self.get_proc(ProcId { job, rank: Rank::WILDCARD }).namespace);
        Membership::new(members, order, jobs.into_iter().map(add_name).collect())
    }

    /// Whether all `members` run on this node.
    pub fn are_local(self, members: &Members) -> bool {
        members.ranges().all(|(job, ranks)| {
            let is_local = |job: &JobInfo| {
                job.proc_map.split_by_node(ranks).all(|(node, _)| node == self.me.node)
            };
            self.with_job(job, is_local) == Some(true)
        })
    }

    /// Lists the processes of `namespace` on `hostname`. The defaults are all running namespaces and this node.
    pub fn list_peers(self, hostname: Option<&str>, namespace: Option<&str>) -> Result<Vec<Proc>> {
        let mut peers = Vec::new();
        self.visit_jobs(namespace, |job| {
            let node = hostname.map_or(Some(self.me.node), |name| find_node(job, name));
            let ranks = node.into_iter().flat_map(|node| job.proc_map.ranks_on(node));
            peers.extend(ranks.map(|rank| Proc::new(job.namespace.clone(), rank)));
        })?;
        Ok(peers)
    }

    /// Lists the hosts of `namespace`, or of all running namespaces.
    pub fn list_hosts(self, namespace: Option<&str>) -> Result<Vec<String>> {
        let mut hosts = BTreeMap::new();
        self.visit_jobs(namespace, |job| {
            for node in job.proc_map.nodes() {
                hosts.entry(node).or_insert_with(|| job.hostnames[node.0 as usize].clone());
            }
        })?;
        Ok(hosts.into_values().collect())
    }

    fn visit_jobs(self, namespace: Option<&str>, mut visit: impl FnMut(&JobInfo)) -> Result<()> {
        match namespace.filter(|name| !name.is_empty()) {
            Some(name) => {
                _ = self.with_job(self.find_job(name).ok_or(Status::ERR_NOT_FOUND)?, visit)
            }
            None => self
                .list_running_jobs()
                .into_iter()
                .for_each(|job| _ = self.with_job(job, &mut visit)),
        }
        Ok(())
    }
}

pub fn find_node(job: &JobInfo, hostname: &str) -> Option<NodeId> {
    job.hostnames.iter().position(|name| name == hostname).map(|index| NodeId(index as u32))
}
