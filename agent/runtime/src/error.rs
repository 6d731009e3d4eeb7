//! Why the agent process exits with a failure.

use std::io;

use rustix::io::Errno;
use wireup_agent_core::AgentError;
use wireup_protocol::frame;
use wireup_sys::logging::InvalidFilter;
use wireup_transport::LinkError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum RuntimeError {
    #[error(transparent)]
    Protocol(AgentError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    LogFilter(#[from] InvalidFilter),
    /// An operation, which the text names with a verb, has failed.
    #[error("the agent cannot {0}: {1}{remedy}", remedy = format_remedy(.1))]
    System(&'static str, io::Error),
    #[error(
        "the members' contributions to a collective exceed the limit of {} MiB for one message \
         between nodes; put large values rather than passing them as PMIX_GROUP_INFO",
        frame::MAX_LEN >> 20
    )]
    MessageTooLong,
}

pub(crate) type Result<T> = std::result::Result<T, RuntimeError>;

impl From<AgentError> for RuntimeError {
    fn from(error: AgentError) -> Self {
        match error {
            AgentError::StoreAllocation(cause) => Self::System("grow the store", cause),
            other => Self::Protocol(other),
        }
    }
}

/// Names the limit to raise, if `error` means that a resource is exhausted.
fn format_remedy(error: &io::Error) -> String {
    let remedy = Errno::from_io_error(error).and_then(|errno| match errno {
        // An agent writes to no disk.
        Errno::NOSPC => Some("raise fs.epoll.max_user_watches"),
        _ => wireup_sys::suggest_remedy(errno),
    });
    remedy.map(|remedy| format!("; {remedy}")).unwrap_or_default()
}

/// Adds to an I/O error the operation that has failed.
pub(crate) trait ErrorContext<T> {
    fn context(self, operation: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> ErrorContext<T> for std::result::Result<T, E> {
    fn context(self, operation: &'static str) -> Result<T> {
        self.map_err(|error| RuntimeError::System(operation, error.into()))
    }
}
