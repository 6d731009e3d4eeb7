//! One member's view of a group construct.
//!
//! If all members know the membership, a construct is one collective. If its result shows that a
//! leader has added members, a second collective follows that includes them. Added members and
//! bootstrap leaders do not know the membership: they give the agent only the group's name, and take
//! part only in the second collective.

use std::{sync::Arc, time::Duration};

use wireup_protocol::{
    client::GroupLeave,
    collective::{Annotation, CollectiveKind, CollectiveResult, Contribution, Signature},
};
use wireup_types::{Members, ProcId};

use super::groups::GroupState;
use crate::error::Result;

/// A construct in flight.
pub struct Construct {
    name: Arc<str>,
    notify_termination: bool,
    contribution: Contribution,
}

/// What a member does when the last collective of its construct has ended.
pub enum ConstructDecision {
    /// Store `group`. If `report_lost` is set, raise `PMIX_GROUP_MEMBER_FAILED` for each lost member.
    Join { group: GroupState, report_lost: bool },
    /// Fail with `PMIX_GROUP_CONSTRUCT_ABORT`, although other members form a partial group. Send them
    /// the leave, so that they do not wait for this member.
    Abort(Option<GroupLeave>),
}

impl Construct {
    pub fn new(name: Arc<str>, notify_termination: bool, contribution: Contribution) -> Self {
        Self { name, notify_termination, contribution }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn contribution(&self) -> &Contribution {
        &self.contribution
    }

    /// Sets the time that remains for the second collective.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.contribution.timeout = timeout;
    }

    /// Returns the signature of the second collective, if the first, over `members`, added any.
    pub fn get_second_signature(
        &self,
        members: &Members,
        first: &CollectiveResult,
    ) -> Option<Signature> {
        let added = first.list_added();
        (first.late.is_empty() && !added.is_empty()).then(|| {
            let origin = first.context_id.0.into();
            let kind = CollectiveKind::Bootstrap { name: self.name.clone(), origin };
            Signature { kind, members: members.union(&added) }
        })
    }

    /// Decides what `me` does with `result`, that of the last collective over `members`.
    pub fn decide(
        &self,
        me: ProcId,
        members: &Members,
        result: &CollectiveResult,
    ) -> Result<ConstructDecision> {
        let survivors = result.decide_construct(members)?;
        let group = GroupState::new(&self.name, survivors, result, self.notify_termination);
        if result.lost.is_empty() {
            return Ok(ConstructDecision::Join { group, report_lost: false });
        }
        let annotations = &result.annotations;
        if !self.contribution.annotations.contains(&Annotation::AllowPartial) {
            return Ok(ConstructDecision::Abort(group.into_leave(me)));
        }
        // If a leader survives, only leaders are told of the lost members.
        let has_leader = annotations
            .iter()
            .any(|annotation| matches!(annotation, Annotation::Leader(id) if group.contains(*id)));
        let report_lost = !has_leader || annotations.contains(&Annotation::Leader(me));
        Ok(ConstructDecision::Join { group, report_lost })
    }
}
