//! The data that a client's threads share.

use std::{
    ops::Deref,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard, RwLock};
use wireup_protocol::{
    client::{Event, Response},
    sequence_numbers::SequenceTable,
};
use wireup_topology::Discovery;
use wireup_types::{Members, Status};

use super::starting_calls::{StartingCall, StartingCalls};
use crate::{
    connection::{Connection, Established, PipeEnds, Segments},
    error::Result,
    procs::GroupDescription,
    protocol::{
        agent_monitor::AgentMonitor,
        barriers::BarrierTable,
        groups::GroupTable,
        handler_chain::HandlerChain,
        handlers::{EventQuota, Handler, HandlerTable},
        invitations::InvitationTable,
        local_store::LocalStore,
        requests::RequestTable,
        staged_puts::StagedPuts,
        tasks::TaskQueue,
    },
    resolve::{Identity, JobInfoCache, Resolver},
};

/// A reference-counted handle to one client's data.
#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

pub struct Shared {
    pub me: Identity,
    pub connection: Connection,
    /// Has its own lock, so that a Get does not contend with collectives.
    pub local_store: RwLock<LocalStore>,
    /// Whether `local_store` has values about other processes. Until then, their Gets skip its lock.
    pub has_values_of_others: AtomicBool,
    pub starting_calls: StartingCalls,
    /// The node's topology, loaded on first use. It is `None` if hwloc is unavailable.
    pub topology: OnceLock<Option<Discovery>>,
    /// Whether every process on the machine can have its own CPU, so that a wait may spin.
    pub(super) may_spin: bool,
    pub(super) client_index: u32,
    jobs: RwLock<JobInfoCache>,
    state: Mutex<State>,
    pid: u32,
    is_finalizing: AtomicBool,
}

/// The protocols' state. No thread sleeps or runs a user's callback while it holds the lock, except
/// to wait for space in the pipe to the agent.
pub struct State {
    pub groups: GroupTable,
    pub handlers: HandlerTable<HandlerFunction>,
    pub invitations: InvitationTable<InvitationWaiter>,
    pub sequence_numbers: SequenceTable,
    pub staged_puts: StagedPuts,
    /// The processes with which this one has completed a collective that collects data.
    pub collected_peers: Members,
    /// The number of calls that may add a record about another namespace before the next [sweep](super::expiry).
    pub(super) calls_until_sweep: usize,
    /// The number of threads that have waited for a call for more than a second.
    pub(super) blocked_thread_count: u64,
    pub(super) agent_monitor: AgentMonitor,
    pub barriers: BarrierTable<Continuation>,
    pub(super) event_quota: EventQuota,
    pub(super) requests: RequestTable<Continuation>,
    pub(super) tasks: TaskQueue<JoinHandle<()>>,
    pub(super) pipe_ends: PipeEnds,
    /// The error of every call, once the client is finalized or has lost its agent.
    pub(super) close_status: Option<Status>,
}

/// Completes a call with its result `T`. It runs with the state locked.
pub type Continuation<T = Response> = Box<dyn FnOnce(&Runtime, &mut State, Result<T>) + Send>;

/// A call that waits for an invitation to end.
pub struct InvitationWaiter {
    pub notify_termination: bool,
    pub continuation: Continuation<GroupDescription>,
}

/// The function of an event handler. It runs on the progress thread, with the state unlocked.
pub struct HandlerFunction(pub Box<dyn Fn(HandlerInvocation) + Send + Sync>);

/// One call of one event handler.
pub struct HandlerInvocation {
    pub runtime: Runtime,
    pub handler: Arc<Handler<HandlerFunction>>,
    /// The event as this handler receives it.
    pub event: Arc<Event>,
    /// The later handlers. It is `None` once this handler has finished.
    pub chain: Option<HandlerChain<HandlerFunction>>,
}

impl Runtime {
    pub fn new(
        Established { connection, pipe_ends, init, channel_init, job }: Established,
        may_spin: bool,
    ) -> Self {
        let proc = wireup_types::Proc::new(job.namespace.clone(), init.id.rank);
        let state = State {
            groups: GroupTable::default(),
            handlers: HandlerTable::default(),
            invitations: InvitationTable::default(),
            sequence_numbers: init.sequence_numbers,
            staged_puts: StagedPuts::default(),
            collected_peers: Members::default(),
            calls_until_sweep: super::expiry::MIN_SWEEP_INTERVAL,
            blocked_thread_count: 0,
            agent_monitor: AgentMonitor::new(init.node_timeout),
            barriers: BarrierTable::default(),
            event_quota: EventQuota::default(),
            requests: RequestTable::default(),
            tasks: TaskQueue::default(),
            pipe_ends,
            close_status: None,
        };
        Self(Arc::new(Shared {
            me: Identity { proc, id: init.id, node: init.node, job },
            connection,
            local_store: RwLock::default(),
            has_values_of_others: AtomicBool::new(false),
            starting_calls: StartingCalls::default(),
            topology: OnceLock::new(),
            may_spin,
            client_index: channel_init.client_index,
            jobs: RwLock::default(),
            state: Mutex::new(state),
            pid: std::process::id(),
            is_finalizing: AtomicBool::new(false),
        }))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Returns `None` if another thread holds the lock until `deadline`.
    #[inline]
    pub fn lock_until(&self, deadline: Option<Instant>) -> Option<MutexGuard<'_, State>> {
        deadline.map_or_else(|| Some(self.lock()), |deadline| self.state.try_lock_until(deadline))
    }

    /// Returns `None` if another thread holds the lock for `timeout`.
    #[inline]
    pub fn try_lock_for(&self, timeout: Duration) -> Option<MutexGuard<'_, State>> {
        self.state.try_lock_for(timeout)
    }

    /// Locks the state for a new call. Fails if the client is finalized or has lost its agent.
    #[inline]
    pub fn lock_open(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.lock();
        state.check_open().map(|()| state)
    }

    /// Like [`lock_open`](Self::lock_open), for a call that may have a `timeout`. Keep the second
    /// result until the call's request has been sent.
    #[inline]
    pub fn lock_for_call(
        &self,
        timeout: Option<Duration>,
    ) -> Result<(MutexGuard<'_, State>, Option<StartingCall<'_>>)> {
        let call = self.starting_calls.add_call(timeout);
        Ok((self.lock_open()?, call))
    }

    #[inline]
    pub fn resolver(&self) -> Resolver<'_> {
        Resolver::new(&self.me, &self.jobs, self.connection.store())
    }

    #[inline]
    pub(super) fn segments(&self) -> &Segments {
        self.connection.segments()
    }

    /// Whether the calling process is a forked child of the one that created the client.
    pub fn is_forked_child(&self) -> bool {
        std::process::id() != self.pid
    }

    /// Fails with `ERR_INIT` for every caller but the first.
    pub fn begin_finalize(&self) -> Result<()> {
        if self.is_finalizing.swap(true, Ordering::Relaxed) {
            Err(Status::ERR_INIT)
        } else {
            Ok(())
        }
    }
}

impl Deref for Runtime {
    type Target = Shared;

    #[inline]
    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl State {
    /// Fails with `ERR_INIT` after a finalize, and with `ERR_LOST_CONNECTION` if the agent is lost.
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.close_status.map_or(Ok(()), Err)
    }
}
