//! The calls of a rank that its resource manager performs, with their PMIx arguments.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use wireup_types::{Info, Proc, Range, Status, Value};

use crate::collective::Digest;

/// The key under which a job's wildcard rank holds the bits of the [`UpcallKind`]s that its host
/// accepts. It is absent if there are none.
pub const UPCALLS_KEY: &str = "wireup.upcalls";

/// A kind of [`Upcall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is described in `Upcall`")]
pub enum UpcallKind {
    Finalize,
    Publish,
    Lookup,
    Unpublish,
    Spawn,
    Query,
    QueryServer,
    JobControl,
    Notify,
    /// `Notify`, for an event whose range is the resource manager.
    NotifyHost,
    RegisterEvents,
    PushInput,
    DescribeNamespace,
    Gather,
}

impl UpcallKind {
    /// Returns this kind's bit in the value of [`UPCALLS_KEY`].
    pub fn to_bit(self) -> u32 {
        1 << self as u32
    }
}

/// The keys and the qualifiers of a `pmix_query_t`.
pub type UpcallQuery = (Vec<String>, Vec<Info>);

/// A call. The response is [`Done`](crate::service::ServiceResponse::Done) unless stated otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub enum Upcall {
    /// `PMIx_Finalize`, which returns when the resource manager has been told.
    Finalize,
    /// `PMIx_Publish`.
    Publish(Vec<Info>),
    /// `PMIx_Lookup`. The response is [`Found`](crate::service::ServiceResponse::Found).
    Lookup(Vec<String>, Vec<Info>),
    /// `PMIx_Unpublish`.
    Unpublish(Vec<String>, Vec<Info>),
    /// `PMIx_Spawn`, with a `PMIX_APP` record for each application. The response is
    /// [`Namespace`](crate::service::ServiceResponse::Namespace).
    Spawn(Vec<Value>, Vec<Info>),
    /// `PMIx_Query_info`. The response is [`Infos`](crate::service::ServiceResponse::Infos).
    Query(Vec<UpcallQuery>),
    /// Like `Query`, for the keys about process sets and the inventory, which the server library
    /// answers.
    QueryServer(Vec<UpcallQuery>),
    /// `PMIx_Job_control`.
    JobControl(Vec<Proc>, Vec<Info>),
    /// `PMIx_Notify_event`. Its source is the caller.
    Notify(Status, Range, Vec<Info>),
    /// `PMIx_Register_event_handler`, for events that only the resource manager can detect.
    RegisterEvents(Vec<Status>, Vec<Info>),
    /// `PMIx_IOF_push`. No bytes mean end of file.
    PushInput(Vec<Proc>, Bytes),
    /// Looks up a namespace that the caller's agent does not serve. The response is
    /// [`JobInfo`](crate::service::ServiceResponse::JobInfo).
    DescribeNamespace(String),
    /// Takes part in a collective that includes such a namespace. The response is
    /// [`Gathered`](crate::service::ServiceResponse::Gathered).
    Gather(Box<GatherRequest>),
}

/// How long the resource manager has for the fence that confirms a gather with a timeout. A member
/// waits this long beyond its own timeout.
pub const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(10);

/// One member's part in an allgather that the resource manager performs.
///
/// The result has two [frames](crate::frame) for each member that has taken part: its `data`, and the
/// entries that it has committed for other nodes.
#[derive(Debug, Serialize, Deserialize)]
pub struct GatherRequest {
    /// The members.
    pub procs: Vec<Proc>,
    /// Distinguishes the collectives of one set of members.
    pub digest: Digest,
    /// What the server library passes on without reading it.
    pub data: Bytes,
    /// Whether to include the caller's entries. The caller must have committed.
    pub includes_entries: bool,
    /// What remains of the caller's `PMIX_TIMEOUT`. Zero makes the gather time out at once.
    pub timeout: Option<Duration>,
}

impl Upcall {
    /// Returns the kind of this call.
    pub fn kind(&self) -> UpcallKind {
        match self {
            Self::Finalize => UpcallKind::Finalize,
            Self::Publish(_) => UpcallKind::Publish,
            Self::Lookup(..) => UpcallKind::Lookup,
            Self::Unpublish(..) => UpcallKind::Unpublish,
            Self::Spawn(..) => UpcallKind::Spawn,
            Self::Query(_) => UpcallKind::Query,
            Self::QueryServer(_) => UpcallKind::QueryServer,
            Self::JobControl(..) => UpcallKind::JobControl,
            Self::Notify(_, Range::ResourceManager, _) => UpcallKind::NotifyHost,
            Self::Notify(..) => UpcallKind::Notify,
            Self::RegisterEvents(..) => UpcallKind::RegisterEvents,
            Self::PushInput(..) => UpcallKind::PushInput,
            Self::DescribeNamespace(_) => UpcallKind::DescribeNamespace,
            Self::Gather(_) => UpcallKind::Gather,
        }
    }
}
