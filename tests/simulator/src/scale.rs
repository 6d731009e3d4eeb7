//! Models the time of one modex among many nodes.
//!
//! The engine runs on the virtual clock of the [engine simulation](crate::engine). The CPU times that
//! the model adds are measured first, on this machine, by running the real code.

use std::time::{Duration, Instant};

use wireup_agent_core::Store;
use wireup_collectives::AlgorithmConfig;
use wireup_protocol::store::{Block, Entry, StoreKey};
use wireup_shm::Arena;
use wireup_types::{Encoded, JobId, NodeId, ProcId, Rank};

use crate::engine::{CpuCosts, Network, RunReport, Scenario, Simulation};

/// The key of each rank's one value.
const KEY: &str = "endpoint";
const STORE_ROUNDS: usize = 7;
/// Larger chunks bound the number of events, and only delay the forwarding of bytes.
const MAX_CHUNKS_PER_BUFFER: usize = 64;

/// The data of a modex.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The number of nodes.
    pub node_count: u32,
    /// The number of ranks on each node, each of which commits one value.
    pub ranks_per_node: u32,
    /// The total size of one node's values.
    pub bytes_per_node: usize,
    /// The first node contributes nothing, so the blocks cannot be padded to one size.
    pub is_uneven: bool,
}

/// The measured times of one node's store for one [`Shape`].
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreTimes {
    /// Encodes the node's own block.
    pub encode: Duration,
    /// Publishes the blocks of all other nodes, if they are padded to one size.
    pub publish_array: Duration,
    /// Adds those blocks to the directory, where they replace the blocks of the previous modex. For
    /// padded blocks, the agent does that after the modex has ended.
    pub index: Duration,
    /// Allocates the pages of the receive buffer. Later modexes reuse them.
    pub first_touch: Duration,
}

impl Shape {
    fn list_entries<'a>(
        &self,
        node: u32,
        version: u64,
        value: &'a [u8],
    ) -> impl ExactSizeIterator<Item = Entry<'a>> + use<'a> {
        (node * self.ranks_per_node..(node + 1) * self.ranks_per_node).map(move |rank| {
            let key = StoreKey::new(ProcId { job: JobId(0), rank: Rank(rank) }, KEY);
            Entry { key, version, value: Encoded(value) }
        })
    }

    fn create_value(&self) -> Vec<u8> {
        vec![1; self.bytes_per_node.div_ceil(self.ranks_per_node as usize)]
    }

    /// Returns the size of a node's block, with its header, index and keys.
    pub fn compute_block_size(&self) -> usize {
        let value = self.create_value();
        let entry_bytes = self.list_entries(0, 1, &value).map(|entry| entry.size()).sum();
        if value.is_empty() {
            0
        } else {
            Block::compute_size(self.ranks_per_node as usize, entry_bytes)
        }
    }

    /// Runs several modexes through a real store, and returns the median times.
    pub fn measure_store(&self) -> Result<StoreTimes, Box<dyn std::error::Error>> {
        let (block_bytes @ 1.., value) = (self.compute_block_size(), self.create_value()) else {
            return Ok(StoreTimes::default());
        };
        let (node_count, page_size) = (self.node_count as usize, rustix::param::page_size());
        let mut store = Store::new(Arena::create("wireup-store")?, page_size, node_count)?;
        let [mut allocations, mut encodings, mut publications, mut indexings] =
            [(); 4].map(|()| Vec::new());
        for version in 1..=STORE_ROUNDS as u64 {
            let start = Instant::now();
            let extent = store.allocate_extent(block_bytes, node_count * block_bytes)?;
            allocations.push(start.elapsed());
            let start = Instant::now();
            for node in 0..self.node_count {
                let entries = self.list_entries(node, version, &value);
                let position = (node_count - node as usize) % node_count;
                Block::write(NodeId(node), block_bytes, entries, |offset, bytes| {
                    extent.region.write(position * block_bytes + offset, bytes);
                });
            }
            encodings.push(start.elapsed() / self.node_count);
            let start = Instant::now();
            store.publish_block_array(extent, block_bytes, 0..self.node_count, NodeId(0))?;
            publications.push(start.elapsed());
            let start = Instant::now();
            store.index_block_array()?;
            indexings.push(start.elapsed());
            if store.try_begin_reclaim(0) {
                store.finish_reclaim(Vec::new());
            }
        }
        let [encode, publish_array, index] =
            [encodings, publications, indexings].map(|mut times| {
                times.sort_unstable();
                times[STORE_ROUNDS / 2]
            });
        Ok(StoreTimes { encode, publish_array, index, first_touch: allocations[0] })
    }

    /// Simulates the modex twice. The first run measures the engine's mean time for a step.
    pub fn simulate(
        &self,
        algorithm: AlgorithmConfig,
        mut network: Network,
        times: StoreTimes,
    ) -> Result<RunReport, String> {
        let block_bytes = self.compute_block_size();
        let buffer_bytes = block_bytes * self.node_count as usize;
        network.chunk_bytes = network.chunk_bytes.max(buffer_bytes / MAX_CHUNKS_PER_BUFFER);
        let mut scenario =
            Scenario::single_collective(self.node_count, algorithm, network, block_bytes);
        if self.is_uneven {
            scenario.make_uneven();
        }
        let run = |costs| Simulation::new(&scenario).without_history(costs).run();
        let calibration = run(CpuCosts::default())?;
        let step_count: u64 = calibration.steps.iter().copied().map(u64::from).sum();
        run(CpuCosts {
            step: calibration.engine_time.as_nanos() as u64 / step_count,
            vote: times.encode.as_nanos() as u64,
            completion: times.index.as_nanos() as u64,
            array_completion: times.publish_array.as_nanos() as u64,
        })
    }
}
