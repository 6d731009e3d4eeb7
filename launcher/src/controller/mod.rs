//! The job's state machine, which decides when a job ends and with what status. It has no I/O,
//! clock or thread.

mod deadlock;
mod debugging;
mod deduplicator;
mod failures;
mod io;
mod job_state;
mod namespace_builder;
mod rank_exits;
mod shutdown;
mod signals;
mod spawns;
mod stalls;
mod startup;
#[cfg(test)]
mod tests;
mod timeout_report;
mod timers;
mod tools;

use std::{
    collections::BTreeSet,
    mem,
    time::{Duration, Instant},
};

use tracing::info;
use wireup_protocol::{
    deadlock_detector::DeadlockDetector,
    host::{AgentCommand, AgentEvent},
    service::{HostRequest, ServiceResponse},
    upcall::Upcall,
};
use wireup_types::{JobId, ListenAddresses, NodeId, ProcId, Status, rank_list::ProcLocator};

use self::{
    deduplicator::MessageDeduplicator,
    failures::{Failure, FailureQueue},
    io::OutputQueue,
    job_state::{JobState, NodeState},
    spawns::{RequestOrigin, SpawnQueue},
    stalls::SilentNodes,
    timeout_report::TimeoutReport,
    timers::Timers,
    tools::{InputPushes, StackCollection},
};
pub use self::{
    io::{ConsoleItem, ControllerEvent, ControllerOutput, SignalAction, format_log_record},
    namespace_builder::NamespaceBuilder,
};
use crate::{
    channel::{NamespaceSpec, NodeCommand, NodeEvent},
    plan::LaunchPlan,
};

/// How long a query to all nodes waits for the last response.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a rank's process may outlive its PMIx client and still determine the job's status.
const EXIT_STATUS_GRACE: Duration = Duration::from_millis(500);

enum Phase {
    Running,
    /// `--timeout` has expired, and the nodes are reporting their unfinished collectives.
    ReportingTimeout(TimeoutReport),
    /// The ranks have been sent SIGTERM.
    Terminating,
    /// The nodes have been told to exit.
    Finishing,
    /// The nodes have been disconnected, and unwritten output may be dropped.
    Disconnecting,
    /// The nodes have closed, and the launcher exits without its unwritten output.
    Aborted,
}

#[derive(PartialEq)]
enum Timer {
    Progress,
    Launch,
    SendPeers,
    DisconnectOptionalNodes,
    JobTimeout,
    /// The time limit of the current [`Phase`].
    Phase,
    ExitStatus(ProcId),
    MissingPmiRank(JobId),
    Suspend,
    DeadlockCheck,
    Stacks,
    /// After a termination signal, the launcher exits even if its output is blocked.
    ForceExit,
}

/// Runs one job, from its start command to its exit status.
///
/// Pass it each event with [`handle_event`](Self::handle_event). Call
/// [`handle_timeout`](Self::handle_timeout) at the time that [`poll_timeout`](Self::poll_timeout)
/// returns. After construction and after each call, drain [`poll_output`](Self::poll_output), and
/// stop when [`poll_exit_status`](Self::poll_exit_status) returns a status.
pub struct JobController<'a> {
    plan: &'a LaunchPlan,
    /// Where the failure detector listens. A job on one node has none.
    detector_addresses: Option<ListenAddresses>,
    start_time: Instant,
    /// The time of the event that is being handled.
    now: Instant,
    phase: Phase,
    state: JobState,
    failures: FailureQueue,
    spawns: SpawnQueue,
    timers: Timers<Timer>,
    deduplicator: MessageDeduplicator,
    deadlock_detector: DeadlockDetector,
    outputs: OutputQueue,
    silent_nodes: SilentNodes,
    stacks: Option<StackCollection>,
    input_pushes: InputPushes,
    /// The nodes that were still starting have been evicted, because a call had timed out.
    is_startup_overdue: bool,
    /// The agents have received each other's addresses.
    are_peers_sent: bool,
    /// A node has become ready since then.
    has_unsent_addresses: bool,
    /// No node is starting, and the agents have received all addresses.
    is_startup_complete: bool,
    are_nodes_closed: bool,
    is_progress_shown: bool,
    /// The nodes that must stop their ranks before the launcher stops itself.
    suspending_nodes: Option<BTreeSet<NodeId>>,
    /// The status of the first failure.
    exit_status: Option<u8>,
    /// Why the job was terminated. It is printed after all other output, where it is visible.
    exit_message: String,
}

impl<'a> JobController<'a> {
    /// Starts `first_namespace`. `builder` describes the namespaces that it spawns.
    pub fn new(
        plan: &'a LaunchPlan,
        first_namespace: NamespaceSpec,
        builder: NamespaceBuilder,
        detector_addresses: Option<ListenAddresses>,
        now: Instant,
    ) -> Self {
        let mut controller = Self {
            plan,
            detector_addresses,
            start_time: now,
            now,
            phase: Phase::Running,
            state: JobState::new(&first_namespace.job, &plan.placement),
            failures: FailureQueue::default(),
            spawns: SpawnQueue::new(builder),
            timers: Timers::new(),
            deduplicator: MessageDeduplicator::default(),
            deadlock_detector: DeadlockDetector::default(),
            outputs: OutputQueue::default(),
            silent_nodes: SilentNodes::default(),
            stacks: None,
            input_pushes: InputPushes::default(),
            is_startup_overdue: false,
            are_peers_sent: false,
            has_unsent_addresses: false,
            is_startup_complete: false,
            are_nodes_closed: false,
            is_progress_shown: false,
            suspending_nodes: None,
            exit_status: None,
            exit_message: String::new(),
        };
        controller.set_timer(Timer::Progress, startup::PROGRESS_DELAY);
        controller.set_timer(Timer::Launch, plan.launch_timeout);
        if let Some(timeout) = plan.timeout {
            controller.set_timer(Timer::JobTimeout, timeout);
        }
        controller.outputs.broadcast(NodeCommand::Start(Box::new(first_namespace)));
        controller
    }

    pub fn handle_event(&mut self, now: Instant, event: ControllerEvent) {
        self.now = now;
        match event {
            ControllerEvent::Node(node, event) => self.handle_node_event(node, event),
            ControllerEvent::AllNodesClosed => {
                self.are_nodes_closed = true;
                // A job must not succeed because the task of a channel has panicked.
                for node in Vec::from_iter(self.state.open_nodes()) {
                    self.remove_node(node, "its launch channel has failed".into());
                }
                info!(elapsed = ?self.get_elapsed_time(), "all nodes have exited");
            }
            ControllerEvent::Signal(action) => self.handle_signal(action),
            ControllerEvent::Input(chunk) => {
                let proc_map = &self.plan.placement.proc_map;
                if let Some(node) = self.plan.stdin_rank.and_then(|rank| proc_map.node_of(rank)) {
                    self.outputs.send(node, NodeCommand::Input(chunk));
                }
            }
            ControllerEvent::ConsoleWritten(rank_output) => {
                self.outputs.acknowledge_write();
                if let Some((node, byte_count)) = rank_output {
                    self.outputs.send(node, NodeCommand::Credit(byte_count));
                }
            }
            ControllerEvent::OutputFailed(error) => self.handle_output_failure(&error),
            ControllerEvent::StatusQuery => match self.state.running_nodes().next() {
                Some(node) => {
                    self.outputs.send(node, NodeCommand::Agent(AgentCommand::QueryJobStatus));
                }
                None => self.outputs.push(ControllerOutput::JobStatus(None)),
            },
            ControllerEvent::Tool(id, command) => self.handle_tool_command(id, command),
            ControllerEvent::Evicted(node, reason) => self.handle_eviction(node, reason),
            ControllerEvent::HeartbeatSilence(node, is_silent) => {
                self.handle_silence(node, None, is_silent)
            }
            ControllerEvent::DetectorFailed(message) => {
                self.terminate_job(Failure { exit_status: 1, message });
            }
        }
        self.advance();
    }

    /// Handles the earliest expired timer only, so that events which have already arrived can be
    /// handled before the next one.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.now = now;
        if let Some(timer) = self.timers.pop_expired(now) {
            self.handle_timer(timer);
            self.advance();
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next_deadline()
    }

    pub fn poll_output(&mut self) -> Option<ControllerOutput> {
        self.outputs.pop()
    }

    /// Returns the job's exit status, once every node has closed and all output is written.
    pub fn poll_exit_status(&self) -> Option<u8> {
        let is_complete =
            self.are_nodes_closed && self.outputs.is_console_idle() && self.failures.is_empty();
        (is_complete || matches!(self.phase, Phase::Aborted)).then(|| self.exit_status.unwrap_or(0))
    }

    fn handle_node_event(&mut self, node: NodeId, event: NodeEvent) {
        // Log lines and reports of silence are no progress towards exiting.
        let is_progress = !matches!(
            event,
            NodeEvent::Log(_)
                | NodeEvent::Agent(AgentEvent::Log(_))
                | NodeEvent::Silence(..)
                | NodeEvent::DaemonUnresponsive
        );
        if matches!(self.phase, Phase::Finishing) && is_progress {
            self.set_timer(Timer::Phase, self.plan.grace_period + self.get_exit_timeout());
        }
        let host = self.plan.placement.get_hostname(node);
        match event {
            NodeEvent::Log(record) | NodeEvent::Agent(AgentEvent::Log(record)) => {
                self.outputs.write_log_record(host, &record);
            }
            NodeEvent::Notice(text) | NodeEvent::Agent(AgentEvent::Notice(text)) => {
                if self.deduplicator.record_notice(node, &text) {
                    self.outputs.print_message(&format!("on {host}: {text}"));
                }
            }
            NodeEvent::Agent(event) => self.handle_agent_event(node, host, event),
            NodeEvent::StartFailed(error) => self.terminate_job(Failure {
                exit_status: error.to_exit_status(),
                message: format!("on {host}: {error}"),
            }),
            NodeEvent::Output(id, stream, bytes) => {
                self.outputs.write(ConsoleItem::RankOutput(node, id, stream, bytes));
            }
            // Only a probe, which precedes the job, is answered with this.
            NodeEvent::Capacity(_) => {}
            NodeEvent::Stacks(stacks) => self.handle_stacks(node, stacks),
            NodeEvent::InputConsumed => self.outputs.push(ControllerOutput::ReadInput),
            NodeEvent::InputPushed(id, is_written) => {
                self.handle_input_pushed(node, id, is_written)
            }
            NodeEvent::SpawnStepDone(result) => self.spawns.handle_step_result(node, host, result),
            NodeEvent::Suspended => {
                if let Some(nodes) = &mut self.suspending_nodes {
                    nodes.remove(&node);
                }
            }
            NodeEvent::Lost(failure) => self.remove_node(node, failure.to_string()),
            NodeEvent::Closed(error) => self.remove_node(node, error.to_string()),
            NodeEvent::Silence(process, is_silent) => {
                self.handle_silence(node, Some(process), is_silent)
            }
            NodeEvent::DaemonUnresponsive => self.handle_unresponsive_daemon(node),
            NodeEvent::Pong
            | NodeEvent::Detached
            | NodeEvent::Reattached { .. }
            | NodeEvent::AckCommands(_) => {}
        }
    }

    fn handle_agent_event(&mut self, node: NodeId, host: &str, event: AgentEvent) {
        match event {
            AgentEvent::Ready { addresses, .. } => self.handle_node_ready(node, addresses),
            AgentEvent::ProcExited { id, exit, unfinalized } => {
                self.handle_rank_exit(node, id, exit, unfinalized);
            }
            AgentEvent::ClientDisconnected(id) => {
                if self.is_running() && self.failures.reserve(id) {
                    self.set_timer(Timer::ExitStatus(id), EXIT_STATUS_GRACE);
                }
            }
            AgentEvent::Abort { id, status, message, targets } => {
                self.handle_abort(id, status, &message, targets);
            }
            AgentEvent::HostRequest(request_id, caller, request) => {
                self.handle_host_request(
                    RequestOrigin { node: Some(node), request_id, caller },
                    request,
                );
            }
            AgentEvent::PmiInitialized(job) => {
                self.state.mark_uses_pmi(job);
                self.check_pmi_ranks(job);
            }
            AgentEvent::ExitedUninitialized(id) => {
                self.state.mark_exited_uninitialized(id);
                self.check_pmi_ranks(id.job);
            }
            // Every node sends this event.
            AgentEvent::JobsExpired(jobs)
                if jobs.iter().any(|&(job, _)| self.state.proc_map(job).is_some()) =>
            {
                let jobs = Vec::from_iter(jobs.into_iter().map(|(job, _)| job));
                self.state.remove_jobs(&jobs);
                self.failures.handle_expiry(&jobs);
                jobs.iter().for_each(|&job| self.spawns.handle_expiry(job));
                self.outputs.push(ControllerOutput::JobsExpired(jobs));
            }
            AgentEvent::StartupOverdue => self.handle_overdue_startup(),
            AgentEvent::Synced => self.spawns.handle_step_result(node, host, Ok(())),
            AgentEvent::PendingCalls(calls) => self.handle_pending_calls(node, calls),
            AgentEvent::Idle => {
                if !self.deadlock_detector.is_suspicious() {
                    self.set_timer(Timer::DeadlockCheck, DeadlockDetector::CHECK_INTERVAL);
                }
                self.deadlock_detector.handle_idle(node);
            }
            AgentEvent::JobStatus(status) => {
                self.outputs.push(ControllerOutput::JobStatus(Some(status)));
            }
            // The rest are handled by the caller or the node daemon, or only a resource manager
            // receives them.
            _ => {}
        }
    }

    fn handle_host_request(&mut self, origin: RequestOrigin, request: HostRequest) {
        let result = match request {
            HostRequest::Spawn(request) => return self.spawns.push_request(origin, request),
            HostRequest::Upcall(Upcall::Notify(code, _, info)) => {
                let sessions = self.spawns.debug_sessions();
                sessions.handle_rank_event(
                    &self.state,
                    &mut self.outputs,
                    origin.caller,
                    (code, info),
                );
                Ok(ServiceResponse::Done)
            }
            HostRequest::GetCredential
            | HostRequest::ValidateCredential(_)
            | HostRequest::Upcall(_) => Err(Status::ERR_NOT_SUPPORTED),
            HostRequest::Signal(targets, signal) => {
                self.outputs.broadcast(NodeCommand::Signal(targets, signal));
                Ok(ServiceResponse::Done)
            }
            HostRequest::LogOnce { topic, text } => {
                if self.deduplicator.record_topic(topic) {
                    self.outputs.write(ConsoleItem::Text(text.to_string()));
                }
                Ok(ServiceResponse::Done)
            }
        };
        origin.send_response(&mut self.outputs, result);
    }

    fn handle_timer(&mut self, timer: Timer) {
        match timer {
            Timer::Progress => self.show_progress(),
            Timer::SendPeers => self.send_peers(),
            Timer::DisconnectOptionalNodes => self.disconnect_optional_nodes(),
            Timer::Launch => {
                let timeout = self.plan.launch_timeout;
                let reason = format!("no answer within {timeout:?}; see --launch-timeout");
                self.evict_starting_nodes(&reason);
            }
            Timer::JobTimeout if self.is_running() && self.plan.prints_stacks => {
                self.collect_stacks_before_timeout_report();
            }
            Timer::JobTimeout if self.is_running() => self.start_timeout_report(),
            Timer::Stacks => self.finish_stack_collection(),
            Timer::JobTimeout => {}
            Timer::DeadlockCheck => self.check_for_deadlock(),
            Timer::ExitStatus(id) => {
                let description = "disconnected from PMIx without calling PMIx_Finalize";
                self.record_rank_failure(id, 1, description);
            }
            Timer::MissingPmiRank(job) => {
                if let Some(id) = self.state.find_missing_pmi_rank(job) {
                    let description = "exited without calling MPI_Init (or PMI_Init), which other ranks have called";
                    self.record_rank_failure(id, 1, description);
                }
            }
            Timer::Suspend => self.suspending_nodes.iter_mut().for_each(BTreeSet::clear),
            Timer::Phase => self.handle_phase_timeout(),
            Timer::ForceExit => self.disconnect_nodes(),
        }
    }

    fn start_timeout_report(&mut self) {
        self.outputs.broadcast_to_agents(AgentCommand::QueryPendingCalls);
        let report = TimeoutReport::new(&self.state);
        self.enter_phase(Phase::ReportingTimeout(report), RESPONSE_TIMEOUT);
    }

    /// Performs every transition that the latest event has enabled.
    fn advance(&mut self) {
        while let Some(failure) = self.failures.pop() {
            if self.plan.keep_going && self.is_running() {
                self.exit_status.get_or_insert(failure.exit_status);
                self.outputs.print_message(&failure.message);
            } else {
                self.terminate_job(failure);
            }
        }
        self.advance_startup();
        self.advance_stack_collection();
        if self.is_startup_complete && self.is_running() {
            self.spawns.advance(self.plan, &mut self.state, &mut self.failures, &mut self.outputs);
        }
        if self.suspending_nodes.take_if(|nodes| nodes.is_empty()).is_some() {
            self.outputs.push(ControllerOutput::StopProcess);
        }
        if matches!(&self.phase, Phase::ReportingTimeout(report) if report.is_complete()) {
            self.terminate_with_timeout_report();
        }
        if !self.state.has_live_ranks() {
            self.finish_if_idle();
        }
        if self.are_nodes_closed && !self.exit_message.is_empty() {
            self.outputs.print_message(&mem::take(&mut self.exit_message));
        }
    }

    /// Disconnects `node`. It is declared lost only when its channel has closed, and therefore
    /// after its ranks have been killed.
    fn evict_node(&mut self, node: NodeId, reason: String) {
        if !self.is_finishing() {
            info!(host = %self.plan.placement.get_hostname(node), "evicting a node: {reason}");
            self.state.set_eviction_reason(node, reason);
            self.outputs.send(node, NodeCommand::Disconnect);
        }
    }

    fn remove_node(&mut self, node: NodeId, reason: String) {
        self.deadlock_detector.remove_node(node);
        let (previous_state, eviction_reason) = self.state.remove_node(node);
        let host = self.plan.placement.get_hostname(node);
        let reason = eviction_reason.unwrap_or(reason);
        let message = match previous_state {
            NodeState::Starting => format!("cannot start on {host}: {reason}"),
            NodeState::Running(_) => format!("lost {host}: {reason}"),
            NodeState::Removed => return,
        };
        if !self.is_finishing() {
            self.outputs.push(ControllerOutput::DeclareLost(node, reason));
            if self.are_peers_sent {
                self.outputs.broadcast_to_agents(AgentCommand::NodeLost(node));
            }
        }
        if self.is_running() && !self.state.is_required(node) {
            self.outputs.print_message(&format!("{message}; continuing, because it has no ranks"));
        } else if self.is_running() {
            self.failures.push_node_failure(Failure { exit_status: 1, message });
        }
    }

    fn set_timer(&mut self, timer: Timer, delay: Duration) {
        self.timers.set(timer, self.now + delay);
    }

    fn get_elapsed_time(&self) -> Duration {
        self.now - self.start_time
    }

    fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    /// Returns whether the nodes have been told to exit or have been disconnected.
    fn is_finishing(&self) -> bool {
        matches!(self.phase, Phase::Finishing | Phase::Disconnecting | Phase::Aborted)
    }
}
