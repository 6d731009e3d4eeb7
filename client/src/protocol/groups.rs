//! The groups that this process belongs to: their membership, fences, leaves and destructs.
//!
//! Only members store a group. Each request carries all that the agent needs to know about it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use wireup_protocol::{
    client::GroupLeave,
    collective::{Annotation, CollectiveKind, CollectiveResult, ContextId, Signature},
    frame,
    service::GroupStatus,
};
use wireup_types::{
    MAX_NAME_LEN, Members, ProcId, Rank, Status,
    limits::{CALL_BYTES, GROUPS, Limit},
};

use crate::error::Result;

#[derive(Default)]
pub struct GroupTable {
    groups: HashMap<Arc<str>, Box<GroupState>>,
    /// The names of the groups whose construct is in flight.
    constructing: HashSet<Arc<str>>,
    /// The leaves that arrived before the result of a construct in flight.
    early_leaves: Vec<(ContextId, ProcId)>,
}

pub struct GroupState {
    name: Arc<str>,
    context_id: ContextId,
    /// The members as constructed, including those that have left since.
    members: Members,
    /// The members by group rank, if `PMIX_GROUP_FINAL_MEMBERSHIP_ORDER` was given.
    order: Option<Vec<ProcId>>,
    left: Vec<ProcId>,
    notify_termination: bool,
    fence_count: u64,
    fence_guard: FenceGuard,
    destruct_count: u64,
    is_destructing: bool,
}

/// Each fence of a group holds a clone while it is in flight.
pub type FenceGuard = Arc<()>;

/// A destruct in flight.
pub struct Destruct {
    pub name: Arc<str>,
    /// Whether lost members are reported as events instead of as an error.
    pub notify_termination: bool,
}

impl GroupTable {
    pub fn get(&self, name: &str) -> Result<&GroupState> {
        self.groups.get(name).map(Box::as_ref).ok_or(Status::ERR_NOT_FOUND)
    }

    fn get_mut(&mut self, name: &str) -> Result<&mut GroupState> {
        self.groups.get_mut(name).map(Box::as_mut).ok_or(Status::ERR_NOT_FOUND)
    }

    pub fn list_groups(&self) -> Vec<GroupStatus> {
        let get_status = |group: &GroupState| GroupStatus {
            context_id: group.context_id,
            name: group.name.clone(),
            members: group.current_members(),
        };
        self.groups.values().map(Box::as_ref).map(get_status).collect()
    }

    /// Whether a group called `name` exists or is being constructed.
    pub fn is_name_in_use(&self, name: &str) -> bool {
        self.groups.contains_key(name) || self.constructing.contains(name)
    }

    pub fn is_constructing(&self) -> bool {
        !self.constructing.is_empty()
    }

    /// Returns the limit that one more construct with `annotations` would exceed.
    pub fn find_exceeded_limit(&self, annotations: &[Annotation]) -> Option<Limit> {
        /// The space in a request for the group's name and members.
        const RESERVED_BYTES: usize = 1 << 20;

        if self.groups.len() + self.constructing.len() >= GROUPS.max {
            Some(GROUPS)
        } else if !annotations.is_empty()
            && frame::encoded_len(&annotations) + RESERVED_BYTES > CALL_BYTES.max
        {
            Some(CALL_BYTES)
        } else {
            None
        }
    }

    /// Reserves `name` until [`finish_construct`](Self::finish_construct).
    pub fn begin_construct(&mut self, name: Arc<str>) {
        self.constructing.insert(name);
    }

    pub fn insert(&mut self, mut group: GroupState) {
        let leaves = self.early_leaves.extract_if(.., |(id, _)| *id == group.context_id);
        group.left.extend(leaves.map(|(_, member)| member));
        self.groups.insert(group.name.clone(), group.into());
    }

    /// Ends the construct of `name`, whether or not it succeeded.
    pub fn finish_construct(&mut self, name: &str) {
        self.constructing.remove(name);
        if self.constructing.is_empty() {
            self.early_leaves.clear();
        }
    }

    /// Returns the signature of the group's next fence.
    pub fn begin_fence(&mut self, name: &str) -> Result<(Signature, FenceGuard)> {
        let group = self.get_mut(name)?;
        let kind =
            CollectiveKind::Fence { group: Some(group.context_id), count: Some(group.fence_count) };
        group.fence_count += 1;
        Ok((Signature { kind, members: group.members.clone() }, group.fence_guard.clone()))
    }

    /// Starts a destruct, and returns it with its signature and annotation. `notify_termination`
    /// overrides the construct's directive.
    pub fn begin_destruct(
        &mut self,
        name: &str,
        notify_termination: Option<bool>,
    ) -> Result<(Destruct, Signature, Option<Annotation>)> {
        let group = self.get_mut(name)?;
        if std::mem::replace(&mut group.is_destructing, true) {
            return Err(Status::ERR_RESOURCE_BUSY);
        }
        let kind = CollectiveKind::Destruct {
            name: group.name.clone(),
            group: group.context_id,
            attempt: group.destruct_count,
        };
        group.destruct_count += 1;
        let destruct = Destruct {
            name: group.name.clone(),
            notify_termination: notify_termination.unwrap_or(group.notify_termination),
        };
        let annotation = group.has_fence_in_flight().then_some(Annotation::FenceInFlight);
        Ok((destruct, Signature { kind, members: group.members.clone() }, annotation))
    }

    /// Removes the group, unless the destruct timed out. Returns the members for which to raise
    /// `PMIX_GROUP_MEMBER_FAILED`.
    pub fn finish_destruct<'a>(
        &mut self,
        destruct: &Destruct,
        result: &'a CollectiveResult,
    ) -> Option<&'a Members> {
        if result.late.is_empty() {
            self.groups.remove(&destruct.name);
            return destruct.notify_termination.then_some(&result.lost);
        }
        if let Ok(group) = self.get_mut(&destruct.name) {
            group.is_destructing = false;
        }
        None
    }

    /// Removes the group that `me` leaves. Returns the message for its other members, if any.
    pub fn leave(&mut self, name: &str, me: ProcId) -> Result<Option<GroupLeave>> {
        if self.get(name)?.is_destructing {
            return Err(Status::ERR_RESOURCE_BUSY);
        }
        Ok(self.groups.remove(name).and_then(|group| group.into_leave(me)))
    }

    pub fn handle_member_left(&mut self, GroupLeave { member, group: id, name, .. }: &GroupLeave) {
        match self.groups.get_mut(name).filter(|group| group.context_id == *id) {
            Some(group) => group.left.push(*member),
            None if self.constructing.contains(name) => self.early_leaves.push((*id, *member)),
            None => {}
        }
    }

    /// Removes all groups and returns their IDs. That includes a group whose destruct is in flight,
    /// because the destruct may time out and be retried by the other members.
    pub fn remove_all(&mut self) -> Vec<ContextId> {
        self.groups.drain().map(|(_, group)| group.context_id).collect()
    }
}

impl GroupState {
    /// Creates the group of `members`, in the order that `result` specifies. Members that the order
    /// omits come last. Fails if the members gave different orders, or one exceeded a limit.
    pub fn new(
        name: &Arc<str>,
        members: Members,
        result: &CollectiveResult,
        notify_termination: bool,
    ) -> Self {
        let order = result.list_member_orders().next().map(|order| {
            let listed = order.iter().flat_map(|&id| {
                let namespace = (id.rank == Rank::WILDCARD)
                    .then(|| members.iter().filter(move |member| member.job == id.job));
                namespace.into_iter().flatten().chain(members.contains(id).then_some(id))
            });
            let mut seen = HashSet::default();
            listed.chain(members.iter()).filter(|&id| seen.insert(id)).collect()
        });
        Self {
            name: name.clone(),
            context_id: result.context_id,
            members,
            order,
            left: Vec::new(),
            notify_termination,
            fence_count: 0,
            fence_guard: FenceGuard::default(),
            destruct_count: 0,
            is_destructing: false,
        }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn context_id(&self) -> ContextId {
        self.context_id
    }

    pub fn order(&self) -> Option<&[ProcId]> {
        self.order.as_deref()
    }

    /// Whether the group was constructed with `id` as a member.
    pub fn contains(&self, id: ProcId) -> bool {
        self.members.contains(id)
    }

    /// The members that are not known to have left.
    pub fn current_members(&self) -> Members {
        match self.left.is_empty() {
            true => self.members.clone(),
            false => self.members.difference(&self.left.iter().copied().collect()),
        }
    }

    /// Returns the member with group rank `rank`. Group ranks do not change when a member leaves.
    pub fn get_member(&self, rank: Rank) -> Result<ProcId> {
        let member = match &self.order {
            Some(order) => order.get(rank.0 as usize).copied(),
            None => self.members.nth(rank.0 as usize),
        };
        member.ok_or(Status::ERR_BAD_PARAM)
    }

    /// Returns the message that tells the other members, if any, that `me` leaves.
    pub fn into_leave(self, me: ProcId) -> Option<GroupLeave> {
        let fence_in_flight = self.has_fence_in_flight();
        let Self { name, context_id: group, members, .. } = self;
        (members.len() != 1).then(|| GroupLeave {
            member: me,
            group,
            name,
            members,
            fence_in_flight,
        })
    }

    fn has_fence_in_flight(&self) -> bool {
        Arc::strong_count(&self.fence_guard) > 1
    }
}

pub fn validate_group_name(name: &str) -> Result<()> {
    if (1..=MAX_NAME_LEN).contains(&name.len()) { Ok(()) } else { Err(Status::ERR_BAD_PARAM) }
}

#[cfg(test)]
mod tests {
    use wireup_types::JobId;

    use super::*;

    const PEER: ProcId = ProcId { job: JobId(0), rank: Rank(1) };

    fn create_group() -> GroupState {
        let members = Members::from_iter([(JobId(0), 0..2)]);
        let result = CollectiveResult::success(ContextId(7));
        GroupState::new(&"group".into(), members, &result, true)
    }

    #[test]
    fn insert_applies_a_leave_that_arrived_before_the_construct_result() {
        let mut table = GroupTable::default();
        table.begin_construct("group".into());
        table.handle_member_left(&create_group().into_leave(PEER).unwrap());
        table.insert(create_group());
        table.finish_construct("group");
        let group = table.get("group").unwrap();
        assert!(!group.current_members().contains(PEER));
        assert_eq!(group.get_member(Rank(1)), Ok(PEER));
    }

    #[test]
    fn finish_destruct_keeps_the_group_only_after_a_timeout() {
        let mut table = GroupTable::default();
        table.insert(create_group());
        let (peer, success) = (Members::from_iter([PEER]), CollectiveResult::success(ContextId(0)));

        let (destruct, first, _) = table.begin_destruct("group", None).unwrap();
        assert_eq!(table.begin_destruct("group", None).err(), Some(Status::ERR_RESOURCE_BUSY));
        let timed_out = CollectiveResult { late: peer.clone(), ..success.clone() };
        assert_eq!(table.finish_destruct(&destruct, &timed_out), None);

        let (destruct, second, _) = table.begin_destruct("group", None).unwrap();
        assert_ne!(first, second);
        let partial = CollectiveResult { lost: peer.clone(), ..success };
        assert_eq!(table.finish_destruct(&destruct, &partial), Some(&peer));
        assert!(!table.is_name_in_use("group"));
    }
}
