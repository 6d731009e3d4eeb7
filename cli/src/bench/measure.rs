//! The ranks of `wireup bench`.

use std::{env, hint::black_box, process::ExitCode, time::Instant};

use wireup_client::{Client, Info, Proc, Rank, Scope, TrafficCounters, Value, keys};

use super::{Operation, Row, Sweep};
use crate::CliResult;

/// The hidden subcommand that runs a rank. Its argument is the sweep and the algorithm, as JSON.
pub const RANK_SUBCOMMAND: &str = "bench-rank";
/// The maximum number of bytes that the rounds of one modex row may add to each node's store.
const MAX_STORE_BYTES: usize = 256 << 20;
/// A get is faster than reading the clock, so each sample is the mean of this many.
const GETS_PER_SAMPLE: usize = 16;
const KEY: &str = "bench.endpoint";

pub fn serve_rank() -> CliResult {
    let parameters = env::args().nth(2).unwrap_or_default();
    let (sweep, algorithm): (Sweep, String) = serde_json::from_str(&parameters)?;
    let client = Client::connect()?;
    let all_procs = (0..client.size()).map(|rank| client.me().with_rank(Rank(rank))).collect();
    let runner = BenchRunner { client, all_procs };
    for (operation, size) in sweep.iter_cases() {
        let calls = sweep.iterations as usize + 1;
        runner.prepare(operation, size.unwrap_or(0), calls)?;
        let before = runner.read_idle_traffic()?;
        let mut samples = runner.time_calls(operation, size.unwrap_or(0), calls)?;
        let sent = runner.sum_traffic_since(before)?;
        runner.clean_up(operation, calls)?;

        let first_us = samples.remove(0);
        samples.sort_by(f64::total_cmp);
        let quantile =
            |fraction: f64| samples[((samples.len() - 1) as f64 * fraction).round() as usize];
        let (slowest_rank, slowest_median_us, slowest_host) =
            runner.find_slowest_rank(quantile(0.5))?;
        let row = Row {
            slowest_rank,
            slowest_host,
            slowest_median_us,
            operation,
            bytes_per_rank: size,
            nodes: runner.client.resolve_nodes(None)?.len() as u32,
            ranks: runner.client.size(),
            algorithm: algorithm.clone(),
            carried_by: classify_transport(operation, &sent).into(),
            calls: samples.len(),
            first_us,
            median_us: quantile(0.5),
            p99_us: quantile(0.99),
            max_us: quantile(1.0),
            messages: sent.tcp_messages + sent.verbs_requests,
            bytes_copied: sent.tcp_bytes + sent.verbs_bytes,
            bytes_placed: sent.verbs_remote_write_bytes,
        };
        if runner.client.me().rank == Rank(0) {
            println!("{}", serde_json::to_string(&row)?);
        }
    }
    runner.client.finalize()?;
    Ok(ExitCode::SUCCESS)
}

struct BenchRunner {
    client: Client,
    all_procs: Vec<Proc>,
}

/// Returns the duration of `call` in microseconds, with nanosecond resolution.
fn time_call<T>(call: impl FnOnce() -> CliResult<T>) -> CliResult<f64> {
    let start = Instant::now();
    call()?;
    Ok(start.elapsed().as_nanos() as f64 / 1e3)
}

fn create_payload(rank: Rank, round: usize, size: usize) -> Value {
    Value::Bytes(vec![(rank.0 as usize * 7 + round) as u8; size])
}

fn format_group_name(call: usize) -> String {
    format!("bench.{call}")
}

impl BenchRunner {
    fn barrier(&self) -> CliResult<()> {
        Ok(self.client.fence(&[], &[])?.wait()?)
    }

    fn exchange(&self, key: &str, own_value: &Value) -> CliResult<Vec<Value>> {
        self.client.put(Scope::Global, key, own_value)?;
        self.client.commit()?;
        self.client.fence(&[], &[Info::new(keys::COLLECT_DATA, true)])?.wait()?;
        self.all_procs.iter().map(|proc| Ok(self.client.get(proc, key, &[])?.wait()?)).collect()
    }

    fn prepare(&self, operation: Operation, size: usize, calls: usize) -> CliResult<()> {
        match operation {
            Operation::Get => {
                _ = self.exchange(KEY, &create_payload(self.client.me().rank, 0, size))?
            }
            Operation::Destruct => _ = self.time_calls(Operation::Construct, 0, calls)?,
            _ => {}
        }
        Ok(())
    }

    fn clean_up(&self, operation: Operation, calls: usize) -> CliResult<()> {
        if operation == Operation::Construct {
            self.time_calls(Operation::Destruct, 0, calls)?;
        }
        Ok(())
    }

    fn time_calls(&self, operation: Operation, size: usize, calls: usize) -> CliResult<Vec<f64>> {
        let client = &self.client;
        let calls = calls.min((MAX_STORE_BYTES / (size * self.all_procs.len()).max(1)).max(2));
        let time_one = |call: usize| match operation {
            Operation::Fence => time_call(|| self.barrier()),
            Operation::Modex => self.time_modex(call, size),
            Operation::Get => {
                let mut peers = self
                    .all_procs
                    .iter()
                    .cycle()
                    .skip(call * GETS_PER_SAMPLE % self.all_procs.len())
                    .take(GETS_PER_SAMPLE);
                let all = time_call(|| {
                    peers
                        .try_for_each(|peer| {
                            client.get(peer, KEY, &[])?.wait().map(|value| drop(black_box(value)))
                        })
                        .map_err(Into::into)
                })?;
                Ok(all / GETS_PER_SAMPLE as f64)
            }
            Operation::Construct => {
                let name = format_group_name(call);
                time_call(|| Ok(client.construct(&name, &self.all_procs, &[])?.wait()?))
            }
            Operation::Destruct => {
                let name = format_group_name(call);
                time_call(|| Ok(client.destruct(&name, &[])?.wait()?))
            }
        };
        (0..calls).map(time_one).collect()
    }

    fn time_modex(&self, round: usize, size: usize) -> CliResult<f64> {
        let (own_value, mut values) =
            (create_payload(self.client.me().rank, round, size), Vec::new());
        self.barrier()?;
        let elapsed = time_call(|| self.exchange(KEY, &own_value).map(|all| values = all))?;
        // No rank verifies its data while another rank is still being timed.
        self.barrier()?;
        match self
            .all_procs
            .iter()
            .zip(values)
            .find(|(proc, value)| *value != create_payload(proc.rank, round, size))
        {
            Some((proc, _)) => {
                Err(format!("the modex returned wrong data from rank {}", proc.rank).into())
            }
            None => Ok(elapsed),
        }
    }

    /// Returns the rank with the highest median, that median, and the rank's host.
    fn find_slowest_rank(&self, median_us: f64) -> CliResult<(u32, f64, String)> {
        let mut slowest =
            (self.client.me().rank.0, median_us, wireup_launcher::hosts::get_hostname());
        for value in self.exchange("bench.median", &Value::Bytes(serde_json::to_vec(&slowest)?))? {
            let other: (u32, f64, String) =
                serde_json::from_slice(value.as_bytes().unwrap_or_default())?;
            if other.1 > slowest.1 {
                slowest = other;
            }
        }
        Ok(slowest)
    }

    fn read_idle_traffic(&self) -> CliResult<TrafficCounters> {
        self.barrier()?;
        let traffic = self.client.traffic()?.wait()?;
        self.barrier()?;
        Ok(traffic)
    }

    /// Returns the sum over all nodes of the traffic since their counters were `before`.
    fn sum_traffic_since(&self, before: TrafficCounters) -> CliResult<TrafficCounters> {
        let after = self.client.traffic()?.wait()?;
        let is_node_leader =
            self.client.get(self.client.me(), keys::LOCAL_RANK, &[])?.wait()? == Value::U16(0);
        let own_value = serde_json::to_vec(&is_node_leader.then_some((before, after)))?;
        let mut sum = TrafficCounters::default();
        for value in self.exchange("bench.traffic", &Value::Bytes(own_value))? {
            let counts: Option<(TrafficCounters, TrafficCounters)> =
                serde_json::from_slice(value.as_bytes().unwrap_or_default())?;
            let (before, after) = counts.unwrap_or_default();
            sum.tcp_messages += after.tcp_messages - before.tcp_messages;
            sum.tcp_bytes += after.tcp_bytes - before.tcp_bytes;
            sum.verbs_requests += after.verbs_requests - before.verbs_requests;
            sum.verbs_bytes += after.verbs_bytes - before.verbs_bytes;
            sum.verbs_remote_write_bytes +=
                after.verbs_remote_write_bytes - before.verbs_remote_write_bytes;
        }
        Ok(sum)
    }
}

fn classify_transport(operation: Operation, sent: &TrafficCounters) -> &'static str {
    match (sent.tcp_messages > 0, sent.verbs_requests > 0) {
        // The traffic belongs to the barriers around the gets.
        _ if operation == Operation::Get => "shm",
        (false, false) => "shm",
        (true, false) => "tcp",
        (false, true) => "verbs",
        (true, true) => "tcp+verbs",
    }
}
