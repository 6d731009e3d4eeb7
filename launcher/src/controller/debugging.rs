//! Relates the namespaces that wait for a debugger to the debugger and its daemons.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use wireup_protocol::{
    client::Event,
    host::{AgentCommand, HostRequestId},
    spawn::SpawnRequest,
    tool::build_job_end_event,
};
use wireup_types::{Info, JobId, Members, Proc, ProcId, ProcMap, Rank, Status, Value, keys};

use super::{
    io::{ControllerOutput, OutputQueue},
    job_state::JobState,
};
use crate::channel::NodeCommand;

/// What a spawn has requested.
pub struct DebugRequest {
    /// The tool or rank that has spawned the namespace.
    pub requester: Proc,
    /// All ranks of the namespace.
    pub ranks: Members,
    /// The ranks that wait for `PMIX_DEBUGGER_RELEASE`.
    pub stopped: Members,
    /// Whether `requester` writes the standard input of some ranks.
    pub has_input: bool,
    /// The namespace that these ranks debug.
    pub target: Option<JobId>,
}

#[derive(Default)]
pub struct DebugSessions {
    /// Only the running namespaces that have requested something.
    requests: BTreeMap<JobId, DebugRequest>,
    /// The stopped ranks that have not reported that they are ready.
    unready: HashMap<JobId, Members>,
}

impl DebugSessions {
    pub fn add_job(&mut self, job: JobId, request: DebugRequest) {
        if !request.stopped.is_empty() {
            self.unready.insert(job, request.stopped.clone());
        }
        if !request.stopped.is_empty() || request.has_input || request.target.is_some() {
            self.requests.insert(job, request);
        }
    }

    /// Passes the event that rank `source` has sent to the resource manager on to the tools. They get
    /// one `PMIX_READY_FOR_DEBUG` for a namespace, when all of its stopped ranks have sent theirs.
    pub fn handle_rank_event(
        &mut self,
        state: &JobState,
        outputs: &mut OutputQueue,
        source: ProcId,
        (code, info): (Status, Vec<Info>),
    ) {
        let mut event = Event { code, source: state.get_proc(source), info };
        if let Some(unready) =
            self.unready.get_mut(&source.job).filter(|_| code == Status::READY_FOR_DEBUG)
        {
            *unready = unready.difference(&Members::from_iter([source]));
            if !unready.is_empty() {
                return;
            }
            self.unready.remove(&source.job);
            event.source.rank = Rank::WILDCARD;
            event.info = vec![
                Info::new(keys::NSPACE, &*event.source.namespace),
                Info::new(keys::EVENT_NON_DEFAULT, true),
            ];
        }
        outputs.push(ControllerOutput::ToolEvent(event));
    }

    /// Tells the daemons that debug `job` that it has ended.
    pub fn handle_job_end(
        &mut self,
        state: &JobState,
        outputs: &mut OutputQueue,
        job: JobId,
        status: Status,
    ) {
        self.requests.remove(&job);
        self.unready.remove(&job);
        for request in self.requests.values().filter(|request| request.target == Some(job)) {
            let event =
                build_job_end_event(state.get_proc(ProcId { job, rank: Rank::WILDCARD }), status);
            outputs.broadcast_to_agents(AgentCommand::DeliverEvent(
                Some(request.ranks.clone()),
                event,
            ));
        }
    }

    /// Lets the ranks continue that would otherwise wait forever for `tool`, which has detached.
    pub fn handle_tool_exit(&mut self, outputs: &mut OutputQueue, tool: &Proc) {
        for request in self.requests.values_mut().filter(|request| request.requester == *tool) {
            if std::mem::take(&mut request.has_input) {
                // No request has this ID, so the answers are ignored.
                outputs.broadcast(NodeCommand::PushInput(
                    HostRequestId(0),
                    request.ranks.clone(),
                    Bytes::new(),
                ));
            }
            if !request.stopped.is_empty() {
                let info = vec![Info::new(keys::EVENT_NON_DEFAULT, true)];
                let event = Event::from_resource_manager(Status::DEBUGGER_RELEASE, info);
                let ranks = Some(std::mem::take(&mut request.stopped));
                outputs.broadcast_to_agents(AgentCommand::DeliverEvent(ranks, event));
            }
        }
    }
}

/// Returns the values by which the ranks of `job` learn their part in debugging, and the ranks that
/// will wait for a debugger.
pub fn list_debug_info(
    request: &SpawnRequest,
    job: JobId,
    (proc_map, app_starts): &(ProcMap, Vec<Rank>),
) -> (Vec<(Rank, String, Value)>, Members) {
    let (mut info, mut stopped) = (Vec::new(), Members::builder());
    if let Some(daemons) = request.find_separate_daemons() {
        info.push((Rank::WILDCARD, keys::DEBUGGER_DAEMONS.into(), true.into()));
        info.extend(
            daemons
                .target
                .clone()
                .map(|proc| (Rank::WILDCARD, keys::DEBUG_TARGET.into(), proc.into())),
        );
    }
    let is_cospawn = request.is_cospawn();
    let app_ends = app_starts.iter().skip(1).map(|rank| rank.0).chain([proc_map.size()]);
    for ((app, start), end) in request.apps.iter().zip(app_starts).zip(app_ends) {
        if app.daemons.is_some() && is_cospawn {
            let to_entry = |rank| (Rank(rank), keys::DEBUGGER_DAEMONS.into(), true.into());
            info.extend((start.0..end).map(to_entry));
        }
        let Some(point) = app.stop_point else { continue };
        let is_uniform = request.apps.iter().all(|other| other.stop_point == app.stop_point);
        let ranks =
            if is_uniform { vec![Rank::WILDCARD] } else { (start.0..end).map(Rank).collect() };
        info.extend(ranks.into_iter().map(|rank| (rank, point.key().into(), true.into())));
        stopped.add(job, start.0..end);
    }
    (info, stopped.build())
}
