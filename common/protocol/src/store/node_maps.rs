//! The table of node maps, by which a search goes from a rank to its node's blocks.
//!
//! The table has two words for each namespace, in ascending order of ID, followed by zeros. The first
//! word has the number of ranks in its high half, and the ID plus one in its low half. The second is the
//! offset of an array with each rank's node as a little-endian 32-bit integer. That offset is zero once
//! the values of the namespace's ranks are dropped.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use wireup_types::JobId;

/// One entry of the table.
#[derive(Clone, Copy, Debug)]
pub struct NodeMap<'a> {
    /// The namespace.
    pub job: JobId,
    /// The number of its ranks.
    pub rank_count: u32,
    /// The word with the offset of its array.
    pub array: &'a AtomicU64,
}

impl<'a> NodeMap<'a> {
    /// Returns `None` for an unused entry.
    #[inline(always)]
    fn load([header, array]: &'a [AtomicU64; 2]) -> Option<Self> {
        let header = header.load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        let job = JobId((header as u32).checked_sub(1)?);
        Some(Self { job, rank_count: (header >> u32::BITS) as u32, array })
    }
}

/// The words of the table.
#[derive(Clone, Copy, Debug)]
pub struct NodeMaps<'a>(&'a [[AtomicU64; 2]]);

impl<'a> NodeMaps<'a> {
    /// Returns the number of words in a table with capacity for `map_count` maps.
    pub fn count_words(map_count: usize) -> usize {
        (2 * map_count).next_power_of_two()
    }

    /// Interprets `words` as a table.
    #[inline(always)]
    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self(words.as_chunks().0)
    }

    /// Returns the map of `job`. Until a namespace expires, each ID is the index of its entry.
    #[inline(always)]
    pub fn find(self, job: JobId) -> Option<NodeMap<'a>> {
        match self.0.get(job.0 as usize).and_then(NodeMap::load) {
            Some(map) if map.job == job => Some(map),
            _ if self.0.is_empty() => None,
            _ => self.search(job),
        }
    }

    #[inline(never)]
    fn search(self, job: JobId) -> Option<NodeMap<'a>> {
        let index = self.count_below(job);
        NodeMap::load(self.0.get(index)?).filter(|map| map.job == job)
    }

    fn count_below(self, job: JobId) -> usize {
        self.0.partition_point(|entry| NodeMap::load(entry).is_some_and(|map| map.job < job))
    }

    /// Iterates over the maps.
    pub fn iter(self) -> impl Iterator<Item = NodeMap<'a>> {
        self.0.iter().map_while(NodeMap::load)
    }

    /// Adds the map of `job`, whose ID must be greater than all others. Returns false if the table is full.
    pub fn try_push(self, job: JobId, rank_count: u32, array_offset: u64) -> bool {
        let Some([header, array]) = self.0.get(self.count_below(job)) else { return false };
        array.store(array_offset, Ordering::Release);
        header.store(u64::from(rank_count) << u32::BITS | u64::from(job.0 + 1), Ordering::Release);
        true
    }
}
