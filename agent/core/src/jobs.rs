//! The registered namespaces, and the nodes on which a set of processes runs.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use wireup_collectives::Team;
use wireup_types::{IdMap, JobId, JobInfo, JobSpec, Members, NodeId, Proc, ProcId, RankCounts};

use crate::{clients::ClientTable, interface::ClientId, node_ranks::NodeRankAllocator};

/// Where the members of a set run.
#[derive(Debug)]
pub(crate) struct Participants {
    /// The nodes that have members.
    pub team: Team,
    /// The members on this node, ascending.
    pub clients: Vec<ClientId>,
}

impl Participants {
    pub fn spans_nodes(&self) -> bool {
        self.team.nodes().len() > 1
    }
}

/// What happens to a request to open a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Admission {
    Open,
    /// The nodes are deciding whether a member's namespace [expires](crate::expiry), or the previous
    /// collective with the same ID is not complete.
    Defer,
    /// A member's namespace has expired.
    Reject,
}

#[derive(Debug)]
pub(crate) struct JobTable {
    local_node: NodeId,
    hostnames: Arc<[String]>,
    /// The namespaces that have not expired.
    jobs: IdMap<JobId, JobInfo>,
    /// The number of namespaces so far.
    job_count: u32,
    /// The number of ranks in all namespaces so far.
    rank_count: u32,
    node_ranks: NodeRankAllocator,
    /// The namespaces of which some rank, on any node, has not ended.
    running: BTreeSet<JobId>,
    /// The namespaces that this node has voted to let expire, ascending.
    expiring: Vec<JobId>,
    participants_cache: HashMap<Members, Arc<Participants>>,
}

impl JobTable {
    /// Computing [`Participants`] takes time in proportion to the job, so this many are cached.
    const CACHE_CAPACITY: usize = 256;

    pub fn new(local_node: NodeId, hostnames: Vec<String>) -> Self {
        Self {
            local_node,
            rank_count: 0,
            node_ranks: NodeRankAllocator::new(hostnames.len()),
            hostnames: hostnames.into(),
            jobs: IdMap::default(),
            job_count: 0,
            running: BTreeSet::new(),
            expiring: Vec::new(),
            participants_cache: HashMap::default(),
        }
    }

    pub fn local_node(&self) -> NodeId {
        self.local_node
    }

    pub fn node_count(&self) -> u32 {
        self.hostnames.len() as u32
    }

    pub fn hostname(&self, node: NodeId) -> &str {
        self.hostnames.get(node.0 as usize).map_or("the launcher", String::as_str)
    }

    /// Adds the next namespace.
    pub fn add(&mut self, spec: JobSpec) -> &JobInfo {
        assert_eq!(spec.id.0, self.job_count, "hosts number namespaces consecutively");
        self.job_count += 1;
        let running_jobs = self.running.iter().map(|&job| &self.jobs[job]);
        let by_node = self.node_ranks.allocate(&spec.proc_map, running_jobs);
        let ranks_before = RankCounts { total: self.rank_count, by_node };
        self.rank_count = self.rank_count.wrapping_add(spec.proc_map.size());
        self.running.insert(spec.id);
        self.jobs.push(
            spec.id,
            JobInfo {
                namespace: spec.namespace.into(),
                proc_map: spec.proc_map,
                app_starts: spec.app_starts,
                hostnames: self.hostnames.clone(),
                ranks_before,
            },
        )
    }

    /// The namespaces that have not expired.
    pub fn known(&self) -> &IdMap<JobId, JobInfo> {
        &self.jobs
    }

    #[inline]
    pub fn get(&self, job: JobId) -> Option<&JobInfo> {
        self.jobs.get(job)
    }

    pub fn running(&self) -> &BTreeSet<JobId> {
        &self.running
    }

    pub fn mark_ended(&mut self, job: JobId) {
        self.running.remove(&job);
    }

    /// Whether all ranks of `job` have ended, on all nodes.
    pub fn has_ended(&self, job: JobId) -> bool {
        job.0 < self.job_count && !self.running.contains(&job)
    }

    pub fn has_expired(&self, job: JobId) -> bool {
        job.0 < self.job_count && self.get(job).is_none()
    }

    /// Whether no rank can hold a group of `members`: their namespaces have all ended, or one has expired.
    pub fn is_group_obsolete(&self, members: &Members) -> bool {
        members.jobs().all(|job| self.has_ended(job))
            || members.jobs().any(|job| self.has_expired(job))
    }

    #[inline]
    pub fn decide_admission(&self, members: &Members) -> Admission {
        let decide_admission = |job| match self.expiring.binary_search(&job) {
            Ok(_) => Admission::Defer,
            Err(_) if self.has_expired(job) => Admission::Reject,
            Err(_) => Admission::Open,
        };
        members.jobs().map(decide_admission).max().unwrap_or(Admission::Open)
    }

    /// Records that this node has voted to let the ascending `jobs` expire.
    pub fn begin_expiry(&mut self, jobs: Vec<JobId>) {
        self.expiring = jobs;
    }

    pub fn finish_expiry(&mut self) {
        self.expiring.clear();
    }

    /// Removes the ascending `expired` namespaces.
    pub fn remove_all(&mut self, expired: &[JobId]) {
        self.jobs.remove_all(expired);
        self.participants_cache.clear();
    }

    /// A resource manager may reuse the name of a namespace that has ended.
    pub fn find_id(&self, proc: &Proc) -> Option<ProcId> {
        let (job, _) = self.jobs.iter().rfind(|(_, info)| info.namespace == proc.namespace)?;
        Some(ProcId { job, rank: proc.rank })
    }

    pub fn get_proc(&self, id: ProcId) -> Proc {
        Proc::new(self.get(id.job).map(|job| job.namespace.clone()).unwrap_or_default(), id.rank)
    }

    pub fn find_node(&self, id: ProcId) -> Option<NodeId> {
        self.get(id.job)?.proc_map.node_of(id.rank)
    }

    /// The processes of all namespaces that have not expired.
    pub fn all_procs(&self) -> Members {
        self.jobs.iter().map(|(id, job)| (id, 0..job.proc_map.size())).collect()
    }

    /// Returns those of `members` whose node satisfies `predicate`.
    pub fn filter_by_node(&self, members: &Members, predicate: impl Fn(NodeId) -> bool) -> Members {
        members
            .split_by_node(self.known())
            .filter(|(node, ..)| predicate(*node))
            .map(|(_, job, ranks)| (job, ranks))
            .collect()
    }

    pub fn get_participants(
        &mut self,
        members: &Members,
        clients: &ClientTable,
    ) -> Arc<Participants> {
        if let Some(participants) = self.participants_cache.get(members) {
            return participants.clone();
        }
        let team = members.split_by_node(self.known()).map(|(node, ..)| node).collect();
        let local_members = self.filter_by_node(members, |node| node == self.local_node);
        let clients = local_members.iter().filter_map(|id| clients.find(id)).collect();
        if self.participants_cache.len() == Self::CACHE_CAPACITY {
            self.participants_cache.clear();
        }
        let participants = Arc::new(Participants { team, clients });
        self.participants_cache.insert(members.clone(), participants.clone());
        participants
    }
}
