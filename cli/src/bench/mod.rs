//! `wireup bench`.
//!
//! Each algorithm and transport is one job. This process executes itself as each job's launcher,
//! whose ranks are this executable too, and collects the rows that rank 0 prints.

mod measure;
mod plot;
mod report;

use std::{
    env,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, ExitCode, Stdio},
};

use clap::{Args, ValueEnum, ValueHint, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
pub use measure::{RANK_SUBCOMMAND, serve_rank};
use serde::{Deserialize, Serialize};
use wireup_launcher::AppContext;

use crate::{
    CliResult,
    launch::{JobArgs, LaunchArgs},
};

const EXAMPLES: &str = "\
Examples:
  wireup bench --local-nodes 2 -n 4                   two nodes on this machine
  wireup bench --hostfile hosts --format csv          every slot of a cluster
  wireup bench --host a,b --transports tcp,verbs      is RDMA in use, and what does it gain?
  wireup bench --hostfile hosts --operations modex --sizes 64,4K,256K \\
      --algorithms tree,ring --plot modex.svg         at which size is the ring faster?

Times are in microseconds, and are rank 0's except for \"slowest\", the highest median of any rank.
In a collective, all ranks wait for a slow host; `wireup check` identifies that host.
A modex is put, commit, a collecting fence, and a get of every rank's value, which is checked.
\"first\" is the first call; the other columns cover the later calls.";

/// Measure the latency of each collective
#[derive(Args)]
#[command(after_help = EXAMPLES, args_override_self = true)]
pub struct Bench {
    #[command(flatten)]
    sweep: Sweep,

    /// Run once with each of these [default: the value of --algorithm]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = ["auto", "tree", "bruck", "ring"])]
    algorithms: Vec<String>,

    /// Run once with each of these [default: the value of --transport]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = ["auto", "verbs", "tcp"])]
    transports: Vec<String>,

    /// How to print the results
    #[arg(long, value_enum, default_value = "table")]
    format: report::Format,

    /// Also draw the medians against the size, as SVG
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    plot: Option<PathBuf>,

    /// Launch one job, whose rows go to standard output
    #[arg(long, hide = true)]
    one_job: bool,

    #[command(flatten)]
    launch: LaunchArgs,
}

/// What each job measures.
#[derive(Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
struct Sweep {
    /// What to measure
    #[arg(long, value_name = "LIST", value_enum, value_delimiter = ',')]
    #[arg(default_value = "fence,modex,get,construct,destruct")]
    operations: Vec<Operation>,

    /// Bytes that each rank puts, for modex and get, such as 64,1K,1M
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1K", value_parser = parse_byte_size)]
    sizes: Vec<usize>,

    /// How many warm calls to time; a modex stops early rather than store more than 256 MiB
    #[arg(long, value_name = "N", default_value = "1000", value_parser = value_parser!(u32).range(1..=1_000_000))]
    iterations: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Fence,
    Modex,
    Get,
    Construct,
    Destruct,
}

/// One operation at one size, in one job.
#[derive(Debug, Serialize, Deserialize)]
struct Row {
    operation: Operation,
    bytes_per_rank: Option<usize>,
    nodes: u32,
    ranks: u32,
    algorithm: String,
    /// The transport of the calls: `shm` alone, or `tcp`, `verbs` or both between nodes.
    carried_by: String,
    calls: usize,
    first_us: f64,
    median_us: f64,
    p99_us: f64,
    max_us: f64,
    /// What all nodes sent for the row, the barriers around its calls included.
    messages: u64,
    bytes_copied: u64,
    /// Bytes written by RDMA directly into a store.
    bytes_placed: u64,
    /// The rank with the highest median, its host, and that median.
    slowest_rank: u32,
    slowest_host: String,
    slowest_median_us: f64,
}

impl Sweep {
    fn iter_cases(&self) -> impl Iterator<Item = (Operation, Option<usize>)> {
        self.operations.iter().flat_map(|&operation| {
            let sizes = match operation {
                Operation::Modex | Operation::Get => self.sizes.iter().copied().map(Some).collect(),
                _ => vec![None],
            };
            sizes.into_iter().map(move |size| (operation, size))
        })
    }
}

fn parse_byte_size(text: &str) -> Result<usize, String> {
    let max_bytes = wireup_types::limits::VALUE_BYTES;
    let bytes = parse_size::Config::new().with_binary().parse_size(text).ok();
    let bytes = bytes.map(|bytes| bytes as usize).filter(|bytes| (1..=max_bytes).contains(bytes));
    bytes.ok_or(format!("expected a size from 1 to {}M, such as 64 or 4K", max_bytes >> 20))
}

impl Bench {
    pub fn run(self) -> CliResult {
        if self.one_job || self.launch.is_dry_run() {
            let parameters = serde_json::to_string(&(&self.sweep, self.launch.format_algorithm()))?;
            let argv = vec![env::current_exe()?.into(), RANK_SUBCOMMAND.into(), parameters.into()];
            let first_app = AppContext { argv, ..AppContext::default() };
            return self.launch.launch(JobArgs { first_app, ..JobArgs::default() });
        }

        // Opened first, so that an unwritable path fails before any job runs.
        let plot = self.plot.as_deref().map(plot::Plot::create).transpose()?;
        let (algorithms, transports) = (
            format_flags("algorithm", &self.algorithms),
            format_flags("transport", &self.transports),
        );
        let progress = ProgressBar::new(
            (algorithms.len() * transports.len() * self.sweep.iter_cases().count()) as u64,
        )
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} measured, {elapsed}")?);
        progress.tick();
        let (mut rows, mut status) = (Vec::new(), 0);
        for flags in transports
            .iter()
            .flat_map(|transport| algorithms.iter().map(move |algorithm| [transport, algorithm]))
        {
            let mut job = Command::new(env::current_exe()?)
                .args(env::args_os().skip(1))
                .arg("--one-job")
                .args(flags.into_iter().flatten())
                .stdout(Stdio::piped())
                .spawn()?;
            for line in BufReader::new(job.stdout.take().expect("stdout is piped")).lines() {
                rows.push(serde_json::from_str::<Row>(&line?)?);
                progress.inc(1);
            }
            status = job.wait()?.code().unwrap_or(1);
            if status != 0 {
                break;
            }
        }
        progress.finish_and_clear();

        if !rows.is_empty() {
            report::print_rows(&rows, self.format)?;
            plot.map(|plot| plot.draw(&rows)).transpose()?;
        }
        Ok(ExitCode::from(status as u8))
    }
}

/// Returns the flag that selects each of `values`. With no values, one job runs with the user's
/// own flags.
fn format_flags(name: &str, values: &[String]) -> Vec<Option<String>> {
    let flags: Vec<_> = values.iter().map(|value| Some(format!("--{name}={value}"))).collect();
    if flags.is_empty() { vec![None] } else { flags }
}
