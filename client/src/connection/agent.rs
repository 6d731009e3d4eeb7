//! The channel to the agent: two pipes in the client segment, and the agent's doorbell.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec};
use wireup_protocol::{
    client::{AgentMessage, ChannelInit, ClientInit, ClientRequest},
    frame,
    segments::POLLED_CLIENT_COUNT,
    store,
};
use wireup_shm::{ArenaReader, PipeReader, PipeWriter, SpinWait, WakeFlag};
use wireup_sys::{LivenessSocket, print_diagnostic};
use wireup_types::{Status, limits::CALL_BYTES};

use super::{
    handshake,
    segments::{LIVENESS_CHECK_INTERVAL, Segments},
};
use crate::{
    error::{ConnectError, Result, get_hostname},
    protocol::agent_monitor::AgentMonitor,
};

pub struct AgentChannel {
    /// Carries no data after the handshake. Each side detects the other's exit through it.
    socket: LivenessSocket,
    doorbell: OwnedFd,
    store: ArenaReader,
}

/// The client's ends of the pipes, for one thread at a time.
#[derive(Default)]
pub struct PipeEnds {
    writer: PipeWriter,
    reader: PipeReader,
    decoder: frame::Decoder,
    buffer: Vec<u8>,
    client_index: usize,
}

/// Returns the shortest timeout of the calls that the agent has not been sent.
pub type UnsentTimeout<'a> = &'a dyn Fn() -> Option<Duration>;

impl AgentChannel {
    pub fn connect() -> std::result::Result<(Segments, Self), ConnectError> {
        let (socket, [node, client, store, doorbell]) = handshake::connect_to_agent()?;
        let segments = Segments::map(node.as_fd(), client.as_fd())?;
        Ok((segments, Self { socket, doorbell, store: ArenaReader::new(store)? }))
    }

    /// Waits for the agent's first message.
    pub fn receive_init(
        &self,
        segments: &Segments,
        ends: &mut PipeEnds,
    ) -> io::Result<(ClientInit, ChannelInit)> {
        loop {
            let waiter = segments.prepare_wait();
            match self.receive(segments, ends)? {
                Some(AgentMessage::Init(init, channel_init)) => {
                    ends.client_index = channel_init.client_index as usize;
                    return Ok((init, channel_init));
                }
                Some(_) => return Err(io::Error::other("it sent another message before Init")),
                None => waiter.sleep(LIVENESS_CHECK_INTERVAL),
            }
            self.check_liveness().map_err(io::Error::other)?;
        }
    }

    #[inline]
    pub fn store(&self) -> &ArenaReader {
        &self.store
    }

    /// Sends `request`, and blocks while the pipe is full. That cannot deadlock, because the agent
    /// never blocks on a rank.
    pub fn send(
        &self,
        segments: &Segments,
        ends: &mut PipeEnds,
        monitor: &mut AgentMonitor,
        unsent_timeout: UnsentTimeout<'_>,
        request: &ClientRequest,
    ) -> Result<()> {
        let PipeEnds { writer, buffer, client_index, .. } = ends;
        let mut stream = RequestStream {
            channel: self,
            segments,
            writer,
            client_index: *client_index,
            monitor,
            unsent_timeout,
        };
        if let ClientRequest::Commit(puts) = request
            && puts.iter().any(|(_, _, value)| value.len() > frame::LARGE_FRAME_BYTES)
        {
            return frame::write_in_pieces(stream, request)
                .map_err(|_| Status::ERR_LOST_CONNECTION);
        }
        buffer.clear();
        encode_request(request, buffer).inspect_err(|_| {
            *buffer = Vec::new();
            if matches!(
                request,
                ClientRequest::Collective(..)
                    | ClientRequest::ConstructByName(..)
                    | ClientRequest::Invitation(..)
            ) {
                // The collective has used up its sequence number, so the other members would wait
                // for this rank forever. Disconnecting makes them count it as lost.
                self.shutdown();
            }
        })?;
        stream.monitor.add_call(request);
        stream.send_bytes(buffer)?;
        if buffer.capacity() > frame::LARGE_FRAME_BYTES {
            // Freed whole, the memory can hold the values that Gets return, without page faults.
            *buffer = Vec::new();
        }
        Ok(())
    }

    /// Returns the next message, if one has arrived. A message that cannot be decoded makes all later
    /// ones unreadable, so an error closes the connection, and no other rank waits for this one.
    pub fn receive(
        &self,
        segments: &Segments,
        ends: &mut PipeEnds,
    ) -> io::Result<Option<AgentMessage>> {
        self.read_message(segments, ends).inspect_err(|error| {
            print_diagnostic(format_args!(
                "cannot receive a message from the agent on {}: {error}; see `ulimit -v`",
                get_hostname()
            ));
            ends.decoder = frame::Decoder::default();
            self.shutdown();
        })
    }

    fn read_message(
        &self,
        segments: &Segments,
        ends: &mut PipeEnds,
    ) -> io::Result<Option<AgentMessage>> {
        if let Some(message) = ends.decoder.pop()? {
            return Ok(Some(message));
        }
        let pipe = &segments.client().messages;
        if !ends.reader.is_ready(pipe) {
            return Ok(None);
        }
        ends.buffer.clear();
        ends.reader.read(pipe, &mut ends.buffer).map_err(io::Error::other)?;
        if segments.flags().backlog.is_raised() {
            self.wake_agent();
        }
        ends.decoder.try_feed(&ends.buffer)?;
        ends.decoder.pop()
    }

    pub fn check_liveness(&self) -> Result<()> {
        let mut socket = [PollFd::new(&*self.socket, PollFlags::IN)];
        match rustix::event::poll(&mut socket, Some(&Timespec::default())) {
            Ok(1) => Err(Status::ERR_LOST_CONNECTION),
            _ => Ok(()),
        }
    }

    pub fn disconnect_silent_agent(&self, silence: Duration) {
        print_diagnostic(format_args!(
            "process {} has lost its agent on {}: the agent has not responded for {} s, and blocks \
             an abort or a call whose timeout has passed",
            std::process::id(),
            get_hostname(),
            silence.as_secs(),
        ));
        self.shutdown();
    }

    pub fn shutdown(&self) {
        self.socket.shutdown();
    }

    pub fn is_inherited(&self) -> bool {
        self.socket.is_inherited()
    }

    fn wake_agent(&self) {
        if store::get_agent_sleep_flag(&self.store).is_raised() {
            // A write to an eventfd fails only if it is already signalled.
            let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }
}

/// The request pipe, as a blocking stream.
struct RequestStream<'a> {
    channel: &'a AgentChannel,
    segments: &'a Segments,
    writer: &'a mut PipeWriter,
    client_index: usize,
    monitor: &'a mut AgentMonitor,
    unsent_timeout: UnsentTimeout<'a>,
}

impl RequestStream<'_> {
    #[inline]
    fn send_bytes(&mut self, mut remaining: &[u8]) -> Result<()> {
        let pipe = &self.segments.client().requests;
        let mut is_first_sleep = true;
        let mut spin_wait = SpinWait::new(false);
        while !remaining.is_empty() {
            let mut written = self.writer.write(pipe, remaining);
            if written == 0 && !spin_wait.pause() {
                let waiter = self.segments.prepare_wait();
                written = self.writer.write(pipe, remaining);
                if written == 0 {
                    waiter.sleep(LIVENESS_CHECK_INTERVAL);
                    let is_first = std::mem::take(&mut is_first_sleep);
                    let (now, timeout) = (Instant::now(), (self.unsent_timeout)());
                    if let Some(silence) = self.monitor.handle_full_pipe(now, is_first, timeout) {
                        self.channel.disconnect_silent_agent(silence);
                    }
                    self.channel.check_liveness()?;
                }
            }
            if written > 0 {
                is_first_sleep = true;
                (remaining, spin_wait) = (&remaining[written..], SpinWait::new(false));
                if self.client_index >= POLLED_CLIENT_COUNT {
                    self.segments.node().ready_clients.insert(self.client_index);
                }
                self.channel.wake_agent();
            }
        }
        Ok(())
    }
}

impl io::Write for RequestStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send_bytes(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Encodes `request` as a frame. Fails if it exceeds `CALL_BYTES` or memory is exhausted.
fn encode_request(request: &ClientRequest, output: &mut Vec<u8>) -> Result<()> {
    let result = frame::try_encode(request, output);
    let size_bytes = if result.is_ok() { output.len() } else { frame::encoded_len(request) };
    if size_bytes > CALL_BYTES.max && !matches!(request, ClientRequest::Commit(_)) {
        print_diagnostic(format_args!("a call of {size_bytes} bytes exceeds {CALL_BYTES}"));
        return Err(Status::ERR_OUT_OF_RESOURCE);
    }
    result
}
