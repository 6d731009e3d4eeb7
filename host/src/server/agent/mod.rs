//! An agent of a resource manager, and the namespaces that it serves. This file handles the
//! resource manager's calls.
//!
//! | Module | Purpose |
//! |---|---|
//! | `address_exchange` | Connects the agents of a namespace that spans nodes. |
//! | `events` | Handles the agent's events. |
//! | `upcalls` | Passes the ranks' calls to the resource manager. |
//! | `failures` | Watches the ranks and the agent. |

mod address_exchange;
mod events;
mod failures;
mod upcalls;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::unix::net::UnixStream,
    sync::{Arc, LazyLock, OnceLock},
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::{Condvar, Mutex};
use wireup_protocol::{
    client::Event,
    heartbeat::select_loss_timeout,
    host::{AgentCommand, AgentConfig, Algorithm, ProcExit},
    service::ServiceResponse,
    tool::JobStatus,
    upcall::{GatherRequest, UPCALLS_KEY, UpcallKind},
    watchdog::Watchdog,
};
use wireup_types::{
    JobId, JobInfo, JobSpec, LinkSettings, ListenAddresses, Members, NodeId, Proc, ProcId, Rank,
    Secret, Status, Value,
};

use super::{
    Callback, ClientInfo, ResourceManager, Result, User,
    inventory::Inventory,
    logging::LogQuota,
    namespace::Namespace,
    options::Options,
    process_sets::ProcessSets,
    signal_pipe::SignalPipe,
    slurm::{HostKind, SlurmStartupBarrier},
    spawn,
    upcall_quota::{Reservation, UpcallQuota},
};
use crate::AgentHandle;

/// The time that an agent has to start, and to exit.
const AGENT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a new namespace waits for an agent that is so far behind that its socket is full.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);

/// What all agents of a server share.
pub(super) struct AgentSettings {
    pub manager: Arc<dyn ResourceManager>,
    pub options: Options,
    /// The value of `WIREUP_LOG`, if logging is enabled.
    pub log_filter: Option<String>,
    pub process_sets: ProcessSets,
    pub inventory: Inventory,
    pub other_namespaces: Arc<dyn OtherNamespaces>,
}

/// An agent's access to the namespaces that it does not serve. Call it without the agent's lock.
pub(super) trait OtherNamespaces: Send + Sync {
    /// Reports that a rank of `agent` has spawned the namespace `name`.
    fn attach_spawned(&self, agent: &Arc<HostedAgent>, name: &str);
    /// Performs [`Upcall::DescribeNamespace`](wireup_protocol::upcall::Upcall::DescribeNamespace).
    fn describe(&self, agent: &HostedAgent, name: &str) -> Result<JobInfo>;
    /// Adds `caller`, a rank of `agent` that has committed `entries`, to a gather.
    fn gather(
        self: Arc<Self>,
        agent: &HostedAgent,
        caller: Proc,
        request: GatherRequest,
        entries: (Bytes, Reservation),
        respond: Callback<ServiceResponse>,
    );
    /// Looks for timeouts and for ranks that have ended. Each agent calls it about once a second, with its
    /// lock held.
    fn handle_tick(self: Arc<Self>);
}

pub(super) struct HostedAgent {
    /// The name of the first namespace. If the job spans nodes, that is the only one.
    name: Arc<str>,
    hostnames: Vec<String>,
    node: NodeId,
    user: User,
    secret: Secret,
    registered_at: Instant,
    host_kind: HostKind,
    is_recoverable: bool,
    settings: Arc<AgentSettings>,
    log_quota: LogQuota,
    /// The name of the agent's socket, once the agent listens.
    socket: OnceLock<String>,
    state: Mutex<State>,
    state_changed: Condvar,
    /// Limits the upcalls for ranks, and status queries.
    upcall_quota: UpcallQuota,
}

#[derive(Default)]
struct State {
    /// `None` before the agent starts and after it exits.
    agent: Option<AgentHandle>,
    signal_pipe: Option<SignalPipe>,
    /// Watches the agent.
    watchdog: Option<Watchdog>,
    /// The agent's addresses, until the address exchange takes them.
    addresses: Option<ListenAddresses>,
    first_client_at: Option<Instant>,
    startup_barrier: Option<SlurmStartupBarrier<Callback<Bytes>>>,
    /// The namespaces that have not been deregistered.
    jobs: BTreeMap<JobId, Job>,
    /// The number of namespaces so far.
    job_count: u32,
    clients: BTreeMap<ProcId, RegisteredClient>,
    status_callbacks: Vec<Callback<JobStatus>>,
    /// The clients with a pending modex request from the resource manager.
    requested_exports: BTreeSet<ProcId>,
    notice_count: usize,
    /// Whether the job continues after a failure, once that is known.
    keep_going: Option<bool>,
    /// Why Slurm could not tell.
    keep_going_error: Option<String>,
    has_all_addresses: bool,
    /// The job continues without this node.
    is_node_lost: bool,
    /// The local ranks have ended, and the agent may exit at any time.
    is_lingering: bool,
    closing: bool,
}

struct Job {
    namespace: Arc<Namespace>,
    /// Forcing it waits until the agent can read the command that registers the namespace.
    registration: Arc<LazyLock<(), Box<dyn FnOnce() + Send>>>,
    /// The ranks that partial aborts have already named to the resource manager.
    aborted: BTreeSet<Rank>,
    /// The resource manager has been asked to abort the whole namespace.
    abort_requested: bool,
    ended_count: u32,
}

struct RegisteredClient {
    info: ClientInfo,
    initialized: bool,
    /// The value of `initialized` that was last reported to the resource manager.
    reported_initialized: bool,
    /// The number of such reports that the resource manager has not completed.
    pending_upcall_count: u8,
    /// The resource manager has not completed the last `client_finalized` upcall that the rank
    /// waited for.
    is_finalize_pending: bool,
    ended: bool,
    has_failed: bool,
    export_callbacks: Vec<Callback<Bytes>>,
}

impl State {
    /// A command to an agent that was asked to exit would fail, and interrupt its orderly shutdown.
    fn get_active_agent(&self) -> Option<&AgentHandle> {
        self.agent.as_ref().filter(|_| !self.closing)
    }

    fn send_command(&self, command: AgentCommand) {
        if let Some(agent) = self.get_active_agent() {
            agent.send_command(command);
        }
    }

    /// Passes `callback` the entries that rank `id` has committed for other nodes.
    fn request_export(&mut self, id: ProcId, callback: Callback<Bytes>) -> Result {
        self.agent.as_ref().ok_or(Status::ERR_NOT_FOUND)?;
        let callbacks =
            &mut self.clients.get_mut(&id).ok_or(Status::ERR_NOT_FOUND)?.export_callbacks;
        callbacks.push(callback);
        if callbacks.len() == 1 {
            self.send_command(AgentCommand::ExportModex(id));
        }
        Ok(())
    }

    /// PMIx does not pass the exit status. The resource manager acts on that itself.
    fn mark_terminated(&mut self, id: ProcId) -> Result {
        let client = self.clients.get_mut(&id).ok_or(Status::ERR_NOT_FOUND)?;
        if std::mem::replace(&mut client.ended, true) {
            return Ok(());
        }
        self.send_command(AgentCommand::ProcExited(id, ProcExit::Code(0)));
        let job = self.jobs.get_mut(&id.job).ok_or(Status::ERR_NOT_FOUND)?;
        job.ended_count += 1;
        if job.ended_count == job.namespace.size() {
            self.send_command(AgentCommand::JobEnded(id.job, Status::SUCCESS, None));
        }
        Ok(())
    }
}

impl HostedAgent {
    /// Starts an agent as `user`, for `namespace` and for the later ones that it
    /// [can serve](Self::can_serve).
    pub fn start(
        namespace: &Namespace,
        node: NodeId,
        user: User,
        settings: Arc<AgentSettings>,
    ) -> Result<Arc<Self>> {
        let agent = Arc::new(Self {
            name: namespace.name.clone(),
            hostnames: namespace.registration.hostnames.clone(),
            node,
            user,
            secret: Secret::generate().map_err(|_| Status::ERR_INIT)?,
            registered_at: namespace.registered_at,
            host_kind: namespace.host_kind,
            is_recoverable: namespace.registration.is_recoverable,
            settings,
            log_quota: LogQuota::default(),
            socket: OnceLock::new(),
            state: Mutex::default(),
            state_changed: Condvar::new(),
            upcall_quota: UpcallQuota::default(),
        });
        agent.start_process(&namespace.registration.job).map_err(|error| {
            let executable = agent.settings.options.executable.display();
            agent.write_notice(&format!("cannot start {executable} as user {}: {error}", user.0));
            Status::ERR_INIT
        })?;
        Ok(agent)
    }

    fn start_process(self: &Arc<Self>, job: &JobSpec) -> io::Result<()> {
        let AgentSettings { manager, options, log_filter, .. } = &*self.settings;
        let config = AgentConfig {
            log_filter: log_filter.clone(),
            node: self.node,
            hostnames: self.hostnames.clone(),
            links: LinkSettings { secret: self.secret.clone(), ..options.links.clone() },
            algorithm: Algorithm::Auto,
            keep_going: false,
            skip_default_handlers: false,
            under_resource_manager: true,
            host_issues_credentials: manager.issues_credentials(),
            node_timeout: options.links.link_timeout,
            loss_timeout: select_loss_timeout(options.node_timeout, false),
            processes_on_machine: job.proc_map.ranks_on(self.node).count() as u32 + 1,
        };
        let (signal_pipe, limit_source, event_handler) =
            (SignalPipe::new()?, self.clone(), self.clone());
        let mut state = self.state.lock();
        let agent = AgentHandle::start(
            |socket| spawn::start_agent(&options.executable, self.user, socket, &signal_pipe),
            &config,
            move || limit_source.get_max_event_bytes(),
            move |event| event_handler.handle_agent_event(event),
        )?;
        (state.agent, state.signal_pipe) = (Some(agent), Some(signal_pipe));
        let barrier_timeout = config.node_timeout.max(config.loss_timeout / 10);
        state.startup_barrier =
            self.host_kind.create_startup_barrier(job, self.node, barrier_timeout);
        state.watchdog =
            Some(Watchdog::new(Instant::now(), config.node_timeout, config.loss_timeout));
        let agent = self.clone();
        thread::Builder::new().name("ranks".into()).spawn(move || agent.poll_processes()).map(drop)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The names of the agent's nodes.
    pub fn hostnames(&self) -> &[String] {
        &self.hostnames
    }

    /// The resource manager's name for this node.
    pub fn get_hostname(&self) -> &str {
        &self.hostnames[self.node.0 as usize]
    }

    /// Whether the registered rank `id` has ended, or can no longer reach the agent.
    pub fn has_ended(&self, id: ProcId) -> bool {
        let state = self.state.lock();
        state.agent.is_none() || state.clients.get(&id).is_some_and(|client| client.ended)
    }

    pub fn user(&self) -> User {
        self.user
    }

    pub fn is_owned_by(&self, uid: u32) -> bool {
        self.user.0 == uid
    }

    /// The name of the agent's socket, once the agent listens. Takes no lock.
    pub fn socket(&self) -> Option<&String> {
        self.socket.get()
    }

    /// The number of ranks on this node.
    pub fn count_local_ranks(&self) -> usize {
        let state = self.state.lock();
        let maps = state.jobs.values().map(|job| &job.namespace.registration.job.proc_map);
        maps.map(|proc_map| proc_map.ranks_on(self.node).count()).sum()
    }

    /// Whether `namespace` can be added. The agents of several nodes would have to number their
    /// namespaces alike, and a resource manager may register those in any order.
    pub fn can_serve(&self, namespace: &Namespace) -> bool {
        self.hostnames.len() == 1
            && namespace.has_one_node()
            && [self.host_kind, namespace.host_kind] == [HostKind::Generic; 2]
            && self.is_recoverable == namespace.registration.is_recoverable
            && self.state.lock().get_active_agent().is_some()
    }

    /// Registers `namespace` with the agent, and returns its ID there.
    pub fn add_job(&self, namespace: &Arc<Namespace>) -> JobId {
        let mut state = self.state.lock();
        let id = JobId(state.job_count);
        state.job_count += 1;
        let mut spec = JobSpec { id, ..namespace.registration.job.clone() };
        // Slurm's upcalls for these calls only return `PMIX_ERR_NOT_SUPPORTED`.
        if self.host_kind == HostKind::Generic {
            let kinds = self.settings.manager.list_upcalls();
            let bits = kinds
                .into_iter()
                .chain([UpcallKind::QueryServer, UpcallKind::DescribeNamespace])
                .map(UpcallKind::to_bit);
            spec.info.push((Rank::WILDCARD, UPCALLS_KEY.into(), Value::U32(bits.sum())));
        }
        state.send_command(AgentCommand::RegisterJob(spec));
        let flush = state.get_active_agent().map(AgentHandle::prepare_flush);
        let wait_until_sent = || flush.into_iter().for_each(|flush| flush(REGISTRATION_TIMEOUT));
        let job = Job {
            namespace: namespace.clone(),
            registration: Arc::new(LazyLock::new(Box::new(wait_until_sent))),
            aborted: BTreeSet::new(),
            abort_requested: false,
            ended_count: 0,
        };
        state.jobs.insert(id, job);
        id
    }

    /// Ends a namespace that runs only on this node. The agent keeps serving the others.
    pub fn end_job(&self, job: JobId) {
        let mut state = self.state.lock();
        let Some(Job { namespace, ended_count, .. }) = state.jobs.remove(&job) else { return };
        for id in (0..namespace.size()).map(|rank| ProcId { job, rank: Rank(rank) }) {
            let client = state.clients.remove(&id);
            if client.as_ref().is_none_or(|client| !client.ended) {
                state.send_command(AgentCommand::ProcExited(id, ProcExit::Code(0)));
            }
            let callbacks = client.map(|client| client.export_callbacks).unwrap_or_default();
            state.requested_exports.remove(&id);
            callbacks.into_iter().for_each(|callback| callback(Err(Status::ERR_NOT_FOUND)));
        }
        if ended_count < namespace.size() {
            state.send_command(AgentCommand::JobEnded(job, Status::SUCCESS, None));
        }
    }

    /// Registers a rank that the resource manager has placed on `node`, once the agent listens.
    pub fn register_client(
        &self,
        job: JobId,
        info: ClientInfo,
        node: NodeId,
        user: User,
    ) -> Result {
        if (self.node, self.user.0) != (node, user.0) {
            return Err(Status::ERR_BAD_PARAM);
        }
        // The resource manager may start the rank as soon as this returns, and the agent refuses a rank
        // of a namespace that it cannot know yet.
        let registration = self.state.lock().jobs.get(&job).map(|job| job.registration.clone());
        registration.inspect(|registration| *LazyLock::force(registration));
        let mut state = self.state.lock();
        let is_starting = |state: &mut State| state.agent.is_some() && self.socket.get().is_none();
        self.state_changed.wait_while_for(&mut state, is_starting, AGENT_TIMEOUT);
        self.socket.get().ok_or(Status::ERR_INIT)?;
        let Proc { namespace, rank } = &info.proc;
        tracing::debug!(%namespace, %rank, uid = user.0, "registered a client");
        state.clients.entry(ProcId { job, rank: *rank }).or_insert(RegisteredClient {
            info,
            initialized: false,
            reported_initialized: false,
            pending_upcall_count: 0,
            is_finalize_pending: false,
            ended: false,
            has_failed: false,
            export_callbacks: Vec::new(),
        });
        Ok(())
    }

    pub fn deregister_client(&self, job: JobId, rank: Rank) -> Result {
        self.state.lock().mark_terminated(ProcId { job, rank })
    }

    pub fn pass_connection(&self, socket: &UnixStream) {
        let state = self.state.lock();
        state.get_active_agent().into_iter().for_each(|agent| agent.pass_connection(socket));
    }

    pub fn export_modex(self: &Arc<Self>, id: ProcId, callback: Callback<Bytes>) -> Result {
        let mut state = self.state.lock();
        if let Some(barrier) = &mut state.startup_barrier {
            // Slurm makes this call only for a remote node, whose only request is the barrier's.
            let action = barrier.handle_child_request(callback);
            self.run_barrier_action(&mut state, action);
            return Ok(());
        }
        state.request_export(id, callback)?;
        state.requested_exports.insert(id);
        Ok(())
    }

    /// Whether the agent is far behind in reading its commands.
    pub fn is_backed_up(&self) -> bool {
        self.state.lock().get_active_agent().is_some_and(AgentHandle::is_backed_up)
    }

    /// Delivers `event` to the local ranks among `targets`, or to all local ranks.
    pub fn deliver_event(&self, targets: Option<&[Proc]>, event: &Event) {
        let state = self.state.lock();
        let resolve = |proc: &Proc| {
            let (&id, job) =
                state.jobs.iter().find(|(_, job)| job.namespace.name == proc.namespace)?;
            let size = job.namespace.size();
            match proc.rank {
                Rank::WILDCARD => Some((id, 0..size)),
                Rank(rank) => (rank < size).then(|| (id, rank..rank + 1)),
            }
        };
        let targets = targets.map(|procs| procs.iter().filter_map(resolve).collect::<Members>());
        state.send_command(AgentCommand::DeliverEvent(targets, event.clone()));
    }

    pub fn query_job_status(&self, callback: Callback<JobStatus>) {
        let mut state = self.state.lock();
        if let (Some(_), Ok(reservation)) = (&state.agent, self.upcall_quota.reserve(0)) {
            state.status_callbacks.push(reservation.release_on_call(callback));
            state.send_command(AgentCommand::QueryJobStatus);
        }
    }

    /// Asks the agent to exit, waits for it, and kills it after [`AGENT_TIMEOUT`].
    pub fn close(&self) {
        self.flush_log();
        let mut state = self.state.lock();
        state.signal_pipe.iter().for_each(SignalPipe::send_signal);
        let is_aborted = state.jobs.values().any(|job| job.abort_requested);
        if state.has_all_addresses && !is_aborted {
            match self.host_kind {
                HostKind::Slurm => self.wait_for_step_end(&mut state),
                HostKind::Generic => self.wait_for_handover(&mut state),
            }
        }
        state.closing = true;
        state.agent.iter().for_each(AgentHandle::request_exit);
        self.state_changed.wait_while_for(&mut state, |state| state.agent.is_some(), AGENT_TIMEOUT);
        (state.agent, state.signal_pipe) = (None, None);
    }
}
