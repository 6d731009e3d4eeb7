//! The protocol between a host and the agent that it started.
//!
//! The agent's standard input is a Unix stream socket to the host. Every message is a
//! [frame](crate::frame).
//!
//! 1. Each side sends its [`VERSION`](crate::VERSION).
//! 2. The host sends one [`AgentConfig`].
//! 3. The host sends any number of [`AgentCommand`]s, and the agent sends [`AgentEvent`]s.
//!
//! The agent exits when the socket closes.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use wireup_types::{LinkSettings, ListenAddresses, Secret};

pub use crate::status::{CollectiveStatus, ProcExit};
use crate::{
    deadlock::{CallClass, PendingCalls},
    service::{HostRequest, ServiceResult},
    tool::JobStatus,
};
use wireup_types::{CleanupEntry, JobId, JobSpec, Members, NodeId, ProcId, Status};

/// The environment variable that gives a rank the name of its agent's socket. Container wrappers
/// forward it because of its prefix.
pub const SOCKET_VARIABLE: &str = "PMIX_WIREUP_AGENT";
/// The environment variable that gives a rank its namespace.
pub const NAMESPACE_VARIABLE: &str = "PMIX_NAMESPACE";
/// The environment variable that gives a rank its rank number.
pub const RANK_VARIABLE: &str = "PMIX_RANK";

/// The algorithm with which collectives move data between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    /// Sends small contributions inline in the tree, medium ones by Bruck's algorithm, and large
    /// ones through the ring.
    #[default]
    Auto,
    /// Sends all contributions inline in the tree.
    Tree,
    /// Sends all contributions through the ring. The tree is a chain in ring order.
    Ring,
    /// Sends all contributions by Bruck's algorithm.
    Bruck,
}

/// The configuration with which an agent starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentConfig {
    /// The agent's node.
    pub node: NodeId,
    /// The host name of every node, indexed by node ID.
    pub hostnames: Vec<String>,
    /// The settings of the links to other nodes. The agent of a single-node job opens no links.
    pub links: LinkSettings,
    /// The algorithm with which collectives move data.
    pub algorithm: Algorithm,
    /// Whether the job continues after a rank fails. If false, the failed rank's peers keep waiting
    /// until the host terminates them, so that their errors are not mistaken for the root cause.
    pub keep_going: bool,
    /// Whether failure events go only to handlers that are registered for the event's code. Open
    /// MPI's default handler would abort the job.
    pub skip_default_handlers: bool,
    /// Whether the host is a resource manager, which has no knowledge of other agents and stops
    /// this agent when the local ranks have terminated. The agents then
    /// [watch each other](crate::membership), and agree on their shutdown.
    pub under_resource_manager: bool,
    /// Whether the host, instead of the agent, issues and validates credentials.
    pub host_issues_credentials: bool,
    /// How long a node may be unresponsive before it is reported as [silent](crate::heartbeat).
    pub node_timeout: Duration,
    /// How long a node may be unresponsive before it is declared lost. At least `node_timeout`.
    pub loss_timeout: Duration,
    /// The number of the job's ranks and agents on this machine, which determines whether a waiting
    /// process may spin.
    pub processes_on_machine: u32,
    /// The `WIREUP_LOG` filter. The agent sends matching events as [`AgentEvent::Log`].
    pub log_filter: Option<String>,
}

/// A command from a host to its agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum AgentCommand {
    /// Registers a namespace. Its ranks may start immediately.
    RegisterJob(JobSpec),
    /// Replaces the secret in [`AgentConfig`] with the secret that the nodes have agreed on.
    SetSecret(Secret),
    /// A rank has connected to the host. The rank's socket is attached to this command.
    AdoptConnection,
    /// Requests [`AgentEvent::ModexExported`] for this local rank.
    ExportModex(ProcId),
    /// Requests [`AgentEvent::JobStatus`].
    QueryJobStatus,
    /// Supplies every node's listen addresses. Ranks may start before this command.
    SetPeers {
        /// Indexed by node ID. A node that was lost before it listened has no addresses.
        addresses: Vec<ListenAddresses>,
        /// The addresses of the [failure detector](crate::heartbeat), if the job has one.
        failure_detector: Option<ListenAddresses>,
    },
    /// A local rank's process has exited. The response is [`AgentEvent::ProcExited`].
    ProcExited(ProcId, ProcExit),
    /// These local ranks have started, with these operating-system process IDs.
    ProcsStarted(Vec<(ProcId, i32)>),
    /// Requests [`AgentEvent::Synced`]. No rank of a spawned namespace may start before every agent
    /// has handled the namespace's [`AgentCommand::RegisterJob`], because any agent may then
    /// receive messages that refer to the namespace.
    Sync,
    /// Every rank of this namespace has terminated, with this status. The process, if any, is the
    /// parent that requested `PMIX_EVENT_JOB_END`.
    JobEnded(JobId, Status, Option<ProcId>),
    /// The response to the [`AgentEvent::HostRequest`] with this ID.
    HostResponse(HostRequestId, ServiceResult),
    /// Requests [`AgentEvent::PendingCalls`].
    QueryPendingCalls,
    /// The job is [deadlocked](crate::deadlock): these calls of the ranks that are still blocked fail.
    BreakDeadlock(CallClass),
    /// The job is suspended, for example by Ctrl-Z: the ranks are stopped, and the failure detector
    /// is about to stop. No timeout of the agent advances until
    /// [`AgentCommand::Resume`].
    Suspend,
    /// The job resumes.
    Resume,
    /// A node is lost. The failure detector reports the loss too, but only this command is
    /// guaranteed to precede the [`AgentCommand::JobEnded`] of a namespace that the loss has ended.
    NodeLost(NodeId),
    /// This local rank has written to its PMI socket, which is attached to this command.
    AdoptPmiSocket(ProcId),
    /// Requests [`AgentEvent::Pong`], for the host's [watchdog](crate::watchdog).
    Ping,
    /// From a resource manager: the job continues after failures, including those that the agent
    /// has already reported, with this loss timeout.
    KeepGoing(Duration),
    /// From a resource manager: whether all live local ranks are stopped by a signal.
    RanksStopped(bool),
    /// From a resource manager: all local ranks have terminated. The agent keeps serving their
    /// values, and exits when the ranks of all nodes have terminated.
    ExitWithJob,
    /// From a resource manager: an event for these local ranks, or for all.
    DeliverEvent(Option<Members>, crate::client::Event),
    /// Like [`ExitWithJob`](Self::ExitWithJob), but the agent exits as soon as every live node has
    /// the outcomes that this node's ranks have got.
    ExitAfterHandover,
}

/// Matches an [`AgentCommand::HostResponse`] to its [`AgentEvent::HostRequest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostRequestId(pub u64);

/// An event that an agent reports to its host.
#[derive(Debug, Serialize, Deserialize)]
pub enum AgentEvent {
    /// The agent is listening. Only `Log` and `Fatal` can precede this event.
    Ready {
        /// The value of [`SOCKET_VARIABLE`] for the agent's ranks.
        socket: String,
        /// The agent's entry in [`AgentCommand::SetPeers`].
        addresses: ListenAddresses,
    },
    /// Sent only to a resource manager: the first rank has connected, so the agent needs
    /// [`AgentCommand::SetPeers`].
    NeedsPeers,
    /// Sent only to a resource manager: a rank has called `PMIx_Init` (true) or `PMIx_Finalize`
    /// (false).
    Initialized(ProcId, bool),
    /// Sent only to a resource manager: the process ID of a rank that has called `PMIx_Init`.
    ClientPid(ProcId, i32),
    /// The values that a local rank has put for other nodes. Sent once the rank has committed or
    /// terminated.
    ModexExported(ProcId, Bytes),
    /// The status of the job on all nodes.
    JobStatus(Box<JobStatus>),
    /// The response to [`AgentCommand::ProcExited`].
    ProcExited {
        /// The rank that exited.
        id: ProcId,
        /// The exit status that the host reported.
        exit: ProcExit,
        /// Whether the rank exited between `PMIx_Init` and `PMIx_Finalize`, which is a failure even
        /// with exit status 0.
        unfinalized: bool,
    },
    /// A rank's client has disconnected without `PMIx_Finalize`, although the process that the host
    /// started, such as a wrapper script, has not exited. The rank has failed.
    ClientDisconnected(ProcId),
    /// A rank called `PMIx_Abort`. The host must terminate the targets.
    Abort {
        /// The caller.
        id: ProcId,
        /// The exit status that the caller requests for the job.
        status: i32,
        /// The caller's message.
        message: String,
        /// The processes to terminate.
        targets: Members,
    },
    /// The response to [`AgentCommand::Sync`]: the agent has handled all earlier commands.
    Synced,
    /// A rank's request to the host, which must respond with [`AgentCommand::HostResponse`].
    HostRequest(HostRequestId, ProcId, HostRequest),
    /// The paths that the agent has yet to remove for the clean-up request with this ID. A host
    /// that kills the agent removes the paths itself, provided that the host runs as the job's
    /// user.
    PendingCleanup(u64, Vec<CleanupEntry>),
    /// The response to [`AgentCommand::QueryPendingCalls`].
    PendingCalls(PendingCalls),
    /// The node is [idle](crate::deadlock::IdleState). The agent sends this again only after it has
    /// reported otherwise, or after [`AgentCommand::BreakDeadlock`].
    Idle,
    /// A one-line message for the user. It does not name this node.
    Notice(String),
    /// The agent has failed and exits. The message does not name this node.
    Fatal(String),
    /// One formatted log line. It does not name this node.
    Log(String),
    /// The response to [`AgentCommand::Ping`].
    Pong,
    /// Whether the agent holds a [lease](crate::heartbeat). The host keeps the ranks stopped while
    /// it holds none, because the job may have continued without this node.
    LeaseValid(bool),
    /// A call's `PMIX_TIMEOUT` has passed, and the call cannot end before
    /// [`AgentCommand::SetPeers`]. Sent only to a launcher, once in each heartbeat interval.
    StartupOverdue,
    /// A rank of this namespace has initialized PMI-1 or PMI-2. It may be sent more than once.
    PmiInitialized(JobId),
    /// This rank has exited without a signal, and has never initialized PMIx or PMI. Sent only to a
    /// launcher, for at least one such rank of each namespace.
    ExitedUninitialized(ProcId),
    /// These ended namespaces, in ascending order and each with its name, have expired on all nodes.
    JobsExpired(Vec<(JobId, Arc<str>)>),
}
