//! Tells each protocol that a rank has finalized, exited or failed, that a namespace has ended, or that
//! a node is lost.

use std::{sync::Arc, time::Duration};

use tracing::{debug, info};
use wireup_protocol::{
    collective::ContextId,
    host::{AgentEvent, ProcExit},
    peer::{PeerMessage, ProcFailure},
    sequence_numbers::SequenceTable,
    store::StoreKey,
};
use wireup_types::{JobId, NodeId, ProcId, Status};

use super::Agent;
use crate::{
    dmodex::CommittedValues,
    error::{ClientFault, Result},
    events,
    interface::{ClientId, Output},
    timers::Timer,
};

/// How long the host has to report the exit of a rank whose connection has closed. Only the host
/// knows the exit status, but the client may be one command of a script that keeps running.
const EXIT_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

impl Agent {
    pub(super) fn handle_finalize(
        &mut self,
        client: ClientId,
        sequence_numbers: SequenceTable,
        groups: &[ContextId],
    ) {
        self.context.clients[client].finalize(sequence_numbers);
        self.context.emit(Output::DetachClient(client));
        if !groups.is_empty() {
            self.liveness.groups.abandon(&mut self.context, client, groups);
            self.update_collectives();
        }
        self.status_queries.complete_ready(&mut self.context);
        self.notify_resource_manager(AgentEvent::Initialized(
            self.context.clients[client].id,
            false,
        ));
    }

    pub(super) fn handle_client_closed(&mut self, client: ClientId) {
        if self.context.clients[client].is_connected() {
            self.context.clients[client].disconnect();
            self.context.emit(Output::DetachClient(client));
            // A resource manager never reports an exit status, so survivors need not wait for one.
            let is_urgent = self.keep_going && self.resource_manager.is_some();
            let delay = if is_urgent { Duration::ZERO } else { EXIT_REPORT_TIMEOUT };
            self.context.timers.start(delay, Timer::ExitReport(client));
        }
    }

    pub(super) fn handle_client_fault(&mut self, client: ClientId, fault: &ClientFault) {
        if self.context.clients.is_live(client) {
            let rank = self.context.clients[client].id.rank;
            self.context.send_notice(format!("disconnected rank {rank}: {fault}"));
            self.mark_failed(client);
        }
    }

    /// A rank has failed, although its process may still run.
    pub(super) fn mark_failed(&mut self, client: ClientId) {
        if self.context.clients.is_live(client) {
            self.context
                .send_to_host(AgentEvent::ClientDisconnected(self.context.clients[client].id));
            self.mark_terminated(client, None);
        }
    }

    /// The process of a local rank has ended.
    pub(super) fn handle_exit(&mut self, client: ClientId, exit: ProcExit) {
        let state = &mut self.context.clients[client];
        let (id, unfinalized) = (state.id, state.is_initialized());
        state.exit = Some(exit);
        if matches!(exit, ProcExit::Code(_))
            && !state.has_connected()
            && self.resource_manager.is_none()
            && self.last_uninitialized_job.replace(id.job) != Some(id.job)
        {
            self.context.send_to_host(AgentEvent::ExitedUninitialized(id));
        }
        // The clean-up precedes the event, on which the host may end this agent.
        self.cleanup.handle_exit(&mut self.context, client);
        self.directory_replica.handle_exit(&mut self.context, client);
        self.context.send_to_host(AgentEvent::ProcExited { id, exit, unfinalized });
        if !self.context.clients[client].is_terminated() {
            self.mark_terminated(client, Some(exit));
        }
    }

    fn mark_terminated(&mut self, client: ClientId, exit: Option<ProcExit>) {
        let context = &mut self.context;
        let (id, unfinalized) =
            (context.clients[client].id, context.clients[client].is_initialized());
        debug!(rank = id.rank.0, ?exit, unfinalized, "a local rank has terminated");
        context.clients.mark_terminated(client);
        context.emit(Output::RemoveClient(client));
        let has_failed = unfinalized || exit != Some(ProcExit::Code(0));
        if has_failed && !self.keep_going {
            // The host ends the job. Errors of other ranks could be mistaken for the first failure.
            self.resource_manager.iter_mut().for_each(|mode| mode.unreported_failures.push(client));
            return;
        }
        let exit = exit.filter(|_| self.resource_manager.is_none());
        self.announce_termination(
            client,
            has_failed.then_some(ProcFailure { id, exit, unfinalized }),
        );
    }

    /// A resource manager may learn only after the first failure that the job keeps going.
    pub(super) fn enable_keep_going(&mut self, loss_timeout: Duration) {
        let Some(mode) = &mut self.resource_manager else { return };
        self.keep_going = true;
        self.context.set_loss_timeout(loss_timeout);
        for client in std::mem::take(&mut mode.unreported_failures) {
            let state = &self.context.clients[client];
            let (id, unfinalized) = (state.id, state.is_initialized());
            self.announce_termination(client, Some(ProcFailure { id, exit: None, unfinalized }));
        }
    }

    /// All ranks of `job` have ended, on all nodes. `parent` has asked for an event.
    pub(super) fn handle_job_end(
        &mut self,
        job: JobId,
        status: Status,
        parent: Option<ProcId>,
    ) -> Result<()> {
        // The host reports no exits for a namespace that it has registered and never started.
        let clients = &self.context.clients;
        for client in
            Vec::from_iter(clients.iter_live().filter(|&client| clients[client].id.job == job))
        {
            self.mark_terminated(client, Some(ProcExit::Code(0)));
        }
        let context = &mut self.context;
        context.jobs.mark_ended(job);
        self.store.insert_encoded(StoreKey::RUNNING_JOBS, context.jobs.running())?;
        self.liveness.groups.remove_obsolete(context);
        self.bootstrap.handle_job_end(context, job);
        self.directory_replica.handle_job_end(job);
        self.directory_primary.handle_job_end(job);
        if let Some(parent) = parent {
            events::deliver_job_end(context, job, status, parent);
        }
        self.announce_aborted_ranks(job);
        self.expiry.handle_job_end(job);
        self.try_start_expiry();
        self.ended_namespaces.handle_job_end(&self.context, &mut self.store, &mut self.logs, job)
    }

    /// The failed ranks of a namespace that a resource manager has aborted are lost to the ranks of
    /// other namespaces, which get no event.
    fn announce_aborted_ranks(&mut self, job: JobId) {
        let Some(mode) = &mut self.resource_manager else { return };
        let is_in_job = |client: &mut ClientId| self.context.clients[*client].id.job == job;
        for client in mode.unreported_failures.extract_if(.., is_in_job).collect::<Vec<_>>() {
            self.announce_termination(client, None);
        }
    }

    fn announce_termination(&mut self, client: ClientId, failure: Option<ProcFailure>) {
        self.liveness.remove_client(&mut self.context, client);
        self.dmodex_client.cancel(&mut self.context, |_, other| other == client);
        self.bootstrap.handle_termination(client);
        self.update_collectives();
        let values = CommittedValues { store: &self.store, logs: &self.logs };
        self.dmodex_server.handle_termination(&mut self.context, values, client);
        self.try_export(client);
        if let Some(failure) = failure {
            let all_procs = self.context.jobs.all_procs();
            let name = self.context.jobs.get_proc(failure.id).namespace;
            self.context
                .send_to_nodes_of(&all_procs, || PeerMessage::ProcFailed(failure, name.clone()));
        }
    }

    /// A rank on any node has failed.
    pub(super) fn handle_proc_failure(&mut self, failure: ProcFailure, namespace: Arc<str>) {
        self.report_failure(failure, namespace);
        self.update_after_failure();
    }

    pub(super) fn handle_node_loss(&mut self, node: NodeId) {
        let context = &mut self.context;
        info!("node {} is lost or has shut down", context.jobs.hostname(node));
        context.mark_node_lost(node);
        let has_departed = self.resource_manager.as_mut().is_some_and(|mode| {
            mode.membership
                .iter_mut()
                .for_each(|membership| membership.handle_node_loss(context, node));
            mode.has_departed(node)
        });
        for id in
            context.jobs.filter_by_node(&context.jobs.all_procs(), |other| other == node).iter()
        {
            // Other nodes learn of a clean exit only when the whole namespace has ended.
            if has_departed || self.context.jobs.has_ended(id.job) {
                self.liveness.mark_terminated(id);
            } else {
                let namespace = self.context.jobs.get_proc(id).namespace;
                self.report_failure(ProcFailure { id, exit: None, unfinalized: true }, namespace);
            }
        }
        let context = &mut self.context;
        self.liveness.groups.handle_node_loss(context, node);
        self.dmodex_client.handle_node_loss(context, node);
        self.dmodex_server.handle_node_loss(context, node);
        self.bootstrap.handle_node_loss(context, node);
        self.directory_replica.handle_node_loss(context, node);
        self.directory_primary.handle_node_loss(context, node);
        self.update_after_failure();
    }

    fn report_failure(&mut self, failure: ProcFailure, namespace: Arc<str>) {
        if self.liveness.mark_failed(failure.id) {
            events::deliver_failure(
                &mut self.context,
                failure,
                namespace,
                self.skip_default_handlers,
            );
        }
    }

    fn update_after_failure(&mut self) {
        self.update_collectives();
        self.bootstrap.handle_failure(&mut self.context, &self.liveness);
        self.directory_replica.handle_failure(&mut self.context, &self.liveness);
        self.status_queries.complete_ready(&mut self.context);
    }

    fn update_collectives(&mut self) {
        let (collectives, mut deps) = self.borrow_collectives();
        collectives.handle_absence(&mut deps);
    }
}
