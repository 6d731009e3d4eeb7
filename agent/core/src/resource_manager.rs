//! Start-up and shutdown under a resource manager such as Slurm.
//!
//! To shut down, an agent votes in one last agreement when its ranks have ended, and exits on the
//! decision. Until then it serves its ranks' values, and takes part in [`Membership`].
//!
//! An agent leaves early if its host cannot wait for that. It waits until every live node has the
//! decisions that it holds, so that no completed collective can be decided again without it, and then
//! tells each node that it exits. [`Membership`] bounds that wait, by excluding silent nodes. Only a
//! job that a failure is ending has a shorter timeout.

use std::{
    collections::BTreeSet,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use tracing::info;
use wireup_protocol::{heartbeat, host::AgentEvent, peer::PeerMessage};
use wireup_types::{NodeId, limits::CONTRIBUTION_BYTES};

use crate::{
    context::Context,
    error::{AgentError, Result},
    interface::{ClientId, Output},
    membership::Membership,
    store::{CommitLog, Store},
    timers::{Timer, TimerId},
};

/// How long `PMIx_Init` waits for the other nodes' addresses. A short job would otherwise end this
/// node's host while other nodes still need it for the address exchange.
const MAX_CONNECTION_HOLD: Duration = Duration::from_secs(5);
/// How long an agent that leaves early waits for the decision of the shutdown agreement.
const AGREEMENT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long an agent of an aborted job then waits for the other nodes, which may have exited, to
/// acknowledge its decisions.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);

/// How long the host lets the agent run after the last local rank has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ShutdownMode {
    /// Until the ranks of all nodes have ended.
    WithJob,
    /// Until every live node has this node's decisions.
    AfterHandover,
    /// For a few seconds, because the host has aborted the job or has terminated.
    Abort,
}

pub(crate) struct ResourceManagerMode {
    /// The TCP ports that agents may listen on.
    ports: Option<RangeInclusive<u16>>,
    addresses: PeerAddresses,
    hold: ConnectionHold,
    phase: Phase,
    /// The ranks whose first commit the host waits for.
    pending_exports: BTreeSet<ClientId>,
    /// Present from when all addresses are known until the agent leaves.
    pub membership: Option<Membership>,
    pub are_ranks_stopped: bool,
    /// The local ranks that have failed while the job was not known to keep going.
    pub unreported_failures: Vec<ClientId>,
    /// The nodes that have left with no failure of theirs.
    departed_nodes: BTreeSet<NodeId>,
    /// Another node has reported that a failure is ending the job.
    is_aborted: bool,
    /// Calls have waited for other nodes since this running time, without all addresses.
    blocked_since: Option<Instant>,
    is_slow_startup_reported: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PeerAddresses {
    /// This lasts for the whole job if no rank calls `PMIx_Init`.
    Unknown,
    /// The exchange has ended without the addresses of some node.
    Partial,
    Complete,
}

#[derive(Clone, Copy)]
enum ConnectionHold {
    NotStarted,
    /// Since this running time, with the timer that ends the hold.
    Holding(Instant, TimerId),
    Released(Instant),
}

#[derive(Clone, Copy)]
enum Phase {
    Serving,
    /// The agent has voted to shut down, and serves the other nodes until they all have.
    Lingering,
    AwaitingAgreement(TimerId),
    /// The timer runs only if there is no [`Membership`].
    HandingOver(Option<TimerId>),
    Draining,
}

impl ResourceManagerMode {
    pub fn new(ports: Option<RangeInclusive<u16>>) -> Self {
        Self {
            ports,
            addresses: PeerAddresses::Unknown,
            hold: ConnectionHold::NotStarted,
            phase: Phase::Serving,
            pending_exports: BTreeSet::new(),
            membership: None,
            are_ranks_stopped: false,
            unreported_failures: Vec::new(),
            departed_nodes: BTreeSet::new(),
            is_aborted: false,
            blocked_since: None,
            is_slow_startup_reported: false,
        }
    }

    pub fn has_peer_addresses(&self) -> bool {
        self.addresses != PeerAddresses::Unknown
    }

    /// Returns whether a new connection must wait for the other nodes' addresses. The first one
    /// requests them, so a job that never calls `PMIx_Init` costs its host nothing.
    pub fn must_hold_connections(&mut self, context: &mut Context) -> bool {
        if matches!(self.hold, ConnectionHold::NotStarted) {
            let now = context.timers.now();
            if context.jobs.node_count() == 1 {
                self.hold = ConnectionHold::Released(now);
                self.membership = Some(Membership::start(context, false));
            } else {
                context.send_to_host(AgentEvent::NeedsPeers);
                let timer = context.timers.start(MAX_CONNECTION_HOLD, Timer::ConnectionHold);
                self.hold = ConnectionHold::Holding(now, timer);
                schedule_startup_check(context);
            }
        }
        matches!(self.hold, ConnectionHold::Holding(..))
    }

    pub fn release_connections(&mut self, context: &mut Context) {
        match self.hold {
            ConnectionHold::Holding(start, timer) => {
                context.timers.cancel(Some(timer));
                context.emit(Output::ReleaseConnections);
                self.hold = ConnectionHold::Released(start);
            }
            ConnectionHold::NotStarted => {
                self.hold = ConnectionHold::Released(context.timers.now());
            }
            ConnectionHold::Released(_) => {}
        }
    }

    pub fn handle_peer_addresses(
        &mut self,
        context: &mut Context,
        is_complete: bool,
        keep_going: bool,
    ) {
        if is_complete && self.membership.is_none() && matches!(self.phase, Phase::Serving) {
            self.membership = Some(Membership::start(context, keep_going));
        }
        self.addresses = if is_complete { PeerAddresses::Complete } else { PeerAddresses::Partial };
        self.release_connections(context);
    }

    /// Bounds the calls that wait for other nodes while addresses are missing. `is_blocked` says
    /// whether there is such a call, and `is_overdue` whether the timeout of one has passed.
    pub fn check_startup(
        &mut self,
        context: &mut Context,
        is_blocked: bool,
        is_overdue: bool,
    ) -> Result<()> {
        let (ConnectionHold::Holding(start, _) | ConnectionHold::Released(start)) = self.hold
        else {
            return Ok(());
        };
        if self.addresses == PeerAddresses::Complete || !matches!(self.phase, Phase::Serving) {
            return Ok(());
        }
        schedule_startup_check(context);
        let (now, node_timeout) = (context.timers.now(), context.node_timeout());
        self.blocked_since = is_blocked.then(|| self.blocked_since.unwrap_or(now));
        let is_slow = self.blocked_since.is_some_and(|since| now - since >= node_timeout);
        let error = AgentError::AddressesMissing(now - start);
        // An address that the exchange has not delivered never arrives.
        if is_overdue && now - start >= node_timeout
            || is_slow && self.addresses == PeerAddresses::Partial
        {
            return Err(error);
        }
        if is_slow && !std::mem::replace(&mut self.is_slow_startup_reported, true) {
            context.send_notice(error.to_string());
        }
        Ok(())
    }

    pub fn handle_link_down(&mut self, context: &mut Context, node: NodeId, report: &str) {
        let Some(membership) = &mut self.membership else { return };
        membership.handle_link_down(node);
        let ports = match &self.ports {
            Some(ports) => format!("TCP ports {}-{}", ports.start(), ports.end()),
            None => "any TCP port, unless WIREUP_PORTS names a range".into(),
        };
        let hostname = context.jobs.hostname(node);
        context.send_notice(format!("cannot reach {hostname}: {report}; agents use {ports}"));
    }

    pub fn request_export(&mut self, client: ClientId) {
        self.pending_exports.insert(client);
    }

    /// Sends a rank's values to a host that waits for them, once the rank has committed or terminated.
    pub fn try_export(
        &mut self,
        context: &mut Context,
        store: &Store,
        client: ClientId,
        log: &CommitLog,
    ) {
        let state = &context.clients[client];
        if (log.has_committed() || state.is_terminated()) && self.pending_exports.remove(&client) {
            let mut entries = Vec::new();
            log.pack_from(store, 0, CONTRIBUTION_BYTES, &mut entries);
            context.send_to_host(AgentEvent::ModexExported(state.id, entries.into()));
        }
    }

    /// Another node has sent [`PeerMessage::Shutdown`].
    pub fn handle_departure(&mut self, context: &mut Context, node: NodeId, is_aborted: bool) {
        if self.departed_nodes.insert(node)
            && let Some(membership) = &mut self.membership
        {
            membership.record_departure(context, node);
        }
        self.is_aborted |= is_aborted;
        if is_aborted && self.membership.is_some() {
            self.drain_and_exit(context);
        }
    }

    pub fn has_departed(&self, node: NodeId) -> bool {
        self.departed_nodes.contains(&node)
    }

    fn is_job_aborted(&self) -> bool {
        self.is_aborted || !self.unreported_failures.is_empty()
    }

    /// Whether the agent has yet to vote in the shutdown agreement.
    pub fn is_serving(&self) -> bool {
        matches!(self.phase, Phase::Serving)
    }

    /// The agent has voted in the shutdown agreement. A later call can shorten the shutdown.
    pub fn start_shutdown(&mut self, context: &mut Context, mode: ShutdownMode) {
        match self.phase {
            Phase::Serving => info!("all local ranks have ended; waiting for the other nodes"),
            _ if self.membership.is_none() => return,
            Phase::AwaitingAgreement(timer) => context.timers.cancel(Some(timer)),
            _ => {}
        }
        if mode == ShutdownMode::Abort || self.is_job_aborted() {
            self.membership = None;
        }
        if mode == ShutdownMode::WithJob && self.membership.is_some() {
            self.phase = Phase::Lingering;
        } else {
            context.timers.set_paused(false);
            let timer = context.timers.start(AGREEMENT_TIMEOUT, Timer::Shutdown);
            self.phase = Phase::AwaitingAgreement(timer);
        }
    }

    pub fn handle_shutdown_timeout(&mut self, context: &mut Context) {
        match self.phase {
            Phase::AwaitingAgreement(_) => {
                let start_timer = || context.timers.start(HANDOVER_TIMEOUT, Timer::Shutdown);
                self.phase = Phase::HandingOver(self.membership.is_none().then(start_timer));
            }
            _ => self.exit_alone(context),
        }
    }

    /// Whether the agent exits as soon as all live nodes have the decisions that it holds.
    pub fn is_handing_over(&self) -> bool {
        matches!(self.phase, Phase::HandingOver(_))
    }

    pub fn exit_alone(&mut self, context: &mut Context) {
        let is_aborted = self.is_job_aborted();
        for &node in context.get_participants(&context.jobs.all_procs()).team.nodes() {
            if node != context.local_node() {
                context.send_to_node(node, PeerMessage::Shutdown { is_aborted });
            }
        }
        self.drain_and_exit(context);
    }

    pub fn drain_and_exit(&mut self, context: &mut Context) {
        match self.phase {
            Phase::Serving | Phase::Draining => return,
            Phase::Lingering => {}
            Phase::AwaitingAgreement(timer) => context.timers.cancel(Some(timer)),
            Phase::HandingOver(timer) => context.timers.cancel(timer),
        }
        context.emit(Output::DrainAndExit);
        (self.phase, self.membership) = (Phase::Draining, None);
    }
}

fn schedule_startup_check(context: &mut Context) {
    context.timers.start(heartbeat::heartbeat_interval(context.node_timeout()), Timer::Startup);
}
