//! The collective engine under delay, skew and failure.

use std::{iter::repeat, num::NonZeroU32};

use wireup_collectives::{AlgorithmConfig, Radix};
use wireup_simulator::engine::{Network, RunReport, Scenario, run_scenario};
use wireup_types::NodeId;

const STEADY: Network = Network {
    latency: 1_000,
    jitter: 0,
    overhead: 100,
    bytes_per_microsecond: 1_000,
    chunk_bytes: 16,
};
const BINOMIAL: AlgorithmConfig =
    AlgorithmConfig { radix: Radix(NonZeroU32::new(2).unwrap()), ..AlgorithmConfig::TREE };

const ALGORITHMS: [AlgorithmConfig; 4] =
    [AlgorithmConfig::TREE, BINOMIAL, AlgorithmConfig::BRUCK, AlgorithmConfig::RING];

fn expect_success(scenario: &Scenario) -> RunReport {
    run_scenario(scenario).unwrap_or_else(|violation| panic!("{scenario:?}\n{violation}"))
}

#[test]
fn seeded_fault_schedules_keep_every_invariant() {
    // In the last two, a lost root has sent clear-to-send for a decision that it never broadcast, and a
    // decision is released just as a new root asks for it.
    for seed in (0..5_000).chain([13_927, 129_233]) {
        expect_success(&Scenario::random(seed, 64));
    }
}

#[test]
fn run_scenario_is_deterministic() {
    for seed in 0..200 {
        let [a, b] = [(); 2].map(|()| expect_success(&Scenario::random(seed, 64)));
        assert_eq!((a.steps, a.messages, a.elapsed), (b.steps, b.messages, b.elapsed));
    }
}

#[test]
fn invariants_hold_at_every_single_and_double_crash_point() {
    let even = ALGORITHMS.map(|algorithm| (algorithm, false));
    let variants = [&even[..], &[(AlgorithmConfig::BRUCK, true)]].concat();
    for (nodes, &(algorithm, is_uneven)) in (1..=6).flat_map(|n| repeat(n).zip(&variants)) {
        let network = Network { jitter: 1_500, chunk_bytes: 64, ..STEADY };
        let mut healthy = Scenario::single_collective(nodes, algorithm, network, 3);
        healthy.detection_delay = 4_000;
        if is_uneven {
            healthy.make_uneven();
        }
        // The second crash also falls on each step that only the first gave rise to.
        let crash_points = |run: RunReport| {
            (0..)
                .map(NodeId)
                .zip(run.steps)
                .flat_map(|(node, steps)| (0..steps).map(move |step| (node, step)))
        };
        for first in crash_points(expect_success(&healthy)) {
            let one_crash = Scenario { crashes: vec![first], ..healthy.clone() };
            // A bulk allgather has several times as many steps, and the pairs are their square.
            if nodes > 4 && algorithm.max_inline_bytes(nodes as usize) == 0 {
                expect_success(&one_crash);
                continue;
            }
            for second in
                crash_points(expect_success(&one_crash)).filter(|second| second.0 != first.0)
            {
                expect_success(&Scenario { crashes: vec![first, second], ..healthy.clone() });
            }
        }
    }
}

#[test]
fn barrier_sends_two_messages_for_each_tree_edge() {
    for (nodes, algorithm) in (1..=70)
        .flat_map(|n| [AlgorithmConfig::AUTO, BINOMIAL, AlgorithmConfig::RING].map(|t| (n, t)))
    {
        let run = expect_success(&Scenario::single_collective(nodes, algorithm, STEADY, 0));
        assert_eq!(run.messages, 2 * u64::from(nodes - 1));
    }
}

#[test]
fn allgather_sends_each_block_to_each_node_once() {
    for (nodes, algorithm) in (1..=40).flat_map(|n| ALGORITHMS.map(|t| (n, t))) {
        let run = expect_success(&Scenario::single_collective(nodes, algorithm, STEADY, 10));
        assert_eq!(run.bytes, 10 * u64::from(nodes * (nodes - 1)));
    }
}

#[test]
fn bruck_allgather_sends_a_logarithmic_number_of_messages_from_each_node() {
    let network = Network { chunk_bytes: 1 << 20, ..STEADY };
    for nodes in [2u32, 3, 17, 64, 100, 257] {
        let mut scenario = Scenario::single_collective(nodes, AlgorithmConfig::BRUCK, network, 10);
        let (node_count, step_count) = (u64::from(nodes), nodes.next_power_of_two().ilog2());
        // Two agreements, and for each step an offer and a write. Uneven blocks add a size.
        for step_messages in [2, 3] {
            let messages = expect_success(&scenario).messages;
            let max_messages = node_count * u64::from(4 + step_messages * step_count);
            assert!(messages <= max_messages, "{nodes} nodes: {messages}");
            scenario.make_uneven();
        }
    }
}
