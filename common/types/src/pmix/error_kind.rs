//! Classifies statuses by how a caller can respond to them.

use super::Status;

/// The category of an error, from [`Status::kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A participant has terminated or declined. All survivors receive this error, and can continue
    /// without that participant.
    #[error("a participating process has terminated or declined")]
    MemberLost,
    /// The timeout expired. The call can be retried.
    #[error("the timeout expired before the operation completed")]
    TimedOut,
    /// The key, group, process or invitation does not exist.
    #[error("the key, group, process or invitation was not found")]
    NotFound,
    /// A group, namespace or published key already has the name.
    #[error("the name is in use")]
    AlreadyExists,
    /// A value cannot be converted to the requested type, or is out of that type's range.
    #[error("the value does not have the requested type")]
    WrongType,
    /// An argument is invalid, such as an empty name or a member list that omits the caller.
    #[error("an argument is not valid")]
    InvalidInput,
    /// The call or a required directive is not implemented.
    #[error("the call or a required directive is not supported")]
    Unsupported,
    /// The group is being destructed, or a callback made a blocking call.
    #[error("the group is being destructed, or the call would block a callback")]
    Busy,
    /// The client is finalized, or its node's agent has terminated.
    #[error("this process is no longer part of a job")]
    Disconnected,
    /// Any other error. The status gives the details.
    #[error("the call failed")]
    Other,
}

impl Status {
    /// Returns the category of this error, so that a `match` need not list PMIx's status codes.
    pub fn kind(self) -> ErrorKind {
        match self {
            Self::ERR_LOST_CONNECTION | Self::GROUP_CONSTRUCT_ABORT | Self::GROUP_LEADER_FAILED => {
                ErrorKind::MemberLost
            }
            Self::ERR_TIMEOUT => ErrorKind::TimedOut,
            Self::ERR_NOT_FOUND => ErrorKind::NotFound,
            Self::ERR_EXISTS | Self::ERR_DUPLICATE_KEY => ErrorKind::AlreadyExists,
            Self::ERR_TYPE_MISMATCH => ErrorKind::WrongType,
            Self::ERR_BAD_PARAM | Self::ERR_NOT_A_MEMBER => ErrorKind::InvalidInput,
            Self::ERR_NOT_SUPPORTED => ErrorKind::Unsupported,
            Self::ERR_RESOURCE_BUSY | Self::ERR_WOULD_BLOCK => ErrorKind::Busy,
            Self::ERR_INIT | Self::ERR_UNREACH => ErrorKind::Disconnected,
            _ => ErrorKind::Other,
        }
    }
}
