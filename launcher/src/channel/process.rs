//! The process that carries a launch channel.

use std::{
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{Command, Stdio},
};

use rustix::process::{self, Pid, Signal, WaitOptions};

use super::messages::NodeSetup;
use crate::error::{ErrorContext, SystemError};

/// A child in a process group of its own, so that it receives Ctrl-C and Ctrl-Z only through the
/// launcher.
pub struct ChannelProcess {
    /// How messages name the process.
    pub program: String,
    pub child: UnwatchedChild,
    /// This process's ends of the child's standard input, output and error.
    pub streams: [OwnedFd; 3],
}

impl ChannelProcess {
    /// Starts the launch agent, or `wireup node` itself if `setup` targets this machine.
    pub fn spawn(setup: &NodeSetup) -> Result<Self, SystemError> {
        Self::spawn_command(setup.config.launch_agent.build_command(setup.target.login.as_deref())?)
    }

    pub fn spawn_command(mut command: Command) -> Result<Self, SystemError> {
        let program = command.get_program().display().to_string();
        let mut child = (command.process_group(0))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context(format_args!("run {program}"))?;
        let streams = [
            child.stdin.take().map(OwnedFd::from),
            child.stdout.take().map(OwnedFd::from),
            child.stderr.take().map(OwnedFd::from),
        ];
        let streams = streams.map(|stream| stream.expect("the stream is piped"));
        Ok(Self { program, child: UnwatchedChild(Pid::from_child(&child)), streams })
    }
}

/// A child that is killed and reaped when this is dropped. It has received no setup, so it has
/// nothing to clean up.
pub struct UnwatchedChild(pub Pid);

impl UnwatchedChild {
    /// Makes the caller responsible for the child.
    pub fn into_pid(self) -> Pid {
        std::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for UnwatchedChild {
    fn drop(&mut self) {
        // A child that has been reaped gives an error here, and its ID may have been reused.
        if let Ok(None) = process::waitpid(Some(self.0), WaitOptions::NOHANG) {
            let _ = process::kill_process(self.0, Signal::KILL);
            let _ = process::waitpid(Some(self.0), WaitOptions::empty());
        }
    }
}
