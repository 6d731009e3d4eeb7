//! The protocol between a rank and its agent.
//!
//! 1. The rank connects to the agent's abstract Unix socket and sends one
//!    [versioned](crate::handshake::encode_versioned) [`ConnectRequest`].
//! 2. The agent responds with one versioned [`ConnectResponse`]. If it accepts the rank, it attaches
//!    four descriptors: the [`NodeSegment`](crate::segments::NodeSegment), the rank's
//!    [`ClientSegment`](crate::segments::ClientSegment), the [store](crate::store) and the agent's
//!    doorbell, in that order.
//! 3. All further messages are [frames](crate::frame) in the two pipes of the client segment:
//!    [`ClientRequest`]s to the agent, and [`AgentMessage`]s to the rank, starting with
//!    [`AgentMessage::Init`].
//!
//! After step 2 the socket carries no data. Each side keeps it open to detect the other side's
//! exit.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    collective::{CollectiveResult, ContextId, Contribution, Signature},
    sequence_numbers::SequenceTable,
    service::{DirectoryRequest, GroupStatus, ServiceRequest, ServiceResult},
};
use wireup_types::{Info, Members, NodeId, Proc, ProcId, Rank, Scope, Status, TrafficCounters};

/// A rank's first message: its process name.
pub type ConnectRequest = Proc;
/// The reason, if the agent refuses the rank.
pub type ConnectResponse = Result<(), String>;

/// Matches a response to its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// A request from a rank to its agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum ClientRequest {
    /// Stores these keys and their encoded values.
    Commit(Vec<(Scope, String, Bytes)>),
    /// The rank has entered a collective. The response is [`Response::Collective`].
    Collective(RequestId, Arc<Signature>, Contribution),
    /// The rank has entered the construct of a group of which it knows only the name. A leader adds
    /// its proposal. The response is [`Response::ConstructedByName`].
    ConstructByName(RequestId, Arc<str>, Option<LeaderProposal>, Contribution),
    /// The rank issues, accepts or declines an invitation. Every participant receives the result as
    /// [`AgentMessage::InvitationEnded`].
    Invitation(Arc<Signature>, Contribution),
    /// Fetches another process's value into the store (direct modex). The response is
    /// [`Response::Status`].
    Dmodex(RequestId, DmodexRequest),
    /// Delivers the event to these processes, or to all processes if `None`.
    Notify(Option<Members>, Event),
    /// The rank leaves a group.
    Leave(GroupLeave),
    /// Terminates these processes, with this exit status and message.
    Abort(Members, i32, String),
    /// Queries the agent's traffic counters. The response is [`Response::Traffic`].
    Traffic(RequestId),
    /// Requests a service. The response is [`Response::Service`].
    Service(RequestId, Box<ServiceRequest>),
    /// The rank's groups, in response to the [`AgentMessage::QueryGroups`] with this ID.
    GroupList(u64, Vec<GroupStatus>),
    /// Adds the node's topology to the store, if hwloc can discover it. The response is
    /// [`Response::Status`].
    Topology(RequestId),
    /// The rank is about to finalize. The agent abandons the groups that the rank is still
    /// constructing, and responds to no pending request after this one. The response is
    /// [`Response::Status`].
    Quiesce(RequestId),
    /// The rank has finalized. It counts as lost in these groups, which it still holds.
    Finalize(SequenceTable, Vec<ContextId>),
    /// A thread of the rank has waited for a call for a second more. See [`crate::deadlock`].
    Blocked {
        /// Another thread of the application may be running, and could end the wait.
        has_other_threads: bool,
    },
    /// Asks whether the agent makes progress. The response is [`Response::Status`].
    Ping(RequestId),
}

impl ClientRequest {
    /// Decodes a frame's `body`. The values of a commit share its memory.
    pub fn decode_shared(body: &Bytes) -> std::io::Result<Self> {
        /// The first variant of a [`ClientRequest`].
        #[derive(Deserialize)]
        enum Borrowed<'a> {
            Commit(#[serde(borrow)] Vec<(Scope, String, &'a [u8])>),
        }

        let Ok(Borrowed::Commit(puts)) = postcard::from_bytes(body) else {
            return crate::frame::decode(body);
        };
        let share = |(scope, key, value)| (scope, key, body.slice_ref(value));
        Ok(Self::Commit(puts.into_iter().map(share).collect()))
    }

    /// Returns the ID that the response will have, if the request has a response.
    #[inline]
    pub fn get_id(&self) -> Option<RequestId> {
        match *self {
            Self::Collective(id, ..)
            | Self::ConstructByName(id, ..)
            | Self::Dmodex(id, _)
            | Self::Traffic(id)
            | Self::Service(id, _)
            | Self::Topology(id)
            | Self::Quiesce(id)
            | Self::Ping(id) => Some(id),
            _ => None,
        }
    }

    /// Returns the `PMIX_TIMEOUT` of the call that makes the request.
    #[inline]
    pub fn get_timeout(&self) -> Option<Duration> {
        match self {
            Self::Collective(.., contribution)
            | Self::ConstructByName(.., contribution)
            | Self::Invitation(_, contribution) => contribution.timeout,
            Self::Dmodex(_, get) if let DmodexWait::Timeout(timeout) = get.wait => Some(timeout),
            Self::Service(_, request)
                if let ServiceRequest::Directory(DirectoryRequest::Lookup { timeout, .. }) =
                    **request =>
            {
                timeout
            }
            _ => None,
        }
    }
}

/// A leader's input to a group that is constructed with `PMIX_GROUP_BOOTSTRAP`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaderProposal {
    /// The total number of leaders.
    pub leader_count: usize,
    /// The processes that this leader adds to the group.
    pub added: Members,
}

/// A direct modex request: a Get whose value is not in the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DmodexRequest {
    /// The process that puts the value.
    pub owner: ProcId,
    /// The key to wait for. `None` requests all the values that the owner has committed so far.
    pub key: Option<String>,
    /// How long to wait for the owner to commit the key.
    pub wait: DmodexWait,
}

/// How long a Get waits for its key. No wait outlasts the owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DmodexWait {
    /// `PMIX_TIMEOUT` is this.
    Timeout(Duration),
    /// `PMIX_TIMEOUT` is zero.
    Unlimited,
    /// There is no directive: the Get waits until the owner has been in a collective that waits for
    /// the caller for [`MISSING_KEY_TIMEOUT`].
    WhileExpected,
    /// There is no directive, and the caller and the owner have completed a collective that collects
    /// data: the Get waits for [`MISSING_KEY_TIMEOUT`].
    AfterCollection,
}

/// How long a Get without a directive waits for a key that its owner is not expected to commit.
/// Programs probe for keys that a peer never puts, and must not hang on that.
pub const MISSING_KEY_TIMEOUT: Duration = Duration::from_secs(2);

/// A notification that a member has left a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupLeave {
    /// The member that leaves.
    pub member: ProcId,
    /// The group's context ID.
    pub group: ContextId,
    /// The group's name.
    pub name: Arc<str>,
    /// The group's members at the time of the construct.
    pub members: Members,
    /// Whether a fence of the group is still in flight at the member.
    pub fence_in_flight: bool,
}

/// A PMIx event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// The event code.
    pub code: Status,
    /// The process that raised the event. An empty namespace denotes the resource manager.
    pub source: Proc,
    /// The event's attributes.
    pub info: Vec<Info>,
}

impl Event {
    /// Creates an event that wireup itself raises, with the resource manager as its source.
    pub fn from_resource_manager(code: Status, info: Vec<Info>) -> Self {
        Self { code, source: Proc::new("", Rank::UNDEF), info }
    }
}

/// A message from an agent to a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AgentMessage {
    /// The first message after the handshake.
    Init(ClientInit, ChannelInit),
    /// The response to the request with this ID.
    Response(RequestId, Response),
    /// An event for the rank's handlers.
    Event(Event),
    /// A member has left one of the rank's groups.
    MemberLeft(GroupLeave),
    /// The rank is invited to a group.
    Invited(Arc<Signature>),
    /// An invitation that the rank issued or received has ended.
    InvitationEnded(Arc<Signature>, CollectiveResult),
    /// Requests a [`ClientRequest::GroupList`] with this ID.
    QueryGroups(u64),
}

/// The state with which a rank starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientInit {
    /// The rank's process ID.
    pub id: ProcId,
    /// The rank's node.
    pub node: NodeId,
    /// The number of the job's ranks and agents that run on this machine.
    pub processes_on_machine: u32,
    /// How long the agent may be silent while it blocks a call whose timeout has passed.
    pub node_timeout: Duration,
    /// The sequence numbers from the rank's previous `PMIx_Finalize`.
    pub sequence_numbers: SequenceTable,
}

/// How a rank uses its pipes and waits on them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ChannelInit {
    /// The rank's index among the agent's connected clients.
    pub client_index: u32,
    /// The rank must wait without yielding its CPU, because the node is fully subscribed and the
    /// host may schedule the rank separately from the agent.
    pub never_yield: bool,
}

/// The agent's response to a [`ClientRequest`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Response {
    /// The request's status.
    Status(Status),
    /// The result of a collective.
    Collective(CollectiveResult),
    /// The members and the result of a construct by name.
    ConstructedByName(Members, CollectiveResult),
    /// The traffic that the agent has sent to other nodes.
    Traffic(TrafficCounters),
    /// The result of a [`ServiceRequest`].
    Service(Box<ServiceResult>),
}

#[test]
fn decode_shared_returns_the_values_of_a_commit_without_a_copy() {
    let value = Bytes::from(vec![7; 2 * crate::frame::LARGE_FRAME_BYTES]);
    let puts = vec![(Scope::Local, "a".into(), value), (Scope::Global, "b".into(), Bytes::new())];
    let (mut stream, mut decoder) = (Vec::new(), crate::frame::Decoder::default());
    crate::frame::write_in_pieces(&mut stream, &ClientRequest::Commit(puts.clone())).unwrap();
    crate::frame::encode(&ClientRequest::Ping(RequestId(3)), &mut stream);
    decoder.feed(&stream);
    let buffer = decoder.peek().unwrap().1.as_ptr_range();
    let mut pop = || decoder.pop_with(ClientRequest::decode_shared).unwrap();
    let Some(ClientRequest::Commit(decoded)) = pop() else { panic!("the commit does not decode") };
    assert!(decoded == puts && buffer.contains(&decoded[0].2.as_ptr()));
    assert!(matches!(pop(), Some(ClientRequest::Ping(RequestId(3)))));
}
