//! The messages of the launch channel.

use std::{ffi::OsString, rc::Rc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedSender;
use wireup_protocol::host::{AgentCommand, AgentConfig, AgentEvent, Algorithm, HostRequestId};
use wireup_types::{JobSpec, LinkSettings, Members, NodeId, ProcId, Rank};

use crate::{
    app::Binding,
    environment::Variables,
    node_errors::{ChannelError, DaemonFailure, StartError},
    output::{OutputFormat, Stream},
    remote::LaunchAgent,
};

/// How many bytes of output a node may have sent that the launcher has not yet written.
pub const OUTPUT_WINDOW_BYTES: usize = 256 << 10;

/// What a node needs to start its agent and its subtree of nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeSetup {
    pub config: Rc<SharedConfig>,
    pub target: NodeTarget,
    pub descendants: Vec<NodeTarget>,
    /// Another node has started this one.
    pub is_relayed: bool,
    pub mode: StartMode,
}

/// Whether a channel replaces the one to a lost parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StartMode {
    /// No other process has tried to start the node.
    Start,
    /// No event of the node has arrived, so it is started unless it is running.
    ReattachOrStart,
    /// The node has run, so starting it could run its ranks twice.
    Reattach,
}

/// The part of a [`NodeSetup`] that is the same on every node.
#[derive(Debug, Serialize, Deserialize)]
pub struct SharedConfig {
    pub hostnames: Vec<String>,
    pub links: LinkSettings,
    pub algorithm: Algorithm,
    pub keep_going: bool,
    pub skip_default_handlers: bool,
    pub node_timeout: Duration,
    pub loss_timeout: Duration,
    pub launch_timeout: Duration,
    pub binding: Binding,
    /// If set, each node answers this and exits, and starts neither an agent nor ranks.
    pub probe: Option<ProbeRequest>,
    pub launch_agent: LaunchAgent,
    pub fanout: usize,
    pub log_filter: Option<String>,
}

/// Asks a node for its capacity. Answered by [`NodeEvent::Capacity`].
#[derive(Debug, Serialize, Deserialize)]
pub struct ProbeRequest {
    pub policy: wireup_topology::BindingPolicy,
    /// The variables of the ranks that override the node's.
    pub variables: Variables,
}

impl NodeSetup {
    /// Whether the node survives the loss of the node that has started it.
    pub fn may_be_adopted(&self) -> bool {
        self.is_relayed && self.config.keep_going
    }

    pub fn to_agent_config(&self) -> AgentConfig {
        let Self { config, target, .. } = self;
        AgentConfig {
            node: target.node,
            hostnames: config.hostnames.clone(),
            links: config.links.clone(),
            algorithm: config.algorithm,
            keep_going: config.keep_going,
            skip_default_handlers: config.skip_default_handlers,
            under_resource_manager: false,
            host_issues_credentials: false,
            node_timeout: config.node_timeout,
            loss_timeout: config.loss_timeout,
            processes_on_machine: target.machine_load.rank_count + target.machine_load.node_count,
            log_filter: config.log_filter.clone(),
        }
    }
}

/// A node to start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeTarget {
    pub node: NodeId,
    /// The launch agent's host argument; `None` on the launcher's machine.
    pub login: Option<String>,
    pub machine_load: MachineLoad,
    /// The number of ranks on earlier nodes of the same machine.
    pub preceding_rank_count: u32,
}

/// The job's share of one machine, which may run several nodes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MachineLoad {
    pub rank_count: u32,
    pub node_count: u32,
}

/// A command from the launcher.
#[derive(Debug, Serialize, Deserialize)]
pub struct CommandEnvelope {
    /// `None` stands for every node.
    pub to: Option<NodeId>,
    /// The launcher's serial number. A command without one is never replayed.
    pub serial: Option<u64>,
    pub command: NodeCommand,
}

impl CommandEnvelope {
    pub fn new(to: Option<NodeId>, command: NodeCommand) -> Self {
        Self { to, serial: None, command }
    }

    pub fn is_for(&self, node: NodeId) -> bool {
        self.to.is_none_or(|to| to == node)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum NodeCommand {
    /// Start the local ranks of the first namespace as soon as the agent is ready.
    Start(Box<NamespaceSpec>),
    /// Check that the local ranks of a spawned namespace can start. Answered by
    /// [`NodeEvent::SpawnStepDone`].
    PrepareSpawn(Box<NamespaceSpec>),
    /// Register the prepared namespace with the agent. Answered by [`AgentEvent::Synced`].
    RegisterSpawn,
    /// Start the prepared namespace's ranks. Answered by [`NodeEvent::SpawnStepDone`].
    StartSpawn,
    /// Forward this to the agent.
    Agent(AgentCommand),
    /// A chunk of standard input, empty at end of file. Answered by [`NodeEvent::InputConsumed`].
    Input(Bytes),
    /// Like `Input`, from a tool, for the local ranks among these. Answered by
    /// [`NodeEvent::InputPushed`].
    PushInput(HostRequestId, Members, Bytes),
    /// The launcher has written one [`NodeEvent::Output`] of this length.
    Credit(usize),
    /// Send this signal to every rank.
    SignalAll(i32),
    /// Send this signal to these ranks. Spawned ranks that failed to start are reported as exited.
    Signal(Members, i32),
    /// Send SIGTERM to every rank. Ranks that have not started are reported as killed by it.
    Terminate,
    /// Read the ranks' stacks. Answered by [`NodeEvent::Stacks`].
    CollectStacks,
    /// Stop the ranks. Answered by [`NodeEvent::Suspended`].
    Suspend,
    /// Continue the ranks.
    Resume,
    /// The job is over. When the ranks' output has closed, or after this timeout, kill all
    /// remaining processes, send the remaining output and exit.
    Finish(Duration),
    /// The node must kill its ranks and exit. The process that started it closes its channel.
    Disconnect,
    /// Answered by [`NodeEvent::Pong`]. Sent by the process that started the node.
    Ping,
    /// The launcher has the node's events up to this serial number.
    AckEvents(u64),
}

/// A namespace to start.
#[derive(Debug, Serialize, Deserialize)]
pub struct NamespaceSpec {
    pub job: JobSpec,
    pub apps: Vec<AppSpec>,
    /// By node, the number of ranks on its machine once this namespace has started.
    pub machine_rank_counts: Vec<u32>,
    /// The binding that a spawn requests instead of the job's.
    pub binding: Option<Binding>,
    /// The forwarded part of the launcher's environment.
    pub environment: Rc<Variables>,
    /// The variables that the ranks get unless the user has set them.
    pub defaults: Rc<Variables>,
    /// The rank, or the wildcard for all ranks, whose standard input is a pipe. In the first namespace,
    /// the launcher's standard input goes there.
    pub stdin_rank: Option<Rank>,
    pub output_format: OutputFormat,
    /// The launcher's standard output is a terminal, so the ranks' must be one too.
    pub stdout_is_terminal: bool,
}

/// One program of a [`NamespaceSpec`].
#[derive(Debug, Serialize, Deserialize)]
pub struct AppSpec {
    pub argv: Vec<OsString>,
    pub exports: Variables,
    /// An absolute path. A `PathBuf` would serialize only if it is UTF-8.
    pub directory: OsString,
    pub search_path: Option<OsString>,
    pub process_set: Option<String>,
    /// Whether the program's ranks get no CPUs and no GPU, whatever the namespace's binding.
    pub is_unbound: bool,
}

/// An event for the launcher.
#[derive(Debug, Serialize, Deserialize)]
pub struct EventEnvelope {
    pub from: NodeId,
    /// The node that has created the event, and that node's serial number. An event without them is
    /// never replayed.
    pub serial: Option<(NodeId, u64)>,
    pub event: NodeEvent,
}

impl EventEnvelope {
    pub fn new(from: NodeId, event: NodeEvent) -> Self {
        Self { from, serial: None, event }
    }
}

/// No text in an event names the node; the launcher adds the name.
#[derive(Debug, Serialize, Deserialize)]
pub enum NodeEvent {
    /// An event of the node's agent.
    Agent(AgentEvent),
    /// The node cannot start its part of the job.
    StartFailed(StartError),
    /// The answer to a [`ProbeRequest`].
    Capacity(crate::placement::HostCapacity),
    /// Output of a rank.
    Output(ProcId, Stream, Bytes),
    /// One [`NodeCommand::Input`] has been written to the rank.
    InputConsumed,
    /// Whether a [`NodeCommand::PushInput`] has been written to all of its ranks.
    InputPushed(HostRequestId, bool),
    /// The result of the current step of a spawn.
    SpawnStepDone(Result<(), StartError>),
    /// The stack of each running rank.
    Stacks(Vec<(ProcId, String)>),
    /// The node's ranks are stopped.
    Suspended,
    /// A line for the user.
    Notice(String),
    /// A formatted log line of the node daemon.
    Log(String),
    /// The node daemon has failed and has killed its ranks. Only output follows.
    Lost(DaemonFailure),
    /// The node's channel has closed. Sent by the process that started the node.
    Closed(ChannelError),
    /// The answer to [`NodeCommand::Ping`], which is not relayed.
    Pong,
    /// The first event on a channel that reattaches the node, which is not relayed. A node has no
    /// descendants if they were adopted during its login.
    Reattached { has_descendants: bool },
    /// The last event on a channel that another has replaced, which is not relayed. The launcher has
    /// declared the receiver lost.
    Detached,
    /// The node has the launcher's commands up to this serial number.
    AckCommands(u64),
    /// The process has been silent for the node timeout (true), or responds again (false).
    Silence(WatchedProcess, bool),
    /// The node daemon has been silent for the loss timeout. Sent by the process that started it.
    DaemonUnresponsive,
}

/// A process of a node that its parent watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WatchedProcess {
    Daemon,
    Agent,
}

/// Sends events on behalf of one node.
#[derive(Clone)]
pub struct EventSender {
    pub node: NodeId,
    pub queue: UnboundedSender<EventEnvelope>,
}

impl EventSender {
    pub fn send(&self, event: NodeEvent) {
        // The receiver is dropped only after the job has finished.
        let _ = self.queue.send(EventEnvelope::new(self.node, event));
    }
}
