//! The client's I/O: a connection to the node's agent, or the loopback connection of a singleton.

mod agent;
mod handshake;
mod segments;
mod singleton;

use std::{io, sync::Arc};

pub use agent::PipeEnds;
use agent::{AgentChannel, UnsentTimeout};
pub use segments::{LIVENESS_CHECK_INTERVAL, Segments};
use singleton::Singleton;
pub use singleton::{LocalState, Loopback};
use wireup_protocol::client::{AgentMessage, ChannelInit, ClientInit, ClientRequest};
use wireup_protocol::store::{self, StoreKey};
use wireup_shm::ArenaReader;
use wireup_types::Encoded;
use wireup_types::JobInfo;

use crate::{
    error::{ConnectError, Result},
    protocol::agent_monitor::AgentMonitor,
    resolve::read_own_job_info,
};

/// All threads may use it at once. Sending and receiving also need the [`PipeEnds`].
pub struct Connection {
    segments: Segments,
    kind: ConnectionKind,
}

#[expect(clippy::large_enum_variant, reason = "a box would add an indirection to every Get")]
enum ConnectionKind {
    Agent(AgentChannel),
    Singleton(Singleton),
}

/// A new connection, and what it tells the client about its job.
pub struct Established {
    pub connection: Connection,
    pub pipe_ends: PipeEnds,
    pub init: ClientInit,
    pub channel_init: ChannelInit,
    pub job: Arc<JobInfo>,
}

impl Connection {
    /// Connects to the agent that the environment names.
    pub fn open_agent() -> std::result::Result<Established, ConnectError> {
        let (segments, channel) = AgentChannel::connect()?;
        let mut pipe_ends = PipeEnds::default();
        let (init, channel_init) = channel.receive_init(&segments, &mut pipe_ends)?;
        let job = read_own_job_info(channel.store(), init.id.job)
            .ok_or_else(|| io::Error::other("its store has no description of this job"))?;
        let connection = Self { segments, kind: ConnectionKind::Agent(channel) };
        Ok(Established { connection, pipe_ends, init, channel_init, job })
    }

    /// Creates the connection of a process that has no launcher and no agent.
    pub fn open_singleton() -> io::Result<Established> {
        let (singleton, init, job) = Singleton::create_job();
        let kind = ConnectionKind::Singleton(singleton);
        let connection = Self { segments: Segments::create_private()?, kind };
        let (pipe_ends, channel_init) = Default::default();
        Ok(Established { connection, pipe_ends, init, channel_init, job: job.into() })
    }

    #[inline]
    pub fn segments(&self) -> &Segments {
        &self.segments
    }

    /// The node's store, which only an agent provides.
    #[inline]
    pub fn store(&self) -> Option<&ArenaReader> {
        self.agent().map(AgentChannel::store)
    }

    /// Calls `read` with the value of `key` in the node's store. Fails with `ERR_NOMEM` if the search
    /// reaches a part of the store for which there is no address space.
    #[inline]
    pub fn read_stored<R>(
        &self,
        key: &StoreKey<'_>,
        read: impl FnOnce(Encoded<'_>) -> R,
    ) -> Result<Option<R>> {
        self.store().map_or(Ok(None), |store| store::read(store, self.segments.pins(), key, read))
    }

    /// Sends `request`. A singleton executes it immediately against `local`, and returns what an
    /// agent would send back later.
    pub fn send(
        &self,
        pipe_ends: &mut PipeEnds,
        monitor: &mut AgentMonitor,
        unsent_timeout: UnsentTimeout<'_>,
        local: LocalState<'_>,
        request: &ClientRequest,
    ) -> Result<Option<Loopback>> {
        match &self.kind {
            ConnectionKind::Agent(agent) => agent
                .send(&self.segments, pipe_ends, monitor, unsent_timeout, request)
                .map(|()| None),
            ConnectionKind::Singleton(singleton) => {
                singleton.handle_request(&self.segments, local, request)
            }
        }
    }

    /// Returns the next message from the agent, if one has arrived. An error closes the connection.
    #[inline]
    pub fn receive(&self, pipe_ends: &mut PipeEnds) -> io::Result<Option<AgentMessage>> {
        self.agent().map_or(Ok(None), |agent| agent.receive(&self.segments, pipe_ends))
    }

    /// Fails with `ERR_LOST_CONNECTION` if the agent has closed the connection.
    pub fn check_liveness(&self) -> Result<()> {
        self.agent().map_or(Ok(()), AgentChannel::check_liveness)
    }

    /// Closes the connection to an agent that has not responded for `silence`, and says so.
    pub fn disconnect_silent_agent(&self, silence: std::time::Duration) {
        self.agent().inspect(|agent| agent.disconnect_silent_agent(silence));
    }

    /// Closes the connection immediately, even if another process has inherited its socket.
    pub fn shutdown(&self) {
        self.agent().inspect(|agent| agent.shutdown());
    }

    /// Whether this process is a forked child, which maps its parent's segments but must not use them.
    pub fn is_inherited(&self) -> bool {
        self.agent().is_some_and(AgentChannel::is_inherited)
    }

    #[inline]
    fn agent(&self) -> Option<&AgentChannel> {
        match &self.kind {
            ConnectionKind::Agent(agent) => Some(agent),
            ConnectionKind::Singleton(_) => None,
        }
    }
}
