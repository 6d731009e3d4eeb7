//! `PMIx_Query_info`.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use wireup_protocol::{
    host::ProcExit,
    service::{NodeStatus, ProcStatus, ServiceRequest, ServiceResponse, StatusQuery},
};
use wireup_types::{DataType, Info, JobId, Members, Proc, ProcId, Rank, Status, Value, keys};

use super::request::request_service_result;
use crate::{
    api::{client::Client, get::peek_value},
    directives::Directives,
    error::Result,
    pending::Pending,
    resolve::Resolver,
    runtime::Runtime,
};

/// The keys that only agents can answer.
const AGENT_KEYS: &[&str] = &[
    keys::QUERY_NAMESPACES,
    keys::QUERY_NAMESPACE_INFO,
    keys::QUERY_PROC_TABLE,
    keys::QUERY_LOCAL_PROC_TABLE,
    keys::QUERY_NUM_GROUPS,
    keys::QUERY_GROUP_NAMES,
    keys::QUERY_GROUP_MEMBERSHIP,
];
/// The keys that the client answers itself.
const CLIENT_KEYS: &[&str] = &[
    keys::QUERY_NUM_PSETS,
    keys::QUERY_PSET_NAMES,
    keys::QUERY_PSET_MEMBERSHIP,
    keys::QUERY_STABLE_ABI_VERSION,
    keys::QUERY_PROVISIONAL_ABI_VERSION,
    keys::QUERY_SUPPORTED_KEYS,
    keys::QUERY_SPAWN_SUPPORT,
    keys::QUERY_DEBUG_SUPPORT,
];
pub(super) const QUALIFIERS: &[&str] = &[
    keys::TIMEOUT,
    keys::NSPACE,
    keys::HOSTNAME,
    keys::PSET_NAME,
    keys::GROUP_ID,
    keys::QUERY_REFRESH_CACHE,
];

/// A `pmix_query_t`.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// The `QUERY_` keys to answer.
    pub keys: Vec<String>,
    /// The qualifiers that select what the keys refer to.
    pub qualifiers: Vec<Info>,
}

/// Answers a query key that describes the library, and so needs no client.
pub fn query_library(key: &str) -> Option<Value> {
    match key {
        keys::QUERY_STABLE_ABI_VERSION | keys::QUERY_PROVISIONAL_ABI_VERSION => Some("1.0".into()),
        keys::QUERY_SUPPORTED_KEYS => Some([AGENT_KEYS, CLIENT_KEYS].concat().join(",").into()),
        _ => None,
    }
}

impl Client {
    /// Returns one result for each key that has an answer, in order, or `ERR_NOT_FOUND` if none has
    /// (`PMIx_Query_info`). Nothing is cached.
    pub fn query(&self, queries: &[Query]) -> Result<Pending<Vec<Info>>> {
        if let Some(forwarded) =
            self.forward_query(queries.iter().map(|query| (&query.keys, &query.qualifiers)))
        {
            return forwarded;
        }
        let (mut status_query, mut requested) = (StatusQuery::default(), Vec::new());
        let mut timeout = None;
        for query in queries {
            let qualifiers = Directives::new(&query.qualifiers, QUALIFIERS)?;
            timeout = timeout.into_iter().chain(qualifiers.get_timeout()?).min();
            let shared_qualifiers: Arc<[Info]> = query.qualifiers.as_slice().into();
            for key in &query.keys {
                match &**key {
                    keys::QUERY_PROC_TABLE | keys::QUERY_LOCAL_PROC_TABLE => {
                        let members = with_evaluator(&self.runtime, |evaluator| {
                            evaluator.select_table_members(key, qualifiers)
                        })
                        .unwrap_or_default();
                        status_query.processes = status_query.processes.union(&members);
                    }
                    keys::QUERY_NUM_GROUPS
                    | keys::QUERY_GROUP_NAMES
                    | keys::QUERY_GROUP_MEMBERSHIP => status_query.groups = true,
                    _ => {}
                }
                requested.push((key.clone(), shared_qualifiers.clone()));
            }
        }
        if requested.is_empty() {
            return Err(Status::ERR_BAD_PARAM);
        }
        let needs_agent = requested.iter().any(|(key, _)| AGENT_KEYS.contains(&&**key));
        let build_results = move |runtime: &Runtime, status: NodeStatus| {
            let results = requested.into_iter().filter_map(|(key, qualifiers)| {
                let value = with_evaluator(runtime, |evaluator| {
                    evaluator.evaluate_key(&key, Directives::unchecked(&qualifiers), &status)
                })?;
                Some(Info::new(key, value))
            });
            Some(results.collect::<Vec<_>>())
                .filter(|results| !results.is_empty())
                .ok_or(Status::ERR_NOT_FOUND)
        };
        if needs_agent {
            request_service_result(
                &self.runtime,
                ServiceRequest::Status(status_query),
                timeout,
                |runtime, result| match result? {
                    ServiceResponse::Status(status) => build_results(runtime, status),
                    _ => Err(Status::ERROR),
                },
            )
        } else {
            Ok(Pending::ready(&self.runtime, build_results(&self.runtime, NodeStatus::default())))
        }
    }
}

/// Answers query keys from what the client knows and the status that the agents have reported.
#[derive(Clone, Copy)]
pub(super) struct QueryEvaluator<'a> {
    pub resolver: Resolver<'a>,
    /// Returns the value that the host has stored for a process under a key.
    pub read_value: &'a dyn Fn(&Proc, &str) -> Option<Value>,
}

fn with_evaluator<R>(runtime: &Runtime, evaluate: impl FnOnce(QueryEvaluator<'_>) -> R) -> R {
    let read_value = |proc: &Proc, key: &str| {
        peek_value(runtime, &proc.namespace, proc.rank, key, |value| value.decode().ok())?
    };
    evaluate(QueryEvaluator { resolver: runtime.resolver(), read_value: &read_value })
}

impl QueryEvaluator<'_> {
    pub fn evaluate_key(
        &self,
        key: &str,
        qualifiers: Directives<'_>,
        status: &NodeStatus,
    ) -> Option<Value> {
        let get_qualifier = |key| qualifiers.get_value(key).and_then(Value::as_str);
        let procs = |set: &Members| {
            set.iter().map(|id| self.resolver.get_proc(id)).collect::<Vec<_>>().into()
        };
        let groups = &status.groups;
        Some(match key {
            keys::QUERY_NAMESPACES => self
                .list_namespaces()
                .map(|(_, wildcard)| wildcard.namespace)
                .collect::<Vec<_>>()
                .join(",")
                .into(),
            keys::QUERY_NAMESPACE_INFO => {
                let namespace = get_qualifier(keys::NSPACE);
                let jobs = self.list_namespaces().filter(|(_, wildcard)| {
                    namespace.is_none_or(|name| name == &*wildcard.namespace)
                });
                let describe = |(_, wildcard): (JobId, Proc)| {
                    let command = self.get_string(&wildcard, keys::APP_ARGV).unwrap_or_default();
                    let name = Info::new(keys::NSPACE, &*wildcard.namespace);
                    Info::new(key.to_owned(), vec![name, Info::new(keys::CMD_LINE, command)])
                };
                jobs.map(describe).collect::<Vec<_>>().into()
            }
            keys::QUERY_PROC_TABLE | keys::QUERY_LOCAL_PROC_TABLE => {
                let processes: HashMap<_, _> =
                    status.processes.iter().map(|process| (process.id, process)).collect();
                let members = self.select_table_members(key, qualifiers)?;
                let rows =
                    members.iter().map(|id| self.build_proc_info(id, processes.get(&id).copied()));
                Value::Array(DataType::PROC_INFO, rows.collect::<Option<_>>()?)
            }
            keys::QUERY_NUM_GROUPS => groups.len().into(),
            keys::QUERY_GROUP_NAMES => Value::Array(
                DataType::STRING,
                groups.iter().map(|group| (*group.name).into()).collect(),
            ),
            keys::QUERY_GROUP_MEMBERSHIP => {
                let name = get_qualifier(keys::GROUP_ID)?;
                // Disjoint groups may have the same name. The group that contains the caller is
                // preferred.
                let named = groups.iter().filter(|group| &*group.name == name);
                procs(
                    &named
                        .max_by_key(|group| group.members.contains(self.resolver.identity().id))?
                        .members,
                )
            }
            keys::QUERY_NUM_PSETS => self.list_process_sets().len().into(),
            keys::QUERY_PSET_NAMES => {
                self.list_process_sets().into_keys().collect::<Vec<_>>().join(",").into()
            }
            keys::QUERY_PSET_MEMBERSHIP => {
                procs(self.list_process_sets().get(get_qualifier(keys::PSET_NAME)?)?)
            }
            keys::QUERY_SPAWN_SUPPORT | keys::QUERY_DEBUG_SUPPORT => {
                self.get_string(&self.resolver.identity().proc, key)?.into()
            }
            _ => return query_library(key),
        })
    }

    /// Returns the ID and the wildcard of each namespace that has not ended.
    fn list_namespaces(&self) -> impl Iterator<Item = (JobId, Proc)> {
        self.resolver.list_running_jobs().into_iter().filter_map(|job| {
            self.resolver
                .with_job(job, |info| (job, Proc::new(info.namespace.clone(), Rank::WILDCARD)))
        })
    }

    /// Returns the string that the host stored under `key` for `proc`, or else for its namespace.
    fn get_string(&self, proc: &Proc, key: &str) -> Option<String> {
        let read = |rank| (self.read_value)(&proc.with_rank(rank), key);
        read(proc.rank).or_else(|| read(Rank::WILDCARD))?.as_str().map(str::to_owned)
    }

    /// A process set consists of whole applications, so only the first rank of each is examined.
    fn list_process_sets(&self) -> BTreeMap<String, Members> {
        let mut sets = BTreeMap::<_, Members>::new();
        for (job, wildcard) in self.list_namespaces() {
            let bounds = self.resolver.with_job(job, |info| {
                [&info.app_starts[..], &[Rank(info.proc_map.size())]].concat()
            });
            for app in bounds.unwrap_or_default().windows(2) {
                if let Some(name) = self.get_string(&wildcard.with_rank(app[0]), keys::PSET_NAME) {
                    let set = sets.entry(name).or_default();
                    *set = set.ranges().chain([(job, app[0].0..app[1].0)]).collect();
                }
            }
        }
        sets
    }

    /// Returns the processes in the table that `key` asks for.
    fn select_table_members(&self, key: &str, qualifiers: Directives<'_>) -> Option<Members> {
        let get_qualifier = |key| qualifiers.get_value(key).and_then(Value::as_str);
        let namespace =
            get_qualifier(keys::NSPACE).unwrap_or(&self.resolver.identity().proc.namespace);
        let job = self.resolver.find_job(namespace)?;
        if key == keys::QUERY_PROC_TABLE {
            return self
                .resolver
                .with_job(job, |info| Members::from_iter([(job, 0..info.proc_map.size())]));
        }
        let peers =
            self.resolver.list_peers(get_qualifier(keys::HOSTNAME), Some(namespace)).ok()?;
        Some(peers.iter().map(|peer| ProcId { job, rank: peer.rank }).collect())
    }

    /// Builds a `pmix_proc_info_t`.
    fn build_proc_info(&self, id: ProcId, process: Option<&ProcStatus>) -> Option<Value> {
        let proc = self.resolver.get_proc(id);
        let (host, leader) = self.resolver.with_job(id.job, |job| {
            let host = job.hostnames[job.proc_map.node_of(id.rank)?.0 as usize].clone();
            Some((host, job.app_starts.iter().copied().rfind(|&start| start <= id.rank)))
        })??;
        let command = self.get_string(&proc.with_rank(leader.unwrap_or(id.rank)), keys::APP_ARGV);
        let (state, code) = get_proc_state(process);
        let fields = vec![
            proc.into(),
            host.into(),
            command.unwrap_or_default().split(' ').next()?.into(),
            Value::Pid(process.map_or(0, |process| process.pid)),
            Value::Int(code),
            Value::Code(DataType::PROC_STATE, state as u64),
        ];
        Some(Value::Record(DataType::PROC_INFO, fields))
    }
}

/// The values of `pmix_proc_state_t` that wireup reports.
enum ProcState {
    Running = 5,
    Connected = 6,
    Terminated = 20,
    AbortedBySignal = 54,
    TerminatedWithoutSync = 55,
    CommunicationFailed = 56,
    TerminatedNonZero = 62,
}

fn get_proc_state(process: Option<&ProcStatus>) -> (ProcState, i32) {
    match process.map(|process| (process.exit, process.initialized)) {
        None => (ProcState::CommunicationFailed, 0),
        Some((None, false)) => (ProcState::Running, 0),
        Some((None, true)) => (ProcState::Connected, 0),
        Some((Some(ProcExit::Code(0)), false)) => (ProcState::Terminated, 0),
        Some((Some(ProcExit::Code(0)), true)) => (ProcState::TerminatedWithoutSync, 0),
        Some((Some(ProcExit::Code(code)), _)) => (ProcState::TerminatedNonZero, code),
        Some((Some(ProcExit::Signal(signal)), _)) => (ProcState::AbortedBySignal, 128 + signal),
    }
}
