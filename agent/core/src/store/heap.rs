//! Allocates the store's memory, and reuses it once no rank reads it.
//!
//! A sealed file cannot return pages to the system, so the store's size is the peak of its use.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{Arc, atomic::AtomicU64},
};

use wireup_protocol::store::Root;
use wireup_shm::{Arena, ArenaReader};

use super::IS_MAPPED;
use crate::error::{AgentError, Result};

/// An allocation of at least this size consists of whole pages. Smaller ones come from chunks of
/// their own, so that a long-lived small entry does not keep a large range from being reused.
pub(super) const MIN_PAGED_BYTES: usize = 16 << 10;
const CHUNK_BYTES: usize = 2 * MIN_PAGED_BYTES;
const WORD_BYTES: usize = size_of::<u64>();

/// Free ranges, which are merged with their neighbours and allocated by best fit.
#[derive(Debug, Default)]
struct FreeList {
    ends_by_start: BTreeMap<u64, u64>,
    sizes_and_starts: BTreeSet<(u64, u64)>,
}

impl FreeList {
    fn take(&mut self, size_bytes: u64) -> Option<u64> {
        let &(available_bytes, start) = self.sizes_and_starts.range((size_bytes, 0)..).next()?;
        self.remove(start);
        self.insert(start + size_bytes..start + available_bytes);
        Some(start)
    }

    fn add(&mut self, Range { mut start, mut end }: Range<u64>) {
        if !Arena::is_window_start(end) {
            end = self.remove(end).unwrap_or(end);
        }
        if let Some((&previous_start, &previous_end)) =
            self.ends_by_start.range(..start).next_back()
            && previous_end == start
            && !Arena::is_window_start(start)
        {
            self.remove(previous_start);
            start = previous_start;
        }
        self.insert(start..end);
    }

    fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.ends_by_start.insert(range.start, range.end);
            self.sizes_and_starts.insert((range.end - range.start, range.start));
        }
    }

    /// Removes the range that begins at `start`, and returns its end.
    fn remove(&mut self, start: u64) -> Option<u64> {
        let end = self.ends_by_start.remove(&start)?;
        self.sizes_and_starts.remove(&(end - start, start));
        Some(end)
    }
}

/// The offset and the requested size of an allocation.
pub(super) type Allocation = (u64, usize);

#[derive(Debug)]
pub(super) struct Heap {
    arena: Arena,
    page_size: usize,
    free_pages: FreeList,
    free_words: FreeList,
    /// The part of the newest chunk that was never allocated.
    chunk: Range<u64>,
    /// Unlinked since the last [`begin_reclaim`](Self::begin_reclaim).
    retired: Vec<Allocation>,
    retired_bytes: usize,
    /// Unlinked earlier, so that only a pin can still refer to them.
    unreachable: Vec<Allocation>,
    used_bytes: usize,
}

impl Heap {
    /// Creates the heap of an empty `arena`. Its first allocation has offset zero.
    pub fn new(arena: Arena, page_size: usize) -> Self {
        let (free_pages, free_words, chunk, retired, unreachable) = Default::default();
        let (retired_bytes, used_bytes) = (0, 0);
        Self {
            arena,
            page_size,
            free_pages,
            free_words,
            chunk,
            retired,
            retired_bytes,
            unreachable,
            used_bytes,
        }
    }

    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    #[inline]
    pub fn reader(&self) -> &Arc<ArenaReader> {
        self.arena.reader()
    }

    pub fn page_size(&self) -> usize {
        self.page_size
    }

    pub fn root(&self) -> Root<'_> {
        Root::of(self.reader())
    }

    /// The size of the allocations that are neither retired nor freed.
    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// Whether the size of `page_count` pages has been retired since memory was last reclaimed.
    #[inline]
    pub fn has_retired(&self, page_count: usize) -> bool {
        self.retired_bytes >= page_count * self.page_size
    }

    /// Returns the size of the range that holds an allocation of `size_bytes`.
    pub fn round_up(&self, size_bytes: usize) -> u64 {
        let alignment = if size_bytes < MIN_PAGED_BYTES { WORD_BYTES } else { self.page_size };
        size_bytes.next_multiple_of(alignment) as u64
    }

    /// Returns the offset of `size_bytes` of memory with arbitrary contents.
    pub fn allocate(&mut self, size_bytes: usize) -> Result<u64> {
        self.used_bytes += size_bytes;
        let length = self.round_up(size_bytes);
        if size_bytes >= MIN_PAGED_BYTES {
            return self.take_pages(length);
        }
        if let Some(offset) = self.free_words.take(length) {
            return Ok(offset);
        }
        if self.chunk.end - self.chunk.start < length {
            let chunk_bytes = self.round_up(CHUNK_BYTES);
            let start = self.take_pages(chunk_bytes)?;
            let remainder = std::mem::replace(&mut self.chunk, start..start + chunk_bytes);
            if !remainder.is_empty() {
                self.free_words.add(remainder);
            }
        }
        self.chunk.start += length;
        Ok(self.chunk.start - length)
    }

    fn take_pages(&mut self, size_bytes: u64) -> Result<u64> {
        if let Some(offset) = self.free_pages.take(size_bytes) {
            return Ok(offset);
        }
        let allocation = self.arena.allocate(size_bytes as usize, self.page_size);
        Ok(allocation.map_err(AgentError::StoreAllocation)?.0)
    }

    /// Returns the offset of `word_count` words that are zero.
    pub fn allocate_table(&mut self, word_count: usize) -> Result<u64> {
        let offset = self.allocate(word_count * WORD_BYTES)?;
        self.arena.clear(offset, word_count * WORD_BYTES);
        Ok(offset)
    }

    pub fn get_table(&self, offset: u64, word_count: usize) -> &[AtomicU64] {
        self.reader().words(offset, word_count).expect(IS_MAPPED)
    }

    /// Frees an allocation that no rank could ever reach.
    pub fn free(&mut self, allocation: Allocation) {
        self.used_bytes -= allocation.1;
        self.add_to_free_list(allocation);
    }

    fn add_to_free_list(&mut self, (offset, size_bytes): Allocation) {
        let range = offset..offset + self.round_up(size_bytes);
        match size_bytes {
            ..MIN_PAGED_BYTES => self.free_words.add(range),
            _ => self.free_pages.add(range),
        }
    }

    /// Frees an allocation that has been unlinked, once no rank reads it.
    pub fn retire(&mut self, allocation: Allocation) {
        self.used_bytes -= allocation.1;
        self.retired_bytes += allocation.1;
        self.retired.push(allocation);
    }

    /// Makes ranks repeat the searches that may have reached a retired allocation.
    pub fn begin_reclaim(&mut self) {
        self.root().generation().advance();
        self.unreachable.append(&mut self.retired);
        self.retired_bytes = 0;
    }

    /// Frees the allocations that were retired before `begin_reclaim`, except those that hold one of
    /// `pins`. The pins must have been collected since that call, and be sorted.
    pub fn finish_reclaim(&mut self, pins: &[u64]) {
        let mut allocations = std::mem::take(&mut self.unreachable);
        allocations.retain(|&(offset, size_bytes)| {
            let next_pin = pins.get(pins.partition_point(|&pin| pin < offset));
            let is_pinned = next_pin.is_some_and(|&pin| pin - offset < size_bytes as u64);
            if !is_pinned {
                self.add_to_free_list((offset, size_bytes));
            }
            is_pinned
        });
        self.unreachable = allocations;
    }
}
