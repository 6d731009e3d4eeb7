//! Applies a [`BindingPolicy`] to a host.

use std::collections::HashMap;

use super::{
    BindingError, BindingPolicy, CpuSelection, Distribution, Extent, IndexList, LocalOrder,
    Overload, Target,
};
use crate::{CpuSet, Level, Machine, VisibleGpu};

/// The CPUs and the GPU of one rank.
#[derive(Clone, Debug, Default)]
pub struct Assignment {
    /// The CPUs to which the rank is bound; `None` if it is not bound.
    pub cpus: Option<CpuSet>,
    /// The rank's GPU and adapter.
    pub gpu: Option<VisibleGpu>,
    /// How many ranks were mapped to the rank's object before it.
    pub index_in_object: u32,
    object_index: usize,
    /// The CPUs of the rank's units.
    reserved: CpuSet,
}

/// Assigns a host's CPUs and GPUs to successive groups of ranks, and tracks which are in use.
#[derive(Clone, Debug)]
pub struct CpuAllocator {
    machine: Machine,
    allowed: CpuSet,
    /// How many ranks have reserved each CPU.
    cpu_loads: HashMap<usize, u32>,
    /// How many ranks use each GPU, by [`VisibleGpu::id`].
    gpu_loads: HashMap<String, u32>,
}

/// The units and objects of one policy, and their loads while a group of ranks is mapped.
struct Layout {
    units: Vec<CpuSet>,
    unit_loads: Vec<u32>,
    objects: Vec<Object>,
    /// The indices of each package's units.
    packages: Vec<Vec<usize>>,
}

struct Object {
    /// The indices of the object's units. There is at least one.
    units: Vec<usize>,
    rank_count: u32,
}

impl CpuAllocator {
    /// Creates an allocator over the `allowed` CPUs of `machine`.
    pub fn new(machine: Machine, allowed: &CpuSet) -> Self {
        let allowed = allowed.intersection(&machine.cpus);
        Self { machine, allowed, cpu_loads: HashMap::new(), gpu_loads: HashMap::new() }
    }

    /// Returns the host's topology.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Returns the number of usable objects at `level`.
    pub fn count_parts(&self, level: Level) -> Result<u32, BindingError> {
        Ok(self.list_parts(level, &self.allowed)?.len() as u32)
    }

    /// Returns the number of objects to which `policy` maps ranks.
    pub fn count_objects(
        &self,
        policy: &BindingPolicy,
        gpus: &[VisibleGpu],
    ) -> Result<u32, BindingError> {
        Ok(self.build_layout(policy, gpus)?.objects.len() as u32)
    }

    /// Returns how many ranks fit on an idle host before any two share a unit or a GPU, and before
    /// any has units in two packages where it could have them in one.
    pub fn count_capacity(
        &self,
        policy: &BindingPolicy,
        gpus: &[VisibleGpu],
    ) -> Result<u32, BindingError> {
        let layout = self.build_layout(policy, gpus)?;
        let count_fitting = |units: &[usize]| units.len() / policy.get_width();
        let count_in_packages = || layout.packages.iter().map(|units| count_fitting(units)).sum();
        let capacity = match policy.target {
            Target::Gpu => gpus.len(),
            Target::Host if policy.prefers_one_package && count_in_packages() > 0 => {
                count_in_packages()
            }
            _ => layout.objects.iter().map(|object| count_fitting(&object.units)).sum(),
        };
        Ok(capacity as u32)
    }

    /// Assigns each of `ranks`, which are indices in their namespace, its CPUs and one of `gpus`.
    /// Nothing is reserved if this fails.
    pub fn assign(
        &mut self,
        policy: &BindingPolicy,
        ranks: &[u32],
        gpus: &[VisibleGpu],
    ) -> Result<Vec<Assignment>, BindingError> {
        let units =
            self.list_indexed_parts(policy.unit, &self.allowed, policy.unit_list.as_ref())?;
        let gpus = self.sort_gpus(gpus, &CpuSet::union_of(&units));
        let mut assignments = match self.map_ranks(policy, ranks, &gpus) {
            Err(BindingError::Overloaded { .. } | BindingError::NoObject { .. })
                if policy.overload == Overload::Unbind =>
            {
                let unbound = BindingPolicy { extent: Extent::Unbound, ..policy.clone() };
                self.map_ranks(&unbound, ranks, &gpus)?
            }
            result => result?,
        };
        match policy.order {
            LocalOrder::Mapped => {}
            LocalOrder::Fill => assignments.sort_by_key(|rank| rank.object_index),
            LocalOrder::Span => {
                assignments.sort_by_key(|rank| (rank.index_in_object, rank.object_index));
            }
        }
        for assignment in &mut assignments {
            assignment.reserved.iter().for_each(|cpu| *self.cpu_loads.entry(cpu).or_default() += 1);
            assignment.gpu = match policy.target {
                Target::Gpu => gpus.get(assignment.object_index),
                _ if policy.assigns_gpus => self.find_nearest_gpu(&gpus, assignment),
                _ => None,
            }
            .cloned();
            if let Some(gpu) = &assignment.gpu {
                *self.gpu_loads.entry(gpu.id.clone()).or_default() += 1;
            }
        }
        Ok(assignments)
    }

    /// Frees the units and the GPU of a rank that no longer runs.
    pub fn release(&mut self, assignment: &Assignment) {
        for cpu in assignment.reserved.iter() {
            self.cpu_loads.entry(cpu).and_modify(|load| *load -= 1);
        }
        if let Some(gpu) = &assignment.gpu {
            self.gpu_loads.entry(gpu.id.clone()).and_modify(|load| *load -= 1);
        }
    }

    fn get_gpu_load(&self, gpu: &VisibleGpu) -> u32 {
        self.gpu_loads.get(&gpu.id).copied().unwrap_or(0)
    }

    /// Puts the least used GPUs first, and among those the nearest to `usable_cpus`.
    fn sort_gpus(&self, gpus: &[VisibleGpu], usable_cpus: &CpuSet) -> Vec<VisibleGpu> {
        let mut sorted = gpus.to_vec();
        sorted.sort_by_key(|gpu| (self.get_gpu_load(gpu), gpu.get_distance(usable_cpus)));
        sorted
    }

    /// Returns the least used among the GPUs that are nearest to the rank's CPUs.
    fn find_nearest_gpu<'g>(
        &self,
        gpus: &'g [VisibleGpu],
        assignment: &Assignment,
    ) -> Option<&'g VisibleGpu> {
        let cpus = assignment.cpus.as_ref();
        gpus.iter()
            .min_by_key(|gpu| (cpus.map(|cpus| gpu.get_distance(cpus)), self.get_gpu_load(gpu)))
    }

    /// Returns the ranks' assignments in the order of mapping, without GPUs.
    fn map_ranks(
        &self,
        policy: &BindingPolicy,
        ranks: &[u32],
        gpus: &[VisibleGpu],
    ) -> Result<Vec<Assignment>, BindingError> {
        let mut layout = self.build_layout(policy, gpus)?;
        // Ranks that share a core would all start their threads on its first hardware thread.
        if policy.extent == Extent::Share
            && ranks.len() > layout.units.len()
            && policy.unit_list.is_none()
        {
            layout =
                self.build_layout(&BindingPolicy { unit: Level::Thread, ..policy.clone() }, gpus)?;
        }
        let usable_cpus = CpuSet::union_of(&layout.units);
        let bind_targets = match policy.extent {
            Extent::Object(level) => self.list_parts(level, &usable_cpus)?,
            _ => Vec::new(),
        };
        let shares =
            (policy.extent == Extent::Share).then(|| layout.count_shares(policy, ranks.len()));
        let noun = || policy.unit.noun().to_owned();
        let mut assignments = Vec::with_capacity(ranks.len());
        for (local_rank, &rank) in ranks.iter().enumerate() {
            let object_index = layout.select_object(policy, local_rank, ranks.len());
            let width = shares.as_ref().map_or(policy.get_width(), |shares| shares[object_index]);
            let mut reserve_units = || {
                let units = layout.select_units(object_index, width, policy.prefers_one_package);
                if units.len() < width {
                    let unit_count = units.len();
                    return Err(BindingError::ObjectTooSmall { width, unit_count, noun: noun() });
                }
                if policy.overload != Overload::Allow && layout.get_max_load(&units) > 0 {
                    return Err(BindingError::Overloaded {
                        fitting_count: local_rank,
                        rank_count: ranks.len(),
                        width,
                        unit_count: layout.units.len(),
                        noun: noun(),
                    });
                }
                units.iter().for_each(|&unit| layout.unit_loads[unit] += 1);
                Ok(CpuSet::union_of(units.iter().map(|&unit| &layout.units[unit])))
            };
            let resolve_selection = |selection: Option<&Option<CpuSelection>>| {
                let selection = selection.and_then(Option::as_ref);
                let cpus = selection.map(|selection| self.select_cpus(selection, policy.unit));
                cpus.transpose().map(|cpus| (cpus.clone().unwrap_or_default(), cpus))
            };
            let (reserved, cpus) = match &policy.extent {
                Extent::Unbound => (CpuSet::default(), None),
                Extent::AllUnits => (reserve_units()?, Some(usable_cpus.clone())),
                Extent::Object(_) => {
                    let unit = reserve_units()?;
                    let cpus = bind_targets.iter().find(|cpus| cpus.intersects(&unit)).cloned();
                    (unit, cpus)
                }
                Extent::Units(_) | Extent::Share => {
                    reserve_units().map(|cpus| (cpus.clone(), Some(cpus)))?
                }
                Extent::ByRank(selections) => resolve_selection(selections.get(rank as usize))?,
                Extent::ByLocalRank(selections) => resolve_selection(selections.get(local_rank))?,
            };
            let index_in_object = layout.objects[object_index].rank_count;
            layout.objects[object_index].rank_count += 1;
            assignments.push(Assignment {
                cpus,
                gpu: None,
                index_in_object,
                object_index,
                reserved,
            });
        }
        Ok(assignments)
    }

    fn build_layout(
        &self,
        policy: &BindingPolicy,
        gpus: &[VisibleGpu],
    ) -> Result<Layout, BindingError> {
        if policy.assigns_gpus && gpus.is_empty() {
            return Err(BindingError::NoGpu);
        }
        let units =
            self.list_indexed_parts(policy.unit, &self.allowed, policy.unit_list.as_ref())?;
        let usable_cpus = CpuSet::union_of(&units);
        let find_units = |cpus: &CpuSet| -> Vec<usize> {
            (0..units.len()).filter(|&unit| units[unit].intersects(cpus)).collect()
        };
        let object_cpus = match policy.target {
            Target::Host => vec![usable_cpus.clone()],
            Target::Level(level) => self.list_parts(level, &usable_cpus)?,
            Target::Gpu => gpus.iter().map(|gpu| gpu.find_nearest_cpus(&usable_cpus)).collect(),
        };
        let get_load = |unit: &CpuSet| {
            unit.iter().filter_map(|cpu| self.cpu_loads.get(&cpu).copied()).max().unwrap_or(0)
        };
        let packages = self.list_parts(Level::Package, &usable_cpus).unwrap_or_default();
        Ok(Layout {
            unit_loads: units.iter().map(get_load).collect(),
            objects: (object_cpus.iter())
                .map(|cpus| Object { units: find_units(cpus), rank_count: 0 })
                .collect(),
            packages: packages.iter().map(find_units).collect(),
            units,
        })
    }

    /// Returns each object at `level` that has any of `cpus`, as the subset of `cpus` that it has.
    fn list_parts(&self, level: Level, cpus: &CpuSet) -> Result<Vec<CpuSet>, BindingError> {
        // Some hypervisors report no cores.
        let lacks_cores = level == Level::Core && self.machine.parts(level).is_empty();
        let parts = self.machine.parts(if lacks_cores { Level::Thread } else { level });
        let mut subsets: Vec<_> = parts.iter().map(|part| part.cpus.intersection(cpus)).collect();
        subsets.retain(|subset| !subset.is_empty());
        // A package with two kinds of memory has two NUMA nodes with the same CPUs.
        subsets.dedup();
        match subsets.is_empty() {
            true => Err(BindingError::NoObject { level, cpus: cpus.to_string() }),
            false => Ok(subsets),
        }
    }

    /// Returns the elements of [`list_parts`](Self::list_parts) at `indices`, or all of them.
    fn list_indexed_parts(
        &self,
        level: Level,
        cpus: &CpuSet,
        indices: Option<&IndexList>,
    ) -> Result<Vec<CpuSet>, BindingError> {
        let parts = self.list_parts(level, cpus)?;
        let Some(IndexList(indices)) = indices else { return Ok(parts) };
        let get_part = |&index: &usize| {
            parts.get(index).cloned().ok_or_else(|| BindingError::IndexOutOfRange {
                noun: level.noun().into(),
                index,
                count: parts.len(),
            })
        };
        indices.iter().map(get_part).collect()
    }

    fn select_cpus(&self, selection: &CpuSelection, unit: Level) -> Result<CpuSet, BindingError> {
        let terms = match selection {
            CpuSelection::Logical(terms) => terms,
            CpuSelection::Physical(cpus) if cpus.is_subset(&self.allowed) => {
                return Ok(cpus.clone());
            }
            CpuSelection::Physical(cpus) => {
                let (requested, allowed) = (cpus.to_string(), self.allowed.to_string());
                return Err(BindingError::CpusNotAllowed { requested, allowed });
            }
        };
        let mut selected = Vec::new();
        for (packages, units) in terms {
            let scopes = match packages {
                Some(_) => {
                    self.list_indexed_parts(Level::Package, &self.allowed, packages.as_ref())?
                }
                None => vec![self.allowed.clone()],
            };
            for scope in scopes {
                selected.extend(self.list_indexed_parts(unit, &scope, units.as_ref())?);
            }
        }
        Ok(CpuSet::union_of(&selected))
    }
}

impl BindingPolicy {
    /// Returns how many units each rank reserves, unless the extent is [`Extent::Share`].
    fn get_width(&self) -> usize {
        match self.extent {
            Extent::Units(count) => count as usize,
            _ => 1,
        }
    }
}

impl Layout {
    /// Returns the index of the object of the rank `local_rank` in a group of `rank_count`.
    fn select_object(&self, policy: &BindingPolicy, local_rank: usize, rank_count: usize) -> usize {
        let object_count = self.objects.len();
        if let Distribution::Block(len) = policy.distribution {
            return local_rank / len as usize % object_count;
        }
        // GPUs and shares are divided evenly, whatever the load of their CPUs.
        if policy.target == Target::Gpu || policy.extent == Extent::Share {
            let is_filled = policy.order == LocalOrder::Fill && rank_count > object_count;
            return if is_filled {
                local_rank * object_count / rank_count
            } else {
                local_rank % object_count
            };
        }
        let width = policy.get_width();
        let get_cost = |object: &Object| {
            let loads = || object.units.iter().map(|&unit| u64::from(self.unit_loads[unit]));
            let min_load = loads().min().unwrap_or(0);
            let is_fragmented = loads().filter(|&load| load == min_load).count() < width;
            let usage = match policy.distribution {
                // A fixed-point number with 32 fractional bits.
                Distribution::Proportional => (loads().sum::<u64>() << 32) / loads().len() as u64,
                _ => object.rank_count.into(),
            };
            (object.units.len() < width, min_load + u64::from(is_fragmented), usage)
        };
        (0..self.objects.len()).min_by_key(|&index| get_cost(&self.objects[index])).unwrap_or(0)
    }

    /// Returns the `width` least loaded units of an object, or all of them if it has fewer.
    fn select_units(&self, object: usize, width: usize, prefers_one_package: bool) -> Vec<usize> {
        let take_least_loaded = |mut units: Vec<usize>| {
            units.sort_by_key(|&unit| self.unit_loads[unit]);
            units.truncate(width);
            units
        };
        let candidates = &self.objects[object].units;
        let best = take_least_loaded(candidates.clone());
        if width == 1 || !prefers_one_package {
            return best;
        }
        let in_one_package = self.packages.iter().map(|package| {
            let is_candidate = |unit: &usize| candidates.binary_search(unit).is_ok();
            take_least_loaded(package.iter().copied().filter(is_candidate).collect())
        });
        let max_load = self.get_max_load(&best);
        (in_one_package.into_iter())
            .find(|units| units.len() == width && self.get_max_load(units) <= max_load)
            .unwrap_or(best)
    }

    fn get_max_load(&self, units: &[usize]) -> u32 {
        units.iter().map(|&unit| self.unit_loads[unit]).max().unwrap_or(0)
    }

    /// Returns, for each object, how many units each of its ranks gets in a group of `rank_count`.
    /// Objects that have units in common, as GPUs do, divide them.
    fn count_shares(&self, policy: &BindingPolicy, rank_count: usize) -> Vec<usize> {
        let mut rank_counts = vec![0; self.objects.len()];
        for local_rank in 0..rank_count {
            rank_counts[self.select_object(policy, local_rank, rank_count)] += 1;
        }
        let count_share = |object: &Object| {
            let overlaps = |(other, _): &(&Object, &usize)| {
                other.units.iter().any(|unit| object.units.binary_search(unit).is_ok())
            };
            let sharing = self.objects.iter().zip(&rank_counts).filter(overlaps);
            let sharing_count: usize = sharing.map(|(_, count)| count).sum();
            (object.units.len() / sharing_count.max(1)).max(1)
        };
        self.objects.iter().map(count_share).collect()
    }
}
