//! `PMI_process_mapping`, from which MPICH learns which ranks share a node.

use foldhash::HashMap;
use wireup_types::ProcMap;

use crate::reply::MAX_VALUE_BYTES;

/// The node of each rank, as blocks of (first node, node count, ranks per node).
#[derive(Debug, PartialEq, Eq)]
pub enum ProcessMapping {
    /// The blocks list every rank.
    Complete(String),
    /// The blocks list one period of the placement. MPICH repeats them until every rank has a node,
    /// but Intel MPI does not.
    Periodic(String),
    /// The placement is too irregular to fit in a value. An MPI then compares host names.
    TooLong,
}

impl ProcessMapping {
    /// Returns the longest form of `map` that fits in a value.
    pub fn new(map: &ProcMap) -> Self {
        // A spawned namespace may use any subset of the nodes, so they are renumbered from zero.
        let numbers = HashMap::from_iter(map.nodes().zip(0..));
        let ranges = map.split_by_node(0..map.size());
        let nodes =
            ranges.flat_map(|(node, ranks)| std::iter::repeat_n(numbers[&node], ranks.len()));
        Self::from_nodes(&Vec::from_iter(nodes))
    }

    /// Like [`new`](Self::new), given the node of each rank.
    pub fn from_nodes(nodes: &[usize]) -> Self {
        let mut blocks: Vec<[usize; 3]> = Vec::new();
        for run in nodes.chunk_by(|a, b| a == b) {
            match blocks.last_mut() {
                Some([first, count, ranks_per_node])
                    if *first + *count == run[0] && *ranks_per_node == run.len() =>
                {
                    *count += 1
                }
                _ => blocks.push([run[0], 1, run.len()]),
            }
        }

        let (mut text, mut covered_ranks, mut period) = (String::from("(vector"), 0, None);
        for [first, count, ranks_per_node] in blocks {
            text += &format!(",({first},{count},{ranks_per_node})");
            covered_ranks += count * ranks_per_node;
            if text.len() + 1 >= MAX_VALUE_BYTES {
                return period.map_or(Self::TooLong, Self::Periodic);
            }
            let is_period = || {
                nodes[covered_ranks..].iter().zip(nodes).all(|(later, earlier)| later == earlier)
            };
            period = period.or_else(|| is_period().then(|| format!("{text})")));
        }
        Self::Complete(text + ")")
    }

    /// Returns the value that a rank reads.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Complete(text) | Self::Periodic(text) => Some(text),
            Self::TooLong => None,
        }
    }

    /// Returns the environment variable that makes Intel MPI compare host names, if it would misread
    /// the value. A server cannot tell Intel MPI from MPICH by its commands.
    pub fn get_fallback_variable(&self) -> Option<(&'static str, &'static str)> {
        matches!(self, Self::Periodic(_)).then_some(("I_MPI_NODEMAP_ALGORITHM", "pmi_alltoall"))
    }
}

#[cfg(test)]
mod tests {
    use super::ProcessMapping::{self, *};

    fn map_nodes(nodes: impl IntoIterator<Item = usize>) -> ProcessMapping {
        ProcessMapping::from_nodes(&Vec::from_iter(nodes))
    }

    #[test]
    fn from_nodes_lists_every_rank_if_that_fits() {
        assert_eq!(
            map_nodes((0..4096).map(|rank| rank / 8)),
            Complete("(vector,(0,512,8))".into())
        );
        assert_eq!(map_nodes((0..4099).map(|rank| rank % 8)), Periodic("(vector,(0,8,1))".into()));
        assert_eq!(map_nodes([0, 1, 0, 1]), Complete("(vector,(0,2,1),(0,2,1))".into()));
        assert_eq!(map_nodes([0, 0, 1, 2]), Complete("(vector,(0,1,2),(1,2,1))".into()));
        assert_eq!(map_nodes((0..3000).map(|rank| rank * 2 / 3)), TooLong);
    }
}
