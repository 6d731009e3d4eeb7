//! The signature that identifies a collective, each member's contribution, and the result.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use wireup_collectives::{LamportTime, OperationId};
use wireup_types::{JobId, Members, NodeId, ProcId};

/// Identifies one instance of a group, from its construct to its destruct. The value is unique in
/// the job, and is the group's PMIx context ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ContextId(pub u64);

impl ContextId {
    /// The ID in the result of a call that has failed without an agreement.
    pub const NO_AGREEMENT: Self = Self(0);

    /// Returns the ID of a group that agents constructed, from their decision's `timestamp`. Such
    /// IDs are even.
    pub fn from_agreement(timestamp: u64) -> Self {
        Self(timestamp << 1)
    }

    /// Returns the ID of a group that the ranks of `node` constructed through a shared-memory
    /// barrier, from the node segment's `group_serial`. Such IDs are odd.
    pub fn from_local_barrier(node: NodeId, serial: u64) -> Self {
        // Any rank can write the serial number, so the multiplication may overflow.
        Self((serial.wrapping_mul(wireup_types::limits::NODES.into()) | u64::from(node.0)) << 1 | 1)
    }
}

/// Identifies a collective. Each member computes the same signature without communication.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// The operation that the members perform.
    pub kind: CollectiveKind,
    /// The original member set, including members that have since been lost or have left.
    pub members: Members,
}

impl Signature {
    /// Returns the signature of an [unnumbered](CollectiveKind::is_unnumbered) fence over `members`.
    #[inline]
    pub fn for_fence(members: Members) -> Self {
        Self { kind: CollectiveKind::Fence { group: None, count: None }, members }
    }
}

/// The operation that a collective performs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum CollectiveKind {
    /// A fence over the member set, or over `group` if the caller named a group. `count` is the
    /// number of earlier fences over the same set or group, unless the fence is
    /// [unnumbered](Self::is_unnumbered).
    Fence { group: Option<ContextId>, count: Option<u64> },
    /// A group construct. `attempt` is the number of consecutive earlier attempts that timed out.
    Construct { name: Arc<str>, attempt: u64 },
    /// A group construct in which some members know only the group's name. `origin` distinguishes
    /// it from other constructs with that name.
    Bootstrap { name: Arc<str>, origin: u128 },
    /// A group construct by invitation. `leader` is in the member set whether or not it joins the
    /// group. `serial` distinguishes the leader's invitations.
    Invite { name: Arc<str>, leader: ProcId, serial: u64 },
    /// A group destruct. `attempt` is the number of earlier attempts that timed out.
    Destruct { name: Arc<str>, group: ContextId, attempt: u64 },
    /// A connect if `open` is true, and otherwise a disconnect. `count` is the number of earlier
    /// such calls over the same set, unless the call is [unnumbered](Self::is_unnumbered).
    Connection { open: bool, count: Option<u64> },
}

/// A 128-bit XXH3 hash of a postcard encoding. It is long enough to identify a [`Signature`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "postcard::fixint::le")] pub u128);

impl Digest {
    /// Hashes the postcard encoding of `value`.
    pub fn of(value: &impl Serialize) -> Self {
        let mut stack_buffer = [0; 128];
        if let Ok(bytes) = postcard::to_slice(value, &mut stack_buffer) {
            return Self(xxhash_rust::xxh3::xxh3_128(bytes));
        }
        let mut heap_buffer = Vec::new();
        crate::frame::encode_unframed(value, &mut heap_buffer);
        Self(xxhash_rust::xxh3::xxh3_128(&heap_buffer))
    }
}

impl CollectiveKind {
    /// Returns whether some members must be notified of the collective before they can enter it.
    pub fn needs_announcement(&self) -> bool {
        matches!(self, Self::Bootstrap { .. } | Self::Invite { .. })
    }

    /// Returns whether successive collectives of this kind over one set have the same signature. They
    /// cannot overlap, but their members need no counter for each set that they have ever used.
    #[inline]
    pub fn is_unnumbered(&self) -> bool {
        matches!(self, Self::Fence { count: None, .. } | Self::Connection { count: None, .. })
    }

    /// Returns whether the collective is any kind of group construct.
    pub fn forms_group(&self) -> bool {
        matches!(self, Self::Construct { .. }) || self.needs_announcement()
    }

    /// Returns the inviting process, if the collective is an invitation.
    pub fn leader(&self) -> Option<ProcId> {
        if let Self::Invite { leader, .. } = self { Some(*leader) } else { None }
    }

    /// Returns the existing group on which the collective operates, if any.
    pub fn group(&self) -> Option<ContextId> {
        match self {
            Self::Fence { group, .. } => *group,
            Self::Destruct { group, .. } => Some(*group),
            _ => None,
        }
    }
}

impl std::fmt::Display for CollectiveKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Fence { count: None, .. } => f.write_str("fence"),
            Self::Fence { count: Some(count), .. } => {
                write!(f, "fence {}", count.saturating_add(1))
            }
            Self::Construct { name, .. } | Self::Bootstrap { name, .. } => {
                write!(f, "construct of group {name:?}")
            }
            Self::Invite { name, .. } => write!(f, "invitation to group {name:?}"),
            Self::Destruct { name, .. } => write!(f, "destruct of group {name:?}"),
            Self::Connection { open: true, .. } => f.write_str("connect"),
            Self::Connection { open: false, .. } => f.write_str("disconnect"),
        }
    }
}

/// One member's input to a collective.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contribution {
    /// Whether to exchange the values that the members have committed.
    pub collect: bool,
    /// The time that remains until the member's timeout.
    pub timeout: Option<Duration>,
    /// The annotations to distribute to all members.
    pub annotations: Vec<Annotation>,
}

/// A fact about a collective. The result is derived from the union of all annotations.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Annotation {
    /// This member terminated without entering the collective.
    Lost(ProcId),
    /// This member left the group, or does not join it.
    Left(ProcId),
    /// This member had not entered the collective when a timeout expired.
    Late(ProcId),
    /// A caller accepts a group without the missing members.
    AllowPartial,
    /// A caller of a destruct has a fence of the group still in flight.
    FenceInFlight,
    /// This caller is a leader of the construct.
    Leader(ProcId),
    /// A caller adds this process to the group.
    Added(ProcId),
    /// A caller requests this order of members. A wildcard rank stands for its whole namespace.
    MemberOrder(Vec<ProcId>),
    /// A member shares a key and its encoded value with the group.
    GroupInfo(ProcId, String, Bytes),
    /// A caller has exceeded a limit, so the construct fails.
    LimitExceeded,
    /// A node's block omits values that the operation with this ID and timestamp has delivered. A
    /// node on which that operation is still in flight completes it first. Ranks never see this.
    Follows(OperationId, LamportTime),
    /// A node still uses this ended namespace, so it does not expire. Ranks never see this.
    JobInUse(JobId),
}

/// The result of a collective. Every surviving member obtains the same result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CollectiveResult {
    /// The new group's context ID, if the collective constructs a group.
    pub context_id: ContextId,
    /// The members that terminated, or whose node was lost.
    pub lost: Members,
    /// The members that left the group or declined the invitation.
    pub left: Members,
    /// The members that had not entered the collective when a timeout expired. The collective timed
    /// out if this set is not empty.
    pub late: Members,
    /// The annotations that are reflected neither in the other fields nor in the store.
    pub annotations: Vec<Annotation>,
}

impl CollectiveResult {
    /// Returns whether `signature` is an invitation whose leader is lost.
    pub fn is_leader_lost(&self, signature: &Signature) -> bool {
        signature.kind.leader().is_some_and(|leader| self.lost.contains(leader))
    }

    /// Returns the result of a collective that all members entered, with no annotations.
    pub fn success(context_id: ContextId) -> Self {
        let empty = Members::default;
        Self { context_id, lost: empty(), left: empty(), late: empty(), annotations: Vec::new() }
    }
}

#[test]
fn from_local_barrier_differs_between_nodes_for_any_serial() {
    for serial in [0, 1, u64::MAX] {
        assert_ne!(
            ContextId::from_local_barrier(NodeId(0), serial),
            ContextId::from_local_barrier(NodeId(1), serial)
        );
    }
}
