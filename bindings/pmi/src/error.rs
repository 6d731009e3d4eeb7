//! Why a session ends before its rank closes the socket.

use wireup_types::Status;

/// The maximum size of a request. It exceeds the kernel's limit on a program's arguments.
pub const MAX_REQUEST_BYTES: usize = 8 << 20;

/// The result of a command. An error is sent to the rank, and the session continues.
pub(crate) type CommandResult<T> = Result<T, Status>;

/// Why the socket of a rank must be closed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SessionError {
    /// A request, or all the requests of one spawn, are too long.
    #[error("a request exceeds the limit of {MAX_REQUEST_BYTES} bytes")]
    RequestTooLong,
    /// A PMI-2 request does not start with its length.
    #[error("a PMI-2 request starts with {0:?} instead of its length")]
    InvalidLength(String),
    /// A request is not text.
    #[error("a request is not valid UTF-8")]
    InvalidText,
    /// The rank has sent this command before `init` or after `finalize`.
    #[error("received {0:?} before \"init\"")]
    NotInitialized(String),
    /// PMI-1 defines no reply to an unknown command.
    #[error("unknown command {0:?}")]
    UnknownCommand(String),
    /// Older PMI-1 clients ignore the return code of a barrier, and would continue as if it had
    /// succeeded.
    #[error("a barrier failed: {0}")]
    BarrierFailed(Status),
}
