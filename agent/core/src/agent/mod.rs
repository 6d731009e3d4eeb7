//! The agent's state machine, which dispatches each input to the protocols.
//!
//! | Module | Handles |
//! |---|---|
//! | `client_requests` | Requests of local ranks. |
//! | `host_commands` | Commands of the host. |
//! | `peer_messages` | Messages of other agents and of the failure detector. |
//! | `supervision` | Stalls, link outages and calls that outlive their timeout. |
//! | `membership` | Failure and deadlock detection without a launcher. |
//! | `deadlock` | Reports an idle node, and fails the calls of a deadlock. |
//! | `expiry` | The expiry of ended namespaces, which concerns every protocol. |
//! | `termination` | The end of a rank or a node, which concerns every protocol. |

mod client_requests;
mod deadlock;
mod expiry;
mod host_commands;
mod membership;
mod peer_messages;
mod supervision;
mod termination;
#[cfg(test)]
mod tests;

use std::time::Instant;

use foldhash::HashMap;
use wireup_collectives::AlgorithmConfig;
use wireup_protocol::{
    client::ClientInit,
    host::{AgentConfig, AgentEvent, HostRequestId},
    peer::PeerMessage,
    store::StoreKey,
};
use wireup_shm::ArenaReader;
use wireup_types::{
    CleanupEntry, JobId, JobInfo, NodeId, Proc, ProcId, Rank, Status, limits::EVENT_BYTES,
};

use crate::{
    bootstrap::BootstrapTable,
    cleanup::CleanupTable,
    clients::PendingRequest,
    collective::{CollectiveTable, Dependencies, EngineEvent, select_algorithm},
    context::Context,
    credentials::Credentials,
    directory::{DirectoryPrimary, DirectoryReplica},
    dmodex::{CommittedValues, DmodexClient, DmodexServer},
    error::{AgentError, ConnectError, Result},
    expiry::{ExpiryPolicy, ExpiryRounds},
    interface::{ClientId, Environment, Input, Output},
    lease::Lease,
    liveness::Liveness,
    resource_manager::{ResourceManagerMode, ShutdownMode},
    status::StatusQueries,
    store::{CommitLogs, EndedNamespaces, Store},
    timers::Timer,
    topology::TopologyCache,
};

/// One node's part in a job.
///
/// To drive it, pass each event to [`handle_input`](Self::handle_input), and call
/// [`handle_timeout`](Self::handle_timeout) when the time of [`poll_timeout`](Self::poll_timeout) has
/// come. After every such call, call [`poll_output`](Self::poll_output) until it returns `None`, and
/// perform each output before polling the next. The same inputs always give the same outputs.
pub struct Agent {
    keep_going: bool,
    skip_default_handlers: bool,
    host_issues_credentials: bool,
    processes_on_machine: u32,
    context: Context,
    store: Store,
    logs: CommitLogs,
    ended_namespaces: EndedNamespaces,
    expiry: ExpiryRounds,
    liveness: Liveness,
    collectives: CollectiveTable,
    bootstrap: BootstrapTable,
    dmodex_client: DmodexClient,
    dmodex_server: DmodexServer,
    directory_replica: DirectoryReplica,
    directory_primary: DirectoryPrimary,
    status_queries: StatusQueries,
    cleanup: CleanupTable,
    credentials: Credentials,
    topology: TopologyCache,
    /// Present until the first namespace is registered, to which these messages may refer. Other
    /// nodes can start their ranks before this node's host has sent that command.
    early_messages: Option<Vec<(NodeId, PeerMessage)>>,
    /// The calls that the host executes.
    host_requests: HashMap<HostRequestId, PendingRequest>,
    last_host_request_id: u64,
    /// The namespace of the last `ExitedUninitialized` event.
    last_uninitialized_job: Option<JobId>,
    /// Present while a launcher's failure detector watches this node.
    lease: Option<Lease>,
    /// Present if the host is not wireup's launcher.
    resource_manager: Option<ResourceManagerMode>,
}

impl Agent {
    /// Creates the agent of a node that has no namespace yet.
    pub fn new(
        config: &AgentConfig,
        environment: Environment,
        may_use_verbs: bool,
        now: Instant,
    ) -> Result<Self> {
        Self::with_parameters(
            config,
            select_algorithm(config.algorithm, may_use_verbs),
            ExpiryPolicy::default(),
            environment,
            now,
        )
    }

    /// Like [`new`](Self::new), with explicit parameters in place of `config.algorithm` and the default expiry policy.
    pub fn with_parameters(
        config: &AgentConfig,
        algorithm: AlgorithmConfig,
        expiry: ExpiryPolicy,
        Environment { arena, page_size, uid, gid }: Environment,
        now: Instant,
    ) -> Result<Self> {
        let context = Context::new(config, now);
        let mut agent = Self {
            keep_going: config.keep_going,
            skip_default_handlers: config.skip_default_handlers,
            host_issues_credentials: config.host_issues_credentials,
            processes_on_machine: config.processes_on_machine,
            store: Store::new(arena, page_size, config.hostnames.len())?,
            ended_namespaces: EndedNamespaces::default(),
            expiry: ExpiryRounds::new(expiry),
            logs: CommitLogs::default(),
            liveness: Liveness::default(),
            collectives: CollectiveTable::new(&context, algorithm),
            bootstrap: BootstrapTable::default(),
            dmodex_client: DmodexClient::default(),
            dmodex_server: DmodexServer::default(),
            directory_replica: DirectoryReplica::new(),
            directory_primary: DirectoryPrimary::default(),
            status_queries: StatusQueries::default(),
            cleanup: CleanupTable::default(),
            credentials: Credentials::new(config.links.secret.clone(), uid, gid),
            topology: TopologyCache::default(),
            early_messages: Some(Vec::new()),
            host_requests: HashMap::default(),
            last_host_request_id: 0,
            last_uninitialized_job: None,
            lease: None,
            resource_manager: (config.under_resource_manager)
                .then(|| ResourceManagerMode::new(config.links.ports.clone())),
            context,
        };
        agent.store.insert_encoded(StoreKey::HOSTNAMES, &config.hostnames)?;
        agent.check_startup();
        Ok(agent)
    }

    /// Handles an event that happened at `now`.
    pub fn handle_input(&mut self, now: Instant, input: Input) {
        self.advance_clock(now);
        if let Err(error) = self.dispatch_input(input) {
            self.exit_with_error(error);
        }
    }

    /// Handles the earliest timer, if it has expired by `now`.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.advance_clock(now);
        let result = match self.context.timers.pop_expired() {
            Some(timer) => self.dispatch_timer(timer),
            None => self.handle_membership_timeout(),
        };
        if let Err(error) = result {
            self.exit_with_error(error);
        }
    }

    fn exit_with_error(&mut self, error: AgentError) {
        let membership = self.resource_manager.as_mut().and_then(|mode| mode.membership.take());
        membership.inspect(|membership| membership.forward_error(&mut self.context, &error));
        self.context.emit(Output::Exit(Err(error)));
    }

    /// Returns when [`handle_timeout`](Self::handle_timeout) is next due. A call that is much later
    /// counts as a stall of this process, during which no timeout advances.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.context.timers.next_deadline().into_iter().chain(self.poll_membership_timeout()).min()
    }

    /// Returns the next thing that the driver must do.
    #[inline]
    pub fn poll_output(&mut self) -> Option<Output> {
        loop {
            if let Some(output) = self.context.pop_output() {
                return Some(output);
            }
            match self.step() {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => self.exit_with_error(error),
            }
        }
    }

    /// Returns whether a rank that has just connected must wait for [`Output::ReleaseConnections`].
    pub fn must_hold_connections(&mut self, now: Instant) -> bool {
        self.advance_clock(now);
        self.resource_manager
            .as_mut()
            .is_some_and(|mode| mode.must_hold_connections(&mut self.context))
    }

    /// Returns the local rank that `proc` names.
    pub fn find_client(&self, proc: &Proc) -> std::result::Result<ClientId, ConnectError> {
        let Context { jobs, clients, .. } = &self.context;
        let hostname = || jobs.hostname(jobs.local_node()).to_owned();
        (jobs.find_id(proc).and_then(|id| clients.find(id)))
            .ok_or_else(|| ConnectError::NotLocal(proc.clone(), hostname()))
    }

    /// Returns the local rank with this `id`.
    pub fn find_client_by_id(&self, id: ProcId) -> Option<ClientId> {
        self.context.clients.find(id)
    }

    /// Returns the local ranks that have not terminated.
    pub fn list_live_ranks(&self) -> impl Iterator<Item = ProcId> {
        self.context.clients.iter_live().map(|client| self.context.clients[client].id)
    }

    /// Returns the description of a registered namespace.
    #[inline]
    pub fn get_job(&self, job: JobId) -> Option<&JobInfo> {
        self.context.jobs.get(job)
    }

    /// Returns the ID of a registered namespace.
    pub fn find_job_id(&self, namespace: &str) -> Option<JobId> {
        self.context.jobs.find_id(&Proc::new(namespace, Rank(0))).map(|id| id.job)
    }

    /// Checks that a process may connect as `client`. All requests of that rank's previous
    /// connection must have been handled before.
    pub fn check_connection(&self, client: ClientId) -> std::result::Result<(), ConnectError> {
        let state = &self.context.clients[client];
        match self.context.jobs.get_proc(state.id) {
            proc if state.is_terminated() => Err(ConnectError::Terminated(proc)),
            proc if state.is_initialized() => Err(ConnectError::AlreadyConnected(proc)),
            _ => Ok(()),
        }
    }

    /// Handles the `PMIx_Init` of the process `pid`, which [`check_connection`](Self::check_connection)
    /// has admitted. Returns the state with which the rank starts.
    pub fn connect_client(&mut self, client: ClientId, pid: i32) -> ClientInit {
        let state = &mut self.context.clients[client];
        let (id, sequence_numbers) = (state.id, state.connect());
        if state.pid == 0 {
            state.pid = pid;
        }
        self.notify_resource_manager(AgentEvent::ClientPid(id, pid));
        self.notify_resource_manager(AgentEvent::Initialized(id, true));
        ClientInit {
            id,
            node: self.context.local_node(),
            processes_on_machine: self.processes_on_machine + self.context.clients.count_spawned(),
            node_timeout: self.context.node_timeout(),
            sequence_numbers,
        }
    }

    /// Whether any collective has ended at this agent.
    #[inline]
    pub fn has_completed_collective(&self) -> bool {
        self.collectives.has_completed_any()
    }

    /// The store, as ranks see it.
    #[inline]
    pub fn store(&self) -> &ArenaReader {
        self.store.reader()
    }

    /// Whether any collective is open at the agent.
    pub fn has_open_collectives(&self) -> bool {
        !self.collectives.is_empty()
    }

    /// Returns the paths that are still registered for removal, for a driver that is about to exit.
    pub fn take_pending_cleanup(&mut self) -> Vec<CleanupEntry> {
        self.cleanup.take_all()
    }

    /// Names each protocol that holds state for calls, with the number of items. The list is empty
    /// once all ranks of the job have ended and all messages are delivered.
    pub fn list_retained(&self) -> Vec<(&'static str, usize)> {
        let clients = self.context.clients.iter();
        let mut counts = vec![
            ("collectives", self.collectives.retained_count()),
            ("expiry", self.expiry.retained_count()),
            ("bootstrap", self.bootstrap.retained_count()),
            ("proposals", self.bootstrap.count_proposals()),
            ("groups", self.liveness.groups.retained_count()),
            ("dmodex client", self.dmodex_client.retained_count()),
            ("dmodex server", self.dmodex_server.retained_count()),
            ("directory replica", self.directory_replica.retained_count()),
            ("directory primary", self.directory_primary.retained_count()),
            ("status queries", self.status_queries.retained_count()),
            ("cleanup", self.cleanup.retained_count()),
            ("host requests", self.host_requests.len()),
            ("timed calls", self.context.timed_calls.retained_count()),
            ("timers", self.context.timers.retained_count()),
            (
                "reservations",
                clients.filter(|(_, state)| state.quota.has_requests_in_flight()).count(),
            ),
        ];
        counts.retain(|&(_, count)| count > 0);
        counts
    }

    /// Borrows the collectives together with the state that they depend on.
    #[inline]
    fn borrow_collectives(&mut self) -> (&mut CollectiveTable, Dependencies<'_>) {
        let Self { collectives, context, liveness, bootstrap, store, logs, .. } = self;
        (collectives, Dependencies { context, liveness, bootstrap, store, logs })
    }

    /// Sends an event that wireup's own launcher has no use for.
    fn notify_resource_manager(&mut self, event: AgentEvent) {
        if self.resource_manager.is_some() {
            self.context.send_to_host(event);
        }
    }

    fn dispatch_input(&mut self, input: Input) -> Result<()> {
        match input {
            Input::ClientRequest(client, request, size_bytes) => {
                return self.handle_client_request(client, request, size_bytes);
            }
            Input::HostCommand(command) => return self.handle_host_command(command),
            Input::PeerMessage(sender, message) => {
                if let Some(messages) = &mut self.early_messages {
                    messages.push((sender, message));
                    return Ok(());
                }
                if !message.is_periodic() {
                    self.context.activity.record_peer_message(sender, -1);
                }
                return self.handle_peer_message(sender, message);
            }
            Input::DetectorMessage(message) => return self.handle_detector_message(&message),
            Input::LinkDown(node, report) => self.handle_link_down(node, report),
            Input::LinkUp(node) => self.handle_link_up(node),
            Input::TopologyDiscovered(topology) => {
                let (context, store) = (&mut self.context, &mut self.store);
                return self.topology.handle_discovery(context, store, topology.as_deref());
            }
            Input::ClientClosed(client) => self.handle_client_closed(client),
            Input::ClientFault(client, fault) => self.context.disconnect_client(client, fault),
            Input::EventDropped(client) => {
                self.context.report_limit(client, EVENT_BYTES, "further events for it are dropped");
            }
            Input::HostClosed => self.shut_down(ShutdownMode::Abort),
            Input::LinksDrained => self.directory_primary.handle_links_drained(&mut self.context),
            Input::BufferRegistered(id, buffer) => {
                self.collectives.handle_buffer_registered(id, buffer)
            }
            Input::PinsCollected(mut pins) => {
                pins.extend(self.collectives.list_pins());
                self.store.finish_reclaim(pins);
            }
            Input::RemoteWrite(region, end) => self.collectives.handle_remote_write(region, end),
        }
        Ok(())
    }

    fn dispatch_timer(&mut self, timer: Timer) -> Result<()> {
        let context = &mut self.context;
        match (timer, &mut self.lease, &mut self.resource_manager) {
            (Timer::Collective(id, flood), ..) => {
                let (collectives, mut deps) = self.borrow_collectives();
                collectives.flood(&mut deps, id, flood);
            }
            (Timer::QueuedCall(key), ..) => self.collectives.handle_queue_timeout(context, key),
            (Timer::Bootstrap(id), ..) => {
                self.bootstrap.handle_timeout(context, &mut self.liveness, id)
            }
            (Timer::Dmodex(node, id), ..) => {
                let values = CommittedValues { store: &self.store, logs: &self.logs };
                self.dmodex_server.stop_waiting(context, values, (node, id));
            }
            (Timer::DmodexOwner(client), ..) => {
                self.dmodex_server.check_owner(
                    context,
                    client,
                    &self.collectives.list_entered(client),
                );
            }
            (Timer::LookupAbort(id), ..) => {
                self.directory_replica.cancel_lookup(context, id, Status::ERR_LOST_CONNECTION);
            }
            (Timer::Lookup, ..) => self.directory_primary.execute_ready(context),
            (Timer::Status, ..) => self.status_queries.complete_ready(context),
            (Timer::ExitReport(client), ..) => self.mark_failed(client),
            (Timer::IndexBlockArray, ..) => return self.store.index_block_array(),
            (Timer::Heartbeat, ..) => return self.send_heartbeat(),
            (Timer::Startup, _, Some(_)) => return self.check_address_exchange(),
            (Timer::Startup, ..) => self.check_startup(),
            (Timer::Lease, Some(lease), _) => return lease.handle_timeout(context),
            (Timer::ConnectionHold, _, Some(mode)) => mode.release_connections(context),
            (Timer::Shutdown, _, Some(mode)) => mode.handle_shutdown_timeout(context),
            _ => unreachable!("{timer:?} was started by a protocol that does not exist"),
        }
        Ok(())
    }

    /// Does one piece of the work that earlier inputs have caused. Returns false if there is none.
    #[inline]
    fn step(&mut self) -> std::result::Result<bool, AgentError> {
        let (collectives, mut deps) = self.borrow_collectives();
        if let Some(event) = collectives.step_engine(&mut deps)? {
            match (event, &mut self.resource_manager) {
                // A decision lists this node as lost. A neighbour has sent it before learning of that loss.
                (EngineEvent::NodeLost(node), _) if node == self.context.local_node() => {
                    return Err(AgentError::Evicted);
                }
                (EngineEvent::NodeLost(node), _) => self.handle_node_loss(node),
                (EngineEvent::ShutdownAgreed, Some(mode)) => mode.drain_and_exit(&mut self.context),
                (EngineEvent::ExpiryAgreed(in_use), _) => self.finish_expiry(in_use)?,
                _ => {}
            }
        } else if let Some(message) = self.context.pop_loopback() {
            self.handle_peer_message(self.context.local_node(), message)?;
        } else if let Some((client, fault)) = self.context.pop_fault() {
            self.handle_client_fault(client, &fault);
        } else if let Some(mode) = &mut self.resource_manager
            && mode.is_handing_over()
            && !self.collectives.holds_decisions()
        {
            mode.exit_alone(&mut self.context);
        } else if self.store.try_begin_reclaim(self.context.clients.count_live()) {
            self.context.emit(Output::CollectPins);
        } else {
            return Ok(false);
        }
        Ok(true)
    }
}
