//! `wireup check`.
//!
//! This process executes itself as the launcher of one rank on each host. The ranks open links of
//! their own and take their tasks from this process, so a broken pair delays no other result.

mod coordinator;
mod diagnosis;
mod protocol;
mod rank;
mod report;

use std::{
    env, fs,
    path::PathBuf,
    process::{Command, ExitCode, Stdio},
};

use clap::{Args, ValueHint};
pub use rank::{RANK_SUBCOMMAND, serve_rank};
use wireup_launcher::{AppContext, ErrorContext};
use wireup_transport::Links;
use wireup_types::{LinkSettings, Transport};

use crate::{
    CliResult,
    launch::{JobArgs, LaunchArgs},
};
use protocol::{COORDINATOR, JobEvent, SETUP_VARIABLE};

/// Test every host and the links between them, and name those that are broken or slow
#[derive(Args)]
#[command(args_override_self = true)]
pub struct Check {
    /// How to print the results
    #[arg(long, value_enum, default_value = "table")]
    format: report::Format,

    /// Also draw the bandwidth of each link as a heat map, in SVG
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    plot: Option<PathBuf>,

    /// Launch the ranks
    #[arg(long, hide = true)]
    one_job: bool,

    #[command(flatten)]
    launch: LaunchArgs,
}

impl Check {
    pub fn run(self) -> CliResult {
        if self.one_job || self.launch.is_dry_run() {
            let argv = vec![env::current_exe()?.into(), RANK_SUBCOMMAND.into()];
            let setup = env::var_os(SETUP_VARIABLE).map(|setup| (SETUP_VARIABLE.into(), setup));
            let first_app =
                AppContext { argv, exports: Vec::from_iter(setup), ..AppContext::default() };
            return self.launch.launch(JobArgs {
                first_app,
                on_placement: Some(|hosts| JobEvent::Hosts(hosts).print()),
                on_node_loss: Some(|host, reason| {
                    JobEvent::HostLost(host.into(), reason.into()).print()
                }),
                ..JobArgs::default()
            });
        }
        if let Some(path) = &self.plot {
            // An unwritable path fails before any host is tested.
            let file = fs::File::options().append(true).create(true).open(path);
            file.context(format_args!("write {}", path.display()))?;
        }
        let settings = self.launch.build_link_settings()?;
        let tcp_settings = LinkSettings { transport: Transport::Tcp, ..settings.clone() };
        let mut links = Links::open(COORDINATOR, tcp_settings)?;
        let mut job = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .args(["--one-job", "--keep-going", "-N", "1"])
            .stdout(Stdio::piped())
            .env(SETUP_VARIABLE, serde_json::to_string(&(&settings, links.listen_addresses()))?)
            .spawn()?;
        let result =
            coordinator::measure_cluster(&mut links, &mut job, self.launch.get_launch_timeout());
        if job.try_wait()?.is_none() {
            let pid = rustix::process::Pid::from_child(&job);
            rustix::process::kill_process(pid, rustix::process::Signal::TERM)?;
        }
        let status = job.wait()?;
        let survey = result?;

        let problems = diagnosis::list_problems(&survey, settings.transport != Transport::Tcp);
        report::print_report(&survey, &problems, self.format)?;
        if let Some(path) = &self.plot {
            let svg = report::draw_heat_map(&survey)?;
            fs::write(path, svg).context(format_args!("write {}", path.display()))?;
        }
        Ok(ExitCode::from(u8::from(!problems.is_empty() || !status.success())))
    }
}
