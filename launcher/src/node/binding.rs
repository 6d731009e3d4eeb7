//! Binds this node's ranks to CPUs, and assigns their GPUs.

use std::{collections::HashMap, io};

use wireup_protocol::store::BOUND_CPUS_KEY;
use wireup_topology::{
    Assignment, BindingPolicy, CpuAllocator, CpuSet, Extent, Level, Machine, Overload,
};
use wireup_types::{JobId, ProcId, Rank, Value, keys};

use super::namespace::LocalNamespace;
use crate::{
    app::Binding,
    channel::{EventSender, NodeEvent, NodeSetup, StartError},
    error::ErrorContext,
    format::get_job_number,
    placement::{NodeRanks, load_this_machine},
};

/// Assigns this process's CPUs and GPUs to the ranks of successive namespaces.
pub struct CpuBinder {
    binding: Binding,
    /// The number of ranks that start the job on earlier nodes of the same machine.
    preceding_rank_count: u32,
    /// The number of ranks that start the job on all nodes of this machine.
    machine_rank_count: u32,
    /// Created on first use, so that a job without binding never loads hwloc.
    allocator: Option<CpuAllocator>,
    /// The assignment of each rank that has not exited.
    assigned: HashMap<ProcId, Assignment>,
}

impl CpuBinder {
    pub fn new(setup: &NodeSetup) -> Self {
        Self {
            binding: setup.config.binding.clone(),
            preceding_rank_count: setup.target.preceding_rank_count,
            machine_rank_count: setup.target.machine_load.rank_count,
            allocator: None,
            assigned: HashMap::new(),
        }
    }

    /// Frees the CPUs of a rank that has exited or will never start.
    pub fn release(&mut self, id: ProcId) {
        if let Some(assignment) = self.assigned.remove(&id)
            && let Some(allocator) = &mut self.allocator
        {
            allocator.release(&assignment);
        }
    }

    /// Chooses the CPUs and the GPU of each local rank, and adds the keys that describe them.
    /// `own_binding` replaces the job's.
    pub fn bind_ranks(
        &mut self,
        namespace: &mut LocalNamespace,
        own_binding: Option<&Binding>,
        events: &EventSender,
    ) -> Result<(), StartError> {
        let Binding { mut policy, is_optional, report } =
            own_binding.unwrap_or(&self.binding).clone();
        if own_binding.is_none() && namespace.job.id != JobId(0) {
            policy = policy.map(inherit_policy);
        }
        let is_reported = report || self.binding.report;
        if namespace.ranks.is_empty() || (policy.is_none() && !is_reported) {
            return Ok(());
        }
        let allowed_cpus = CpuSet::of_this_thread().context("read the CPU affinity")?;
        let assignments =
            match policy.map(|policy| self.assign_ranks(namespace, &policy)).transpose() {
                Err(error @ StartError::Topology(_)) if is_optional => {
                    events.send(NodeEvent::Notice(error.to_string()));
                    None
                }
                result => result?,
            };
        let assignments =
            assignments.unwrap_or_else(|| vec![Assignment::default(); namespace.ranks.len()]);
        let machine = self.allocator.as_ref().map(CpuAllocator::machine);
        if is_reported {
            let job_suffix = match namespace.job.id {
                JobId(0) => String::new(),
                id => format!(" of job {}", get_job_number(id)),
            };
            for (rank, assignment) in namespace.ranks.iter().zip(&assignments) {
                let description = describe_assignment(assignment, machine, &allowed_cpus);
                events.send(NodeEvent::Notice(format!("rank {rank}{job_suffix} {description}")));
            }
        }
        namespace.cpu_sets =
            assignments.iter().map(|rank| rank.cpus.clone().unwrap_or_default()).collect();
        namespace.gpus = assignments.iter().map(|rank| rank.gpu.clone()).collect();
        if let Some(machine) = machine {
            add_locality_keys(namespace, machine, &allowed_cpus);
        }
        self.assigned.extend(namespace.proc_ids().zip(assignments));
        Ok(())
    }

    fn assign_ranks(
        &mut self,
        namespace: &LocalNamespace,
        policy: &BindingPolicy,
    ) -> Result<Vec<Assignment>, StartError> {
        let allocator = match &mut self.allocator {
            Some(existing) => existing,
            none => none.insert(load_this_machine(policy.assigns_gpus)?),
        };
        let is_bound = |rank: &Rank| !namespace.is_unbound(*rank);
        let bound_ranks = Vec::from_iter(namespace.ranks.iter().copied().filter(is_bound));
        let (ranks, app_starts) = (&bound_ranks[..], &namespace.job.app_starts[..]);
        let get_variable = |app: usize, name: &str| namespace.get_variable(app, name);
        let mut neighbor_counts = (0, 0);
        if namespace.job.id == JobId(0) {
            let later_count =
                self.machine_rank_count - self.preceding_rank_count - ranks.len() as u32;
            neighbor_counts = (self.preceding_rank_count, later_count);
        }
        let node_ranks = NodeRanks { ranks, app_starts, neighbor_counts };
        let mut assignments = node_ranks.assign(allocator, policy, &get_variable)?.into_iter();
        let take_assignment =
            |rank| is_bound(rank).then(|| assignments.next()).flatten().unwrap_or_default();
        Ok(namespace.ranks.iter().map(take_assignment).collect())
    }
}

/// Returns the policy of a spawned namespace. Most jobs use every core from the start, so spawned
/// ranks may share them. CPUs that are listed by rank are meant for the first namespace only.
fn inherit_policy(mut policy: BindingPolicy) -> BindingPolicy {
    if matches!(policy.extent, Extent::ByRank(_) | Extent::ByLocalRank(_)) {
        policy.extent = Extent::Unbound;
    }
    if policy.overload == Overload::Refuse {
        policy.overload = Overload::Allow;
    }
    policy
}

/// Completes "rank N ...".
fn describe_assignment(
    assignment: &Assignment,
    machine: Option<&Machine>,
    allowed_cpus: &CpuSet,
) -> String {
    let mut text = match assignment.cpus.as_ref().zip(machine) {
        Some((cpus, machine)) => {
            let list_objects =
                |level| machine.find_intersecting_parts(level, cpus).collect::<CpuSet>();
            let (packages, cores) = (list_objects(Level::Package), list_objects(Level::Core));
            format!("is bound to package {packages}, core {cores} (CPUs {cpus})")
        }
        None => format!("is not bound (CPUs {allowed_cpus})"),
    };
    if let Some(gpu) = &assignment.gpu {
        text += &format!(", with GPU {}", gpu.id);
        text.extend(gpu.pci_address().map(|address| format!(" (PCI {address})")));
        text.extend(gpu.adapter.as_ref().map(|adapter| format!(" and adapter {adapter}")));
    }
    text
}

/// Adds the keys of each bound rank, and those of the node if all its ranks are bound.
fn add_locality_keys(namespace: &mut LocalNamespace, machine: &Machine, allowed_cpus: &CpuSet) {
    let LocalNamespace { job, ranks, cpu_sets, .. } = namespace;
    let mut add_info = |rank, key: &str, value: Value| job.info.push((rank, key.to_owned(), value));
    let mut package_rank_counts = HashMap::new();
    for (&rank, cpus) in ranks.iter().zip(&*cpu_sets).filter(|(_, cpus)| !cpus.is_empty()) {
        let package = machine.find_intersecting_parts(Level::Package, cpus).next();
        let package_rank = package_rank_counts.entry(package).or_insert(0);
        add_info(rank, keys::PACKAGE_RANK, Value::U16(*package_rank));
        *package_rank = package_rank.saturating_add(1);
        add_info(rank, keys::CPUSET, cpus.to_pmix().into());
        add_info(rank, keys::LOCALITY_STRING, machine.locality(cpus).into());
    }
    if !cpu_sets.iter().any(CpuSet::is_empty) {
        let cpu_lists: Vec<_> = cpu_sets.iter().map(CpuSet::to_string).collect();
        add_info(Rank::WILDCARD, keys::LOCAL_CPUSETS, cpu_lists.join(":").into());
    }
    add_info(Rank::WILDCARD, BOUND_CPUS_KEY, Value::U32(allowed_cpus.len() as u32));
}

/// Calls `spawn` with this thread bound to `cpus`, which the child inherits. Binding in the child
/// would require a fork, and binding it afterwards would miss its first threads and pages.
pub fn spawn_on_cpus<T>(
    cpus: Option<&CpuSet>,
    spawn: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    let Some(cpus) = cpus.filter(|cpus| !cpus.is_empty()) else { return spawn() };
    let original_cpus = CpuSet::of_this_thread()?;
    cpus.bind_this_thread()?;
    let child = spawn();
    original_cpus.bind_this_thread().and(child)
}
