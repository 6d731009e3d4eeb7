//! Connects the job controller to launch channels, the console, signals, tools and the clock.

mod console;
mod detector_thread;
mod input;
mod output_files;
mod probe;
mod setup;
mod signals;
mod tools;

use std::{process::ExitCode, rc::Rc, time::Instant};

use rustix::process::{self, Signal};
use tokio::{select, sync::mpsc, time::sleep_until};
use wireup_host::tools::{ToolCredentials, ToolServer, find_debugger};
use wireup_sys::logging::InvalidFilter;
use wireup_transport::LinkError;
use wireup_types::{Rank, RunningClock};

pub use self::probe::ProbeSettings;
use self::{
    console::Console, detector_thread::DetectorThread, input::InputReader,
    output_files::OutputFiles, tools::ToolService,
};
use crate::{
    channel::{ChannelProcess, EventEnvelope, LaunchTree},
    controller::{ConsoleItem, ControllerEvent, ControllerOutput, JobController},
    error::{ErrorContext, SystemError},
    node::{AgentMain, fork_local_node},
    plan::LaunchPlan,
    process::{Reaper, block_on},
    rlimit::{check_free_descriptors, count_free_descriptors, reserve_descriptors},
};

/// Why a job was never started.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    /// A system call failed.
    #[error(transparent)]
    System(#[from] SystemError),
    /// The failure detector cannot listen.
    #[error(transparent)]
    Link(#[from] LinkError),
    /// [`LaunchPlan::log_filter`] is invalid.
    #[error(transparent)]
    LogFilter(#[from] InvalidFilter),
}

/// Runs a job to completion and returns its exit status. The job's own failures have been printed
/// to standard error by then.
///
/// This permanently takes over the process's signals, standard input, children and logging. The
/// executable must implement [`NODE_SUBCOMMAND`](crate::NODE_SUBCOMMAND), and pass it the same `agent_main`.
pub fn launch(plan: &LaunchPlan, agent_main: AgentMain) -> Result<ExitCode, LaunchError> {
    let has_local_node = plan.placement.nodes.iter().any(|node| node.is_local());
    let local_process = has_local_node.then(|| fork_local_node(agent_main)).flatten();
    block_on(run_job(plan, local_process)).map(ExitCode::from)
}

async fn run_job(
    plan: &LaunchPlan,
    local_process: Option<ChannelProcess>,
) -> Result<u8, LaunchError> {
    let start_time = Instant::now();
    let (mut first_namespace, builder) = setup::build_first_namespace(plan)?;
    let debugger = find_debugger();
    let stop_info =
        debugger.as_ref().map(|(_, point)| (Rank::WILDCARD, point.key().into(), true.into()));
    first_namespace.job.info.extend(stop_info);
    let (event_sender, events) = mpsc::unbounded_channel();
    signals::install_handlers(&event_sender)?;
    let reaper = Reaper::start()?;
    let config = Rc::new(setup::build_shared_config(plan));
    let targets = setup::build_targets(&plan.placement);
    let channel_descriptors = LaunchTree::count_descriptors(&targets, config.fanout);
    let output_files = OutputFiles::new(plan);
    let file_descriptors = output_files.as_ref().map_or(0, |_| OutputFiles::MAX_DESCRIPTORS);
    // The failure detector keeps a connection to every node if the limit allows that.
    reserve_descriptors(
        channel_descriptors + file_descriptors + 2 * targets.len() + ToolServer::MAX_DESCRIPTORS,
    );

    let console = Console::start(event_sender.clone(), output_files)?;
    if let Some(filter) = &plan.log_filter {
        console.install_logger(filter)?;
    }
    let (namespace, ranks) = (&first_namespace.job.namespace, plan.placement.rank_count());
    tracing::info!(%namespace, ranks, nodes = targets.len(), "launching the job");
    let mut tools = ToolService::open(namespace)?;
    let other_descriptors = channel_descriptors + file_descriptors + LaunchTree::SPAWN_DESCRIPTORS;
    let start_detector = || {
        let max_connections = count_detector_connections(targets.len(), other_descriptors)?;
        DetectorThread::start::<LaunchError>(plan, max_connections, event_sender.clone())
    };
    let detector = (targets.len() > 1).then(start_detector);
    let (detector, detector_addresses) = detector.transpose()?.unzip();

    let (node_event_sender, node_events) = mpsc::unbounded_channel();
    let tree =
        LaunchTree::start_root(&config, &targets, local_process, &reaper, &node_event_sender).await;
    drop(node_event_sender);
    tracing::info!(setup_time = ?start_time.elapsed(), "started the launch channels");
    let input = plan.stdin_rank.map(|_| InputReader::start(event_sender.clone())).transpose()?;

    let clock = RunningClock::new(Instant::now(), plan.node_timeout);
    let mut controller = JobController::new(
        plan,
        first_namespace,
        builder,
        detector_addresses,
        clock.running_time(),
    );
    if let Some((pid, _)) = debugger {
        controller.set_debugger(ToolCredentials::build_default_name(pid));
        tools.watch_tool(pid);
    }
    let mut driver = Driver { plan, tree, detector, tools, console, input, clock };
    let exit_status = driver.run(controller, events, node_events).await;
    if plan.log_filter.is_some() {
        driver.console.flush();
    }
    Ok(exit_status)
}

/// Returns how many of `node_count` nodes may keep their connections to the failure detector, if the
/// launcher needs `other_descriptors` more for other purposes.
fn count_detector_connections(
    node_count: usize,
    other_descriptors: usize,
) -> Result<usize, SystemError> {
    /// Its listener and poll set, and the connections that it is accepting.
    const MIN_DETECTOR_DESCRIPTORS: usize = 8;

    // Without a descriptor for its link, a healthy node would seem to be unreachable.
    let min_count = other_descriptors + MIN_DETECTOR_DESCRIPTORS;
    check_free_descriptors(min_count)
        .context(format_args!("open {min_count} files for {node_count} nodes"))?;
    // The other half is for adopted nodes, tools, and the connections that last for one heartbeat.
    Ok(count_free_descriptors(min_count + 2 * node_count).saturating_sub(min_count) / 2)
}

/// The targets of the controller's outputs.
struct Driver<'a> {
    plan: &'a LaunchPlan,
    tree: Rc<LaunchTree>,
    detector: Option<DetectorThread>,
    tools: ToolService,
    console: Console,
    input: Option<InputReader>,
    /// The controller's timeouts do not advance while the launcher is stopped.
    clock: RunningClock,
}

impl Driver<'_> {
    async fn run(
        &mut self,
        mut controller: JobController<'_>,
        mut events: mpsc::UnboundedReceiver<ControllerEvent>,
        mut node_events: mpsc::UnboundedReceiver<EventEnvelope>,
    ) -> u8 {
        let mut are_nodes_open = true;
        loop {
            while let Some(output) = controller.poll_output() {
                self.execute(output);
            }
            if let Some(exit_status) = controller.poll_exit_status() {
                self.tools.report_job_end(exit_status);
                return exit_status;
            }
            let deadline = controller.poll_timeout().map(|time| self.clock.get_wake_time(time));
            let timer = sleep_until(deadline.unwrap_or_else(Instant::now).into());
            let event = select! {
                // Events precede a deadline that passed while this process was stopped.
                biased;
                Some(event) = events.recv() => event,
                event = self.tools.accept_request() => event,
                envelope = node_events.recv(), if are_nodes_open => match envelope {
                    Some(envelope) if !self.tree.accept_event(&envelope) => continue,
                    Some(EventEnvelope { from, event, .. }) => ControllerEvent::Node(from, event),
                    None => {
                        are_nodes_open = false;
                        // Its log records must not follow the job's last message.
                        self.detector = None;
                        ControllerEvent::AllNodesClosed
                    }
                },
                () = timer, if deadline.is_some() => {
                    controller.handle_timeout(self.read_clock());
                    continue;
                }
            };
            controller.handle_event(self.read_clock(), event);
        }
    }

    fn read_clock(&mut self) -> Instant {
        self.clock.advance(Instant::now());
        self.clock.running_time()
    }

    fn execute(&mut self, output: ControllerOutput) {
        match output {
            ControllerOutput::Send(envelope) => {
                self.tools.observe_command(&envelope.command);
                self.tree.send_command(envelope);
            }
            ControllerOutput::ToolResponse(id, response) => self.tools.answer_command(id, response),
            ControllerOutput::ToolEvent(event) => self.tools.send_event(&event),
            ControllerOutput::JobsExpired(jobs) => {
                jobs.into_iter().for_each(|job| self.tools.remove_namespace(job))
            }
            ControllerOutput::DisconnectAll => self.tree.disconnect_all(),
            ControllerOutput::Console(item) => {
                if let ConsoleItem::RankOutput(_, id, stream, bytes) = &item {
                    self.tools.forward_output(*id, *stream, bytes);
                }
                self.console.write(item);
            }
            ControllerOutput::ReadInput => self.input.iter().for_each(InputReader::request_chunk),
            ControllerOutput::WatchNodes(nodes) => {
                if let Some(detector) = &self.detector {
                    detector.watch_nodes(nodes);
                }
            }
            ControllerOutput::DeclareLost(node, reason) => {
                let host = self.plan.placement.get_hostname(node);
                self.plan.on_node_loss.inspect(|report| report(host, &reason));
                self.detector.iter().for_each(|detector| detector.remove_node(node));
            }
            ControllerOutput::JobStatus(status) => {
                self.tools.answer_queries(status.map(|status| *status))
            }
            ControllerOutput::StopProcess => {
                let _ = process::kill_process(process::getpid(), Signal::STOP);
            }
        }
    }
}
