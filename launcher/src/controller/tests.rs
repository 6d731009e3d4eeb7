//! Drives a [`JobController`] with scripted events and a virtual clock.

use std::{iter, rc::Rc};

use wireup_protocol::{
    deadlock::PendingCalls,
    failure_detector::EvictionReason,
    host::{Algorithm, CollectiveStatus, HostRequestId},
    spawn::{SpawnApp, SpawnRequest},
    tool::{ToolCommand, ToolMessage},
};
use wireup_types::{LinkSettings, Members, Proc, Rank, Status};

use wireup_protocol::host::ProcExit;

use super::{rank_exits::MISSING_PMI_RANK_GRACE, shutdown::OUTPUT_DRAIN_TIMEOUT, *};
use crate::channel::CLOSE_TIMEOUT;
use crate::{
    app::{AppContext, Binding},
    channel::{ChannelError, CommandEnvelope, StartError, Stream, WatchedProcess},
    hosts::{Host, HostOrigin},
    placement::{AppRequirements, Mapping, Placement},
    remote::LaunchAgent,
};

const SECOND: Duration = Duration::from_secs(1);

/// Two ranks on each of the nodes a, b and c. Local nodes involve no name lookup.
fn create_plan() -> LaunchPlan {
    let hosts = ["node-a", "node-b", "node-c"].map(|name| Host {
        name: name.into(),
        slots: 2,
        may_oversubscribe: false,
        origin: HostOrigin::LocalNode,
        ..Host::default()
    });
    let requirements = [AppRequirements::default()];
    LaunchPlan {
        apps: vec![AppContext::default()],
        placement: Placement::new(&hosts, &requirements, Mapping::default()).unwrap(),
        binding: Binding::default(),
        launch_agent: LaunchAgent::default(),
        fanout: 32,
        links: LinkSettings::loopback([0; 32].into()),
        algorithm: Algorithm::Auto,
        keep_going: false,
        defers_exit_codes: false,
        skip_default_handlers: false,
        launch_timeout: 120 * SECOND,
        node_timeout: 10 * SECOND,
        loss_timeout: 300 * SECOND,
        timeout: None,
        prints_stacks: false,
        grace_period: 2 * SECOND,
        stdin_rank: None,
        output: Default::default(),
        omits_environment: false,
        log_filter: None,
        on_node_loss: None,
    }
}

fn to_proc_id(rank: u32) -> ProcId {
    ProcId { job: JobId(0), rank: Rank(rank) }
}

struct Fixture<'a> {
    controller: JobController<'a>,
    now: Instant,
    stderr: String,
    commands: Vec<CommandEnvelope>,
    /// The outputs other than commands and text, which the fixture does not acknowledge.
    other_outputs: Vec<ControllerOutput>,
}

impl<'a> Fixture<'a> {
    /// Starts a job on which only `ready_nodes` have answered.
    fn start(plan: &'a LaunchPlan, ready_nodes: &[u32]) -> Self {
        let mut builder = NamespaceBuilder {
            name_seed: 0,
            name_count: 0,
            defaults: Rc::default(),
            environment: Rc::default(),
            stdout_is_terminal: false,
        };
        let mapping = (plan.placement.proc_map.clone(), plan.placement.app_starts.clone());
        let spec = builder.build(plan, JobId(0), Vec::new(), mapping, |_| 0);
        let now = Instant::now();
        let mut fixture = Self {
            controller: JobController::new(plan, spec, builder, None, now),
            now,
            stderr: String::new(),
            commands: Vec::new(),
            other_outputs: Vec::new(),
        };
        for &node in ready_nodes {
            let addresses = ListenAddresses::default();
            fixture.send_from_agent(node, AgentEvent::Ready { socket: String::new(), addresses });
        }
        fixture
    }

    /// Starts a job on all nodes, and discards the outputs of the launch.
    fn start_running(plan: &'a LaunchPlan) -> Self {
        let fixture = Self::start(plan, &[0, 1, 2]);
        Self { commands: Vec::new(), other_outputs: Vec::new(), ..fixture }
    }

    fn send(&mut self, event: ControllerEvent) {
        self.controller.handle_event(self.now, event);
        self.drain_outputs();
    }

    fn send_from_node(&mut self, node: u32, event: NodeEvent) {
        self.send(ControllerEvent::Node(NodeId(node), event));
    }

    fn send_from_agent(&mut self, node: u32, event: AgentEvent) {
        self.send_from_node(node, NodeEvent::Agent(event));
    }

    fn exit_rank(&mut self, rank: u32, exit: ProcExit) {
        let event = AgentEvent::ProcExited { id: to_proc_id(rank), exit, unfinalized: false };
        self.send_from_agent(rank / 2, event);
    }

    fn close_node(&mut self, node: u32) {
        self.send_from_node(node, NodeEvent::Closed(ChannelError::Disconnected));
    }

    fn close_all_nodes(&mut self) -> Option<u8> {
        (0..3).for_each(|node| self.close_node(node));
        self.send(ControllerEvent::AllNodesClosed);
        self.controller.poll_exit_status()
    }

    fn advance_time(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(deadline) = self.controller.poll_timeout().filter(|&time| time <= end) {
            self.controller.handle_timeout(deadline);
            self.now = deadline;
            self.drain_outputs();
        }
        self.now = end;
    }

    fn drain_outputs(&mut self) {
        while let Some(output) = self.controller.poll_output() {
            match output {
                ControllerOutput::Send(envelope) => self.commands.push(envelope),
                ControllerOutput::Console(
                    ConsoleItem::Text(text) | ConsoleItem::Progress(text),
                ) => {
                    self.stderr += &text;
                    self.controller.handle_event(self.now, ControllerEvent::ConsoleWritten(None));
                }
                other => self.other_outputs.push(other),
            }
        }
    }

    fn take_commands(&mut self) -> Vec<NodeCommand> {
        self.commands.drain(..).map(|envelope| envelope.command).collect()
    }

    fn request_spawn(&mut self) {
        let app = SpawnApp {
            argv: vec!["child".into()],
            environment: Vec::new(),
            directory: "/".into(),
            rank_count: 1,
            hosts: None,
            process_set: None,
            search_path: None,
            host_file: None,
            stop_point: None,
            daemons: None,
        };
        let parent = Proc::new("parent", Rank(0));
        let request = HostRequest::Spawn(Box::new(SpawnRequest {
            apps: vec![app],
            parent,
            notify: false,
            map_by: None,
            bind_to: None,
            input_rank: None,
        }));
        self.send_from_agent(0, AgentEvent::HostRequest(HostRequestId(7), to_proc_id(0), request));
    }
}

#[test]
fn peers_are_sent_only_when_every_node_is_ready() {
    let plan = create_plan();
    assert!(matches!(Fixture::start(&plan, &[0, 2]).take_commands()[..], [NodeCommand::Start(_)]));
    assert!(matches!(
        Fixture::start(&plan, &[0, 2, 1]).take_commands()[..],
        [NodeCommand::Start(_), NodeCommand::Agent(AgentCommand::SetPeers { .. })]
    ));
}

#[test]
fn successful_job_exits_only_after_its_output_is_written() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    fixture.send_from_node(0, NodeEvent::Output(to_proc_id(0), Stream::Stdout, "text".into()));
    (0..6).for_each(|rank| fixture.exit_rank(rank, ProcExit::Code(0)));
    assert!(matches!(fixture.take_commands()[..], [NodeCommand::Finish(OUTPUT_DRAIN_TIMEOUT)]));
    assert_eq!(fixture.close_all_nodes(), None);
    fixture.send(ControllerEvent::ConsoleWritten(Some((NodeId(0), 4))));
    assert_eq!((fixture.controller.poll_exit_status(), &*fixture.stderr), (Some(0), ""));
}

#[test]
fn first_failure_terminates_the_job_and_is_printed_last() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    fixture.exit_rank(3, ProcExit::Code(7));
    fixture.exit_rank(0, ProcExit::Signal(libc::SIGTERM));
    assert!(matches!(fixture.take_commands()[..], [NodeCommand::Terminate]));
    fixture.advance_time(plan.grace_period);
    assert!(matches!(fixture.take_commands()[..], [NodeCommand::Finish(Duration::ZERO)]));
    assert_eq!(fixture.stderr, "");
    assert_eq!(fixture.close_all_nodes(), Some(7));
    assert_eq!(fixture.stderr, "wireup: rank 3 on node-b exited with status 7\n");
}

#[test]
fn disconnected_client_fails_first_when_its_exit_status_never_arrives() {
    let plan = LaunchPlan { keep_going: true, ..create_plan() };
    let mut fixture = Fixture::start_running(&plan);
    fixture.send_from_agent(0, AgentEvent::ClientDisconnected(to_proc_id(1)));
    fixture.exit_rank(4, ProcExit::Code(9));
    assert_eq!(fixture.stderr, "");
    fixture.advance_time(EXIT_STATUS_GRACE);
    assert_eq!(
        fixture.stderr,
        "wireup: rank 1 on node-a disconnected from PMIx without calling PMIx_Finalize\n\
         wireup: rank 4 on node-c exited with status 9\n"
    );
    assert!(fixture.take_commands().is_empty());
}

#[test]
fn evicted_node_is_declared_lost_only_after_its_channel_closes() {
    let plan = LaunchPlan { keep_going: true, ..create_plan() };
    let mut fixture = Fixture::start_running(&plan);
    let reason = EvictionReason::HeartbeatTimeout(plan.node_timeout);
    fixture.send(ControllerEvent::Evicted(NodeId(1), reason));
    assert!(matches!(fixture.take_commands()[..], [NodeCommand::Disconnect]));
    assert!(fixture.other_outputs.is_empty());
    fixture.close_node(1);
    assert!(matches!(fixture.other_outputs[..], [ControllerOutput::DeclareLost(NodeId(1), _)]));
    assert_eq!(
        fixture.stderr,
        "wireup: lost node-b: it sent no heartbeat for 10s; see --node-timeout\n"
    );
}

#[test]
fn launch_timeout_evicts_the_nodes_that_have_not_answered() {
    let plan = create_plan();
    let mut fixture = Fixture::start(&plan, &[0, 2]);
    fixture.advance_time(plan.launch_timeout);
    assert!(fixture.stderr.starts_with("wireup: 2 of 3 hosts ready, waiting for node-b"));
    assert!(matches!(
        fixture.commands[1..],
        [CommandEnvelope { to: Some(NodeId(1)), command: NodeCommand::Disconnect, .. }]
    ));
    fixture.close_node(1);
    assert_eq!(fixture.close_all_nodes(), Some(1));
    assert!(fixture.stderr.ends_with("on node-b: no answer within 120s; see --launch-timeout\n"));
}

#[test]
fn job_timeout_reports_missing_ranks_and_unresponsive_nodes() {
    let plan = LaunchPlan { timeout: Some(5 * SECOND), ..create_plan() };
    let mut fixture = Fixture::start_running(&plan);
    fixture.advance_time(5 * SECOND);
    for (node, arrived) in [(0, 1..2), (1, 2..4)] {
        let [members, arrived] =
            [0..6, arrived].map(|ranks| iter::once((JobId(0), ranks)).collect());
        let status = CollectiveStatus { id: 7, operation: "fence".into(), members, arrived };
        fixture.send_from_agent(
            node,
            AgentEvent::PendingCalls(PendingCalls {
                collectives: vec![status],
                ..PendingCalls::default()
            }),
        );
    }
    fixture.advance_time(RESPONSE_TIMEOUT);
    assert_eq!(fixture.close_all_nodes(), Some(110));
    assert_eq!(
        fixture.stderr,
        "wireup: the job exceeded its --timeout of 5s\n\
         wireup: fence waits for rank 0 on node-a; ranks 4-5 on node-c\n\
         wireup: no answer from node-c\n"
    );
}

#[test]
fn termination_signal_ends_the_launcher_although_output_is_blocked() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    fixture.send_from_node(0, NodeEvent::Output(to_proc_id(0), Stream::Stdout, "text".into()));
    fixture.send(ControllerEvent::Signal(SignalAction::Terminate(libc::SIGTERM)));
    fixture.advance_time(plan.grace_period + RESPONSE_TIMEOUT);
    assert!(matches!(fixture.other_outputs.last(), Some(ControllerOutput::DisconnectAll)));
    assert_eq!(fixture.close_all_nodes(), None);
    fixture.advance_time(CLOSE_TIMEOUT);
    assert_eq!(fixture.controller.poll_exit_status(), Some(143));
}

#[test]
fn suspend_stops_the_launcher_after_every_node_has_stopped_its_ranks() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    fixture.send(ControllerEvent::Signal(SignalAction::Suspend));
    for node in 0..3 {
        assert!(fixture.other_outputs.is_empty());
        fixture.send_from_node(node, NodeEvent::Suspended);
    }
    assert!(matches!(fixture.other_outputs[..], [ControllerOutput::StopProcess]));
}

#[test]
fn spawn_starts_ranks_only_after_every_agent_has_registered_the_namespace() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    fixture.request_spawn();
    assert!(matches!(fixture.take_commands()[..], [NodeCommand::PrepareSpawn(_)]));
    (0..3).for_each(|node| fixture.send_from_node(node, NodeEvent::SpawnStepDone(Ok(()))));
    (0..2).for_each(|node| fixture.send_from_agent(node, AgentEvent::Synced));
    assert!(matches!(fixture.take_commands()[..], [NodeCommand::RegisterSpawn]));
    fixture.send_from_agent(2, AgentEvent::Synced);
    (0..3).for_each(|node| fixture.send_from_node(node, NodeEvent::SpawnStepDone(Ok(()))));
    assert!(matches!(
        &fixture.take_commands()[..],
        [
            NodeCommand::StartSpawn,
            NodeCommand::Agent(AgentCommand::HostResponse(
                HostRequestId(7),
                Ok(ServiceResponse::Namespace(name))
            ))
        ] if name.ends_with("@2")
    ));
}

#[test]
fn spawn_of_a_missing_program_fails_without_failing_the_job() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    fixture.request_spawn();
    let error = StartError::NotOnPath("child".into());
    fixture.send_from_node(0, NodeEvent::SpawnStepDone(Err(error)));
    (1..3).for_each(|node| fixture.send_from_node(node, NodeEvent::SpawnStepDone(Ok(()))));
    assert!(matches!(
        fixture.take_commands()[1..],
        [NodeCommand::Agent(AgentCommand::HostResponse(_, Err(Status::ERR_JOB_EXE_NOT_FOUND)))]
    ));
    assert!(fixture.stderr.starts_with("wireup: rank 0 on node-a cannot spawn: on node-a: cannot"));
}

#[test]
fn notices_are_deduplicated_but_log_records_are_not() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    for node in 0..2 {
        fixture.send_from_agent(node, AgentEvent::Notice("notice".into()));
        fixture.send_from_agent(node, AgentEvent::Log("record".into()));
    }
    assert_eq!(
        fixture.stderr,
        "wireup: on node-a: notice\nwireup: node-a: record\nwireup: node-b: record\n"
    );
}

#[test]
fn silence_is_reported_once_however_many_watchers_observe_it() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    for is_silent in [true, false] {
        fixture.send(ControllerEvent::HeartbeatSilence(NodeId(1), is_silent));
        fixture.send_from_node(1, NodeEvent::Silence(WatchedProcess::Daemon, is_silent));
    }
    assert_eq!(
        fixture.stderr,
        "wireup: node-b is not responding: no heartbeat for 10s; the job waits for up to 300s, see \
         --node-timeout\nwireup: node-b is responding again\n"
    );
    assert!(fixture.take_commands().is_empty());
}

#[test]
fn eviction_terminates_the_job_without_waiting_for_the_channel() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    fixture.send_from_node(2, NodeEvent::DaemonUnresponsive);
    assert!(matches!(
        fixture.take_commands()[..],
        [NodeCommand::Disconnect, NodeCommand::Terminate]
    ));
    assert_eq!(fixture.close_all_nodes(), Some(1));
    assert!(fixture.stderr.starts_with("wireup: lost node-c: its node daemon did not respond"));
}

#[test]
fn successful_job_waits_for_the_last_output_until_the_loss_timeout() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    (0..6).for_each(|rank| fixture.exit_rank(rank, ProcExit::Code(0)));
    fixture.advance_time(plan.loss_timeout);
    assert!(fixture.other_outputs.is_empty());
    fixture.advance_time(OUTPUT_DRAIN_TIMEOUT);
    assert!(matches!(fixture.other_outputs[..], [ControllerOutput::DisconnectAll]));
    assert_eq!(fixture.close_all_nodes(), Some(1));
}

#[test]
fn overdue_call_evicts_a_starting_node_only_after_the_node_timeout() {
    let plan = create_plan();
    let mut fixture = Fixture::start(&plan, &[0, 2]);
    fixture.send_from_agent(0, AgentEvent::StartupOverdue);
    assert!(matches!(fixture.take_commands()[..], [NodeCommand::Start(_)]));
    fixture.advance_time(plan.node_timeout);
    fixture.send_from_agent(0, AgentEvent::StartupOverdue);
    assert!(matches!(
        fixture.commands[..],
        [CommandEnvelope { to: Some(NodeId(1)), command: NodeCommand::Disconnect, .. }]
    ));
}

#[test]
fn uninitialized_exit_fails_only_a_namespace_that_uses_pmi() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    fixture.send_from_agent(0, AgentEvent::ExitedUninitialized(to_proc_id(1)));
    fixture.exit_rank(1, ProcExit::Code(0));
    fixture.advance_time(100 * SECOND);
    assert!(fixture.take_commands().is_empty());
    fixture.send_from_agent(2, AgentEvent::PmiInitialized(JobId(0)));
    fixture.advance_time(MISSING_PMI_RANK_GRACE);
    assert_eq!(fixture.close_all_nodes(), Some(1));
    assert!(fixture.stderr.starts_with("wireup: rank 1 on node-a exited without calling MPI_Init"));
}

/// Like [`create_plan`], but the last node has no rank.
fn create_plan_with_optional_node() -> LaunchPlan {
    let mut plan = create_plan();
    plan.placement.proc_map = [0, 0, 1, 1].map(NodeId).into_iter().collect();
    plan
}

fn count_address_broadcasts(fixture: &Fixture<'_>) -> usize {
    let is_broadcast = |envelope: &&CommandEnvelope| {
        matches!(envelope.command, NodeCommand::Agent(AgentCommand::SetPeers { .. }))
    };
    fixture.commands.iter().filter(is_broadcast).count()
}

#[test]
fn slow_login_of_a_host_without_ranks_does_not_block_the_addresses() {
    let plan = create_plan_with_optional_node();
    let mut fixture = Fixture::start(&plan, &[0, 1]);
    assert_eq!(count_address_broadcasts(&fixture), 0);
    fixture.advance_time(20 * SECOND);
    assert_eq!(count_address_broadcasts(&fixture), 1);
    let addresses = ListenAddresses::default();
    fixture.send_from_agent(2, AgentEvent::Ready { socket: String::new(), addresses });
    assert_eq!(count_address_broadcasts(&fixture), 2);
    let is_watched =
        |output: &_| matches!(output, ControllerOutput::WatchNodes(nodes) if nodes == &[NodeId(2)]);
    assert!(fixture.other_outputs.iter().any(is_watched));
}

#[test]
fn job_succeeds_after_the_loss_of_a_host_without_ranks() {
    let plan = create_plan_with_optional_node();
    let mut fixture = Fixture::start_running(&plan);
    fixture.send(ControllerEvent::Evicted(NodeId(2), EvictionReason::HeartbeatTimeout(SECOND)));
    fixture.close_node(2);
    (0..4).for_each(|rank| fixture.exit_rank(rank, ProcExit::Code(0)));
    assert_eq!(fixture.close_all_nodes(), Some(0));
    assert!(fixture.stderr.contains("continuing, because it has no ranks"), "{}", fixture.stderr);
}

#[test]
fn finishing_job_disconnects_a_stalled_host_without_ranks() {
    let plan = create_plan_with_optional_node();
    let mut fixture = Fixture::start_running(&plan);
    (0..4).for_each(|rank| fixture.exit_rank(rank, ProcExit::Code(0)));
    fixture.commands.clear();
    fixture.advance_time(RESPONSE_TIMEOUT);
    let targets = fixture
        .commands
        .iter()
        .map(|envelope| (envelope.to, matches!(envelope.command, NodeCommand::Disconnect)));
    assert_eq!(Vec::from_iter(targets), [(Some(NodeId(2)), true)]);
    assert_eq!(fixture.close_all_nodes(), Some(0));
}

#[test]
fn deferred_exit_codes_let_the_other_ranks_finish() {
    let plan = LaunchPlan { defers_exit_codes: true, ..create_plan() };
    let mut fixture = Fixture::start_running(&plan);
    fixture.exit_rank(0, ProcExit::Code(1));
    fixture.exit_rank(1, ProcExit::Code(2));
    assert!(fixture.commands.is_empty());
    (2..6).for_each(|rank| fixture.exit_rank(rank, ProcExit::Code(0)));
    assert_eq!(fixture.close_all_nodes(), Some(3));
}

#[test]
fn detach_discards_only_the_input_pushes_of_that_tool() {
    let plan = create_plan();
    let mut fixture = Fixture::start_running(&plan);
    let mut send_command = |id, command| {
        fixture.send(ControllerEvent::Tool(HostRequestId(id), command));
        match fixture.other_outputs.pop() {
            Some(ControllerOutput::ToolResponse(_, ToolMessage::Done(status))) => Some(status),
            _ => None,
        }
    };
    let get_tool = |id| Proc::new(format!("tool.{id}"), Rank(0));
    for id in [1, 2] {
        let targets = Members::from_iter([to_proc_id(0)]);
        send_command(id, ToolCommand::PushInput(get_tool(id), targets, "text".into()));
    }
    send_command(3, ToolCommand::Detach(get_tool(1)));
    let statuses = [1, 2].map(|id| send_command(3 + id, ToolCommand::PollInput(HostRequestId(id))));
    assert_eq!(statuses, [Some(Status::ERR_NOT_FOUND), Some(Status::ERR_WOULD_BLOCK)]);
    assert_eq!(Vec::from_iter(fixture.controller.input_pushes.keys()), [&HostRequestId(2)]);
}
