//! The state of each node, namespace and rank.

use std::{collections::BTreeSet, sync::Arc};

use wireup_types::{
    IdMap, JobId, JobSpec, ListenAddresses, Members, NodeId, Proc, ProcId, ProcMap, Rank, Status,
    rank_list::{ProcLocator, RankListStyle},
};

use crate::{format::get_job_number, placement::Placement};

pub enum NodeState {
    Starting,
    /// The node's agent listens at these addresses, and its ranks have been started.
    Running(ListenAddresses),
    /// The node was lost, or has exited at the end of the job.
    Removed,
}

pub struct JobState {
    /// Indexed by [`NodeId`].
    nodes: Vec<NodeEntry>,
    /// The namespaces that have not expired.
    namespaces: IdMap<JobId, NamespaceEntry>,
    next_job_id: JobId,
    /// The namespaces whose last rank has exited, until they are taken.
    ended_jobs: Vec<JobId>,
}

struct NodeEntry {
    hostname: String,
    state: NodeState,
    /// The node's ranks that have not exited.
    live_ranks: BTreeSet<ProcId>,
    /// Some namespace has been placed on the node.
    has_had_ranks: bool,
    eviction_reason: Option<String>,
}

struct NamespaceEntry {
    name: Arc<str>,
    proc_map: ProcMap,
    live_rank_count: u32,
    /// The status of the namespace's first failure.
    status: Status,
    uses_pmi: bool,
    /// The first rank that has exited without initializing PMIx or PMI.
    uninitialized_rank: Option<ProcId>,
}

impl JobState {
    pub fn new(job: &JobSpec, placement: &Placement) -> Self {
        let nodes = placement.nodes.iter().map(|node| NodeEntry {
            hostname: node.name.clone(),
            state: NodeState::Starting,
            live_ranks: BTreeSet::new(),
            has_had_ranks: false,
            eviction_reason: None,
        });
        let mut state = Self {
            nodes: nodes.collect(),
            namespaces: IdMap::default(),
            next_job_id: job.id,
            ended_jobs: Vec::new(),
        };
        state.add_job(job, true);
        state
    }

    pub fn next_job_id(&self) -> JobId {
        self.next_job_id
    }

    /// Adds the next namespace. Unless it `will_start`, it has already ended.
    pub fn add_job(&mut self, job: &JobSpec, will_start: bool) {
        let live_rank_count = if will_start { job.proc_map.size() } else { 0 };
        for (node, ranks) in job.proc_map.split_by_node(0..live_rank_count) {
            let ids = ranks.map(|rank| ProcId { job: job.id, rank: Rank(rank) });
            let entry = self.get_node_mut(node);
            entry.live_ranks.extend(ids);
            entry.has_had_ranks = true;
        }
        let status = if will_start { Status::SUCCESS } else { Status::ERR_JOB_FAILED_TO_LAUNCH };
        let proc_map = job.proc_map.clone();
        self.next_job_id = JobId(job.id.0 + 1);
        self.namespaces.push(
            job.id,
            NamespaceEntry {
                name: job.namespace.as_str().into(),
                proc_map,
                live_rank_count,
                status,
                uses_pmi: false,
                uninitialized_rank: None,
            },
        );
        self.ended_jobs.extend((!will_start).then_some(job.id));
    }

    /// Drops the ascending `jobs`, which have expired.
    pub fn remove_jobs(&mut self, jobs: &[JobId]) {
        self.namespaces.remove_all(jobs);
    }

    /// Returns the namespace `name` and its placement, if it has live ranks.
    pub fn find_live_job(&self, name: &str) -> Option<(JobId, &ProcMap)> {
        let mut entries = self.namespaces.iter();
        let (job, entry) =
            entries.find(|(_, entry)| &*entry.name == name && entry.live_rank_count > 0)?;
        Some((job, &entry.proc_map))
    }

    pub fn get_proc(&self, id: ProcId) -> Proc {
        Proc::new(
            self.namespaces.get(id.job).map(|entry| entry.name.clone()).unwrap_or_default(),
            id.rank,
        )
    }

    pub fn mark_running(&mut self, node: NodeId, addresses: ListenAddresses) {
        if let state @ NodeState::Starting = &mut self.get_node_mut(node).state {
            *state = NodeState::Running(addresses);
        }
    }

    /// Records that rank `id` has exited. `status` is what its exit means for its namespace.
    pub fn mark_exited(&mut self, node: NodeId, id: ProcId, status: Status) {
        if self.get_node_mut(node).live_ranks.remove(&id) {
            let namespace = &mut self.namespaces[id.job];
            namespace.live_rank_count -= 1;
            namespace.status = namespace.status.into_result().and(status.into_result()).into();
            self.ended_jobs.extend((namespace.live_rank_count == 0).then_some(id.job));
        }
    }

    pub fn mark_uses_pmi(&mut self, job: JobId) {
        self.namespaces[job].uses_pmi = true;
    }

    pub fn mark_exited_uninitialized(&mut self, id: ProcId) {
        self.namespaces[id.job].uninitialized_rank.get_or_insert(id);
    }

    /// Returns a rank that has exited without initializing, if its namespace uses PMI and still runs.
    pub fn find_missing_pmi_rank(&self, job: JobId) -> Option<ProcId> {
        let namespace = self.namespaces.get(job)?;
        namespace.uninitialized_rank.filter(|_| namespace.uses_pmi && namespace.live_rank_count > 0)
    }

    /// Takes the namespaces that have ended, provided that some rank remains to be notified.
    pub fn take_ended_jobs(&mut self) -> Vec<(JobId, Status)> {
        if self.ended_jobs.is_empty() || !self.has_live_ranks() {
            return Vec::new();
        }
        let with_status = |job: JobId| (job, self.namespaces[job].status);
        self.ended_jobs.drain(..).map(with_status).collect()
    }

    /// Records why `node` is evicted. Only the first reason is kept.
    pub fn set_eviction_reason(&mut self, node: NodeId, reason: String) {
        self.get_node_mut(node).eviction_reason.get_or_insert(reason);
    }

    /// Removes `node` and its ranks. Returns its previous state and its eviction reason.
    pub fn remove_node(&mut self, node: NodeId) -> (NodeState, Option<String>) {
        for id in self.get_node_mut(node).live_ranks.clone() {
            self.mark_exited(node, id, Status::ERR_JOB_ABORTED_BY_SYS_EVENT);
        }
        let entry = self.get_node_mut(node);
        (std::mem::replace(&mut entry.state, NodeState::Removed), entry.eviction_reason.take())
    }

    pub fn starting_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.filter_nodes(|state| matches!(state, NodeState::Starting))
    }

    pub fn open_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.filter_nodes(|state| !matches!(state, NodeState::Removed))
    }

    pub fn running_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.filter_nodes(|state| matches!(state, NodeState::Running(_)))
    }

    /// Whether the job depends on `node`. It keeps a host without ranks only for spawns, which can
    /// use the other hosts.
    pub fn is_required(&self, node: NodeId) -> bool {
        self.nodes[node.0 as usize].has_had_ranks
    }

    pub fn has_starting_ranks(&self) -> bool {
        self.starting_nodes().any(|node| self.is_required(node))
    }

    pub fn is_running(&self, node: NodeId) -> bool {
        matches!(self.nodes[node.0 as usize].state, NodeState::Running(_))
    }

    /// Iterates over the ranks that have been started and have not exited.
    pub fn live_ranks(&self) -> impl Iterator<Item = ProcId> {
        self.running_nodes().flat_map(|node| self.nodes[node.0 as usize].live_ranks.iter().copied())
    }

    pub fn has_live_ranks(&self) -> bool {
        self.live_ranks().next().is_some()
    }

    pub fn count_live_ranks(&self, node: NodeId) -> u32 {
        self.nodes[node.0 as usize].live_ranks.len() as u32
    }

    /// Returns each node's listen addresses, which are empty unless it is running.
    pub fn list_addresses(&self) -> Vec<ListenAddresses> {
        let get_addresses = |entry: &NodeEntry| match &entry.state {
            NodeState::Running(addresses) => addresses.clone(),
            NodeState::Starting | NodeState::Removed => ListenAddresses::default(),
        };
        self.nodes.iter().map(get_addresses).collect()
    }

    /// Formats `ranks`, such as `ranks 0-2,5 on a; rank 7 of job 2 on b`.
    pub fn format_ranks(&self, ranks: impl IntoIterator<Item = ProcId>) -> String {
        Members::from_iter(ranks).format_by_host(self, RankListStyle::Message)
    }

    fn filter_nodes(&self, predicate: fn(&NodeState) -> bool) -> impl Iterator<Item = NodeId> {
        let entries = (0..).map(NodeId).zip(&self.nodes);
        entries.filter(move |(_, entry)| predicate(&entry.state)).map(|(node, _)| node)
    }

    fn get_node_mut(&mut self, node: NodeId) -> &mut NodeEntry {
        &mut self.nodes[node.0 as usize]
    }
}

impl ProcLocator for JobState {
    fn proc_map(&self, job: JobId) -> Option<&ProcMap> {
        self.namespaces.get(job).map(|namespace| &namespace.proc_map)
    }

    fn job_name(&self, job: JobId) -> String {
        format!("job {}", get_job_number(job))
    }

    fn hostname(&self, node: NodeId) -> &str {
        &self.nodes[node.0 as usize].hostname
    }
}
