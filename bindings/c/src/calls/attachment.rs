//! The server to which this process is attached as a tool, and which then receives its calls.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use wireup_client::{Client, ToolClient};
use wireup_host::tools::{Tool, parse_launcher_name};
use wireup_protocol::client::Event;
use wireup_types::{Proc, Range};

/// Locked only to be cloned or replaced, and only while the process has a client.
pub static ATTACHED_TOOL: Mutex<Option<Arc<Tool>>> = Mutex::new(None);

/// Whether this process is a tool with `PMIX_LAUNCHER`, whose spawn starts a child unless it is attached.
pub static MAY_START_LAUNCHER: AtomicBool = AtomicBool::new(false);

/// Whether `procs` name only launchers that this tool has started. Those do not wait for a release,
/// and already read the tool's standard input.
pub fn are_child_launchers<'a>(procs: impl IntoIterator<Item = &'a Proc>) -> bool {
    let mut procs = procs.into_iter().peekable();
    MAY_START_LAUNCHER.load(Ordering::Relaxed)
        && procs.peek().is_some()
        && procs.all(|proc| parse_launcher_name(&proc.namespace).is_some())
}

/// Runs `call` if this process is attached to a server.
pub fn call_as_tool<T>(client: &Client, call: impl FnOnce(ToolClient<'_>) -> T) -> Option<T> {
    let tool = ATTACHED_TOOL.lock().clone()?;
    Some(call(ToolClient {
        client,
        me: &tool.me,
        is_launcher: tool.is_launcher,
        send_request: &|request| tool.send_request(request),
    }))
}

/// Passes `event` to the handlers of this process.
pub fn raise_tool_event(client: &Client, event: &Event) {
    drop(client.notify(event.code, Some(&event.source), Range::ProcLocal, &event.info));
}
