//! The job that the user requested.

use std::time::Duration;

use wireup_protocol::host::Algorithm;
use wireup_types::{LinkSettings, Rank};

use crate::{
    app::{AppContext, Binding},
    output::OutputOptions,
    placement::Placement,
    remote::LaunchAgent,
};

/// A job that is ready for [`launch`](crate::launch).
#[derive(Debug)]
pub struct LaunchPlan {
    /// The programs, in the order of the [`AppRequirements`](crate::AppRequirements) that were
    /// placed.
    pub apps: Vec<AppContext>,
    /// The node of each rank.
    pub placement: Placement,
    /// The CPUs of each rank on its node.
    pub binding: Binding,
    /// How processes are started on other machines.
    pub launch_agent: LaunchAgent,
    /// How many other machines one process starts directly. Those start the rest.
    pub fanout: usize,
    /// The settings of the links between agents.
    pub links: LinkSettings,
    /// The algorithm by which collectives move data.
    pub algorithm: Algorithm,
    /// The job continues after a rank fails or a node is lost.
    pub keep_going: bool,
    /// A rank that exits with a non-zero status ends the job only between its Init and Finalize, and
    /// the job's status is the bitwise OR of such statuses, as under Hydra.
    pub defers_exit_codes: bool,
    /// A failure event reaches only the handlers that registered for its code.
    pub skip_default_handlers: bool,
    /// How long a node may take to start.
    pub launch_timeout: Duration,
    /// How long a node may be unresponsive before it is reported.
    pub node_timeout: Duration,
    /// How long a node may be unresponsive before it is declared lost.
    pub loss_timeout: Duration,
    /// How long the job may run.
    pub timeout: Option<Duration>,
    /// Whether the ranks' stacks are printed when `timeout` expires.
    pub prints_stacks: bool,
    /// The time between SIGTERM and SIGKILL.
    pub grace_period: Duration,
    /// The rank that receives the launcher's standard input.
    pub stdin_rank: Option<Rank>,
    /// The labels and files of the ranks' output.
    pub output: OutputOptions,
    /// The launcher's environment is not forwarded to other machines.
    pub omits_environment: bool,
    /// The log filter of every process of the job, in the syntax of `WIREUP_LOG`.
    pub log_filter: Option<String>,
    /// Called with the name of each host that is lost or cannot be started, and with the reason.
    pub on_node_loss: Option<fn(&str, &str)>,
}
