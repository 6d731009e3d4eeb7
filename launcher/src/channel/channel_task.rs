//! The task that runs the parent's end of a launch channel.

use std::{collections::BTreeSet, mem, pin::pin, rc::Rc, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    select,
    sync::{Notify, mpsc},
    time::{Instant, sleep, sleep_until},
};
use wireup_protocol::{frame, handshake, host::AgentEvent, watchdog::WatchdogAction};
use wireup_types::NodeId;

use super::{
    framing::{FrameReader, VERSION_MARKER, write_frames},
    messages::{
        CommandEnvelope, EventEnvelope, EventSender, NodeCommand, NodeEvent, NodeSetup, StartMode,
        WatchedProcess,
    },
    stderr_tail::StderrTail,
    tree_state::{Orphans, TreePhase, TreeState},
    watchdog::WatchdogTimer,
};
use crate::node_errors::ChannelError;

/// How many bytes a login shell may print before the version line.
const MAX_LOGIN_OUTPUT_BYTES: u64 = 1 << 20;
/// How long a disconnected node has to kill its ranks before it is reported as closed, and how
/// long the channel's process has to exit after each signal.
pub const CLOSE_TIMEOUT: Duration = Duration::from_millis(300);

type NodeOutput = BufReader<Box<dyn AsyncRead + Unpin>>;
type CommandQueue = mpsc::UnboundedReceiver<Rc<CommandEnvelope>>;

#[derive(Default)]
pub struct Interrupts {
    /// The job is over, so the task stops waiting for the version line.
    pub job_finished: Notify,
    pub close: Notify,
}

pub struct ChannelTask {
    pub stderr: StderrTail,
    pub setup: NodeSetup,
    /// The nodes that have not been reported as closed.
    pub open_nodes: BTreeSet<NodeId>,
    pub interrupts: Rc<Interrupts>,
    pub commands: mpsc::UnboundedSender<Rc<CommandEnvelope>>,
    pub events: EventSender,
    pub tree: Rc<TreeState>,
}

impl ChannelTask {
    /// Runs the channel until it closes. Returns whether the node has answered.
    pub async fn run(
        &mut self,
        stdin: impl AsyncWrite + Unpin,
        stdout: Box<dyn AsyncRead + Unpin>,
        queue: CommandQueue,
    ) -> Result<bool, ChannelError> {
        let mut stdout = BufReader::new(stdout);
        if !self.wait_for_login(&mut stdout).await? {
            return Ok(false);
        }
        self.relay_messages(stdin, stdout, queue).await.map(|()| true)
    }

    pub fn report_closure(mut self, error: ChannelError) {
        if self.tree.phase.get() != TreePhase::Released {
            self.events.send(NodeEvent::Closed(error));
            self.tree.command_log.borrow_mut().remove_node(self.events.node);
            self.release_descendants();
        }
    }

    /// Passes the child's descendants to the tree.
    fn release_descendants(&mut self) {
        let mut open_nodes = mem::replace(&mut self.open_nodes, [self.events.node].into());
        open_nodes.remove(&self.events.node);
        let descendants = mem::take(&mut self.setup.descendants);
        if !open_nodes.is_empty() {
            let events = self.events.queue.clone();
            let _ = self.tree.orphans.send(Orphans { descendants, open_nodes, events });
        }
    }

    /// Skips login output and checks the version line. Returns `false` if end of file comes first.
    ///
    /// A login that takes much longer than the fastest one does not delay the child's descendants,
    /// if they can be adopted.
    async fn wait_for_login(&mut self, stdout: &mut NodeOutput) -> Result<bool, ChannelError> {
        let config = self.setup.config.clone();
        let (start_time, max_delay) = (Instant::now(), config.node_timeout / 4);
        let (mut line, mut remaining_bytes) = (Vec::new(), MAX_LOGIN_OUTPUT_BYTES);
        let mut next_check = start_time + max_delay;
        loop {
            let may_bypass = self.tree.phase.get() == TreePhase::Adopting
                && self.setup.mode != StartMode::Reattach
                && self.open_nodes.len() > 1;
            let mut stdout = (&mut *stdout).take(remaining_bytes - line.len() as u64);
            select! {
                read = stdout.read_until(b'\n', &mut line) => if read.unwrap_or(0) == 0 { break },
                () = self.stderr.read_more() => continue,
                () = sleep_until(next_check), if may_bypass => {
                    next_check = Instant::now() + max_delay / 4;
                    if self.tree.first_login.get().is_some_and(|time| time.elapsed() >= max_delay) {
                        self.release_descendants();
                    }
                    continue;
                }
                // The launcher times only the first login.
                () = sleep_until(start_time + config.launch_timeout), if self.setup.mode == StartMode::Reattach => {
                    return Err(ChannelError::ParentLost);
                }
                () = self.interrupts.job_finished.notified() => {
                    return Err(ChannelError::JobFinished);
                }
                () = self.interrupts.close.notified() => {
                    return Err(ChannelError::ClosedBeforeHandshake);
                }
            }
            if let Some((_, release)) = String::from_utf8_lossy(&line).split_once(VERSION_MARKER) {
                // Banners and warnings matter only when the login fails.
                self.stderr.take_summary();
                if self.setup.target.login.is_some() {
                    self.tree.first_login.update(|time| time.or(Some(Instant::now())));
                }
                return check_release_line(release).map(|()| true);
            }
            remaining_bytes -= mem::take(&mut line).len() as u64;
        }
        match remaining_bytes - line.len() as u64 {
            0 => Err(ChannelError::LoginOutputTooLong(MAX_LOGIN_OUTPUT_BYTES)),
            _ => Ok(false),
        }
    }

    /// Relays messages in both directions until the node's output ends.
    async fn relay_messages(
        &mut self,
        mut stdin: impl AsyncWrite + Unpin,
        stdout: NodeOutput,
        mut queue: CommandQueue,
    ) -> Result<(), ChannelError> {
        let (config, interrupts) = (self.setup.config.clone(), self.interrupts.clone());
        let start_watchdog = || WatchdogTimer::start(config.node_timeout, config.loss_timeout);
        // Until the node is ready, the launch timeout applies instead.
        let mut watchdog = (self.setup.mode != StartMode::Start).then(start_watchdog);
        let mut setup_frame = Vec::new();
        frame::encode(&self.setup, &mut setup_frame);
        let mut write_until_closed = pin!(async {
            let write_commands = async {
                // A node that has stopped reading is about to close its output too.
                if stdin.write_all(&mem::take(&mut setup_frame)).await.is_ok() {
                    let _ = write_frames(&mut queue, &mut stdin).await;
                }
                std::future::pending::<()>().await;
            };
            select! {
                // `Disconnect` tells the node that it will not be adopted.
                biased;
                () = write_commands => {}
                () = interrupts.close.notified() => {}
            }
            let _ = stdin.shutdown().await;
            drop(stdin);
            sleep(CLOSE_TIMEOUT).await;
        });

        let mut reader = FrameReader::new(stdout);
        loop {
            select! {
                message = reader.read_message::<EventEnvelope>() => {
                    let Some(envelope) = message.map_err(|_| ChannelError::InvalidMessage)? else {
                        return Ok(());
                    };
                    watchdog.iter_mut().for_each(WatchdogTimer::record_progress);
                    if envelope.from == self.events.node
                        && matches!(envelope.event, NodeEvent::Agent(AgentEvent::Ready { .. }))
                    {
                        watchdog = Some(start_watchdog());
                    }
                    self.handle_event(envelope)?;
                }
                () = self.stderr.read_more() => for line in self.stderr.take_lines() {
                    self.events.send(NodeEvent::Notice(line));
                },
                action = WatchdogTimer::wait_for_action(&mut watchdog) => {
                    perform_watchdog_action(action, &self.commands, &self.events);
                }
                () = &mut write_until_closed => return Err(ChannelError::Disconnected),
            }
        }
    }

    fn handle_event(&mut self, envelope: EventEnvelope) -> Result<(), ChannelError> {
        let from = envelope.from;
        if !self.open_nodes.contains(&from) {
            // A replay can repeat the last events of a node that has closed.
            let is_descendant = self.setup.descendants.iter().any(|target| target.node == from);
            return is_descendant.ok_or(ChannelError::InvalidMessage);
        }
        self.tree.unseen_nodes.borrow_mut().remove(&from);
        match envelope.event {
            NodeEvent::Detached => {
                self.tree.phase.set(TreePhase::Released);
                return Ok(());
            }
            NodeEvent::Pong | NodeEvent::Reattached { has_descendants: true } => return Ok(()),
            NodeEvent::Reattached { has_descendants: false } => {
                self.release_descendants();
                return Ok(());
            }
            NodeEvent::AckCommands(serial) => {
                self.tree.command_log.borrow_mut().acknowledge(from, serial);
            }
            NodeEvent::Closed(_) => {
                self.open_nodes.remove(&from);
                self.tree.command_log.borrow_mut().remove_node(from);
            }
            _ => {}
        }
        let _ = self.events.queue.send(envelope);
        Ok(())
    }
}

fn perform_watchdog_action(
    action: WatchdogAction,
    commands: &mpsc::UnboundedSender<Rc<CommandEnvelope>>,
    events: &EventSender,
) {
    events.send(match action {
        WatchdogAction::SendPing => {
            let ping = CommandEnvelope::new(Some(events.node), NodeCommand::Ping);
            return drop(commands.send(Rc::new(ping)));
        }
        WatchdogAction::ReportSilence => NodeEvent::Silence(WatchedProcess::Daemon, true),
        WatchdogAction::ReportRecovery => NodeEvent::Silence(WatchedProcess::Daemon, false),
        WatchdogAction::DeclareLost => NodeEvent::DaemonUnresponsive,
    });
}

/// Checks the rest of the version line, including its terminator.
fn check_release_line(line: &str) -> Result<(), ChannelError> {
    let release = line.trim_end();
    handshake::check_release(release)
        .map_err(|mismatch| ChannelError::Version(mismatch.to_string()))?;
    // A terminal translates "\n" to "\r\n".
    if &line[release.len()..] == "\n" { Ok(()) } else { Err(ChannelError::TerminalAllocated) }
}
