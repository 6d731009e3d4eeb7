//! Delays the vote in a fence while the previous fence of the same members still carries this node's
//! values. Overlapping fences would otherwise each send and store those values again.

use std::sync::Arc;

use wireup_collectives::OperationId;
use wireup_protocol::collective::{CollectiveKind, Signature};

use super::{CollectiveTable, Dependencies, LocalCollective, compute_id};

impl CollectiveTable {
    /// Whether the open collective `id` is a fence whose vote must be delayed.
    pub(super) fn must_delay_vote(&self, id: OperationId) -> bool {
        self.open.len() > 1
            && self.find_adjacent_fence(self.open[&id].signature(), -1).is_some_and(
                |(id, previous)| self.modex.is_sending(id) || previous.is_ready_to_vote(),
            )
    }

    /// Lets the fences after `signature` vote, as far as they have waited only for their predecessors.
    pub(super) fn advance_following_fences(
        &mut self,
        deps: &mut Dependencies<'_>,
        mut signature: Arc<Signature>,
    ) {
        while !self.open.is_empty()
            && let Some((id, next)) = self.find_adjacent_fence(&signature, 1)
            && next.is_ready_to_vote()
            && !self.must_delay_vote(id)
        {
            signature = next.signature().clone();
            self.vote(deps, id);
        }
    }

    /// Returns the open fence of the same members whose number is that of `signature` plus `offset`.
    /// This hashes the members, which callers avoid if no other collective is open.
    fn find_adjacent_fence(
        &self,
        signature: &Signature,
        offset: i64,
    ) -> Option<(OperationId, &LocalCollective)> {
        let CollectiveKind::Fence { group, count } = signature.kind else { return None };
        let kind = CollectiveKind::Fence { group, count: Some(count?.checked_add_signed(offset)?) };
        let id = compute_id(&Signature { kind, members: signature.members.clone() });
        Some((id, self.open.get(&id)?))
    }
}
