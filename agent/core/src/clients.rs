//! The ranks of this node, from before they start until their namespace expires.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Index, IndexMut},
};

use foldhash::HashMap;
use wireup_protocol::{
    client::RequestId, collective::ContextId, host::ProcExit, sequence_numbers::SequenceTable,
};
use wireup_types::{IdMap, JobId, Members, ProcId, limits::GROUPS};

use crate::{
    interface::ClientId,
    quota::{Quota, Reservation},
};

/// A request that awaits its response. The response is dropped if the rank has finalized since.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PendingRequest {
    pub client: ClientId,
    pub id: RequestId,
    pub reservation: Reservation,
    init_count: u32,
}

/// The rank, its number of `PMIx_Init` calls, and the request ID.
pub(crate) type RequestKey = (ClientId, u32, u64);

impl PendingRequest {
    pub fn get_key(&self) -> RequestKey {
        (self.client, self.init_count, self.id.0)
    }

    pub fn with_id(self, id: RequestId) -> Self {
        Self { id, ..self }
    }
}

/// The state of a rank's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Connection {
    /// Before `PMIx_Init` or after `PMIx_Finalize`.
    Uninitialized,
    Open,
    /// The rank is finalizing, and gets no further response.
    Quiesced,
    /// The connection has ended without `PMIx_Finalize`.
    Broken,
}

/// One rank.
#[derive(Debug)]
pub(crate) struct ClientState {
    pub id: ProcId,
    pub quota: Quota,
    /// Zero until the host or the connection reveals it.
    pub pid: i32,
    /// How the process ended, once the host has reported that.
    pub exit: Option<ProcExit>,
    connection: Connection,
    init_count: u32,
    /// Kept from `PMIx_Finalize` to the next `PMIx_Init`.
    sequence_numbers: SequenceTable,
    /// The processes that the rank has asked the host to abort.
    aborted: Members,
    /// The namespaces of each group that the rank holds, if there are several. They do not expire.
    group_jobs: BTreeMap<ContextId, Box<[JobId]>>,
    agent_collectives: u32,
    is_terminated: bool,
}

impl ClientState {
    /// Whether the rank is between `PMIx_Init` and `PMIx_Finalize`, or terminated there.
    pub fn is_initialized(&self) -> bool {
        self.connection != Connection::Uninitialized
    }

    /// Whether the rank has called `PMIx_Init` at any time.
    pub fn has_connected(&self) -> bool {
        self.init_count > 0
    }

    /// Whether the rank's process has ended or the rank has failed.
    pub fn is_terminated(&self) -> bool {
        self.is_terminated
    }

    /// Whether the agent still handles the rank's requests.
    pub fn is_connected(&self) -> bool {
        matches!(self.connection, Connection::Open | Connection::Quiesced)
    }

    /// Handles `PMIx_Init`, and returns the sequence numbers of the last `PMIx_Finalize`.
    pub fn connect(&mut self) -> SequenceTable {
        self.connection = Connection::Open;
        self.init_count += 1;
        std::mem::take(&mut self.sequence_numbers)
    }

    pub fn quiesce(&mut self) {
        self.connection = Connection::Quiesced;
    }

    pub fn finalize(&mut self, sequence_numbers: SequenceTable) {
        self.connection = Connection::Uninitialized;
        self.sequence_numbers = sequence_numbers;
        self.group_jobs.clear();
    }

    /// Records that the rank holds `group`, whose `members` span namespaces.
    pub fn add_group(&mut self, group: ContextId, members: &Members) {
        if self.group_jobs.len() < GROUPS.max {
            self.group_jobs.insert(group, members.jobs().collect());
        }
    }

    pub fn remove_group(&mut self, group: ContextId) {
        self.group_jobs.remove(&group);
    }

    /// Ends the connection without `PMIx_Finalize`, if there is one.
    pub fn disconnect(&mut self) {
        if self.is_connected() {
            self.connection = Connection::Broken;
        }
    }

    /// Returns whether `targets` has a process that the rank has not asked to abort before.
    pub fn add_abort_targets(&mut self, targets: &Members) -> bool {
        let aborted = self.aborted.union(targets);
        std::mem::replace(&mut self.aborted, aborted) != self.aborted
    }

    /// Changes the number of node-local collectives that wait for the rank, and returns it.
    pub fn add_agent_collectives(&mut self, change: i32) -> u32 {
        self.agent_collectives = self.agent_collectives.wrapping_add_signed(change);
        self.agent_collectives
    }
}

/// All ranks of this node.
#[derive(Debug, Default)]
pub(crate) struct ClientTable {
    clients: IdMap<ClientId, ClientState>,
    /// The number of ranks so far.
    client_count: u32,
    /// The ranks that have not terminated. A job that spawns may have had many more.
    live: BTreeSet<ClientId>,
    by_proc: HashMap<ProcId, ClientId>,
}

impl ClientTable {
    pub fn add(&mut self, id: ProcId) -> ClientId {
        let client = ClientId(self.client_count);
        self.client_count += 1;
        self.by_proc.insert(id, client);
        self.live.insert(client);
        self.clients.push(
            client,
            ClientState {
                id,
                quota: Quota::default(),
                pid: 0,
                exit: None,
                connection: Connection::Uninitialized,
                init_count: 0,
                sequence_numbers: SequenceTable::default(),
                aborted: Members::default(),
                group_jobs: BTreeMap::new(),
                agent_collectives: 0,
                is_terminated: false,
            },
        );
        client
    }

    pub fn find(&self, id: ProcId) -> Option<ClientId> {
        self.by_proc.get(&id).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (ClientId, &ClientState)> {
        self.clients.iter()
    }

    pub fn iter_live(&self) -> impl Iterator<Item = ClientId> {
        self.live.iter().copied()
    }

    /// Unlike an index, this accepts a rank whose namespace has expired.
    pub fn is_live(&self, client: ClientId) -> bool {
        self.live.contains(&client)
    }

    /// Lists the namespaces that must not expire: those in the ranks' groups, and those of ranks for which
    /// a protocol holds a request. The list has duplicates.
    pub fn list_used_jobs(&self) -> impl Iterator<Item = JobId> {
        self.iter().flat_map(|(_, state)| {
            let own_job = state.quota.is_in_use().then_some(state.id.job);
            state.group_jobs.values().flatten().copied().chain(own_job)
        })
    }

    /// Removes the ranks of the ascending `jobs`, and returns them in ascending order.
    pub fn remove_jobs(&mut self, jobs: &[JobId]) -> Vec<ClientId> {
        let removed = self.by_proc.extract_if(|id, _| jobs.binary_search(&id.job).is_ok());
        let mut clients = Vec::from_iter(removed.map(|(_, client)| client));
        clients.sort_unstable();
        self.clients.remove_all(&clients);
        clients
    }

    pub fn count_live(&self) -> usize {
        self.live.len()
    }

    pub fn mark_terminated(&mut self, client: ClientId) {
        self.live.remove(&client);
        self[client].disconnect();
        self[client].is_terminated = true;
        self[client].sequence_numbers = SequenceTable::default();
        self[client].group_jobs.clear();
    }

    /// Counts the live ranks that are not in the first namespace.
    pub fn count_spawned(&self) -> u32 {
        self.live.iter().rev().take_while(|&&client| self[client].id.job != JobId(0)).count() as u32
    }

    pub fn create_request(
        &self,
        client: ClientId,
        id: RequestId,
        reservation: Reservation,
    ) -> PendingRequest {
        PendingRequest { client, id, reservation, init_count: self[client].init_count }
    }

    /// Whether the connection that sent `request` still takes responses.
    pub fn expects_response(&self, request: &PendingRequest) -> bool {
        let state = &self[request.client];
        state.init_count == request.init_count && state.connection == Connection::Open
    }
}

impl Index<ClientId> for ClientTable {
    type Output = ClientState;

    fn index(&self, client: ClientId) -> &ClientState {
        &self.clients[client]
    }
}

impl IndexMut<ClientId> for ClientTable {
    fn index_mut(&mut self, client: ClientId) -> &mut ClientState {
        &mut self.clients[client]
    }
}
