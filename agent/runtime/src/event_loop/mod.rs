//! Waits for events, and passes each to the agent core.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `inputs` | Reads requests, commands and messages. |
//! | `connections` | Admits the connections of ranks. |
//! | `pmi` | Serves the PMI sockets of ranks. |
//! | `outputs` | Performs the outputs of the core. |

mod connections;
mod inputs;
mod outputs;
mod pmi;

use std::{
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use mio::Token;
use tracing::info;
use wireup_agent_core::{Agent, Environment, Input};
use wireup_protocol::{
    host::{AgentConfig, AgentEvent},
    store,
};
use wireup_shm::{Arena, SpinWait, WakeFlag};
use wireup_types::JobId;

use crate::{
    background_task::BackgroundTask,
    channels::ChannelTable,
    cleanup::CleanupQueue,
    error::{ErrorContext, Result},
    host::HostConnection,
    listener::ClientListener,
    overlay::Overlay,
    pmi::PmiTable,
    scheduling::WaitPolicy,
    source::Source,
};

/// Ranks count as starting for this long after the last connection, while others have yet to connect.
const STARTUP_WINDOW: Duration = Duration::from_millis(20);
/// A job that has completed no collective counts as starting for this long.
const MAX_LAUNCH_DURATION: Duration = Duration::from_secs(1);
/// How often the loop checks whether a backlog on the links or to the host has cleared.
const BACKLOG_CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// An agent that is awake polls the pipes of all ranks this often.
const FULL_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Phase {
    Serving,
    /// The loop exits when the links have sent everything, or at this deadline.
    Draining(Instant),
    Finished,
}

pub(crate) struct EventLoop<'host> {
    agent: Agent,
    host: &'host mut HostConnection,
    overlay: Overlay,
    listener: ClientListener,
    channels: ChannelTable,
    pmi: PmiTable,
    discovery: Option<BackgroundTask<Option<Vec<u8>>>>,
    cleanup: CleanupQueue,
    wait_policy: WaitPolicy,
    /// The read-only descriptor of the store that each rank gets.
    store_descriptor: OwnedFd,
    phase: Phase,
    /// The time of this turn of the loop.
    now: Instant,
    start_time: Instant,
    last_connection: Option<Instant>,
    /// The namespace of the last `PmiInitialized` event.
    last_pmi_job: Option<JobId>,
    /// Set while paused ranks, the core or the exit wait for a backlog to clear.
    next_backlog_check: Option<Instant>,
    /// Connections that the host has accepted and passed on.
    adopted_sockets: Vec<OwnedFd>,
    /// The core delays new connections, so they are neither read nor timed out.
    is_holding_connections: bool,
    next_full_poll: Instant,
    /// The hold has ended, and the pending connections have not been read since.
    has_released_connections: bool,
}

impl<'host> EventLoop<'host> {
    pub fn new(config: &AgentConfig, host: &'host mut HostConnection) -> Result<Self> {
        let overlay = Overlay::open(config)?;
        let registry = overlay.links.registry();
        host.register(registry).context("poll its host")?;
        let listener = ClientListener::bind(registry).context("listen for ranks")?;
        let channels = ChannelTable::new().context("share memory with ranks")?;
        let arena = Arena::create("wireup-store").context("make the store")?;
        let store_descriptor = arena.share().context("share the store")?;
        let environment = Environment {
            arena,
            page_size: rustix::param::page_size(),
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
        };
        let now = Instant::now();
        let agent = Agent::new(config, environment, overlay.links.may_use_verbs(), now)?;
        let addresses = overlay.links.listen_addresses();
        info!(pid = std::process::id(), addresses = ?addresses.addresses, "the agent is ready");
        host.send(&AgentEvent::Ready { socket: listener.name().to_owned(), addresses });
        Ok(Self {
            agent,
            host,
            overlay,
            listener,
            channels,
            pmi: PmiTable::default(),
            discovery: None,
            cleanup: CleanupQueue::default(),
            wait_policy: WaitPolicy::new(config),
            store_descriptor,
            phase: Phase::Serving,
            now,
            start_time: now,
            last_connection: None,
            last_pmi_job: None,
            next_backlog_check: None,
            next_full_poll: now + FULL_POLL_INTERVAL,
            adopted_sockets: Vec::new(),
            is_holding_connections: false,
            has_released_connections: false,
        })
    }

    /// Polls while there is work and for a short time afterwards, and then sleeps.
    pub fn run(mut self) -> Result<()> {
        let mut ready_tokens = Vec::new();
        let mut wait = self.start_wait();
        while !matches!(self.phase, Phase::Finished) {
            let is_polling = wait.pause();
            // Ranks come first: one that has just run may be all that the other nodes wait for.
            let mut is_busy = self.channels.has_work() || self.pmi.scheduled_count() > 0;
            if is_busy {
                self.now = Instant::now();
                self.serve_clients()?;
                self.flush();
            }
            if is_polling || is_busy {
                self.overlay.links.poll(Some(Duration::ZERO), &mut ready_tokens)?;
            } else {
                self.sleep(&mut ready_tokens)?;
            }

            if is_busy || !is_polling || !ready_tokens.is_empty() || self.overlay.links.has_event()
            {
                self.now = Instant::now();
                for token in ready_tokens.drain(..) {
                    self.handle_readiness(token.into())?;
                }
                is_busy |= self.serve_links()?;
                self.handle_timeouts()?;
                self.serve_deferred_connections()?;
                is_busy |= self.serve_pmi_clients()?;
                self.flush();
            }
            if is_busy {
                wait = self.start_wait();
            }
        }
        Ok(())
    }

    fn start_wait(&self) -> SpinWait {
        // Before the first rank has connected and after the last has finalized, processes start or exit.
        if self.channels.connected().is_empty() && !self.pmi.has_connections() {
            return SpinWait::exhausted();
        }
        let are_ranks_starting = self.channels.has_starting_ranks()
            && self.last_connection.is_some_and(|time| self.now < time + STARTUP_WINDOW);
        // Until its first collective ends, a job waits for processes to start, which takes longer
        // than an agent would poll.
        let is_job_starting = (self.wait_policy.has_peers() || self.pmi.has_connections())
            && !self.agent.has_completed_collective()
            && self.now < self.start_time + MAX_LAUNCH_DURATION;
        let expects_requests = self.agent.has_open_collectives() || self.pmi.has_connections();
        self.wait_policy.start_wait(expects_requests, are_ranks_starting || is_job_starting)
    }

    fn sleep(&mut self, ready_tokens: &mut Vec<Token>) -> Result<()> {
        let deadlines =
            [self.agent.poll_timeout(), self.next_backlog_check, self.next_connection_deadline()];
        let asleep_flag = store::get_agent_sleep_flag(self.agent.store());
        // Either a rank sees the flag and rings its doorbell, or the check below sees its request.
        asleep_flag.raise();
        let timeout = match self.channels.has_work() {
            true => Some(Duration::ZERO),
            false => (deadlines.into_iter().flatten().min())
                .map(|deadline| deadline.saturating_duration_since(Instant::now())),
        };
        self.overlay.links.poll(timeout, ready_tokens)?;
        asleep_flag.lower();
        Ok(())
    }

    fn handle_readiness(&mut self, source: Source) -> Result<()> {
        match source {
            Source::Host => self.serve_host(),
            Source::Listener => self.accept_connections(),
            Source::Connection(id) => self.read_connection(id),
            Source::Pmi(client) => {
                self.pmi.handle_readiness(client);
                Ok(())
            }
            Source::Doorbell => {
                self.cleanup.poll(self.overlay.links.registry(), self.host);
                let Some(topology) = self.discovery.as_ref().and_then(BackgroundTask::poll) else {
                    return Ok(());
                };
                self.discovery = None;
                self.dispatch(Input::TopologyDiscovered(topology))
            }
        }
    }

    fn handle_timeouts(&mut self) -> Result<()> {
        while self.agent.poll_timeout().is_some_and(|deadline| deadline <= self.now) {
            self.agent.handle_timeout(self.now);
            self.perform_outputs()?;
        }
        if self.next_backlog_check.take_if(|deadline| *deadline <= self.now).is_some() {
            self.check_backlog()?;
        }
        if self.now >= self.next_full_poll {
            self.next_full_poll = self.now + FULL_POLL_INTERVAL;
            self.channels.poll_all();
        }
        self.expire_connections()
    }

    fn schedule_backlog_check(&mut self) {
        self.next_backlog_check.get_or_insert(self.now + BACKLOG_CHECK_INTERVAL);
    }

    fn check_backlog(&mut self) -> Result<()> {
        match self.phase {
            Phase::Draining(deadline)
                if self.overlay.links.is_drained() || deadline <= self.now =>
            {
                self.phase = Phase::Finished;
            }
            Phase::Serving if self.host.is_flushed() && !self.overlay.links.is_backed_up() => {
                self.channels.resume_all();
                self.dispatch(Input::LinksDrained)?;
            }
            _ => self.schedule_backlog_check(),
        }
        Ok(())
    }

    /// Ends a turn: sends what is queued, and wakes the ranks that have messages.
    fn flush(&mut self) {
        self.overlay.links.flush();
        self.channels.wake_clients();
        self.host.send_log_lines();
    }
}

impl Drop for EventLoop<'_> {
    fn drop(&mut self) {
        self.cleanup.finish(self.host, &self.agent.take_pending_cleanup());
    }
}
