//! Describes a run of the engine: its operations, its network and its crashes.

use std::num::NonZeroU32;

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use wireup_collectives::{AlgorithmConfig, Radix, Team, Thresholds};
use wireup_types::NodeId;

/// Selection tables for blocks of up to 16 bytes. The last one mixes all three algorithms.
const TABLES: [&[Thresholds]; 4] = [
    AlgorithmConfig::TREE.table,
    AlgorithmConfig::BRUCK.table,
    AlgorithmConfig::RING.table,
    &[Thresholds::for_any_team(8, 16)],
];

/// Everything that decides a run. Times are in nanoseconds.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// Seeds the delays.
    pub seed: u64,
    /// How many nodes there are.
    pub nodes: u32,
    /// The algorithm.
    pub algorithm: AlgorithmConfig,
    /// The cost of messages.
    pub network: Network,
    /// The collectives, which all run at once.
    pub operations: Vec<Operation>,
    /// Each of these nodes stops after that many steps: events handled and outputs performed.
    pub crashes: Vec<(NodeId, u32)>,
    /// Each node learns of a crash at its own time, up to this much later.
    pub detection_delay: u64,
}

/// A message occupies its sender for `overhead` plus its size over the bandwidth, and arrives
/// `latency` plus up to `jitter` later.
#[derive(Clone, Copy, Debug)]
pub struct Network {
    /// Time on the wire.
    pub latency: u64,
    /// Random further time on the wire.
    pub jitter: u64,
    /// The sender's time for any message, and the receiver's.
    pub overhead: u64,
    /// The bandwidth.
    pub bytes_per_microsecond: u64,
    /// Bulk data moves in chunks of this many bytes.
    pub chunk_bytes: usize,
}

/// One operation ID, which its team uses for several rounds in a row.
#[derive(Clone, Debug)]
pub struct Operation {
    /// Who takes part.
    pub team: Team,
    /// How many times.
    pub rounds: u32,
    /// What each node of the team does in each round.
    pub calls: Vec<Call>,
}

/// One node's behaviour in an operation.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    /// Its first member arrives after `delay` and its last `skew` later, with `size` bytes. If there
    /// is a `deadline`, counted from the first, the node then floods a timeout.
    #[expect(missing_docs)]
    Arrives { delay: u64, skew: u64, size: usize, deadline: Option<u64> },
    /// Its members are gone: it votes only once another node announces the operation.
    Empty,
}

impl Scenario {
    /// One round among all `nodes`, who arrive together with `size` bytes each, and no failure.
    pub fn single_collective(
        nodes: u32,
        algorithm: AlgorithmConfig,
        network: Network,
        size: usize,
    ) -> Self {
        let call = Call::Arrives { delay: 0, skew: 0, size, deadline: None };
        let team = (0..nodes).map(NodeId).collect();
        let operations = vec![Operation { team, rounds: 1, calls: vec![call; nodes as usize] }];
        Self {
            seed: 0,
            nodes,
            algorithm,
            network,
            operations,
            crashes: Vec::new(),
            detection_delay: 0,
        }
    }

    /// Removes the first node's data, so that the blocks cannot be padded to one size.
    pub fn make_uneven(&mut self) {
        if let Call::Arrives { size, .. } = &mut self.operations[0].calls[0] {
            *size = 0;
        }
    }

    /// Overlapping teams of up to `max_nodes`, with uneven data, skew, deadlines and crashes.
    pub fn random(seed: u64, max_nodes: u32) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        // Small jobs are drawn more often: there, a few crashes reach more of their states.
        let node_limit = if rng.random_ratio(1, 4) { max_nodes } else { max_nodes.min(9) };
        let nodes = rng.random_range(1..=node_limit);
        let radix = Radix(NonZeroU32::new([1, 2, 2, 3, 4, 16][rng.random_range(0..6)]).unwrap());
        let algorithm = AlgorithmConfig { radix, table: TABLES[rng.random_range(0..TABLES.len())] };
        let jitter = [0, 2_000, 50_000][rng.random_range(0..3)];
        let network = Network {
            latency: 1_000,
            jitter,
            overhead: 100,
            bytes_per_microsecond: 1_000,
            chunk_bytes: 24,
        };
        let operations =
            (0..rng.random_range(1..=3)).map(|_| Operation::random(&mut rng, nodes)).collect();
        let crashes = (0..rng.random_range(0..=nodes.min(6)))
            .map(|_| {
                // Low IDs are drawn more often: those nodes are the root and its successors.
                let node_limit = if rng.random() { nodes } else { nodes.min(3) };
                let steps = [10, 40, 200][rng.random_range(0..3)];
                (NodeId(rng.random_range(0..node_limit)), rng.random_range(0..steps))
            })
            .collect();
        let detection_delay = [0, 5_000, 300_000][rng.random_range(0..3)];
        Self { seed, nodes, algorithm, network, operations, crashes, detection_delay }
    }
}

impl Operation {
    fn random(rng: &mut SmallRng, nodes: u32) -> Self {
        let (anchor, share) = (rng.random_range(0..nodes), rng.random_range(2..=5).min(4));
        let team: Team = (0..nodes)
            .filter(|&node| node == anchor || rng.random_ratio(share, 4))
            .map(NodeId)
            .collect();
        let [has_data, has_deadlines, has_empty] =
            [2, 4, 4].map(|one_in| rng.random_ratio(1, one_in));
        let calls = (team.nodes().iter())
            .map(|node| match has_empty && node.0 != anchor && rng.random_ratio(1, 3) {
                true => Call::Empty,
                false => Call::Arrives {
                    delay: rng.random_range(0..20_000),
                    skew: rng.random_range(0..10_000),
                    size: if has_data { rng.random_range(0..20usize).saturating_sub(3) } else { 0 },
                    deadline: (has_deadlines && rng.random()).then(|| rng.random_range(0..60_000)),
                },
            })
            .collect();
        Self { team, rounds: rng.random_range(1..=3), calls }
    }

    /// What `node` does.
    pub fn call(&self, node: NodeId) -> Call {
        self.calls[self.team.nodes().binary_search(&node).expect("it is in the team")]
    }
}
