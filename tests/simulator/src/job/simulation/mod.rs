//! Runs a scenario: delivers each event at its time, and requires progress once the faults are over.
//!
//! | Module | Plays |
//! |---|---|
//! | `node` | The event loop around an agent, and its links. |
//! | `process` | The life of a rank's process. |
//! | `stalls` | Stalls and suspensions, and the end of a job that does not keep going. |
//! | `launcher` | The launcher around the failure detector. |
//! | `membership` | The judge of the losses that agents declare without a launcher. |
//! | `deadlock` | The ranks and the launcher around the deadlock detector. |

mod deadlock;
mod launcher;
mod membership;
mod node;
mod process;
mod readers;
mod stalls;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::SmallRng};
use wireup_agent_core::Input;
use wireup_protocol::{
    client::AgentMessage, deadlock_detector::DeadlockDetector, heartbeat::HeartbeatMessage,
    host::AgentEvent,
};
use wireup_types::{JobId, NodeId, RegionId};

use self::{
    launcher::Launcher,
    node::{MAX_LAZY_MICROS, Node, NodeState},
    process::Process,
};
use super::{
    invariants::History,
    network::Network,
    queue::EventQueue,
    scenario::{NEVER, NODE_TIMEOUT, Scenario},
};

/// A run that lasts longer than this hangs. No script's timeouts add up to it.
const MAX_DURATION: Duration = Duration::from_secs(2_000);
/// How long the job needs to become idle after its last call or exit.
const SETTLE_TIME: Duration = Duration::from_secs(5);

/// What has happened in a run that kept every invariant.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct RunReport {
    /// The number of events.
    pub event_count: usize,
    /// The virtual time at the end.
    pub duration: Duration,
    /// How often the agents have received each kind of message or exited for each reason.
    pub coverage: BTreeMap<&'static str, u64>,
}

/// Something that happens at a node or at the launcher.
enum Event {
    /// For the node's agent.
    Input(Input),
    /// For the node's agent, over the link from the given end.
    LinkInput(NodeId, Input),
    RemoteWrite {
        writer: NodeId,
        region: RegionId,
        offset: usize,
        bytes: Vec<u8>,
    },
    /// The lazy messages for this peer have waited long enough.
    FlushLink(NodeId),
    /// The agent's or the failure detector's next timer may have expired.
    Timer,
    /// The process with this index has computed, and makes its next call.
    NextCall(usize),
    /// For the process with this index, if it has called `PMIx_Init` this many times.
    ClientMessage(usize, u32, AgentMessage),
    /// The process with this index stops waiting for the invitation of this step.
    InvitationTimeout(usize, usize),
    Kill(usize),
    /// The process with this index stops lingering.
    Exit(usize),
    /// The process with this index tells its agent if it waits for a call.
    ReportBlocked(usize),
    DeadlockCheck,
    /// For the launcher, from the agent of this node.
    FromAgent(NodeId, AgentEvent),
    /// The stall that ends now is over.
    Resume,
    /// The node's daemon stops (true) or continues (false) its ranks for an announced suspension.
    Suspend(bool),
    Heartbeat(NodeId, HeartbeatMessage),
    /// The launcher learns that a node's channel has closed.
    ChannelClosed(NodeId),
    /// The run moves on to its next phase, if the job is idle.
    NextPhase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Ranks make calls, and faults strike.
    Calling,
    /// All calls are over, and messages in flight arrive.
    Settling,
    /// The lingering ranks have been told to exit.
    Exiting,
    /// The agents have been told that all namespaces have ended.
    Ended,
    Finished,
    /// A failure has ended a job that does not keep going.
    Aborted,
}

pub(super) struct Simulation<'a> {
    scenario: &'a Scenario,
    rng: SmallRng,
    /// The instant that stands for virtual time zero.
    epoch: Instant,
    queue: EventQueue<(NodeId, Event)>,
    network: Network<'a>,
    nodes: Vec<Node>,
    /// Parallel to `scenario.ranks`.
    processes: Vec<Process>,
    launcher: Launcher,
    deadlock_detector: DeadlockDetector,
    /// The nodes that other agents have declared lost.
    excluded_nodes: BTreeSet<NodeId>,
    /// Each agent, with each node that it counts as lost.
    removed_peers: BTreeSet<(NodeId, NodeId)>,
    /// The events that wait for the end of a stall, by node.
    stalled_events: BTreeMap<NodeId, Vec<Event>>,
    /// The earliest time at which the `PMIX_TIMEOUT` of a call may have passed.
    first_call_deadline: Duration,
    history: History<'a>,
    phase: Phase,
    /// Some agent awaited the outcome of an expiry when the phase was last due to end.
    is_expiring: bool,
    /// The number of processes that have calls left to make or in flight.
    active_count: usize,
    report: RunReport,
}

impl<'a> Simulation<'a> {
    pub fn new(scenario: &'a Scenario) -> Result<Self, String> {
        let epoch = Instant::now();
        let nodes = (0..scenario.node_count).map(|node| Node::new(scenario, NodeId(node), epoch));
        Ok(Self {
            scenario,
            rng: SmallRng::seed_from_u64(!scenario.seed),
            epoch,
            queue: EventQueue::new(),
            network: Network::new(scenario.max_jitter, &scenario.partitions),
            nodes: nodes.collect::<Result<_, _>>()?,
            processes: scenario.ranks.iter().map(|plan| Process::new(plan.id)).collect(),
            launcher: Launcher::new(scenario, epoch),
            deadlock_detector: DeadlockDetector::default(),
            excluded_nodes: BTreeSet::new(),
            removed_peers: BTreeSet::new(),
            stalled_events: BTreeMap::new(),
            first_call_deadline: NEVER,
            history: History::new(scenario),
            phase: Phase::Calling,
            is_expiring: false,
            active_count: scenario.ranks.len(),
            report: RunReport::default(),
        })
    }

    pub fn run(mut self) -> Result<RunReport, String> {
        self.schedule_stalls();
        self.start_job()?;
        self.schedule_deadlock_check();
        while !matches!(self.phase, Phase::Finished | Phase::Aborted) {
            match self.queue.pop().filter(|_| self.queue.now() < MAX_DURATION) {
                Some((node, event)) => self.handle_event(node, event)?,
                None => {
                    return Err(format!(
                        "a call or timer never ends: {}",
                        self.describe_active_ranks()
                    ));
                }
            }
            if self.phase == Phase::Calling && self.active_count == 0 {
                self.start_phase(Phase::Settling);
            }
        }
        let state_of = |node: NodeId| self.nodes[node.0 as usize].state();
        let has_failed =
            |node| state_of(node) == NodeState::Failed || self.excluded_nodes.contains(&node);
        let has_left =
            |node| self.scenario.agents_leave_early && state_of(node) == NodeState::ShutDown;
        self.history.check_survivors(|node| has_failed(node) || has_left(node), has_failed)?;
        if self.nodes.iter().all(|node| node.state() != NodeState::Failed) {
            self.count_survived_faults();
        }
        self.history.list_rare_outcomes().into_iter().for_each(|name| self.count(name));
        Ok(RunReport {
            event_count: self.queue.event_count(),
            duration: self.queue.now(),
            ..self.report
        })
    }

    fn now(&self) -> Instant {
        self.epoch + self.queue.now()
    }

    fn count(&mut self, name: &'static str) {
        *self.report.coverage.entry(name).or_default() += 1;
    }

    fn handle_event(&mut self, node: NodeId, event: Event) -> Result<(), String> {
        if matches!(event, Event::NextPhase) {
            return self.advance_phase();
        } else if self.is_stalled(node) {
            self.stalled_events.entry(node).or_default().push(event);
            return Ok(());
        }
        // An agent that resumes reads the clock before its ranks have made another call.
        let stalled_events = self.stalled_events.remove(&node);
        let clock_read = stalled_events.as_ref().map(|_| Event::Timer);
        for event in
            clock_read.into_iter().chain(stalled_events.into_iter().flatten()).chain([event])
        {
            if node == self.scenario.launcher() {
                self.handle_launcher_event(event)?;
            } else if self.nodes[node.0 as usize].state() == NodeState::Running {
                self.register_job_before(node, &event)?;
                self.handle_node_event(node, event)?;
            }
        }
        Ok(())
    }

    /// The phase lasts until every stall and partition is over and has had its effect.
    fn start_phase(&mut self, phase: Phase) {
        self.phase = phase;
        let suspension = self.scenario.suspension.iter().map(|suspension| &suspension.period);
        let ends = self.scenario.fault_periods().chain(suspension).map(|period| period.end);
        let start = ends.filter(|&end| end != NEVER).fold(self.queue.now(), Duration::max);
        let mut duration = if phase == Phase::Ended { NODE_TIMEOUT / 10 } else { SETTLE_TIME };
        if phase != Phase::Settling && self.count_jobs() > 1 {
            // The lazy messages of an expiry may go up and down a chain of all nodes.
            duration += 2 * self.scenario.node_count * Duration::from_micros(MAX_LAZY_MICROS);
        }
        self.queue.schedule_at(start + duration, (self.scenario.launcher(), Event::NextPhase));
    }

    fn advance_phase(&mut self) -> Result<(), String> {
        // The call of a rank that was killed can outlive it until its timeout.
        let is_retained = |expected| {
            self.nodes.iter().flat_map(Node::list_retained).any(|(name, _)| name == expected)
        };
        // An expiry can be the first to use a dead link, and then ends with an eviction at any time. Its
        // lazy messages need one more period.
        let was_expiring = std::mem::replace(&mut self.is_expiring, is_retained("expiry"));
        if self.has_undeclared_failure()
            || self.scenario.under_resource_manager && self.has_unnoticed_failure()
            || self.has_unresolved_fault()
            || self.phase == Phase::Exiting && is_retained("timers")
            || was_expiring
            || self.is_expiring
        {
            self.start_phase(self.phase);
            return Ok(());
        }
        match self.phase {
            Phase::Calling | Phase::Finished | Phase::Aborted => {
                unreachable!("no end is scheduled for this phase")
            }
            Phase::Settling => {
                self.release_lingering_ranks()?;
                self.start_phase(Phase::Exiting);
            }
            Phase::Exiting if self.scenario.under_resource_manager => {
                let running = self.nodes.iter().position(|node| node.state() == NodeState::Running);
                // The shutdown agreement waits until a failed node has been declared lost, and an
                // excluded node runs until it has found no quorum. A node whose link never delivers
                // the shutdown decision runs until the loss timeout.
                let has_failure = self.nodes.iter().any(|node| node.state() == NodeState::Failed);
                let has_dead_link = self.network.blocked_links(NEVER / 2).next().is_some();
                match running {
                    Some(_) if has_failure || has_dead_link || !self.excluded_nodes.is_empty() => {
                        self.start_phase(Phase::Exiting)
                    }
                    Some(node) => {
                        return Err(format!("the agent of node {node} does not shut down"));
                    }
                    None => self.phase = Phase::Finished,
                }
            }
            Phase::Exiting => {
                self.check_nothing_retained(self.history.count_open_groups())?;
                (0..self.count_jobs()).map(JobId).for_each(|job| self.end_job(job));
                self.start_phase(Phase::Ended);
            }
            Phase::Ended => {
                self.check_nothing_retained(0)?;
                self.phase = Phase::Finished;
            }
        }
        Ok(())
    }

    fn count_jobs(&self) -> u32 {
        self.scenario.ranks.last().map_or(0, |rank| rank.id.job.0 + 1)
    }

    /// Until the namespaces end, an agent must remember who has left a group that is still open, and
    /// the bootstrap proposals of lost nodes.
    fn check_nothing_retained(&self, open_group_count: usize) -> Result<(), String> {
        let has_failed_node = self.nodes.iter().any(|node| node.state() == NodeState::Failed);
        for (index, node) in self.nodes.iter().enumerate() {
            let mut retained = node.list_retained();
            retained.retain(|&(name, count)| match name {
                "groups" => count > open_group_count,
                "proposals" => self.phase == Phase::Ended || !has_failed_node,
                _ => true,
            });
            require!(
                retained.is_empty(),
                "node {index} retains {retained:?} after all ranks have ended"
            );
        }
        Ok(())
    }
}
