//! The flags that determine how wireup starts on other hosts.

use std::{env, num::NonZeroUsize, path::Path, time::Duration};

use clap::{Args, ValueEnum, ValueHint};
use wireup_host::network_options::parse_timeout;
use wireup_launcher::{
    LaunchAgent, LaunchAgentKind,
    hosts::{self, Host},
};

/// The alias makes clap treat the `Vec` as one value.
type Words = Vec<String>;

#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Starting on other hosts")]
pub struct StartArgs {
    /// How to start a process on another host [default: with the scheduler's command, else ssh]
    #[arg(long, value_name = "KIND", value_enum)]
    launcher: Option<Launcher>,

    /// The command that starts a process on another host, called like ssh; overrides --launcher
    #[arg(long, value_name = "CMD", env = "WIREUP_LAUNCH_AGENT", value_parser = parse_words)]
    #[arg(value_hint = ValueHint::CommandString)]
    launch_agent: Option<Words>,

    /// Further options for ssh, srun or the launch agent
    #[arg(long, value_name = "ARGS", value_parser = parse_words, allow_hyphen_values = true)]
    launch_agent_args: Option<Words>,

    /// How many hosts each host starts directly; those start the rest
    #[arg(long, value_name = "N", default_value = "32")]
    pub launch_fanout: NonZeroUsize,

    /// How long hosts may take to start
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = parse_timeout)]
    pub launch_timeout: Duration,
}

/// The names are those of MPICH's `-launcher`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Launcher {
    Ssh,
    Rsh,
    Slurm,
    Lsf,
    Sge,
    Fork,
}

impl StartArgs {
    /// Returns whether every host is to be a node on this machine.
    pub fn is_fork(&self) -> bool {
        self.launcher == Some(Launcher::Fork)
    }

    /// Returns the launch agent that starts `hosts`.
    pub fn build_launch_agent<'a>(&self, hosts: impl Iterator<Item = &'a Host>) -> LaunchAgent {
        let kind = match (&self.launch_agent, self.launcher.unwrap_or_else(detect_launcher)) {
            (Some(words), _) => LaunchAgentKind::Custom(words.clone()),
            (None, Launcher::Ssh | Launcher::Fork) => LaunchAgentKind::Ssh,
            (None, Launcher::Rsh) => LaunchAgentKind::Custom(vec!["rsh".into()]),
            (None, Launcher::Slurm) => LaunchAgentKind::Srun,
            (None, Launcher::Lsf) => {
                LaunchAgentKind::Scheduler(vec![find_blaunch().unwrap_or("blaunch".into())])
            }
            (None, Launcher::Sge) => {
                let qrsh = find_qrsh().unwrap_or("qrsh".into());
                LaunchAgentKind::Scheduler(vec![qrsh, "-inherit".into(), "-V".into()])
            }
        };
        LaunchAgent {
            kind,
            arguments: self.launch_agent_args.clone().unwrap_or_default(),
            ports: hosts
                .filter_map(|host| host.port.map(|port| (host.name.clone(), port)))
                .collect(),
        }
    }
}

/// A scheduler accounts for the processes that its own command starts, and ends them with the job.
fn detect_launcher() -> Launcher {
    let is_set = |name| env::var_os(name).is_some();
    if hosts::is_inside_slurm() {
        Launcher::Slurm
    } else if is_set("PE_HOSTFILE") && find_qrsh().is_some() {
        Launcher::Sge
    } else if hosts::is_inside_lsf() && find_blaunch().is_some() {
        Launcher::Lsf
    } else {
        Launcher::Ssh
    }
}

fn find_qrsh() -> Option<String> {
    let (root, architecture) = (env::var("SGE_ROOT").ok()?, env::var("ARC").ok()?);
    Some(format!("{root}/bin/{architecture}/qrsh")).filter(|path| Path::new(path).is_file())
}

fn find_blaunch() -> Option<String> {
    Some(format!("{}/blaunch", env::var("LSF_BINDIR").ok()?))
        .filter(|path| Path::new(path).is_file())
}

fn parse_words(text: &str) -> Result<Words, &'static str> {
    shlex::split(text)
        .filter(|words| !words.is_empty())
        .ok_or("expected a command or options, quoted as for a shell")
}
