//! The channel to one child node, for the lifetime of the process that carries it: the launch
//! agent, or `wireup node` itself on this machine.

use std::{collections::BTreeSet, pin::pin, rc::Rc, time::Duration};

use rustix::process::{Pid, Signal};
use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream},
    sync::mpsc,
    time::timeout,
};
use wireup_protocol::host::ProcExit;
use wireup_types::NodeId;

use super::{
    channel_task::{CLOSE_TIMEOUT, ChannelTask, Interrupts},
    messages::{CommandEnvelope, EventSender, NodeCommand, NodeSetup},
    process::ChannelProcess,
    stderr_tail::StderrTail,
    tree_state::TreeState,
};
use crate::{
    error::{ErrorContext, SystemError},
    node_errors::ChannelError,
    pipe::{to_async_reader, to_async_writer},
    process::Reaper,
};

/// The handle of the task that runs a channel.
pub struct ChildChannel {
    child_node: NodeId,
    /// The child node and its descendants.
    nodes: BTreeSet<NodeId>,
    /// `None` if the channel has no process of its own.
    pid: Option<Pid>,
    commands: mpsc::UnboundedSender<Rc<CommandEnvelope>>,
    interrupts: Rc<Interrupts>,
}

impl ChildChannel {
    /// Starts the channel that `process` carries to the node that `setup` targets. `nodes` are that
    /// node and those of its descendants that have not been reported as closed.
    pub fn start(
        ChannelProcess { program, child, streams: [stdin, stdout, stderr] }: ChannelProcess,
        setup: NodeSetup,
        nodes: BTreeSet<NodeId>,
        reaper: &Reaper,
        events: EventSender,
        tree: Rc<TreeState>,
    ) -> Result<Self, SystemError> {
        let operation = "open the launch channel";
        let stdin = to_async_writer(stdin).context(operation)?;
        let stdout = to_async_reader(stdout).context(operation)?;
        let stderr = to_async_reader(stderr).context(operation)?;
        let pid = child.into_pid();
        let exit = reaper.watch_child(pid);
        tracing::debug!(node = events.node.0, %program, %pid, "started a launch channel");

        let reaper = reaper.clone();
        let finish = async move |result: Result<bool, ChannelError>, stderr: &mut StderrTail| {
            // A process that has closed its output exits by itself, and its status explains why.
            let first_timeout = if result.is_ok() { CLOSE_TIMEOUT } else { Duration::ZERO };
            let exit = terminate_process(&reaper, pid, exit, first_timeout).await;
            match (result, stderr.take_summary()) {
                (Err(error), _) => error,
                (_, Some(summary)) => ChannelError::Stderr(summary),
                (Ok(true), _) => ChannelError::Exited { program, exit },
                (Ok(false), _) => ChannelError::ExitedBeforeHandshake { program, exit },
            }
        };
        let streams = (stdin, Box::new(stdout) as _, StderrTail::new(stderr));
        let channel = Self::spawn_task(streams, setup, nodes, events, tree, finish);
        Ok(Self { pid: Some(pid), ..channel })
    }

    /// Starts a channel that has no process. `get_reason` is called when the channel closes.
    pub fn start_on_stream(
        stream: DuplexStream,
        setup: NodeSetup,
        events: EventSender,
        tree: Rc<TreeState>,
        get_reason: impl FnOnce() -> ChannelError + 'static,
    ) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        let finish = async move |result: Result<bool, _>, _: &mut StderrTail| {
            result.err().unwrap_or_else(get_reason)
        };
        let streams = (writer, Box::new(reader) as _, StderrTail::default());
        Self::spawn_task(streams, setup, [events.node].into(), events, tree, finish)
    }

    /// `finish` receives the error, or else whether the node had answered, and returns the reason
    /// for the closure.
    fn spawn_task(
        (stdin, stdout, stderr): (
            impl AsyncWrite + Unpin + 'static,
            Box<dyn AsyncRead + Unpin>,
            StderrTail,
        ),
        setup: NodeSetup,
        nodes: BTreeSet<NodeId>,
        events: EventSender,
        tree: Rc<TreeState>,
        finish: impl AsyncFnOnce(Result<bool, ChannelError>, &mut StderrTail) -> ChannelError + 'static,
    ) -> Self {
        let (commands, queue) = mpsc::unbounded_channel();
        let (interrupts, child_node) = (Rc::new(Interrupts::default()), events.node);
        let mut task = ChannelTask {
            stderr,
            setup,
            open_nodes: nodes.clone(),
            interrupts: interrupts.clone(),
            commands: commands.clone(),
            events,
            tree,
        };
        tokio::task::spawn_local(async move {
            let result = task.run(stdin, stdout, queue).await;
            let error = finish(result, &mut task.stderr).await;
            task.report_closure(error);
        });
        Self { child_node, nodes, pid: None, commands, interrupts }
    }

    pub fn pid(&self) -> Option<Pid> {
        self.pid
    }

    /// Queues a command if it is for the child or one of its descendants. It is dropped if the
    /// channel has closed.
    pub fn route_command(&self, envelope: &Rc<CommandEnvelope>) {
        if envelope.to.is_some_and(|node| !self.nodes.contains(&node)) {
            return;
        }
        let _ = self.commands.send(envelope.clone());
        match envelope.command {
            NodeCommand::Finish(_) => self.interrupts.job_finished.notify_one(),
            NodeCommand::Disconnect if envelope.is_for(self.child_node) => self.close(),
            _ => {}
        }
    }

    /// Closes the channel, even if the node does not respond.
    pub fn close(&self) {
        self.interrupts.close.notify_one();
    }
}

/// Waits `wait_time` for `exit`, then escalates to SIGTERM and SIGKILL. Returns `None` if the
/// process survives both.
pub async fn terminate_process(
    reaper: &Reaper,
    pid: Pid,
    exit: impl Future<Output = ProcExit>,
    mut wait_time: Duration,
) -> Option<ProcExit> {
    let mut exit = pin!(exit);
    let mut signals = [Signal::TERM, Signal::KILL].into_iter();
    loop {
        if let Ok(exit) = timeout(wait_time, &mut exit).await {
            return Some(exit);
        }
        reaper.signal_group(pid, signals.next()?);
        wait_time = CLOSE_TIMEOUT;
    }
}
