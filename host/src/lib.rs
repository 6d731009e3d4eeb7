//! The host's side of wireup: starting an agent and exchanging messages with it.
//!
//! The messages are those of [`wireup_protocol::host`]. [`server`] makes a resource manager such a
//! host, and [`tools`] lets tools attach to any.

mod command_queue;
mod connections;
mod listener;
pub mod network_options;
pub mod server;
pub mod tools;

use std::{
    io::{self, BufRead, BufReader, Read},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    thread,
    time::Duration,
};

use wireup_protocol::{
    frame, handshake,
    host::{
        AgentCommand, AgentConfig, AgentEvent, NAMESPACE_VARIABLE, RANK_VARIABLE, SOCKET_VARIABLE,
    },
};
use wireup_types::Rank;

use command_queue::{Backlog, CommandQueue, Item};

/// The subcommand that makes the `wireup` executable an agent.
pub const AGENT_SUBCOMMAND: &str = "agent";

/// The connection to a running agent. Dropping it tells the agent to exit.
#[derive(Debug)]
pub struct AgentHandle {
    socket: UnixStream,
    queue: CommandQueue,
}

impl AgentHandle {
    /// Starts an agent, without waiting for it to be ready.
    ///
    /// `start_process` starts the agent's process, with its argument as the standard input.
    ///
    /// `get_max_event_bytes` returns the size limit for the event that has started to arrive.
    ///
    /// `on_event` runs on a dedicated thread with each event, and finally with the error that ended
    /// the connection, which is [`io::ErrorKind::UnexpectedEof`] if the agent exited.
    pub fn start(
        start_process: impl FnOnce(OwnedFd) -> io::Result<()>,
        config: &AgentConfig,
        get_max_event_bytes: impl Fn() -> u64 + Send + 'static,
        mut on_event: impl FnMut(io::Result<AgentEvent>) + Send + 'static,
    ) -> io::Result<Self> {
        let (socket, agent_socket) = UnixStream::pair()?;
        start_process(agent_socket.into())?;
        // The writer must not wait forever for an agent that has stopped reading.
        socket.set_write_timeout(Some(config.loss_timeout))?;
        if handshake::send_version(&mut &socket)
            .and_then(|()| frame::write(&mut &socket, config))
            .is_err()
        {
            let _ = socket.shutdown(Shutdown::Both);
        }
        let agent = Self { queue: CommandQueue::start(socket.try_clone()?)?, socket };
        let (reader, backlog) =
            (BufReader::new(agent.socket.try_clone()?), agent.queue.backlog.clone());
        thread::Builder::new().name("agent events".into()).spawn(move || {
            let Err(error) = read_events(reader, &backlog, get_max_event_bytes, &mut on_event);
            on_event(Err(error));
        })?;
        Ok(agent)
    }

    /// Queues a command. A failure to send it closes the connection, and `on_event` receives the error.
    pub fn send_command(&self, command: AgentCommand) {
        self.queue.push(Item::Command(command));
    }

    /// Returns a function that waits until the agent can read the commands that are queued now, or
    /// for its argument.
    pub fn prepare_flush(&self) -> impl FnOnce(Duration) + use<> {
        self.queue.prepare_flush()
    }

    /// Whether so many commands are queued that no optional one should be added.
    pub fn is_backed_up(&self) -> bool {
        self.queue.backlog.is_full()
    }

    /// Passes a client connection that the host accepted to the agent. It is dropped if the host has
    /// no descriptor for it, or if the agent [is backed up](Self::is_backed_up).
    pub fn pass_connection(&self, client: &UnixStream) {
        if !self.is_backed_up()
            && let Ok(client) = client.try_clone()
        {
            self.queue.push(Item::Connection(client));
        }
    }

    /// Asks the agent to exit. Its events are still delivered until it has.
    pub fn request_exit(&self) {
        self.queue.push(Item::EndOfFile);
    }
}

impl Drop for AgentHandle {
    fn drop(&mut self) {
        // This fails only if the peer has already closed the socket.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

fn read_events(
    mut reader: BufReader<UnixStream>,
    backlog: &Backlog,
    get_max_event_bytes: impl Fn() -> u64,
    on_event: &mut impl FnMut(io::Result<AgentEvent>),
) -> io::Result<std::convert::Infallible> {
    handshake::receive_version(&mut reader)?;
    loop {
        // An agent that does not read its responses must not be able to request more.
        backlog.wait_for_space();
        on_event(Ok(read_bounded_frame(&mut reader, &get_max_event_bytes)?));
    }
}

fn read_bounded_frame<T: serde::de::DeserializeOwned>(
    reader: &mut impl BufRead,
    get_max_event_bytes: impl Fn() -> u64,
) -> io::Result<T> {
    while reader.fill_buf().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
    let limit = get_max_event_bytes();
    let mut bounded_reader = reader.take(limit);
    frame::read(&mut bounded_reader).map_err(|error| match bounded_reader.limit() {
        0 => {
            let text = format!("an event exceeds the limit of {} MiB", limit >> 20);
            io::Error::new(io::ErrorKind::InvalidData, text)
        }
        _ => error,
    })
}

/// The environment variables that give a rank its agent's socket and its own name. `socket` comes
/// from [`AgentEvent::Ready`].
pub fn rank_variables(socket: &str, namespace: &str, rank: Rank) -> [(&'static str, String); 3] {
    [
        (SOCKET_VARIABLE, socket.to_owned()),
        (NAMESPACE_VARIABLE, namespace.to_owned()),
        (RANK_VARIABLE, rank.0.to_string()),
    ]
}
