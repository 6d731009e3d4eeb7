//! Admits the connections of ranks, and notices when they close.

use std::{io, os::fd::AsFd, time::Instant};

use mio::net::UnixStream;
use tracing::debug;
use wireup_agent_core::{ClientId, ConnectError, Input};
use wireup_protocol::handshake;
use wireup_shm::Shared;
use wireup_types::Proc;

use super::EventLoop;
use crate::{
    error::{ErrorContext, Result},
    listener::PendingConnection,
    source::create_doorbell,
};

/// A connection flood gets no more of one turn than this many accepts.
const MAX_ACCEPTS_PER_TURN: usize = 64;

impl EventLoop<'_> {
    pub(super) fn accept_connections(&mut self) -> Result<()> {
        for _ in 0..MAX_ACCEPTS_PER_TURN {
            match self.listener.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                result => {
                    let socket = result.context("accept a rank's connection")?;
                    socket.map_or(Ok(()), |socket| self.add_connection(socket))?;
                }
            }
        }
        self.listener.rearm(self.overlay.links.registry()).context("listen for ranks")
    }

    /// Reads the connections that the host has passed on, or that the core has released.
    pub(super) fn serve_deferred_connections(&mut self) -> Result<()> {
        loop {
            if std::mem::take(&mut self.has_released_connections) {
                self.listener
                    .list_pending()
                    .into_iter()
                    .try_for_each(|id| self.read_connection(id))?;
            } else if self.adopted_sockets.is_empty() {
                return Ok(());
            }
            for socket in std::mem::take(&mut self.adopted_sockets) {
                if rustix::io::ioctl_fionbio(&socket, true).is_ok() {
                    self.add_connection(UnixStream::from(socket))?;
                }
            }
        }
    }

    fn add_connection(&mut self, socket: UnixStream) -> Result<()> {
        let id = self.listener.add_pending(self.overlay.links.registry(), socket, self.now);
        let Some(id) = id.context("accept a rank's connection")? else { return Ok(()) };
        self.is_holding_connections = self.agent.must_hold_connections(self.now);
        self.perform_outputs()?;
        self.read_connection(id)?;
        match self.listener.select_eviction(self.channels.live_count()) {
            Some(oldest) => self.evict_connection(oldest),
            None => Ok(()),
        }
    }

    /// Reads a pending connection once more before closing it: its `ConnectRequest` may have arrived
    /// while its poll event is still queued.
    fn evict_connection(&mut self, id: usize) -> Result<()> {
        self.read_connection(id)?;
        self.listener.close_pending(id);
        Ok(())
    }

    pub(super) fn next_connection_deadline(&self) -> Option<Instant> {
        let (_, deadline) =
            self.listener.next_deadline().filter(|_| !self.is_holding_connections)?;
        Some(deadline)
    }

    pub(super) fn expire_connections(&mut self) -> Result<()> {
        while !self.is_holding_connections
            && let Some((id, deadline)) = self.listener.next_deadline()
            && deadline <= self.now
        {
            self.evict_connection(id)?;
        }
        Ok(())
    }

    pub(super) fn read_connection(&mut self, id: usize) -> Result<()> {
        if !self.is_holding_connections
            && let Some((connection, request)) = self.listener.take_request(id)
        {
            self.handle_connect_request(id, connection, &request)?;
        }
        // A rank that was admitted just now may have closed already, and no later edge would show it.
        if let Some(client) = self.listener.poll_closed(id) {
            self.drain_client(client)?;
            self.dispatch(Input::ClientClosed(client))?;
        }
        Ok(())
    }

    fn handle_connect_request(
        &mut self,
        id: usize,
        connection: PendingConnection,
        request: &[u8],
    ) -> Result<()> {
        // The command that registers the rank's namespace may still be unread.
        self.serve_host()?;
        let result = match handshake::decode_versioned(request) {
            Ok(proc) => self.identify_client(&proc)?.map_err(|refusal| refusal.to_string()),
            Err(error) => Err(format!("the request does not follow the agent's protocol: {error}")),
        };
        let result = result.and_then(|client| {
            let attached = self.attach_client(client, &connection).context("admit a rank");
            attached.map(|()| client).map_err(|error| error.to_string())
        });
        match result {
            Ok(client) => self.listener.establish(id, client, connection),
            Err(reason) => {
                debug!(pid = connection.pid, "refused a connection: {reason}");
                connection.refuse(&reason);
            }
        }
        self.perform_outputs()
    }

    fn identify_client(
        &mut self,
        proc: &Proc,
    ) -> Result<std::result::Result<ClientId, ConnectError>> {
        let client = self.agent.find_client(proc);
        if let Ok(client) = client {
            // The `Finalize` of the rank's previous connection may still be in the pipe.
            self.drain_client(client)?;
        }
        Ok(client.and_then(|client| self.agent.check_connection(client).map(|()| client)))
    }

    fn attach_client(
        &mut self,
        client: ClientId,
        connection: &PendingConnection,
    ) -> io::Result<()> {
        self.listener.close_established(client);
        let (segment, segment_descriptor) = Shared::create("wireup-client")?;
        let doorbell = create_doorbell(self.overlay.links.registry())?;
        connection.send_acceptance(&[
            self.channels.node_segment_descriptor(),
            segment_descriptor.as_fd(),
            self.store_descriptor.as_fd(),
            doorbell.as_fd(),
        ])?;
        let init = self.agent.connect_client(client, connection.pid);
        let never_yield = self.wait_policy.disable_yielding_for(connection.pid);
        debug!(rank = init.id.rank.0, pid = connection.pid, "a rank has connected");
        self.channels.attach(client, segment, init, never_yield);
        if self.last_connection.replace(self.now).is_none() {
            self.channels.wake_clients();
            self.agent.store().prefault_for_writing();
            self.wait_policy.prepare_memory();
        }
        Ok(())
    }
}
