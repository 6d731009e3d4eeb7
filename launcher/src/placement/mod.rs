//! Maps ranks to nodes, and describes how each node binds them.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `options` | Parses `--map-by` and `--bind-to`. |
//! | `policy` | Applies a launcher's defaults, and derives a [`Mapping`] and a binding policy. |
//! | `rankfile` | Parses a rankfile. |
//! | `job` | Places a job, and asks the hosts for their capacities if the result depends on them. |
//! | `slots` | Chooses the host of each rank. |
//! | `host` | What one host computes from its own topology. |
//! | `spawn` | Chooses the host of each spawned rank. |
//! | `daemons` | Places a spawn, with a debugger's daemons beside the ranks that they debug. |
//! | `spawn_options` | Applies the mapping and binding directives of a spawn. |

mod daemons;
mod host;
mod job;
mod options;
mod policy;
mod rankfile;
mod slots;
mod spawn;
mod spawn_options;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, fmt::Display, iter, path::PathBuf};

use wireup_types::{NodeId, ProcMap, Rank};

use self::slots::{assign_ranks, merge_host_slots};
pub use self::{
    host::{HostCapacity, NodeRanks, load_this_machine},
    job::{HostProbe, JobRequest, TopologySource, find_variable},
    options::{MappingDefaults, MappingOptions, OptionError, RankBy},
    rankfile::RankfileError,
    spawn_options::parse_spawn_options,
};
use crate::{
    error::SystemError,
    format::format_count,
    hosts::{
        Host, HostListError, get_hostname,
        identity::{HostIdentity, identify_hosts, strip_user},
    },
};

/// How ranks are distributed over the hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MapBy {
    /// Fill each host's slots before using the next host.
    #[default]
    Slot,
    /// Round-robin over the hosts.
    Node,
    /// Round-robin over the objects of all hosts.
    Span,
    /// One rank for each entry of the host list.
    Sequence,
    /// Fill the slots of each entry of the host list, and then start again.
    Cycle,
}

impl MapBy {
    /// Returns whether the host list alone determines the host of each rank.
    fn follows_list_order(self) -> bool {
        matches!(self, Self::Sequence | Self::Cycle)
    }
}

/// The policy that chooses the host of each rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mapping {
    /// The order in which hosts are filled.
    pub by: MapBy,
    /// The order in which the mapped ranks are numbered.
    pub rank_by: RankBy,
    /// The maximum number of each program's ranks on one host.
    pub ranks_per_node: Option<u32>,
    /// The maximum number of each program's ranks on one object.
    pub ranks_per_object: Option<u32>,
    /// Any host may receive more ranks than it has slots.
    pub oversubscribe: bool,
    /// A host without a slot count has a slot for each core, and that is a limit.
    pub counts_cpus_as_slots: bool,
    /// Such a host has a slot for each hardware thread instead.
    pub counts_threads_as_slots: bool,
    /// A host receives more ranks than its capacity only if no other host can take them.
    pub prefers_capacity: bool,
    /// The default number of ranks is the hosts' capacity instead of their slots.
    pub fills_capacity: bool,
}

/// The resources that one program requests.
#[derive(Clone, Debug, Default)]
pub struct AppRequirements {
    /// The number of ranks; one for each free slot if `None`.
    pub rank_count: Option<u32>,
    /// The program's own hosts, which replace the job's.
    pub hosts: Option<Vec<Host>>,
}

/// Ranks cannot be placed.
#[derive(Debug, thiserror::Error)]
pub enum PlacementError {
    /// The job would exceed [`Placement::MAX_RANKS`].
    #[error("a job has at most {} ranks", Placement::MAX_RANKS)]
    TooManyRanks,
    /// This many ranks on this host exceed [`Placement::MAX_RANKS_PER_NODE`].
    #[error("{0} ranks on {1} exceed the limit of {max} on one node", max = Placement::MAX_RANKS_PER_NODE)]
    TooManyRanksOnNode(u32, String),
    /// [`Mapping::ranks_per_node`] allows too few ranks.
    #[error(
        "{rank_count} ranks do not fit: -N or ppr allows {capacity} on {}",
        format_count(.host_count, "host")
    )]
    RanksPerNodeExceeded {
        /// The number of ranks requested.
        rank_count: u32,
        /// The number of ranks allowed.
        capacity: u32,
        /// The number of hosts.
        host_count: usize,
    },
    /// The hosts have too few slots.
    #[error(
        "cannot place {} in {}; add hosts or slots, or pass --oversubscribe",
        format_count(.rank_count, "rank"), format_count(.slot_count, "free slot")
    )]
    NotEnoughSlots {
        /// The number of ranks requested.
        rank_count: u32,
        /// The number of free slots.
        slot_count: u32,
    },
    /// The hosts' `max_slots` allow too few ranks.
    #[error("{rank_count} ranks do not fit: max_slots allows {slot_count}; add hosts")]
    MaxSlotsExceeded {
        /// The number of ranks requested.
        rank_count: u32,
        /// The number of ranks allowed.
        slot_count: u32,
    },
    /// A rankfile, or the host list of `--map-by seq`, has too few entries.
    #[error(
        "cannot place {}: the rankfile or host sequence has entries for {entry_count}",
        format_count(.rank_count, "rank")
    )]
    ListTooShort {
        /// The number of ranks requested.
        rank_count: u32,
        /// The number of unused entries.
        entry_count: u32,
    },
    /// A spawn's mapping or binding directive is invalid.
    #[error(transparent)]
    Option(#[from] OptionError),
    /// Two options contradict each other.
    #[error("{0}")]
    Conflict(&'static str),
    /// The rankfile at this path is invalid.
    #[error("rankfile {}: {}", .0.display(), .1)]
    Rankfile(PathBuf, RankfileError),
    /// A host cannot be reached, or the options cannot be applied to its topology.
    #[error("cannot map ranks on {hostname}: {reason}")]
    OnHost {
        /// The name of the host.
        hostname: String,
        /// The message of the host's error.
        reason: String,
    },
    /// A system call failed while the hosts were being asked for their capacities.
    #[error(transparent)]
    System(#[from] SystemError),
    /// No host can accept a spawned rank.
    #[error("all of its hosts are lost or full")]
    NoAvailableHost,
    /// A spawn names this host, which is not a node of the job.
    #[error("the job has no agent on {0}; add it to the host list")]
    UnknownHost(String),
    /// A spawn's host list is invalid, or `nolocal` leaves no host.
    #[error(transparent)]
    HostList(#[from] HostListError),
}

impl PlacementError {
    pub(crate) fn on_host(hostname: &str, reason: impl Display) -> Self {
        Self::OnHost { hostname: hostname.into(), reason: reason.to_string() }
    }
}

/// A job's nodes, and the node of each rank.
#[derive(Debug)]
pub struct Placement {
    pub(crate) nodes: Vec<Node>,
    /// The hosts that received no rank, and so are not nodes.
    idle_hosts: Vec<Node>,
    /// The total number of slots, if idle hosts are kept for spawned ranks.
    pub(crate) universe_size: Option<u32>,
    pub(crate) proc_map: ProcMap,
    /// The first rank of each program.
    pub(crate) app_starts: Vec<Rank>,
}

/// A host that takes part in a job.
#[derive(Debug)]
pub struct Node {
    pub(crate) name: String,
    pub(crate) identity: HostIdentity,
    /// The launch agent's host argument; `None` on this machine.
    pub(crate) login: Option<String>,
    pub(crate) rank_count: u32,
    pub(crate) slots: u32,
}

impl Placement {
    /// The maximum number of ranks in a job.
    pub const MAX_RANKS: u32 = wireup_types::limits::RANKS;
    /// The maximum number of ranks on a node: a PMIx local rank has 16 bits.
    pub const MAX_RANKS_PER_NODE: u32 = u16::MAX as u32;

    /// Places the ranks of each of `apps` in order, without any host's topology. This resolves the
    /// names that the user wrote.
    pub fn new(
        hosts: &[Host],
        apps: &[AppRequirements],
        mapping: Mapping,
    ) -> Result<Self, PlacementError> {
        Self::with_capacities(hosts, apps, mapping, |_| Ok(Vec::new()))
    }

    /// Like [`new`](Self::new). `measure_hosts` returns the capacity of each of the given machines,
    /// or none.
    fn with_capacities(
        hosts: &[Host],
        apps: &[AppRequirements],
        mapping: Mapping,
        measure_hosts: impl FnOnce(&[Node]) -> Result<Vec<HostCapacity>, PlacementError>,
    ) -> Result<Self, PlacementError> {
        let app_hosts = apps.iter().filter_map(|app| app.hosts.as_ref()).flatten();
        let entries: Vec<&Host> = hosts.iter().chain(app_hosts).collect();
        let identities = identify_hosts(&entries);
        // A machine is identified by its index in `candidates`.
        let (mut candidates, mut machine_by_identity) = (Vec::new(), HashMap::new());
        let mut machines = Vec::new();
        for (entry, identity) in iter::zip(entries, &identities) {
            let machine = *machine_by_identity.entry(identity).or_insert_with(|| {
                candidates.push(Node::new(&entry.name, identity));
                candidates.len() - 1
            });
            candidates[machine].slots = candidates[machine].slots.saturating_add(entry.slots);
            machines.push(machine);
        }
        let capacities = measure_hosts(&candidates)?;

        let mut machines = machines.into_iter();
        let mut job_slots = merge_host_slots(hosts, &mut machines, mapping, &capacities);
        if mapping.counts_cpus_as_slots && !capacities.is_empty() {
            for (machine, slots) in job_slots.iter().map(|slots| slots.get_machine_slots()) {
                candidates[machine].slots = slots;
            }
        }
        let mut machine_by_rank = Vec::new();
        let mut app_starts = Vec::new();
        for app in apps {
            let first_rank = machine_by_rank.len() as u32;
            let mut app_slots = (app.hosts.as_ref())
                .map(|hosts| merge_host_slots(hosts, &mut machines, mapping, &capacities));
            let slots = app_slots.as_mut().unwrap_or(&mut job_slots);
            let max_ranks = Self::MAX_RANKS - first_rank;
            machine_by_rank.extend(assign_ranks(slots, app.rank_count, mapping, max_ranks)?);
            app_starts.push(Rank(first_rank));
        }

        // Nodes are numbered in the order of their first ranks.
        let mut node_by_machine = vec![None; candidates.len()];
        let mut used_count = 0;
        let proc_map = (machine_by_rank.into_iter())
            .map(|machine| {
                candidates[machine].rank_count += 1;
                *node_by_machine[machine].get_or_insert_with(|| {
                    used_count += 1;
                    NodeId(used_count as u32 - 1)
                })
            })
            .collect();
        let mut numbered: Vec<_> = iter::zip(node_by_machine, candidates).collect();
        numbered.sort_by_key(|(id, _)| id.map_or(u32::MAX, |NodeId(index)| index));
        let mut nodes: Vec<Node> = numbered.into_iter().map(|(_, node)| node).collect();
        if let Some(node) = nodes.iter().find(|node| node.rank_count > Self::MAX_RANKS_PER_NODE) {
            return Err(PlacementError::TooManyRanksOnNode(node.rank_count, node.name.clone()));
        }
        let idle_hosts = nodes.split_off(used_count);
        Ok(Self { nodes, idle_hosts, universe_size: None, proc_map, app_starts })
    }

    /// Returns the number of ranks.
    pub fn rank_count(&self) -> u32 {
        self.proc_map.size()
    }

    /// Returns the number of nodes.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Returns whether every node is on this machine.
    pub fn is_local(&self) -> bool {
        self.nodes.iter().all(Node::is_local)
    }

    /// Iterates over the nodes, each with its name, its slots and its number of ranks.
    pub fn iter_hosts(&self) -> impl Iterator<Item = (&str, u32, u32)> {
        self.nodes.iter().map(|node| (node.name.as_str(), node.slots, node.rank_count))
    }

    /// Iterates over the ranks in order, each with its host name and the index of its program.
    pub fn iter_ranks(&self) -> impl Iterator<Item = (Rank, &str, usize)> {
        self.proc_map.split_by_node(0..self.rank_count()).flat_map(move |(node, ranks)| {
            let hostname = self.get_hostname(node);
            ranks.map(Rank).map(move |rank| (rank, hostname, get_app_index(&self.app_starts, rank)))
        })
    }

    pub(crate) fn get_hostname(&self, node: NodeId) -> &str {
        &self.nodes[node.0 as usize].name
    }
}

/// Returns the index of the program that `rank` runs.
pub(crate) fn get_app_index(app_starts: &[Rank], rank: Rank) -> usize {
    app_starts.partition_point(|&start| start <= rank) - 1
}

impl Node {
    fn new(listed_name: &str, identity: &HostIdentity) -> Self {
        let (name, login) = match identity {
            HostIdentity::ThisMachine => (get_hostname(), None),
            HostIdentity::LocalNode(_) => (listed_name.to_owned(), None),
            HostIdentity::Address(_) | HostIdentity::Unresolved(_) => {
                (strip_user(listed_name).to_owned(), Some(listed_name.to_owned()))
            }
        };
        Self { name, identity: identity.clone(), login, rank_count: 0, slots: 0 }
    }

    /// Returns whether the node is on the launcher's machine.
    pub fn is_local(&self) -> bool {
        self.login.is_none()
    }
}
