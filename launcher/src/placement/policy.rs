//! Fills in the defaults of [`MappingOptions`], and splits the result into the policy that chooses
//! each rank's host and the policy that each host applies to its own topology.

use wireup_topology::{BindingPolicy, Distribution, Extent, Level, LocalOrder, Overload, Target};

use super::{
    MapBy, Mapping, PlacementError,
    options::{BindPolicy, MapPolicy, MappingDefaults, MappingOptions, RankBy},
};
use crate::app::Binding;

impl MappingOptions {
    /// Rejects combinations in which one option would have no effect.
    pub(super) fn check_conflicts(&self) -> Result<(), PlacementError> {
        let binds_units =
            matches!(self.bind, None | Some(BindPolicy::Object(Level::Core | Level::Thread)));
        let is_listed = matches!(self.bind, Some(BindPolicy::Listed(_)));
        let has_cpus = self.get_width() > 1 || self.cpu_list.is_some();
        let has_layout = !matches!(self.map, None | Some(MapPolicy::Slot))
            || self.ranks_per_node.is_some()
            || self.rank_by.is_some();
        let is_sequence = self.map == Some(MapPolicy::Sequence);
        let conflicts = [
            (
                self.rankfile.is_some() && self.excludes_this_machine,
                "a rankfile cannot be used with nolocal",
            ),
            (
                self.get_width() > 1 && !binds_units,
                "PE=N needs --bind-to core or hwthread, or no --bind-to",
            ),
            (
                self.is_ordered && self.cpu_list.is_none(),
                "the qualifier `ordered` needs a CPU list",
            ),
            (
                self.is_ordered && !binds_units,
                "`ordered` needs --bind-to core or hwthread, or no --bind-to",
            ),
            (
                is_listed && self.cpu_list.is_some(),
                "--bind-to user:LIST cannot be used with a CPU list",
            ),
            (
                self.rankfile.is_some() && (has_layout || has_cpus || is_listed),
                "a rankfile cannot be used with another mapping, ranking or CPU list",
            ),
            (
                is_sequence && (self.ranks_per_node.is_some() || self.rank_by.is_some()),
                "--map-by seq cannot be used with -N or --rank-by",
            ),
        ];
        let conflict = conflicts.into_iter().find(|&(applies, _)| applies);
        conflict.map_or(Ok(()), |(_, message)| Err(PlacementError::Conflict(message)))
    }

    /// Returns the policy that chooses each rank's host.
    pub(super) fn to_mapping(&self) -> Mapping {
        let policy = self.to_binding_policy(u32::MAX);
        let (ranks_per_node, ranks_per_object) = match self.map {
            Some(MapPolicy::RanksPerObject(count, Target::Host)) => (Some(count), None),
            Some(MapPolicy::RanksPerObject(count, _)) => (None, Some(count)),
            _ => (None, None),
        };
        let repeats_hosts = self.defaults == MappingDefaults::Hydra
            && ranks_per_object.is_none()
            && self.rank_by.is_none()
            && !policy.assigns_gpus;
        let by = match self.map {
            _ if self.rankfile.is_some() => MapBy::Sequence,
            Some(MapPolicy::Sequence) => MapBy::Sequence,
            Some(MapPolicy::Node) => MapBy::Node,
            _ if self.is_spanning() => MapBy::Span,
            _ if repeats_hosts => MapBy::Cycle,
            _ => MapBy::Slot,
        };
        let ranks_per_node = self.ranks_per_node.or(ranks_per_node);
        let has_limit = ranks_per_node.or(ranks_per_object).is_some();
        let fills_capacity = self.get_width() > 1 || self.cpu_list.is_some() || policy.assigns_gpus;
        let needs_free_units = match policy.overload {
            _ if policy.extent == Extent::Unbound => false,
            Overload::Allow => false,
            Overload::Refuse => true,
            Overload::Unbind => policy.target != Target::Host,
        };
        Mapping {
            by,
            rank_by: self.get_rank_by(),
            ranks_per_node,
            ranks_per_object,
            oversubscribe: self.oversubscribe || self.defaults == MappingDefaults::Hydra,
            counts_cpus_as_slots: self.defaults == MappingDefaults::OpenMpi,
            counts_threads_as_slots: self.counts_threads_as_slots,
            prefers_capacity: !has_limit && (needs_free_units || policy.target == Target::Gpu),
            fills_capacity: !has_limit && fills_capacity,
        }
    }

    /// Returns the binding of a namespace of `rank_count` ranks, without a rankfile's CPUs.
    pub(crate) fn to_binding(&self, rank_count: u32) -> Binding {
        let policy = self.to_binding_policy(rank_count);
        let is_requested = self.bind.is_some()
            || self.cpus_per_rank.is_some()
            || self.cpu_list.is_some()
            || self.rankfile.is_some()
            || policy.assigns_gpus;
        Binding {
            is_optional: self.is_binding_optional || !is_requested,
            policy: (policy.extent != Extent::Unbound || policy.assigns_gpus).then_some(policy),
            report: self.report,
        }
    }

    pub(super) fn to_binding_policy(&self, rank_count: u32) -> BindingPolicy {
        let (target, unit) = (self.get_target(), self.get_unit());
        let extent = self.get_extent(rank_count);
        let is_object_chosen = self.get_chosen_target().is_some();
        let distribution = match self.map {
            Some(MapPolicy::RanksPerObject(count, _)) if is_object_chosen => {
                Distribution::Block(count)
            }
            _ if self.defaults == MappingDefaults::Wireup && !is_object_chosen => {
                Distribution::Proportional
            }
            _ => Distribution::RoundRobin,
        };
        let is_open_mpi = self.defaults == MappingDefaults::OpenMpi;
        let overload = match self.allows_overload {
            Some(true) => Overload::Allow,
            Some(false) => Overload::Refuse,
            None if self.get_width() > 1 || self.is_ordered => Overload::Refuse,
            None if !is_open_mpi || extent == Extent::Share => Overload::Allow,
            None if self.bind.is_some() || self.cpu_list.is_some() => Overload::Refuse,
            None => Overload::Unbind,
        };
        BindingPolicy {
            target,
            distribution,
            unit,
            unit_list: self.cpu_list.clone(),
            extent,
            prefers_one_package: !matches!(self.bind, Some(BindPolicy::Objects(..))),
            overload,
            order: match self.get_rank_by() {
                RankBy::Slot | RankBy::Node => LocalOrder::Mapped,
                RankBy::Fill => LocalOrder::Fill,
                RankBy::Span => LocalOrder::Span,
            },
            assigns_gpus: self.assigns_gpus || target == Target::Gpu,
        }
    }

    fn get_width(&self) -> u32 {
        self.cpus_per_rank.unwrap_or(1)
    }

    fn is_spanning(&self) -> bool {
        self.spans_hosts && !matches!(self.map, Some(MapPolicy::RanksPerObject(..)))
    }

    fn get_unit(&self) -> Level {
        let uses_threads = self.counts_hardware_threads
            || self.bind == Some(BindPolicy::Object(Level::Thread))
            || self.get_chosen_target() == Some(Target::Level(Level::Thread));
        match self.bind {
            Some(BindPolicy::Objects(level, _)) => level,
            Some(BindPolicy::Object(Level::Core)) if self.get_width() > 1 => Level::Core,
            _ if uses_threads => Level::Thread,
            _ => Level::Core,
        }
    }

    /// Returns the objects below the host that `--map-by` names.
    fn get_chosen_target(&self) -> Option<Target> {
        match self.map {
            Some(MapPolicy::Object(target) | MapPolicy::RanksPerObject(_, target)) => {
                (target != Target::Host).then_some(target)
            }
            _ => None,
        }
    }

    fn get_target(&self) -> Target {
        let unit = Target::Level(self.get_unit());
        let has_explicit_cpus = self.rankfile.is_some()
            || self.is_ordered
            || matches!(self.bind, Some(BindPolicy::Listed(_)));
        let has_host_policy = self.map.is_some() || self.ranks_per_node.is_some();
        let is_open_mpi = self.defaults == MappingDefaults::OpenMpi;
        match (self.get_chosen_target(), &self.bind) {
            // `core:PE=2` asks for consecutive cores.
            _ if self.get_width() > 1 && self.map == Some(MapPolicy::Object(unit)) => Target::Host,
            (Some(target), _) => target,
            _ if has_explicit_cpus => Target::Host,
            _ if self.assigns_gpus => Target::Gpu,
            _ if self.get_width() > 1 => Target::Host,
            _ if is_open_mpi && (has_host_policy || self.cpu_list.is_some()) => Target::Host,
            (None, Some(BindPolicy::Object(level))) => Target::Level(*level),
            (None, None) if is_open_mpi => unit,
            _ => Target::Host,
        }
    }

    fn get_extent(&self, rank_count: u32) -> Extent {
        let is_open_mpi = self.defaults == MappingDefaults::OpenMpi;
        let target = self.get_target();
        let is_whole_list = self.cpu_list.is_some()
            && target == Target::Host
            && match self.bind {
                None => true,
                // Open MPI 5 treats a CPU list as a mapping policy, which overrides the level.
                Some(BindPolicy::Object(_)) => is_open_mpi && self.map.is_none(),
                _ => false,
            };
        match &self.bind {
            Some(BindPolicy::None) if self.cpu_list.is_some() => Extent::AllUnits,
            Some(BindPolicy::None) => Extent::Unbound,
            Some(BindPolicy::Listed(selections)) => Extent::ByLocalRank(selections.clone()),
            Some(BindPolicy::Objects(_, count)) => Extent::Units(*count),
            _ if self.rankfile.is_some() => Extent::ByRank(Vec::new()),
            _ if self.get_width() > 1 || self.is_ordered => Extent::Units(self.get_width()),
            _ if is_whole_list => Extent::AllUnits,
            Some(BindPolicy::Object(level)) => Extent::Object(*level),
            None if self.cpus_per_rank.is_some() => Extent::Units(1),
            None => match (self.defaults, target) {
                (_, Target::Gpu) => Extent::Share,
                (MappingDefaults::OpenMpi, _) if self.oversubscribe && self.cpu_list.is_none() => {
                    Extent::Unbound
                }
                (MappingDefaults::OpenMpi, Target::Host) if rank_count <= 2 => Extent::Units(1),
                (MappingDefaults::OpenMpi, Target::Host) => Extent::Object(Level::Numa),
                (MappingDefaults::Hydra, _) if self.cpu_list.is_none() => Extent::Unbound,
                (MappingDefaults::Wireup, _) if self.has_openmp_binding => Extent::Share,
                (_, Target::Level(level)) => Extent::Object(level),
                (_, Target::Host) => Extent::Unbound,
            },
        }
    }

    fn get_rank_by(&self) -> RankBy {
        let is_by_object = match self.map {
            Some(MapPolicy::Object(_)) => self.defaults != MappingDefaults::Hydra,
            Some(_) => false,
            None => self.defaults == MappingDefaults::OpenMpi,
        };
        self.rank_by.unwrap_or(match self.map {
            Some(MapPolicy::Node) => RankBy::Node,
            _ if self.is_spanning() => RankBy::Span,
            _ if is_by_object || self.get_target() == Target::Gpu => RankBy::Fill,
            _ => RankBy::Slot,
        })
    }
}
