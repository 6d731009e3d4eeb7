//! The socket to the host. After start-up the agent never blocks on it.

use std::{
    collections::VecDeque,
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
};

use mio::{Interest, Registry, unix::SourceFd};
use wireup_protocol::{
    frame, handshake,
    host::{AgentCommand, AgentConfig, AgentEvent},
};
use wireup_sys::{logging, receive_with_descriptors};

use crate::{
    error::{ErrorContext, Result},
    source::Source,
};

/// Log lines are dropped while this many bytes of events are unsent.
const MAX_LOG_BACKLOG_BYTES: usize = 4 << 20;

/// A frame is partly written, so that no other can be.
static IS_MID_FRAME: AtomicBool = AtomicBool::new(false);

/// Writes an encoded event from any thread, if that is possible now. Returns whether it was.
pub(crate) fn send_without_allocating(frame: &[u8]) -> bool {
    !IS_MID_FRAME.load(Ordering::Relaxed)
        && rustix::io::write(rustix::stdio::stdin(), frame) == Ok(frame.len())
}

#[derive(Debug)]
pub(crate) struct HostConnection {
    socket: UnixStream,
    decoder: frame::Decoder,
    unsent: VecDeque<u8>,
    sent_bytes: usize,
    /// The descriptors that were attached to commands.
    descriptors: VecDeque<OwnedFd>,
    log_lines: Option<mpsc::Receiver<String>>,
    dropped_line_count: u64,
    is_closed: bool,
}

impl HostConnection {
    pub fn from_stdin() -> io::Result<Self> {
        let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        handshake::send_version(&mut socket)?;
        let (decoder, unsent, descriptors, log_lines) = Default::default();
        Ok(Self {
            socket,
            decoder,
            unsent,
            descriptors,
            log_lines,
            sent_bytes: 0,
            dropped_line_count: 0,
            is_closed: false,
        })
    }

    /// Reads the host's first messages, and starts logging if they ask for it.
    pub fn receive_config(&mut self) -> Result<AgentConfig> {
        handshake::receive_version(&mut self.socket).context("accept its host")?;
        let config: AgentConfig = frame::read(&mut self.socket).context("read from its host")?;
        if let Some(filter) = &config.log_filter {
            let (sender, receiver) = mpsc::channel();
            logging::init(filter, move |line| _ = sender.send(line.to_owned()))?;
            self.log_lines = Some(receiver);
        }
        Ok(config)
    }

    pub fn register(&self, registry: &Registry) -> io::Result<()> {
        self.socket.set_nonblocking(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&self.socket.as_raw_fd()), Source::Host.into(), interest)
    }

    /// Returns `None` if no whole command has arrived, or if the host has closed the connection.
    pub fn receive_command(&mut self) -> Result<Option<AgentCommand>> {
        loop {
            if let Some(command) = self.decoder.pop().context("decode a command of its host")? {
                return Ok(Some(command));
            }
            match receive_with_descriptors(&self.socket) {
                Ok((bytes, descriptors)) if !bytes.is_empty() => {
                    self.decoder.feed(&bytes);
                    self.descriptors.extend(descriptors);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                _ => {
                    self.is_closed = true;
                    return Ok(None);
                }
            }
        }
    }

    /// Takes the descriptor that came with the last command.
    pub fn take_descriptor(&mut self) -> Option<OwnedFd> {
        self.descriptors.pop_front()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn send(&mut self, event: &AgentEvent) {
        let mut frame = Vec::new();
        frame::encode(event, &mut frame);
        self.sent_bytes += frame.len();
        self.unsent.extend(frame);
        self.flush();
    }

    /// Sends the lines that have been logged since the last call.
    #[inline]
    pub fn send_log_lines(&mut self) {
        while let Some(Ok(line)) = self.log_lines.as_ref().map(mpsc::Receiver::try_recv) {
            if self.unsent.len() >= MAX_LOG_BACKLOG_BYTES {
                self.dropped_line_count += 1;
                continue;
            }
            if let count @ 1.. = std::mem::take(&mut self.dropped_line_count) {
                self.send(&AgentEvent::Log(format!("dropped {count} log lines: the host is slow")));
            }
            self.send(&AgentEvent::Log(line));
        }
    }

    /// The size of all events so far.
    pub fn sent_bytes(&self) -> usize {
        self.sent_bytes
    }

    /// Writes as much as the socket takes. If the host has closed it, the next read detects that.
    pub fn flush(&mut self) {
        while !self.unsent.is_empty()
            && let Ok(written @ 1..) = self.socket.write(self.unsent.as_slices().0)
        {
            self.unsent.drain(..written);
        }
        IS_MID_FRAME.store(!self.is_flushed(), Ordering::Relaxed);
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    pub fn flush_blocking(mut self) {
        if self.socket.set_nonblocking(false).is_ok() {
            self.flush();
        }
    }
}
