//! The shared-memory pipes through which ranks and their agent exchange messages.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering,
};

use bytes::Bytes;
use wireup_agent_core::{ClientFault, ClientId, Input, is_request_length_valid};
use wireup_protocol::{
    client::{AgentMessage, ChannelInit, ClientInit, ClientRequest},
    frame,
    segments::{ClientSegment, NodeSegment, POLLED_CLIENT_COUNT},
};
use wireup_shm::{PipeReader, PipeWriter, Shared, WakeFlag};
use wireup_types::{
    IdMap,
    limits::{EVENT_BYTES, UNREAD_BYTES},
};

use crate::backlog::Backlog;

/// How many bytes a rank may make the agent forward before it has to wait until they are sent.
const MAX_FORWARDED_BYTES: usize = 4 << 20;
/// A faulty rank could leave pins behind in any number of connections.
const MAX_DETACHED_PINS: usize = 256;

/// The agent's end of a rank's segment. The rank can write anything there, so no position in a pipe
/// is read back from it.
#[derive(Debug)]
struct ClientChannel {
    /// The rank's [index](ChannelInit::client_index).
    index: usize,
    segment: Shared<ClientSegment>,
    reader: PipeReader,
    writer: PipeWriter,
    decoder: frame::Decoder,
    /// The decoder may hold further requests. The pipe is not read until it has none.
    has_buffered_requests: bool,
    stored_commits: u64,
}

impl ClientChannel {
    #[inline]
    fn has_requests(&self) -> bool {
        self.reader.is_ready(&self.segment.requests) || self.has_buffered_requests
    }
}

/// One rank, whether or not it is connected.
#[derive(Debug, Default)]
struct Endpoint {
    channel: Option<ClientChannel>,
    backlog: Backlog,
    agent_collectives: u32,
    /// The bytes that the rank's requests have made the agent forward since it was last paused.
    forwarded_bytes: usize,
    /// The rank's requests wait until those bytes are sent.
    is_paused: bool,
    has_connected: bool,
    is_removed: bool,
    has_exited: bool,
    /// The rank is in `ChannelTable::polled`.
    is_polled: bool,
}

impl Endpoint {
    /// Whether the rank has written a request, or has made space for its backlog.
    #[inline]
    fn has_work(&self) -> bool {
        self.channel.as_ref().is_some_and(|channel| {
            channel.has_requests() && !self.is_paused
                || !self.backlog.is_empty()
                    && channel.writer.has_capacity(&channel.segment.messages)
        })
    }

    /// Whether the rank can come to have work without adding itself to the ready set.
    fn must_be_polled(&self) -> bool {
        self.channel.as_ref().is_some_and(|channel| {
            channel.index < POLLED_CLIENT_COUNT
                || channel.has_requests()
                || !self.backlog.is_empty()
        })
    }

    fn start_polling(&mut self, client: ClientId, polled: &mut Vec<ClientId>) {
        if !std::mem::replace(&mut self.is_polled, true) {
            polled.push(client);
        }
    }
}

#[derive(Debug)]
pub(crate) struct ChannelTable {
    node_segment: Shared<NodeSegment>,
    node_segment_descriptor: OwnedFd,
    endpoints: IdMap<ClientId, Endpoint>,
    /// The rank that has, or last had, each [index](ChannelInit::client_index).
    clients_by_index: Vec<ClientId>,
    free_indexes: BTreeSet<usize>,
    /// The ranks that have a channel, ascending.
    connected: Vec<ClientId>,
    /// The ranks whose pipes are checked in every turn.
    polled: Vec<ClientId>,
    live_count: usize,
    /// The number of live ranks that have never connected.
    starting_count: usize,
    /// What ranks had pinned when their segments were released. They may read it until they exit.
    detached_pins: BTreeMap<ClientId, Vec<u64>>,
    /// Faults and dropped events that the core has not been told of.
    inputs: VecDeque<Input>,
    /// The futex bits of the ranks to wake once all messages of this turn are written.
    wake_mask: u32,
    buffer: Vec<u8>,
}

fn encode_frame(message: &AgentMessage) -> Bytes {
    let mut frame = Vec::with_capacity(frame::encoded_len(message));
    frame::encode(message, &mut frame);
    frame.into()
}

impl ChannelTable {
    pub fn new() -> io::Result<Self> {
        let (node_segment, node_segment_descriptor) = Shared::create("wireup-node")?;
        Ok(Self {
            node_segment,
            node_segment_descriptor,
            endpoints: IdMap::default(),
            clients_by_index: Vec::new(),
            free_indexes: BTreeSet::new(),
            connected: Vec::new(),
            polled: Vec::new(),
            live_count: 0,
            starting_count: 0,
            detached_pins: BTreeMap::new(),
            inputs: VecDeque::new(),
            wake_mask: 0,
            buffer: Vec::new(),
        })
    }

    pub fn node_segment_descriptor(&self) -> BorrowedFd<'_> {
        self.node_segment_descriptor.as_fd()
    }

    /// The ranks that have a channel, ascending.
    #[inline]
    pub fn connected(&self) -> &[ClientId] {
        &self.connected
    }

    /// The ranks that may have work, as of the last call of [`has_work`](Self::has_work).
    #[inline]
    pub fn polled(&self) -> &[ClientId] {
        &self.polled
    }

    /// Polls every rank once, in case a faulty rank has removed others from the ready set.
    pub fn poll_all(&mut self) {
        for &client in &self.connected {
            self.endpoints[client].start_polling(client, &mut self.polled);
        }
    }

    /// Stops polling the ranks that will add themselves to the ready set when they have work.
    pub fn remove_idle(&mut self) {
        self.polled.retain(|&client| {
            let endpoint = &mut self.endpoints[client];
            endpoint.is_polled = endpoint.must_be_polled();
            endpoint.is_polled
        });
    }

    pub fn live_count(&self) -> usize {
        self.live_count
    }

    /// Whether any rank has neither called `PMIx_Init` nor ended.
    pub fn has_starting_ranks(&self) -> bool {
        self.starting_count > 0
    }

    #[inline]
    pub fn pop_input(&mut self) -> Option<Input> {
        self.inputs.pop_front()
    }

    pub fn add_client(&mut self, client: ClientId) {
        self.endpoints.push(client, Endpoint::default());
        self.live_count += 1;
        self.starting_count += 1;
    }

    /// Starts to use `segment`, and sends `init` ahead of the messages that have waited for the rank.
    pub fn attach(
        &mut self,
        client: ClientId,
        segment: Shared<ClientSegment>,
        init: ClientInit,
        never_yield: bool,
    ) {
        let index = self.free_indexes.pop_first().unwrap_or(self.clients_by_index.len());
        self.clients_by_index.resize(self.clients_by_index.len().max(index + 1), client);
        self.clients_by_index[index] = client;
        let endpoint = &mut self.endpoints[client];
        segment.flags.agent_collectives.store(endpoint.agent_collectives, Ordering::Relaxed);
        let (reader, writer, decoder, has_buffered_requests, stored_commits) = Default::default();
        endpoint.channel = Some(ClientChannel {
            index,
            segment,
            reader,
            writer,
            decoder,
            has_buffered_requests,
            stored_commits,
        });
        self.starting_count -= usize::from(!std::mem::replace(&mut endpoint.has_connected, true));
        let channel_init = ChannelInit { client_index: index as u32, never_yield };
        endpoint.backlog.push_front(encode_frame(&AgentMessage::Init(init, channel_init)));
        if let Err(index) = self.connected.binary_search(&client) {
            self.connected.insert(index, client);
        }
        self.flush_backlog(client);
    }

    /// Notes that the rank has connected without a segment, and drops the messages that have waited for it.
    pub fn attach_external(&mut self, client: ClientId) {
        self.detach(client);
        let endpoint = &mut self.endpoints[client];
        self.starting_count -= usize::from(!std::mem::replace(&mut endpoint.has_connected, true));
    }

    /// Releases the rank's segment and drops its unread messages.
    pub fn detach(&mut self, client: ClientId) {
        let endpoint = &mut self.endpoints[client];
        let mut pins = self.detached_pins.remove(&client).unwrap_or_default();
        if let Some(channel) = endpoint.channel.take() {
            channel.segment.pins.revoke(&mut pins);
            self.free_indexes.insert(channel.index);
        }
        if !pins.is_empty() && !endpoint.has_exited {
            pins.truncate(MAX_DETACHED_PINS);
            self.detached_pins.insert(client, pins);
        }
        endpoint.backlog = Backlog::default();
        if let Ok(index) = self.connected.binary_search(&client) {
            self.connected.remove(index);
        }
    }

    /// Like [`detach`](Self::detach), and drops all later messages for the rank too.
    pub fn remove_client(&mut self, client: ClientId) {
        self.detach(client);
        let endpoint = &mut self.endpoints[client];
        if !std::mem::replace(&mut endpoint.is_removed, true) {
            self.live_count -= 1;
            self.starting_count -=
                usize::from(!std::mem::replace(&mut endpoint.has_connected, true));
        }
    }

    /// Drops the ascending `clients`, which have been removed.
    pub fn remove_expired(&mut self, clients: &[ClientId]) {
        self.endpoints.remove_all(clients);
        self.polled.retain(|client| clients.binary_search(client).is_err());
    }

    /// The rank's process has ended, so it no longer reads what it has pinned.
    pub fn handle_exit(&mut self, client: ClientId) {
        self.endpoints[client].has_exited = true;
        self.detached_pins.remove(&client);
    }

    /// Returns the offsets in the store that ranks are reading.
    pub fn collect_pins(&self) -> Vec<u64> {
        let mut pins = self.detached_pins.values().flatten().copied().collect();
        for &client in &self.connected {
            if let Some(channel) = &self.endpoints[client].channel {
                channel.segment.pins.collect(&mut pins);
            }
        }
        pins
    }

    fn report_fault(&mut self, client: ClientId, fault: ClientFault) {
        self.remove_client(client);
        self.inputs.push_back(Input::ClientFault(client, fault));
    }

    /// Writes from the rank's backlog and reads from its pipe. Returns whether there may be a
    /// [request](Self::pop_request).
    pub fn exchange(&mut self, client: ClientId) -> bool {
        if !self.endpoints[client].backlog.is_empty() {
            self.flush_backlog(client);
        }
        let Endpoint { channel: Some(channel), is_paused: false, .. } = &mut self.endpoints[client]
        else {
            return false;
        };
        if channel.has_buffered_requests || !channel.reader.is_ready(&channel.segment.requests) {
            return channel.has_buffered_requests;
        }
        self.buffer.clear();
        if let Err(corrupt) = channel.reader.read(&channel.segment.requests, &mut self.buffer) {
            self.report_fault(client, ClientFault::CorruptPipe(corrupt));
            return false;
        }
        channel.decoder.feed(&self.buffer);
        // The rank may be waiting for space in the pipe.
        self.wake_mask |= channel.segment.flags.update_waiters.take();
        true
    }

    /// Returns the next whole request that [`exchange`](Self::exchange) has read, and its size.
    pub fn pop_request(&mut self, client: ClientId) -> Option<(ClientRequest, usize)> {
        let channel = self.endpoints[client].channel.as_mut()?;
        channel.has_buffered_requests = false;
        let (size_bytes, prefix) = channel.decoder.peek()?;
        let is_valid = is_request_length_valid(size_bytes, prefix);
        let Some(Ok(request)) =
            is_valid.then(|| channel.decoder.pop_with(ClientRequest::decode_shared))
        else {
            self.report_fault(client, ClientFault::MalformedRequest(size_bytes));
            return None;
        };
        channel.has_buffered_requests = request.is_some();
        if request.is_none() {
            channel.decoder.reserve_frame();
        }
        Some((request?, size_bytes))
    }

    /// Counts bytes that the rank's requests have made the agent forward. Returns whether the rank is
    /// now paused.
    pub fn add_forwarded_bytes(&mut self, client: ClientId, size_bytes: usize) -> bool {
        let endpoint = &mut self.endpoints[client];
        endpoint.forwarded_bytes += size_bytes;
        endpoint.is_paused = endpoint.forwarded_bytes > MAX_FORWARDED_BYTES;
        endpoint.is_paused
    }

    /// Lets the next [`exchange`](Self::exchange) read from the rank even if it is paused.
    pub fn override_pause(&mut self, client: ClientId) {
        self.endpoints[client].is_paused = false;
    }

    pub fn resume_all(&mut self) {
        for endpoint in self.endpoints.values_mut().filter(|endpoint| endpoint.is_paused) {
            (endpoint.is_paused, endpoint.forwarded_bytes) = (false, 0);
        }
    }

    pub fn send_response(&mut self, client: ClientId, message: &AgentMessage) {
        let mut frame = std::mem::take(&mut self.buffer);
        frame.clear();
        frame::encode(message, &mut frame);
        self.write_frame(client, &frame, |written| Bytes::copy_from_slice(&frame[written..]));
        frame.clear();
        frame.shrink_to(64 << 10);
        self.buffer = frame;
    }

    /// Sends an unsolicited message, and wakes the receivers' progress threads. If `may_drop` is set,
    /// a receiver with too many unread bytes does not get it.
    pub fn broadcast(&mut self, clients: &[ClientId], message: &AgentMessage, may_drop: bool) {
        let frame = encode_frame(message);
        for &client in clients {
            if may_drop && self.endpoints[client].backlog.size_bytes() > EVENT_BYTES.max {
                self.inputs.push_back(Input::EventDropped(client));
                continue;
            }
            self.write_frame(client, &frame, |written| frame.slice(written..));
            if let Some(channel) = &self.endpoints[client].channel {
                self.wake_mask |= channel.segment.flags.event_waiters.take();
            }
        }
    }

    /// Writes as much of `frame` as fits in the pipe. `get_remainder` returns the frame from a given
    /// offset on, for the backlog.
    fn write_frame(
        &mut self,
        client: ClientId,
        frame: &[u8],
        get_remainder: impl FnOnce(usize) -> Bytes,
    ) {
        let endpoint = &mut self.endpoints[client];
        let mut written = 0;
        if let Some(channel) = endpoint.channel.as_mut().filter(|_| endpoint.backlog.is_empty()) {
            written = channel.writer.write(&channel.segment.messages, frame);
            self.wake_mask |= channel.segment.flags.publish_update();
        }
        if endpoint.backlog.size_bytes() > UNREAD_BYTES.max {
            self.report_fault(client, ClientFault::LimitExceeded(UNREAD_BYTES));
        } else if written < frame.len() && !endpoint.is_removed {
            endpoint.backlog.push_back(get_remainder(written));
            self.flush_backlog(client);
        }
    }

    fn flush_backlog(&mut self, client: ClientId) {
        self.endpoints[client].start_polling(client, &mut self.polled);
        let Endpoint { channel: Some(channel), backlog, .. } = &mut self.endpoints[client] else {
            return;
        };
        let flags = &channel.segment.flags;
        // Raised before the write: either the write sees that the rank has read, or the rank sees the
        // flag and rings its doorbell.
        flags.backlog.raise();
        let has_written =
            backlog.drain(|bytes| channel.writer.write(&channel.segment.messages, bytes));
        if backlog.is_empty() {
            flags.backlog.lower();
        }
        if has_written {
            self.wake_mask |= flags.publish_update() | flags.event_waiters.take();
        }
    }

    /// Lets the rank see that one more of its commits is in the store.
    pub fn count_stored_commit(&mut self, client: ClientId) {
        if let Some(channel) = &mut self.endpoints[client].channel {
            channel.stored_commits += 1;
            channel.segment.flags.stored_commits.store(channel.stored_commits, Ordering::Release);
        }
    }

    /// Publishes how many node-local collectives wait for the rank. An increase wakes the rank, which
    /// may have to leave a shared-memory barrier.
    pub fn set_agent_collectives(&mut self, client: ClientId, count: u32) {
        let endpoint = &mut self.endpoints[client];
        let has_increased = std::mem::replace(&mut endpoint.agent_collectives, count) < count;
        if let Some(channel) = &endpoint.channel {
            channel.segment.flags.agent_collectives.store(count, Ordering::Relaxed);
            if has_increased {
                self.wake_mask |= channel.segment.flags.publish_update();
            }
        }
    }

    /// Wakes all ranks that have new messages with one system call, or with none if no rank sleeps.
    pub fn wake_clients(&mut self) {
        self.node_segment.event_count.notify(std::mem::take(&mut self.wake_mask));
    }

    /// Whether any rank has written a request, or has made space for its backlog.
    #[inline]
    pub fn has_work(&mut self) -> bool {
        let Self { endpoints, polled, clients_by_index, .. } = self;
        if clients_by_index.len() > POLLED_CLIENT_COUNT {
            self.node_segment.ready_clients.drain(clients_by_index.len(), |index| {
                let client = clients_by_index[index];
                endpoints
                    .get_mut(client)
                    .into_iter()
                    .for_each(|endpoint| endpoint.start_polling(client, polled));
            });
        }
        polled.iter().any(|&client| endpoints[client].has_work())
    }
}
