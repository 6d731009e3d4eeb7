//! The socket on which the server accepts ranks for their agents. A rank connects here if its agent
//! did not run yet at `PMIx_server_setup_fork`, or if the resource manager accepts all connections.

use std::{
    io,
    os::unix::net::{UnixListener, UnixStream},
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::{io::Errno, net::RecvFlags};
use wireup_protocol::frame;
use wireup_types::Proc;

use super::table::NamespaceTable;
use crate::{connections::ConnectionTable, listener, tools};

/// The number of pending client connections that a user may have, in addition to one for each
/// client.
const EXTRA_PENDING_CONNECTIONS: usize = 16;
/// The pause after `accept` has failed, for example for lack of descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub(super) struct ClientListener {
    pub name: String,
    pub socket: UnixListener,
    forwarder: ConnectionForwarder,
    /// `None` if the resource manager accepts the connections.
    accept_thread: Option<JoinHandle<()>>,
}

#[derive(Clone)]
struct ConnectionForwarder {
    namespaces: NamespaceTable,
    /// The connections that have not yet been passed to an agent.
    pending_connections: ConnectionTable,
}

impl ClientListener {
    pub fn bind(namespaces: NamespaceTable, host_accepts_clients: bool) -> io::Result<Self> {
        let (name, socket) = listener::bind_listener("wireup-ranks-")?;
        let forwarder =
            ConnectionForwarder { namespaces, pending_connections: ConnectionTable::default() };
        let start_thread = || {
            let (socket, forwarder) = (socket.try_clone()?, forwarder.clone());
            thread::Builder::new()
                .name("clients".into())
                .spawn(move || forwarder.accept_connections(&socket))
        };
        let accept_thread = (!host_accepts_clients).then(start_thread).transpose()?;
        Ok(Self { name, socket, forwarder, accept_thread })
    }

    pub fn is_accepted_by_host(&self) -> bool {
        self.accept_thread.is_none()
    }

    pub fn forward_connection(&self, socket: UnixStream) -> io::Result<()> {
        self.forwarder.forward_connection(socket)
    }
}

impl Drop for ClientListener {
    fn drop(&mut self) {
        if let Some(thread) = self.accept_thread.take()
            && rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both).is_ok()
        {
            let _ = thread.join();
        }
    }
}

impl ConnectionForwarder {
    /// Returns when `listener` has been shut down.
    fn accept_connections(&self, listener: &UnixListener) {
        loop {
            match listener.accept() {
                Ok((socket, _)) => drop(self.forward_connection(socket)),
                Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => return,
                Err(_) => thread::sleep(ACCEPT_RETRY_DELAY),
            }
        }
    }

    fn forward_connection(&self, socket: UnixStream) -> io::Result<()> {
        let uid = wireup_sys::PeerCredentials::from_socket(&socket)?.uid.as_raw();
        let namespaces = self.namespaces.clone();
        let client_count = namespaces
            .list_agents_of(uid)
            .iter()
            .map(|agent| agent.count_local_ranks())
            .sum::<usize>();
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(tools::REQUEST_TIMEOUT))?;
        let connection = (client_count > 0).then(|| {
            self.pending_connections.try_insert(
                socket,
                uid,
                client_count + EXTRA_PENDING_CONNECTIONS,
            )
        });
        let connection = connection.flatten().ok_or(io::ErrorKind::PermissionDenied)?;
        let pending_connections = self.pending_connections.clone();
        let forward = move || {
            let mut request = [0; 512];
            let peek = || rustix::net::recv(&connection.socket, &mut request[..], RecvFlags::PEEK);
            let (len, _) = rustix::io::retry_on_intr(peek).ok()?;
            // The agent checks the version, so that the client learns of a mismatch.
            let (_version, proc): (u32, Proc) = frame::decode(&request[..len]).ok()?;
            // The agent of one user must not get another's connection.
            let entry = namespaces.find(&proc.namespace).ok()?;
            let (agent, _) = entry.get_agent().ok()?;
            (agent.is_owned_by(uid) && pending_connections.complete_handshake(&connection))
                .then(|| agent.pass_connection(&connection.socket))
        };
        thread::Builder::new().spawn(forward).map(drop)
    }
}
