//! Decides whether a call, or a request of another node, opens its collective now, later or never.

use std::sync::Arc;

use wireup_collectives::{Flood, OperationId};
use wireup_protocol::{
    client::{AgentMessage, Response},
    collective::{CollectiveKind, CollectiveResult, ContextId, Contribution, Signature},
};
use wireup_types::{Members, Status};

use super::{Caller, CollectiveTable, Dependencies, compute_id};
use crate::{clients::PendingRequest, context::Context, interface::ClientId, jobs::Admission};

/// A flood, or else the start of a bootstrap, whose collective cannot be opened yet.
pub(super) struct DeferredOpening {
    id: OperationId,
    signature: Arc<Signature>,
    flood: Option<Flood>,
}

impl CollectiveTable {
    /// Handles a local member's call.
    pub fn handle_call(
        &mut self,
        deps: &mut Dependencies<'_>,
        caller: Caller,
        signature: &Arc<Signature>,
        contribution: Contribution,
    ) {
        let (id, context) = (compute_id(signature), &mut *deps.context);
        if self.timed_out.try_respond(context, id, caller) {
            return;
        }
        let admission = match self.open.get(&id) {
            Some(open)
                if signature.kind.is_unnumbered() && !open.awaits(caller.request().client) =>
            {
                Admission::Defer
            }
            Some(_) => Admission::Open,
            None => context.jobs.decide_admission(&signature.members),
        };
        match admission {
            Admission::Open => {
                self.open(deps, id, signature).add_caller(deps.context, caller, contribution);
                self.advance(deps, id);
            }
            Admission::Defer => self.queue.push(context, (id, signature), caller, contribution),
            Admission::Reject => reject_call(context, caller, signature),
        }
    }

    /// Only its leader opens an invitation. An answer that finds none open has come too late.
    pub fn handle_invitation(
        &mut self,
        deps: &mut Dependencies<'_>,
        request: PendingRequest,
        signature: &Arc<Signature>,
        contribution: Contribution,
    ) {
        let is_leader = signature.kind.leader() == Some(deps.context.clients[request.client].id);
        if is_leader || self.open.contains_key(&compute_id(signature)) {
            self.handle_call(deps, Caller::Invitation(request), signature, contribution);
        } else {
            deps.context.discard(request);
        }
    }

    /// Opens a construct whose local members wait in the bootstrap table.
    pub fn start_bootstrap(&mut self, deps: &mut Dependencies<'_>, signature: Arc<Signature>) {
        self.open_for_peer(deps, compute_id(&signature), signature, None);
    }

    /// Returns the construct of the group `name` that awaits a call by name from `client`. A call goes to
    /// an attempt that has timed out before it goes to a later one.
    pub fn find_bootstrap(&self, client: ClientId, name: &str) -> Option<Arc<Signature>> {
        let is_match = |signature: &&Arc<Signature>| matches!(&signature.kind, CollectiveKind::Bootstrap { name: other, .. } if &**other == name);
        let find_open = || {
            let awaiting = self.open.iter().filter(|(_, collective)| collective.awaits(client));
            let matching = awaiting.filter(|(_, collective)| is_match(&collective.signature()));
            matching.min_by_key(|&(id, _)| id).map(|(_, collective)| collective.signature())
        };
        self.timed_out.list_awaiting(client).find(is_match).or_else(find_open).cloned()
    }

    /// Opens a collective at the request of another node, and passes on its `flood`.
    pub(super) fn open_for_peer(
        &mut self,
        deps: &mut Dependencies<'_>,
        id: OperationId,
        signature: Arc<Signature>,
        flood: Option<Flood>,
    ) {
        // The engine has finished a collective whose outcome is deferred, so the flood is for the next.
        let admission = match self.deferred_outcomes.iter().any(|(other, _)| *other == id) {
            true => Admission::Defer,
            false => deps.context.jobs.decide_admission(&signature.members),
        };
        match (admission, &signature.kind) {
            (Admission::Open, _) => {
                self.open(deps, id, &signature);
                flood.into_iter().for_each(|flood| self.flood(deps, id, flood));
                self.advance(deps, id);
            }
            (Admission::Defer, _) => {
                self.deferred_openings.push(DeferredOpening { id, signature, flood });
            }
            (Admission::Reject, CollectiveKind::Bootstrap { name, .. }) => {
                for (request, _) in
                    deps.bootstrap.take_waiters(deps.context, name, &signature.members)
                {
                    reject_call(deps.context, Caller::ByName(request), &signature);
                }
            }
            // The flood began at a node that was lost before it could vote against the expiry.
            (Admission::Reject, _) => {}
        }
    }

    /// Opens the next collective with `id`, if a call or another node has requested it.
    #[inline]
    pub(super) fn open_next_collective(&mut self, deps: &mut Dependencies<'_>, id: OperationId) {
        let openings = self.deferred_openings.extract_if(.., |opening| opening.id == id);
        for DeferredOpening { signature, flood, .. } in Vec::from_iter(openings) {
            self.open_for_peer(deps, id, signature, flood);
        }
        while !self.open.contains_key(&id)
            && let Some(signature) = self.queue.find_signature(id).cloned()
        {
            match deps.context.jobs.decide_admission(&signature.members) {
                Admission::Open => {
                    self.open(deps, id, &signature);
                    self.advance(deps, id);
                }
                Admission::Defer => break,
                Admission::Reject => {
                    let calls = self.queue.take_first_calls(deps.context, id).into_iter();
                    for (caller, _) in calls.filter_map(|(_, call)| call) {
                        reject_call(deps.context, caller, &signature);
                    }
                }
            }
        }
    }

    /// Opens or rejects the collectives that have waited for a decision on the expiry of their members.
    pub fn open_deferred_collectives(&mut self, deps: &mut Dependencies<'_>) {
        let openings = self.deferred_openings.iter().map(|opening| opening.id);
        for id in std::collections::BTreeSet::from_iter(openings.chain(self.queue.list_ids())) {
            self.open_next_collective(deps, id);
        }
    }
}

/// Fails a call that names an expired namespace, as it would have failed had the rank found no such name.
fn reject_call(context: &mut Context, caller: Caller, signature: &Arc<Signature>) {
    let Caller::Invitation(request) = caller else {
        return context.respond(caller.request(), Response::Status(Status::ERR_NOT_FOUND));
    };
    context.discard(request);
    let lost = signature.members.difference(&Members::from_iter(signature.kind.leader()));
    let result = CollectiveResult { lost, ..CollectiveResult::success(ContextId::NO_AGREEMENT) };
    context.notify([request.client], AgentMessage::InvitationEnded(signature.clone(), result));
}
