//! The node daemon's socket to its agent. It never blocks, so a stopped agent cannot stop the daemon.

use std::{
    collections::VecDeque,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net,
    },
};

use rustix::net::RecvFlags;
use serde::Serialize;
use tokio::{io::Interest, net::UnixStream};
use wireup_protocol::{frame, handshake, host::AgentEvent};

use crate::channel::READ_CHUNK_BYTES;

pub struct AgentSocket {
    socket: UnixStream,
    /// The unsent bytes of each message, and the descriptor that goes with its first byte.
    unsent: VecDeque<(Vec<u8>, Option<OwnedFd>)>,
    buffer: Vec<u8>,
    decoder: frame::Decoder,
    has_checked_version: bool,
}

impl AgentSocket {
    /// Sends this process's protocol version.
    pub fn new(socket: net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let mut socket = Self {
            socket: UnixStream::from_std(socket)?,
            unsent: VecDeque::new(),
            buffer: Vec::with_capacity(READ_CHUNK_BYTES),
            decoder: frame::Decoder::default(),
            has_checked_version: false,
        };
        socket.send(&handshake::VERSION, None);
        Ok(socket)
    }

    /// Sends `message` now if the socket has room, and otherwise during [`receive`](Self::receive).
    pub fn send(&mut self, message: &impl Serialize, descriptor: Option<OwnedFd>) {
        let mut bytes = Vec::new();
        frame::encode(message, &mut bytes);
        self.unsent.push_back((bytes, descriptor));
        if self.unsent.len() == 1 {
            // `receive` repeats the write, and reports its error.
            let _ = write_messages(&self.socket, &mut self.unsent);
        }
    }

    /// Waits for the next event, or the error that ends the connection. This is cancel safe.
    pub async fn receive(&mut self) -> io::Result<AgentEvent> {
        loop {
            if let Some(event) = self.pop_event()? {
                return Ok(event);
            }
            let Self { socket, unsent, buffer, decoder, .. } = self;
            let has_unsent = !unsent.is_empty();
            tokio::select! {
                result = socket.async_io(Interest::READABLE, || read_chunk(socket, buffer, decoder)) => result?,
                result = socket.async_io(Interest::WRITABLE, || write_messages(socket, unsent)), if has_unsent => match result {
                    // The agent has exited, and its last event says why.
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => unsent.clear(),
                    result => result?,
                },
            }
        }
    }

    /// Returns the next event, if it has already been written.
    pub fn try_receive(&mut self) -> Option<AgentEvent> {
        loop {
            if let Some(event) = self.pop_event().ok()? {
                return Some(event);
            }
            read_chunk(&self.socket, &mut self.buffer, &mut self.decoder).ok()?;
        }
    }

    fn pop_event(&mut self) -> io::Result<Option<AgentEvent>> {
        if !self.has_checked_version {
            let Some(version) = self.decoder.pop()? else { return Ok(None) };
            handshake::check_version(version)?;
            self.has_checked_version = true;
        }
        self.decoder.pop()
    }
}

fn read_chunk(
    socket: &UnixStream,
    buffer: &mut Vec<u8>,
    decoder: &mut frame::Decoder,
) -> io::Result<()> {
    buffer.clear();
    rustix::net::recv(socket, rustix::buffer::spare_capacity(buffer), RecvFlags::empty())?;
    decoder.feed(buffer);
    (!buffer.is_empty()).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

fn write_messages(
    socket: &UnixStream,
    unsent: &mut VecDeque<(Vec<u8>, Option<OwnedFd>)>,
) -> io::Result<()> {
    while let Some((bytes, descriptor)) = unsent.front_mut() {
        let descriptors = Vec::from_iter(descriptor.as_ref().map(AsFd::as_fd));
        let sent_bytes = wireup_sys::send_some_with_descriptors(socket, bytes, &descriptors)?;
        *descriptor = None;
        bytes.drain(..sent_bytes);
        unsent.pop_front_if(|(bytes, _)| bytes.is_empty());
    }
    Ok(())
}

#[test]
fn send_queues_what_an_agent_does_not_read() {
    const MESSAGE_COUNT: u32 = 10_000;
    let result = crate::process::block_on::<_, crate::SystemError>(async {
        let (daemon_end, mut agent_end) = net::UnixStream::pair().unwrap();
        let mut socket = AgentSocket::new(daemon_end).unwrap();
        (0..MESSAGE_COUNT).for_each(|number| socket.send(&number, None));
        assert!(!socket.unsent.is_empty());
        let agent = std::thread::spawn(move || {
            handshake::receive_version(&mut agent_end).unwrap();
            (0..MESSAGE_COUNT).all(|number| frame::read::<u32>(&mut agent_end).unwrap() == number)
        });
        assert_eq!(socket.receive().await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        Ok(agent.join().unwrap())
    });
    assert!(result.unwrap());
}
