//! Asks each protocol which ended namespaces it uses, and tells it which have [expired](crate::expiry).

use std::collections::BTreeSet;

use tracing::debug;
use wireup_protocol::{host::AgentEvent, spawn::format_preput_key};
use wireup_types::{JobId, ProcId, Rank};

use super::Agent;
use crate::{error::Result, interface::Output};

impl Agent {
    /// Votes in the next round, if one is due.
    pub(super) fn try_start_expiry(&mut self) {
        let Some(mut candidates) = self.expiry.try_start() else { return };
        let used_jobs: BTreeSet<JobId> = (self.context.clients.list_used_jobs())
            .chain(self.collectives.list_member_jobs())
            .chain(self.directory_primary.list_publisher_jobs())
            .chain(self.directory_replica.list_publisher_jobs())
            .collect();
        let in_use = candidates.extract_if(.., |job| used_jobs.contains(job)).collect();
        self.context.jobs.begin_expiry(candidates);
        self.collectives.vote_on_expiry(&self.context, in_use);
    }

    /// Handles the outcome of a round, in which these candidates are `in_use` on some node.
    pub(super) fn finish_expiry(&mut self, in_use: Vec<JobId>) -> Result<()> {
        let expired = self.expiry.finish(in_use);
        debug!(count = expired.len(), "namespaces have expired");
        self.context.jobs.finish_expiry();
        if !expired.is_empty() {
            self.remove_namespaces(expired)?;
        }
        let (collectives, mut deps) = self.borrow_collectives();
        collectives.open_deferred_collectives(&mut deps);
        self.try_start_expiry();
        Ok(())
    }

    /// Drops all that this node knows of the ascending `expired` namespaces.
    fn remove_namespaces(&mut self, expired: Vec<JobId>) -> Result<()> {
        let context = &mut self.context;
        let get_name = |&job| (job, context.jobs.get_proc(ProcId { job, rank: Rank(0) }).namespace);
        let names = Vec::from_iter(expired.iter().map(get_name));
        for key in names.iter().map(|(_, name)| format_preput_key(name)) {
            self.directory_primary.remove_key(&key);
            self.directory_replica.remove_key(&key);
        }
        context.jobs.remove_all(&expired);
        self.liveness.handle_expiry(context);
        self.dmodex_client.handle_expiry(context);

        let clients = context.clients.remove_jobs(&expired);
        context.activity.remove_clients(&clients);
        self.dmodex_server.remove_clients(&clients);
        self.logs.remove_clients(&mut self.store, &clients);
        self.ended_namespaces.handle_expiry(context, &mut self.store, &mut self.logs, &expired)?;
        context.emit(Output::Expire { jobs: expired, clients });
        context.send_to_host(AgentEvent::JobsExpired(names));
        Ok(())
    }
}
