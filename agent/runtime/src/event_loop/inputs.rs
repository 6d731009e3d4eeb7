//! Reads the requests of ranks, the commands of the host and the messages of other agents.

use wireup_agent_core::{ClientId, Input};
use wireup_protocol::host::{AgentCommand, AgentEvent};
use wireup_transport::LinkEvent;

use super::EventLoop;
use crate::error::Result;

/// How many requests of one rank are handled before the other ranks have their turn.
const MAX_REQUESTS_PER_TURN: usize = 32;

impl EventLoop<'_> {
    pub(super) fn serve_clients(&mut self) -> Result<()> {
        // Serving a rank can add others to the list.
        let mut index = 0;
        while let Some(&client) = self.channels.polled().get(index) {
            self.serve_client(client, MAX_REQUESTS_PER_TURN)?;
            index += 1;
        }
        self.channels.remove_idle();
        self.perform_outputs()
    }

    fn serve_client(&mut self, client: ClientId, max_requests: usize) -> Result<()> {
        if !self.channels.exchange(client) {
            return Ok(());
        }
        let initial_bytes = self.count_forwarded_bytes();
        for _ in 0..max_requests {
            let Some((request, size_bytes)) = self.channels.pop_request(client) else { break };
            self.dispatch(Input::ClientRequest(client, request, size_bytes))?;
        }
        if self.channels.add_forwarded_bytes(client, self.count_forwarded_bytes() - initial_bytes) {
            self.schedule_backlog_check();
        }
        Ok(())
    }

    fn count_forwarded_bytes(&self) -> usize {
        self.overlay.forwarded_bytes() + self.host.sent_bytes()
    }

    /// Handles all requests that a rank has written so far. This precedes the rank's exit, the end of
    /// its connection and its next connection, which arrive by other paths and may overtake them.
    pub(super) fn drain_client(&mut self, client: ClientId) -> Result<()> {
        // The first pass may find only buffered requests, and then the second reads the pipe.
        for _ in 0..2 {
            self.channels.override_pause(client);
            self.serve_client(client, usize::MAX)?;
        }
        self.perform_outputs()
    }

    fn drain_all_clients(&mut self) -> Result<()> {
        let clients = self.channels.connected().to_vec();
        clients.into_iter().try_for_each(|client| self.drain_client(client))
    }

    pub(super) fn serve_host(&mut self) -> Result<()> {
        self.host.flush();
        if self.host.is_closed() {
            return Ok(());
        }
        while let Some(command) = self.host.receive_command()? {
            match &command {
                AgentCommand::SetPeers { addresses, failure_detector } => {
                    self.overlay.set_peers(addresses, failure_detector.as_ref());
                }
                AgentCommand::SetSecret(secret) => self.overlay.links.set_secret(secret.clone()),
                AgentCommand::AdoptConnection => {
                    self.adopted_sockets.extend(self.host.take_descriptor())
                }
                AgentCommand::AdoptPmiSocket(id) => self.adopt_pmi_socket(*id),
                AgentCommand::ProcExited(id, _) => {
                    if let Some(client) = self.agent.find_client_by_id(*id) {
                        self.drain_client(client)?;
                        self.drain_pmi_client(client)?;
                        self.channels.handle_exit(client);
                    }
                }
                AgentCommand::QueryPendingCalls
                | AgentCommand::ExitWithJob
                | AgentCommand::ExitAfterHandover => self.drain_all_clients()?,
                _ => {}
            }
            self.dispatch(Input::HostCommand(command))?;
        }
        if self.host.is_closed() {
            self.drain_all_clients()?;
            self.dispatch(Input::HostClosed)?;
        }
        Ok(())
    }

    /// Returns whether another agent has sent anything, which suggests that more will follow.
    pub(super) fn serve_links(&mut self) -> Result<bool> {
        let mut is_busy = false;
        while let Some(event) = self.overlay.links.next_event() {
            let input = match event {
                LinkEvent::Message(sender, bytes) => self.overlay.decode_message(sender, &bytes)?,
                LinkEvent::RemoteWrite { region, end } => Input::RemoteWrite(region, end),
                LinkEvent::Unreachable(node, report) => Input::LinkDown(node, report),
                LinkEvent::Reachable(node) => Input::LinkUp(node),
                LinkEvent::Notice(text) => {
                    self.host.send(&AgentEvent::Notice(text));
                    continue;
                }
            };
            is_busy |= matches!(input, Input::PeerMessage(..) | Input::RemoteWrite(..));
            self.dispatch(input)?;
        }
        Ok(is_busy)
    }
}
