//! The collectives that have timed out, and that are kept so that each late member gets the result as
//! soon as it calls.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use wireup_collectives::OperationId;
use wireup_protocol::collective::{CollectiveResult, Signature};

use super::local::{Caller, LocalCollective};
use crate::{context::Context, interface::ClientId, liveness::Liveness};

/// Successive collectives can have one ID. They are listed oldest first, and a member that one of them
/// awaits is awaited by all later ones.
#[derive(Default)]
pub(super) struct TimedOutCollectives(
    BTreeMap<OperationId, VecDeque<(LocalCollective, CollectiveResult)>>,
);

impl TimedOutCollectives {
    pub fn insert(
        &mut self,
        id: OperationId,
        collective: LocalCollective,
        result: CollectiveResult,
    ) {
        self.0.entry(id).or_default().push_back((collective, result));
    }

    /// Responds to `caller` if it is late for a collective with `id`, and returns whether it is.
    #[inline]
    pub fn try_respond(&mut self, context: &mut Context, id: OperationId, caller: Caller) -> bool {
        let Some(collectives) = self.0.get_mut(&id) else { return false };
        let client = caller.request().client;
        let index = collectives.partition_point(|(collective, _)| !collective.awaits(client));
        let Some((collective, result)) = collectives.get_mut(index) else { return false };
        collective.add_caller(context, caller, Default::default());
        collective.respond_to_late_callers(context, result);
        if !collective.awaits_members() {
            collectives.remove(index);
            if collectives.is_empty() {
                self.0.remove(&id);
            }
        }
        true
    }

    /// Stops waiting for absent members, in the collectives whose signatures satisfy `predicate`.
    pub fn mark_absent_members(
        &mut self,
        context: &mut Context,
        liveness: &Liveness,
        predicate: impl Fn(&Signature) -> bool,
    ) {
        self.0.retain(|_, collectives| {
            collectives.retain_mut(|(collective, result)| {
                if predicate(collective.signature()) {
                    collective.mark_absent_members(context, liveness);
                    collective.respond_to_late_callers(context, result);
                }
                collective.awaits_members()
            });
            !collectives.is_empty()
        });
    }

    /// Returns the signatures for which `client` is late.
    pub fn list_awaiting(&self, client: ClientId) -> impl Iterator<Item = &Arc<Signature>> {
        self.iter_latest()
            .filter(move |latest| latest.awaits(client))
            .map(LocalCollective::signature)
    }

    /// Iterates over the latest collective with each ID.
    pub fn iter_latest(&self) -> impl Iterator<Item = &LocalCollective> {
        self.0.values().filter_map(VecDeque::back).map(|(collective, _)| collective)
    }

    pub fn retained_count(&self) -> usize {
        self.0.len()
    }
}
