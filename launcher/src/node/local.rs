//! Starts the launcher's own node as a copy of the launcher. Loading the executable again would add
//! about a fifth to the duration of a short job.

use std::{io, os::fd::OwnedFd};

use rustix::{process, stdio};

use super::{
    fork::{AgentMain, fork, rename_process},
    supervisor::serve_node,
};
use crate::{
    channel::{ChannelProcess, UnwatchedChild},
    process::has_started_runtime,
    remote::NODE_SUBCOMMAND,
};

/// Returns `None` if this process cannot be copied. The node is then started as any other is, which
/// reports a lack of resources.
pub fn fork_local_node(agent_main: AgentMain) -> Option<ChannelProcess> {
    // A copy would share the runtime's signal pipe, and would inherit the locks that threads hold.
    if has_started_runtime() || wireup_sys::count_threads() != Some(1) {
        return None;
    }
    let [stdin, stdout, stderr] = [io::pipe().ok()?, io::pipe().ok()?, io::pipe().ok()?];
    let streams: [OwnedFd; 3] = [stdin.1.into(), stdout.0.into(), stderr.0.into()];
    let node_streams: [OwnedFd; 3] = [stdin.0.into(), stdout.1.into(), stderr.1.into()];
    if let Some(pid) = fork().ok()? {
        // Both processes make this call, so that neither continues before the group exists.
        let _ = process::setpgid(Some(pid), Some(pid));
        return Some(ChannelProcess {
            program: "wireup".into(),
            child: UnwatchedChild(pid),
            streams,
        });
    }
    drop(streams);
    rename_process(NODE_SUBCOMMAND);
    let [stdin, stdout, stderr] = node_streams;
    let preparation = process::setpgid(None, None)
        .and(stdio::dup2_stdin(stdin))
        .and(stdio::dup2_stdout(stdout))
        .and(stdio::dup2_stderr(stderr));
    // Returning would continue the launcher in this process.
    std::process::exit(preparation.map_or(1, |()| serve_node(agent_main)).into())
}
