//! Plays the event loop around an agent: passes it events, and performs its outputs.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::{Duration, Instant},
};

use rand::RngExt;
use wireup_agent_core::{Agent, AgentError, Environment, ExpiryPolicy, Input, Output};
use wireup_collectives::{BulkMessage, Message};
use wireup_protocol::{
    frame,
    host::{AgentConfig, AgentEvent, Algorithm},
    membership::MembershipMessage,
    peer::{BootstrapMessage, DirectoryMessage, PeerMessage},
    store::{Root, RootWord, TaggedOffset},
};
use wireup_shm::{Arena, Region};
use wireup_types::{LinkSettings, NodeId, RegionId, RemoteBuffer, Secret};

use super::readers::StoppedReaders;
use super::{Event, Phase, Simulation, stalls::StoppedRanks};
use crate::job::{
    random::draw_duration,
    scenario::{NODE_TIMEOUT, Scenario},
};

/// Remote writes arrive in pieces of this size.
const WRITE_CHUNK_BYTES: usize = 200;
/// With such small pages, the store reclaims memory after every replaced value.
const PAGE_BYTES: usize = 8;
/// Every namespace is a candidate as soon as it has ended.
const EXPIRY_POLICY: ExpiryPolicy = ExpiryPolicy { retained_count: 0, batch_size: 1 };
/// The longest time that a lazy message waits to be piggybacked.
pub(super) const MAX_LAZY_MICROS: u64 = 250_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NodeState {
    Running,
    /// The agent has exited in an orderly way.
    ShutDown,
    Failed,
}

pub(super) struct Node {
    pub agent: Agent,
    /// The index of each client's process.
    pub process_indexes: Vec<usize>,
    pub stopped_ranks: StoppedRanks,
    state: NodeState,
    output_count: u32,
    /// The time of the earliest scheduled [`Event::Timer`].
    next_timer: Option<Instant>,
    lazy_messages: BTreeMap<NodeId, Vec<PeerMessage>>,
    /// The peers from which nothing more arrives.
    closed_links: BTreeSet<NodeId>,
    /// Each registered buffer, with the nodes that may write it.
    buffers: BTreeMap<RegionId, (Vec<NodeId>, Region)>,
    registration_count: u32,
    stopped_readers: StoppedReaders,
}

impl Node {
    pub fn new(scenario: &Scenario, id: NodeId, now: Instant) -> Result<Self, String> {
        let config = AgentConfig {
            node: id,
            hostnames: (0..scenario.node_count).map(|node| format!("n{node}")).collect(),
            links: LinkSettings::loopback(Secret::from([0; 32])),
            algorithm: Algorithm::Auto,
            keep_going: scenario.keep_going,
            skip_default_handlers: false,
            under_resource_manager: scenario.under_resource_manager,
            host_issues_credentials: false,
            node_timeout: NODE_TIMEOUT,
            loss_timeout: scenario.loss_timeout(),
            processes_on_machine: 1,
            log_filter: None,
        };
        let arena = Arena::create("wireup-store")
            .map_err(|error| format!("cannot create a store: {error}"))?;
        let environment = Environment { arena, page_size: PAGE_BYTES, uid: 0, gid: 0 };
        let agent =
            Agent::with_parameters(&config, scenario.algorithm, EXPIRY_POLICY, environment, now);
        let ranks = scenario.ranks.iter().enumerate();
        Ok(Self {
            agent: agent.map_err(|error| error.to_string())?,
            process_indexes: ranks
                .filter(|(_, rank)| rank.node == id)
                .map(|(index, _)| index)
                .collect(),
            stopped_ranks: StoppedRanks::default(),
            state: NodeState::Running,
            output_count: 0,
            next_timer: None,
            lazy_messages: BTreeMap::new(),
            closed_links: BTreeSet::new(),
            buffers: BTreeMap::new(),
            registration_count: 0,
            stopped_readers: StoppedReaders::default(),
        })
    }

    pub fn state(&self) -> NodeState {
        self.state
    }

    pub fn list_retained(&self) -> Vec<(&'static str, usize)> {
        let mut retained = self.agent.list_retained();
        retained.push(("registered buffers", self.buffers.len()));
        retained.retain(|&(_, count)| count > 0 && self.state == NodeState::Running);
        retained
    }
}

/// Names the protocol step that `message` is, for the coverage counts.
fn classify(message: &PeerMessage) -> &'static str {
    match message {
        PeerMessage::Collective(Message::Flood(..)) => "flood",
        PeerMessage::Collective(Message::Bulk(.., BulkMessage::Size(_))) => "size exchange",
        PeerMessage::Collective(Message::Bulk(..)) => "bulk allgather",
        PeerMessage::Collective(_) => "agreement",
        PeerMessage::Membership(MembershipMessage::Commit(_)) => "loss by quorum",
        PeerMessage::Membership(MembershipMessage::Echo { is_suspended: true }) => {
            "suspension without a launcher"
        }
        PeerMessage::Membership(_) => "membership",
        PeerMessage::Shutdown { .. } => "early shutdown",
        PeerMessage::DmodexQuery(_) | PeerMessage::DmodexResponse(_) => "direct modex",
        PeerMessage::DmodexOwnerBlocked(..) => "blocked owner",
        PeerMessage::DmodexCancel(_) => "cancelled Get",
        PeerMessage::Bootstrap(_, BootstrapMessage::Start(..)) => "bootstrap start",
        PeerMessage::Bootstrap(..) => "bootstrap proposal",
        PeerMessage::Event(..) => "event",
        PeerMessage::MemberLeft(_) => "leave",
        PeerMessage::Directory(message) if matches!(**message, DirectoryMessage::Replica(_)) => {
            "directory fail-over"
        }
        PeerMessage::Directory(_) => "directory",
        PeerMessage::Status(_) => "status",
        PeerMessage::ProcFailed(..) => "rank failure",
    }
}

impl Simulation<'_> {
    fn get_node(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }

    pub(super) fn handle_node_event(&mut self, id: NodeId, event: Event) -> Result<(), String> {
        let mut events: Vec<_> =
            self.get_node(id).stopped_ranks.filter_event(event).into_iter().collect();
        while !events.is_empty() {
            for event in events {
                if self.get_node(id).state == NodeState::Running {
                    self.perform_node_event(id, event)?;
                }
            }
            events = self.get_node(id).stopped_ranks.take_events();
        }
        Ok(())
    }

    fn perform_node_event(&mut self, id: NodeId, event: Event) -> Result<(), String> {
        let (now, node) = (self.now(), self.get_node(id));
        match event {
            Event::LinkInput(sender, _) | Event::RemoteWrite { writer: sender, .. }
                if node.closed_links.contains(&sender) =>
            {
                Ok(())
            }
            Event::Input(input) | Event::LinkInput(_, input) => self.dispatch(id, input),
            Event::RemoteWrite { writer, region, offset, bytes } => match node.buffers.get(&region)
            {
                Some((allowed_writers, buffer)) => {
                    require!(
                        allowed_writers.contains(&writer),
                        "{writer:?} writes the buffer of {allowed_writers:?}"
                    );
                    buffer.write(offset, &bytes);
                    self.dispatch(id, Input::RemoteWrite(region, offset + bytes.len()))
                }
                None => Ok(()),
            },
            Event::FlushLink(peer) => {
                self.flush_link(id, peer);
                Ok(())
            }
            Event::Timer => {
                node.next_timer.take_if(|time| *time <= now);
                node.agent.handle_timeout(now);
                self.perform_outputs(id)
            }
            Event::NextCall(index) => {
                self.check_lease(id)?;
                self.make_next_call(index)
            }
            Event::Suspend(is_suspended) => self.suspend_node(id, is_suspended),
            Event::ClientMessage(index, init_count, message) => {
                self.deliver_to_rank(index, init_count, message)
            }
            Event::InvitationTimeout(index, step) => self.expire_invitation(index, step),
            Event::Kill(index) => self.kill_process(index),
            Event::Exit(index) => self.stop_lingering(index),
            Event::ReportBlocked(index) => self.report_blocked(index),
            Event::DeadlockCheck | Event::FromAgent(..) => Ok(()),
            Event::Resume | Event::Heartbeat(..) | Event::ChannelClosed(_) | Event::NextPhase => {
                Ok(())
            }
        }
    }

    pub(super) fn dispatch(&mut self, id: NodeId, input: Input) -> Result<(), String> {
        let (now, node) = (self.now(), self.get_node(id));
        if node.state == NodeState::Running {
            node.agent.handle_input(now, input);
        }
        self.perform_outputs(id)
    }

    pub(super) fn perform_outputs(&mut self, id: NodeId) -> Result<(), String> {
        while self.get_node(id).state == NodeState::Running
            && let Some(output) = self.get_node(id).agent.poll_output()
        {
            if !matches!(
                output,
                Output::SendToDetector(_)
                    | Output::SendToPeer(
                        _,
                        PeerMessage::Membership(
                            MembershipMessage::Heartbeat(_) | MembershipMessage::Echo { .. }
                        )
                    )
            ) {
                let (is_calling, scenario, node) =
                    (self.phase == Phase::Calling, self.scenario, self.get_node(id));
                let output_count = node.output_count;
                node.output_count += 1;
                let crash = scenario
                    .crashes
                    .iter()
                    .find(|crash| (crash.node, crash.output_count) == (id, output_count));
                if let Some(crash) = crash.filter(|_| is_calling) {
                    self.fail_node(id, crash.is_silent);
                    return Ok(());
                }
            }
            self.perform(id, output)?;
        }
        let root = Root::of(self.get_node(id).agent.store());
        if TaggedOffset::load(root.get_word(RootWord::BlockArray)).is_some() {
            self.count("block array");
        }
        let node = self.get_node(id);
        if let Some(time) = node.agent.poll_timeout()
            && node.next_timer.is_none_or(|scheduled| time < scheduled)
        {
            node.next_timer = Some(time);
            self.queue.schedule_at(time - self.epoch, (id, Event::Timer));
        }
        Ok(())
    }

    fn perform(&mut self, id: NodeId, output: Output) -> Result<(), String> {
        let (now, launcher, node) = (self.now(), self.scenario.launcher(), self.get_node(id));
        match output {
            Output::Respond(client, message) => {
                let index = node.process_indexes[usize::from(client)];
                self.send_to_rank(index, message);
            }
            Output::Notify { clients, message, .. } => {
                for client in clients {
                    self.send_to_rank(
                        self.nodes[id.0 as usize].process_indexes[usize::from(client)],
                        message.clone(),
                    );
                }
            }
            Output::SendToPeer(peer, message) => {
                self.record_commit(&message);
                self.send_to_peer(id, peer, message);
            }
            Output::SendToDetector(message) => {
                self.transmit(id, launcher, Event::Heartbeat(id, message), 0)
            }
            Output::RemovePeer(peer) => {
                node.closed_links.insert(peer);
                self.check_removed_peer(id, peer)?;
            }
            Output::RegisterBuffer { id: operation, writers, region } => {
                node.registration_count += 1;
                let buffer = RemoteBuffer {
                    id: RegionId(node.registration_count),
                    len: region.len(),
                    remote: None,
                };
                node.buffers.insert(buffer.id, (writers, region));
                node.agent.handle_input(now, Input::BufferRegistered(operation, buffer));
            }
            Output::DeregisterBuffer(region) => _ = node.buffers.remove(&region),
            Output::WriteRemote { peer, target, source, range, offset } => {
                let buffer = node
                    .buffers
                    .get(&source)
                    .ok_or("a write reads a deregistered buffer")?
                    .1
                    .clone();
                require!(offset + range.len() <= target.len, "a write overruns {target:?}");
                self.write_remote(id, peer, &buffer, range, target.id, offset);
            }
            Output::CollectPins => {
                let pins = node.stopped_readers.collect_pins(node.agent.store())?;
                node.agent.handle_input(now, Input::PinsCollected(pins));
                node.stopped_readers.stop_reader(node.agent.store(), node.output_count as usize);
                self.count("reclamation");
            }
            Output::Expire { jobs, .. } => {
                self.count("expiry");
                self.history.record_expiry(id, &jobs);
            }
            Output::SendToHost(AgentEvent::ProcExited { id, .. }) => self.handle_exit_report(id),
            Output::AwaitLinksDrained => node.agent.handle_input(now, Input::LinksDrained),
            Output::SendToHost(event @ (AgentEvent::Idle | AgentEvent::PendingCalls(_))) => {
                self.queue.schedule_after(
                    Duration::from_millis(1),
                    (launcher, Event::FromAgent(id, event)),
                );
            }
            Output::SendToHost(AgentEvent::Notice(text)) => {
                if text.starts_with("deadlock:") {
                    self.count("deadlock without a launcher");
                }
                require!(!text.starts_with("disconnected rank"), "{id:?} says: {text}");
            }
            Output::SendToHost(AgentEvent::LeaseValid(is_valid)) => {
                node.stopped_ranks.lacks_lease = !is_valid;
                self.count("lease lapse");
            }
            Output::DrainAndExit | Output::Exit(Ok(())) => {
                node.state = NodeState::ShutDown;
                self.count("shutdown");
            }
            Output::Exit(Err(AgentError::LeaseExpired(_))) if self.may_lose_live_nodes() => {
                self.count("lease expiry");
                let outage_end = self.network.find_outage_end(self.queue.now(), id, launcher, 0);
                self.fail_node(id, outage_end.is_some());
            }
            Output::Exit(Err(AgentError::QuorumLost)) if self.may_lose_quorum() => {
                self.count("lost quorum");
                self.fail_node(id, false);
            }
            Output::Exit(Err(AgentError::NodeLost(..))) if self.may_lose_live_nodes() => {
                self.count("abort for an unresponsive peer");
                self.fail_node(id, false);
            }
            Output::Exit(Err(AgentError::Evicted)) if self.excluded_nodes.contains(&id) => {
                self.count("exclusion by a decision");
                self.fail_node(id, false);
            }
            Output::Exit(Err(error)) => return Err(format!("{id:?} exits: {error}")),
            _ => {}
        }
        Ok(())
    }

    /// Stops a node and its ranks. What it has sent on each link may or may not still arrive.
    pub(super) fn fail_node(&mut self, id: NodeId, is_silent: bool) {
        self.get_node(id).state = NodeState::Failed;
        if !self.scenario.keep_going {
            self.phase = Phase::Aborted;
        }
        for index in self.get_node(id).process_indexes.clone() {
            self.deactivate(index);
        }
        for node in &mut self.nodes {
            node.closed_links.extend(self.rng.random_ratio(1, 3).then_some(id));
        }
        if !is_silent && !self.scenario.under_resource_manager {
            let delay = draw_duration(&mut self.rng, &[10, 1_000, 1_500_000]);
            self.queue.schedule_after(delay, (self.scenario.launcher(), Event::ChannelClosed(id)));
        }
    }

    fn send_to_peer(&mut self, id: NodeId, peer: NodeId, message: PeerMessage) {
        self.count(classify(&message));
        let is_lazy = message.is_lazy();
        let queued = self.get_node(id).lazy_messages.entry(peer).or_default();
        queued.push(message);
        if !is_lazy {
            self.flush_link(id, peer);
        } else if queued.len() == 1 {
            let delay = draw_duration(&mut self.rng, &[50, MAX_LAZY_MICROS]);
            self.queue.schedule_after(delay, (id, Event::FlushLink(peer)));
        }
    }

    fn flush_link(&mut self, id: NodeId, peer: NodeId) {
        for message in self.get_node(id).lazy_messages.remove(&peer).unwrap_or_default() {
            let size_bytes = frame::encoded_len(&message);
            let event = Event::LinkInput(id, Input::PeerMessage(id, message));
            self.transmit(id, peer, event, size_bytes);
        }
    }

    fn write_remote(
        &mut self,
        writer: NodeId,
        peer: NodeId,
        source: &Region,
        range: Range<usize>,
        region: RegionId,
        offset: usize,
    ) {
        self.flush_link(writer, peer);
        for (index, chunk) in source.read(range).chunks(WRITE_CHUNK_BYTES).enumerate() {
            let offset = offset + index * WRITE_CHUNK_BYTES;
            self.transmit(
                writer,
                peer,
                Event::RemoteWrite { writer, region, offset, bytes: chunk.to_vec() },
                chunk.len(),
            );
        }
    }

    /// Sends over a link, which reports an outage when it has delivered nothing for the node timeout.
    pub(super) fn transmit(
        &mut self,
        sender: NodeId,
        receiver: NodeId,
        event: Event,
        size_bytes: usize,
    ) {
        let now = self.queue.now();
        let Range { start, end: arrival } =
            self.network.transmit(&mut self.rng, now, sender, receiver, size_bytes);
        self.queue.schedule_at(arrival, (receiver, event));
        let report_time = start + NODE_TIMEOUT;
        if arrival > report_time + Duration::from_millis(10) && sender != self.scenario.launcher() {
            let link_down = Input::LinkDown(receiver, "a partition".into());
            for (time, input) in [(report_time, link_down), (arrival, Input::LinkUp(receiver))] {
                self.queue.schedule_at(time, (sender, Event::LinkInput(receiver, input)));
            }
        }
    }
}
