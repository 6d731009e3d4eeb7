//! What one host computes from its own topology: its capacity, and its ranks' CPUs and GPUs.

use std::iter;

use serde::{Deserialize, Serialize};
use wireup_topology::{
    Assignment, BindingError, BindingPolicy, CpuAllocator, CpuSet, Extent, Level, Target,
    hwloc::{Source, Topology},
};
use wireup_types::Rank;

use super::get_app_index;
use crate::{error::ErrorContext, node_errors::StartError};

/// What the choice of each rank's host needs to know about one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostCapacity {
    /// The number of usable cores.
    pub core_count: u32,
    /// The number of usable hardware threads.
    pub thread_count: u32,
    /// The number of objects to which ranks are mapped.
    pub object_count: u32,
    /// How many ranks get CPUs or a GPU of their own.
    pub rank_count: u32,
}

impl HostCapacity {
    /// Stands for a host whose topology does not affect the placement.
    pub const UNKNOWN: Self =
        Self { core_count: 1, thread_count: 1, object_count: 1, rank_count: u32::MAX };

    /// Measures the host of `allocator`. `get_variable` reads the ranks' environment.
    pub fn measure(
        allocator: &CpuAllocator,
        policy: &BindingPolicy,
        get_variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, BindingError> {
        let gpus = allocator.machine().list_visible_gpus(get_variable);
        let rank_count = match policy.assigns_gpus && policy.target == Target::Host {
            true => gpus.len() as u32,
            false => allocator.count_capacity(policy, &gpus)?,
        };
        Ok(Self {
            core_count: allocator.count_parts(Level::Core)?,
            thread_count: allocator.count_parts(Level::Thread)?,
            object_count: allocator.count_objects(policy, &gpus)?,
            rank_count,
        })
    }
}

/// Discovers this machine, restricted to the calling thread's CPUs. Devices take most of the time,
/// so they are discovered only if `needs_gpus`.
pub fn load_this_machine(needs_gpus: bool) -> Result<CpuAllocator, StartError> {
    let source = if needs_gpus { Source::ThisMachine } else { Source::LocalCpusOnly };
    let topology =
        Topology::load(source).map_err(|error| StartError::Topology(error.to_string()))?;
    let mut machine = topology.machine();
    if needs_gpus && topology.is_this_machine() {
        machine.retain_accessible_gpus();
    }
    let allowed_cpus = CpuSet::of_this_thread().context("read the CPU affinity")?;
    Ok(CpuAllocator::new(machine, &allowed_cpus))
}

/// One node's ranks of one namespace.
pub struct NodeRanks<'a> {
    pub ranks: &'a [Rank],
    /// The first rank of each program.
    pub app_starts: &'a [Rank],
    /// The numbers of ranks on the earlier and on the later nodes of the same machine.
    pub neighbor_counts: (u32, u32),
}

impl NodeRanks<'_> {
    /// Returns the assignment of each rank. `get_variable` reads the environment of the program
    /// with the given index. Nothing is reserved if this fails.
    pub fn assign(
        &self,
        allocator: &mut CpuAllocator,
        policy: &BindingPolicy,
        get_variable: &dyn Fn(usize, &str) -> Option<String>,
    ) -> Result<Vec<Assignment>, BindingError> {
        let get_app = |rank: &Rank| get_app_index(self.app_starts, *rank);
        // Each program is mapped separately, unless the result depends on all of the host's ranks.
        let is_joint = matches!(policy.extent, Extent::Share | Extent::ByLocalRank(_))
            || self.neighbor_counts != (0, 0);
        let mut groups: Vec<(Vec<u32>, Vec<_>)> = Vec::new();
        for app_ranks in self.ranks.chunk_by(|first, second| get_app(first) == get_app(second)) {
            let get_variable = |name: &str| get_variable(get_app(&app_ranks[0]), name);
            let gpus = allocator.machine().list_visible_gpus(&get_variable);
            let indices = app_ranks.iter().map(|rank| rank.0);
            match groups.last_mut() {
                Some((ranks, earlier_gpus)) if is_joint && *earlier_gpus == gpus => {
                    ranks.extend(indices)
                }
                _ => groups.push((indices.collect(), gpus)),
            }
        }
        // The ranks of the other nodes reserve the same CPUs here as they do there.
        let list_placeholders = |count: u32| iter::repeat_n(u32::MAX, count as usize);
        let (preceding_count, following_count) = self.neighbor_counts;
        if let Some((ranks, _)) = groups.first_mut() {
            ranks.splice(..0, list_placeholders(preceding_count));
        }
        if let Some((ranks, _)) = groups.last_mut() {
            ranks.extend(list_placeholders(following_count));
        }

        let mut assignments = Vec::new();
        for (ranks, gpus) in &groups {
            match allocator.assign(policy, ranks, gpus) {
                Ok(group) => assignments.extend(group),
                Err(error) => {
                    assignments.iter().for_each(|assignment| allocator.release(assignment));
                    return Err(error);
                }
            }
        }
        Ok(assignments.into_iter().skip(preceding_count as usize).take(self.ranks.len()).collect())
    }
}
