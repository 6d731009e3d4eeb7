//! The blocks that collectives have delivered, and the extents that hold them.
//!
//! Publishing a block takes constant time if it replaces a block with the same keys, or if its node
//! has a free slot in the directory. Otherwise the node's block with the fewest entries is evicted:
//! its current entries are copied to the index. That happens to an entry at most once, and it bounds
//! both the length of a search and the memory of replaced entries.

use std::{array::from_fn, collections::BTreeMap, ops::Range, sync::atomic::AtomicU64};

use wireup_protocol::store::{
    BLOCKS_PER_NODE, Block, BlockHeader, Entry, Root, RootWord, TaggedOffset,
};
use wireup_shm::ArenaReader;

use super::{
    IS_MAPPED,
    heap::{Allocation, Heap},
    index::Index,
};
use crate::error::{AgentError, Result};

/// The blocks of an extent are moved out when they occupy less than this part of it.
const MIN_OCCUPANCY_DIVISOR: usize = 3;
const LOOKAHEAD_BLOCKS: usize = 32;

/// An allocation that holds a sequence of blocks.
#[derive(Debug)]
struct Extent {
    size_bytes: usize,
    blocks: Range<u64>,
    /// The size of the blocks that the directory points to.
    live_bytes: usize,
}

/// What a slot of the directory points to. An empty slot has offset zero.
#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    offset: u64,
    header: BlockHeader,
}

impl Slot {
    #[inline]
    fn of(block: &Block<'_>) -> Self {
        Self { offset: block.offset, header: block.header }
    }

    #[inline]
    fn get_span(&self) -> Span {
        (self.offset, self.header.size_bytes() as usize)
    }

    fn read_block<'a>(&self, store: &'a ArenaReader) -> Option<Block<'a>> {
        (self.offset != 0).then(|| Block::read_at(store, self.offset).expect(IS_MAPPED))
    }
}

#[derive(Debug, Default)]
pub(super) struct BlockTable {
    /// Keyed by offset.
    extents: BTreeMap<u64, Extent>,
    /// A private copy of the directory. With the headers at hand, replacing a block takes no cache miss
    /// in the block that it replaces. Most nodes use only their first slot, so each slot has an array.
    slots: [Vec<Slot>; BLOCKS_PER_NODE],
}

/// An offset and a size.
type Span = (u64, usize);

/// The blocks that are no longer in the directory.
#[derive(Default)]
struct Unlinked(Vec<Span>);

impl Unlinked {
    /// Adjacent blocks become one span, which may cross into the next extent.
    #[inline]
    fn add(&mut self, (offset, size_bytes): Span) {
        match self.0.last_mut() {
            Some((start, len)) if *start + *len as u64 == offset => *len += size_bytes,
            _ => self.0.push((offset, size_bytes)),
        }
    }
}

impl BlockTable {
    pub fn new(heap: &mut Heap, node_count: usize) -> Result<Self> {
        let word_count = (node_count * BLOCKS_PER_NODE).next_power_of_two();
        TaggedOffset::to_table(heap.allocate_table(word_count)?, word_count)
            .store(heap.root().get_word(RootWord::BlockDirectory));
        Ok(Self { slots: from_fn(|_| vec![Slot::default(); node_count]), ..Self::default() })
    }

    /// Makes the `blocks` of `allocation` visible to ranks, and takes over the allocation.
    pub fn publish(
        &mut self,
        heap: &mut Heap,
        index: &mut Index,
        (offset, size_bytes): Allocation,
        blocks: Range<u64>,
    ) -> Result<()> {
        let (reader, live_bytes) = (heap.reader().clone(), (blocks.end - blocks.start) as usize);
        let directory = get_directory(&reader);
        let (mut unread, mut unlinked) =
            (reader.bytes(blocks.start, live_bytes).expect(IS_MAPPED), Unlinked::default());
        let mut count = 0;
        while !unread.is_empty() {
            let block = Block::parse(blocks.end - unread.len() as u64, unread);
            let block =
                block.filter(|block| (block.header.node().0 as usize) < self.slots[0].len());
            let block = block.ok_or(AgentError::MalformedEntries)?;
            if count % LOOKAHEAD_BLOCKS == 0 {
                load_next_headers(unread, block.bytes.len());
            }
            (unread, count) = (&unread[block.bytes.len()..], count + 1);
            let node = block.header.node().0 as usize;
            let slot_index = match self.find_slot(node, &block.header) {
                Some(slot_index) => slot_index,
                None => self.evict_block(heap, index, &block)?,
            };
            let held = self.slots[slot_index][node];
            if held.header.has_same_keys(&block.header)
                && held.header.version_sum() >= block.header.version_sum()
            {
                unlinked.add(block.get_span());
                continue;
            }
            if held.offset != 0 {
                unlinked.add(held.get_span());
            }
            self.slots[slot_index][node] = Slot::of(&block);
            TaggedOffset::to_block(block.offset).store(&directory[node][slot_index]);
        }
        self.extents.insert(offset, Extent { size_bytes, blocks, live_bytes });
        self.release(heap, unlinked, Some(offset))
    }

    /// Returns the slot of `node` that holds a block with the keys of `header`, or else an empty one.
    #[inline]
    fn find_slot(&self, node: usize, header: &BlockHeader) -> Option<usize> {
        let list_slots = || self.slots.iter().map(|slots| &slots[node]);
        (list_slots().position(|slot| slot.offset != 0 && slot.header.has_same_keys(header)))
            .or_else(|| list_slots().position(|slot| slot.offset == 0))
    }

    /// Copies the current entries of the block that has the fewest, among those of the node of `block`,
    /// to the index. Returns that block's slot, which `block` must take.
    #[cold]
    fn evict_block(&self, heap: &mut Heap, index: &mut Index, block: &Block<'_>) -> Result<usize> {
        let (reader, node) = (heap.reader().clone(), block.header.node().0 as usize);
        let mut blocks = self
            .slots
            .each_ref()
            .map(|slots| slots[node].read_block(&reader).expect("no slot is empty"));
        let get_weight =
            |&slot: &usize| (blocks[slot].header.entry_count(), blocks[slot].header.version_sum());
        let slot_index = (0..BLOCKS_PER_NODE).min_by_key(get_weight).expect("a node has slots");
        let evicted = std::mem::replace(&mut blocks[slot_index], *block);
        for entry in evicted.list_entries() {
            let hash = entry.key.hash();
            let mut copies = blocks.iter().filter_map(|other| other.find(&entry.key, hash));
            if copies.all(|copy| copy.version < entry.version) {
                index.replace(heap, &entry)?;
            }
        }
        // A search in progress may have passed the slot of the copy before the copy was there.
        heap.root().generation().advance();
        Ok(slot_index)
    }

    /// Removes the entries that do not satisfy `predicate`, by evicting the blocks that have any. It skips
    /// the blocks whose entries have less than `min_mean_bytes` on average.
    pub fn retain(
        &mut self,
        heap: &mut Heap,
        index: &mut Index,
        min_mean_bytes: usize,
        predicate: impl Fn(&Entry<'_>) -> bool,
    ) -> Result<()> {
        let (reader, mut unlinked) = (heap.reader().clone(), Unlinked::default());
        for (slot_index, slots) in self.slots.iter_mut().enumerate() {
            for (slot, words) in slots.iter_mut().zip(get_directory(&reader)) {
                if slot.get_span().1 < min_mean_bytes * slot.header.entry_count() {
                    continue;
                }
                let Some(block) = slot.read_block(&reader) else { continue };
                if !block.list_entries().all(|entry| predicate(&entry)) {
                    let mut retained = block.list_entries().filter(&predicate);
                    retained.try_for_each(|entry| index.replace(heap, &entry))?;
                    TaggedOffset::clear(&words[slot_index]);
                    unlinked.add(std::mem::take(slot).get_span());
                }
            }
        }
        self.release(heap, unlinked, None)
    }

    /// Accounts for `unlinked` blocks, and retires the extents that have too few blocks left. The
    /// extent at `new_offset` may have had too few from the start.
    fn release(
        &mut self,
        heap: &mut Heap,
        unlinked: Unlinked,
        new_offset: Option<u64>,
    ) -> Result<()> {
        let mut offsets = Vec::from_iter(new_offset);
        for (mut start, mut remaining_bytes) in unlinked.0 {
            while remaining_bytes > 0 {
                let found = self.extents.range_mut(..=start).next_back();
                let (&offset, extent) = found.expect("each block lies in an extent");
                let size_bytes = remaining_bytes.min((extent.blocks.end - start) as usize);
                extent.live_bytes -= size_bytes;
                (start, remaining_bytes) =
                    (start + size_bytes as u64, remaining_bytes - size_bytes);
                offsets.push(offset);
            }
        }
        for offset in offsets {
            let is_sparse =
                |extent: &Extent| extent.live_bytes * MIN_OCCUPANCY_DIVISOR < extent.size_bytes;
            if self.extents.get(&offset).is_some_and(is_sparse)
                && let Some(extent) = self.extents.remove(&offset)
            {
                if extent.live_bytes > 0 {
                    self.move_live_blocks(heap, &extent)?;
                }
                heap.retire((offset, extent.size_bytes));
            }
        }
        Ok(())
    }

    fn move_live_blocks(&mut self, heap: &mut Heap, extent: &Extent) -> Result<()> {
        let (start, live_bytes) = (heap.allocate(extent.live_bytes)?, extent.live_bytes);
        let (mut unread, mut end) = (extent.blocks.clone(), start);
        while !unread.is_empty() {
            let block = Block::read_at(heap.reader(), unread.start).expect(IS_MAPPED);
            unread.start += block.header.size_bytes();
            let node = block.header.node().0 as usize;
            if let Some(slot_index) =
                self.slots.iter().position(|slots| slots[node].offset == block.offset)
            {
                heap.arena().write(end, block.bytes);
                self.slots[slot_index][node].offset = end;
                TaggedOffset::to_block(end).store(&get_directory(heap.reader())[node][slot_index]);
                end += block.header.size_bytes();
            }
        }
        self.extents
            .insert(start, Extent { size_bytes: live_bytes, blocks: start..end, live_bytes });
        Ok(())
    }
}

fn get_directory(store: &ArenaReader) -> &[[AtomicU64; BLOCKS_PER_NODE]] {
    Root::of(store).get_table(RootWord::BlockDirectory).expect(IS_MAPPED).as_chunks().0
}

/// Each header gives the position of the next, so their cache misses would not overlap. This loads the
/// bytes at which the next headers begin if the blocks in `bytes` all have `size_bytes`, as is usual.
#[inline]
fn load_next_headers(bytes: &[u8], size_bytes: usize) {
    let starts = bytes.iter().step_by(size_bytes).take(LOOKAHEAD_BLOCKS);
    std::hint::black_box(starts.fold(0, |bits, byte| bits | byte));
}
