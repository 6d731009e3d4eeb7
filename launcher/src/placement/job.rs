//! Places a job according to its [`MappingOptions`], and consults topologies only if it must.

use std::{env, ffi::OsString};

use wireup_topology::{Assignment, BindingPolicy, CpuAllocator, Extent, Machine};
use wireup_types::{NodeId, Rank};

use super::{
    AppRequirements, HostCapacity, MapBy, Mapping, MappingDefaults, MappingOptions, Node,
    Placement, PlacementError, RankBy,
    host::{NodeRanks, load_this_machine},
    rankfile::read_rankfile,
};
use crate::{
    app::{AppContext, Binding},
    environment::Variables,
    hosts::{Host, HostOrigin, exclude_this_machine, get_hostname},
};

/// Asks hosts how many ranks they can take.
pub trait HostProbe {
    /// Returns the capacity of each of `nodes` under `policy`, for ranks with the variables `exports`.
    fn probe_hosts(
        &self,
        nodes: &[Node],
        policy: &BindingPolicy,
        exports: &Variables,
    ) -> Result<Vec<HostCapacity>, PlacementError>;
}

/// Where the hosts' topologies come from.
pub enum TopologySource {
    /// Each host discovers its own.
    Hosts(Box<dyn HostProbe>),
    /// Every host is assumed to be like this machine.
    ThisMachine,
    /// Every host is assumed to be like the given machine.
    Assumed(Machine),
}

/// A job to place.
pub struct JobRequest<'a> {
    /// The job's host list.
    pub hosts: &'a [Host],
    /// The rank count and hosts of each program.
    pub requirements: &'a [AppRequirements],
    /// The programs, in the order of `requirements`.
    pub apps: &'a [AppContext],
    /// The mapping, ranking and binding options.
    pub options: &'a MappingOptions,
    /// Where topologies come from, if any is needed.
    pub topologies: &'a TopologySource,
}

impl JobRequest<'_> {
    /// Returns the host of each rank, and the binding that each host applies.
    pub fn place(&self) -> Result<(Placement, Binding), PlacementError> {
        let Self { options, requirements, .. } = *self;
        options.check_conflicts()?;
        let mapping = options.to_mapping();
        let (mut hosts, mut selections) = (self.hosts, Vec::new());
        let rankfile_hosts: Vec<Host>;
        if let Some(path) = &options.rankfile {
            if requirements.iter().any(|app| app.hosts.is_some()) {
                return Err(PlacementError::Conflict(
                    "a rankfile cannot be used with a program's own hosts",
                ));
            }
            let entries = read_rankfile(path, hosts);
            let entries = entries.map_err(|error| PlacementError::Rankfile(path.clone(), error))?;
            (rankfile_hosts, selections) = entries.into_iter().unzip();
            hosts = &rankfile_hosts;
        }
        let mut requirements = requirements.to_vec();
        let remote_hosts: Vec<Host>;
        if options.excludes_this_machine {
            remote_hosts = exclude_this_machine(hosts.to_vec())?;
            hosts = &remote_hosts;
            for app in &mut requirements {
                app.hosts = app.hosts.take().map(exclude_this_machine).transpose()?;
            }
        }
        // Without a host list, Hydra has one slot.
        if let [host] = hosts
            && host.origin == HostOrigin::LocalNode
            && mapping.by == MapBy::Cycle
            && mapping.ranks_per_node.is_none()
        {
            requirements
                .iter_mut()
                .filter(|app| app.hosts.is_none())
                .for_each(|app| _ = app.rank_count.get_or_insert(1));
        }
        let measure_hosts = |nodes: &[Node]| self.measure_hosts(nodes, mapping);
        let placement = Placement::with_capacities(hosts, &requirements, mapping, measure_hosts)?;
        let mut binding = options.to_binding(placement.rank_count());
        if let Some(BindingPolicy { extent: Extent::ByRank(by_rank), .. }) = &mut binding.policy {
            *by_rank = selections;
        }
        Ok((placement, binding))
    }

    /// Returns the CPUs and the GPU that each rank would get, in rank order, if every host were like
    /// the assumed machine.
    pub fn preview(
        &self,
        placement: &Placement,
        policy: &BindingPolicy,
    ) -> Result<Vec<Assignment>, PlacementError> {
        let idle_allocator = self.load_assumed_machine(policy)?;
        let get_variable = |app: usize, name: &str| self.get_variable(app, name);
        let mut ranks_by_node = vec![Vec::new(); placement.node_count()];
        for (NodeId(node), ranks) in placement.proc_map.split_by_node(0..placement.rank_count()) {
            ranks_by_node[node as usize].extend(ranks.map(Rank));
        }
        let local_nodes = placement.nodes.iter().filter(|node| node.is_local());
        let local_count: u32 = local_nodes.map(|node| node.rank_count).sum();
        let mut preceding_count = 0;
        let mut assignments = vec![Assignment::default(); placement.rank_count() as usize];
        for (node, ranks) in placement.nodes.iter().zip(&ranks_by_node) {
            let mut neighbor_counts = (0, 0);
            if node.is_local() {
                neighbor_counts =
                    (preceding_count, local_count - preceding_count - node.rank_count);
                preceding_count += node.rank_count;
            }
            let assigned = NodeRanks { ranks, app_starts: &placement.app_starts, neighbor_counts }
                .assign(&mut idle_allocator.clone(), policy, &get_variable)
                .map_err(|error| PlacementError::on_host(&node.name, error))?;
            for (rank, assignment) in ranks.iter().zip(assigned) {
                assignments[rank.0 as usize] = assignment;
            }
        }
        Ok(assignments)
    }

    /// Returns the capacity of each of `nodes`, or none if the placement does not depend on them.
    fn measure_hosts(
        &self,
        nodes: &[Node],
        mapping: Mapping,
    ) -> Result<Vec<HostCapacity>, PlacementError> {
        if mapping.by.follows_list_order() {
            return Ok(Vec::new());
        }
        let policy = self.options.to_binding_policy(u32::MAX);
        let measure_assumed = || {
            let allocator = self.load_assumed_machine(&policy)?;
            HostCapacity::measure(&allocator, &policy, &|name| self.get_variable(0, name))
                .map_err(|error| PlacementError::on_host(&nodes[0].name, error))
        };
        let app_hosts = self.requirements.iter().filter_map(|app| app.hosts.as_ref()).flatten();
        let has_unstated_slots =
            self.hosts.iter().chain(app_hosts).any(|host| host.may_oversubscribe);
        let has_default_count = self.requirements.iter().any(|app| app.rank_count.is_none());
        // Asking the hosts costs a second login. Ranks with one core each are presumed to fit where
        // they would fit on this machine, and a host on which they do not fit detects that itself.
        let may_exceed_capacity = || {
            let max_slots = nodes.iter().map(|node| node.slots).max().unwrap_or(0);
            mapping.fills_capacity
                || self.options.defaults != MappingDefaults::OpenMpi
                || measure_assumed().is_ok_and(|capacity| capacity.rank_count < max_slots)
        };
        let is_spanning = mapping.by == MapBy::Span || mapping.rank_by == RankBy::Span;
        let is_needed = mapping.ranks_per_object.is_some()
            || (mapping.counts_cpus_as_slots && has_unstated_slots)
            || (mapping.fills_capacity && has_default_count)
            || (nodes.len() > 1
                && (is_spanning || (mapping.prefers_capacity && may_exceed_capacity())));
        match self.topologies {
            _ if !is_needed => Ok(Vec::new()),
            TopologySource::Hosts(probe) if !nodes.iter().all(Node::is_local) => {
                probe.probe_hosts(nodes, &policy, &self.apps[0].exports)
            }
            _ => Ok(vec![measure_assumed()?; nodes.len()]),
        }
    }

    fn load_assumed_machine(&self, policy: &BindingPolicy) -> Result<CpuAllocator, PlacementError> {
        match self.topologies {
            TopologySource::Assumed(machine) => {
                Ok(CpuAllocator::new(machine.clone(), &machine.cpus))
            }
            _ => load_this_machine(policy.assigns_gpus)
                .map_err(|error| PlacementError::on_host(&get_hostname(), error)),
        }
    }

    fn get_variable(&self, app: usize, name: &str) -> Option<String> {
        find_variable(&self.apps[app].exports, name)
    }
}

/// Returns the last value of `name` in `overrides`, else its value in this process's environment.
pub fn find_variable(overrides: &[(OsString, OsString)], name: &str) -> Option<String> {
    let value = overrides.iter().rfind(|(key, _)| key == name).map(|(_, value)| value.clone());
    value.or_else(|| env::var_os(name)).map(|value| value.to_string_lossy().into_owned())
}
