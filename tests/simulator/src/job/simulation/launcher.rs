//! Plays the launcher: starts the job, drives the failure detector, and declares nodes lost.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use wireup_agent_core::Input;
use wireup_protocol::{
    failure_detector::{DetectorOutput, EvictionReason, FailureDetector},
    host::AgentCommand,
};
use wireup_types::{JobId, JobSpec, ListenAddresses, NodeId, ProcId, Rank, Status};

use super::{Event, NodeState, Simulation};
use crate::job::{
    rank::format_namespace,
    {
        random::draw_duration,
        scenario::{NODE_TIMEOUT, Scenario},
    },
};

pub(super) struct Launcher {
    detector: FailureDetector,
    /// The time of the earliest scheduled [`Event::Timer`].
    next_timer: Option<Instant>,
    declared_lost: BTreeSet<NodeId>,
    /// The virtual time at which each node's last heartbeat arrived.
    last_heartbeats: BTreeMap<NodeId, Duration>,
    /// The namespace that each of these nodes has yet to register.
    unregistered_jobs: BTreeMap<NodeId, JobSpec>,
    exited_ranks: BTreeSet<ProcId>,
    ended_jobs: BTreeSet<JobId>,
    /// The virtual time at which each node gets the latest end of a namespace.
    job_end_times: Vec<Duration>,
}

impl Launcher {
    pub fn new(scenario: &Scenario, now: Instant) -> Self {
        Self {
            detector: FailureDetector::new(NODE_TIMEOUT, scenario.loss_timeout(), now),
            last_heartbeats: BTreeMap::new(),
            next_timer: None,
            unregistered_jobs: BTreeMap::new(),
            declared_lost: BTreeSet::new(),
            exited_ranks: BTreeSet::new(),
            ended_jobs: BTreeSet::new(),
            job_end_times: vec![Duration::ZERO; scenario.node_count as usize],
        }
    }

    pub fn is_declared_lost(&self, node: NodeId) -> bool {
        self.declared_lost.contains(&node)
    }
}

impl Simulation<'_> {
    pub(super) fn start_job(&mut self) -> Result<(), String> {
        let scenario = self.scenario;
        let is_watched = !scenario.under_resource_manager;
        for node in (0..scenario.node_count).map(NodeId) {
            for job in (0..self.count_jobs()).map(JobId) {
                let ranks = scenario.ranks.iter().filter(|rank| rank.id.job == job);
                let spec = JobSpec {
                    id: job,
                    namespace: format_namespace(job),
                    proc_map: ranks.map(|rank| rank.node).collect(),
                    app_starts: vec![Rank(0)],
                    info: Vec::new(),
                };
                if scenario.has_late_registration() && self.count_jobs() == 1 {
                    self.launcher.unregistered_jobs.insert(node, spec);
                } else {
                    self.dispatch(node, Input::HostCommand(AgentCommand::RegisterJob(spec)))?;
                }
            }
            let failure_detector = is_watched.then(ListenAddresses::default);
            self.dispatch(
                node,
                Input::HostCommand(AgentCommand::SetPeers {
                    addresses: Vec::new(),
                    failure_detector,
                }),
            )?;
            if is_watched {
                self.launcher.detector.watch_node(self.epoch, node);
            }
        }
        (0..self.processes.len()).for_each(|index| self.schedule_next_call(index));
        self.perform_detector_outputs()
    }

    /// Registers the namespace on `node` if that is still to do, unless `event` is a message of
    /// another agent, which alone can precede the registration.
    pub(super) fn register_job_before(
        &mut self,
        node: NodeId,
        event: &Event,
    ) -> Result<(), String> {
        if !self.launcher.unregistered_jobs.contains_key(&node) {
            return Ok(());
        } else if matches!(event, Event::LinkInput(_, Input::PeerMessage(..))) {
            self.count("message before registration");
            return Ok(());
        }
        let spec = self.launcher.unregistered_jobs.remove(&node).expect("the key is present");
        self.dispatch(node, Input::HostCommand(AgentCommand::RegisterJob(spec)))
    }

    /// The launcher's channels to the nodes keep the order of commands.
    pub(super) fn send_to_all_hosts(&mut self, create_command: impl Fn() -> AgentCommand) {
        for node in (0..self.scenario.node_count).map(NodeId) {
            let event = Event::Input(Input::HostCommand(create_command()));
            self.queue.schedule_after(Duration::from_millis(5), (node, event));
        }
    }

    /// Ends a spawned namespace when its last rank has exited.
    pub(super) fn handle_exit_report(&mut self, id: ProcId) {
        self.launcher.exited_ranks.insert(id);
        let mut ranks = self.scenario.ranks.iter().filter(|rank| rank.id.job == id.job);
        if self.scenario.ends_namespaces_early
            && id.job != JobId(0)
            && ranks.all(|rank| self.launcher.exited_ranks.contains(&rank.id))
        {
            self.end_job(id.job);
        }
    }

    /// Tells all agents that `job` has ended, unless they have been told.
    pub(super) fn end_job(&mut self, job: JobId) {
        if self.launcher.ended_jobs.insert(job) {
            for node in (0..self.scenario.node_count).map(NodeId) {
                // Nodes get the command at very different times, but get all such commands in one order.
                let delay = draw_duration(&mut self.rng, &[10, 1_000, 100_000]);
                let time = &mut self.launcher.job_end_times[node.0 as usize];
                *time = (self.queue.now() + delay).max(*time + Duration::from_nanos(1));
                let command = AgentCommand::JobEnded(job, Status::SUCCESS, None);
                self.queue.schedule_at(*time, (node, Event::Input(Input::HostCommand(command))));
            }
        }
    }

    /// Whether a node has failed that the launcher has yet to declare lost.
    pub(super) fn has_undeclared_failure(&self) -> bool {
        let failed_count =
            self.nodes.iter().filter(|node| node.state() == NodeState::Failed).count();
        !self.scenario.under_resource_manager && failed_count > self.launcher.declared_lost.len()
    }

    pub(super) fn handle_launcher_event(&mut self, event: Event) -> Result<(), String> {
        let (now, launcher) = (self.now(), &mut self.launcher);
        match event {
            Event::Heartbeat(node, message) => {
                launcher.last_heartbeats.insert(node, self.queue.now());
                launcher.detector.handle_message(now, node, message);
            }
            Event::DeadlockCheck => self.check_for_deadlock(),
            Event::FromAgent(node, event) => self.handle_agent_event(node, event)?,
            Event::Timer => {
                launcher.next_timer.take_if(|time| *time <= now);
                launcher.detector.handle_timeout(now);
            }
            Event::ChannelClosed(node) if launcher.declared_lost.insert(node) => {
                launcher.detector.remove_node(now, node);
                self.deadlock_detector.remove_node(node);
                self.send_to_all_hosts(|| AgentCommand::NodeLost(node));
            }
            _ => {}
        }
        self.perform_detector_outputs()
    }

    fn perform_detector_outputs(&mut self) -> Result<(), String> {
        let launcher_id = self.scenario.launcher();
        while let Some(output) = self.launcher.detector.poll_output() {
            match output {
                DetectorOutput::Send(node, message) => {
                    let event = Event::LinkInput(launcher_id, Input::DetectorMessage(message));
                    self.transmit(launcher_id, node, event, 0);
                }
                DetectorOutput::Evict(node, reason) => self.evict_node(node, reason)?,
                DetectorOutput::ReportSilence(..) => self.count("silence report"),
                DetectorOutput::Disconnect(_) => {}
            }
        }
        if let Some(time) = self.launcher.detector.poll_timeout()
            && self.launcher.next_timer.is_none_or(|scheduled| time < scheduled)
        {
            self.launcher.next_timer = Some(time);
            self.queue.schedule_at(time - self.epoch, (launcher_id, Event::Timer));
        }
        Ok(())
    }

    /// Checks that a rank may run on `node`. The launcher cannot stop a node that it cannot reach,
    /// so the lease must do that before the job can have continued without the node.
    pub(super) fn check_lease(&self, node: NodeId) -> Result<(), String> {
        let last_heartbeat = self.launcher.last_heartbeats.get(&node).copied().unwrap_or_default();
        let may_be_evicted = self.queue.now() >= last_heartbeat + self.scenario.loss_timeout();
        let has_lease = self.scenario.keep_going && !self.scenario.under_resource_manager;
        require!(!has_lease || !may_be_evicted, "{node:?} outlives its lease");
        Ok(())
    }

    fn evict_node(&mut self, node: NodeId, reason: EvictionReason) -> Result<(), String> {
        self.count(match reason {
            EvictionReason::HeartbeatTimeout(_) => "eviction",
            EvictionReason::BlocksTimedOutCall(_) => "eviction for a timed-out call",
            EvictionReason::PeerUnreachable(_) => "eviction for a link",
        });
        if self.nodes[node.0 as usize].state() == NodeState::Running {
            require!(
                self.may_lose_live_nodes(),
                "the launcher evicts healthy {node:?}: {reason:?}"
            );
            self.fail_node(node, true);
        }
        let delay = draw_duration(&mut self.rng, &[100, 10_000]);
        self.queue.schedule_after(delay, (self.scenario.launcher(), Event::ChannelClosed(node)));
        Ok(())
    }
}
