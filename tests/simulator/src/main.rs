//! Long runs of the simulator.

use std::{collections::BTreeMap, process::ExitCode};

use clap::Parser;
use wireup_collectives::AlgorithmConfig;
use wireup_simulator::{
    engine::Network,
    job,
    scale::{Shape, StoreTimes},
};

/// A run of `faults` ends when this many schedules have violated an invariant.
const MAX_VIOLATIONS: u32 = 10;

/// Runs wireup's state machines on a virtual clock.
#[derive(Parser)]
enum Command {
    /// Checks whole agents under seeded schedules of PMIx calls, crashes, stalls and partitions.
    Faults {
        /// The first seed.
        #[arg(long, default_value_t = 0)]
        from: u64,
        /// How many schedules.
        #[arg(long, default_value_t = 1_000_000)]
        count: u64,
        /// The most nodes in a schedule.
        #[arg(long, default_value_t = 64)]
        nodes: u32,
    },
    /// Prints the modelled cost of one modex, as CSV. Use a release build on an idle machine.
    Scale {
        /// The numbers of nodes.
        #[arg(long, value_delimiter = ',', default_value = "16,128,1024,16384")]
        nodes: Vec<u32>,
        /// The bytes that each node contributes.
        #[arg(long, value_delimiter = ',', default_value = "0,256,4096,65536")]
        sizes: Vec<usize>,
        /// The ranks on each node, among which its bytes are divided.
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
        ranks: u32,
        /// The first node contributes nothing, so the blocks cannot be padded to one size.
        #[arg(long)]
        uneven: bool,
        /// A message's time on the wire, in nanoseconds.
        #[arg(long, default_value_t = 1_500)]
        latency: u64,
        /// Its sender's time for it, and its receiver's, in nanoseconds.
        #[arg(long, default_value_t = 300)]
        overhead: u64,
        /// The bandwidth of a node, in bytes a microsecond.
        #[arg(long, default_value_t = 12_500)]
        bandwidth: u64,
        /// Leave out data by tree and by ring past this many nodes: their work grows with the square.
        #[arg(long, default_value_t = 1024)]
        longest_ring: u32,
    },
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Faults { from, count, nodes } => check_faults(from, count, nodes),
        Command::Scale {
            nodes,
            sizes,
            ranks,
            uneven,
            latency,
            overhead,
            bandwidth,
            longest_ring,
        } => {
            let network = Network {
                latency,
                jitter: 0,
                overhead,
                bytes_per_microsecond: bandwidth,
                chunk_bytes: 256 << 10,
            };
            print_costs(&nodes, &sizes, ranks, uneven, network, longest_ring).map_or_else(
                |error| {
                    eprintln!("{error}");
                    ExitCode::FAILURE
                },
                |()| ExitCode::SUCCESS,
            )
        }
    }
}

fn check_faults(first_seed: u64, count: u64, max_nodes: u32) -> ExitCode {
    let mut coverage = BTreeMap::<_, u64>::new();
    let mut violation_count = 0;
    for seed in first_seed..first_seed + count {
        let scenario = job::Scenario::generate(seed, max_nodes);
        // The panic hook has printed the message of a panic, but not the seed.
        let result = std::panic::catch_unwind(|| job::run_scenario(&scenario));
        match result.unwrap_or_else(|_| Err("an agent panicked".into())) {
            Ok(report) => {
                report
                    .coverage
                    .iter()
                    .for_each(|(&name, count)| *coverage.entry(name).or_default() += count);
            }
            Err(violation) => {
                eprintln!("{scenario:?}\nseed {seed}: {violation}");
                violation_count += 1;
                if violation_count == MAX_VIOLATIONS {
                    break;
                }
            }
        }
    }
    if violation_count > 0 {
        return ExitCode::FAILURE;
    }
    eprintln!("covered: {coverage:?}");
    println!("{count} schedules of up to {max_nodes} nodes: every invariant held");
    ExitCode::SUCCESS
}

/// `wire_us` is the time that one node takes to receive the other nodes' values alone. `first_touch_us`
/// is not part of `modelled_us`: only a modex that enlarges the store spends it. `index_us` is
/// not part of it either if the blocks are padded to one size, because it then follows the modex.
fn print_costs(
    node_counts: &[u32],
    sizes: &[usize],
    ranks_per_node: u32,
    is_uneven: bool,
    network: Network,
    longest_ring: u32,
) -> Result<(), Box<dyn std::error::Error>> {
    println!(
        "nodes,bytes_per_node,algorithm,messages,bytes,most_links,modelled_us,\
         wire_us,barrier_us,index_us,first_touch_us"
    );
    let to_micros = |nanoseconds: u64| nanoseconds as f64 / 1e3;
    for &node_count in node_counts {
        let empty = Shape { node_count, ranks_per_node, bytes_per_node: 0, is_uneven };
        let barrier = empty.simulate(AlgorithmConfig::AUTO, network, StoreTimes::default())?;
        for &bytes_per_node in sizes {
            let shape = Shape { bytes_per_node, ..empty };
            let times = shape.measure_store()?;
            let wire_bytes = bytes_per_node as f64 * f64::from(node_count - 1);
            let limits = format!(
                "{:.1},{:.1},{:.1},{:.1}",
                wire_bytes / network.bytes_per_microsecond as f64,
                to_micros(barrier.elapsed),
                times.index.as_secs_f64() * 1e6,
                times.first_touch.as_secs_f64() * 1e6,
            );
            let is_small = node_count <= longest_ring || bytes_per_node == 0;
            for (name, algorithm, is_included) in [
                ("tree", AlgorithmConfig::TREE, is_small),
                ("ring", AlgorithmConfig::RING, is_small),
                ("bruck", AlgorithmConfig::BRUCK, true),
                ("auto", AlgorithmConfig::AUTO, true),
            ] {
                if is_included {
                    let run = shape.simulate(algorithm, network, times)?;
                    println!(
                        "{node_count},{bytes_per_node},{name},{},{},{},{:.1},{limits}",
                        run.messages,
                        run.encoded_bytes,
                        run.max_links,
                        to_micros(run.elapsed),
                    );
                }
            }
        }
    }
    Ok(())
}
