//! The errors of PMIx calls and of connecting to the agent.

use std::io;

use wireup_protocol::handshake::VersionMismatch;
use wireup_types::Status;

/// The result of a PMIx call.
pub type Result<T> = std::result::Result<T, Status>;

/// Why a process could not connect to its agent.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// No PMIx launcher started the process. It may run as a [singleton](crate::Client::alone).
    #[error("this process was not started by `wireup run`")]
    NoLauncher,
    /// Another PMIx implementation started the process.
    #[error(
        "this process has wireup's libpmix, but another PMIx server started it; \
         start it with `wireup run`, preload wireup's library into that server too (slurmd, \
         under Slurm), or take wireup's library off its search path"
    )]
    ForeignServer,
    /// The agent uses another protocol version.
    #[error("cannot connect to the agent on {host}: {0}", host = get_hostname())]
    Version(#[from] VersionMismatch),
    /// The agent rejected the process, for this reason.
    #[error("the agent on {host} refused this process: {0}", host = get_hostname())]
    Refused(String),
    /// The agent is unreachable, or a system resource is exhausted.
    #[error("cannot connect to the agent on {host}: {0}", host = get_hostname())]
    Io(#[from] io::Error),
}

pub(crate) fn get_hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
