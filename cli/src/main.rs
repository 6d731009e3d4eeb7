//! The `wireup` executable: argument parsing and output.

mod bench;
mod check;
mod choices;
mod command_line;
mod host_flags;
mod info;
mod launch;
mod manual;
mod mapping_flags;
mod personality;
mod ps;
mod run;
mod start_flags;
mod topo;

use std::{
    env,
    ffi::OsString,
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use clap::{Args, Parser, Subcommand};
use wireup_host::AGENT_SUBCOMMAND;
use wireup_launcher::{
    NODE_SUBCOMMAND,
    hosts::{self, IDENTIFY_SUBCOMMAND},
    suggest_remedy,
};

use crate::{command_line::UsageError, personality::Personality};

#[global_allocator]
static ALLOCATOR: wireup_sys::allocator::HookedAllocator<wireup_agent::ReportAndExit> =
    wireup_sys::allocator::HookedAllocator(wireup_agent::ReportAndExit);

/// The result of a subcommand. An error is printed as one line, and gives exit status 1, or 2
/// if the command line is malformed.
type CliResult<T = ExitCode> = Result<T, Box<dyn std::error::Error>>;

/// A fast PMIx launcher whose collectives never hang
#[derive(Parser)]
#[command(name = "wireup", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Run>),
    Bench(Box<bench::Bench>),
    Check(Box<check::Check>),
    Topo(topo::Topo),
    Ps(ps::Ps),
    Info(info::Info),
    Completions(manual::Completions),
    Man(manual::Man),
}

fn main() -> ExitCode {
    wireup_launcher::reset_signals();
    wireup_launcher::install_rlimit_handlers();
    #[cfg(embedded_library)]
    wireup_launcher::library::EmbeddedLibrary {
        bytes: include_bytes!(env!("EMBEDDED_LIBRARY")),
        hash: env!("EMBEDDED_LIBRARY_HASH"),
    }
    .register();
    let arguments = Vec::from_iter(env::args_os());
    // A launch starts these on every node, so they skip the cost of building the parser.
    match get_internal_subcommand(&arguments) {
        Some(subcommand) if subcommand == AGENT_SUBCOMMAND => return wireup_agent::run(),
        Some(subcommand) if subcommand == NODE_SUBCOMMAND => {
            return wireup_launcher::serve_node(wireup_agent::run).into();
        }
        Some(subcommand) if subcommand == bench::RANK_SUBCOMMAND => {
            return to_exit_code(bench::serve_rank());
        }
        Some(subcommand) if subcommand == check::RANK_SUBCOMMAND => {
            return to_exit_code(check::serve_rank());
        }
        Some(subcommand) if subcommand == wireup_launcher::STEP_SUBCOMMAND => {
            let result = wireup_launcher::serve_step_task();
            return to_exit_code(result.map(|()| ExitCode::SUCCESS).map_err(Into::into));
        }
        Some(subcommand) if subcommand == IDENTIFY_SUBCOMMAND => return hosts::print_identity(),
        _ => {}
    }
    wireup_launcher::leave_enclosing_job();
    to_exit_code(run_command(arguments))
}

/// Returns the argument that may name one of the job's own processes. After `mpirun` it is the
/// user's program, unless that name is the file's own, by which a launch starts its processes.
fn get_internal_subcommand(arguments: &[OsString]) -> Option<&OsString> {
    let is_link = Personality::from_program(arguments.first()?).is_some()
        && !env::current_exe().is_ok_and(|path| path == arguments[0]);
    arguments.get(1).filter(|_| !is_link)
}

fn run_command(mut arguments: Vec<OsString>) -> CliResult {
    // A launcher's name is that of a link, or else a subcommand.
    for index in 0..arguments.len().min(2) {
        if let Some((name, personality)) = Personality::from_program(&arguments[index]) {
            return run::run_job(name, personality, arguments.split_off(index + 1));
        }
    }
    match arguments.get(1).and_then(|word| word.to_str()) {
        Some("run") => {
            return run::run_job("wireup run", Personality::Wireup, arguments.split_off(2));
        }
        Some(name @ ("bench" | "check")) => {
            let mut command = match name {
                "bench" => bench::Bench::augment_args(clap::Command::new("bench")),
                _ => check::Check::augment_args(clap::Command::new("check")),
            };
            let words = command_line::normalize_flags(&mut command, arguments.split_off(2))?;
            arguments.extend(words);
        }
        _ => {}
    }
    match Cli::try_parse_from(arguments)?.command {
        Command::Run(_) => unreachable!("`run_job` parses the arguments of this subcommand"),
        Command::Bench(bench) => bench.run(),
        Command::Check(check) => check.run(),
        Command::Topo(topo) => topo.run(),
        Command::Ps(ps) => ps.run(),
        Command::Info(info) => info.run(),
        Command::Completions(completions) => completions.run(),
        Command::Man(man) => man.run(),
    }
}

fn print_message(message: impl Display) {
    let _ = writeln!(io::stderr(), "wireup: {message}");
}

fn to_exit_code(result: CliResult) -> ExitCode {
    result.unwrap_or_else(|error| {
        if let Some(error) = error.downcast_ref::<clap::Error>() {
            error.exit();
        }
        match error.downcast_ref::<io::Error>().map(|cause| (cause, suggest_remedy(cause))) {
            // The reader, such as `head`, has closed the pipe deliberately.
            Some((cause, _)) if cause.kind() == io::ErrorKind::BrokenPipe => {}
            Some((_, Some(remedy))) => print_message(format_args!("{error}; {remedy}")),
            _ => print_message(&error),
        }
        ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
    })
}
