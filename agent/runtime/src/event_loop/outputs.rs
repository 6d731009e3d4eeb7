//! Performs the outputs of the agent core.

use std::time::Duration;

use wireup_agent_core::{Input, Output};
use wireup_protocol::client::{AgentMessage, Response};

use super::{EventLoop, Phase};
use crate::{background_task::BackgroundTask, discovery::discover_topology, error::Result};

/// How long an exiting agent waits for its last messages to reach nodes that may have exited too.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

impl EventLoop<'_> {
    /// Passes an input to the core, and performs all outputs that follow from it.
    pub(super) fn dispatch(&mut self, input: Input) -> Result<()> {
        self.agent.handle_input(self.now, input);
        self.perform_outputs()
    }

    pub(super) fn perform_outputs(&mut self) -> Result<()> {
        loop {
            while let Some(output) = self.agent.poll_output() {
                self.perform(output)?;
            }
            let Some(input) = self.channels.pop_input() else { return Ok(()) };
            self.agent.handle_input(self.now, input);
        }
    }

    #[inline]
    fn perform(&mut self, output: Output) -> Result<()> {
        let (channels, links) = (&mut self.channels, &mut self.overlay.links);
        match output {
            Output::AddClient(client) => channels.add_client(client),
            Output::DetachClient(client) => channels.detach(client),
            Output::RemoveClient(client) => {
                channels.remove_client(client);
                self.listener.close_established(client);
                self.pmi.remove(client);
                self.pmi.schedule_attribute_waiters(&self.agent);
            }
            Output::Expire { jobs, clients } => {
                channels.remove_expired(&clients);
                self.pmi.handle_expiry(&jobs);
            }
            Output::Respond(client, message) if self.pmi.is_initialized(client) => {
                self.pmi.send_message(client, message);
            }
            Output::Respond(client, message) => channels.send_response(client, &message),
            Output::Notify { mut clients, message, may_drop } => {
                self.pmi.broadcast(&mut clients, &message);
                channels.broadcast(&clients, &message, may_drop)
            }
            Output::CommitStored(client) => channels.count_stored_commit(client),
            Output::SetAgentCollectives(client, count) => {
                channels.set_agent_collectives(client, count)
            }
            Output::RespondWithTraffic(client, id) => {
                let response = Response::Traffic(links.traffic());
                channels.send_response(client, &AgentMessage::Response(id, response));
            }
            Output::ReleaseConnections => {
                (self.is_holding_connections, self.has_released_connections) = (false, true);
            }
            Output::SendToHost(event) => self.cleanup.send_event(self.host, event),
            Output::SendToPeer(node, message) => return self.overlay.send_to_peer(node, message),
            Output::SendToDetector(message) => self.overlay.send_to_detector(&message),
            Output::ConnectPeer(node) => links.connect(node),
            Output::RemovePeer(node) => links.remove_peer(node),
            Output::AwaitLinksDrained => self.schedule_backlog_check(),
            Output::RegisterBuffer { id, writers, region } => {
                let buffer = links.register_buffer(writers[0], region);
                writers[1..].iter().for_each(|&writer| links.add_writer(buffer.id, writer));
                self.agent.handle_input(self.now, Input::BufferRegistered(id, buffer));
            }
            Output::DeregisterBuffer(region) => links.deregister_buffer(region),
            Output::WriteRemote { peer, target, source, range, offset } => {
                links.write_remote(peer, target, source, range, offset);
            }
            Output::CollectPins => {
                self.agent.handle_input(self.now, Input::PinsCollected(channels.collect_pins()));
            }
            Output::DiscoverTopology => {
                match BackgroundTask::spawn("discovery", links.registry(), discover_topology) {
                    Ok(thread) => self.discovery = Some(thread),
                    Err(_) => self.agent.handle_input(self.now, Input::TopologyDiscovered(None)),
                }
            }
            Output::RemovePaths(entries) => self.cleanup.remove_paths(links.registry(), entries),
            Output::DrainAndExit => {
                self.phase = Phase::Draining(self.now + DRAIN_TIMEOUT);
                self.next_backlog_check = Some(self.now);
            }
            Output::Exit(result) => {
                self.phase = Phase::Finished;
                result?;
            }
        }
        Ok(())
    }
}
