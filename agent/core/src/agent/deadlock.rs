//! This node's part in [deadlock detection](wireup_protocol::deadlock).

use std::collections::BTreeMap;

use wireup_protocol::{
    deadlock::{CallClass, IdleState, PendingCalls, PendingWait},
    host::AgentEvent,
};
use wireup_types::{Members, rank_list::MAX_LISTED_ITEMS};

use super::Agent;
use crate::interface::ClientId;

impl Agent {
    pub(super) fn handle_blocked(&mut self, client: ClientId, has_other_threads: bool) {
        let now = self.context.timers.now();
        self.context.activity.record_blocked(now, client, has_other_threads);
        // Without a launcher, the next heartbeat reports an idle node.
        if self.resource_manager.is_none()
            && !self.context.activity.is_idle_reported()
            && self.is_idle()
        {
            self.context.activity.set_idle_reported(true);
            self.context.send_to_host(AgentEvent::Idle);
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        let context = &self.context;
        context.clients.iter_live().all(|client| context.activity.is_blocked(client))
            && self.host_requests.is_empty()
            && !self.topology.is_discovering()
            && !self.collectives.is_transferring()
            && !self.directory_primary.is_throttled()
            && !context.timers.has_call_timers()
    }

    pub(super) fn list_pending_calls(&mut self) -> PendingCalls {
        let (context, activity) = (&self.context, &self.context.activity);
        let idle = self.is_idle().then(|| IdleState {
            activity_count: activity.count(),
            message_balance: context
                .live_nodes()
                .map(|node| activity.get_message_balance(node))
                .sum(),
            has_other_threads: context
                .clients
                .iter_live()
                .any(|client| activity.has_other_threads(client)),
        });
        let calls = PendingCalls {
            collectives: self.collectives.list_pending(context),
            waits: self.list_waits(),
            idle,
        };
        if idle.is_none() {
            self.context.activity.set_idle_reported(false);
        }
        calls
    }

    fn list_waits(&self) -> Vec<PendingWait> {
        let context = &self.context;
        let mut callers_by_target = BTreeMap::<String, Vec<_>>::new();
        let waits = self.dmodex_client.describe_waits(context);
        for (client, target) in waits
            .chain(self.directory_replica.describe_waits())
            .chain(self.bootstrap.describe_waits())
        {
            let state = &context.clients[client];
            let has_capacity = callers_by_target.len() < MAX_LISTED_ITEMS
                || callers_by_target.contains_key(&target);
            if has_capacity && !state.is_terminated() {
                callers_by_target.entry(target).or_default().push(state.id);
            }
        }
        let waits = callers_by_target.into_iter();
        waits
            .map(|(target, callers)| PendingWait { target, callers: Members::from_iter(callers) })
            .collect()
    }

    /// A rank that another node's failed call has already woken keeps its new calls.
    pub(super) fn break_deadlock(&mut self, class: CallClass) {
        self.context.activity.set_idle_reported(false);
        match class {
            CallClass::Waits => {
                self.dmodex_client.cancel(&mut self.context, |context, client| {
                    context.activity.is_blocked(client)
                });
                self.directory_replica.break_deadlock(&mut self.context);
                self.bootstrap.break_deadlock(&mut self.context);
            }
            CallClass::Collectives => {
                let (collectives, mut deps) = self.borrow_collectives();
                collectives.break_deadlock(&mut deps);
            }
        }
    }
}
