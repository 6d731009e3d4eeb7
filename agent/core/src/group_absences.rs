//! The members that are out of a group: those that have left, and local ranks that have finalized.
//!
//! Only ranks hold groups. An agent keeps a record of a group only while some member is out of it.

use std::collections::{BTreeMap, BTreeSet};

use wireup_protocol::{
    client::{AgentMessage, GroupLeave},
    collective::{Annotation, CollectiveResult, ContextId},
};
use wireup_types::{Members, NodeId, ProcId};

use crate::{context::Context, interface::ClientId, quota::Resource};

#[derive(Default)]
pub(crate) struct GroupAbsences {
    records: BTreeMap<ContextId, GroupRecord>,
    /// The leaves that a destruct has reported, and whose own messages are still in flight.
    overtaken_leaves: BTreeSet<(ContextId, ProcId)>,
}

/// Why a member is out of a group. An [`Annotation`] would make each record several times larger.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    Left,
    /// It is a local rank, and has finalized.
    Finalized,
}

#[derive(Default)]
struct GroupRecord {
    absent: BTreeMap<ProcId, Reason>,
    /// All members of the group, if any has left it.
    members: Members,
    /// A member had a fence of the group in flight when it left.
    has_fence_in_flight: bool,
}

fn release_quota(context: &mut Context, id: ProcId) {
    if let Some(client) = context.clients.find(id) {
        context.clients[client].quota.subtract(Resource::AbandonedGroups, 1);
    }
}

impl GroupAbsences {
    pub fn has_absences(&self, group: ContextId) -> bool {
        self.records.contains_key(&group)
    }

    pub fn find_absence(&self, group: ContextId, id: ProcId) -> Option<Annotation> {
        Some(match self.records.get(&group)?.absent.get(&id)? {
            Reason::Left => Annotation::Left(id),
            Reason::Finalized => Annotation::Lost(id),
        })
    }

    /// Returns an [`Annotation::Left`] for each member that has left `group`.
    pub fn iter_leaves(&self, group: ContextId) -> impl Iterator<Item = Annotation> {
        let absent = self.records.get(&group).into_iter().flat_map(|record| &record.absent);
        absent.filter_map(|(&id, &reason)| (reason == Reason::Left).then_some(Annotation::Left(id)))
    }

    /// Counts a local rank that has finalized as lost to the `groups` that it held.
    pub fn abandon(&mut self, context: &mut Context, client: ClientId, groups: &[ContextId]) {
        let id = context.clients[client].id;
        for &group in groups {
            if !self.mark_absent(context, group, id, Reason::Finalized) {
                break;
            }
        }
    }

    /// Returns false if `id` is a local rank and this exceeds its quota.
    fn mark_absent(
        &mut self,
        context: &mut Context,
        group: ContextId,
        id: ProcId,
        reason: Reason,
    ) -> bool {
        let is_new = self.records.entry(group).or_default().absent.insert(id, reason).is_none();
        let client = context.clients.find(id).filter(|_| is_new);
        client.is_none_or(|client| context.charge(client, Resource::AbandonedGroups, 1))
    }

    /// Records a leave and tells the remaining local members. Returns whether no member remains.
    pub fn handle_leave(&mut self, context: &mut Context, leave: GroupLeave) -> bool {
        let (group, mut is_empty) = (leave.group, false);
        if !self.overtaken_leaves.remove(&(group, leave.member))
            && !context.jobs.is_group_obsolete(&leave.members)
        {
            self.mark_absent(context, group, leave.member, Reason::Left);
            let record = self.records.entry(group).or_default();
            record.has_fence_in_flight |= leave.fence_in_flight;
            record.members.clone_from(&leave.members);
            // A member on a lost node may have had more members in the group than the survivors.
            is_empty = record.absent.len() >= leave.members.len()
                && leave.members.iter().all(|id| record.absent.contains_key(&id));
        }
        let mut remaining = context.get_participants(&leave.members).clients.clone();
        remaining.retain(|&client| self.find_absence(group, context.clients[client].id).is_none());
        context.notify(remaining, AgentMessage::MemberLeft(leave));
        is_empty
    }

    /// Forgets a group that a destruct has ended with `result`.
    pub fn handle_destruct(
        &mut self,
        context: &mut Context,
        group: ContextId,
        result: &CollectiveResult,
    ) {
        let is_in_flight = |&id: &ProcId| {
            let node = context.jobs.find_node(id);
            self.find_absence(group, id).is_none()
                && node
                    .is_some_and(|node| node != context.local_node() && !context.is_node_lost(node))
        };
        let overtaken: Vec<_> =
            result.left.iter().filter(is_in_flight).map(|id| (group, id)).collect();
        self.overtaken_leaves.extend(overtaken);
        self.close(context, group, result.annotations.contains(&Annotation::FenceInFlight));
    }

    /// Forgets a group that has ended. If a member has a fence of the group in flight, that fence can
    /// still reach this agent, which therefore keeps the absences of its own ranks.
    pub fn close(&mut self, context: &mut Context, group: ContextId, has_fence_in_flight: bool) {
        let Some(mut record) = self.records.remove(&group) else { return };
        record.absent.retain(|&id, _| context.clients.find(id).is_some());
        if !has_fence_in_flight && !record.has_fence_in_flight {
            record.absent.into_keys().for_each(|id| release_quota(context, id));
        } else if !record.absent.is_empty() {
            self.records.insert(group, record);
        }
    }

    /// A rank that has terminated is lost to every collective, so no group needs to record that.
    pub fn handle_termination(&mut self, context: &mut Context, id: ProcId) {
        self.records.retain(|_, record| {
            if record.members.is_empty() && record.absent.remove(&id).is_some() {
                release_quota(context, id);
            }
            !record.absent.is_empty()
        });
    }

    pub fn handle_node_loss(&mut self, context: &Context, node: NodeId) {
        self.overtaken_leaves.retain(|&(_, id)| context.jobs.find_node(id) != Some(node));
    }

    /// Forgets the groups that were never destructed, and that no rank can hold any longer.
    pub fn remove_obsolete(&mut self, context: &mut Context) {
        self.records.retain(|_, record| {
            let is_obsolete =
                !record.members.is_empty() && context.jobs.is_group_obsolete(&record.members);
            if is_obsolete {
                record.absent.keys().for_each(|&id| release_quota(context, id));
            }
            !is_obsolete
        });
    }

    pub fn retained_count(&self) -> usize {
        self.records.len() + self.overtaken_leaves.len()
    }
}
