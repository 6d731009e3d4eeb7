//! The node daemon's parent, which kills whatever the daemon leaves behind.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{self, Pid, Signal, WaitOptions},
};
use wireup_protocol::frame;

use super::{
    daemon,
    fork::{AgentMain, fork},
    reattach::{connect_to_daemon, relay_to_daemon},
    session_dirs::SessionDirs,
};
use crate::{
    channel::{
        DaemonFailure, EventEnvelope, NodeEvent, NodeSetup, StartError, StartMode,
        format_version_line,
    },
    error::{ErrorContext, SystemError},
    format::to_shell_status,
    process::{become_subreaper, kill_children, to_proc_exit},
};

/// Serves one node of a job. Standard input and output are the launch channel. Returns the exit status.
///
/// The process must not have started a thread.
pub fn serve_node(agent_main: AgentMain) -> u8 {
    // Only the launcher has a terminal, and local ranks must start as remote ones do.
    crate::inherited_state::stop_ignoring(libc::SIGHUP);
    match receive_setup().context("receive a node's setup, which only `wireup run` sends") {
        Ok(setup) => {
            let from = setup.target.node;
            serve_setup(setup, agent_main).unwrap_or_else(|event| {
                let (channel, envelope) = (&mut io::stdout(), EventEnvelope::new(from, event));
                let _ = frame::write(channel, &envelope).and(channel.flush());
                1
            })
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "{error}");
            1
        }
    }
}

/// Nothing is created before the setup arrives, so until then the launcher may kill this process.
fn receive_setup() -> io::Result<NodeSetup> {
    // The standard streams' buffers would retain bytes that are meant for the daemon.
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    output.write_all(format_version_line().as_bytes())?;
    frame::read(&mut input)
}

fn serve_setup(setup: NodeSetup, agent_main: AgentMain) -> Result<u8, NodeEvent> {
    if setup.mode != StartMode::Start
        && let Some(socket) = connect_to_daemon(&setup)
    {
        let result = relay_to_daemon(socket);
        return result.map(|()| 0).map_err(|error| NodeEvent::Notice(error.to_string()));
    }
    match setup.mode {
        StartMode::Reattach => Err(NodeEvent::Lost(DaemonFailure::NotRunning)),
        _ => fork_daemon(setup, agent_main).map_err(NodeEvent::StartFailed),
    }
}

/// Returns in both processes.
fn fork_daemon(setup: NodeSetup, agent_main: AgentMain) -> Result<u8, StartError> {
    if let Some(request) = &setup.config.probe {
        return super::probe::answer_probe(&setup, request).map(|()| 0);
    }
    // Both processes drop this, so the directories are removed whichever one is killed.
    let session_dirs = SessionDirs::create()?;
    let supervisor_pid = process::getpid();
    become_subreaper()?;
    let exit_status = match fork().context("start the node daemon")? {
        None => daemon::run_daemon(setup, &session_dirs, supervisor_pid, agent_main).map(|()| 0),
        Some(daemon_pid) => wait_for_daemon(daemon_pid).map_err(StartError::from),
    };
    kill_children(&[]);
    exit_status
}

/// Reaps children until the daemon exits, and returns its exit status.
fn wait_for_daemon(daemon_pid: Pid) -> Result<u8, SystemError> {
    // Under this name the process survives `killall wireup`, after which it must clean up.
    let _ = rustix::thread::set_name(c"keeper");
    let mut is_stopped = false;
    loop {
        let mut options = WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        options.set(WaitOptions::NOHANG, is_stopped);
        let child = rustix::io::retry_on_intr(|| process::wait(options));
        match child.context("wait for the node daemon")? {
            Some((pid, _)) if pid != daemon_pid => {}
            Some((_, status)) if status.exited() || status.signaled() => {
                return Ok(to_shell_status(to_proc_exit(status)));
            }
            Some((_, status)) => is_stopped = status.stopped(),
            // A stopped daemon cannot see that its node is evicted, and would leave its ranks running.
            None if poll_channel_closed() => {
                let _ = process::kill_process(daemon_pid, Signal::CONT);
                is_stopped = false;
            }
            None => {}
        }
    }
}

/// Waits briefly for the launch channel to close, without reading it. Returns whether it has.
fn poll_channel_closed() -> bool {
    const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
    let stdin = io::stdin();
    poll(&mut [PollFd::new(&stdin, PollFlags::RDHUP)], Some(&POLL_TIMEOUT)) == Ok(1)
}
