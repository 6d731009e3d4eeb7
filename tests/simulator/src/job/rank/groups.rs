//! A modelled rank's groups: construct, invite, fence, leave and destruct.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use wireup_protocol::{
    client::{ClientRequest, GroupLeave, LeaderProposal},
    collective::{
        Annotation, CollectiveKind, CollectiveResult, ContextId, Contribution, Digest, Signature,
    },
};
use wireup_types::Members;

use super::{CallState, Rank, RankContext, single};
use crate::job::{
    invariants::CollectiveId,
    script::{Call, Step},
};

#[derive(Debug)]
pub(super) struct Group {
    id: ContextId,
    members: Members,
    fence_count: u64,
    destruct_count: u64,
}

impl Group {
    fn new(id: ContextId, members: Members) -> Self {
        Self { id, members, fence_count: 0, destruct_count: 0 }
    }

    pub fn id(&self) -> ContextId {
        self.id
    }
}

/// An invitation's serial number is the index of its step.
#[derive(Debug, Default)]
pub(super) struct Invitations {
    /// Those that have arrived before the rank has reached their step.
    unanswered: BTreeMap<usize, Arc<Signature>>,
    /// Those that the rank leads or has accepted.
    accepted: BTreeSet<usize>,
    ended: BTreeSet<usize>,
}

fn get_invitation_step(signature: &Signature) -> usize {
    let CollectiveKind::Invite { serial, .. } = signature.kind else {
        unreachable!("{signature:?}")
    };
    serial as usize
}

fn create_contribution(step: &Step, allow_partial: bool) -> Contribution {
    let annotations = allow_partial.then_some(Annotation::AllowPartial).into_iter().collect();
    Contribution { collect: true, timeout: step.timeout, annotations }
}

impl Rank {
    pub(super) fn start_group_step(
        &mut self,
        context: &mut RankContext<'_, '_>,
        index: usize,
    ) -> Result<(), String> {
        let step = &context.script[index];
        match &step.call {
            Call::Construct { name, added, allow_partial } => {
                let mut contribution = create_contribution(step, allow_partial.contains(self.id));
                if added.contains(self.id) {
                    self.construct_by_name(context, index, name, None, contribution);
                    return Ok(());
                }
                let members = step.ranks.difference(added);
                if members.nth(0) == Some(self.id) {
                    contribution.annotations.extend(added.iter().map(Annotation::Added));
                }
                let attempt = self
                    .sequence_numbers
                    .get(&Digest::of(&(name, &members)).0)
                    .copied()
                    .unwrap_or(0);
                let kind = CollectiveKind::Construct { name: name.clone(), attempt };
                self.call_collective(
                    context,
                    (index, 0),
                    Signature { kind, members },
                    contribution,
                );
            }
            Call::Bootstrap { name, leaders, allow_partial } => {
                let proposal = (leaders.contains(self.id)).then(|| LeaderProposal {
                    leader_count: leaders.len(),
                    added: step.ranks.difference(leaders),
                });
                let contribution = create_contribution(step, allow_partial.contains(self.id));
                self.construct_by_name(context, index, name, proposal, contribution);
            }
            Call::Invite { name, leader, allow_partial, .. } if *leader == self.id => {
                let kind = CollectiveKind::Invite {
                    name: name.clone(),
                    leader: self.id,
                    serial: index as u64,
                };
                let signature = Arc::new(Signature { kind, members: step.ranks.clone() });
                self.add_pending(index, CallState::Invitation);
                self.accept_invitation(
                    context,
                    signature,
                    create_contribution(step, *allow_partial),
                );
            }
            Call::Invite { .. } if self.invitations.ended.contains(&index) => {}
            Call::Invite { .. } => {
                self.add_pending(index, CallState::Invitation);
                if let Some(signature) = self.invitations.unanswered.remove(&index) {
                    return self.handle_invited(context, signature);
                }
            }
            Call::GroupFence { name } | Call::Destruct { name } => {
                self.call_in_group(context, index, name)
            }
            Call::Leave { name } => {
                if let Some(group) = self.groups.remove(name) {
                    self.leave(context, name, group);
                }
            }
            other => unreachable!("{other:?} concerns no group"),
        }
        Ok(())
    }

    fn construct_by_name(
        &mut self,
        context: &mut RankContext<'_, '_>,
        index: usize,
        name: &Arc<str>,
        proposal: Option<LeaderProposal>,
        contribution: Contribution,
    ) {
        context.history.record_call((index, 1), self.id);
        let id = self.add_pending(index, CallState::Collective((index, 1), None));
        context.requests.push(ClientRequest::ConstructByName(
            id,
            name.clone(),
            proposal,
            contribution,
        ));
    }

    /// Returns whether a fence of `group` is in flight, and records that it is.
    fn check_fence_in_flight(&self, context: &mut RankContext<'_, '_>, group: ContextId) -> bool {
        let is_in_flight = self.pending.values().any(|call| {
            matches!(&call.state, CallState::Collective(_, Some(signature)) if signature.kind.group() == Some(group))
        });
        if is_in_flight {
            context.history.record_fence_in_flight(group);
        }
        is_in_flight
    }

    fn call_in_group(&mut self, context: &mut RankContext<'_, '_>, index: usize, name: &Arc<str>) {
        let step = &context.script[index];
        let Some(group) = self.groups.get_mut(name) else { return };
        let (id, members) = (group.id, group.members.clone());
        let mut contribution = Contribution { timeout: step.timeout, ..Contribution::default() };
        let kind = if matches!(step.call, Call::GroupFence { .. }) {
            contribution.collect = true;
            group.fence_count += 1;
            CollectiveKind::Fence { group: Some(id), count: Some(group.fence_count) }
        } else {
            group.destruct_count += 1;
            let kind = CollectiveKind::Destruct {
                name: name.clone(),
                group: id,
                attempt: group.destruct_count,
            };
            contribution.annotations.extend(
                self.check_fence_in_flight(context, id).then_some(Annotation::FenceInFlight),
            );
            kind
        };
        self.call_collective(context, (index, 0), Signature { kind, members }, contribution);
    }

    fn leave(
        &self,
        context: &mut RankContext<'_, '_>,
        name: &Arc<str>,
        Group { id, members, .. }: Group,
    ) {
        if members.len() > 1 {
            let fence_in_flight = self.check_fence_in_flight(context, id);
            let leave = GroupLeave {
                member: self.id,
                group: id,
                name: name.clone(),
                members,
                fence_in_flight,
            };
            context.requests.push(ClientRequest::Leave(leave));
        }
    }

    /// Handles the result of any collective but an invitation. `group` is the one that it works on.
    pub(super) fn handle_result(
        &mut self,
        context: &mut RankContext<'_, '_>,
        id: CollectiveId,
        members: &Members,
        group: Option<ContextId>,
        result: &CollectiveResult,
    ) -> Result<(), String> {
        let step = &context.script[id.0];
        if result.context_id == ContextId::NO_AGREEMENT {
            require!(step.timeout.is_some(), "{id:?} has no timeout, but {result:?}");
            context.history.record_queue_timeout(id, self.id);
            if let Call::Construct { name, .. } = &step.call {
                self.handle_construct_result(context, id, name, members, false, result);
            }
            return Ok(());
        }
        let is_collecting =
            !matches!(step.call, Call::Fence { collect: false } | Call::Destruct { .. });
        context.history.check_result(
            id,
            self.id,
            members,
            result,
            is_collecting.then_some(context.store),
        )?;
        let may_time_out = step.timeout.is_some() || id.1 == 1 || context.history.has_deadlocked();
        require!(result.late.is_empty() || may_time_out, "{id:?} has no timeout, but {result:?}");
        match &step.call {
            Call::Construct { name, allow_partial, .. }
            | Call::Bootstrap { name, allow_partial, .. } => {
                self.handle_construct_result(
                    context,
                    id,
                    name,
                    members,
                    allow_partial.contains(self.id),
                    result,
                );
            }
            Call::Destruct { name } if result.late.is_empty() => {
                self.groups.remove(name);
                group.into_iter().for_each(|group| context.history.record_group_destructed(group));
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_construct_result(
        &mut self,
        context: &mut RankContext<'_, '_>,
        (index, half): CollectiveId,
        name: &Arc<str>,
        members: &Members,
        allow_partial: bool,
        result: &CollectiveResult,
    ) {
        let attempts_key = Digest::of(&(name, members)).0;
        if !result.late.is_empty() {
            *self.sequence_numbers.entry(attempts_key).or_default() += 1;
            return;
        }
        self.sequence_numbers.remove(&attempts_key);
        let added = result.annotations.iter().filter_map(|annotation| match annotation {
            Annotation::Added(id) => Some(*id),
            _ => None,
        });
        let added: Members = added.collect();
        if half == 0 && !added.is_empty() {
            let kind = CollectiveKind::Bootstrap {
                name: name.clone(),
                origin: result.context_id.0.into(),
            };
            let contribution = create_contribution(&context.script[index], allow_partial);
            return self.call_collective(
                context,
                (index, 1),
                Signature { kind, members: members.union(&added) },
                contribution,
            );
        }
        context.history.record_group_formed(result.context_id);
        let group = Group::new(result.context_id, members.difference(&result.lost));
        if result.lost.is_empty() || allow_partial {
            self.groups.insert(name.clone(), group);
        } else if result.annotations.contains(&Annotation::AllowPartial) {
            self.leave(context, name, group);
        }
    }

    fn accept_invitation(
        &mut self,
        context: &mut RankContext<'_, '_>,
        signature: Arc<Signature>,
        contribution: Contribution,
    ) {
        let index = get_invitation_step(&signature);
        context.history.record_call((index, 0), self.id);
        self.invitations.accepted.insert(index);
        context.requests.push(ClientRequest::Invitation(signature, contribution));
    }

    /// Returns the step of the invitation that the rank waits for, if it does.
    pub fn find_awaited_invitation(&self) -> Option<usize> {
        let mut calls =
            self.pending.values().filter(|call| matches!(call.state, CallState::Invitation));
        calls.next().map(|call| call.step).filter(|step| !self.invitations.accepted.contains(step))
    }

    /// Goes on to the next step. The leader may have ended without inviting.
    pub fn stop_awaiting_invitation(&mut self, index: usize) {
        self.pending.retain(|_, call| call.step != index);
    }

    pub(super) fn handle_invited(
        &mut self,
        context: &mut RankContext<'_, '_>,
        signature: Arc<Signature>,
    ) -> Result<(), String> {
        let index = get_invitation_step(&signature);
        let Call::Invite { decliners, .. } = &context.script[index].call else {
            unreachable!("{signature:?}")
        };
        require!(
            context.script[index].ranks.contains(self.id),
            "{:?} is not invited in step {index}",
            self.id
        );
        if index >= self.next_step {
            self.invitations.unanswered.insert(index, signature);
        } else if self.find_awaited_invitation() == Some(index) && !decliners.contains(self.id) {
            self.accept_invitation(
                context,
                signature,
                Contribution { collect: true, ..Contribution::default() },
            );
        } else {
            let annotations = vec![Annotation::Left(self.id)];
            context.requests.push(ClientRequest::Invitation(
                signature,
                Contribution { annotations, ..Contribution::default() },
            ));
            self.stop_awaiting_invitation(index);
        }
        Ok(())
    }

    pub(super) fn handle_invitation_end(
        &mut self,
        context: &mut RankContext<'_, '_>,
        signature: &Signature,
        result: &CollectiveResult,
    ) -> Result<(), String> {
        let index = get_invitation_step(signature);
        let Call::Invite { name, leader, allow_partial, .. } = &context.script[index].call else {
            unreachable!("{signature:?}")
        };
        require!(
            self.invitations.ended.insert(index),
            "the invitation of step {index} ended twice"
        );
        self.stop_awaiting_invitation(index);
        if result.context_id == ContextId::NO_AGREEMENT {
            return context.history.check_rejection((index, 0), self.id);
        }
        let absent = result.lost.union(&result.left).union(&result.late);
        let has_joined = self.invitations.accepted.contains(&index) && !absent.contains(self.id);
        let store = has_joined.then_some(context.store);
        context.history.check_result((index, 0), self.id, &signature.members, result, store)?;
        let is_complete = absent.difference(&single(*leader)).is_empty();
        if has_joined && !result.is_leader_lost(signature) && (is_complete || *allow_partial) {
            context.history.record_group_formed(result.context_id);
            self.groups.insert(
                name.clone(),
                Group::new(result.context_id, signature.members.difference(&absent)),
            );
        }
        Ok(())
    }
}
