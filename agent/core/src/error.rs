//! Why an agent exits, refuses a connection, or disconnects a rank.

use std::{io, time::Duration};

use wireup_shm::CorruptPipe;
use wireup_types::{JobId, MAX_KEY_LEN, MAX_NAME_LEN, Proc, Rank, limits::Limit};

/// Why the agent cannot continue.
#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    /// The store needs more shared memory than the system gives.
    #[error("the agent cannot grow the store: {0}")]
    StoreAllocation(io::Error),
    /// Another node has sent store entries that do not parse.
    #[error("the agent received malformed store entries from another node")]
    MalformedEntries,
    /// The failure detector has not echoed a heartbeat for this long.
    #[error(
        "no answer from the launcher for {:.1} s; check that the launcher runs and can be reached, or raise --node-timeout",
        .0.as_secs_f32()
    )]
    LeaseExpired(Duration),
    /// The failure detector, or a quorum of nodes, has declared this node lost.
    #[error("this node has been declared lost, because it did not respond in time")]
    Evicted,
    /// Under a resource manager, the named node is lost for the given reason.
    #[error("lost {0}: {1}")]
    NodeLost(String, String),
    /// Under a resource manager, too few nodes have accepted a loss.
    #[error(
        "this node is lost, because it cannot reach a majority of the job's nodes; check the \
         network, or raise WIREUP_NODE_TIMEOUT"
    )]
    QuorumLost,
    /// Under a resource manager, calls wait for an address exchange that started this long ago.
    #[error(
        "the addresses of other nodes are missing after {:.1} s; check that a rank on every node \
         gets as far as PMIx_Init",
        .0.as_secs_f32()
    )]
    AddressesMissing(Duration),
}

pub(crate) type Result<T> = std::result::Result<T, AgentError>;

/// Why a process cannot connect as the rank that it names.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The rank does not exist, or runs on another node than the named one.
    #[error("{0} does not run on {1}")]
    NotLocal(Proc, String),
    /// The rank has terminated or failed.
    #[error("{0} has ended")]
    Terminated(Proc),
    /// Another process is connected as the rank.
    #[error("another process is {0} and has not finalized")]
    AlreadyConnected(Proc),
}

/// Why the agent disconnects a rank, which then counts as failed.
#[derive(Debug, thiserror::Error)]
pub enum ClientFault {
    /// The rank has overwritten its request pipe.
    #[error(transparent)]
    CorruptPipe(CorruptPipe),
    /// A request of this many bytes is too long, or does not decode.
    #[error("invalid request: the message of {0} bytes is malformed or too long")]
    MalformedRequest(usize),
    /// A request decodes, but the client library would never send it.
    #[error(transparent)]
    InvalidRequest(InvalidRequest),
    /// The rank has exceeded a limit in a call that cannot return an error.
    #[error("it has exceeded {0}")]
    LimitExceeded(Limit),
}

/// A request that the client library would never send.
#[derive(Debug, thiserror::Error)]
#[error("invalid request: {call}: {problem}")]
pub struct InvalidRequest {
    /// The kind of call, such as `fence`.
    pub call: &'static str,
    /// What is wrong with it.
    pub problem: RequestProblem,
}

/// What makes a request invalid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestProblem {
    /// It names a namespace that is not registered.
    #[error("namespace {} does not exist", .0.0)]
    UnknownJob(JobId),
    /// It names a rank that its namespace does not have.
    #[error("rank {rank} is out of range for a namespace of {size} ranks")]
    RankOutOfRange {
        /// The highest rank that it names.
        rank: Rank,
        /// The number of ranks in the namespace.
        size: u32,
    },
    /// The caller is not among the members.
    #[error("the caller is not a member")]
    NotAMember,
    /// It acts on behalf of another rank, or carries an annotation that only agents add.
    #[error("it reports on another process than the caller")]
    ForeignProcess,
    /// It has a key of this many bytes.
    #[error("a key of {0} bytes exceeds the limit of {MAX_KEY_LEN}")]
    KeyTooLong(usize),
    /// It has a group name of this many bytes.
    #[error("a group name of {0} bytes exceeds the limit of {MAX_NAME_LEN}")]
    NameTooLong(usize),
    /// An invitation is sent as another collective, or the reverse.
    #[error("the request type does not match the kind of collective")]
    WrongKind,
    /// It asks for the pending collectives.
    #[error("only a tool may query pending collectives")]
    ToolOnly,
}
