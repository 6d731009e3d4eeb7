//! A set of processes.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{JobId, ProcId, Rank};

/// A set of processes, stored as sorted rank ranges that neither overlap nor are adjacent. The
/// representation is canonical, so equal sets compare equal regardless of how their callers listed
/// the processes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "RankRanges")]
pub struct Members(RankRanges);

type RankRanges = SmallVec<(JobId, Range<u32>), 1>;

impl From<RankRanges> for Members {
    fn from(mut ranges: RankRanges) -> Self {
        ranges.retain(|(_, ranks)| ranks.start < ranks.end);
        if ranges.len() > 1 {
            ranges.sort_unstable_by_key(|(job, ranks)| (*job, ranks.start));
            ranges.dedup_by(|next, previous| try_merge(previous, next));
        }
        Self(ranges)
    }
}

/// Merges `next` into `range` if `next` starts inside `range` or at its end. Returns whether the
/// ranges were merged.
#[inline]
fn try_merge(range: &mut (JobId, Range<u32>), next: &(JobId, Range<u32>)) -> bool {
    let can_merge = range.0 == next.0 && (range.1.start..=range.1.end).contains(&next.1.start);
    if can_merge {
        range.1.end = range.1.end.max(next.1.end);
    }
    can_merge
}

impl FromIterator<(JobId, Range<u32>)> for Members {
    fn from_iter<I: IntoIterator<Item = (JobId, Range<u32>)>>(ranges: I) -> Self {
        let mut builder = Self::builder();
        ranges.into_iter().for_each(|(job, ranks)| builder.add(job, ranks));
        builder.build()
    }
}

/// Builds a [`Members`] from processes in any order, with duplicates allowed.
#[derive(Debug)]
pub struct MembersBuilder(RankRanges);

impl MembersBuilder {
    /// Adds a range of ranks.
    #[inline]
    pub fn add(&mut self, job: JobId, ranks: Range<u32>) {
        let range = (job, ranks);
        if !self.0.last_mut().is_some_and(|last| try_merge(last, &range)) {
            self.0.push(range);
        }
    }

    /// Adds one process.
    #[inline]
    pub fn add_one(&mut self, id: ProcId) {
        self.add(id.job, id.rank.0..id.rank.0.saturating_add(1));
    }

    /// Returns the set.
    pub fn build(self) -> Members {
        self.0.into()
    }
}

impl FromIterator<ProcId> for Members {
    fn from_iter<I: IntoIterator<Item = ProcId>>(procs: I) -> Self {
        let mut builder = Self::builder();
        procs.into_iter().for_each(|id| builder.add_one(id));
        builder.build()
    }
}

impl Members {
    /// Returns an empty builder.
    pub fn builder() -> MembersBuilder {
        MembersBuilder(RankRanges::new())
    }

    /// Returns the rank ranges in ascending order.
    pub fn ranges(&self) -> impl Iterator<Item = (JobId, Range<u32>)> {
        self.0.iter().cloned()
    }

    /// Returns the processes in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = ProcId> {
        self.ranges()
            .flat_map(|(job, ranks)| ranks.map(move |rank| ProcId { job, rank: Rank(rank) }))
    }

    /// Returns the namespaces that have members, in ascending order.
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.0.chunk_by(|range, next| range.0 == next.0).map(|ranges| ranges[0].0)
    }

    /// Whether the members belong to more than one namespace.
    #[inline]
    pub fn spans_jobs(&self) -> bool {
        matches!(&self.0[..], [first, .., last] if first.0 != last.0)
    }

    /// Removes the processes of the namespaces that do not satisfy `predicate`.
    pub fn retain_jobs(&mut self, mut predicate: impl FnMut(JobId) -> bool) {
        self.0.retain(|(job, _)| predicate(*job));
    }

    /// Returns the process at `index` in ascending order.
    pub fn nth(&self, mut index: usize) -> Option<ProcId> {
        for (job, ranks) in self.ranges() {
            match index.checked_sub(ranks.len()) {
                Some(rest) => index = rest,
                None => return Some(ProcId { job, rank: Rank(ranks.start + index as u32) }),
            }
        }
        None
    }

    /// Returns the number of processes.
    pub fn len(&self) -> usize {
        self.0.iter().map(|(_, ranks)| ranks.len()).sum()
    }

    /// Returns whether the set is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether `id` is in the set.
    pub fn contains(&self, id: ProcId) -> bool {
        let range = self.ranges_from(id.job, id.rank.0).first();
        range.is_some_and(|(job, ranks)| *job == id.job && ranks.contains(&id.rank.0))
    }

    /// Whether every member is in `other`.
    #[inline]
    pub fn is_subset(&self, other: &Self) -> bool {
        self.ranges().all(|(job, ranks)| {
            other.ranges_from(job, ranks.start).first().is_some_and(|(other_job, range)| {
                *other_job == job && range.start <= ranks.start && ranks.end <= range.end
            })
        })
    }

    /// Returns whether the two sets have a process in common. This performs one binary search in
    /// `other` for each range of `self`.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.ranges().any(|(job, ranks)| {
            let next = other.ranges_from(job, ranks.start).first();
            next.is_some_and(|(other_job, other_ranks)| {
                *other_job == job && other_ranks.start < ranks.end
            })
        })
    }

    /// Returns the ranges that contain `rank` of `job` or a higher process.
    fn ranges_from(&self, job: JobId, rank: u32) -> &[(JobId, Range<u32>)] {
        &self.0[self.0.partition_point(|range| (range.0, range.1.end) <= (job, rank))..]
    }

    /// Returns the processes of `self` that are not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        if other.is_empty() {
            return self.clone();
        }
        let mut remaining = Self::builder();
        for (job, Range { mut start, end }) in self.ranges() {
            let excluded_ranges = other.ranges_from(job, start).iter();
            for (_, excluded) in excluded_ranges
                .take_while(|(other_job, excluded)| *other_job == job && excluded.start < end)
            {
                remaining.add(job, start..excluded.start);
                start = excluded.end;
            }
            remaining.add(job, start..end);
        }
        remaining.build()
    }

    /// Returns the processes that are in either set.
    pub fn union(&self, other: &Self) -> Self {
        self.ranges().chain(other.ranges()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn difference_and_overlaps_match_bit_masks_for_all_small_sets() {
        let id = |bit: u32| ProcId { job: JobId(bit / 5), rank: Rank(bit % 5) };
        let set = |mask: u8| Members::from_iter((0..7).filter(|bit| mask >> bit & 1 == 1).map(id));
        for (a, b) in (0..128).flat_map(|a| (0..128).map(move |b| (a, b))) {
            assert_eq!(set(a).difference(&set(b)), set(a & !b));
            assert_eq!(set(a).overlaps(&set(b)), a & b != 0);
            assert_eq!(set(a).is_subset(&set(b)), a & !b == 0);
        }
    }

    #[test]
    fn difference_does_not_iterate_over_individual_ranks() {
        let in_each_job = |ranks: Range<u32>| {
            Members::from_iter((0..1000).map(|job| (JobId(job), ranks.clone())))
        };
        assert_eq!(
            in_each_job(0..u32::MAX).difference(&in_each_job(0..7)),
            in_each_job(7..u32::MAX)
        );
    }
}
