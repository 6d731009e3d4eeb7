//! The open group invitations that this process has sent or received.
//!
//! An invitation is a construct that its leader starts for everyone: the agents notify the invitees,
//! each answer is a contribution to the collective, and all receive the same result.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use wireup_protocol::{
    client::RequestId,
    collective::{CollectiveKind, CollectiveResult, Signature},
};
use wireup_types::{Members, ProcId};

use crate::error::Result;

const MAX_MISSED_INVITATIONS: usize = 1024;

/// `C` is the continuation of the call that waits for an invitation to end.
pub struct InvitationTable<C> {
    last_serial: u64,
    /// By leader and serial number, because a leader's next invitation to a group name may arrive
    /// before the result of its previous one.
    open: BTreeMap<(ProcId, u64), Invitation<C>>,
    /// The joins that wait for their invitations: each one's leader, group name, and request.
    early_joins: Vec<(ProcId, Arc<str>, RequestId)>,
    /// The leaders for which the agent will report when no invitation can be expected.
    watched_leaders: BTreeSet<ProcId>,
    /// The leader and group name of the latest invitations that have ended without an answer.
    missed: VecDeque<(ProcId, Arc<str>)>,
}

struct Invitation<C> {
    name: Arc<str>,
    signature: Arc<Signature>,
    state: InvitationState<C>,
}

enum InvitationState<C> {
    /// Not announced yet: the leader's previous invitation still reserves the name here.
    Deferred,
    Unanswered,
    Declined,
    /// This process is the leader or has accepted.
    Waiting(C),
}

/// The result of an invitation.
pub struct InvitationResult<C> {
    /// The invitees that declined, were lost or timed out.
    pub failed: Members,
    /// The members of the group, or why none was formed.
    pub members: Result<Members>,
    /// Present if a call waits for this result.
    pub continuation: Option<C>,
}

impl<C> Default for InvitationTable<C> {
    fn default() -> Self {
        Self {
            last_serial: 0,
            open: BTreeMap::new(),
            early_joins: Vec::new(),
            watched_leaders: BTreeSet::new(),
            missed: VecDeque::new(),
        }
    }
}

impl<C> InvitationTable<C> {
    /// Returns the signature of a new invitation from `leader`, which is this process.
    pub fn create_signature(
        &mut self,
        name: Arc<str>,
        leader: ProcId,
        invitees: &Members,
    ) -> Signature {
        self.last_serial += 1;
        let kind = CollectiveKind::Invite { name, leader, serial: self.last_serial };
        Signature { kind, members: invitees.union(&Members::from_iter([leader])) }
    }

    /// Records a received invitation. Returns whether to raise `PMIX_GROUP_INVITED` for it now.
    pub fn handle_invited(&mut self, signature: &Arc<Signature>) -> bool {
        let CollectiveKind::Invite { name, leader, .. } = &signature.kind else { return false };
        self.take_missed(*leader, name);
        let is_name_free = (self.iter_matching(*leader, name))
            .all(|invitation| !matches!(invitation.state, InvitationState::Waiting(_)));
        let state =
            if is_name_free { InvitationState::Unanswered } else { InvitationState::Deferred };
        self.set_state(signature.clone(), state);
        is_name_free
    }

    /// Returns the leader and signature of the last unanswered invitation to group `name` whose
    /// leader satisfies `is_leader`.
    pub fn find_unanswered(
        &self,
        name: &str,
        is_leader: impl Fn(ProcId) -> bool,
    ) -> Option<(ProcId, Arc<Signature>)> {
        let ((leader, _), invitation) = self.open.iter().rfind(|((leader, _), invitation)| {
            matches!(invitation.state, InvitationState::Unanswered)
                && &*invitation.name == name
                && is_leader(*leader)
        })?;
        Some((*leader, invitation.signature.clone()))
    }

    /// Returns whether an invitation from `leader` to group `name` has ended without an answer, and
    /// forgets it. A join is then too late, and not too early.
    pub fn take_missed(&mut self, leader: ProcId, name: &str) -> bool {
        let index = self.missed.iter().position(|entry| (entry.0, &*entry.1) == (leader, name));
        index.and_then(|index| self.missed.remove(index)).is_some()
    }

    /// Records a join that has no invitation yet. Returns whether `leader` must now be watched.
    pub fn add_early_join(&mut self, leader: ProcId, name: Arc<str>, id: RequestId) -> bool {
        self.early_joins.push((leader, name, id));
        self.watched_leaders.insert(leader)
    }

    /// Removes the early joins for which `predicate`, given the leader, name and request, is true.
    pub fn take_early_joins(
        &mut self,
        predicate: impl Fn(ProcId, &str, RequestId) -> bool,
    ) -> Vec<RequestId> {
        let joins =
            self.early_joins.extract_if(.., |(leader, name, id)| predicate(*leader, name, *id));
        joins.map(|(.., id)| id).collect()
    }

    pub fn end_watch(&mut self, leader: ProcId) {
        self.watched_leaders.remove(&leader);
    }

    pub fn mark_declined(&mut self, signature: Arc<Signature>) {
        self.set_state(signature, InvitationState::Declined);
    }

    pub fn mark_waiting(&mut self, signature: Arc<Signature>, continuation: C) {
        self.set_state(signature, InvitationState::Waiting(continuation));
    }

    /// Removes the invitation that has ended with `result`. Returns `None` if it is not open here.
    pub fn handle_ended(
        &mut self,
        signature: &Signature,
        result: &CollectiveResult,
    ) -> Option<InvitationResult<C>> {
        let CollectiveKind::Invite { leader, serial, .. } = signature.kind else { return None };
        if *self.open.get(&(leader, serial))?.signature != *signature {
            return None;
        }
        let invitation = self.open.remove(&(leader, serial))?;
        if matches!(invitation.state, InvitationState::Unanswered) {
            self.missed.truncate(MAX_MISSED_INVITATIONS - 1);
            self.missed.push_front((leader, invitation.name.clone()));
        }
        Some(InvitationResult {
            failed: result.list_failed_invitees(leader),
            members: result.decide_invitation(leader, &signature.members),
            continuation: invitation.into_continuation(),
        })
    }

    /// Returns the deferred invitations from `leader` to group `name`.
    pub fn list_deferred(&self, leader: ProcId, name: &str) -> Vec<Arc<Signature>> {
        self.iter_matching(leader, name)
            .filter(|invitation| matches!(invitation.state, InvitationState::Deferred))
            .map(|invitation| invitation.signature.clone())
            .collect()
    }

    /// Removes all invitations, and returns the continuations of the calls that wait for them.
    pub fn remove_all(&mut self) -> impl Iterator<Item = C> + use<C> {
        std::mem::take(&mut self.open).into_values().filter_map(Invitation::into_continuation)
    }

    fn iter_matching(&self, leader: ProcId, name: &str) -> impl Iterator<Item = &Invitation<C>> {
        let entries = self.open.range((leader, 0)..=(leader, u64::MAX));
        entries
            .map(|(_, invitation)| invitation)
            .filter(move |invitation| &*invitation.name == name)
    }

    fn set_state(&mut self, signature: Arc<Signature>, state: InvitationState<C>) {
        if let CollectiveKind::Invite { name, leader, serial } = signature.kind.clone() {
            self.open.insert((leader, serial), Invitation { name, signature, state });
        }
    }
}

impl<C> Invitation<C> {
    fn into_continuation(self) -> Option<C> {
        match self.state {
            InvitationState::Waiting(continuation) => Some(continuation),
            _ => None,
        }
    }
}

#[test]
fn handle_invited_defers_an_invitation_until_its_predecessor_ends() {
    use wireup_protocol::collective::ContextId;
    use wireup_types::{JobId, Rank};

    let leader = ProcId { job: JobId(0), rank: Rank(0) };
    let invitees = Members::from_iter([(JobId(0), 0..2)]);
    let mut sender = InvitationTable::<()>::default();
    let [first, second] =
        [(); 2].map(|()| Arc::new(sender.create_signature("group".into(), leader, &invitees)));

    let mut table = InvitationTable::default();
    assert!(table.handle_invited(&first));
    table.mark_waiting(first.clone(), ());
    assert!(!table.handle_invited(&second));
    assert_eq!(table.find_unanswered("group", |_| true), None);

    let ended = table.handle_ended(&first, &CollectiveResult::success(ContextId(1))).unwrap();
    assert_eq!((ended.members, ended.continuation), (Ok(invitees), Some(())));
    assert_eq!(table.list_deferred(leader, "group"), std::slice::from_ref(&second));
    assert!(table.handle_invited(&second));
}
