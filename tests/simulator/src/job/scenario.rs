//! Generates the layout of a job and its faults.

use std::{num::NonZeroU32, ops::Range, time::Duration};

use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::SliceRandom};
use wireup_collectives::{AlgorithmConfig, Radix, Thresholds};
use wireup_protocol::heartbeat::{DEFAULT_NODE_TIMEOUT, select_loss_timeout};
use wireup_types::{JobId, NodeId, ProcId, Rank};

use super::{
    network::Partition,
    random::{choose, draw_duration},
    script::{Step, generate_script},
};

pub(super) const NODE_TIMEOUT: Duration = DEFAULT_NODE_TIMEOUT;
/// Selection tables that send no, some and all blocks inline: with Bruck's algorithm for the other
/// blocks, and with the ring.
const TABLES: [[&[Thresholds]; 3]; 2] = [
    [
        AlgorithmConfig::BRUCK.table,
        &[Thresholds::for_any_team(120, usize::MAX)],
        AlgorithmConfig::TREE.table,
    ],
    [AlgorithmConfig::RING.table, &[Thresholds::for_any_team(120, 0)], AlgorithmConfig::TREE.table],
];

/// The end of a fault that outlasts the run.
pub(super) const NEVER: Duration = Duration::from_secs(1 << 20);

/// Everything that decides a run.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub(super) seed: u64,
    pub(super) node_count: u32,
    pub(super) algorithm: AlgorithmConfig,
    /// No launcher watches the nodes, and each agent's host ends it when that node's ranks have ended.
    pub(super) under_resource_manager: bool,
    /// The resource manager does not let its agents stay until the job ends.
    pub(super) agents_leave_early: bool,
    /// Spawned namespaces end, and can expire, while the ranks of others still make calls.
    pub(super) ends_namespaces_early: bool,
    /// The job continues after a failure. Otherwise the first failure ends the run.
    pub(super) keep_going: bool,
    /// Some calls wait without a timeout for what may never come.
    pub(super) may_deadlock: bool,
    pub(super) max_jitter: Duration,
    /// The longest time that a rank computes between two calls, apart from rare long delays.
    pub(super) max_compute_time: Duration,
    /// Ascending by ID.
    pub(super) ranks: Vec<RankPlan>,
    pub(super) script: Vec<Step>,
    pub(super) crashes: Vec<Crash>,
    pub(super) stalls: Vec<Stall>,
    pub(super) partitions: Vec<Partition>,
    pub(super) suspension: Option<Suspension>,
}

#[derive(Clone, Debug)]
pub(super) struct RankPlan {
    pub id: ProcId,
    pub node: NodeId,
    pub ending: Ending,
}

/// How a rank ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// It exits after its last call.
    Exits,
    /// It stays until every rank has made its last call, so that it must get all events.
    Lingers,
    /// It finalizes and exits before the step with this index.
    ExitsBefore(usize),
    /// It is killed this long after it reaches the step with this index.
    KilledAt(usize, Duration),
}

/// A node stops for good.
#[derive(Clone, Copy, Debug)]
pub(super) struct Crash {
    pub node: NodeId,
    /// How many outputs its agent performs first, not counting heartbeats.
    pub output_count: u32,
    /// The whole host stops, so that only the missing heartbeats reveal it.
    pub is_silent: bool,
}

/// A node, or the launcher, does not run for a time.
#[derive(Clone, Debug)]
pub(super) struct Stall {
    pub node: NodeId,
    pub period: Range<Duration>,
}

/// The whole job does not run for a time.
#[derive(Clone, Debug)]
pub(super) struct Suspension {
    pub period: Range<Duration>,
    /// As with Ctrl-Z, the agents keep running, and get the commands to suspend and to resume,
    /// or learn from a resource manager that their ranks are stopped. Otherwise every process stops
    /// without notice.
    pub is_announced: bool,
}

impl Scenario {
    /// Generates a job of up to `max_nodes` nodes.
    pub fn generate(seed: u64, max_nodes: u32) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        // Small jobs are drawn far more often, because a few faults reach more of their states.
        let node_limit = match rng.random_range(0..200) {
            0 => max_nodes,
            1..30 => max_nodes.min(9),
            _ => max_nodes.min(5),
        };
        let node_count = rng.random_range(1..=node_limit);
        let radix = Radix(NonZeroU32::new(choose(rng, &[1, 2, 2, 3, 16])).expect("none is zero"));
        let under_resource_manager = rng.random_ratio(1, 6);
        let mut scenario = Self {
            seed,
            node_count,
            algorithm: AlgorithmConfig { radix, table: choose(rng, &TABLES[seed as usize % 2]) },
            under_resource_manager,
            agents_leave_early: under_resource_manager && rng.random_ratio(1, 4),
            ends_namespaces_early: !under_resource_manager && seed % 8 == 6,
            keep_going: rng.random_ratio(3, 4),
            may_deadlock: false,
            max_jitter: Duration::from_micros(choose(rng, &[0, 5, 100, 3_000])),
            max_compute_time: Duration::from_micros(choose(rng, &[1, 30, 1_000])),
            ranks: generate_ranks(rng, node_count),
            script: Vec::new(),
            crashes: Vec::new(),
            stalls: Vec::new(),
            partitions: Vec::new(),
            suspension: None,
        };
        scenario.may_deadlock = rng.random();
        if scenario.ends_namespaces_early {
            scenario.add_short_namespaces(rng);
        }
        let ids: Vec<ProcId> = scenario.ranks.iter().map(|rank| rank.id).collect();
        scenario.script = generate_script(rng, &ids, scenario.may_deadlock, seed % 5 == 3);
        for _ in 0..choose(rng, &[0, 1, 1, 2, 2, 3, 5]) {
            scenario.add_fault(rng);
        }
        if rng.random_ratio(1, 6) {
            let start = draw_duration(rng, &[100, 3_000, 3_000_000]);
            let period = start..start + draw_duration(rng, &[30_000_000, 600_000_000]);
            let is_announced = rng.random();
            scenario.suspension = Some(Suspension { period, is_announced });
        }
        scenario
    }

    /// Whether the launcher's command to register the namespace reaches each node as late as it can.
    pub(super) fn has_late_registration(&self) -> bool {
        !self.under_resource_manager && self.seed % 16 == 11
    }

    /// The launcher's end of the links.
    pub(super) fn launcher(&self) -> NodeId {
        NodeId(self.node_count)
    }

    /// Adds namespaces of one rank, which exits during the script.
    fn add_short_namespaces(&mut self, rng: &mut SmallRng) {
        for _ in 0..rng.random_range(1..=3) {
            let job = JobId(self.ranks.last().map_or(0, |rank| rank.id.job.0 + 1));
            self.ranks.push(RankPlan {
                id: ProcId { job, rank: Rank(0) },
                node: NodeId(rng.random_range(0..self.node_count)),
                ending: Ending::ExitsBefore(choose(rng, &[0, 0, 1, 2, 4])),
            });
        }
    }

    fn add_fault(&mut self, rng: &mut SmallRng) {
        let rank_index = rng.random_range(0..self.ranks.len());
        let step_index = rng.random_range(0..self.script.len());
        // Low IDs are drawn more often: those nodes are the root, the primary, and their successors.
        let node_limit = choose(rng, &[self.node_count, self.node_count.min(2)]);
        let node = NodeId(rng.random_range(0..node_limit));
        let start = draw_duration(rng, &[100, 3_000, 3_000_000]);
        // Without `keep_going` a failure only ends the run, so those jobs get the other faults.
        let may_fail = self.keep_going;
        let period = match rng.random_ratio(1, 20) {
            true => start..NEVER,
            false => start..start + draw_duration(rng, &[1_000, 3_000_000, 30_000_000, 60_000_000]),
        };
        match rng.random_range(0..10) {
            0 | 1 => self.ranks[rank_index].ending = Ending::ExitsBefore(step_index),
            2 | 3 if may_fail => {
                self.ranks[rank_index].ending =
                    Ending::KilledAt(step_index, draw_duration(rng, &[5, 300]));
            }
            4..7 if may_fail => {
                let max_count = choose(rng, &[10, 40, 150]);
                let output_count = rng.random_range(0..max_count);
                self.crashes.push(Crash { node, output_count, is_silent: rng.random_ratio(1, 4) });
            }
            kind if kind < 5 || kind == 7 => {
                let node = if rng.random_ratio(1, 5) { self.launcher() } else { node };
                // Nothing can end the calls of a node that never runs again, except another node.
                if period.end != NEVER || (node != self.launcher() && !self.under_resource_manager)
                {
                    self.stalls.push(Stall { node, period });
                }
            }
            _ => {
                let others = (0..=self.node_count).map(NodeId).filter(|&other| other != node);
                let share = choose(rng, &[0.3, 1.0]);
                let other_side = others.filter(|_| rng.random_bool(share)).collect();
                let mut sides = [vec![node], other_side];
                sides.shuffle(rng);
                let [side, other_side] = sides;
                let (is_one_way, min_bytes) = (rng.random_ratio(1, 3), choose(rng, &[0, 0, 40]));
                self.partitions.push(Partition { period, side, other_side, is_one_way, min_bytes });
            }
        }
    }

    pub(super) fn has_rank_kills(&self) -> bool {
        self.ranks.iter().any(|rank| matches!(rank.ending, Ending::KilledAt(..)))
    }

    pub(super) fn loss_timeout(&self) -> Duration {
        select_loss_timeout(None, self.keep_going)
    }

    /// The periods of all stalls and partitions. A suspension is not a fault.
    pub(super) fn fault_periods(&self) -> impl Iterator<Item = &Range<Duration>> {
        let stalls = self.stalls.iter().map(|stall| &stall.period);
        stalls.chain(self.partitions.iter().map(|partition| &partition.period))
    }

    /// Whether the stalls and partitions until `now` have lasted long enough to lose a live node.
    /// The timeouts count from the last heartbeat, and a stall counts as two ticks of the clock.
    pub(super) fn may_lose_live_nodes(&self, now: Duration, has_timed_out_call: bool) -> bool {
        let durations =
            self.fault_periods().map(|period| period.end.min(now).saturating_sub(period.start));
        let timeout = if has_timed_out_call { NODE_TIMEOUT } else { self.loss_timeout() };
        let margin = NODE_TIMEOUT * if self.suspension.is_some() { 4 } else { 2 } / 10;
        durations.sum::<Duration>() + margin > timeout * 9 / 10
    }
}

/// Every node has a rank of the first namespace. Some jobs have a second namespace.
fn generate_ranks(rng: &mut SmallRng, node_count: u32) -> Vec<RankPlan> {
    let max_per_node = choose(rng, &[1, 2, 2, 3]);
    let first_job = (0..node_count).flat_map(|node| vec![node; rng.random_range(1..=max_per_node)]);
    let first_job: Vec<u32> = first_job.collect();
    let second_job: Vec<u32> =
        (0..choose(rng, &[0, 0, 0, 1, 2])).map(|_| rng.random_range(0..node_count)).collect();
    let mut ranks = Vec::new();
    for (job, nodes) in (0..).map(JobId).zip([first_job, second_job]) {
        for (rank, node) in (0..).map(Rank).zip(nodes) {
            let ending = choose(rng, &[Ending::Exits, Ending::Lingers]);
            ranks.push(RankPlan { id: ProcId { job, rank }, node: NodeId(node), ending });
        }
    }
    ranks
}
