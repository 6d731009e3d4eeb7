//! Assigns each namespace its range of `PMIX_NODE_RANK` on each of its nodes.
//!
//! A node rank has 16 bits, and must be unique among a node's running processes. Ranges are consecutive
//! until they reach that limit, and then reuse those of the namespaces that have ended. All nodes register
//! and end namespaces in one order, and so assign the same ranges.

use std::{collections::BTreeMap, ops::Range};

use wireup_types::{JobInfo, NodeId, ProcMap};

const NODE_RANK_COUNT: u32 = 1 << u16::BITS;

#[derive(Debug)]
pub(crate) struct NodeRankAllocator {
    /// The end of the latest range on each node.
    ends: Vec<u32>,
    /// Some node has reached the limit, so each new range is the lowest that is free.
    has_wrapped: bool,
}

/// Returns the number of ranks on each node that has any.
fn count_ranks_by_node(map: &ProcMap) -> BTreeMap<NodeId, u32> {
    let mut counts = BTreeMap::new();
    for (node, ranks) in map.split_by_node(0..map.size()) {
        *counts.entry(node).or_default() += ranks.len() as u32;
    }
    counts
}

impl NodeRankAllocator {
    pub fn new(node_count: usize) -> Self {
        Self { ends: vec![0; node_count], has_wrapped: false }
    }

    /// Returns the first node ranks other than zero of a namespace with `map`, in ascending order of node.
    pub fn allocate<'a>(
        &mut self,
        map: &ProcMap,
        running_jobs: impl Iterator<Item = &'a JobInfo>,
    ) -> Box<[(NodeId, u32)]> {
        let counts = count_ranks_by_node(map);
        self.has_wrapped |=
            counts.iter().any(|(node, count)| self.ends[node.0 as usize] + count > NODE_RANK_COUNT);
        let mut used = BTreeMap::<NodeId, Vec<Range<u32>>>::new();
        for job in running_jobs.take_while(|_| self.has_wrapped) {
            for (node, count) in count_ranks_by_node(&job.proc_map) {
                let start = job.ranks_before.get_count(node);
                used.entry(node).or_default().push(start..start + count);
            }
        }
        let allocate = |(node, count): (NodeId, u32)| {
            let end = &mut self.ends[node.0 as usize];
            let start = match self.has_wrapped {
                true => find_gap(used.remove(&node).unwrap_or_default(), count),
                false => *end,
            };
            *end = start + count;
            (node, start)
        };
        counts.into_iter().map(allocate).filter(|&(_, start)| start > 0).collect()
    }
}

/// Returns the lowest start of `count` numbers that are in none of the `used` ranges.
fn find_gap(mut used: Vec<Range<u32>>, count: u32) -> u32 {
    used.sort_unstable_by_key(|range| range.start);
    used.into_iter()
        .fold(0, |start, range| if start + count <= range.start { start } else { range.end })
}

#[test]
fn allocate_reuses_only_the_node_ranks_of_ended_namespaces() {
    let (mut allocator, mut running, node) = (NodeRankAllocator::new(1), Vec::new(), NodeId(0));
    for round in 0..500 {
        let proc_map = ProcMap::from_rank_counts([(node, 1 + round * 37 % 1000)]);
        let by_node = allocator.allocate(&proc_map, running.iter());
        let ranks_before = wireup_types::RankCounts { total: 0, by_node };
        let (namespace, app_starts, hostnames) = Default::default();
        running.push(JobInfo { namespace, proc_map, app_starts, hostnames, ranks_before });
        let mut node_ranks = std::collections::BTreeSet::new();
        for JobInfo { proc_map, ranks_before, .. } in &running {
            let mut ranks = (0..proc_map.size()).map(|rank| ranks_before.get_count(node) + rank);
            assert!(ranks.all(|rank| rank < NODE_RANK_COUNT && node_ranks.insert(rank)));
        }
        if running.len() == 5 {
            running.remove(1 + round as usize % 4);
        }
    }
    assert!(allocator.has_wrapped);
}
