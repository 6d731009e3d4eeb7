//! The calls of a tool that is attached to a server.
//!
//! A tool has no agent. It requests the status of the server's jobs, and evaluates queries and
//! reserved keys on that status with the same code as a rank.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::RwLock;
use wireup_protocol::{
    client::Event,
    host::HostRequestId,
    service::{NodeStatus, ServiceResponse},
    spawn::SpawnRequest,
    tool::{JobStatus, ToolCommand, ToolMessage, ToolRequest},
    upcall::Upcall,
};
use wireup_types::{Info, JobId, Members, NodeId, Proc, ProcId, Range, Rank, Status, Value, keys};

use super::{
    control::parse_signal,
    query::{QUALIFIERS, Query, QueryEvaluator},
    spawn::{App, build_spawn_request},
};
use crate::{
    api::client::Client,
    directives::Directives,
    error::Result,
    pending::Pending,
    protocol::groups::GroupTable,
    reserved,
    resolve::{Identity, JobInfoCache, Resolver},
};

/// Makes a tool's calls on its server. Each waits for the server's response before it returns.
pub struct ToolClient<'a> {
    /// The tool's singleton, which runs its callbacks.
    pub client: &'a Client,
    /// The name that the server has assigned to the tool.
    pub me: &'a Proc,
    /// Whether the server is a launcher, and not a resource manager.
    pub is_launcher: bool,
    /// Sends a request to the server, and returns the response.
    pub send_request: &'a dyn Fn(&ToolRequest) -> Result<ToolMessage>,
}

impl ToolClient<'_> {
    /// Like [`Client::query`], about the server's jobs.
    pub fn query(&self, queries: &[Query]) -> Result<Pending<Vec<Info>>> {
        let (jobs, mut results) = (self.fetch_jobs()?, Vec::new());
        for query in queries {
            let qualifiers = Directives::new(&query.qualifiers, QUALIFIERS)?;
            for key in &query.keys {
                let values = jobs.iter().filter_map(|job| job.evaluate_key(key, qualifiers));
                let value = values.reduce(|first, second| merge_results(key, first, second));
                results.extend(value.map(|value| Info::new(key.clone(), value)));
            }
        }
        self.complete(if results.is_empty() { Err(Status::ERR_NOT_FOUND) } else { Ok(results) })
    }

    /// Like [`Client::get`], for a reserved key. The tool's own namespace stands for the server's.
    pub fn get(&self, proc: &Proc, key: &str, info: &[Info]) -> Result<Pending<Value>> {
        if proc.namespace == self.client.me().namespace && !is_server_key(key) {
            return self.client.get(proc, key, info);
        }
        let is_own = [self.me, self.client.me()].iter().any(|me| me.namespace == proc.namespace);
        if is_own && !is_server_key(key) {
            return self.client.get(&self.client.me().with_rank(proc.rank), key, info);
        }
        let wildcard = Proc::new("", Rank::WILDCARD);
        let proc = if is_own { &wildcard } else { proc };
        let jobs = self.fetch_jobs()?;
        let value = jobs
            .iter()
            .find_map(|job| job.get_value(proc, key, Directives::unchecked(info)).transpose());
        self.complete(value.unwrap_or(Err(Status::ERR_NOT_FOUND)))
    }

    /// Like [`Client::control`]. A launcher supports only signals. `targets` must not be empty.
    pub fn control(&self, targets: &[Proc], info: &[Info]) -> Result<Pending<()>> {
        let result = self.run_call(Upcall::JobControl(targets.into(), info.into()), || {
            let signal = parse_signal(info)?.ok_or(Status::ERR_NOT_SUPPORTED)?;
            Ok(ToolCommand::Signal(self.resolve_procs(targets)?, signal.as_raw()))
        })?;
        self.complete(result.map(drop))
    }

    /// Like [`Client::spawn`]. A launcher's tool receives `EVENT_JOB_END` for every namespace.
    pub fn spawn(&self, info: &[Info], apps: &[App]) -> Result<Pending<Arc<str>>> {
        let upcall = Upcall::Spawn(apps.iter().map(App::to_record).collect(), info.into());
        let build_command = || build_spawn_request(self.me, info, apps).map(ToolCommand::Spawn);
        self.complete(match self.run_call(upcall, build_command)? {
            Ok(ToolMessage::Response(ServiceResponse::Namespace(name))) => Ok(name.into()),
            response => response.and(Err(Status::ERROR)),
        })
    }

    /// Like [`Client::notify`]. A custom range and the ranges beyond a namespace reach the ranks.
    pub fn notify(&self, event: Event, range: Range) -> Result<Pending<()>> {
        let (Range::Custom | Range::Undefined | Range::Session | Range::Global) = range else {
            return self.client.notify(event.code, Some(&event.source), range, &event.info);
        };
        let result =
            self.run_call(Upcall::Notify(event.code, range, event.info.clone()), || {
                let procs =
                    Directives::unchecked(&event.info).get_procs(keys::EVENT_CUSTOM_RANGE)?;
                let resolve = || self.resolve_procs(&procs.unwrap_or_default());
                Ok(ToolCommand::Notify((range == Range::Custom).then(resolve).transpose()?, event))
            })?;
        self.complete(result.map(drop))
    }

    /// Writes `bytes` to the standard input of `targets`, or closes it if `bytes` is empty
    /// (`PMIx_IOF_push`).
    pub fn push_input(&self, targets: &[Proc], bytes: &[u8]) -> Result<()> {
        /// Well below the size limit of a request.
        const CHUNK_BYTES: usize = 256 << 10;

        let end_of_file = bytes.is_empty().then_some(bytes);
        bytes.chunks(CHUNK_BYTES).chain(end_of_file).try_for_each(|chunk| {
            let chunk = Bytes::copy_from_slice(chunk);
            let upcall = Upcall::PushInput(targets.into(), chunk.clone());
            let build_command =
                || Ok(ToolCommand::PushInput(self.me.clone(), self.resolve_procs(targets)?, chunk));
            match self.run_call(upcall, build_command)?? {
                ToolMessage::InputQueued(id) => self.wait_for_push(id),
                _ => Ok(()),
            }
        })
    }

    /// Polls, so that the tool's other threads can use the connection while a rank does not read.
    fn wait_for_push(&self, id: HostRequestId) -> Result<()> {
        const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

        let mut interval = Duration::from_micros(100);
        loop {
            std::thread::sleep(interval);
            match (self.send_request)(&ToolRequest::Command(ToolCommand::PollInput(id)))? {
                ToolMessage::Done(Status::ERR_WOULD_BLOCK) => {
                    interval = MAX_POLL_INTERVAL.min(2 * interval)
                }
                ToolMessage::Done(status) => return status.into_result(),
                _ => return Err(Status::ERROR),
            }
        }
    }

    /// Performs a call as `upcall` if the server is a resource manager, and otherwise as a command.
    /// The outer error is that of `build_command`.
    fn run_call(
        &self,
        upcall: Upcall,
        build_command: impl FnOnce() -> Result<ToolCommand>,
    ) -> Result<Result<ToolMessage>> {
        let request = match self.is_launcher {
            true => ToolRequest::Command(build_command()?),
            false => ToolRequest::Upcall(upcall),
        };
        Ok(match (self.send_request)(&request) {
            Ok(ToolMessage::Done(status)) if status != Status::SUCCESS => Err(status),
            response => response,
        })
    }

    fn complete<T: Send + 'static>(&self, result: Result<T>) -> Result<Pending<T>> {
        Ok(Pending::ready(&self.client.runtime, result))
    }

    fn fetch_jobs(&self) -> Result<Vec<JobSnapshot>> {
        match (self.send_request)(&ToolRequest::QueryJobs)? {
            ToolMessage::Jobs(jobs) => Ok(jobs.into_iter().filter_map(JobSnapshot::new).collect()),
            _ => Err(Status::ERROR),
        }
    }

    fn resolve_procs(&self, procs: &[Proc]) -> Result<Members> {
        let resolve =
            |job: &JobSnapshot| job.resolver().resolve_procs(&GroupTable::default(), procs);
        let resolved = self.fetch_jobs()?.iter().map(resolve).reduce(Result::or);
        resolved.ok_or(Status::ERR_NOT_FOUND)??.members.ok_or(Status::ERR_BAD_PARAM)
    }
}

impl Client {
    /// Passes the request of a `PMIx_Spawn` to `start`, which starts a launcher as a child of this
    /// process and returns its namespace. `LAUNCH_DIRECTIVES` in `info` apply to that launcher's job.
    pub fn spawn_launcher(
        &self,
        info: &[Info],
        apps: &[App],
        start: impl FnOnce(&SpawnRequest) -> Result<String>,
    ) -> Result<Pending<Arc<str>>> {
        let flatten = |info: &Info| match info.key == keys::LAUNCH_DIRECTIVES {
            true => info.value.infos().cloned().collect(),
            false => vec![info.clone()],
        };
        let request =
            build_spawn_request(self.me(), &Vec::from_iter(info.iter().flat_map(flatten)), apps)?;
        Ok(Pending::ready(&self.runtime, start(&request).map(Arc::from)))
    }
}

fn is_server_key(key: &str) -> bool {
    [keys::SERVER_URI, keys::SERVER_NSPACE, keys::SESSION_ID].contains(&key)
}

/// Combines the results of one query key for two jobs.
fn merge_results(key: &str, first: Value, second: Value) -> Value {
    match (key, first, second) {
        (keys::QUERY_NAMESPACES | keys::QUERY_PSET_NAMES, first, second) => {
            let lists = [first.as_str(), second.as_str()].into_iter().flatten();
            lists.filter(|list| !list.is_empty()).collect::<Vec<_>>().join(",").into()
        }
        (
            keys::QUERY_NAMESPACE_INFO | keys::QUERY_GROUP_NAMES,
            Value::Array(data_type, first),
            Value::Array(_, second),
        ) => Value::Array(data_type, [first, second].concat()),
        (_, Value::Size(first), Value::Size(second)) => Value::Size(first + second),
        (_, first, _) => first,
    }
}

/// The status of one job, as rank 0 of its first namespace would see it on the first node.
struct JobSnapshot {
    identity: Identity,
    namespaces: RwLock<JobInfoCache>,
    status: NodeStatus,
    values: Vec<(ProcId, String, Value)>,
}

impl JobSnapshot {
    fn new(status: JobStatus) -> Option<Self> {
        let JobStatus { namespaces, ended, groups, processes, values, .. } = status;
        let job = Arc::new(namespaces.first()?.clone());
        let id = ProcId { job: JobId(0), rank: Rank(0) };
        let proc = Proc::new(job.namespace.clone(), Rank::UNDEF);
        let has_ended =
            |job, size| Members::from_iter([(job, 0..size)]).difference(&ended).is_empty();
        let running_jobs = (namespaces.iter())
            .filter_map(|(job, info)| (!has_ended(job, info.proc_map.size())).then_some(job))
            .collect();
        Some(Self {
            identity: Identity { proc, id, node: NodeId(0), job },
            namespaces: RwLock::new(JobInfoCache::from_namespaces(&namespaces, running_jobs)),
            status: NodeStatus { processes, groups, collectives: Vec::new() },
            values,
        })
    }

    fn resolver(&self) -> Resolver<'_> {
        Resolver::new(&self.identity, &self.namespaces, None)
    }

    fn evaluate_key(&self, key: &str, qualifiers: Directives<'_>) -> Option<Value> {
        let read_value = |proc: &Proc, key: &str| self.find_host_value(proc, key);
        QueryEvaluator { resolver: self.resolver(), read_value: &read_value }
            .evaluate_key(key, qualifiers, &self.status)
            .or_else(|| {
                let namespace = qualifiers.get_value(keys::NSPACE).and_then(Value::as_str);
                self.get_value(&Proc::new(namespace.unwrap_or(""), Rank::WILDCARD), key, qualifiers)
                    .ok()?
            })
    }

    /// Returns the value that the host gave for the application of `proc`, or for its namespace.
    fn find_host_value(&self, proc: &Proc, key: &str) -> Option<Value> {
        let job = self.resolver().find_job(&proc.namespace)?;
        let leader = self.resolver().with_job(job, |info| {
            info.app_starts
                .iter()
                .copied()
                .rfind(|&start| proc.rank.is_valid() && start <= proc.rank)
        })?;
        let entry = leader.into_iter().chain([Rank::WILDCARD]).find_map(|rank| {
            self.values
                .iter()
                .find(|(owner, name, _)| *owner == ProcId { job, rank } && name == key)
        });
        entry.map(|(.., value)| value.clone())
    }

    fn get_value(
        &self,
        proc: &Proc,
        key: &str,
        directives: Directives<'_>,
    ) -> Result<Option<Value>> {
        let resolver = self.resolver();
        let Some(job) = resolver.find_job(&proc.namespace) else { return Ok(None) };
        let owner = ProcId { job, rank: proc.rank };
        if key == keys::PROC_PID {
            let process = self.status.processes.iter().find(|process| process.id == owner);
            return Ok(process.map(|process| Value::Pid(process.pid)));
        }
        let derived = resolver.with_job(job, |job| {
            if proc.rank.is_valid() && proc.rank.0 >= job.proc_map.size() {
                return Ok(None);
            }
            match self.find_host_value(proc, key) {
                Some(value) => Ok(Some(value)),
                None => reserved::derive_value(resolver, job, owner, key, directives),
            }
        });
        derived.unwrap_or(Ok(None))
    }
}
