//! The inputs and outputs of the [`Agent`](crate::Agent).

use std::ops::Range;

use wireup_collectives::OperationId;
use wireup_protocol::{
    client::{AgentMessage, ClientRequest, RequestId},
    heartbeat::{DetectorMessage, HeartbeatMessage},
    host::{AgentCommand, AgentEvent},
    peer::PeerMessage,
};
use wireup_shm::{Arena, Region};
use wireup_types::{CleanupEntry, JobId, NodeId, RegionId, RemoteBuffer};

use crate::error::{AgentError, ClientFault};

/// Identifies a rank that this agent serves. IDs start at zero, ascend with the ranks' `ProcId`s, and
/// are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u32);

impl From<ClientId> for usize {
    #[inline]
    fn from(client: ClientId) -> Self {
        client.0 as usize
    }
}

/// What the agent needs from the operating system at start-up.
#[derive(Debug)]
pub struct Environment {
    /// Empty shared memory for the store.
    pub arena: Arena,
    /// The size of a page in bytes.
    pub page_size: usize,
    /// The effective user ID of the agent and its ranks.
    pub uid: u32,
    /// Their effective group ID.
    pub gid: u32,
}

/// Something that has happened outside the agent.
#[derive(Debug)]
pub enum Input {
    /// A rank has sent a request, whose encoding has this many bytes.
    ClientRequest(ClientId, ClientRequest, usize),
    /// A rank has closed its connection. All its requests must have been handled before.
    ClientClosed(ClientId),
    /// A rank's channel can no longer be used.
    ClientFault(ClientId, ClientFault),
    /// The driver has dropped an event of [`Output::Notify`] because the rank's queue is full.
    EventDropped(ClientId),
    /// The host has sent a command. Before `ProcExited`, all requests of that rank must have been
    /// handled.
    HostCommand(AgentCommand),
    /// The host has closed its connection.
    HostClosed,
    /// Another agent has sent a message.
    PeerMessage(NodeId, PeerMessage),
    /// The launcher's failure detector has sent a message.
    DetectorMessage(DetectorMessage),
    /// The link to a node has delivered nothing for the node timeout. The text says why.
    LinkDown(NodeId, String),
    /// A link that was down delivers again.
    LinkUp(NodeId),
    /// Answers [`Output::AwaitLinksDrained`].
    LinksDrained,
    /// Answers [`Output::RegisterBuffer`], before the next call of `poll_output`.
    BufferRegistered(OperationId, RemoteBuffer),
    /// A peer has filled its range of a registered buffer up to this offset.
    RemoteWrite(RegionId, usize),
    /// Answers [`Output::CollectPins`] with the pinned offsets.
    PinsCollected(Vec<u64>),
    /// Answers [`Output::DiscoverTopology`] with the encoded topology, if there is one.
    TopologyDiscovered(Option<Vec<u8>>),
}

/// Something that the driver must do before it polls the next output.
#[derive(Debug)]
pub enum Output {
    /// Make room for a rank that has not connected yet. Clients are added in the order of their IDs.
    AddClient(ClientId),
    /// Release the rank's channel and drop its unread messages. The rank may connect again.
    DetachClient(ClientId),
    /// The rank has terminated or failed: release its channel and close its socket.
    RemoveClient(ClientId),
    /// Drop all state of these namespaces, which have expired, and of their local ranks.
    Expire {
        /// The namespaces, ascending.
        jobs: Vec<JobId>,
        /// The ranks, ascending. They have been removed before.
        clients: Vec<ClientId>,
    },
    /// Send a response to a connected rank.
    Respond(ClientId, AgentMessage),
    /// Send an unsolicited message to these ranks. Queue it for those that are not connected.
    Notify {
        /// The receivers.
        clients: Vec<ClientId>,
        /// The message.
        message: AgentMessage,
        /// It is another rank's event, which is dropped for a receiver with too many unread bytes.
        may_drop: bool,
    },
    /// One more commit of the rank is in the store.
    CommitStored(ClientId),
    /// This many node-local collectives wait for the rank at the agent. While any does, the rank
    /// must not use the shared-memory barrier.
    SetAgentCollectives(ClientId, u32),
    /// Answer the rank's request with the traffic counters of the links.
    RespondWithTraffic(ClientId, RequestId),
    /// Handle the connections that [`Agent::must_hold_connections`](crate::Agent::must_hold_connections) has delayed.
    ReleaseConnections,
    /// Send an event to the host.
    SendToHost(AgentEvent),
    /// Send a message to another agent.
    SendToPeer(NodeId, PeerMessage),
    /// Send a message to the launcher's failure detector.
    SendToDetector(HeartbeatMessage),
    /// Open the link to a node ahead of its first use.
    ConnectPeer(NodeId),
    /// A node is lost: drop its link and refuse new ones.
    RemovePeer(NodeId),
    /// Send [`Input::LinksDrained`] once no link has a backlog.
    AwaitLinksDrained,
    /// Let `writers` fill `region`, and answer with [`Input::BufferRegistered`].
    RegisterBuffer {
        /// The collective that receives into the region.
        id: OperationId,
        /// The only nodes that may write it. There is at least one.
        writers: Vec<NodeId>,
        /// The memory.
        region: Region,
    },
    /// Revoke all remote access to a buffer. The agent then publishes the buffer's contents.
    DeregisterBuffer(RegionId),
    /// Copy `range` of the local buffer `source` to `offset` in the buffer `target` of `peer`.
    WriteRemote {
        /// The receiver.
        peer: NodeId,
        /// The receiver's buffer.
        target: RemoteBuffer,
        /// The local buffer.
        source: RegionId,
        /// The bytes of `source` to copy.
        range: Range<usize>,
        /// The offset in `target`.
        offset: usize,
    },
    /// Read the pin tables of all ranks, and answer with [`Input::PinsCollected`].
    CollectPins,
    /// Discover the node's topology without blocking, and answer with [`Input::TopologyDiscovered`].
    DiscoverTopology,
    /// Remove these files and directories.
    RemovePaths(Vec<CleanupEntry>),
    /// Keep serving until the links have sent what is queued, for a bounded time, and then exit.
    DrainAndExit,
    /// Exit now.
    Exit(Result<(), AgentError>),
}
