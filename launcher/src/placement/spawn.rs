//! Maps the ranks of a spawned namespace to nodes.

use std::{cmp::Reverse, collections::BinaryHeap, ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use wireup_protocol::spawn::SpawnApp;
use wireup_types::{NodeId, ProcMap, Rank};

use super::{Mapping, Node, Placement, PlacementError};
use crate::hosts::{
    Host,
    identity::{HostIdentity, identify_hosts, strip_domain},
    parse_list, read_host_names,
};

impl Placement {
    /// Makes the hosts that received no rank nodes too, so that spawned ranks can run there.
    pub fn include_idle_hosts(&mut self) {
        self.nodes.append(&mut self.idle_hosts);
        self.universe_size = self.nodes.iter().map(|node| node.slots).reduce(u32::saturating_add);
    }

    /// Like [`place_spawned`](Self::place_spawned), and reads the host files that `apps` name.
    pub(super) fn place_spawn_apps(
        &self,
        apps: &[&SpawnApp],
        mapping: Mapping,
        count_live_ranks: impl Fn(NodeId) -> Option<u32>,
    ) -> Result<(ProcMap, Vec<Rank>), PlacementError> {
        let get_host_list = |app: &&SpawnApp| match (&app.hosts, &app.host_file) {
            (None, Some(path)) => read_host_names(Path::new(OsStr::from_bytes(path))).map(Some),
            (host_list, _) => Ok(host_list.clone()),
        };
        let host_lists = apps.iter().map(get_host_list).collect::<Result<Vec<_>, _>>()?;
        let requirements =
            apps.iter().zip(&host_lists).map(|(app, list)| (app.rank_count, list.as_deref()));
        self.place_spawned(requirements, mapping, count_live_ranks)
    }

    /// Places `apps`, each a rank count with an optional host list. Also returns each program's
    /// first rank. `count_live_ranks` returns `None` for a lost node.
    ///
    /// Each rank goes to the node on which it results in the fewest ranks per slot. Slots are not a
    /// limit here, because most jobs fill them all at launch.
    pub(crate) fn place_spawned<'a>(
        &self,
        apps: impl Iterator<Item = (u32, Option<&'a str>)>,
        mapping: Mapping,
        count_live_ranks: impl Fn(NodeId) -> Option<u32>,
    ) -> Result<(ProcMap, Vec<Rank>), PlacementError> {
        let mut loads: Vec<_> =
            (0..self.nodes.len() as u32).map(NodeId).map(count_live_ranks).collect();
        let (mut node_by_rank, mut app_starts) = (Vec::new(), Vec::new());
        for (rank_count, host_list) in apps {
            let first_rank = node_by_rank.len();
            let mut candidates = match host_list {
                Some(host_list) => self.find_nodes(host_list)?,
                None => (0..self.nodes.len()).collect(),
            };
            candidates.retain(|&node| loads[node].is_some());
            candidates.sort_by_key(|&node| loads[node]);
            let rank_count = match (rank_count, mapping.ranks_per_node) {
                (0, Some(count)) => count.saturating_mul(candidates.len() as u32),
                (0, None) => {
                    return Err(PlacementError::Conflict(
                        "a spawn needs maxprocs unless it maps by ppr:N:node",
                    ));
                }
                _ => rank_count,
            };
            if rank_count > Self::MAX_RANKS - first_rank as u32 {
                return Err(PlacementError::TooManyRanks);
            }
            if let Some(nodes) = mapping.distribute_spawned(rank_count, &candidates)? {
                for node in nodes {
                    let load = loads[node].filter(|&load| load < Self::MAX_RANKS_PER_NODE);
                    loads[node] = Some(load.ok_or(PlacementError::NoAvailableHost)? + 1);
                    node_by_rank.push(NodeId(node as u32));
                }
                app_starts.push(Rank(first_rank as u32));
                continue;
            }
            let to_heap_entry = |node: usize, load: u32| {
                // A fixed-point number with 32 fractional bits.
                let ranks_per_slot =
                    (u64::from(load + 1) << 32) / u64::from(self.nodes[node].slots.max(1));
                (load < Self::MAX_RANKS_PER_NODE).then_some(Reverse((
                    ranks_per_slot,
                    node,
                    load + 1,
                )))
            };
            let mut heap: BinaryHeap<_> = candidates
                .into_iter()
                .filter_map(|node| to_heap_entry(node, loads[node]?))
                .collect();
            for _ in 0..rank_count {
                let Reverse((_, node, load)) = heap.pop().ok_or(PlacementError::NoAvailableHost)?;
                loads[node] = Some(load);
                heap.extend(to_heap_entry(node, load));
                node_by_rank.push(NodeId(node as u32));
            }
            node_by_rank[first_rank..].sort_unstable();
            app_starts.push(Rank(first_rank as u32));
        }
        Ok((node_by_rank.into_iter().collect(), app_starts))
    }

    /// Returns the distinct indices of the nodes in `host_list`.
    fn find_nodes(&self, host_list: &str) -> Result<Vec<usize>, PlacementError> {
        let find_node = |host: &Host| {
            let (name, iter_nodes) = (&host.name, || self.nodes.iter());
            // A name is resolved only if it matches no node's name.
            (iter_nodes().position(|node| node.name.eq_ignore_ascii_case(name)))
                .or_else(|| {
                    // A name without a domain abbreviates a full name, but domains may differ.
                    iter_nodes()
                        .position(|node| strip_domain(&node.name).eq_ignore_ascii_case(name))
                })
                .or_else(|| {
                    let identity = identify_hosts(&[host]).pop()?;
                    let is_short_form =
                        |node: &Node| node.name.eq_ignore_ascii_case(strip_domain(name));
                    // A scheduler's names are not resolved, so their addresses are unknown.
                    let is_unresolved =
                        |identity: &HostIdentity| matches!(identity, HostIdentity::Unresolved(_));
                    (iter_nodes().position(|node| node.identity == identity)).or_else(|| {
                        iter_nodes().position(|node| {
                            is_short_form(node)
                                && (is_unresolved(&identity) || is_unresolved(&node.identity))
                        })
                    })
                })
                .ok_or_else(|| PlacementError::UnknownHost(name.clone()))
        };
        let mut indices =
            parse_list(host_list)?.iter().map(find_node).collect::<Result<Vec<_>, _>>()?;
        indices.sort_unstable();
        indices.dedup();
        Ok(indices)
    }
}
