//! The requests of a rank other than the modex and the collectives: publish and lookup, status
//! queries, credentials, clean-up, spawn, signals and logging.

use std::sync::Arc;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::{
    collective::ContextId,
    status::{CollectiveStatus, ProcExit},
};
use wireup_types::{CleanupEntry, JobInfo, Members, Proc, ProcId, Range, Status, Value};

/// A service request. The response is a [`ServiceResult`].
#[derive(Debug, Serialize, Deserialize)]
pub enum ServiceRequest {
    /// Accesses the directory of published values. The response to a lookup is
    /// [`ServiceResponse::Found`].
    Directory(DirectoryRequest),
    /// Queries the nodes' status. The response is [`ServiceResponse::Status`].
    Status(StatusQuery),
    /// Requests a credential. The response is [`ServiceResponse::Credential`].
    GetCredential,
    /// Validates a credential. The response is [`ServiceResponse::CredentialOwner`].
    ValidateCredential(Vec<u8>),
    /// Removes these paths once those of these processes that run on the caller's node have
    /// terminated.
    RegisterCleanup(Members, Vec<CleanupEntry>),
    /// A request that the agent forwards to its host.
    Host(HostRequest),
}

/// The result of a [`ServiceRequest`].
pub type ServiceResult = Result<ServiceResponse, Status>;

/// The response to a successful [`ServiceRequest`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ServiceResponse {
    /// The request succeeded and returns no data.
    Done,
    /// The values that a lookup found, in the order of the lookup's keys.
    Found(Vec<Published>),
    /// The result of a status query.
    Status(NodeStatus),
    /// A new credential.
    Credential(Vec<u8>),
    /// The owner of a valid credential.
    CredentialOwner(CredentialOwner),
    /// The namespace that was spawned. The agent may not know it.
    Namespace(String),
    /// The results of a query to a resource manager.
    Infos(Vec<wireup_types::Info>),
    /// A namespace that the agent does not serve. Its hosts begin with those of the agent.
    JobInfo(Box<JobInfo>),
    /// The result of a [`GatherRequest`](crate::upcall::GatherRequest).
    Gathered(bytes::Bytes),
}

/// An operation on the directory of published values.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DirectoryRequest {
    /// Publishes all of these keys, or none if any key is refused.
    Publish(Range, Persistence, Vec<(String, Value)>),
    /// Looks up published values.
    Lookup {
        /// The range of publishers to search.
        range: Range,
        /// The keys to look up.
        keys: Vec<String>,
        /// The number of keys that must be published before the lookup returns.
        wait_for: usize,
        /// The maximum time to wait for `wait_for` keys.
        timeout: Option<std::time::Duration>,
    },
    /// Removes these keys of the caller, or all the caller's keys if the list is empty.
    Unpublish(Range, Vec<String>),
}

/// How long a published value is kept, unless it is unpublished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Persistence {
    /// Until a lookup returns it.
    FirstRead,
    /// Until the publisher terminates.
    Process,
    /// Until the publisher's namespace terminates.
    Namespace,
    /// Until the agents exit.
    Session,
}

/// A value that a lookup found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Published {
    /// The process that published the value.
    pub publisher: Proc,
    /// The value's key.
    pub key: String,
    /// The value.
    pub value: Value,
}

/// Selects the information that a status query collects from each node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StatusQuery {
    /// The processes whose status to report.
    pub processes: Members,
    /// Whether to report the groups that the node's ranks hold.
    pub groups: bool,
    /// Whether to report the node's state in each unfinished collective.
    pub collectives: bool,
}

/// The response to a [`StatusQuery`], from one node or merged from several.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeStatus {
    /// The status of the queried processes, except those on lost nodes.
    pub processes: Vec<ProcStatus>,
    /// The groups, without duplicates.
    pub groups: Vec<GroupStatus>,
    /// Each node's state in each unfinished collective.
    pub collectives: Vec<CollectiveStatus>,
}

/// The status of a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcStatus {
    /// The process.
    pub id: ProcId,
    /// The operating-system process ID, or zero until it is known.
    pub pid: i32,
    /// Whether the process has called `PMIx_Init` and has not called `PMIx_Finalize` since.
    pub initialized: bool,
    /// How the process terminated, or `None` if it is running.
    pub exit: Option<ProcExit>,
}

/// A group, as one of its members knows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupStatus {
    /// The group's context ID.
    pub context_id: ContextId,
    /// The group's name.
    pub name: Arc<str>,
    /// The members that are not known to have left.
    pub members: Members,
}

/// The process to which a credential was issued.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CredentialOwner {
    /// The process.
    pub proc: Proc,
    /// The process's effective user ID.
    pub uid: u32,
    /// The effective group ID with which the process was started.
    pub gid: u32,
}

/// A request that only the host can perform. Any host may respond with `ERR_NOT_SUPPORTED`.
#[derive(Debug, Serialize, Deserialize)]
pub enum HostRequest {
    /// Starts a namespace. The response is [`ServiceResponse::Spawned`], and is sent once every
    /// agent has registered the namespace.
    Spawn(Box<crate::spawn::SpawnRequest>),
    /// Sends this signal to these processes.
    Signal(Members, i32),
    /// [`ServiceRequest::GetCredential`], for a host that issues its own credentials.
    GetCredential,
    /// [`ServiceRequest::ValidateCredential`], for a host that issues its own credentials.
    ValidateCredential(Vec<u8>),
    /// A call that a resource manager performs.
    Upcall(crate::upcall::Upcall),
    /// Prints a message for the user, unless a message with the same topic has been printed.
    LogOnce {
        /// The key by which duplicate messages are suppressed.
        topic: String,
        /// The message.
        text: BString,
    },
}
