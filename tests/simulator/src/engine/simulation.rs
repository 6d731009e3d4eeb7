//! Runs a scenario: a virtual clock, ordered links, and a driver for each node's engine.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashMap;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use wireup_collectives::{
    Block, BulkLayout, BulkMessage, Engine, EngineTypes, Flood, MergedVotes, Message, OperationId,
    Outcome, Output,
};
use wireup_types::NodeId;

use super::{Call, Scenario};

/// How long a node waits before it announces an operation, and a lazy message before it is sent alone.
const LONG_DELAY: u64 = 60_000_000_000;

/// The size of a frame's header on a link, and the most bytes that follow one header.
const FRAME_HEADER_BYTES: usize = 24;
const MAX_FRAME_PAYLOAD_BYTES: usize = 60 << 10;
/// How much longer the encoding of a real buffer with its remote key is than that of a simulated one.
const REMOTE_KEY_BYTES: usize = 20;

/// One round of one of the scenario's operations.
pub(crate) type Round = (usize, u32);

/// The types that the engine carries in this simulation.
#[derive(Debug)]
pub struct SimTypes;

impl EngineTypes for SimTypes {
    /// The voter, the round that it means, and whether a timeout forced the vote.
    type Annotation = (NodeId, u32, bool);
    type Signature = Round;
    /// With the number of the region in that round.
    type RemoteBuffer = (Round, u32);

    fn requires_uniformity(&(_, round, _): &Self::Annotation) -> bool {
        round % 2 == 1
    }
}

/// What a node held when a round ended.
#[derive(Debug)]
pub struct Completion {
    pub(crate) outcome: Outcome<<SimTypes as EngineTypes>::Annotation>,
    pub(crate) region: Option<Region>,
}

/// Models a receive buffer: which part of which node's block lies where.
#[derive(Debug, Default)]
pub(crate) struct Region {
    pub len: usize,
    /// The ranges that are filled. No two of them touch.
    filled: Vec<Range<usize>>,
    /// The owner of the block at each offset.
    pub starts: BTreeMap<usize, NodeId>,
}

impl Region {
    pub fn is_filled(&self, range: Range<usize>) -> bool {
        self.filled.iter().any(|filled| filled.start <= range.start && range.end <= filled.end)
    }

    /// Returns false if `range` is out of bounds, or if a part of it is filled already.
    fn fill(&mut self, range: Range<usize>) -> bool {
        let is_outside =
            |filled: &Range<usize>| filled.end <= range.start || range.end <= filled.start;
        let is_valid = range.end <= self.len && self.filled.iter().all(is_outside);
        let touching = self
            .filled
            .extract_if(.., |filled| filled.end == range.start || filled.start == range.end);
        let merged = touching.fold(range.clone(), |a, b| a.start.min(b.start)..a.end.max(b.end));
        self.filled.push(merged);
        is_valid
    }
}

/// The CPU times that a node spends, in nanoseconds, in addition to the network's overhead.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuCosts {
    /// For each event that it handles and each output that it performs.
    pub step: u64,
    /// For encoding its block.
    pub vote: u64,
    /// For publishing the other nodes' blocks.
    pub completion: u64,
    /// For publishing them if they are padded to one size.
    pub array_completion: u64,
}

/// The result of a run.
#[derive(Debug, Default)]
pub struct RunReport {
    /// Messages sent, other than lazy ones.
    pub messages: u64,
    /// Bytes of data sent.
    pub bytes: u64,
    /// All bytes of those messages, with their encoding and frame headers.
    pub encoded_bytes: u64,
    /// The real time that all engines took, in a run without history.
    pub engine_time: Duration,
    /// The most peers that one node sent to.
    pub max_links: usize,
    /// When the last outcome was in.
    pub elapsed: u64,
    /// How many steps each node took.
    pub steps: Vec<u32>,
    pub(crate) crashed: Vec<bool>,
    pub(crate) retained: Vec<usize>,
    pub(crate) opened: Vec<(Round, NodeId)>,
    pub(crate) completions: BTreeMap<Round, BTreeMap<NodeId, Completion>>,
}

#[derive(Debug)]
enum Event {
    FirstCall(Round),
    LastCall(Round),
    Timer(Round, Flood),
    Flush(NodeId),
    Message(NodeId, Message<SimTypes>),
    Chunk {
        from: NodeId,
        buffer: (Round, u32),
        offset: usize,
        len: usize,
        starts: Vec<(usize, NodeId)>,
    },
    Loss(NodeId),
}

#[derive(Debug, Default)]
struct Progress {
    round: u32,
    open: bool,
    voted: bool,
    regions: u32,
    region: Option<Region>,
}

#[derive(Debug)]
struct SimulatedNode {
    engine: Engine<SimTypes>,
    progress: Vec<Progress>,
    busy_until: u64,
    links: HashMap<NodeId, Link>,
}

#[derive(Debug, Default)]
struct Link {
    last_arrival: u64,
    lazy: Vec<Message<SimTypes>>,
}

/// A scenario in progress.
#[derive(Debug)]
pub struct Simulation<'a> {
    scenario: &'a Scenario,
    rng: SmallRng,
    now: u64,
    scheduled: u64,
    events: BTreeMap<(u64, u64), (NodeId, Event)>,
    hosts: Vec<SimulatedNode>,
    /// Blocks are slices of this, told apart by their length.
    zeros: Bytes,
    /// Whether to gather what the checks need, which grows with the square of the nodes.
    records_history: bool,
    costs: CpuCosts,
    run: RunReport,
}

fn make_id(operation: usize) -> OperationId {
    OperationId((operation as u128).to_le_bytes())
}

fn get_operation_index(key: OperationId) -> usize {
    u128::from_le_bytes(key.0) as usize
}

impl<'a> Simulation<'a> {
    /// Creates the simulation at time zero.
    pub fn new(scenario: &'a Scenario) -> Self {
        let host = |node| SimulatedNode {
            engine: Engine::new(NodeId(node), scenario.algorithm),
            progress: scenario.operations.iter().map(|_| Progress::default()).collect(),
            busy_until: 0,
            links: HashMap::default(),
        };
        let sizes =
            scenario.operations.iter().flat_map(|operation| &operation.calls).map(Call::size);
        let nodes = scenario.nodes as usize;
        Self {
            scenario,
            rng: SmallRng::seed_from_u64(!scenario.seed),
            now: 0,
            scheduled: 0,
            events: BTreeMap::new(),
            hosts: (0..scenario.nodes).map(host).collect(),
            zeros: vec![0; sizes.max().unwrap_or(0)].into(),
            records_history: true,
            costs: CpuCosts::default(),
            run: RunReport {
                steps: vec![0; nodes],
                crashed: vec![false; nodes],
                ..RunReport::default()
            },
        }
    }

    /// Keeps only the totals of the run, which then cannot be checked, and charges `costs`.
    pub fn without_history(self, costs: CpuCosts) -> Self {
        Self { records_history: false, costs, ..self }
    }

    /// Runs until nothing is left to happen.
    pub fn run(mut self) -> Result<RunReport, String> {
        for (index, operation) in self.scenario.operations.iter().enumerate() {
            for &node in operation.team.nodes() {
                self.start_round(node, (index, 0));
            }
        }
        while let Some(((time, _), (node, event))) = self.events.pop_first() {
            self.now = time;
            if self.count_step(node) {
                self.handle_event(node, event)?;
                while let Some(output) = self.call_engine(node, Engine::poll_output) {
                    if !self.count_step(node) {
                        break;
                    }
                    self.perform(node, output)?;
                }
            }
        }
        self.run.retained = self.hosts.iter().map(|host| host.engine.retained_count()).collect();
        self.run.max_links = self.hosts.iter().map(|host| host.links.len()).max().unwrap_or(0);
        Ok(self.run)
    }

    fn host(&mut self, node: NodeId) -> &mut SimulatedNode {
        &mut self.hosts[node.0 as usize]
    }

    fn call_engine<R>(&mut self, node: NodeId, call: impl FnOnce(&mut Engine<SimTypes>) -> R) -> R {
        let start = (!self.records_history).then(Instant::now);
        let result = call(&mut self.host(node).engine);
        self.run.engine_time += start.map_or(Duration::ZERO, |start| start.elapsed());
        result
    }

    fn schedule(&mut self, time: u64, node: NodeId, event: Event) {
        self.scheduled += 1;
        self.events.insert((time, self.scheduled), (node, event));
    }

    /// Counts a step of `node`, unless it has crashed or does so now.
    fn count_step(&mut self, node: NodeId) -> bool {
        let index = node.0 as usize;
        if !self.run.crashed[index]
            && self.scenario.crashes.contains(&(node, self.run.steps[index]))
        {
            self.run.crashed[index] = true;
            for other in (0..self.scenario.nodes).map(NodeId) {
                let time = self.now + self.rng.random_range(0..=self.scenario.detection_delay);
                self.schedule(time, other, Event::Loss(node));
            }
        }
        let host = &mut self.hosts[index];
        host.busy_until = host.busy_until.max(self.now) + self.costs.step;
        self.run.steps[index] += u32::from(!self.run.crashed[index]);
        !self.run.crashed[index]
    }

    fn start_round(&mut self, node: NodeId, round: Round) {
        let operation = &self.scenario.operations[round.0];
        if let Call::Arrives { delay, skew, deadline, .. } = operation.call(node)
            && round.1 < operation.rounds
        {
            let first = self.now + delay;
            self.schedule(first, node, Event::FirstCall(round));
            self.schedule(first + skew, node, Event::LastCall(round));
            self.schedule(first + LONG_DELAY, node, Event::Timer(round, Flood::Announce));
            if let Some(deadline) = deadline {
                self.schedule(first + deadline, node, Event::Timer(round, Flood::Timeout));
            }
        }
    }

    fn handle_event(&mut self, node: NodeId, event: Event) -> Result<(), String> {
        let (now, overhead) = (self.now, self.scenario.network.overhead);
        let host = self.host(node);
        let busy = if matches!(&event, Event::Message(_, m) if m.is_lazy()) { 0 } else { overhead };
        host.busy_until = host.busy_until.max(now) + busy;
        match event {
            Event::FirstCall(round) | Event::LastCall(round) | Event::Timer(round, _)
                if host.progress[round.0].round != round.1 => {}
            Event::FirstCall(round) => self.open(node, round),
            Event::LastCall(round) => self.vote(node, round, false),
            Event::Timer(round, flood) => self.flood(node, round, flood),
            Event::Flush(to) => self.flush(node, to, None),
            Event::Message(from, message) => {
                self.call_engine(node, |engine| engine.handle_message(from, message));
            }
            Event::Loss(lost) => host.engine.handle_node_loss(lost),
            Event::Chunk { from, buffer: (round, number), offset, len, starts } => {
                let progress = &mut host.progress[round.0];
                let is_current = (progress.round, progress.regions) == (round.1, number);
                if let Some(region) = progress.region.as_mut().filter(|_| is_current) {
                    if !region.fill(offset..offset + len) {
                        return Err(format!(
                            "{from:?} wrote {len} bytes at {offset} of {region:?}"
                        ));
                    }
                    region.starts.extend(starts);
                    let id = make_id(round.0);
                    self.call_engine(node, |engine| engine.handle_remote_write(id, offset + len));
                }
            }
        }
        Ok(())
    }

    fn perform(&mut self, node: NodeId, output: Output<SimTypes>) -> Result<(), String> {
        match output {
            Output::Send(to, message) if message.is_lazy() => {
                let lazy = &mut self.host(node).links.entry(to).or_default().lazy;
                lazy.push(message);
                if lazy.len() == 1 {
                    let wait = self.rng.random_range(0..=self.scenario.network.jitter * 4);
                    let wait = if self.scenario.network.jitter == 0 { LONG_DELAY } else { wait };
                    self.schedule(self.now + wait, node, Event::Flush(to));
                }
            }
            Output::Send(to, message) => {
                let size = match &message {
                    Message::Votes(_, votes) | Message::Decision(_, votes) => {
                        count_inline_bytes(votes)
                    }
                    _ => 0,
                };
                let has_key = matches!(message, Message::Bulk(.., BulkMessage::ClearToSend(..)));
                let encoded_bytes = postcard::serialized_size(&message)
                    .map_err(|error| error.to_string())?
                    + usize::from(has_key) * REMOTE_KEY_BYTES;
                self.run.bytes += size as u64;
                self.flush(node, to, Some((encoded_bytes, Event::Message(node, message))));
            }
            Output::Flood(_, flood, round) => {
                let current = self.host(node).progress[round.0].round;
                if current != round.1 {
                    return Err(format!("{node:?}, in round {current}, got a flood for {round:?}"));
                }
                self.flood(node, round, flood);
            }
            Output::AllocateBuffer { id: key, len, local_len, .. } => {
                let (index, mut region) =
                    (get_operation_index(key), Region { len, ..Region::default() });
                if let Some(Block::Bulk(_)) = self.create_block(node, index) {
                    region.fill(0..local_len);
                    region.starts.extend(self.records_history.then_some((0, node)));
                }
                let host = self.host(node);
                let progress = &mut host.progress[index];
                progress.region = Some(region);
                progress.regions += 1;
                host.engine
                    .handle_buffer_allocated(key, ((index, progress.round), progress.regions));
            }
            Output::WriteRemote { id: key, to, buffer, range, offset } => {
                for start in range.clone().step_by(self.scenario.network.chunk_bytes) {
                    let len = self.scenario.network.chunk_bytes.min(range.end - start);
                    let region = self.host(node).progress[get_operation_index(key)].region.as_ref();
                    let region = region.filter(|region| region.is_filled(range.clone()));
                    let blocks = &region.ok_or("a node forwarded what it did not have")?.starts;
                    let to_target = |position: usize| position - range.start + offset;
                    let blocks = blocks.range(start..start + len);
                    let starts = blocks.map(|(&start, &owner)| (to_target(start), owner)).collect();
                    let chunk_bytes =
                        Event::Chunk { from: node, buffer, offset: to_target(start), len, starts };
                    self.run.bytes += len as u64;
                    self.flush(node, to, Some((len, chunk_bytes)));
                }
            }
            Output::Done(key, outcome) => {
                let (host, index) = (self.host(node), get_operation_index(key));
                let next =
                    Progress { round: host.progress[index].round + 1, ..Progress::default() };
                let Progress { round, region, .. } =
                    std::mem::replace(&mut host.progress[index], next);
                let publish = match outcome.bulk_layout {
                    Some(BulkLayout::Padded(_)) => self.costs.array_completion,
                    _ => self.costs.completion,
                };
                self.run.elapsed = self.run.elapsed.max(self.now + publish);
                if self.records_history {
                    self.run.completions.entry((index, round)).or_default().insert(
                        node,
                        Completion { region: outcome.bulk_layout.and(region), outcome },
                    );
                }
                self.start_round(node, (index, round + 1));
            }
            Output::NodeLost(_) => {}
        }
        Ok(())
    }

    fn open(&mut self, node: NodeId, round: Round) {
        let team = self.scenario.operations[round.0].team.clone();
        let host = self.host(node);
        if !std::mem::replace(&mut host.progress[round.0].open, true) {
            host.engine.open(make_id(round.0), team, round);
            self.run.opened.push((round, node));
        }
    }

    fn create_block(&self, node: NodeId, operation_index: usize) -> Option<Block> {
        let operation = &self.scenario.operations[operation_index];
        let max_inline_bytes = self.hosts[node.0 as usize].engine.max_inline_bytes(&operation.team);
        match operation.call(node).size() {
            0 => None,
            size if size <= max_inline_bytes => Some(Block::Inline(self.zeros.slice(..size))),
            size => Some(Block::Bulk(size)),
        }
    }

    fn vote(&mut self, node: NodeId, round: Round, is_late: bool) {
        let (block, cost) = (self.create_block(node, round.0), self.costs.vote);
        let annotations = self.records_history.then_some((node, round.1, is_late));
        let host = self.host(node);
        if !std::mem::replace(&mut host.progress[round.0].voted, true) {
            host.busy_until += cost;
            let (id, annotations) = (make_id(round.0), annotations.into_iter().collect());
            self.call_engine(node, |engine| engine.vote(id, annotations, block));
        }
    }

    fn flood(&mut self, node: NodeId, round: Round, flood: Flood) {
        self.open(node, round);
        self.host(node).engine.flood(make_id(round.0), flood);
        if matches!(self.scenario.operations[round.0].call(node), Call::Empty) {
            self.vote(node, round, false);
        } else if flood == Flood::Timeout {
            self.vote(node, round, true);
        }
    }

    /// Sends the lazy messages that wait for `to`, and then `urgent`, which has a size.
    fn flush(&mut self, from: NodeId, to: NodeId, urgent: Option<(usize, Event)>) {
        let network = self.scenario.network;
        let jitter = self.rng.random_range(0..=network.jitter);
        let host = &mut self.hosts[from.0 as usize];
        if let Some((size, _)) = urgent {
            let size = size + size.div_ceil(MAX_FRAME_PAYLOAD_BYTES) * FRAME_HEADER_BYTES;
            self.run.messages += 1;
            self.run.encoded_bytes += size as u64;
            host.busy_until +=
                network.overhead + size as u64 * 1_000 / network.bytes_per_microsecond;
        }
        let link = host.links.entry(to).or_default();
        link.last_arrival = link.last_arrival.max(host.busy_until + network.latency + jitter);
        let (arrival, lazy) = (link.last_arrival, std::mem::take(&mut link.lazy));
        let lazy = lazy.into_iter().map(|message| Event::Message(from, message));
        for event in lazy.chain(urgent.map(|(_, event)| event)) {
            self.schedule(arrival, to, event);
        }
    }
}

impl Call {
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Arrives { size, .. } => *size,
            Self::Empty => 0,
        }
    }
}

fn count_inline_bytes<Note>(votes: &MergedVotes<Note>) -> usize {
    votes.blocks.iter().flat_map(|(_, data)| data).map(Bytes::len).sum()
}
