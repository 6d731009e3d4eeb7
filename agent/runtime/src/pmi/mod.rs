//! The ranks that use PMI-1 or PMI-2 instead of the shared-memory pipes.

mod socket;

use std::collections::VecDeque;

use foldhash::HashMap;
pub(crate) use socket::{PmiSocket, READ_BYTES, ReadResult};
use wireup_agent_core::{Agent, ClientId};
use wireup_pmi::{NodeState, Session};
use wireup_protocol::client::AgentMessage;
use wireup_types::{JobId, ProcId};

#[derive(Debug)]
pub(crate) struct PmiConnection {
    pub id: ProcId,
    pub socket: PmiSocket,
    pub session: Session,
    is_scheduled: bool,
}

#[derive(Debug, Default)]
pub(crate) struct PmiTable {
    connections: HashMap<ClientId, PmiConnection>,
    node: NodeState,
    /// The connections that can make progress, in the order in which they are served.
    scheduled: VecDeque<ClientId>,
}

impl PmiTable {
    pub fn insert(&mut self, client: ClientId, id: ProcId, socket: PmiSocket) {
        let connection =
            PmiConnection { id, socket, session: Session::new(id), is_scheduled: false };
        self.connections.insert(client, connection);
        self.schedule(client);
    }

    pub fn remove(&mut self, client: ClientId) -> Option<PmiConnection> {
        self.connections.remove(&client)
    }

    pub fn get_mut(&mut self, client: ClientId) -> Option<(&mut PmiConnection, &mut NodeState)> {
        Some((self.connections.get_mut(&client)?, &mut self.node))
    }

    pub fn handle_expiry(&mut self, jobs: &[JobId]) {
        jobs.iter().for_each(|&job| self.node.remove_job(job));
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    /// Whether the agent's messages for `client` go to its PMI session.
    #[inline]
    pub fn is_initialized(&self, client: ClientId) -> bool {
        self.connections.get(&client).is_some_and(|connection| connection.session.is_initialized())
    }

    pub fn send_message(&mut self, client: ClientId, message: AgentMessage) {
        if let Some(connection) = self.connections.get_mut(&client) {
            connection.session.handle_message(message);
            self.schedule(client);
        }
    }

    /// Sends `message` to those of `clients` that use PMI, and removes them from the list.
    pub fn broadcast(&mut self, clients: &mut Vec<ClientId>, message: &AgentMessage) {
        clients.retain(|&client| {
            let uses_pmi = self.is_initialized(client);
            if uses_pmi {
                self.send_message(client, message.clone());
            }
            !uses_pmi
        });
    }

    /// Handles an event of the poll set.
    pub fn handle_readiness(&mut self, client: ClientId) {
        if let Some(connection) = self.connections.get_mut(&client) {
            connection.socket.may_be_readable = true;
            self.schedule(client);
        }
    }

    pub fn schedule(&mut self, client: ClientId) {
        if let Some(connection) = self.connections.get_mut(&client)
            && !std::mem::replace(&mut connection.is_scheduled, true)
        {
            self.scheduled.push_back(client);
        }
    }

    pub fn schedule_attribute_waiters(&mut self, agent: &Agent) {
        let waiters = self.node.take_attribute_waiters();
        waiters.filter_map(|id| agent.find_client_by_id(id)).for_each(|id| self.schedule(id));
    }

    #[inline]
    pub fn scheduled_count(&self) -> usize {
        self.scheduled.len()
    }

    pub fn pop_scheduled(&mut self) -> Option<ClientId> {
        let client = self.scheduled.pop_front()?;
        if let Some(connection) = self.connections.get_mut(&client) {
            connection.is_scheduled = false;
        }
        Some(client)
    }
}
