//! The node's agent, as a child process of the node daemon.

use std::{
    collections::{HashMap, HashSet},
    io,
    os::unix::net::UnixStream,
    pin::Pin,
    sync::Arc,
    thread,
    time::Duration,
};

use rustix::process::{self, Pid, Resource};
use tokio::{select, sync::oneshot, time::timeout};
use wireup_protocol::{
    heartbeat::lease_duration,
    host::{AgentCommand, AgentConfig, AgentEvent, ProcExit},
    watchdog::WatchdogAction,
};
use wireup_types::{CleanupEntry, ProcId};

use super::{agent_socket::AgentSocket, fork::ForkedAgent};
use crate::{
    channel::{AgentFailure, NodeEvent, WatchdogTimer, WatchedProcess},
    error::{ErrorContext, SystemError},
    process::Reaper,
};

/// What [`AgentProcess::receive_input`] returns.
pub enum AgentInput {
    /// An event, or the error that ends the connection.
    Event(io::Result<AgentEvent>),
    Watchdog(WatchdogAction),
}

pub struct AgentProcess {
    socket: AgentSocket,
    pid: Pid,
    exit: Pin<Box<dyn Future<Output = ProcExit>>>,
    /// Where the agent listens for ranks, once it is ready.
    socket_name: Option<String>,
    /// The paths that the agent has yet to remove, by the number that it gave them.
    pending_cleanup: HashMap<u64, Vec<CleanupEntry>>,
    /// Present once the agent is ready.
    watchdog: Option<WatchdogTimer>,
    node_timeout: Duration,
    /// How long the agent may be silent before the node fails.
    max_silence: Duration,
    is_silent: bool,
    /// The ranks whose failure the agent has yet to pass on to the launcher.
    unreported_failures: HashSet<ProcId>,
}

impl AgentProcess {
    /// Configures `agent` without waiting for it to become ready.
    pub fn start(
        agent: ForkedAgent,
        config: &AgentConfig,
        reaper: &Reaper,
    ) -> Result<Self, SystemError> {
        let mut socket = AgentSocket::new(agent.socket).context("start the agent")?;
        socket.send(config, None);
        let (pid, exit) = (agent.pid, reaper.watch_child(agent.pid));
        let (exit, pending_cleanup) = (Box::pin(exit), HashMap::new());
        // A stalled agent cannot enforce its lease, and the launcher may be unable to reach this node.
        let max_silence = match config.keep_going && config.hostnames.len() > 1 {
            true => lease_duration(config.loss_timeout),
            false => config.loss_timeout,
        };
        Ok(Self {
            socket,
            pid,
            exit,
            socket_name: None,
            pending_cleanup,
            watchdog: None,
            node_timeout: config.node_timeout,
            max_silence,
            is_silent: false,
            unreported_failures: HashSet::new(),
        })
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn socket_name(&self) -> Option<&str> {
        self.socket_name.as_deref()
    }

    pub fn send_command(&mut self, command: &AgentCommand) {
        self.socket.send(command, None);
    }

    pub fn send_rank_exit(&mut self, id: ProcId, exit: ProcExit) {
        self.unreported_failures.extend((exit != ProcExit::Code(0)).then_some(id));
        self.send_command(&AgentCommand::ProcExited(id, exit));
    }

    /// Fails if the agent is silent and blocks the report of a rank's failure. That failure ends the
    /// job, so waiting for the loss timeout cannot save it.
    pub fn check_blocked_failures(&self) -> Result<(), AgentFailure> {
        match self.is_silent && !self.unreported_failures.is_empty() {
            true => Err(AgentFailure::Silent(self.node_timeout)),
            false => Ok(()),
        }
    }

    /// Makes the agent serve the PMI socket of rank `id`.
    pub fn pass_pmi_socket(&mut self, id: ProcId, socket: UnixStream) {
        self.socket.send(&AgentCommand::AdoptPmiSocket(id), Some(socket.into()));
    }

    /// Waits for the next input. This is cancel safe.
    pub async fn receive_input(&mut self) -> AgentInput {
        select! {
            biased;
            event = self.socket.receive() => AgentInput::Event(event),
            action = WatchdogTimer::wait_for_action(&mut self.watchdog) => {
                AgentInput::Watchdog(action)
            }
        }
    }

    /// Processes a result of [`Self::receive_input`]. Returns the event that follows from it.
    pub async fn handle_input(
        &mut self,
        input: AgentInput,
    ) -> Result<Option<NodeEvent>, AgentFailure> {
        let action = match input {
            AgentInput::Event(event) => {
                return Ok(self.handle_event(event).await?.map(NodeEvent::Agent));
            }
            AgentInput::Watchdog(action) => action,
        };
        match action {
            WatchdogAction::SendPing => {
                self.send_command(&AgentCommand::Ping);
                Ok(None)
            }
            WatchdogAction::ReportSilence | WatchdogAction::ReportRecovery => {
                self.is_silent = action == WatchdogAction::ReportSilence;
                Ok(Some(NodeEvent::Silence(WatchedProcess::Agent, self.is_silent)))
            }
            WatchdogAction::DeclareLost => Err(AgentFailure::Silent(self.max_silence)),
        }
    }

    async fn handle_event(
        &mut self,
        event: io::Result<AgentEvent>,
    ) -> Result<Option<AgentEvent>, AgentFailure> {
        self.watchdog.iter_mut().for_each(WatchdogTimer::record_progress);
        match event {
            Err(error) => Err(self.diagnose_disconnect(&error).await),
            Ok(AgentEvent::Fatal(message)) => Err(AgentFailure::Fatal(message)),
            Ok(AgentEvent::Pong) => Ok(None),
            Ok(AgentEvent::PendingCleanup(key, entries)) => {
                self.set_pending_cleanup(key, entries);
                Ok(None)
            }
            Ok(event) => {
                match &event {
                    AgentEvent::Ready { socket, .. } => {
                        self.socket_name = Some(socket.clone());
                        self.watchdog =
                            Some(WatchdogTimer::start(self.node_timeout, self.max_silence));
                    }
                    AgentEvent::ProcExited { id, .. } => _ = self.unreported_failures.remove(id),
                    _ => {}
                }
                Ok(Some(event))
            }
        }
    }

    /// Gives the agent this process's limit on open files, which may have been raised since the
    /// agent started. If this fails, the agent reports what it cannot open.
    pub fn copy_descriptor_limit(&self) {
        let limit = process::getrlimit(Resource::Nofile);
        let _ = process::prlimit(Some(self.pid), Resource::Nofile, limit);
    }

    /// Removes the paths that the agent had yet to remove. Call it once the agent has been killed.
    pub async fn run_pending_cleanup(mut self) {
        while let Some(event) = self.socket.try_receive() {
            if let AgentEvent::PendingCleanup(key, entries) = event {
                self.set_pending_cleanup(key, entries);
            }
        }
        if self.pending_cleanup.is_empty() {
            return;
        }
        // On a thread of its own, so that the daemon still answers pings and relays for its subtree.
        let (requests, (done, completion)) = (Arc::new(self.pending_cleanup), oneshot::channel());
        let remove_all = move || requests.values().flatten().for_each(wireup_sys::remove_path);
        let remove_in_thread = remove_all.clone();
        let spawn_result = thread::Builder::new().name("cleanup".into()).spawn(move || {
            remove_in_thread();
            let _ = done.send(());
        });
        match spawn_result {
            Ok(_) => drop(completion.await),
            Err(_) => remove_all(),
        }
    }

    fn set_pending_cleanup(&mut self, key: u64, entries: Vec<CleanupEntry>) {
        if entries.is_empty() {
            self.pending_cleanup.remove(&key);
        } else {
            self.pending_cleanup.insert(key, entries);
        }
    }

    /// Determines why the connection ended with `error`.
    async fn diagnose_disconnect(&mut self, error: &io::Error) -> AgentFailure {
        /// A process closes its descriptors shortly before it can be reaped.
        const AGENT_EXIT_TIMEOUT: Duration = Duration::from_secs(3);
        if error.kind() == io::ErrorKind::InvalidData {
            return AgentFailure::InvalidMessage(error.to_string());
        }
        let exit = timeout(AGENT_EXIT_TIMEOUT, &mut self.exit).await;
        exit.map_or(AgentFailure::Unresponsive, AgentFailure::Exited)
    }
}
