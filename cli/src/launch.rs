//! The flags of every subcommand that starts a job, and the conversion to a launch plan.

use std::{env, iter, ops::RangeInclusive, process::ExitCode, time::Duration};

use clap::{ArgAction, Args};
use wireup_host::network_options::{
    NetworkOptions, TRANSPORT_NAMES, parse_byte, parse_device_port, parse_port_range,
    parse_seconds, parse_service_level, parse_timeout,
};
use wireup_launcher::{
    AppContext, LaunchPlan, MappingDefaults, OutputOptions, ProbeSettings,
    hosts::{self, HostOrigin},
};
use wireup_protocol::heartbeat::{DEFAULT_NODE_TIMEOUT, select_loss_timeout};
use wireup_protocol::host::Algorithm;
use wireup_sys::logging::{self, FILTER_VARIABLE, InvalidFilter};
use wireup_types::{LinkSettings, PathSettings, Rank, Secret, Transport};

use crate::{
    CliResult,
    choices::build_choice_parser,
    host_flags::{AppPlacementArgs, HostArgs, print_allocation},
    mapping_flags::MappingArgs,
    start_flags::StartArgs,
};

/// Where a job runs, how its nodes communicate, and when it ends.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct LaunchArgs {
    #[command(flatten)]
    app_placement: AppPlacementArgs,
    #[command(flatten)]
    hosts: HostArgs,
    #[command(flatten)]
    mapping: MappingArgs,
    #[command(flatten)]
    start: StartArgs,
    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    failure: FailureArgs,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Network")]
struct NetworkArgs {
    /// The transport between nodes; auto starts on TCP and switches to verbs where available
    #[arg(long, default_value = "auto", value_parser = build_choice_parser(&TRANSPORT_NAMES))]
    transport: Transport,

    /// The algorithm of collectives between nodes; auto selects by data size and node count
    #[arg(long, default_value = "auto", value_parser = build_choice_parser(&[
        ("auto", Algorithm::Auto), ("tree", Algorithm::Tree), ("bruck", Algorithm::Bruck),
        ("ring", Algorithm::Ring),
    ]))]
    algorithm: Algorithm,

    /// Use only these verbs devices, such as mlx5_0,mlx5_1; large blocks are striped over them
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    device: Vec<String>,

    /// The port of the verbs device
    #[arg(long, value_name = "PORT", value_parser = parse_device_port)]
    device_port: Option<u8>,

    /// The index in that port's GID table
    #[arg(long, value_name = "INDEX", value_parser = parse_byte)]
    gid_index: Option<u8>,

    /// The InfiniBand service level [default: 0]
    #[arg(long, value_name = "LEVEL", value_parser = parse_service_level)]
    service_level: Option<u8>,

    /// The traffic class of RDMA packets [default: on RoCE v2, the port's global class or else 106;
    /// otherwise 0]
    #[arg(long, value_name = "CLASS", value_parser = parse_byte)]
    traffic_class: Option<u8>,

    /// How long a verbs device retransmits before it gives up a path [default: 7]
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    retry_time: Option<Duration>,

    /// Use only these network interfaces for TCP, such as eth0,ib0
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    interface: Vec<String>,

    /// Listen only on these TCP ports, such as 50000-50100
    #[arg(long, value_name = "FIRST-LAST", value_parser = parse_port_range)]
    port_range: Option<RangeInclusive<u16>>,
}

#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Failures")]
struct FailureArgs {
    /// Continue the job after a rank fails or a node is lost
    #[arg(long)]
    keep_going: bool,

    /// Like --keep-going, and Open MPI 5 returns failures to the program instead of aborting
    #[arg(long, value_name = "KIND", value_parser = ["ulfm", "mpi"])]
    with_ft: Option<String>,

    /// How long a node may be unresponsive before it is declared lost [default: 300; 10 with
    /// --keep-going, or if the node blocks a call whose PMIX_TIMEOUT has passed]
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    node_timeout: Option<Duration>,

    /// End the job with status 110 after this time, and list the ranks that it was waiting for
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    timeout: Option<Duration>,

    /// Print the ranks' stacks if --timeout expires, with gdb or eu-stack
    #[arg(long)]
    get_stack_traces: bool,

    /// How long ranks have between SIGTERM and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    grace: Duration,
}

#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Logging")]
struct LogArgs {
    /// Log to standard error on every host: -v for launch phases and device choices, -vv for
    /// details, -vvv for each collective; overrides the filter in WIREUP_LOG
    #[arg(short, long, action = ArgAction::Count)]
    verbose: u8,
}

/// The programs of a job, and the handling of their standard streams.
#[derive(Default)]
pub struct JobArgs {
    /// The program that the flags of [`LaunchArgs`] place.
    pub first_app: AppContext,
    /// Additional programs, each with its own rank count and hosts.
    pub other_apps: Vec<(AppPlacementArgs, AppContext)>,
    /// The rank that receives the launcher's standard input.
    pub stdin_rank: Option<Rank>,
    pub output: OutputOptions,
    /// The launcher's environment is not forwarded to other machines.
    pub omits_environment: bool,
    /// Called with the host of each rank, before the launch.
    pub on_placement: Option<fn(Vec<String>)>,
    /// See [`LaunchPlan::on_node_loss`].
    pub on_node_loss: Option<fn(&str, &str)>,
}

impl LaunchArgs {
    pub fn is_dry_run(&self) -> bool {
        self.mapping.dry_run
    }

    pub fn get_launch_timeout(&self) -> Duration {
        self.start.launch_timeout
    }

    pub fn format_algorithm(&self) -> String {
        format!("{:?}", self.network.algorithm).to_lowercase()
    }

    /// Returns the settings of the links between machines, with a new secret.
    pub fn build_link_settings(&self) -> CliResult<LinkSettings> {
        let network @ &NetworkArgs { service_level, traffic_class, retry_time, .. } = &self.network;
        let options = NetworkOptions {
            transport: network.transport,
            interfaces: network.interface.clone(),
            ports: network.port_range.clone(),
            devices: network.device.clone(),
            device_port: network.device_port,
            gid_index: network.gid_index,
            path: PathSettings { service_level, traffic_class, retry_time },
            node_timeout: self.failure.node_timeout,
        };
        Ok(options.into_link_settings(Secret::generate()?, false))
    }

    /// Runs `job` to completion, and returns its exit status.
    pub fn launch(self, job: JobArgs) -> CliResult {
        let links = self.build_link_settings()?;
        let Self { app_placement, hosts: host_args, mapping, start, network, failure, log } = self;
        let log_filter = log.select_filter()?;
        let (app_placements, others): (Vec<_>, Vec<_>) = job.other_apps.into_iter().unzip();
        let mut programs: Vec<_> = [job.first_app].into_iter().chain(others).collect();
        let ulfm = failure.with_ft.is_some();
        if ulfm {
            let ulfm_variable = ("OMPI_MCA_mpi_ft_enable".into(), "1".into());
            programs.iter_mut().for_each(|program| program.exports.push(ulfm_variable.clone()));
        }
        let app_placements = iter::once(app_placement).chain(app_placements);
        let (mut hosts, mut requirements) =
            host_args.list_hosts(app_placements, mapping.mapping_defaults)?;
        let app_hosts = requirements.iter_mut().flat_map(|app| app.hosts.iter_mut().flatten());
        let mut all_hosts = Vec::from_iter(hosts.iter_mut().chain(app_hosts));
        if start.is_fork() {
            all_hosts.iter_mut().for_each(|host| host.origin = HostOrigin::LocalNode);
        }
        let launch_agent = start.build_launch_agent(all_hosts.iter().map(|host| &**host));
        if !mapping.dry_run {
            hosts::rename_aliases(all_hosts.into_iter(), &launch_agent, start.launch_timeout)?;
        }
        let probe_settings = ProbeSettings {
            links: links.clone(),
            launch_agent: launch_agent.clone(),
            fanout: start.launch_fanout.get(),
            timeout: start.launch_timeout,
        };
        let (mut placement, binding) =
            mapping.place_job(&hosts, &requirements, &programs, probe_settings)?;
        placement.include_idle_hosts();
        if host_args.display_allocation {
            print_allocation(&placement)?;
        }
        if let Some(Rank(rank)) = job.stdin_rank.filter(|rank| rank.0 >= placement.rank_count()) {
            return Err(
                format!("--stdin {rank}: the last rank is {}", placement.rank_count() - 1).into()
            );
        }
        if mapping.dry_run {
            return Ok(ExitCode::SUCCESS);
        }

        if let Some(report) = job.on_placement {
            report(placement.iter_ranks().map(|(_, host, _)| host.to_owned()).collect());
        }
        let links = LinkSettings { loopback_only: placement.is_local(), ..links };
        let plan = LaunchPlan {
            apps: programs,
            placement,
            binding,
            launch_agent,
            fanout: start.launch_fanout.get(),
            links,
            algorithm: network.algorithm,
            keep_going: failure.keep_going || ulfm,
            defers_exit_codes: mapping.mapping_defaults == MappingDefaults::Hydra,
            skip_default_handlers: ulfm,
            launch_timeout: start.launch_timeout,
            node_timeout: failure.node_timeout.unwrap_or(DEFAULT_NODE_TIMEOUT),
            loss_timeout: select_loss_timeout(failure.node_timeout, failure.keep_going || ulfm),
            timeout: failure.timeout,
            prints_stacks: failure.get_stack_traces,
            grace_period: failure.grace,
            stdin_rank: job.stdin_rank,
            output: job.output,
            omits_environment: job.omits_environment,
            log_filter,
            on_node_loss: job.on_node_loss,
        };
        Ok(wireup_launcher::launch(&plan, wireup_agent::run)?)
    }
}

impl LogArgs {
    /// Returns the filter that `-v` selects, else the one in `WIREUP_LOG`.
    fn select_filter(&self) -> Result<Option<String>, InvalidFilter> {
        let filter = match self.verbose {
            0 => env::var_os(FILTER_VARIABLE).unwrap_or_default().to_string_lossy().into_owned(),
            1 => "info".into(),
            2 => "debug".into(),
            _ => "trace".into(),
        };
        if filter.is_empty() {
            return Ok(None);
        }
        logging::validate_filter(&filter)?;
        Ok(Some(filter))
    }
}
