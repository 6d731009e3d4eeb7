//! Watches an agent and its ranks, and decides what a failure means for the job.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::MutexGuard;
use rustix::{
    io::Errno,
    process::{Pid, WaitId, WaitIdOptions, test_kill_process, waitid},
};
use wireup_protocol::{
    heartbeat::select_loss_timeout,
    host::AgentCommand,
    watchdog::{Watchdog, WatchdogAction},
};
use wireup_types::ProcId;

use super::{AGENT_TIMEOUT, HostedAgent, State};
use crate::server::{HostKind, child_process::ChildProcess, slurm};

/// The interval of the check for ranks whose exit the resource manager does not report.
const EXIT_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The longest interval at which a node without ranks asks whether its step still runs.
const MAX_STEP_POLL_INTERVAL: Duration = Duration::from_secs(600);

impl State {
    fn find_pid(&self, id: ProcId) -> Option<Pid> {
        self.jobs.get(&id.job)?.namespace.find_pid(id.rank)
    }

    fn live_clients(&self) -> impl Iterator<Item = ProcId> {
        self.clients.iter().filter(|(_, client)| !client.ended).map(|(&id, _)| id)
    }

    /// The live ranks that are children of this process.
    fn iter_children(&self) -> impl Iterator<Item = ChildProcess> {
        self.live_clients().filter_map(|id| ChildProcess::find(self.find_pid(id)?))
    }

    fn has_exited(&self, id: ProcId) -> bool {
        // A host that waits for its ranks in order leaves the later ones as zombies.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.find_pid(id).is_some_and(|pid| {
            test_kill_process(pid) == Err(Errno::SRCH)
                || matches!(waitid(WaitId::Pid(pid), options), Ok(Some(_)))
        })
    }

    fn are_ranks_stopped(&self) -> bool {
        let is_stopped = |id| {
            self.find_pid(id).and_then(ChildProcess::find).is_some_and(|child| child.is_stopped)
        };
        self.live_clients().next().is_some() && self.live_clients().all(is_stopped)
    }
}

impl HostedAgent {
    /// A host that calls `PMIx_server_setup_fork` before it forks reveals no pid. The agent is not
    /// trusted, so its report is used only to notice an exit, and never under Slurm, where ranks
    /// are signalled.
    pub(super) fn record_client_pid(&self, state: &State, id: ProcId, pid: i32) {
        if self.host_kind == HostKind::Generic
            && state.clients.contains_key(&id)
            && state.find_pid(id).is_none()
            && Pid::from_raw(pid.max(0)).and_then(ChildProcess::find).is_some()
        {
            state.jobs.get(&id.job).inspect(|job| job.namespace.set_pid(id.rank, pid as u32));
        }
    }

    /// Detects ranks that have exited, so that no collective waits for them, and ranks that are
    /// stopped: Slurm reports neither. It also drives the startup barrier's timeout and the agent's
    /// watchdog.
    pub(super) fn poll_processes(self: &Arc<Self>) {
        let (mut state, mut were_stopped) = (self.state.lock(), false);
        while state.agent.is_some() {
            let ended: Vec<_> = state.live_clients().filter(|&id| state.has_exited(id)).collect();
            ended.into_iter().for_each(|id| _ = state.mark_terminated(id));
            self.settings.other_namespaces.clone().handle_tick();
            let are_stopped = state.are_ranks_stopped();
            if std::mem::replace(&mut were_stopped, are_stopped) != are_stopped {
                state.send_command(AgentCommand::RanksStopped(are_stopped));
            }
            let barrier = state.startup_barrier.as_mut();
            if let Some(action) = barrier.and_then(|barrier| barrier.handle_timeout(Instant::now()))
            {
                tracing::info!(namespace = %self.name, "the startup barrier timed out");
                self.run_barrier_action(&mut state, Some(action));
            }
            self.check_agent(&mut state);
            let tick = state.watchdog.as_ref().map_or(EXIT_POLL_INTERVAL, Watchdog::tick);
            self.state_changed.wait_for(&mut state, tick.min(EXIT_POLL_INTERVAL));
        }
    }

    /// Pings the agent, and gives the node up if the agent stays silent.
    fn check_agent(&self, state: &mut State) {
        // `AGENT_TIMEOUT` applies to an agent that is starting or exiting.
        let is_serving = self.socket.get().is_some() && !state.closing;
        let watchdog = state.watchdog.as_mut().filter(|_| is_serving);
        match watchdog.and_then(|watchdog| watchdog.handle_tick(Instant::now())) {
            Some(WatchdogAction::SendPing) => state.send_command(AgentCommand::Ping),
            Some(WatchdogAction::ReportSilence) => self.write_notice("the agent is not responding"),
            Some(WatchdogAction::ReportRecovery) => {
                self.write_notice("the agent is responding again");
            }
            Some(WatchdogAction::DeclareLost) => {
                self.fail_node(state, "the agent has stopped responding; see WIREUP_NODE_TIMEOUT");
                state.signal_pipe = None;
            }
            None => {}
        }
    }

    /// Finds out whether the job keeps going, unless that is known. It may release the lock.
    pub(super) fn resolve_keep_going(&self, state: &mut MutexGuard<State>) -> bool {
        if let Some(keep_going) = state.keep_going {
            return keep_going;
        }
        let keep_going = match self.host_kind {
            HostKind::Generic => Ok(self.is_recoverable),
            HostKind::Slurm => {
                let child = state.iter_children().next();
                MutexGuard::unlocked(state, || {
                    slurm::is_no_kill_set(&self.name, |name| child?.get_variable(name))
                })
            }
        };
        let keep_going = keep_going.unwrap_or_else(|error| {
            state.keep_going_error = Some(error.to_string());
            false
        });
        self.set_keep_going(state, keep_going)
    }

    /// Returns the value that was set first.
    pub(super) fn set_keep_going(&self, state: &mut State, keep_going: bool) -> bool {
        if keep_going && state.keep_going.is_none() {
            let timeout = select_loss_timeout(self.settings.options.node_timeout, true);
            state.watchdog = Some(Watchdog::new(Instant::now(), timeout, timeout));
            state.send_command(AgentCommand::KeepGoing(timeout));
        }
        *state.keep_going.get_or_insert(keep_going)
    }

    pub(super) fn handle_rank_failure(&self, state: &mut MutexGuard<State>, id: ProcId) {
        let client = state.clients.get_mut(&id);
        if client.is_none_or(|client| std::mem::replace(&mut client.has_failed, true)) {
            return;
        }
        let text = format!("rank {} ended without calling PMIx_Finalize", id.rank);
        if self.resolve_keep_going(state) {
            self.write_job_notice(state, &text);
        } else {
            self.fail_namespace(state, id, &text);
        }
    }

    /// The agent can no longer serve the ranks. If the other nodes go on without this one, only its
    /// own ranks are killed.
    pub(super) fn fail_node(&self, state: &mut State, text: &str) {
        if state.keep_going != Some(true) || !state.has_all_addresses {
            return self.fail_all_namespaces(state, text);
        } else if std::mem::replace(&mut state.is_node_lost, true) {
            return;
        }
        self.write_notice(text);
        match self.host_kind {
            // Slurm's `abort` upcall ignores its targets, and kills the whole step.
            HostKind::Slurm => state.iter_children().for_each(|child| child.kill()),
            HostKind::Generic => {
                let targets = state.live_clients().map(|id| state.clients[&id].info.proc.clone());
                if let Some(caller) = state.live_clients().next() {
                    self.request_abort(state, caller, 1, text, targets.collect());
                }
            }
        }
    }

    /// Lets the agent pass its collectives' outcomes on. That takes up to the loss timeout if another
    /// node is silent.
    pub(super) fn wait_for_handover(&self, state: &mut MutexGuard<State>) {
        state.send_command(AgentCommand::ExitAfterHandover);
        state.is_lingering = true;
        let keep_going = state.keep_going == Some(true);
        let loss_timeout = select_loss_timeout(self.settings.options.node_timeout, keep_going);
        let is_running = |state: &mut State| state.agent.is_some();
        self.state_changed.wait_while_for(state, is_running, loss_timeout + AGENT_TIMEOUT);
    }

    /// Lets the agent serve the values of this node's ranks until the other nodes' ranks have ended
    /// too. The agent is not trusted to exit then, so Slurm is asked as well.
    pub(super) fn wait_for_step_end(&self, state: &mut MutexGuard<State>) {
        state.send_command(AgentCommand::ExitWithJob);
        state.is_lingering = true;
        let mut interval = AGENT_TIMEOUT;
        loop {
            self.state_changed.wait_while_for(state, |state| state.agent.is_some(), interval);
            if state.agent.is_none()
                || !MutexGuard::unlocked(state, || slurm::is_step_running(&self.name))
            {
                return;
            }
            interval = MAX_STEP_POLL_INTERVAL.min(2 * interval);
        }
    }
}
