//! Starts the namespaces that ranks request with `PMIx_Spawn`, one at a time.
//!
//! Every node first checks that it can start its ranks, so that a rejected spawn has no effect.
//! Then every agent registers the namespace, and only then do its ranks start. If one of them
//! still fails to start, the others are killed, and the spawn fails without failing the job.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    sync::Arc,
};

use wireup_protocol::{
    host::{AgentCommand, HostRequestId},
    service::{ServiceResponse, ServiceResult},
    spawn::SpawnRequest,
    tool::ToolMessage,
};
use wireup_sys::rank_environment::DEBUGGER_DAEMON_VARIABLE;
use wireup_types::{
    BString, JobId, JobSpec, Members, NodeId, Proc, ProcId, Rank, Status, keys,
    rank_list::ProcLocator,
};

use super::{
    debugging::{DebugRequest, DebugSessions, list_debug_info},
    failures::FailureQueue,
    io::{ControllerOutput, OutputQueue},
    job_state::JobState,
    namespace_builder::NamespaceBuilder,
};
use crate::{
    channel::{AppSpec, NodeCommand, StartError},
    placement::{PlacementError, get_app_index, parse_spawn_options},
    plan::LaunchPlan,
};

/// The sender of a host request.
#[derive(Clone, Copy)]
pub struct RequestOrigin {
    /// `None` for a tool.
    pub node: Option<NodeId>,
    pub request_id: HostRequestId,
    pub caller: ProcId,
}

impl RequestOrigin {
    pub fn send_response(self, outputs: &mut OutputQueue, result: ServiceResult) {
        match self.node {
            Some(node) => {
                let response = AgentCommand::HostResponse(self.request_id, result);
                outputs.send(node, NodeCommand::Agent(response));
            }
            None => {
                let response = result.map_or_else(ToolMessage::Done, ToolMessage::Response);
                outputs.push(ControllerOutput::ToolResponse(self.request_id, response));
            }
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum SpawnError {
    #[error(transparent)]
    Placement(#[from] PlacementError),
    #[error("on {hostname}: {error}")]
    Start { hostname: String, error: StartError },
    #[error("{hostname} was lost")]
    NodeLost { hostname: String },
    #[error("PMIX_DEBUG_TARGET {0:?} is not a running namespace")]
    UnknownTarget(Arc<str>),
}

impl SpawnError {
    fn to_status(&self) -> Status {
        match self {
            Self::Placement(_) => Status::ERR_JOB_FAILED_TO_MAP,
            Self::Start { error, .. } => error.to_spawn_status(),
            Self::UnknownTarget(_) => Status::ERR_NOT_FOUND,
            Self::NodeLost { .. } => Status::ERR_JOB_FAILED_TO_LAUNCH,
        }
    }
}

pub struct SpawnQueue {
    builder: NamespaceBuilder,
    requests: VecDeque<(RequestOrigin, Box<SpawnRequest>)>,
    active: Option<ActiveSpawn>,
    /// The index of the launched app whose exports each spawned namespace inherits and passes on.
    ancestor_apps: HashMap<JobId, usize>,
    /// The rank to notify when each namespace ends.
    parents: HashMap<JobId, ProcId>,
    debug_sessions: DebugSessions,
    /// The tools whose detachment takes effect once their spawns have finished.
    detached_tools: Vec<Proc>,
}

struct ActiveSpawn {
    origin: RequestOrigin,
    job: JobSpec,
    notify_parent: bool,
    /// Taken when the namespace is registered.
    debug_request: Option<DebugRequest>,
    step: Step,
    /// The nodes that have not completed `step`.
    awaited_nodes: BTreeSet<NodeId>,
    first_error: Option<SpawnError>,
}

/// The command that the nodes last received.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Prepare,
    Register,
    Start,
}

impl SpawnQueue {
    pub fn new(builder: NamespaceBuilder) -> Self {
        Self {
            builder,
            requests: VecDeque::new(),
            active: None,
            ancestor_apps: HashMap::new(),
            parents: HashMap::new(),
            debug_sessions: DebugSessions::default(),
            detached_tools: Vec::new(),
        }
    }

    pub fn push_request(&mut self, origin: RequestOrigin, request: Box<SpawnRequest>) {
        self.requests.push_back((origin, request));
    }

    pub fn debug_sessions(&mut self) -> &mut DebugSessions {
        &mut self.debug_sessions
    }

    pub fn handle_tool_exit(&mut self, tool: Proc) {
        self.detached_tools.push(tool);
    }

    pub fn handle_expiry(&mut self, job: JobId) {
        self.ancestor_apps.remove(&job);
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.active.is_none()
    }

    /// Records the `result` of the current step on `node`.
    pub fn handle_step_result(
        &mut self,
        node: NodeId,
        hostname: &str,
        result: Result<(), StartError>,
    ) {
        let Some(spawn) = &mut self.active else { return };
        spawn.awaited_nodes.remove(&node);
        if let Err(error) = result {
            spawn.first_error.get_or_insert(SpawnError::Start { hostname: hostname.into(), error });
        }
    }

    /// Performs every step that is possible, and announces the namespaces that have ended.
    pub fn advance(
        &mut self,
        plan: &LaunchPlan,
        state: &mut JobState,
        failures: &mut FailureQueue,
        outputs: &mut OutputQueue,
    ) {
        loop {
            let is_step_done = |spawn: &mut ActiveSpawn| {
                !spawn.awaited_nodes.iter().any(|&node| state.is_running(node))
            };
            let (origin, result) = if let Some(spawn) = self.active.take_if(is_step_done) {
                (spawn.origin, self.finish_step(spawn, state, failures, outputs))
            } else if self.active.is_none()
                && let Some((origin, request)) = self.requests.pop_front()
            {
                (origin, self.begin_spawn(origin, *request, plan, state, outputs))
            } else {
                break;
            };
            if let Err(error) = result {
                origin.send_response(outputs, Err(error.to_status()));
                let caller =
                    origin.node.map_or("a tool".into(), |_| state.format_ranks([origin.caller]));
                outputs.print_message(&format!("{caller} cannot spawn: {error}"));
            }
        }
        if self.is_idle() {
            self.detached_tools
                .drain(..)
                .for_each(|tool| self.debug_sessions.handle_tool_exit(outputs, &tool));
        }
        // A parent must receive the name of a namespace before the event of its end, and a debugger's
        // daemons must be registered before the event of their target's end.
        let awaits_end = |spawn: &ActiveSpawn| {
            spawn.debug_request.as_ref().is_none_or(|request| request.target.is_some())
        };
        if self.active.as_ref().is_some_and(awaits_end) {
            return;
        }
        for (job, status) in state.take_ended_jobs() {
            let parent = self.parents.remove(&job);
            outputs.broadcast_to_agents(AgentCommand::JobEnded(job, status, parent));
            self.debug_sessions.handle_job_end(state, outputs, job, status);
        }
    }

    fn begin_spawn(
        &mut self,
        origin: RequestOrigin,
        request: SpawnRequest,
        plan: &LaunchPlan,
        state: &JobState,
        outputs: &mut OutputQueue,
    ) -> Result<(), SpawnError> {
        let (policy, binding) =
            parse_spawn_options(request.map_by.as_deref(), request.bind_to.as_deref())?;
        let target_proc =
            request.find_separate_daemons().and_then(|daemons| daemons.target.as_ref());
        let find_target = |Proc { namespace, .. }: &Proc| {
            state
                .find_live_job(namespace)
                .ok_or_else(|| SpawnError::UnknownTarget(namespace.clone()))
        };
        let target = target_proc.map(find_target).transpose()?;
        let target_map = target.map(|(_, proc_map)| proc_map);
        let mapping = plan.placement.place_spawn_request(&request, policy, target_map, |node| {
            state.is_running(node).then(|| state.count_live_ranks(node))
        })?;
        let id = state.next_job_id();
        let (debug_info, stopped) = list_debug_info(&request, id, &mapping);
        let stdin_rank = request.input_rank.filter(|_| origin.node.is_none());
        let debug_request = DebugRequest {
            requester: request.parent.clone(),
            ranks: Members::from_iter([(id, 0..mapping.0.size())]),
            stopped,
            has_input: stdin_rank.is_some(),
            target: target.map(|(job, _)| job),
        };
        let is_cospawn = request.is_cospawn();

        let ProcId { job: parent_job, rank: parent_rank } = origin.caller;
        let ancestor_app = (self.ancestor_apps.get(&parent_job).copied())
            .unwrap_or_else(|| get_app_index(&plan.placement.app_starts, parent_rank));
        let inherited = &plan.apps[ancestor_app].exports;
        let to_os_string = |bytes: BString| OsString::from_vec(bytes.into());
        let apps = request.apps.into_iter().map(|app| {
            let exports = (app.environment.into_iter())
                .map(|(name, value)| (to_os_string(name), to_os_string(value)));
            let daemon_marker =
                app.daemons.as_ref().map(|_| (DEBUGGER_DAEMON_VARIABLE.into(), "1".into()));
            AppSpec {
                argv: app.argv.into_iter().map(to_os_string).collect(),
                exports: inherited.iter().cloned().chain(exports).chain(daemon_marker).collect(),
                directory: to_os_string(app.directory),
                search_path: app.search_path.map(to_os_string),
                process_set: app.process_set,
                is_unbound: is_cospawn && app.daemons.is_some(),
            }
        });
        let count_live_ranks = |node| state.count_live_ranks(node);
        let mut spec = self.builder.build(plan, id, apps.collect(), mapping, count_live_ranks);
        (spec.binding, spec.stdin_rank) = (binding, stdin_rank);
        spec.job.info.extend(debug_info);
        spec.job.info.push((Rank::WILDCARD, keys::SPAWNED.into(), true.into()));
        spec.job.info.push((Rank::WILDCARD, keys::PARENT_ID.into(), request.parent.into()));
        let (namespace, ranks) = (&spec.job.namespace, spec.job.proc_map.size());
        tracing::info!(%namespace, ranks, "spawning a namespace");

        self.ancestor_apps.insert(id, ancestor_app);
        self.active = Some(ActiveSpawn {
            origin,
            job: spec.job.clone(),
            notify_parent: request.notify && origin.node.is_some(),
            debug_request: Some(debug_request),
            step: Step::Prepare,
            awaited_nodes: state.running_nodes().collect(),
            first_error: None,
        });
        outputs.broadcast(NodeCommand::PrepareSpawn(Box::new(spec)));
        Ok(())
    }

    fn finish_step(
        &mut self,
        mut spawn: ActiveSpawn,
        state: &mut JobState,
        failures: &mut FailureQueue,
        outputs: &mut OutputQueue,
    ) -> Result<(), SpawnError> {
        let job = &spawn.job;
        let nodes_available = match job.proc_map.nodes().find(|&node| !state.is_running(node)) {
            Some(node) => Err(SpawnError::NodeLost { hostname: state.hostname(node).into() }),
            None => Ok(()),
        };
        let (step, command) = match (spawn.step, spawn.first_error.take()) {
            (Step::Prepare, error) => {
                error.map_or(nodes_available, Err)?;
                (Step::Register, NodeCommand::RegisterSpawn)
            }
            (Step::Register, _) => {
                // The agents have registered the job's ID, whether or not the job starts.
                state.add_job(job, nodes_available.is_ok());
                nodes_available?;
                spawn
                    .debug_request
                    .take()
                    .into_iter()
                    .for_each(|request| self.debug_sessions.add_job(job.id, request));
                (Step::Start, NodeCommand::StartSpawn)
            }
            (Step::Start, Some(error)) => {
                let ranks = Members::from_iter([(job.id, 0..job.proc_map.size())]);
                failures.ignore_ranks(&ranks);
                outputs.broadcast(NodeCommand::Signal(ranks, libc::SIGKILL));
                return Err(error);
            }
            (Step::Start, None) => {
                self.parents.extend(spawn.notify_parent.then_some((job.id, spawn.origin.caller)));
                let response = ServiceResponse::Namespace(job.namespace.clone());
                spawn.origin.send_response(outputs, Ok(response));
                return Ok(());
            }
        };
        outputs.broadcast(command);
        let awaited_nodes = state.running_nodes().collect();
        self.active = Some(ActiveSpawn { step, awaited_nodes, ..spawn });
        Ok(())
    }
}
