//! The launcher as a server for its user's PMIx tools.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    sync::{Arc, Mutex, PoisonError, mpsc::Sender},
    time::Duration,
};

use bytes::Bytes;
use rustix::{
    io::Errno,
    process::{Pid, test_kill_process},
};
use tokio::{
    select,
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    time::{Instant, sleep_until},
};
use wireup_host::tools::{
    COMMAND_TIMEOUT, REQUEST_TIMEOUT, ToolBackend, ToolCredentials, ToolServer,
};
use wireup_protocol::{
    client::Event,
    host::{AgentCommand, HostRequestId},
    tool::{Channels, JobStatus, Output, ToolCommand, ToolMessage, build_job_end_event},
};
use wireup_types::{JobId, Proc, ProcId, Rank, Status, Value, keys};

use crate::{
    channel::{NamespaceSpec, NodeCommand, Stream},
    controller::ControllerEvent,
    error::{ErrorContext, SystemError},
};

const EXIT_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// What the thread of a tool passes to the launcher's.
enum Request {
    /// A command, or `None` for a status query, with the channel for its response.
    Call(Option<ToolCommand>, Sender<ToolMessage>),
    /// The tool with this process ID has connected.
    Connect(i32),
}

/// The requests are declared before `server`, whose destructor waits until they are dropped.
pub struct ToolService {
    new_requests: UnboundedReceiver<Request>,
    pending_queries: Vec<Sender<ToolMessage>>,
    pending_commands: HashMap<HostRequestId, Sender<ToolMessage>>,
    command_count: u64,
    /// The tools that have connected and have not been seen to exit.
    tool_pids: BTreeSet<i32>,
    next_exit_check: Instant,
    server: ToolServer,
    server_name: Proc,
    namespaces: BTreeMap<JobId, NamespaceEntry>,
    /// The names of `namespaces`, for the threads of the tools.
    names: Arc<Mutex<BTreeMap<JobId, Arc<str>>>>,
}

struct NamespaceEntry {
    wildcard: Proc,
    /// See [`JobStatus::values`].
    values: Vec<(ProcId, String, Value)>,
    is_running: bool,
}

impl ToolService {
    /// Starts a server whose name is rank `UNDEF` of `namespace`.
    pub fn open(namespace: &str) -> Result<Self, SystemError> {
        let server_name = Proc::new(namespace, Rank::UNDEF);
        let (requests, new_requests) = mpsc::unbounded_channel();
        let names =
            Arc::new(Mutex::new(BTreeMap::from([(JobId(0), server_name.namespace.clone())])));
        let backend = LauncherBackend { names: names.clone(), requests };
        Ok(Self {
            new_requests,
            pending_queries: Vec::new(),
            pending_commands: HashMap::new(),
            command_count: 0,
            tool_pids: BTreeSet::new(),
            next_exit_check: Instant::now(),
            server: ToolServer::open(server_name.clone(), backend).context("listen for tools")?,
            server_name,
            namespaces: BTreeMap::new(),
            names,
        })
    }

    /// Makes the exit of process `pid` count as its detachment. A closed connection does not, because a
    /// tool reconnects when it switches between servers.
    pub fn watch_tool(&mut self, pid: i32) {
        self.tool_pids.insert(pid);
    }

    /// Waits for a tool's request. This is cancel safe.
    pub async fn accept_request(&mut self) -> ControllerEvent {
        loop {
            let request = select! {
                Some(request) = self.new_requests.recv() => request,
                () = sleep_until(self.next_exit_check), if !self.tool_pids.is_empty() => {
                    let has_exited = |&pid: &i32| Pid::from_raw(pid).map(test_kill_process) == Some(Err(Errno::SRCH));
                    if let Some(pid) = self.tool_pids.extract_if(.., has_exited).next() {
                        let command = ToolCommand::Detach(ToolCredentials::build_default_name(pid));
                        return ControllerEvent::Tool(self.allocate_id(), command);
                    }
                    self.next_exit_check = Instant::now() + EXIT_POLL_INTERVAL;
                    continue;
                }
                else => std::future::pending().await,
            };
            match request {
                Request::Call(None, response) => {
                    self.pending_queries.push(response);
                    return ControllerEvent::StatusQuery;
                }
                Request::Call(Some(command), response) => {
                    let id = self.allocate_id();
                    self.pending_commands.insert(id, response);
                    return ControllerEvent::Tool(id, command);
                }
                Request::Connect(pid) => self.watch_tool(pid),
            }
        }
    }

    fn allocate_id(&mut self) -> HostRequestId {
        self.command_count += 1;
        HostRequestId(self.command_count)
    }

    /// Answers every accepted query.
    pub fn answer_queries(&mut self, mut status: Option<JobStatus>) {
        if let Some(status) = &mut status {
            status.values =
                self.namespaces.values().flat_map(|entry| entry.values.clone()).collect();
        }
        for query in self.pending_queries.drain(..) {
            let _ = query.send(ToolMessage::Jobs(Vec::from_iter(status.clone())));
        }
    }

    pub fn answer_command(&mut self, id: HostRequestId, response: ToolMessage) {
        if let Some(sender) = self.pending_commands.remove(&id) {
            let _ = sender.send(response);
        }
    }

    /// Follows the start and the end of each namespace in the commands to the nodes.
    pub fn observe_command(&mut self, command: &NodeCommand) {
        match command {
            NodeCommand::Start(spec) | NodeCommand::PrepareSpawn(spec) => {
                let wildcard = Proc::new(&*spec.job.namespace, Rank::WILDCARD);
                let mut names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
                // The ID of a rejected spawn is used again.
                names.insert(spec.job.id, wildcard.namespace.clone());
                let is_running = spec.job.id == JobId(0);
                let entry = NamespaceEntry { wildcard, values: list_values(spec), is_running };
                self.namespaces.insert(spec.job.id, entry);
            }
            NodeCommand::StartSpawn => {
                self.namespaces
                    .values_mut()
                    .rev()
                    .take(1)
                    .for_each(|entry| entry.is_running = true);
            }
            NodeCommand::Agent(AgentCommand::JobEnded(job, status, _)) => {
                self.report_namespace_end(*job, *status);
            }
            _ => {}
        }
    }

    /// Drops a namespace that has expired.
    pub fn remove_namespace(&mut self, job: JobId) {
        self.namespaces.remove(&job);
        self.names.lock().unwrap_or_else(PoisonError::into_inner).remove(&job);
    }

    /// Reports the end of the namespaces that have run until the job ended with `exit_status`.
    pub fn report_job_end(&mut self, exit_status: u8) {
        let status = if exit_status == 0 { Status::SUCCESS } else { Status::ERR_JOB_ABORTED };
        for job in Vec::from_iter(self.namespaces.keys().copied()) {
            self.report_namespace_end(job, status);
        }
    }

    fn report_namespace_end(&mut self, job: JobId, status: Status) {
        if let Some(entry) = self.namespaces.get_mut(&job)
            && std::mem::take(&mut entry.is_running)
        {
            let event = build_job_end_event(entry.wildcard.clone(), status);
            self.send_event(&event);
        }
    }

    /// Raises `event` in every tool.
    pub fn send_event(&self, event: &Event) {
        let namespace = &self.server_name.namespace;
        // The debugger that has started this launcher may attach after the ranks have stopped.
        match event.code == Status::READY_FOR_DEBUG && event.source.namespace == *namespace {
            true => self.server.retain_event(namespace, event),
            false => self.server.send_event(namespace, event),
        }
    }

    /// Copies output to the tools that have subscribed to it.
    pub fn forward_output(&self, id: ProcId, stream: Stream, bytes: &Bytes) {
        if let Some(entry) = self.namespaces.get(&id.job) {
            let channel = match stream {
                Stream::Stdout => Channels::STDOUT,
                Stream::Stderr => Channels::STDERR,
            };
            let source = entry.wildcard.with_rank(id.rank);
            self.server.deliver(&Output { source, channel, bytes: bytes.clone(), complete: false });
        }
    }
}

fn list_values(spec: &NamespaceSpec) -> Vec<(ProcId, String, Value)> {
    let job = &spec.job;
    let mut values =
        Vec::from_iter(job.info.iter().filter(|(rank, ..)| *rank == Rank::WILDCARD).cloned());
    let to_value = |text: &OsStr| Value::String(text.as_bytes().into());
    for (index, (app, &leader)) in spec.apps.iter().zip(&job.app_starts).enumerate() {
        for rank in [leader].into_iter().chain((index == 0).then_some(Rank::WILDCARD)) {
            values.push((rank, keys::APP_ARGV.into(), to_value(&app.argv.join(OsStr::new(" ")))));
            values.push((rank, keys::WDIR.into(), to_value(&app.directory)));
        }
        values.extend(
            app.process_set.as_deref().map(|name| (leader, keys::PSET_NAME.into(), name.into())),
        );
    }
    values
        .into_iter()
        .map(|(rank, key, value)| (ProcId { job: job.id, rank }, key, value))
        .collect()
}

struct LauncherBackend {
    names: Arc<Mutex<BTreeMap<JobId, Arc<str>>>>,
    requests: UnboundedSender<Request>,
}

impl LauncherBackend {
    /// Returns `None` after `timeout`, or if the job has finished.
    fn send_request(&self, command: Option<ToolCommand>, timeout: Duration) -> Option<ToolMessage> {
        let (sender, response) = std::sync::mpsc::channel();
        self.requests.send(Request::Call(command, sender)).ok()?;
        response.recv_timeout(timeout).ok()
    }
}

impl ToolBackend for LauncherBackend {
    fn is_launcher(&self) -> bool {
        true
    }

    fn connect_tool(&self, credentials: ToolCredentials) -> Result<Proc, Status> {
        let _ = self.requests.send(Request::Connect(credentials.pid));
        Ok(credentials.default_name())
    }

    fn has_jobs(&self, uid: u32) -> bool {
        uid == rustix::process::geteuid().as_raw()
    }

    fn query_jobs(&self, _: u32) -> Vec<JobStatus> {
        match self.send_request(None, REQUEST_TIMEOUT) {
            Some(ToolMessage::Jobs(jobs)) => jobs,
            _ => Vec::new(),
        }
    }

    fn run_command(&self, command: ToolCommand) -> ToolMessage {
        let response = self.send_request(Some(command), COMMAND_TIMEOUT);
        response.unwrap_or(ToolMessage::Done(Status::ERR_UNREACH))
    }

    fn owns_namespace(&self, _: u32, namespace: &str) -> bool {
        let names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
        names.values().any(|name| **name == *namespace)
    }
}
