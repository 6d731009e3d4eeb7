//! Handles the events of an agent, and reports them to the resource manager.
//!
//! The agent runs as the job's user, and the host may run as root. An event therefore takes effect
//! only if it concerns a client that was registered here, and never affects anything outside the
//! agent's namespaces.

use std::{io, sync::Arc};

use parking_lot::MutexGuard;
use wireup_protocol::{host::AgentEvent, tool::JobStatus, watchdog::Watchdog};
use wireup_types::{JobId, Members, Proc, ProcId, Rank, Status, limits};

use super::{HostedAgent, State};
use crate::server::logging;

/// An agent's text and address list are truncated to these lengths.
const MAX_TEXT_LEN: usize = 4096;
const MAX_ADDRESSES: usize = 64;
/// The size limit of one event, excluding modex data that the resource manager has requested.
const MAX_EVENT_BYTES: usize = 16 << 20;
const MAX_NOTICES: usize = 100;

impl HostedAgent {
    pub(super) fn get_max_event_bytes(&self) -> u64 {
        let modex_bytes = if self.state.lock().requested_exports.is_empty() {
            0
        } else {
            limits::CONTRIBUTION_BYTES
        };
        (MAX_EVENT_BYTES + modex_bytes) as u64
    }

    pub(super) fn handle_agent_event(self: &Arc<Self>, event: io::Result<AgentEvent>) {
        // Writing a log line may block, so it is done without the state lock.
        if let Ok(AgentEvent::Log(text)) = &event {
            return self.write_agent_log(text);
        }
        let mut state = self.state.lock();
        state.watchdog.iter_mut().for_each(Watchdog::record_progress);
        match event {
            Ok(AgentEvent::Ready { socket, mut addresses }) => {
                if socket.len() <= MAX_TEXT_LEN
                    && socket.bytes().all(|byte| byte.is_ascii_graphic())
                    && self.socket.set(socket).is_ok()
                {
                    addresses.addresses.truncate(MAX_ADDRESSES);
                    state.addresses = Some(addresses);
                    let since_registration = self.registered_at.elapsed();
                    tracing::info!(namespace = %self.name, ?since_registration, "the agent is ready");
                    self.state_changed.notify_all();
                }
            }
            Ok(AgentEvent::NeedsPeers) => {
                self.flush_log();
                self.handle_first_client(&mut state);
            }
            Ok(AgentEvent::ClientPid(id, pid)) => self.record_client_pid(&state, id, pid),
            Ok(AgentEvent::Initialized(id, initialized)) => {
                if let Some(client) = state.clients.get_mut(&id) {
                    client.initialized = initialized;
                    self.report_client_state(id, client, None);
                }
            }
            Ok(AgentEvent::Abort { id, status, message, targets }) => {
                let targets = select_new_abort_targets(&mut state, &targets);
                self.request_abort(&state, id, status, &message, targets);
            }
            Ok(
                AgentEvent::ClientDisconnected(id)
                | AgentEvent::ProcExited { id, unfinalized: true, .. },
            ) => self.handle_rank_failure(&mut state, id),
            Ok(AgentEvent::ModexExported(id, modex)) => {
                let client = state.clients.get_mut(&id);
                let callbacks = client.map(|client| std::mem::take(&mut client.export_callbacks));
                let callbacks = callbacks.unwrap_or_default();
                state.requested_exports.remove(&id);
                callbacks.into_iter().for_each(|callback| callback(Ok(modex.clone())));
            }
            Ok(AgentEvent::JobStatus(status)) => {
                state
                    .status_callbacks
                    .drain(..)
                    .for_each(|callback| callback(Ok(JobStatus::clone(&status))));
            }
            Ok(AgentEvent::HostRequest(request_id, id, request)) => {
                self.handle_host_request(&mut state, request_id, id, request);
            }
            Ok(AgentEvent::Notice(text)) => self.write_job_notice(&mut state, &text),
            Ok(AgentEvent::Fatal(text)) => self.fail_node(&mut state, &text),
            Ok(_) => {}
            Err(error) => self.handle_agent_exit(state, &error),
        }
    }

    fn handle_agent_exit(&self, mut state: MutexGuard<State>, error: &io::Error) {
        if !state.closing && !state.is_lingering {
            let text = match error.kind() {
                io::ErrorKind::InvalidData => format!("the agent sent invalid data: {error}"),
                _ => "the agent has died".into(),
            };
            self.fail_node(&mut state, &text);
        }
        let callbacks =
            state.clients.values_mut().flat_map(|client| client.export_callbacks.drain(..));
        callbacks.for_each(|callback| callback(Err(Status::ERR_LOST_CONNECTION)));
        state.status_callbacks.clear();
        (state.agent, state.signal_pipe) = (None, None);
        self.state_changed.notify_all();
    }

    pub(super) fn request_abort(
        &self,
        state: &State,
        caller: ProcId,
        status: i32,
        text: &str,
        targets: Vec<Proc>,
    ) {
        // An empty target list would mean the whole namespace.
        if let Some(client) = state.clients.get(&caller).filter(|_| !targets.is_empty()) {
            self.settings.manager.abort(client.info.clone(), status, sanitize_text(text), targets);
        }
    }

    /// Aborts every namespace.
    pub(super) fn fail_all_namespaces(&self, state: &mut State, text: &str) {
        for job in state.jobs.keys().copied().collect::<Vec<JobId>>() {
            self.fail_namespace(state, ProcId { job, rank: Rank(0) }, text);
        }
    }

    /// Aborts the namespace of `id` on behalf of that rank, or else of another registered one.
    pub(super) fn fail_namespace(&self, state: &mut State, id: ProcId, text: &str) {
        if let Some(job) = state.jobs.get_mut(&id.job)
            && !std::mem::replace(&mut job.abort_requested, true)
        {
            let targets = vec![Proc::new(job.namespace.name.clone(), Rank::WILDCARD)];
            self.flush_log();
            self.write_notice(text);
            if let Some(error) = &state.keep_going_error {
                self.write_notice(&format!(
                    "cannot tell whether srun has --no-kill, because {error}; set SLURM_NO_KILL \
                     for the step to continue after a failure"
                ));
            }
            let mut ids = state.clients.range(id..).chain(&state.clients).map(|(&id, _)| id);
            let caller = ids.find(|other| other.job == id.job).unwrap_or(id);
            self.request_abort(state, caller, 1, text, targets);
        }
    }

    /// Like [`write_notice`](Self::write_notice), for a message that the job can repeat at will.
    pub(super) fn write_job_notice(&self, state: &mut State, text: &str) {
        if state.notice_count < MAX_NOTICES {
            state.notice_count += 1;
            self.write_notice(text);
        }
    }

    /// Writes a message for the user, whether or not logging is enabled.
    pub(super) fn write_notice(&self, text: &str) {
        self.settings.manager.write_log(&self.format_line(text));
    }

    fn write_agent_log(&self, text: &str) {
        if self.settings.log_filter.is_some()
            && let Some(line) = self.log_quota.filter_line(self.format_line(text))
        {
            logging::write_line(line);
        }
    }

    /// Writes the log lines that were buffered while standard error was discarded.
    pub(super) fn flush_log(&self) {
        if self.settings.log_filter.is_some() {
            logging::stop_buffering();
        }
    }

    fn format_line(&self, text: &str) -> String {
        format!("on {}, in {}: {}", self.get_hostname(), self.name, sanitize_text(text))
    }
}

/// Each rank is reported once, so a job causes at most one abort upcall for each of its ranks.
fn select_new_abort_targets(state: &mut State, targets: &Members) -> Vec<Proc> {
    let mut procs = Vec::new();
    for (&id, job) in state.jobs.iter_mut().filter(|(_, job)| !job.abort_requested) {
        let (name, size) = (&job.namespace.name, job.namespace.size());
        let target_ranks =
            || (0..size).map(Rank).filter(|&rank| targets.contains(ProcId { job: id, rank }));
        job.abort_requested = size > 0 && target_ranks().count() == size as usize;
        if job.abort_requested {
            procs.push(Proc::new(name.clone(), Rank::WILDCARD));
        } else {
            let new = target_ranks().filter(|&rank| job.aborted.insert(rank));
            procs.extend(new.map(|rank| Proc::new(name.clone(), rank)));
        }
    }
    procs
}

/// Truncates untrusted text and replaces its control characters, so that it is safe to log.
fn sanitize_text(text: &str) -> String {
    text.chars()
        .take(MAX_TEXT_LEN)
        .map(|character| if character.is_control() { ' ' } else { character })
        .collect()
}
