//! Writes to an agent on a thread of its own, so that an agent that has stopped blocks no caller.

use std::{
    io,
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use wireup_protocol::{frame, host::AgentCommand};
use wireup_sys::send_with_descriptors;

/// Beyond this backlog, whoever can wait or be refused adds nothing.
const MAX_BACKLOG_BYTES: usize = 16 << 20;
/// Each occupies a descriptor of the host.
const MAX_QUEUED_CONNECTIONS: usize = 512;

pub(crate) enum Item {
    Command(AgentCommand),
    /// A client's connection.
    Connection(UnixStream),
    /// Is dropped when all earlier items have been written.
    Marker(#[expect(dead_code, reason = "only its drop matters")] mpsc::Sender<()>),
    EndOfFile,
}

impl Item {
    fn get_size_bytes(&self) -> usize {
        match self {
            Self::Command(command) => size_of::<Self>() + frame::encoded_len(command),
            Self::Connection(_) => MAX_BACKLOG_BYTES / MAX_QUEUED_CONNECTIONS,
            Self::Marker(_) | Self::EndOfFile => 0,
        }
    }

    fn write(&self, mut socket: &UnixStream) -> io::Result<()> {
        match self {
            Self::Command(command) => frame::write(&mut socket, command),
            Self::Connection(client) => {
                let mut message = Vec::new();
                frame::encode(&AgentCommand::AdoptConnection, &mut message);
                send_with_descriptors(socket, &message, &[client.as_fd()])
            }
            Self::Marker(_) => Ok(()),
            Self::EndOfFile => socket.shutdown(Shutdown::Write),
        }
    }
}

/// The size of the items that have not been written.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    size_bytes: Mutex<usize>,
    has_shrunk: Condvar,
}

impl Backlog {
    pub fn is_full(&self) -> bool {
        *self.size_bytes.lock() > MAX_BACKLOG_BYTES
    }

    pub fn wait_for_space(&self) {
        self.has_shrunk
            .wait_while(&mut self.size_bytes.lock(), |size_bytes| *size_bytes > MAX_BACKLOG_BYTES);
    }
}

#[derive(Debug)]
pub(crate) struct CommandQueue {
    items: mpsc::Sender<(Item, usize)>,
    pub backlog: Arc<Backlog>,
}

impl CommandQueue {
    /// A failed write shuts `socket` down, which its reader notices.
    pub fn start(socket: UnixStream) -> io::Result<Self> {
        let ((items, receiver), backlog) =
            (mpsc::channel::<(Item, usize)>(), Arc::<Backlog>::default());
        let queue = Self { items, backlog: backlog.clone() };
        thread::Builder::new().name("agent commands".into()).spawn(move || {
            for (item, size_bytes) in receiver {
                if item.write(&socket).is_err() {
                    let _ = socket.shutdown(Shutdown::Both);
                }
                *backlog.size_bytes.lock() -= size_bytes;
                backlog.has_shrunk.notify_all();
            }
        })?;
        Ok(queue)
    }

    pub fn push(&self, item: Item) {
        let size_bytes = item.get_size_bytes();
        *self.backlog.size_bytes.lock() += size_bytes;
        // The thread runs until this sender is dropped.
        let _ = self.items.send((item, size_bytes));
    }

    /// Returns a function that waits until the items so far are written, or for its argument.
    pub fn prepare_flush(&self) -> impl FnOnce(Duration) + use<> {
        let (marker, completion) = mpsc::channel();
        self.push(Item::Marker(marker));
        move |timeout| _ = completion.recv_timeout(timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flush_returns_when_the_commands_are_readable_or_after_its_timeout() {
        let (socket, mut peer) = UnixStream::pair().unwrap();
        let queue = CommandQueue::start(socket).unwrap();
        peer.set_nonblocking(true).unwrap();
        for _ in 0..1000 {
            queue.push(Item::Command(AgentCommand::Ping));
            queue.prepare_flush()(Duration::from_secs(100));
            assert!(matches!(frame::read(&mut peer), Ok(AgentCommand::Ping)));
        }
        while !queue.backlog.is_full() {
            queue.push(Item::Command(AgentCommand::Ping));
        }
        queue.prepare_flush()(Duration::from_millis(10));
        assert!(*queue.backlog.size_bytes.lock() > 0);
    }
}
