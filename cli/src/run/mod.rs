//! `wireup run`, which is also `mpirun`, `mpiexec` and `mpiexec.hydra`.

mod app_flags;
mod exports;
mod output_flags;
#[cfg(test)]
mod tests;

use std::{env, ffi::OsString, path::PathBuf, process::ExitCode};

use clap::{Args, Command, FromArgMatches, Parser, ValueHint};
use wireup_launcher::AppContext;
use wireup_types::Rank;

use self::{app_flags::AppArgs, exports::Exports, output_flags::OutputArgs};
use crate::{
    CliResult,
    command_line::{self, CommandLine, Environment},
    host_flags::AppPlacementArgs,
    launch::{JobArgs, LaunchArgs},
    personality::Personality,
    print_message,
};

const EXAMPLES: &str = "\
Examples:
  wireup run -n 4 ./app                      four ranks on this machine
  wireup run --local-nodes 4 -n 8 ./app      four nodes on this machine, two ranks on each
  wireup run --host a:2,b:2 ./app            two ranks on each of two hosts, through ssh
  wireup run --hostfile hosts -N 1 ./app     one rank on each host of a file
  wireup run -n 1 ./manager : -n 7 ./worker  two programs in one job
  salloc -N 4 wireup run ./app               every slot of a Slurm allocation

The flags of Open MPI's mpirun and MPICH's mpiexec are accepted too, with one dash or two. Called as
mpirun, mpiexec or mpiexec.hydra, wireup also takes that launcher's defaults.

The exit status is that of the first failure: the rank's own, 128 + N for signal N, 127 for a
missing program, 110 for --timeout, and 1 for a lost node.";

const USAGE: &str = "[OPTIONS] PROGRAM [ARG]... [: [OPTIONS] PROGRAM [ARG]...]...";

/// Run a parallel job
#[derive(Args)]
#[command(after_help = EXAMPLES, args_override_self = true)]
#[command(override_usage = format!("wireup run {USAGE}"))]
pub struct Run {
    #[command(flatten)]
    app: AppArgs,

    /// Like -x, for every program
    #[arg(long, value_name = "VAR[=VALUE]")]
    global_export: Vec<OsString>,

    /// Do not forward the launcher's environment to other hosts
    #[arg(long)]
    genvnone: bool,

    /// Forward the launcher's environment, which is the default
    #[arg(long, alias = "envall", hide = true, conflicts_with = "genvnone")]
    genvall: bool,

    /// The rank that reads standard input, or none
    #[arg(long, value_name = "RANK", default_value = "0", value_parser = parse_stdin_rank)]
    stdin: StdinRank,

    #[command(flatten)]
    translated: TranslatedArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    launch: LaunchArgs,
}

/// [`command_line::translate`] applies these. They are defined here for it and for the help.
#[derive(Args)]
#[command(about = None, long_about = None)]
struct TranslatedArgs {
    /// Pass a lone ":" to the program instead of starting another program
    #[arg(long)]
    literal: bool,

    /// Read the programs from this file, one on each line with its flags
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    app: Option<PathBuf>,

    /// Read MCA parameters and -x flags from these files
    #[arg(long, value_name = "FILE[,FILE]", value_hint = ValueHint::FilePath)]
    tune: Vec<PathBuf>,

    /// Set a parameter of Open MPI's launcher, such as plm_ssh_agent
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"])]
    prtemca: Vec<OsString>,
}

/// The arguments after a colon.
#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
#[command(override_usage = "... : [OPTIONS] PROGRAM [ARG]...")]
struct AdditionalApp {
    #[command(flatten)]
    app: AppArgs,
    #[command(flatten)]
    placement: AppPlacementArgs,
}

/// The alias makes clap treat the `Option` as one value.
type StdinRank = Option<Rank>;

fn parse_stdin_rank(text: &str) -> Result<StdinRank, &'static str> {
    match text {
        "none" => Ok(None),
        _ => text.parse().map(|rank| Some(Rank(rank))).map_err(|_| "expected a rank, or none"),
    }
}

/// Runs the job that `words` describe. `name` is how the user called the launcher.
pub fn run_job(
    name: &'static str,
    personality: Personality,
    words: Vec<OsString>,
) -> CliResult<ExitCode> {
    let mut warnings = Vec::new();
    let (launch, job) =
        parse_job(name, personality, words, &env::vars_os().collect(), &mut warnings)?;
    warnings.iter().for_each(|warning| print_message(format_args!("warning: {warning}")));
    launch.launch(job)
}

/// Returns the definitions of the flags.
pub fn build_command(name: &'static str, personality: Personality) -> Command {
    (Run::augment_args(Command::new(name)).no_binary_name(true).max_term_width(100))
        .override_usage(format!("{name} {USAGE}"))
        .version(personality.get_version_text())
}

fn parse_job(
    name: &'static str,
    personality: Personality,
    words: Vec<OsString>,
    environment: &Environment,
    warnings: &mut Vec<String>,
) -> CliResult<(LaunchArgs, JobArgs)> {
    let mut command = build_command(name, personality);
    let CommandLine { job_words, other_apps, warnings: translation_warnings } =
        command_line::translate(&mut command, personality, words, environment)?;
    warnings.extend(translation_warnings);
    let run = Run::from_arg_matches_mut(&mut command.try_get_matches_from(job_words)?)?;

    let mut exports = Exports { environment, variables: Vec::new(), warnings };
    run.global_export.iter().try_for_each(|word| exports.add_export(word))?;
    let job_defaults = AppContext { exports: exports.variables.clone(), ..AppContext::default() };
    let envnone = run.app.envnone;
    let first_app = run.app.into_app(&job_defaults, &mut exports)?;
    let app_defaults = match personality {
        Personality::Wireup => first_app.clone(),
        Personality::OpenMpi => AppContext { directory: None, ..first_app.clone() },
        Personality::Hydra => job_defaults,
    };
    let parse_app = |words| {
        let AdditionalApp { app, placement } = AdditionalApp::try_parse_from(words)?;
        if app.envnone != envnone && !run.genvnone {
            return Err(command_line::UsageError::DiffersBetweenPrograms("envnone".into()).into());
        }
        Ok((placement, app.into_app(&app_defaults, &mut exports)?))
    };
    let job = JobArgs {
        other_apps: other_apps.into_iter().map(parse_app).collect::<CliResult<_>>()?,
        first_app,
        omits_environment: run.genvnone || envnone,
        stdin_rank: run.stdin,
        output: run.output.into_options()?,
        on_placement: None,
        on_node_loss: None,
    };
    Ok((run.launch, job))
}
