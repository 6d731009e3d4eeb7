//! The nodes that one process starts, directly or through other nodes.
//!
//! In a job that keeps going, a process adopts the children of a child that it loses: it logs in to
//! their hosts, where the new `wireup node` [reattaches](crate::node) the running node. The shape of the
//! tree follows from the list of nodes, so every process knows the children of each of its descendants.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, HashMap},
    rc::Rc,
};

use rustix::process::Pid;
use tokio::sync::mpsc::{self, UnboundedSender};
use wireup_types::NodeId;

use super::{
    child::ChildChannel,
    messages::{
        CommandEnvelope, EventEnvelope, EventSender, NodeCommand, NodeEvent, NodeSetup, NodeTarget,
        SharedConfig, StartMode,
    },
    process::ChannelProcess,
    replay::{DuplicateFilter, ReplayLog},
    step::start_step,
    tree_state::{Orphans, TreePhase, TreeState},
};
use crate::{
    node_errors::ChannelError, process::Reaper, remote::LaunchAgentKind,
    rlimit::reserve_more_descriptors,
};

const DESCRIPTORS_PER_CHANNEL: usize = 3;

/// The channels to this process's subtree. Each node's last event is one [`NodeEvent::Closed`].
pub struct LaunchTree {
    config: Rc<SharedConfig>,
    reaper: Reaper,
    /// This process is a node, so the launcher reaches its children through it.
    is_relay: bool,
    state: Rc<TreeState>,
    children: RefCell<Vec<ChildChannel>>,
    /// Only the launcher numbers commands and filters events.
    last_serial: Cell<u64>,
    event_filters: RefCell<HashMap<NodeId, DuplicateFilter>>,
}

/// Splits `targets` into subtrees, each of which starts with its root.
fn split_subtrees(targets: &[NodeTarget], fanout: usize) -> impl Iterator<Item = &[NodeTarget]> {
    targets.chunks(targets.len().div_ceil(fanout).max(1))
}

impl LaunchTree {
    /// How many more descriptors are open while a channel starts.
    pub const SPAWN_DESCRIPTORS: usize = 5;

    /// Returns the maximum number of descriptors that the channels to `targets` use.
    pub fn count_descriptors(targets: &[NodeTarget], fanout: usize) -> usize {
        let local_count = targets.iter().filter(|target| target.login.is_none()).count();
        DESCRIPTORS_PER_CHANNEL * (local_count + fanout.min(targets.len() - local_count))
    }

    /// Starts the launcher's `targets` concurrently. Their events are sent to `events`.
    /// `local_process` has been started for the first target on this machine.
    pub async fn start_root(
        config: &Rc<SharedConfig>,
        targets: &[NodeTarget],
        local_process: Option<ChannelProcess>,
        reaper: &Reaper,
        events: &UnboundedSender<EventEnvelope>,
    ) -> Rc<Self> {
        let (mut remote, local): (Vec<_>, Vec<_>) =
            targets.iter().cloned().partition(|target| target.login.is_some());
        let is_slurm = config.launch_agent.kind == LaunchAgentKind::Srun;
        let step_targets = if is_slurm { std::mem::take(&mut remote) } else { Vec::new() };
        let tree = Self::new(config, &remote, reaper, false);
        // A process that is already running must be watched before anything is awaited.
        let (running, local) = local.split_at(usize::from(local_process.is_some()));
        let remote = split_subtrees(&remote, config.fanout);
        let subtrees = running.chunks(1).chain(remote).chain(local.chunks(1));
        tree.start_subtrees(subtrees, local_process, events).await;
        if !step_targets.is_empty() {
            match start_step(config, &step_targets, reaper, events, &tree.state) {
                Ok(channels) => tree.children.borrow_mut().extend(channels),
                Err(error) => {
                    let nodes = step_targets.iter().map(|target| target.node);
                    report_closure(nodes, &error.into(), events);
                }
            }
        }
        tree
    }

    /// Like [`start_root`](Self::start_root), for the descendants of the node that has got `setup`.
    pub async fn start_relay(
        setup: &NodeSetup,
        reaper: &Reaper,
        events: &UnboundedSender<EventEnvelope>,
    ) -> Rc<Self> {
        let tree = Self::new(&setup.config, &setup.descendants, reaper, true);
        let subtrees = split_subtrees(&setup.descendants, setup.config.fanout);
        tree.start_subtrees(subtrees, None, events).await;
        tree
    }

    fn new(
        config: &Rc<SharedConfig>,
        remote_targets: &[NodeTarget],
        reaper: &Reaper,
        is_relay: bool,
    ) -> Rc<Self> {
        let subtrees = split_subtrees(remote_targets, config.fanout).filter(|_| config.keep_going);
        let relayed_nodes: BTreeSet<_> =
            subtrees.flat_map(|subtree| &subtree[1..]).map(|target| target.node).collect();
        let (orphans, mut orphan_queue) = mpsc::unbounded_channel();
        let phase = if config.keep_going { TreePhase::Adopting } else { TreePhase::Fixed };
        let tree = Rc::new(Self {
            config: config.clone(),
            reaper: reaper.clone(),
            is_relay,
            state: Rc::new(TreeState {
                command_log: RefCell::new(ReplayLog::new(relayed_nodes.iter().copied())),
                unseen_nodes: RefCell::new(relayed_nodes),
                first_login: Cell::new(None),
                phase: Cell::new(phase),
                orphans,
            }),
            children: RefCell::default(),
            last_serial: Cell::new(0),
            event_filters: RefCell::default(),
        });
        if remote_targets.len() > config.fanout {
            let tree = tree.clone();
            tokio::task::spawn_local(async move {
                while let Some(orphans) = orphan_queue.recv().await {
                    tree.handle_orphans(&orphans);
                }
            });
        }
        tree
    }

    async fn start_subtrees(
        &self,
        subtrees: impl Iterator<Item = &[NodeTarget]>,
        mut first_process: Option<ChannelProcess>,
        events: &UnboundedSender<EventEnvelope>,
    ) {
        for subtree in subtrees {
            let nodes = subtree.iter().map(|target| target.node).collect();
            self.start_child(subtree, nodes, StartMode::Start, first_process.take(), events);
            // Lets the children that have already started receive their setup.
            tokio::task::yield_now().await;
        }
    }

    fn start_child(
        &self,
        subtree: &[NodeTarget],
        open_nodes: BTreeSet<NodeId>,
        mode: StartMode,
        process: Option<ChannelProcess>,
        queue: &UnboundedSender<EventEnvelope>,
    ) {
        let setup = NodeSetup {
            config: self.config.clone(),
            target: subtree[0].clone(),
            descendants: subtree[1..].to_vec(),
            is_relayed: self.is_relay,
            mode,
        };
        let events = EventSender { node: subtree[0].node, queue: queue.clone() };
        let process = process.map_or_else(|| ChannelProcess::spawn(&setup), Ok);
        match process.and_then(|process| {
            let (open_nodes, state) = (open_nodes.clone(), self.state.clone());
            ChildChannel::start(process, setup, open_nodes, &self.reaper, events, state)
        }) {
            Ok(child) => {
                let log = self.state.command_log.borrow();
                log.iter().for_each(|envelope| child.route_command(envelope));
                self.children.borrow_mut().push(child);
            }
            Err(error) => self.close_nodes(&open_nodes, &error.into(), queue),
        }
    }

    fn handle_orphans(&self, orphans: &Orphans) {
        match self.state.phase.get() {
            TreePhase::Adopting => self.adopt_subtrees(&orphans.descendants, orphans),
            TreePhase::Fixed => {
                self.close_nodes(&orphans.open_nodes, &ChannelError::ParentLost, &orphans.events);
            }
            TreePhase::Released => {}
        }
    }

    fn adopt_subtrees(&self, descendants: &[NodeTarget], orphans: &Orphans) {
        reserve_more_descriptors(Self::count_descriptors(descendants, self.config.fanout));
        for subtree in split_subtrees(descendants, self.config.fanout) {
            if orphans.open_nodes.contains(&subtree[0].node) {
                tracing::info!(
                    node = subtree[0].node.0,
                    "adopting a node whose parent is unavailable"
                );
                let mode = match self.state.unseen_nodes.borrow().contains(&subtree[0].node) {
                    true => StartMode::ReattachOrStart,
                    false => StartMode::Reattach,
                };
                let nodes = subtree.iter().map(|target| target.node);
                let open_nodes = nodes.filter(|node| orphans.open_nodes.contains(node)).collect();
                self.start_child(subtree, open_nodes, mode, None, &orphans.events);
            } else {
                self.adopt_subtrees(&subtree[1..], orphans);
            }
        }
    }

    fn close_nodes(
        &self,
        nodes: &BTreeSet<NodeId>,
        error: &ChannelError,
        events: &UnboundedSender<EventEnvelope>,
    ) {
        nodes.iter().for_each(|&node| self.state.command_log.borrow_mut().remove_node(node));
        report_closure(nodes.iter().copied(), error, events);
    }

    /// Numbers a command of the launcher, and routes it.
    pub fn send_command(&self, mut envelope: CommandEnvelope) {
        self.last_serial.update(|serial| serial + 1);
        envelope.serial = Some(self.last_serial.get());
        self.route_command(&Rc::new(envelope));
    }

    /// Sends `envelope` to each child through which a recipient is reached.
    pub fn route_command(&self, envelope: &Rc<CommandEnvelope>) {
        if let (None, NodeCommand::Finish(_) | NodeCommand::Disconnect) =
            (envelope.to, &envelope.command)
            && self.state.phase.get() == TreePhase::Adopting
        {
            self.state.phase.set(TreePhase::Fixed);
        }
        if let Some(serial) = envelope.serial {
            self.state.command_log.borrow_mut().push(envelope.to, serial, || envelope.clone());
        }
        self.children.borrow().iter().for_each(|child| child.route_command(envelope));
    }

    /// Returns whether the launcher has yet to handle the event in `envelope`.
    pub fn accept_event(&self, envelope: &EventEnvelope) -> bool {
        let Some((origin, serial)) = envelope.serial else { return true };
        let mut filters = self.event_filters.borrow_mut();
        let filter = filters.entry(origin).or_default();
        let is_new = filter.accept(serial);
        if let Some(serial) = filter.poll_ack() {
            let ack = CommandEnvelope::new(Some(origin), NodeCommand::AckEvents(serial));
            self.route_command(&Rc::new(ack));
        }
        is_new
    }

    /// Closes every channel, and makes the nodes kill their ranks and exit.
    pub fn disconnect_all(&self) {
        self.route_command(&Rc::new(CommandEnvelope::new(None, NodeCommand::Disconnect)));
    }

    /// Closes every channel, for a node that is lost. In a job that keeps going, its children then
    /// wait to be adopted.
    pub fn release_children(&self) {
        if self.state.phase.get() == TreePhase::Fixed {
            return self.disconnect_all();
        }
        self.state.phase.set(TreePhase::Released);
        self.children.borrow().iter().for_each(ChildChannel::close);
    }

    /// Returns the processes that carry the channels.
    pub fn list_pids(&self) -> Vec<Pid> {
        self.children.borrow().iter().filter_map(ChildChannel::pid).collect()
    }
}

fn report_closure(
    nodes: impl Iterator<Item = NodeId>,
    error: &ChannelError,
    queue: &UnboundedSender<EventEnvelope>,
) {
    for node in nodes {
        EventSender { node, queue: queue.clone() }.send(NodeEvent::Closed(error.clone()));
    }
}
