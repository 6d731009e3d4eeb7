//! The node daemon, which starts a node's agent and ranks and executes the launcher's commands.

use rustix::process::{self, Pid, Signal};
use tokio::{
    select,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::{Instant, Interval, MissedTickBehavior, interval_at, sleep_until},
};
use tracing::{debug, info};
use wireup_protocol::host::{AgentCommand, AgentEvent, ProcExit};
use wireup_types::{JobId, ProcId};

use super::{
    agent::AgentProcess,
    fork::{AgentMain, fork_agent},
    namespace::LocalNamespace,
    pmi::IdlePmiSockets,
    ranks::RankProcesses,
    relay::UplinkInput,
    session_dirs::SessionDirs,
    start_queue::StartQueue,
    stopped_ranks::StoppedRanks,
    uplink::Uplink,
};
use crate::{
    channel::{
        AgentFailure, DaemonFailure, EventEnvelope, EventSender, LaunchTree, NodeCommand,
        NodeEvent, NodeSetup, StartError,
    },
    error::ErrorContext,
    format::format_signal,
    process::{Reaper, become_subreaper, block_on},
    rlimit::reserve_descriptors,
};

/// Serves the node until its part of the job is over. An error is returned only if no event has
/// been sent.
pub fn run_daemon(
    setup: NodeSetup,
    session_dirs: &SessionDirs,
    supervisor_pid: Pid,
    agent_main: AgentMain,
) -> Result<(), StartError> {
    become_subreaper()?;
    // A signal to the supervisor's process group must leave one of the two processes alive.
    process::setpgid(None, None).context("create a process group")?;
    let rank_count = setup.target.machine_load.rank_count as usize;
    let subtree_descriptors =
        LaunchTree::count_descriptors(&setup.descendants, setup.config.fanout);
    reserve_descriptors(RankProcesses::DESCRIPTORS_PER_RANK * rank_count + subtree_descriptors);
    let agent = fork_agent(agent_main).context("start the agent")?;
    block_on(async {
        let (queue, event_queue) = mpsc::unbounded_channel();
        let events = EventSender { node: setup.target.node, queue };
        if let Some(filter) = &setup.config.log_filter {
            install_logger(filter, &events);
        }
        session_dirs.notice.iter().for_each(|text| events.send(NodeEvent::Notice(text.clone())));
        let termination = watch_termination(supervisor_pid)?;
        let reaper = Reaper::start()?;
        let agent = AgentProcess::start(agent, &setup.to_agent_config(), &reaper)?;
        info!(pid = std::process::id(), agent_pid = %agent.pid(), "node daemon started");
        let uplink = Uplink::start(&setup, &reaper, &events, event_queue).await?;
        let check_interval = StoppedRanks::get_check_interval(setup.config.node_timeout);
        let mut stop_checks = interval_at(Instant::now() + check_interval, check_interval);
        stop_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut daemon = NodeDaemon {
            stopped_ranks: StoppedRanks::default(),
            stop_checks,
            ranks: RankProcesses::new(
                reaper.clone(),
                uplink.create_output_forwarder(events.clone()),
            ),
            session_dirs,
            start_queue: StartQueue::new(&setup, session_dirs),
            pmi_sockets: IdlePmiSockets::default(),
            uplink,
            events,
            agent,
            subtree_descriptors,
            finish_deadline: None,
            is_suspended: false,
            has_valid_lease: true,
            is_attached: true,
        };
        let result = select! {
            result = daemon.run() => result,
            failure = termination => Err(NodeEvent::Lost(failure)),
        };
        daemon.shut_down(&reaper, result.err()).await.flush().await;
        // A stopped supervisor would keep the launch channel open.
        if process::getppid() == Some(supervisor_pid) {
            let _ = process::kill_process(supervisor_pid, Signal::CONT);
        }
        Ok(())
    })
}

/// Sends this process's log records that match `filter` to the launcher.
fn install_logger(filter: &str, events: &EventSender) {
    // A strong sender would keep `Uplink::flush` from completing.
    let (from, queue) = (events.node, events.queue.downgrade());
    // The launcher has validated the filter.
    let _ = wireup_sys::logging::init(filter, move |record| {
        if let Some(queue) = queue.upgrade() {
            let _ = queue.send(EventEnvelope::new(from, NodeEvent::Log(record.into())));
        }
    });
}

/// Returns a future that completes when this process is told to terminate or its supervisor exits.
fn watch_termination(
    supervisor_pid: Pid,
) -> Result<impl Future<Output = DaemonFailure>, StartError> {
    let mut sigterm = signal(SignalKind::terminate()).context("handle SIGTERM")?;
    let mut sigint = signal(SignalKind::interrupt()).context("handle SIGINT")?;
    process::set_parent_process_death_signal(Some(Signal::TERM)).context("watch the supervisor")?;
    let has_supervisor = move || process::getppid() == Some(supervisor_pid);
    if !has_supervisor() {
        return Err(StartError::SupervisorExited);
    }
    Ok(async move {
        let signal = select! {
            _ = sigterm.recv() => libc::SIGTERM,
            _ = sigint.recv() => libc::SIGINT,
        };
        match has_supervisor() {
            true => DaemonFailure::Signaled { pid: std::process::id(), signal },
            false => DaemonFailure::SupervisorExited { pid: supervisor_pid.as_raw_pid() },
        }
    })
}

/// The error is the daemon's last event: [`NodeEvent::StartFailed`] or [`NodeEvent::Lost`].
type DaemonResult = Result<(), NodeEvent>;

struct NodeDaemon<'a> {
    uplink: Uplink,
    events: EventSender,
    agent: AgentProcess,
    session_dirs: &'a SessionDirs,
    start_queue: StartQueue<'a>,
    ranks: RankProcesses,
    pmi_sockets: IdlePmiSockets,
    stopped_ranks: StoppedRanks,
    stop_checks: Interval,
    /// The number of descriptors that the channels to the subtree use.
    subtree_descriptors: usize,
    /// Set by [`NodeCommand::Finish`].
    finish_deadline: Option<Instant>,
    /// Set between [`NodeCommand::Suspend`] and [`NodeCommand::Resume`].
    is_suspended: bool,
    /// See [`AgentEvent::LeaseValid`].
    has_valid_lease: bool,
    /// A node that waits to be adopted cannot know whether it has been declared lost instead.
    is_attached: bool,
}

impl NodeDaemon<'_> {
    async fn run(&mut self) -> DaemonResult {
        while !(self.finish_deadline.is_some() && self.ranks.are_finished()) {
            let deadline = self.finish_deadline.unwrap_or_else(Instant::now);
            select! {
                input = self.uplink.receive_input() => match input {
                    Some(UplinkInput::Command(envelope)) => self.handle_command(&envelope.command)?,
                    Some(UplinkInput::Attached(is_attached)) => {
                        self.is_attached = is_attached;
                        self.stop_or_continue_ranks();
                    }
                    None => return Err(NodeEvent::Lost(DaemonFailure::ChannelClosed)),
                },
                input = self.agent.receive_input() => {
                    match self.agent.handle_input(input).await {
                        Ok(Some(NodeEvent::Agent(AgentEvent::LeaseValid(is_valid)))) => {
                            self.has_valid_lease = is_valid;
                            self.stop_or_continue_ranks();
                        }
                        Ok(Some(event)) => {
                            if let NodeEvent::Agent(AgentEvent::JobsExpired(jobs)) = &event {
                                self.session_dirs.remove_namespace_directories(jobs.iter().map(|(_, name)| &**name));
                            }
                            self.events.send(event);
                        }
                        Ok(None) => {}
                        Err(failure) => return Err(self.classify_agent_failure(failure)),
                    }
                }
                (id, socket) = self.pmi_sockets.wait_for_request() => {
                    self.agent.pass_pmi_socket(id, socket);
                }
                exit = self.ranks.wait_for_exit() => if let Some((id, exit)) = exit {
                    self.report_rank_exit(id, exit);
                },
                _ = self.stop_checks.tick() => self.report_stopped_ranks(),
                () = sleep_until(deadline), if self.finish_deadline.is_some() => break,
            }
            self.agent
                .check_blocked_failures()
                .map_err(|failure| self.classify_agent_failure(failure))?;
            self.start_approved_ranks().await?;
        }
        Ok(())
    }

    /// Kills all local processes, and only then sends `failure`, so that no rank outlives the
    /// report that its node is lost.
    async fn shut_down(self, reaper: &Reaper, failure: Option<NodeEvent>) -> Uplink {
        reaper.kill_descendants(&self.uplink.list_subtree_pids());
        if let Some(event) = failure {
            self.uplink.handle_failure(matches!(event, NodeEvent::StartFailed(_)));
            self.events.send(event);
        }
        self.agent.run_pending_cleanup().await;
        self.uplink
    }

    fn handle_command(&mut self, command: &NodeCommand) -> DaemonResult {
        match command {
            NodeCommand::Start(spec) => {
                self.start_queue.prepare(spec, &self.events).map_err(NodeEvent::StartFailed)?;
                self.register_prepared_job();
                self.start_queue.approve_prepared();
            }
            NodeCommand::PrepareSpawn(spec) => {
                let result = self.start_queue.prepare(spec, &self.events);
                self.events.send(NodeEvent::SpawnStepDone(result));
            }
            NodeCommand::RegisterSpawn => {
                self.register_prepared_job();
                self.agent.send_command(&AgentCommand::Sync);
            }
            NodeCommand::StartSpawn => {
                self.start_queue.approve_prepared();
                let rank_count =
                    self.ranks.count_running() + self.start_queue.count_approved_ranks();
                let rank_descriptors = RankProcesses::DESCRIPTORS_PER_RANK * rank_count;
                reserve_descriptors(rank_descriptors + self.subtree_descriptors);
                self.agent.copy_descriptor_limit();
            }
            NodeCommand::Agent(command) => self.agent.send_command(command),
            NodeCommand::Input(chunk) => self.ranks.queue_input(chunk.clone()),
            NodeCommand::PushInput(id, targets, chunk) => {
                self.ranks.push_input(*id, targets, chunk)
            }
            NodeCommand::SignalAll(number) => {
                if let Some(signal) = Signal::from_named_raw(*number) {
                    self.ranks.signal_all(signal);
                }
            }
            NodeCommand::Signal(targets, number) => {
                self.retire_failed_ranks(|id| targets.contains(id));
                if let Some(signal) = Signal::from_named_raw(*number) {
                    self.ranks.signal_targets(targets, signal);
                }
            }
            NodeCommand::CollectStacks => self.ranks.report_stacks(),
            NodeCommand::Terminate => self.terminate_ranks(),
            NodeCommand::Suspend => {
                self.is_suspended = true;
                self.stop_or_continue_ranks();
                self.agent.send_command(&AgentCommand::Suspend);
                self.events.send(NodeEvent::Suspended);
            }
            NodeCommand::Resume => {
                self.agent.send_command(&AgentCommand::Resume);
                self.is_suspended = false;
                self.stop_or_continue_ranks();
            }
            NodeCommand::Finish(drain_timeout) => {
                self.start_queue.take_approved();
                self.finish_deadline = Some(Instant::now() + *drain_timeout);
            }
            NodeCommand::Credit(_)
            | NodeCommand::Disconnect
            | NodeCommand::Ping
            | NodeCommand::AckEvents(_) => {}
        }
        Ok(())
    }

    fn may_ranks_run(&self) -> bool {
        self.has_valid_lease && self.is_attached && !self.is_suspended
    }

    fn stop_or_continue_ranks(&mut self) {
        self.ranks.signal_all(if self.may_ranks_run() { Signal::CONT } else { Signal::STOP });
    }

    fn report_stopped_ranks(&mut self) {
        let may_run = self.may_ranks_run();
        let due = self.stopped_ranks.check(self.ranks.iter_stopped().filter(|_| may_run));
        let Some(&(id, signal)) = due.first() else { return };
        let others = match due.len() - 1 {
            0 => String::new(),
            count => format!(", and {count} more are stopped"),
        };
        self.events.send(NodeEvent::Notice(format!(
            "rank {} is stopped by {}{others}; the job waits for SIGCONT",
            id.rank,
            format_signal(signal)
        )));
    }

    fn register_prepared_job(&mut self) {
        if let Some(job) = self.start_queue.get_prepared_job() {
            self.agent.send_command(&AgentCommand::RegisterJob(job.clone()));
        }
    }

    async fn start_approved_ranks(&mut self) -> DaemonResult {
        if self.agent.socket_name().is_none() {
            return Ok(());
        }
        for namespace in self.start_queue.take_approved() {
            let (start_time, mut started) = (Instant::now(), Vec::new());
            let socket_name = self.agent.socket_name().unwrap_or_default();
            let result = self
                .ranks
                .start(&namespace, socket_name, &mut self.pmi_sockets, &mut started)
                .await;
            let (name, ranks) = (&namespace.job.namespace, started.len());
            info!(namespace = %name, ranks, duration = ?start_time.elapsed(), "started ranks");
            self.start_queue.add_failed_ranks(namespace.proc_ids().skip(started.len()));
            self.agent.send_command(&AgentCommand::ProcsStarted(started));
            match namespace.job.id {
                JobId(0) => result.map_err(NodeEvent::StartFailed)?,
                _ => self.events.send(NodeEvent::SpawnStepDone(result)),
            }
        }
        Ok(())
    }

    fn terminate_ranks(&mut self) {
        self.retire_failed_ranks(|_| true);
        let exit = ProcExit::Signal(libc::SIGTERM);
        for id in self.start_queue.take_approved().iter().flat_map(LocalNamespace::proc_ids) {
            let event = AgentEvent::ProcExited { id, exit, unfinalized: false };
            self.events.send(NodeEvent::Agent(event));
        }
        self.ranks.signal_all(Signal::TERM);
        // A stopped process does not handle SIGTERM until it continues.
        self.ranks.signal_all(Signal::CONT);
    }

    /// Reports the ranks that failed to start and satisfy `predicate` as exited with status 0, so
    /// that the agent raises no event about them.
    fn retire_failed_ranks(&mut self, predicate: impl Fn(ProcId) -> bool) {
        for id in self.start_queue.take_failed_ranks(predicate) {
            self.report_rank_exit(id, ProcExit::Code(0));
        }
    }

    fn report_rank_exit(&mut self, id: ProcId, exit: ProcExit) {
        debug!(job = id.job.0, rank = id.rank.0, ?exit, "rank exited");
        self.start_queue.release_cpus(id);
        self.agent.send_rank_exit(id, exit);
    }

    /// An agent that fails before it is ready fails the launch, and not just its node.
    fn classify_agent_failure(&self, failure: AgentFailure) -> NodeEvent {
        match self.agent.socket_name() {
            Some(_) => NodeEvent::Lost(DaemonFailure::Agent(failure)),
            None => NodeEvent::StartFailed(StartError::Agent(failure)),
        }
    }
}
