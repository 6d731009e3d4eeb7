//! Namespaces, and the mapping of their ranks to nodes.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{NodeId, Rank, Value, limits};

/// A namespace's numeric ID. The host assigns IDs from zero, with the same values on every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u32);

impl From<JobId> for usize {
    #[inline]
    fn from(job: JobId) -> Self {
        job.0 as usize
    }
}

/// A process, identified by its numeric namespace ID and its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcId {
    /// The process's namespace.
    pub job: JobId,
    /// The process's rank in that namespace.
    pub rank: Rank,
}

/// The description of a namespace that a host registers with one agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    /// The namespace's ID.
    pub id: JobId,
    /// The namespace's name.
    pub namespace: String,
    /// The node of each rank.
    pub proc_map: ProcMap,
    /// The first rank of each application, in ascending order.
    pub app_starts: Vec<Rank>,
    /// The reserved keys that cannot be derived from the other fields. Job-level keys have
    /// [`Rank::WILDCARD`].
    pub info: Vec<(Rank, String, Value)>,
}

/// The information from which a rank resolves a namespace's processes and derives their reserved
/// keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobInfo {
    /// The namespace's name.
    pub namespace: Arc<str>,
    /// The node of each rank.
    pub proc_map: ProcMap,
    /// The first rank of each application, in ascending order.
    pub app_starts: Vec<Rank>,
    /// The host name of every node, including nodes with no rank of this namespace. The list is the
    /// same in all namespaces.
    pub hostnames: Arc<[String]>,
    /// The number of ranks in earlier namespaces.
    pub ranks_before: RankCounts,
}

/// The number of ranks in the namespaces that precede one namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankCounts {
    /// The number on all nodes.
    pub total: u32,
    /// The numbers other than zero on the namespace's own nodes, in ascending order of node. They are the
    /// first node ranks, so they count only some of the ranks that have ended once a node has had 65,536.
    pub by_node: Box<[(NodeId, u32)]>,
}

impl RankCounts {
    /// Returns the number on `node`, which must have ranks of the namespace.
    pub fn get_count(&self, node: NodeId) -> u32 {
        let index = self.by_node.binary_search_by_key(&node, |&(node, _)| node);
        index.map_or(0, |index| self.by_node[index].1)
    }
}

/// Maps each rank to its node, as ranges of consecutive ranks that share a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<RankRange>")]
pub struct ProcMap {
    ranges: Vec<RankRange>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct RankRange {
    ranks: Range<u32>,
    node: NodeId,
    /// The number of lower ranks on the same node.
    first_local_rank: u32,
}

impl TryFrom<Vec<RankRange>> for ProcMap {
    type Error = &'static str;

    fn try_from(ranges: Vec<RankRange>) -> Result<Self, Self::Error> {
        let size =
            ranges.iter().try_fold(0, |next_rank, RankRange { ranks, first_local_rank, .. }| {
                (ranks.start == next_rank && !ranks.is_empty() && *first_local_rank <= next_rank)
                    .then_some(ranks.end)
            });
        let is_valid = size.is_some_and(|size| size <= limits::RANKS);
        is_valid
            .then_some(Self { ranges })
            .ok_or("the process map does not assign each rank to exactly one node")
    }
}

impl FromIterator<NodeId> for ProcMap {
    /// Builds the map from the node of each rank, in rank order.
    fn from_iter<I: IntoIterator<Item = NodeId>>(nodes: I) -> Self {
        Self::from_rank_counts(nodes.into_iter().map(|node| (node, 1)))
    }
}

impl ProcMap {
    /// Builds the map from `(node, count)` pairs. Each pair assigns the next `count` ranks to
    /// `node`.
    pub fn from_rank_counts(counts: impl IntoIterator<Item = (NodeId, u32)>) -> Self {
        let (mut ranges, mut next_rank) = (Vec::<RankRange>::new(), 0);
        let mut ranks_per_node = std::collections::HashMap::new();
        for (node, count) in counts.into_iter().filter(|&(_, count)| count > 0) {
            let local_count = ranks_per_node.entry(node).or_insert(0);
            match ranges.last_mut() {
                Some(range) if range.node == node => range.ranks.end += count,
                _ => ranges.push(RankRange {
                    ranks: next_rank..next_rank + count,
                    node,
                    first_local_rank: *local_count,
                }),
            }
            *local_count += count;
            next_rank += count;
        }
        Self { ranges }
    }

    /// Returns the number of ranks.
    pub fn size(&self) -> u32 {
        self.ranges.last().map_or(0, |range| range.ranks.end)
    }

    /// Returns the node of `rank`, or `None` if `rank` is out of range.
    pub fn node_of(&self, rank: Rank) -> Option<NodeId> {
        self.ranges_from(rank.0).first().map(|range| range.node)
    }

    /// Returns the number of lower ranks on the node of `rank`.
    pub fn local_rank(&self, rank: Rank) -> Option<u32> {
        self.ranges_from(rank.0)
            .first()
            .map(|range| range.first_local_rank + rank.0 - range.ranks.start)
    }

    /// Returns the ranks on `node` in ascending order.
    pub fn ranks_on(&self, node: NodeId) -> impl Iterator<Item = Rank> {
        self.ranges
            .iter()
            .filter(move |range| range.node == node)
            .flat_map(|range| range.ranks.clone())
            .map(Rank)
    }

    /// Splits `ranks` into ranges that each lie on one node.
    pub fn split_by_node(&self, ranks: Range<u32>) -> impl Iterator<Item = (NodeId, Range<u32>)> {
        self.ranges_from(ranks.start)
            .iter()
            .take_while(move |range| range.ranks.start < ranks.end)
            .map(move |range| {
                (range.node, range.ranks.start.max(ranks.start)..range.ranks.end.min(ranks.end))
            })
    }

    /// Returns the nodes that have ranks, ordered by their lowest rank.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.ranges.iter().filter(|range| range.first_local_rank == 0).map(|range| range.node)
    }

    fn ranges_from(&self, rank: u32) -> &[RankRange] {
        &self.ranges[self.ranges.partition_point(|range| range.ranks.end <= rank)..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encoding;

    fn round_trip(ranges: &[(Range<u32>, u32)]) -> Option<ProcMap> {
        let range =
            |(ranks, first_local_rank)| RankRange { ranks, node: NodeId(0), first_local_rank };
        let mut bytes = Vec::new();
        encoding::append(
            &ProcMap { ranges: ranges.iter().cloned().map(range).collect() },
            &mut bytes,
        );
        postcard::from_bytes(&bytes).ok()
    }

    #[test]
    fn deserialize_rejects_a_map_that_does_not_assign_each_rank_once() {
        assert_eq!(round_trip(&[(0..3, 0)]), Some(ProcMap::from_iter([NodeId(0); 3])));
        for second in [(3..4, 0), (1..4, 0), (2..2, 0), (2..4, u32::MAX), (2..u32::MAX, 0)] {
            assert_eq!(round_trip(&[(0..2, 0), second]), None);
        }
    }
}
