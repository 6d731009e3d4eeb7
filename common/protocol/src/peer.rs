//! Messages between the agents of a job.
//!
//! Each [`PeerMessage`] is one message on a link, which delivers it once and in order. Its encoding is
//! the postcard form of the message without its store entries, the length of each run of store
//! entries, and then those runs, so that neither side copies them.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use wireup_collectives::{EngineTypes, LamportTime, Message, OperationId};
use wireup_types::{Members, NodeId, ProcId, Range, RemoteBuffer, Status, encoding};

use crate::{
    client::{DmodexRequest, Event, GroupLeave, LeaderProposal},
    collective::{Annotation, Signature},
    host::ProcExit,
    membership::MembershipMessage,
    service::{DirectoryRequest, NodeStatus, Persistence, ServiceResult, StatusQuery},
};

/// The types that the collective engine carries for PMIx.
#[derive(Debug)]
pub struct PmixTypes;

impl EngineTypes for PmixTypes {
    type Annotation = Annotation;
    type Signature = Arc<Signature>;
    type RemoteBuffer = RemoteBuffer;

    /// The first collective of a construct that adds members determines the signature of the second,
    /// which is announced to the nodes of those members.
    fn requires_uniformity(annotation: &Annotation) -> bool {
        matches!(annotation, Annotation::Added(_))
    }
}

/// A message from one agent to another, or to itself.
#[derive(Debug, Serialize, Deserialize)]
pub enum PeerMessage {
    /// A step of an agreement or an allgather.
    Collective(Message<PmixTypes>),
    /// A step of failure or deadlock detection in a job that has no launcher.
    Membership(MembershipMessage),
    /// All ranks of the sender have ended, and the sender exits before the other nodes.
    Shutdown {
        /// A failure is ending the job.
        is_aborted: bool,
    },
    /// Asks for the values of a rank on the receiver's node.
    DmodexQuery(DmodexQuery),
    /// Answers a [`DmodexQuery`].
    DmodexResponse(DmodexResponse),
    /// To the node that sent the query with this ID: the owner waits in this collective, of which the
    /// caller is a member. The time distinguishes it from other collectives with that ID.
    DmodexOwnerBlocked(u64, OperationId, LamportTime),
    /// To the owner's node: answer the query with this ID now.
    DmodexCancel(u64),
    /// A step in the bootstrap of the named group.
    Bootstrap(Arc<str>, BootstrapMessage),
    /// An event that a rank raised for these processes, or for all.
    Event(Option<Members>, Event),
    /// A member has left a group that has members on the receiver's node.
    MemberLeft(GroupLeave),
    /// A step of a publish, lookup or unpublish.
    Directory(Box<DirectoryMessage>),
    /// A step of a status query.
    Status(Box<StatusMessage>),
    /// A rank on the sender's node has failed. Its namespace, which has this name, may expire before
    /// the message arrives.
    ProcFailed(ProcFailure, Arc<str>),
}

/// Asks the node of a rank for one of that rank's values.
#[derive(Debug, Serialize, Deserialize)]
pub struct DmodexQuery {
    /// Pairs the response with this query. IDs start at one.
    pub query_id: u64,
    /// The rank that has called `PMIx_Get`.
    pub caller: ProcId,
    /// The owner, the key, and how long to wait.
    pub request: DmodexRequest,
    /// The version up to which the sender has received the owner's entries before.
    pub known_version: u64,
}

/// Carries all that a rank has committed since the last response, because the receiver is likely to
/// need that rank's other keys next.
#[derive(Debug, Serialize, Deserialize)]
pub struct DmodexResponse {
    /// The ID of the query, or [`PARTIAL`](Self::PARTIAL).
    pub query_id: u64,
    /// Whether the key was found.
    pub status: Status,
    /// The version up to which the receiver now has the owner's entries.
    pub version: u64,
    /// A run of store entries.
    pub entries: Bytes,
}

impl DmodexResponse {
    /// The `query_id` of a response that carries entries but completes no query.
    pub const PARTIAL: u64 = 0;
}

/// A step in the bootstrap of a group. The number is the ID of the leader's call on its own node.
#[derive(Debug, Serialize, Deserialize)]
pub enum BootstrapMessage {
    /// To the coordinator: this leader has called.
    Propose(ProcId, u64, LeaderProposal),
    /// To the coordinator: this leader no longer waits.
    Withdraw(ProcId, u64),
    /// From the coordinator: all leaders have called, and this is the construct.
    Start(u64, Arc<Signature>),
}

/// A message between a node and the primary of the directory of published values.
#[derive(Debug, Serialize, Deserialize)]
pub enum DirectoryMessage {
    /// To the primary: a call by this process, with its ID on the sender's node.
    Request(u64, ProcId, DirectoryRequest),
    /// To the primary: the lookup with this ID stops waiting, and fails with this status.
    Cancel(u64, Status),
    /// From the primary: the result of the call with this ID.
    Response(u64, ServiceResult),
    /// To a new primary: all records that the sender's ranks have published.
    Replica(Vec<DirectoryRecord>),
    /// To a publisher's node: a lookup has consumed this `PMIX_PERSIST_FIRST_READ` key.
    Consumed(String, ProcId, Range),
    /// To the primary: this process has ended.
    ProcEnded(ProcId),
}

/// A process and its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcLocation {
    /// The process.
    pub id: ProcId,
    /// Its node.
    pub node: NodeId,
}

/// A published value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirectoryRecord {
    /// The process that published it.
    pub publisher: ProcLocation,
    /// Which processes may look it up.
    pub range: Range,
    /// How long it is kept.
    pub persistence: Persistence,
    /// Its key.
    pub key: String,
    /// The encoded value, which can be many times smaller than the decoded one.
    pub value: Bytes,
}

/// A step of a status query. The number is the ID of the query on the node that started it.
#[derive(Debug, Serialize, Deserialize)]
pub enum StatusMessage {
    /// Asks for the receiver's status.
    Query(u64, StatusQuery),
    /// The sender's status.
    Response(u64, NodeStatus),
}

/// How a rank failed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProcFailure {
    /// The rank.
    pub id: ProcId,
    /// How its process ended, or `None` if that is not known.
    pub exit: Option<ProcExit>,
    /// It was between `PMIx_Init` and `PMIx_Finalize`.
    pub unfinalized: bool,
}

impl PeerMessage {
    /// Whether no call waits for this message, so that a link may piggyback it on a later one.
    pub fn is_lazy(&self) -> bool {
        matches!(self, Self::Collective(message) if message.is_lazy())
    }

    /// Whether this message repeats while nothing changes, so that it does not show progress.
    pub fn is_periodic(&self) -> bool {
        matches!(self, Self::Membership(_) | Self::DmodexOwnerBlocked(..))
    }

    /// Appends the start of the encoding to `header`, and returns the runs of store entries that
    /// follow it.
    pub fn encode(mut self, header: &mut Vec<u8>) -> Vec<Bytes> {
        let payloads: Vec<Bytes> = self.payloads_mut().map(std::mem::take).collect();
        let lengths: Vec<usize> = payloads.iter().map(Bytes::len).collect();
        encoding::append(&(&self, &lengths), header);
        payloads
    }

    /// Decodes a message, or returns `None` if `bytes` is malformed.
    pub fn decode(bytes: &Bytes) -> Option<Self> {
        let ((mut message, lengths), rest) =
            postcard::take_from_bytes::<(Self, Vec<usize>)>(bytes).ok()?;
        let mut rest = bytes.slice_ref(rest);
        for (payload, length) in message.payloads_mut().zip(lengths) {
            *payload = (length <= rest.len()).then(|| rest.split_to(length))?;
        }
        Some(message)
    }

    fn payloads_mut(&mut self) -> impl Iterator<Item = &mut Bytes> {
        let (blocks, entries) = match self {
            Self::Collective(Message::Votes(_, votes) | Message::Decision(_, votes)) => {
                (&mut votes.blocks[..], None)
            }
            Self::DmodexResponse(response) => (&mut [][..], Some(&mut response.entries)),
            _ => (&mut [][..], None),
        };
        let inline_blocks = blocks.iter_mut().filter_map(|(_, data)| data.as_mut());
        inline_blocks.chain(entries)
    }
}

#[test]
fn decode_rejects_every_truncation_of_a_message() {
    let entries = Bytes::from_static(b"store entries");
    let response = DmodexResponse {
        query_id: 7,
        status: Status::SUCCESS,
        version: 3,
        entries: entries.clone(),
    };
    let mut encoded = Vec::new();
    let payloads = PeerMessage::DmodexResponse(response).encode(&mut encoded);
    let encoded = Bytes::from([encoded, payloads.concat()].concat());
    let Some(PeerMessage::DmodexResponse(decoded)) = PeerMessage::decode(&encoded) else {
        panic!("the complete message does not decode");
    };
    assert_eq!((decoded.query_id, decoded.entries), (7, entries));
    assert!(
        (0..encoded.len()).all(|length| PeerMessage::decode(&encoded.slice(..length)).is_none())
    );
}
