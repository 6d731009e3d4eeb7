//! The task that moves commands and events between a node's launch channel, its daemon and its subtree.

use std::{io, mem, os::fd::OwnedFd, rc::Rc};

use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    select,
    sync::{Semaphore, mpsc, watch},
    time::{Duration, timeout},
};
use wireup_protocol::frame;
use wireup_types::NodeId;

use super::{iof::OutputForwarder, reattach::ReattachListener};
use crate::{
    channel::{
        CommandEnvelope, DuplicateFilter, EventEnvelope, FrameReader, LaunchTree, NodeCommand,
        NodeEvent, NodeSetup, ReplayLog,
    },
    pipe::{to_async_reader, to_async_writer},
};

/// Events are encoded until this many bytes wait to be written.
const MAX_UNSENT_BYTES: usize = 256 << 10;

/// The node's end of one launch channel.
pub struct Channel {
    /// `None` after end of file.
    commands: Option<FrameReader<pipe::Receiver>>,
    output: pipe::Sender,
    unsent: Vec<u8>,
}

impl Channel {
    pub fn open(input: OwnedFd, output: OwnedFd) -> io::Result<Self> {
        let commands = Some(FrameReader::new(to_async_reader(input)?));
        Ok(Self { commands, output: to_async_writer(output)?, unsent: Vec::new() })
    }

    /// Closes a channel that has been replaced. Its other end, which may only be stalled, would
    /// otherwise count `node` as lost, and adopt the children of `node`.
    fn detach(mut self, node: NodeId) {
        frame::encode(&EventEnvelope::new(node, NodeEvent::Detached), &mut self.unsent);
        tokio::task::spawn_local(async move {
            let _ = self.output.write_all(&self.unsent).await;
            drop(self);
        });
    }
}

/// What the relay passes to the node daemon.
pub enum UplinkInput {
    Command(Rc<CommandEnvelope>),
    /// The node has lost its parent and waits to be adopted (false), or has been adopted (true).
    Attached(bool),
}

/// The state of a node that [may be adopted](NodeSetup::may_be_adopted).
pub struct Adoption {
    listener: ReattachListener,
    timeout: Duration,
    has_descendants: bool,
    /// The frames of the events of this node and its descendants.
    event_log: ReplayLog<Box<[u8]>>,
    last_serial: u64,
    command_filter: DuplicateFilter,
}

impl Adoption {
    pub fn new(setup: &NodeSetup) -> io::Result<Self> {
        let nodes = setup.descendants.iter().chain([&setup.target]).map(|target| target.node);
        Ok(Self {
            listener: ReattachListener::bind(setup)?,
            timeout: setup.config.launch_timeout,
            has_descendants: !setup.descendants.is_empty(),
            event_log: ReplayLog::new(nodes),
            last_serial: 0,
            command_filter: DuplicateFilter::default(),
        })
    }

    /// Waits for a new channel, forever if there is no `adoption`. This is cancel safe.
    async fn accept_channel(adoption: Option<&Self>, node: NodeId) -> io::Result<Channel> {
        let Some(adoption) = adoption else { return std::future::pending().await };
        let socket = OwnedFd::from(adoption.listener.accept().await?);
        let mut channel = Channel::open(socket.try_clone()?, socket)?;
        let event = NodeEvent::Reattached { has_descendants: adoption.has_descendants };
        frame::encode(&EventEnvelope::new(node, event), &mut channel.unsent);
        adoption.event_log.iter().for_each(|frame| channel.unsent.extend_from_slice(frame));
        Ok(channel)
    }
}

/// Credits and pings are handled here, so that output still flows and the node still responds after
/// the daemon has stopped handling commands.
pub struct Relay {
    pub node: NodeId,
    pub channel: Channel,
    /// `None` if the node ends with its channel.
    pub adoption: Option<Adoption>,
    pub subtree: Rc<LaunchTree>,
    pub output_credits: Rc<Semaphore>,
    /// `None` once the channel has closed and will not be replaced.
    pub daemon: Option<mpsc::UnboundedSender<UplinkInput>>,
    /// Becomes true when the node has failed, and so must not be adopted.
    pub has_failed: watch::Receiver<bool>,
}

impl Relay {
    /// Runs until every sender of `events` has been dropped, and the events are written.
    pub async fn run(mut self, mut events: mpsc::UnboundedReceiver<EventEnvelope>) {
        let mut are_events_open = true;
        while are_events_open || !self.channel.unsent.is_empty() {
            let Channel { commands, output, unsent } = &mut self.channel;
            select! {
                biased;
                _ = output.writable(), if !unsent.is_empty() => match output.try_write(unsent) {
                    Ok(count) => drop(unsent.drain(..count)),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    // The input ends too.
                    Err(_) => unsent.clear(),
                },
                command = async { commands.as_mut()?.read_message().await.ok()? }, if commands.is_some() => {
                    match command {
                        Some(envelope) => self.handle_command(Rc::new(envelope)),
                        None => self.wait_for_adoption().await,
                    }
                }
                // The parent may have failed without closing the channel.
                channel = Adoption::accept_channel(self.adoption.as_ref(), self.node) => {
                    match channel {
                        Ok(channel) => mem::replace(&mut self.channel, channel).detach(self.node),
                        Err(_) => self.adoption = None,
                    }
                }
                event = events.recv(), if are_events_open && unsent.len() < MAX_UNSENT_BYTES => {
                    are_events_open = event.is_some();
                    event.into_iter().for_each(|envelope| self.queue_event(envelope));
                    while self.channel.unsent.len() < MAX_UNSENT_BYTES
                        && let Ok(envelope) = events.try_recv()
                    {
                        self.queue_event(envelope);
                    }
                }
            }
        }
    }

    async fn wait_for_adoption(&mut self) {
        if let Some(adoption) = &self.adoption {
            self.notify_daemon(UplinkInput::Attached(false));
            let accept = Adoption::accept_channel(Some(adoption), self.node);
            let channel = select! {
                result = timeout(adoption.timeout, accept) => {
                    // The launcher has exited, so the descendants need not wait as long again.
                    result.inspect_err(|_| self.subtree.disconnect_all()).ok().and_then(Result::ok)
                }
                _ = self.has_failed.wait_for(|&has_failed| has_failed) => None,
            };
            if let Some(channel) = channel {
                self.channel = channel;
                return self.notify_daemon(UplinkInput::Attached(true));
            }
        }
        self.close_input();
    }

    fn close_input(&mut self) {
        (self.channel.commands, self.adoption, self.daemon) = (None, None, None);
        self.output_credits.close();
    }

    fn notify_daemon(&self, input: UplinkInput) {
        let _ = self.daemon.as_ref().map(|daemon| daemon.send(input));
    }

    fn queue_event(&mut self, mut envelope: EventEnvelope) {
        let unsent = &mut self.channel.unsent;
        let start = unsent.len();
        let is_ack = matches!(envelope.event, NodeEvent::AckCommands(_));
        let Some(adoption) = self.adoption.as_mut().filter(|_| !is_ack) else {
            return frame::encode(&envelope, unsent);
        };
        let (origin, serial) = *envelope.serial.get_or_insert_with(|| {
            adoption.last_serial += 1;
            (self.node, adoption.last_serial)
        });
        frame::encode(&envelope, unsent);
        adoption.event_log.push(Some(origin), serial, || unsent[start..].into());
    }

    /// Sends an event that is never replayed.
    fn send_response(&mut self, event: NodeEvent) {
        frame::encode(&EventEnvelope::new(self.node, event), &mut self.channel.unsent);
    }

    fn handle_command(&mut self, envelope: Rc<CommandEnvelope>) {
        self.subtree.route_command(&envelope);
        if let Some(adoption) = &mut self.adoption {
            if let (Some(origin), NodeCommand::AckEvents(serial)) = (envelope.to, &envelope.command)
            {
                adoption.event_log.acknowledge(origin, *serial);
            }
            if let Some(serial) = envelope.serial.filter(|_| envelope.is_for(self.node)) {
                let is_new = adoption.command_filter.accept(serial);
                if let Some(serial) = adoption.command_filter.poll_ack() {
                    self.send_response(NodeEvent::AckCommands(serial));
                }
                if !is_new {
                    return;
                }
            }
        }
        match envelope.command {
            _ if !envelope.is_for(self.node) => {}
            NodeCommand::Credit(byte_count) => {
                self.output_credits.add_permits(OutputForwarder::count_credits(byte_count));
            }
            NodeCommand::Ping => self.send_response(NodeEvent::Pong),
            NodeCommand::Disconnect => self.close_input(),
            NodeCommand::Finish(_) => {
                // No node is adopted after this command.
                self.adoption = None;
                self.notify_daemon(UplinkInput::Command(envelope));
            }
            _ => self.notify_daemon(UplinkInput::Command(envelope)),
        }
    }
}
