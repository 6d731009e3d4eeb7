//! The node-local collectives that wait in shared-memory barriers.
//!
//! A [`ShmBarrier`] needs no agent, but it detects no failure and carries no data. A collective
//! falls back to the agent if it has data, its barrier is occupied or slow, or the agent already
//! runs a collective that waits for this rank.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use wireup_protocol::{
    collective::{Annotation, CollectiveKind, CollectiveResult, ContextId, Digest},
    segments::NodeSegment,
};
use wireup_shm::{BarrierToken, ShmBarrier};
use wireup_types::Members;

use super::collective::Collective;

/// How long a collective waits in a barrier. It bounds the added delay in detecting a lost member.
const BARRIER_TIMEOUT: Duration = Duration::from_millis(10);
/// How many groups with a missing member are remembered.
const MAX_INCOMPLETE_GROUPS: usize = 16;

/// The collectives that wait in barriers, each with its continuation `C`.
pub struct BarrierTable<C> {
    pending: Vec<PendingBarrier<C>>,
    /// The processes that a collective has reported lost. They will arrive at no barrier.
    lost: Members,
    /// The latest groups whose collectives missed a member, as their barriers would.
    incomplete_groups: VecDeque<ContextId>,
    /// The number of calls in flight for each unnumbered signature of local members that has any.
    unnumbered_calls: HashMap<Digest, u32>,
}

struct PendingBarrier<C> {
    digest: Digest,
    token: BarrierToken,
    /// When a thread first prepared to sleep on it. Most barriers complete with no clock read.
    timer_start: Option<Instant>,
    collective: Collective,
    continuation: C,
}

/// How a collective left its barrier.
pub enum BarrierExit {
    /// All members arrived.
    Completed { kind: CollectiveKind, serial: u64 },
    /// This rank withdrew, and must send the collective to the agent.
    Withdrawn(Collective),
}

impl<C> Default for BarrierTable<C> {
    fn default() -> Self {
        let (pending, lost, incomplete_groups, unnumbered_calls) = Default::default();
        Self { pending, lost, incomplete_groups, unnumbered_calls }
    }
}

impl<C> BarrierTable<C> {
    /// Whether a barrier can complete `collective`, given that all its members are on this node.
    pub fn is_eligible(&self, Collective { signature, contribution }: &Collective) -> bool {
        // These annotations matter only if a member is missing, and then no barrier completes.
        let is_ignorable = |annotation: &Annotation| {
            matches!(
                annotation,
                Annotation::AllowPartial | Annotation::FenceInFlight | Annotation::Leader(_)
            )
        };
        // The agent must know the groups that span namespaces, so that none of those expires.
        let changes_groups = matches!(
            signature.kind,
            CollectiveKind::Construct { .. } | CollectiveKind::Destruct { .. }
        );
        !signature.kind.needs_announcement()
            && !(changes_groups && signature.members.spans_jobs())
            && contribution.annotations.iter().all(is_ignorable)
            && !signature.members.overlaps(&self.lost)
            && signature.kind.group().is_none_or(|group| !self.incomplete_groups.contains(&group))
            && signature.members.len() <= ShmBarrier::CAPACITY
    }

    /// Counts a call of an unnumbered collective until [`finish_unnumbered`](Self::finish_unnumbered).
    /// Returns whether an earlier call is in flight, which a barrier could not tell from this one.
    pub fn begin_unnumbered(&mut self, digest: Digest) -> bool {
        let count = self.unnumbered_calls.entry(digest).or_default();
        *count += 1;
        *count > 1
    }

    pub fn finish_unnumbered(&mut self, digest: Digest) {
        if let Some(count @ 2..) = self.unnumbered_calls.remove(&digest) {
            self.unnumbered_calls.insert(digest, count - 1);
        }
    }

    pub fn has_unnumbered_calls(&self) -> bool {
        !self.unnumbered_calls.is_empty()
    }

    pub fn lost_mut(&mut self) -> &mut Members {
        &mut self.lost
    }

    /// Records the members that a collective of `group` missed. A process that is missing from a
    /// group may still take part in other collectives.
    pub fn record_result(&mut self, group: Option<ContextId>, result: &CollectiveResult) {
        match group {
            _ if result.lost.is_empty() && result.left.is_empty() => {}
            None => self.lost = self.lost.union(&result.lost),
            Some(group) if self.incomplete_groups.contains(&group) => {}
            Some(group) => {
                self.incomplete_groups.truncate(MAX_INCOMPLETE_GROUPS - 1);
                self.incomplete_groups.push_front(group);
            }
        }
    }

    /// Adds a collective that has arrived at the barrier for `digest`.
    #[inline]
    pub fn insert(
        &mut self,
        digest: Digest,
        token: BarrierToken,
        collective: Collective,
        continuation: C,
    ) {
        let timer_start = None;
        self.pending.push(PendingBarrier { digest, token, timer_start, collective, continuation });
    }

    /// Removes the first collective from index `cursor` on whose barrier is complete or has timed
    /// out, or any collective if `withdraw_all` is set. `now` is called only if a timer runs.
    #[inline]
    pub fn pop_finished(
        &mut self,
        segment: &NodeSegment,
        cursor: &mut usize,
        withdraw_all: bool,
        now: impl Fn() -> Instant,
    ) -> Option<(BarrierExit, C)> {
        loop {
            let entry = self.pending.get(*cursor)?;
            let (barrier, _) = segment.select_barrier(entry.digest);
            if !barrier.is_complete(entry.token)
                && !withdraw_all
                && entry.timer_start.is_none_or(|start| now() - start < BARRIER_TIMEOUT)
            {
                *cursor += 1;
                continue;
            }
            let PendingBarrier { token, timer_start, mut collective, continuation, .. } =
                self.pending.remove(*cursor);
            if !barrier.withdraw(token) {
                let (kind, serial) = (collective.signature.kind, token.serial);
                return Some((BarrierExit::Completed { kind, serial }, continuation));
            }
            let elapsed = timer_start.map_or(Duration::ZERO, |start| now() - start);
            let timeout = &mut collective.contribution.timeout;
            *timeout = timeout.map(|timeout| timeout.saturating_sub(elapsed));
            return Some((BarrierExit::Withdrawn(collective), continuation));
        }
    }

    /// Starts the timer of each barrier that has none. Returns the time until the first expires.
    pub fn start_timers(&mut self, now: impl Fn() -> Instant) -> Option<Duration> {
        let starts =
            self.pending.iter_mut().map(|entry| *entry.timer_start.get_or_insert_with(&now));
        starts.min().map(|start| BARRIER_TIMEOUT.saturating_sub(now() - start))
    }

    /// Returns the shortest `PMIX_TIMEOUT` of the collectives that wait in barriers.
    pub fn find_min_timeout(&self) -> Option<Duration> {
        self.pending.iter().filter_map(|entry| entry.collective.contribution.timeout).min()
    }

    /// Returns each barrier in which this rank waits, with its token.
    #[inline]
    pub fn iter<'a>(
        &self,
        segment: &'a NodeSegment,
    ) -> impl Iterator<Item = (&'a ShmBarrier, BarrierToken)> {
        self.pending.iter().map(|entry| (segment.select_barrier(entry.digest).0, entry.token))
    }
}

#[cfg(test)]
mod tests {
    use wireup_protocol::collective::{Contribution, Signature};
    use wireup_shm::{ArriveResult, Shared};
    use wireup_types::JobId;

    use super::*;

    #[test]
    fn pop_finished_withdraws_at_the_timeout_and_deducts_the_wait() {
        let (segment, _) = Shared::<NodeSegment>::create("test").unwrap();
        let signature = Signature::for_fence(Members::from_iter([(JobId(0), 0..2)]));
        let digest = Digest::of(&signature);
        let (barrier, tag) = segment.select_barrier(digest);
        let ArriveResult::Waiting(token) = barrier.arrive(tag, 2, || 0) else { panic!() };
        let contribution = Contribution { timeout: Some(3 * BARRIER_TIMEOUT), ..<_>::default() };
        let mut table = BarrierTable::default();
        table.insert(digest, token, Collective { signature, contribution }, ());

        let start = Instant::now();
        assert_eq!(table.start_timers(|| start), Some(BARRIER_TIMEOUT));
        let mut pop_after = |delay| table.pop_finished(&segment, &mut 0, false, || start + delay);
        assert!(pop_after(BARRIER_TIMEOUT / 2).is_none());
        let Some((BarrierExit::Withdrawn(collective), ())) = pop_after(BARRIER_TIMEOUT) else {
            panic!("the collective must be withdrawn");
        };
        assert_eq!(collective.contribution.timeout, Some(2 * BARRIER_TIMEOUT));
    }
}
