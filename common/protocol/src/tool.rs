//! The protocol between a tool and a host: a launcher, or a process that has called
//! `PMIx_server_init`.
//!
//! The tool connects to the host's abstract Unix socket. Every message is a [frame](crate::frame).
//!
//! 1. The tool sends its [`VERSION`](crate::VERSION).
//! 2. The host sends its own version, and then a [`ToolConnectResponse`].
//! 3. The tool sends [`ToolRequest`]s, and the host responds to each with one [`ToolMessage`]. The
//!    host may send [`ToolMessage::Output`] and [`ToolMessage::Event`] at any time between responses.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    client::Event,
    host::HostRequestId,
    service::{GroupStatus, ProcStatus, ServiceResponse},
    spawn::SpawnRequest,
    status::CollectiveStatus,
    upcall::Upcall,
};
use wireup_types::{
    IdMap, Info, JobId, JobInfo, Members, NodeId, Proc, ProcId, Status, Value, keys,
};

/// A `PMIX_SERVER_URI` is this prefix followed by the server's namespace.
pub const URI_PREFIX: &str = "wireup:";

/// The tool's attachment, or the reason for refusing the tool.
pub type ToolConnectResponse = Result<Attachment, Status>;

/// What a tool learns when it attaches.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// The name that the host has assigned to the tool.
    pub tool: Proc,
    /// The host's name.
    pub host: Proc,
    /// A launcher performs a [`ToolCommand`], and a resource manager performs an [`Upcall`].
    pub is_launcher: bool,
}

/// A set of standard streams, as in `pmix_iof_channel_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Channels(pub u16);

impl Channels {
    /// Standard input.
    pub const STDIN: Self = Self(1);
    /// Standard output.
    pub const STDOUT: Self = Self(2);
    /// Standard error.
    pub const STDERR: Self = Self(4);

    /// Returns whether the two sets have a stream in common.
    pub fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// A request from a tool to a host.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToolRequest {
    /// Lists the jobs. The response is [`ToolMessage::Jobs`].
    QueryJobs,
    /// Subscribes to these processes' output on these channels, under a subscription ID that the
    /// tool chooses. The response is [`ToolMessage::Done`].
    Subscribe(usize, Vec<Proc>, Channels),
    /// Cancels the subscription with this ID. The response is [`ToolMessage::Done`].
    Unsubscribe(usize),
    /// Acts on the host's job.
    Command(ToolCommand),
    /// Passes a call to a resource manager. The response is [`ToolMessage::Response`], or
    /// [`ToolMessage::Done`] after a failure.
    Upcall(Upcall),
}

/// A request that only a launcher performs. The response to a failure is [`ToolMessage::Done`].
#[derive(Debug, Serialize, Deserialize)]
pub enum ToolCommand {
    /// Sends this signal to these processes. The response is [`ToolMessage::Done`].
    Signal(Members, i32),
    /// Raises an event in these processes, or in all. The response is [`ToolMessage::Done`].
    Notify(Option<Members>, Event),
    /// Starts a namespace. The response is [`ToolMessage::Response`].
    Spawn(Box<SpawnRequest>),
    /// Starts to write to the standard input of these processes, or closes it if there are no bytes.
    /// The first field is the tool, whose [`Detach`](Self::Detach) discards the push's status. The
    /// response is [`ToolMessage::InputQueued`].
    PushInput(Proc, Members, Bytes),
    /// Asks for the status of a push. The response is [`ToolMessage::Done`], with `PMIX_ERR_WOULD_BLOCK`
    /// until the bytes are in every process's pipe.
    PollInput(HostRequestId),
    /// This tool has finished with the job. The response is [`ToolMessage::Done`].
    Detach(Proc),
    /// Reads the stack of every rank. The response is [`ToolMessage::Stacks`].
    QueryStacks,
}

/// A message from a host to a tool.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToolMessage {
    /// The status of each job that belongs to the tool's user.
    Jobs(Vec<JobStatus>),
    /// The request's status.
    Done(Status),
    /// Output for the subscription with this ID.
    Output(usize, Output),
    /// An event for the tool's handlers.
    Event(Event),
    /// The result of a spawn or an upcall.
    Response(ServiceResponse),
    /// The ID of a push, for [`ToolCommand::PollInput`].
    InputQueued(HostRequestId),
    /// The ranks' stacks, as text for the user.
    Stacks(String),
}

/// A chunk of a process's output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    /// The process that wrote the bytes.
    pub source: Proc,
    /// The stream to which the process wrote.
    pub channel: Channels,
    /// The bytes.
    pub bytes: Bytes,
    /// Whether the stream ends after these bytes.
    pub complete: bool,
}

/// The status of a job, on one node or on all nodes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobStatus {
    /// The job's namespaces that have not expired.
    pub namespaces: IdMap<JobId, JobInfo>,
    /// The ranks that are between `PMIx_Init` and `PMIx_Finalize`.
    pub initialized: Members,
    /// The ranks that have terminated.
    pub ended: Members,
    /// The groups that the job's ranks hold.
    pub groups: Vec<GroupStatus>,
    /// Each node's state in each unfinished collective.
    pub collectives: Vec<CollectiveStatus>,
    /// The nodes that did not respond.
    pub unresponsive: Vec<NodeId>,
    /// The status of each process on the nodes that responded.
    pub processes: Vec<ProcStatus>,
    /// The reserved keys that a launcher has set for each namespace's wildcard, and for the first
    /// rank of each application.
    pub values: Vec<(ProcId, String, Value)>,
}

/// Returns the event that tells a tool of the end of a namespace.
///
/// Debuggers identify the namespace by the event's source, and may register for the event late.
pub fn build_job_end_event(wildcard: Proc, status: Status) -> Event {
    let info = vec![
        Info::new(keys::EVENT_AFFECTED_PROC, wildcard.clone()),
        Info::new(keys::NSPACE, &*wildcard.namespace),
        Info::new(keys::JOB_TERM_STATUS, status),
        Info::new(keys::EVENT_NON_DEFAULT, true),
    ];
    Event { code: Status::EVENT_JOB_END, source: wildcard, info }
}
