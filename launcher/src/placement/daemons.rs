//! Places the applications of a spawn, with a debugger's daemons beside the ranks that they debug.

use std::collections::{BTreeMap, BTreeSet};

use wireup_protocol::spawn::{DaemonCount, SpawnApp, SpawnRequest};
use wireup_types::{NodeId, ProcMap, Rank};

use super::{MapBy, Mapping, Placement, PlacementError};

impl Placement {
    /// Places the ranks of `request`, and also returns each program's first rank. `target_map` is the
    /// map of its `PMIX_DEBUG_TARGET`. `count_live_ranks` returns `None` for a lost node.
    pub(crate) fn place_spawn_request(
        &self,
        request: &SpawnRequest,
        mapping: Mapping,
        target_map: Option<&ProcMap>,
        count_live_ranks: impl Fn(NodeId) -> Option<u32>,
    ) -> Result<(ProcMap, Vec<Rank>), PlacementError> {
        let apps = Vec::from_iter(&request.apps);
        match target_map {
            Some(target_map) => self.place_daemons(&apps, mapping, target_map, count_live_ranks),
            None if request.is_cospawn() => self.place_cospawn(&apps, mapping, count_live_ranks),
            None => self.place_spawn_apps(&apps, mapping, count_live_ranks),
        }
    }

    /// Places the daemons `apps` on the nodes of `target_map`.
    fn place_daemons(
        &self,
        apps: &[&SpawnApp],
        mapping: Mapping,
        target_map: &ProcMap,
        count_live_ranks: impl Fn(NodeId) -> Option<u32>,
    ) -> Result<(ProcMap, Vec<Rank>), PlacementError> {
        match apps.iter().find_map(|app| app.daemons.as_ref()?.count) {
            Some(_) if apps.len() > 1 => Err(PlacementError::Conflict(
                "daemons that are counted by their target must run one program",
            )),
            Some(count) => Ok((map_counted_daemons(target_map, count)?, vec![Rank(0)])),
            None => {
                let target_nodes = BTreeSet::from_iter(target_map.nodes());
                let result = self.place_spawn_apps(apps, mapping, |node| {
                    count_live_ranks(node).filter(|_| target_nodes.contains(&node))
                });
                result.map_err(|error| match error {
                    PlacementError::NoAvailableHost => PlacementError::Conflict(
                        "each host of the daemons is lost, full, or has no rank of their target",
                    ),
                    other => other,
                })
            }
        }
    }

    /// Applies `mapping` to those of `apps` that are not daemons, and then distributes the ranks of
    /// each other program round-robin over their nodes.
    fn place_cospawn(
        &self,
        apps: &[&SpawnApp],
        mapping: Mapping,
        count_live_ranks: impl Fn(NodeId) -> Option<u32>,
    ) -> Result<(ProcMap, Vec<Rank>), PlacementError> {
        let targets = Vec::from_iter(apps.iter().copied().filter(|app| app.daemons.is_none()));
        let (target_map, mut target_bounds) =
            self.place_spawn_apps(&targets, mapping, &count_live_ranks)?;
        target_bounds.push(Rank(target_map.size()));
        let mut target_ranges = target_bounds.array_windows().map(|[start, end]| start.0..end.0);
        let by_node = Mapping { by: MapBy::Node, ..Mapping::default() };
        let (mut node_by_rank, mut app_starts) = (Vec::new(), Vec::new());
        for &app in apps {
            let daemon_map;
            let (proc_map, ranks) = if app.daemons.is_some() {
                // Equal loads keep the daemons in the order of the nodes.
                daemon_map = self.place_daemons(&[app], by_node, &target_map, |_| Some(0))?.0;
                (&daemon_map, 0..daemon_map.size())
            } else {
                (&target_map, target_ranges.next().expect("each target has a range of ranks"))
            };
            if node_by_rank.len() + ranks.len() > Self::MAX_RANKS as usize {
                return Err(PlacementError::TooManyRanks);
            }
            app_starts.push(Rank(node_by_rank.len() as u32));
            for (node, ranks) in proc_map.split_by_node(ranks) {
                node_by_rank.extend(ranks.map(|_| node));
            }
        }
        let proc_map = ProcMap::from_iter(node_by_rank);
        let is_overfull = |(&node, &count): (&NodeId, &u64)| {
            count + u64::from(count_live_ranks(node).unwrap_or(0)) > Self::MAX_RANKS_PER_NODE.into()
        };
        if count_ranks_by_node(&proc_map).iter().any(is_overfull) {
            return Err(PlacementError::TooManyRanks);
        }
        Ok((proc_map, app_starts))
    }
}

fn count_ranks_by_node(proc_map: &ProcMap) -> BTreeMap<NodeId, u64> {
    let mut counts = BTreeMap::new();
    for (node, ranks) in proc_map.split_by_node(0..proc_map.size()) {
        *counts.entry(node).or_default() += ranks.len() as u64;
    }
    counts
}

/// Maps `count` daemons to each node of `target_map`.
fn map_counted_daemons(
    target_map: &ProcMap,
    count: DaemonCount,
) -> Result<ProcMap, PlacementError> {
    let mut counts = count_ranks_by_node(target_map);
    for total in counts.values_mut() {
        *total = match count {
            DaemonCount::PerNode(count) => count.into(),
            DaemonCount::PerRank(count) => *total * u64::from(count),
        };
    }
    if counts.values().any(|&count| count > Placement::MAX_RANKS_PER_NODE.into())
        || counts.values().sum::<u64>() > Placement::MAX_RANKS.into()
    {
        return Err(PlacementError::TooManyRanks);
    }
    Ok(ProcMap::from_rank_counts(counts.into_iter().map(|(node, count)| (node, count as u32))))
}
