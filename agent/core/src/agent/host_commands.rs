//! Dispatches the commands of the host.

use std::sync::Arc;

use bytes::Bytes;
use tracing::info;
use wireup_protocol::{
    host::{AgentCommand, AgentEvent, ProcExit},
    store::{Entry, StoreKey},
};
use wireup_types::{Encoded, JobInfo, JobSpec, ProcId, Rank};

use super::Agent;
use crate::{
    error::Result,
    events,
    interface::{ClientId, Input, Output},
    lease::Lease,
    resource_manager::ShutdownMode,
};

impl Agent {
    pub(super) fn handle_host_command(&mut self, command: AgentCommand) -> Result<()> {
        let context = &mut self.context;
        match command {
            AgentCommand::RegisterJob(spec) => return self.register_job(spec),
            AgentCommand::SetPeers { addresses, failure_detector } => {
                info!("received the addresses of {} nodes", addresses.len());
                if failure_detector.is_some() && self.lease.is_none() {
                    self.lease = Some(Lease::start(context, self.keep_going));
                }
                if let Some(mode) = &mut self.resource_manager {
                    let is_complete = addresses.iter().all(|node| !node.addresses.is_empty());
                    mode.handle_peer_addresses(context, is_complete, self.keep_going);
                }
            }
            AgentCommand::SetSecret(secret) => self.credentials.set_secret(secret),
            // The driver owns the socket that comes with these commands.
            AgentCommand::AdoptConnection | AgentCommand::AdoptPmiSocket(_) => {}
            AgentCommand::ExportModex(id) if context.jobs.has_expired(id.job) => {
                context.send_to_host(AgentEvent::ModexExported(id, Bytes::new()));
            }
            AgentCommand::ExportModex(id) => {
                if let (Some(client), Some(mode)) =
                    (context.clients.find(id), &mut self.resource_manager)
                {
                    mode.request_export(client);
                    self.try_export(client);
                }
            }
            AgentCommand::QueryJobStatus => {
                let has_peer_addresses =
                    self.resource_manager.as_ref().is_none_or(|mode| mode.has_peer_addresses());
                self.status_queries.handle_host_request(context, has_peer_addresses);
            }
            AgentCommand::ProcExited(id, exit) => {
                if let Some(client) = context.clients.find(id) {
                    self.handle_exit(client, exit);
                }
            }
            AgentCommand::ProcsStarted(processes) => {
                for (id, pid) in processes {
                    if let Some(client) = context.clients.find(id) {
                        context.clients[client].pid = pid;
                    }
                }
            }
            AgentCommand::Sync => context.send_to_host(AgentEvent::Synced),
            AgentCommand::JobEnded(job, status, parent) => {
                return self.handle_job_end(job, status, parent);
            }
            AgentCommand::HostResponse(id, result) => {
                if let Some(request) = self.host_requests.remove(&id) {
                    context.respond_to_service(request, result);
                }
            }
            AgentCommand::QueryPendingCalls => {
                let calls = self.list_pending_calls();
                self.context.send_to_host(AgentEvent::PendingCalls(calls));
            }
            AgentCommand::BreakDeadlock(class) => self.break_deadlock(class),
            AgentCommand::NodeLost(node) if node == context.local_node() => {}
            AgentCommand::NodeLost(node) => self.collectives.handle_node_loss(node),
            AgentCommand::Suspend => context.timers.set_paused(true),
            AgentCommand::Resume => context.timers.set_paused(false),
            AgentCommand::KeepGoing(loss_timeout) => self.enable_keep_going(loss_timeout),
            AgentCommand::RanksStopped(are_stopped) => self.handle_ranks_stopped(are_stopped),
            AgentCommand::DeliverEvent(targets, event) => {
                events::deliver_event(context, targets.as_ref(), event);
            }
            AgentCommand::ExitWithJob => self.shut_down(ShutdownMode::WithJob),
            AgentCommand::ExitAfterHandover => self.shut_down(ShutdownMode::AfterHandover),
            AgentCommand::Ping => context.send_to_host(AgentEvent::Pong),
        }
        Ok(())
    }

    fn register_job(&mut self, mut spec: JobSpec) -> Result<()> {
        let (job, context) = (spec.id, &mut self.context);
        self.store.add_namespace(job, &spec.proc_map)?;
        let mut encoded = Vec::new();
        for (rank, name, value) in std::mem::take(&mut spec.info) {
            value.encode(&mut encoded);
            let key = StoreKey::new(ProcId { job, rank }, &name);
            self.store.insert(&Entry { key, version: 0, value: Encoded(&encoded) })?;
            encoded.clear();
        }
        let local_ranks: Vec<Rank> = spec.proc_map.ranks_on(context.local_node()).collect();
        let team = spec.proc_map.nodes().collect();
        info!(
            namespace = spec.namespace,
            local_ranks = local_ranks.len(),
            "registered a namespace"
        );
        // These entries go last, because they tell ranks that the namespace exists.
        let info = JobInfo { hostnames: Arc::default(), ..context.jobs.add(spec).clone() };
        self.store.insert_encoded(StoreKey::for_job_info(job), &info)?;
        self.store.insert_encoded(StoreKey::for_job_id(&info.namespace), &job)?;
        self.store.insert_encoded(StoreKey::RUNNING_JOBS, context.jobs.running())?;

        for rank in local_ranks {
            let client = context.clients.add(ProcId { job, rank });
            self.logs.add_client(client);
            context.activity.add_client(client);
            context.emit(Output::AddClient(client));
        }
        self.collectives.connect_peers(context, &team);
        let mut early_messages = self.early_messages.take().into_iter().flatten();
        early_messages.try_for_each(|(sender, message)| {
            self.dispatch_input(Input::PeerMessage(sender, message))
        })
    }

    pub(super) fn try_export(&mut self, client: ClientId) {
        if let Some(mode) = &mut self.resource_manager {
            mode.try_export(&mut self.context, &self.store, client, self.logs.get(client));
        }
    }

    /// A launcher ends its agents when the job is over. A resource manager does so when this node's
    /// ranks have ended, while other nodes may still run.
    pub(super) fn shut_down(&mut self, shutdown_mode: ShutdownMode) {
        if self.resource_manager.is_some() {
            for client in self.context.clients.iter_live().collect::<Vec<_>>() {
                self.handle_exit(client, ProcExit::Code(0));
            }
        }
        match &mut self.resource_manager {
            Some(mode) if mode.has_peer_addresses() => {
                if mode.is_serving() {
                    self.collectives.vote_to_shut_down(&mut self.context);
                }
                mode.start_shutdown(&mut self.context, shutdown_mode);
            }
            _ => self.context.emit(Output::Exit(Ok(()))),
        }
    }
}
