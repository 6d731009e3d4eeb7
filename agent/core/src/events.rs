//! Delivers events to the ranks that they are addressed to.

use std::sync::Arc;

use wireup_protocol::{
    client::{AgentMessage, Event},
    host::ProcExit,
    peer::{PeerMessage, ProcFailure},
};
use wireup_types::{Info, JobId, Members, Proc, ProcId, Rank, Status, Value, keys};

use crate::{context::Context, interface::ClientId};

/// Sends a rank's event to the nodes of `targets`, or to all nodes.
pub(crate) fn forward_event(context: &mut Context, targets: Option<&Members>, event: &Event) {
    let members = targets.cloned().unwrap_or_else(|| context.jobs.all_procs());
    context.send_to_nodes_of(&members, || PeerMessage::Event(targets.cloned(), event.clone()));
}

/// Delivers a rank's event to the local ranks among `targets`, or to all local ranks.
pub(crate) fn deliver_event(context: &mut Context, targets: Option<&Members>, event: Event) {
    let is_target = |&client: &ClientId| {
        targets.is_none_or(|targets| targets.contains(context.clients[client].id))
    };
    let clients = context.clients.iter_live().filter(is_target).collect();
    context.notify_live(clients, AgentMessage::Event(event), true);
}

/// Tells all local ranks of a failure. A default handler gets at most one of the events, and none
/// if `skip_default_handlers` is set.
pub(crate) fn deliver_failure(
    context: &mut Context,
    ProcFailure { id, exit, unfinalized }: ProcFailure,
    namespace: Arc<str>,
    skip_default_handlers: bool,
) {
    let (cause, exit_code) = match exit {
        Some(ProcExit::Signal(signal)) => (Status::ERR_PROC_ABORTED_BY_SIG, Some(128 + signal)),
        Some(ProcExit::Code(0)) => (Status::ERR_PROC_TERM_WO_SYNC, Some(0)),
        Some(ProcExit::Code(code)) => (Status::ERR_EXIT_NONZERO_TERM, Some(code)),
        None => (Status::ERR_LOST_CONNECTION, None),
    };
    let mut info = vec![
        Info::new(keys::EVENT_AFFECTED_PROC, Proc::new(namespace, id.rank)),
        Info::new(keys::PROC_TERM_STATUS, Value::Status(cause)),
    ];
    info.extend(exit_code.map(|code| Info::new(keys::EXIT_CODE, Value::Int(code))));
    let codes = [
        Some(Status::EVENT_PROC_TERMINATED),
        // Open MPI acts on the first code that it has registered, and reports this one as a failed
        // process.
        unfinalized.then_some(Status::ERR_PROC_TERM_WO_SYNC),
        exit.filter(|&exit| exit != ProcExit::Code(0)).map(|_| cause),
        Some(Status::ERR_PROC_ABORTED),
    ];
    let clients: Vec<_> = context.clients.iter_live().collect();
    for code in codes.into_iter().flatten() {
        let mut info = info.clone();
        if code != Status::EVENT_PROC_TERMINATED || skip_default_handlers {
            info.push(Info::new(keys::EVENT_NON_DEFAULT, true));
        }
        let event = Event::from_resource_manager(code, info);
        context.notify(clients.iter().copied(), AgentMessage::Event(event));
    }
}

/// Tells `parent`, if it runs on this node, that all ranks of `job` have ended.
pub(crate) fn deliver_job_end(context: &mut Context, job: JobId, status: Status, parent: ProcId) {
    let wildcard = context.jobs.get_proc(ProcId { job, rank: Rank::WILDCARD });
    let info = vec![
        Info::new(keys::NSPACE, &*wildcard.namespace),
        Info::new(keys::EVENT_AFFECTED_PROC, wildcard),
        Info::new(keys::JOB_TERM_STATUS, Value::Status(status)),
        // Open MPI aborts on any event that reaches its default handler.
        Info::new(keys::EVENT_NON_DEFAULT, true),
    ];
    let event = Event::from_resource_manager(Status::EVENT_JOB_END, info);
    context.notify(context.clients.find(parent), AgentMessage::Event(event));
}
