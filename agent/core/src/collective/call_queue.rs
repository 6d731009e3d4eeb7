//! The calls whose collective cannot be opened yet.
//!
//! Successive [unnumbered](wireup_protocol::collective::CollectiveKind::is_unnumbered) collectives
//! have one ID, so each opens when the previous one is complete. A collective with a namespace that may
//! [expire](crate::expiry) opens when that is decided.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc};

use wireup_collectives::OperationId;
use wireup_protocol::{
    client::Response,
    collective::{CollectiveResult, ContextId, Contribution, Signature},
};

use super::local::Caller;
use crate::{
    context::Context,
    interface::ClientId,
    quota::Resource,
    timers::{QueuedCallKey, Timer, TimerId},
};

struct QueuedCall {
    signature: Arc<Signature>,
    /// `None` once the call has timed out. It then still enters its collective, as a late member, so
    /// that all members get that result.
    call: Option<(Caller, Contribution)>,
    timer: Option<TimerId>,
}

#[derive(Default)]
pub(super) struct CallQueue {
    calls: BTreeMap<QueuedCallKey, QueuedCall>,
    last_serial: u64,
}

/// The keys of the calls for `id`, from those of `first_client` on.
fn to_range(id: OperationId, first_client: ClientId) -> RangeInclusive<QueuedCallKey> {
    (id, first_client, 0)..=(id, ClientId(u32::MAX), u64::MAX)
}

impl CallQueue {
    pub fn push(
        &mut self,
        context: &mut Context,
        (id, signature): (OperationId, &Arc<Signature>),
        caller: Caller,
        contribution: Contribution,
    ) {
        self.last_serial += 1;
        let key = (id, caller.request().client, self.last_serial);
        let start_timer = |timeout| context.timers.start(timeout, Timer::QueuedCall(key));
        let (signature, timer) = (signature.clone(), contribution.timeout.map(start_timer));
        let call = Some((caller, contribution));
        self.calls.insert(key, QueuedCall { signature, call, timer });
    }

    /// Returns the signature of `id`, if any call for it is queued.
    #[inline]
    pub fn find_signature(&self, id: OperationId) -> Option<&Arc<Signature>> {
        self.calls.range(to_range(id, ClientId(0))).next().map(|(_, call)| &call.signature)
    }

    pub fn list_ids(&self) -> impl Iterator<Item = OperationId> {
        self.calls.keys().map(|&(id, ..)| id)
    }

    /// Removes each rank's first call for `id`. The timeout of each is reduced by the time that it has
    /// waited, and a call that has timed out is `None`.
    #[inline]
    pub fn take_first_calls(
        &mut self,
        context: &mut Context,
        id: OperationId,
    ) -> Vec<(ClientId, Option<(Caller, Contribution)>)> {
        let (mut calls, mut next_client) = (Vec::new(), ClientId(0));
        while let Some((&key, _)) = self.calls.range(to_range(id, next_client)).next()
            && let Some(QueuedCall { mut call, timer, .. }) = self.calls.remove(&key)
        {
            if let Some((_, contribution)) = &mut call {
                contribution.timeout = timer.map(|timer| context.timers.remaining_time(timer));
            }
            context.timers.cancel(timer);
            calls.push((key.1, call));
            next_client = ClientId(key.1.0 + 1);
        }
        calls
    }

    /// Ends a call whose timeout has passed. An invitation has no response, so it times out once it opens.
    pub fn handle_timeout(&mut self, context: &mut Context, key: QueuedCallKey) {
        let queued = self.calls.get_mut(&key).expect("a call's timer ends with it");
        let is_invitation = queued.signature.kind.leader().is_some();
        let Some((caller, _)) = queued.call.take_if(|_| !is_invitation) else { return };
        let late = queued.signature.members.clone();
        let result =
            CollectiveResult { late, ..CollectiveResult::success(ContextId::NO_AGREEMENT) };
        context.charge(key.1, Resource::ConsecutiveTimeouts, 1);
        context.respond(caller.request(), Response::Collective(result));
    }

    pub fn retained_count(&self) -> usize {
        self.calls.len()
    }
}
