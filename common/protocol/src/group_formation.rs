//! Decides from the result of a construct or an invitation whether a group has formed. Ranks and
//! agents must decide alike, because an agent keeps the namespaces of a group from expiring.

use wireup_types::{Members, ProcId, Status};

use crate::collective::{Annotation, CollectiveKind, CollectiveResult, Signature};

impl CollectiveResult {
    /// Returns the processes that the leaders of a construct add to the group.
    pub fn list_added(&self) -> Members {
        let get_added = |annotation: &Annotation| match annotation {
            Annotation::Added(id) => Some(*id),
            _ => None,
        };
        self.annotations.iter().filter_map(get_added).collect()
    }

    /// Returns the distinct orders of members that the callers have requested.
    pub fn list_member_orders(&self) -> impl Iterator<Item = &[ProcId]> {
        self.annotations.iter().filter_map(|annotation| match annotation {
            Annotation::MemberOrder(order) => Some(&order[..]),
            _ => None,
        })
    }

    /// Returns the invitees of `leader` that have declined, are lost or have timed out.
    pub fn list_failed_invitees(&self, leader: ProcId) -> Members {
        self.list_absent().difference(&Members::from_iter([leader]))
    }

    /// Returns the group that the last collective of a construct by `members` has formed, or the status
    /// with which it fails. A member that accepts no partial group leaves one that others form.
    pub fn decide_construct(&self, members: &Members) -> Result<Members, Status> {
        if !self.late.is_empty() {
            return Err(Status::ERR_TIMEOUT);
        }
        self.check_directives()?;
        self.check_missing_members(&self.lost)?;
        Ok(members.difference(&self.lost))
    }

    /// Like [`decide_construct`](Self::decide_construct), for an invitation. `members` includes
    /// `leader`, who need not join the group.
    pub fn decide_invitation(&self, leader: ProcId, members: &Members) -> Result<Members, Status> {
        if self.lost.contains(leader) {
            return Err(Status::GROUP_LEADER_FAILED);
        }
        self.check_missing_members(&self.list_failed_invitees(leader))?;
        self.check_directives()?;
        Ok(members.difference(&self.list_absent()))
    }

    /// Returns the members of the group that the collective of `signature` has formed, if it has.
    pub fn find_group_members(&self, Signature { kind, members }: &Signature) -> Option<Members> {
        match kind {
            // A second collective follows, which includes the added members.
            CollectiveKind::Construct { .. } if !self.list_added().is_empty() => None,
            CollectiveKind::Construct { .. } | CollectiveKind::Bootstrap { .. } => {
                self.decide_construct(members).ok()
            }
            CollectiveKind::Invite { leader, .. } => self.decide_invitation(*leader, members).ok(),
            _ => None,
        }
    }

    fn list_absent(&self) -> Members {
        self.lost.union(&self.left).union(&self.late)
    }

    fn check_missing_members(&self, missing: &Members) -> Result<(), Status> {
        let is_accepted =
            missing.is_empty() || self.annotations.contains(&Annotation::AllowPartial);
        if is_accepted { Ok(()) } else { Err(Status::GROUP_CONSTRUCT_ABORT) }
    }

    fn check_directives(&self) -> Result<(), Status> {
        if self.annotations.contains(&Annotation::LimitExceeded) {
            Err(Status::ERR_OUT_OF_RESOURCE)
        } else if self.list_member_orders().nth(1).is_some() {
            Err(Status::ERR_BAD_PARAM)
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use wireup_types::{JobId, Rank};

    use super::*;
    use crate::collective::ContextId;

    const FIRST: ProcId = ProcId { job: JobId(0), rank: Rank(0) };

    fn create_members(ranks: std::ops::Range<u32>) -> Members {
        Members::from_iter([(JobId(0), ranks)])
    }

    fn find_members(
        kind: CollectiveKind,
        left: Members,
        annotations: &[Annotation],
    ) -> Option<Members> {
        let annotations = annotations.to_vec();
        let result =
            CollectiveResult { left, annotations, ..CollectiveResult::success(ContextId(2)) };
        result.find_group_members(&Signature { kind, members: create_members(0..3) })
    }

    #[test]
    fn find_group_members_accepts_a_leader_that_does_not_join() {
        let kind = CollectiveKind::Invite { name: "group".into(), leader: FIRST, serial: 1 };
        assert_eq!(
            find_members(kind.clone(), create_members(0..1), &[]),
            Some(create_members(1..3))
        );
        assert_eq!(find_members(kind, create_members(0..2), &[]), None);
    }

    #[test]
    fn find_group_members_waits_for_the_collective_of_the_added_members() {
        let find = |kind| find_members(kind, Members::default(), &[Annotation::Added(FIRST)]);
        assert_eq!(find(CollectiveKind::Construct { name: "group".into(), attempt: 0 }), None);
        let second = CollectiveKind::Bootstrap { name: "group".into(), origin: 2 };
        assert_eq!(find(second), Some(create_members(0..3)));
    }

    #[test]
    fn find_group_members_rejects_different_member_orders() {
        let kind = CollectiveKind::Construct { name: "group".into(), attempt: 0 };
        let orders = [Vec::new(), vec![FIRST]].map(Annotation::MemberOrder);
        assert!(find_members(kind.clone(), Members::default(), &orders[1..]).is_some());
        assert_eq!(find_members(kind, Members::default(), &orders), None);
    }
}
