//! The directives `PMIX_MAPBY` and `PMIX_BINDTO` of a spawn.

use wireup_topology::Target;

use super::{MapBy, Mapping, MappingOptions, PlacementError, options::MapPolicy};
use crate::app::Binding;

/// Parses the directives. The binding is `None` if the namespace inherits the job's.
pub fn parse_spawn_options(
    map_by: Option<&str>,
    bind_to: Option<&str>,
) -> Result<(Mapping, Option<Binding>), PlacementError> {
    let mut options = MappingOptions::default();
    map_by.map(|text| options.apply_map_by(text)).transpose()?;
    bind_to.map(|text| options.apply_bind_to(text)).transpose()?;
    options.check_conflicts()?;
    let mapping = options.to_mapping();
    // Hosts are not asked for their topologies while the job runs.
    if !matches!(mapping.by, MapBy::Slot | MapBy::Node)
        || mapping.ranks_per_object.is_some()
        || options.excludes_this_machine
        || options.map == Some(MapPolicy::Object(Target::Gpu))
    {
        return Err(PlacementError::Conflict(
            "a spawn cannot map by gpu, seq, rankfile, span, nolocal, or ppr below the node",
        ));
    }
    let binding = options.to_binding(u32::MAX);
    Ok((mapping, (binding.policy.is_some() || bind_to.is_some()).then_some(binding)))
}

impl Mapping {
    /// Returns the node of each of `rank_count` spawned ranks, among `nodes`. Returns `None` if the
    /// mapping leaves that choice to the load of the nodes.
    pub(super) fn distribute_spawned(
        self,
        rank_count: u32,
        nodes: &[usize],
    ) -> Result<Option<Vec<usize>>, PlacementError> {
        let host_count = nodes.len();
        let block_len = match (self.ranks_per_node, self.by) {
            _ if nodes.is_empty() => return Err(PlacementError::NoAvailableHost),
            (Some(limit), _) if rank_count > limit.saturating_mul(host_count as u32) => {
                let capacity = limit * host_count as u32;
                return Err(PlacementError::RanksPerNodeExceeded {
                    rank_count,
                    capacity,
                    host_count,
                });
            }
            (Some(limit), _) => limit as usize,
            (None, MapBy::Node) => 1,
            (None, _) => return Ok(None),
        };
        Ok(Some(
            (0..rank_count as usize).map(|rank| nodes[rank / block_len % host_count]).collect(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn map_by_distributes_spawned_ranks_or_is_refused() {
        let distribute = |map_by, rank_count| {
            parse_spawn_options(Some(map_by), None)?.0.distribute_spawned(rank_count, &[4, 7])
        };
        assert_eq!(distribute("node", 3).unwrap(), Some(vec![4, 7, 4]));
        assert_eq!(distribute("ppr:2:node", 3).unwrap(), Some(vec![4, 4, 7]));
        assert_eq!(distribute("package:PE=2", 3).unwrap(), None);
        for refused in ["ppr:1:node", "ppr:2:package", "core:span", "gpu", "board"] {
            assert!(distribute(refused, 3).is_err(), "{refused}");
        }
    }

    #[test]
    fn binding_is_inherited_unless_a_directive_implies_one() {
        let is_bound = |map_by, bind_to| {
            parse_spawn_options(map_by, bind_to).unwrap().1.map(|binding| binding.policy.is_some())
        };
        assert_eq!(is_bound(Some("node"), None), None);
        assert_eq!(is_bound(Some("package"), None), Some(true));
        assert_eq!(is_bound(None, Some("none")), Some(false));
    }
}
