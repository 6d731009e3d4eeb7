//! `wireup ps`: the status of this user's jobs.

use std::{
    collections::HashMap,
    io::{self, Write},
    process::ExitCode,
};

use clap::Args;
use serde::Serialize;
use tabwriter::TabWriter;
use wireup_host::tools::{Address, Tool};
use wireup_protocol::{
    host::ProcExit,
    pending_collective::PendingCollective,
    service::GroupStatus,
    tool::{JobStatus, ToolCommand, ToolMessage, ToolRequest},
};
use wireup_types::{Members, ProcId, Rank, Status, rank_list::RankListStyle};

use crate::CliResult;

/// List your running jobs, with their ranks, groups and pending collectives
///
/// This shows each job whose `wireup run` is on this machine, and each Slurm step that has ranks
/// here.
#[derive(Args)]
pub struct Ps {
    /// Show only the jobs of this launcher or slurmstepd
    pid: Option<i32>,

    /// List each rank with its host, process ID and state
    #[arg(long, group = "format")]
    ranks: bool,

    /// Print a JSON array with one object for each rank
    #[arg(long, group = "format")]
    json: bool,

    /// Print the ranks' stacks, with equal ones merged; needs gdb or eu-stack on the hosts
    #[arg(long, group = "format")]
    stacks: bool,
}

impl Ps {
    pub fn run(self) -> CliResult {
        let (mut out, mut status, mut is_found) = (io::stdout().lock(), ExitCode::SUCCESS, false);
        let is_selected = |address: &&Address| self.pid.is_none_or(|pid| pid == address.pid);
        let mut rows = Vec::new();
        for address in Address::list_all()?.iter().filter(is_selected) {
            match Tool::attach(address, drop).and_then(|tool| Ok((tool.query_jobs()?, tool))) {
                Ok((jobs, tool)) => {
                    is_found = true;
                    if self.ranks || self.json {
                        rows.extend(jobs.iter().flat_map(|job| list_ranks(address.pid, job)));
                        continue;
                    }
                    jobs.iter().try_for_each(|job| print_job(&mut out, address.pid, job))?;
                    if self.stacks && !print_stacks(&mut out, address.pid, &tool)? {
                        status = ExitCode::FAILURE;
                    }
                }
                // The server belongs to another user, or has just exited.
                Err(
                    Status::ERR_NO_PERMISSIONS | Status::ERR_UNREACH | Status::ERR_LOST_CONNECTION,
                ) => {}
                Err(error) => {
                    let pid = address.pid;
                    eprintln!("wireup: process {pid} does not answer ({error}); is it stopped?");
                    (status, is_found) = (ExitCode::FAILURE, true);
                }
            }
        }
        match self.pid {
            Some(pid) if !is_found => Err(format!("process {pid} runs no job of yours").into()),
            _ if self.json => {
                Ok(writeln!(out, "{}", serde_json::to_string(&rows)?).map(|()| status)?)
            }
            _ if self.ranks => Ok(print_table(out, &rows).map(|()| status)?),
            _ => Ok(status),
        }
    }
}

/// One rank, in `--ranks` and `--json`.
#[derive(Serialize)]
struct RankRow {
    server_pid: i32,
    namespace: String,
    rank: u32,
    host: String,
    pid: Option<i32>,
    state: &'static str,
    exit_code: Option<i32>,
    signal: Option<i32>,
}

fn list_ranks(server_pid: i32, job: &JobStatus) -> Vec<RankRow> {
    let processes: HashMap<_, _> =
        job.processes.iter().map(|process| (process.id, process)).collect();
    let mut rows = Vec::new();
    for (job_id, info) in job.namespaces.iter() {
        for (node, ranks) in info.proc_map.split_by_node(0..info.proc_map.size()) {
            rows.extend(ranks.map(|rank| {
                let id = ProcId { job: job_id, rank: Rank(rank) };
                let process = processes.get(&id);
                let (exit_code, signal) = match process.and_then(|process| process.exit) {
                    Some(ProcExit::Code(code)) => (Some(code), None),
                    Some(ProcExit::Signal(signal)) => (None, Some(signal)),
                    None => (None, None),
                };
                let state = match process {
                    _ if job.ended.contains(id) => "ended",
                    Some(process) if process.initialized => "initialized",
                    Some(_) => "not initialized",
                    None => "no answer",
                };
                RankRow {
                    server_pid,
                    namespace: info.namespace.to_string(),
                    rank,
                    host: info.hostnames[node.0 as usize].clone(),
                    pid: process.map(|process| process.pid).filter(|&pid| pid != 0),
                    state,
                    exit_code,
                    signal,
                }
            }));
        }
    }
    rows
}

fn print_table(out: impl Write, rows: &[RankRow]) -> io::Result<()> {
    let mut table = TabWriter::new(out);
    writeln!(table, "NAMESPACE\tRANK\tHOST\tPID\tSTATE")?;
    for RankRow { namespace, rank, host, pid, state, .. } in rows {
        let pid = pid.map_or("-".into(), |pid| pid.to_string());
        writeln!(table, "{namespace}\t{rank}\t{host}\t{pid}\t{state}")?;
    }
    table.flush()
}

/// Returns whether the server, whose process ID is `pid`, has reported the stacks.
fn print_stacks(out: &mut impl Write, pid: i32, tool: &Tool) -> io::Result<bool> {
    let reason = match tool.send_request(&ToolRequest::Command(ToolCommand::QueryStacks)) {
        Ok(ToolMessage::Stacks(report)) => {
            return report.lines().try_for_each(|line| writeln!(out, "  {line}")).map(|()| true);
        }
        Ok(ToolMessage::Done(Status::ERR_NOT_SUPPORTED)) => "only `wireup run` collects them",
        _ => "it has exited or does not answer",
    };
    eprintln!("wireup: no stacks from process {pid}: {reason}");
    Ok(false)
}

fn print_job(out: &mut impl Write, pid: i32, job: &JobStatus) -> io::Result<()> {
    let namespaces = &job.namespaces;
    let Some(first) = namespaces.first() else { return Ok(()) };
    writeln!(out, "{} (process {pid})", first.namespace)?;
    let format_ranks = |ranks: &Members| ranks.format_by_host(namespaces, RankListStyle::Listing);
    let all_ranks: Members =
        namespaces.iter().map(|(id, info)| (id, 0..info.proc_map.size())).collect();
    let unresponsive: Members = (all_ranks.split_by_node(namespaces))
        .filter(|(node, ..)| job.unresponsive.contains(node))
        .map(|(_, id, ranks)| (id, ranks))
        .collect();
    let uninitialized =
        all_ranks.difference(&job.initialized).difference(&job.ended).difference(&unresponsive);
    let states = [
        ("initialized", &job.initialized),
        ("not initialized", &uninitialized),
        ("ended", &job.ended),
        ("no answer", &unresponsive),
    ];
    for (state, ranks) in states.into_iter().filter(|(_, ranks)| !ranks.is_empty()) {
        writeln!(out, "  {state}: {}", format_ranks(ranks))?;
    }
    let mut groups: Vec<_> = job.groups.iter().collect();
    groups.sort_by_key(|group| &group.name);
    for GroupStatus { name, members, .. } in groups {
        writeln!(out, "  group {name:?}: {}", format_ranks(members))?;
    }
    for collective in PendingCollective::merge_statuses(&job.collectives) {
        writeln!(out, "  {}", collective.format_line(namespaces, RankListStyle::Listing))?;
    }
    Ok(())
}
