//! The reasons for which a node cannot start or is lost. No message names the node.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use wireup_protocol::host::ProcExit;
use wireup_types::Status;

use crate::{
    error::SystemError,
    format::{format_exit, format_signal},
};

/// The exit statuses that shells use.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Why a node cannot start its ranks of a namespace.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    System(#[from] SystemError),
    /// The agent failed before it was ready.
    #[error(transparent)]
    Agent(AgentFailure),
    /// The message of a [`LibraryError`](crate::library::LibraryError).
    #[error("{0}")]
    Library(String),
    #[error("cannot preload {0}: both its path and TMPDIR contain a space, a colon or a $")]
    UnpreloadablePath(String),
    /// The message of an hwloc error.
    #[error("cannot bind ranks: {0}")]
    Topology(String),
    #[error("cannot bind ranks: {0}")]
    Binding(#[from] wireup_topology::BindingError),
    #[error("cannot run {0}: it is not on the PATH")]
    NotOnPath(String),
    #[error("cannot run {0}: there is no such file")]
    NoSuchFile(String),
    #[error("cannot run {program}: {path} is not executable")]
    NotExecutable { program: String, path: String },
    /// The program's file was found, but spawning it failed.
    #[error(transparent)]
    Exec(SystemError),
    #[error("the node's supervisor process exited during startup")]
    SupervisorExited,
}

impl StartError {
    /// Returns the job's exit status if the namespace is the first.
    pub fn to_exit_status(&self) -> u8 {
        match self {
            Self::NotOnPath(_) | Self::NoSuchFile(_) => NOT_FOUND,
            Self::NotExecutable { .. } => CANNOT_EXECUTE,
            Self::Exec(error) => match error.errno() {
                Some(libc::ENOENT) => NOT_FOUND,
                Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE) => 1,
                _ => CANNOT_EXECUTE,
            },
            _ => 1,
        }
    }

    /// Returns the result of `PMIx_Spawn` if the namespace is a spawned one.
    pub fn to_spawn_status(&self) -> Status {
        match self.to_exit_status() {
            NOT_FOUND => Status::ERR_JOB_EXE_NOT_FOUND,
            CANNOT_EXECUTE => Status::ERR_JOB_APP_NOT_EXECUTABLE,
            _ => Status::ERR_JOB_FAILED_TO_LAUNCH,
        }
    }
}

/// Why a node's agent can no longer be used.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum AgentFailure {
    /// The text of `AgentEvent::Fatal`.
    #[error("{0}")]
    Fatal(String),
    #[error("its agent {}", format_exit(*.0))]
    Exited(ProcExit),
    #[error("its agent sent an invalid message: {0}")]
    InvalidMessage(String),
    #[error("its agent stopped responding")]
    Unresponsive,
    #[error("its agent did not respond for {0:?}; see --node-timeout")]
    Silent(Duration),
}

/// Why a running node daemon stops before the job has finished.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum DaemonFailure {
    #[error(transparent)]
    Agent(AgentFailure),
    #[error("the node daemon (pid {pid}) received {}", format_signal(*.signal))]
    Signaled { pid: u32, signal: i32 },
    #[error("the node's supervisor process (pid {pid}) exited")]
    SupervisorExited { pid: i32 },
    #[error("its launch channel was closed")]
    ChannelClosed,
    #[error("the node that started it was lost, and its node daemon is not running")]
    NotRunning,
}

/// Why the launch channel of a node ended, as seen by the process that started the node.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum ChannelError {
    #[error(transparent)]
    Spawn(#[from] SystemError),
    #[error("the job ended before the node answered")]
    JobFinished,
    #[error("it was disconnected before it answered")]
    ClosedBeforeHandshake,
    #[error("its login printed {0} bytes and did not start wireup")]
    LoginOutputTooLong(u64),
    #[error("the launch agent allocated a terminal, which alters bytes; do not pass -t")]
    TerminalAllocated,
    /// The message of a `VersionMismatch`.
    #[error("{0}")]
    Version(String),
    #[error("a process other than wireup wrote to its launch channel")]
    InvalidMessage,
    #[error("it was disconnected by the launcher")]
    Disconnected,
    /// The last lines on the standard error of the channel's process.
    #[error("{0}")]
    Stderr(String),
    /// The channel's process closed its output before the handshake.
    #[error("{program} {}", format_optional_exit(*.exit))]
    ExitedBeforeHandshake { program: String, exit: Option<ProcExit> },
    #[error("its launch channel closed, and {program} {}", format_optional_exit(*.exit))]
    Exited { program: String, exit: Option<ProcExit> },
    #[error("its connection to the launcher was closed")]
    ConnectionClosed,
    #[error("the node that started it was lost")]
    ParentLost,
}

fn format_optional_exit(exit: Option<ProcExit>) -> String {
    exit.map_or_else(|| "cannot be killed".into(), format_exit)
}
