//! Searches the store.
//!
//! Only the agent may use what [`find`] returns, because it alone knows when memory is reused. A rank
//! calls [`read`] or [`read_copy`]. Their searches can run into reused memory before they start
//! again, so every offset and length is checked.

use std::{ops::Range, sync::atomic::AtomicU64};

use smallvec::SmallVec;
use wireup_shm::{ArenaReader, Generation, PinTable};
use wireup_types::{Encoded, NodeId, ProcId, Rank, Status};
use zerocopy::FromBytes;

use super::{
    BLOCKS_PER_NODE, Block, BlockArray, Entry, NodeMaps, ROOT_WORDS, RootWord, StoreKey,
    TaggedOffset,
};

/// The store is corrupt, or a part of it cannot be mapped for lack of address space.
#[derive(Clone, Copy, Debug)]
struct Unreadable;

/// The result of a search.
#[derive(Clone, Copy)]
struct Found<'a> {
    /// An offset in the allocation that holds the value.
    offset: u64,
    version: u64,
    value: Encoded<'a>,
}

/// Where the values of one process can be.
enum Location {
    Index,
    IndexOrBlocks(NodeId),
    /// Its namespace has ended, and the entries that remain may not be the newest.
    Dropped,
}

/// The root of a store.
#[derive(Clone, Copy, Debug)]
pub struct Root<'a> {
    store: &'a ArenaReader,
    words: &'a [AtomicU64; ROOT_WORDS],
}

impl<'a> Root<'a> {
    /// Returns the root of `store`.
    #[inline(always)]
    pub fn of(store: &'a ArenaReader) -> Self {
        let words = store.words(0, ROOT_WORDS).and_then(<[_]>::as_array);
        Self { store, words: words.expect("the first window is always mapped") }
    }

    /// Returns one of the root's words.
    #[inline(always)]
    pub fn get_word(self, word: RootWord) -> &'a AtomicU64 {
        &self.words[word as usize]
    }

    /// Returns the counter that advances before memory is reused.
    #[inline(always)]
    pub fn generation(self) -> Generation<'a> {
        Generation(self.get_word(RootWord::Generation))
    }

    /// Returns the table that `word` points to, which is empty if `word` is zero. Returns `None` if
    /// the table is out of bounds.
    #[inline(always)]
    pub fn get_table(self, word: RootWord) -> Option<&'a [AtomicU64]> {
        let Some(table) = TaggedOffset::load(self.get_word(word)) else { return Some(&[]) };
        self.store.words(table.offset(), 1usize.checked_shl(table.tag())?)
    }

    #[inline(always)]
    fn get_block_array(self) -> Result<Option<BlockArray>, Unreadable> {
        let read_array = |target: TaggedOffset| {
            let bytes = self.store.bytes(target.offset(), size_of::<BlockArray>());
            bytes.and_then(|bytes| BlockArray::read_from_bytes(bytes).ok()).ok_or(Unreadable)
        };
        TaggedOffset::load(self.get_word(RootWord::BlockArray)).map(read_array).transpose()
    }

    /// Calls `visit` with each block of `node`.
    ///
    /// A block moves from the block array to the directory and never back, so the array is read first.
    #[inline(always)]
    fn visit_blocks(
        self,
        node: NodeId,
        mut visit: impl FnMut(Block<'a>),
    ) -> Result<(), Unreadable> {
        let read_block = |offset| Block::read_at(self.store, offset).ok_or(Unreadable);
        if let Some(offset) = self.get_block_array()?.and_then(|array| array.find_offset(node)) {
            visit(read_block(offset)?);
        }
        let directory = self.get_table(RootWord::BlockDirectory).ok_or(Unreadable)?;
        let slots = directory.as_chunks::<BLOCKS_PER_NODE>().0.get(node.0 as usize);
        for target in slots.ok_or(Unreadable)?.iter().filter_map(TaggedOffset::load) {
            visit(read_block(target.offset())?);
        }
        Ok(())
    }

    /// Returns where the values of `owner` can be.
    #[inline(always)]
    fn locate(self, owner: ProcId) -> Result<Location, Unreadable> {
        let maps = NodeMaps::new(self.get_table(RootWord::NodeMaps).ok_or(Unreadable)?);
        let Some(map) = maps.find(owner.job).filter(|map| owner.rank.0 < map.rank_count) else {
            return Ok(Location::Index);
        };
        let Some(map) = TaggedOffset::load(map.array) else { return Ok(Location::Dropped) };
        let node = self.store.bytes(map.offset() + 4 * u64::from(owner.rank.0), 4);
        let node = node.and_then(<[_]>::as_array).ok_or(Unreadable)?;
        Ok(Location::IndexOrBlocks(NodeId(u32::from_le_bytes(*node))))
    }

    /// Returns the newest value of `key`.
    ///
    /// An entry moves from a block to the index and never back, so the index is searched last.
    #[inline(always)]
    fn search(self, key: &StoreKey<'_>) -> Result<Option<Found<'a>>, Unreadable> {
        let (hash, mut newest) = (key.hash(), None::<Found<'a>>);
        let mut keep_newest = |offset, Entry { version, value, .. }| {
            if newest.is_none_or(|other| other.version < version) {
                newest = Some(Found { offset, version, value });
            }
        };
        match self.locate(key.owner)? {
            Location::Dropped => return Ok(None),
            Location::Index => {}
            Location::IndexOrBlocks(node) => self.visit_blocks(
                node,
                #[inline(always)]
                |block| {
                    if let Some(entry) = block.find(key, hash) {
                        keep_newest(block.offset, entry);
                    }
                },
            )?,
        }
        let index = self.get_table(RootWord::Index).ok_or(Unreadable)?;
        if let (_, Some((offset, entry))) = probe(self.store, index, key, hash).ok_or(Unreadable)? {
            keep_newest(offset, entry);
        }
        Ok(newest)
    }

    /// Returns all blocks.
    pub fn list_blocks(self) -> impl Iterator<Item = Block<'a>> {
        let slots = self.get_table(RootWord::BlockDirectory).unwrap_or_default();
        let array = self.get_block_array().unwrap_or_default();
        (array.into_iter().flat_map(BlockArray::list_offsets))
            .chain(slots.iter().filter_map(TaggedOffset::load).map(TaggedOffset::offset))
            .filter_map(|offset| Block::read_at(self.store, offset))
    }

    /// Returns the entries of the index and of all blocks, including some that are replaced.
    pub fn list_entries(self) -> impl Iterator<Item = Entry<'a>> {
        let slots = self.get_table(RootWord::Index).unwrap_or_default();
        let read_entry = move |slot| Entry::read_at(self.store, TaggedOffset::load(slot)?.offset());
        let blocks = self.list_blocks();
        slots.iter().filter_map(read_entry).chain(blocks.flat_map(|block| block.list_entries()))
    }
}

/// Returns the slot of `index` that holds `key`, with the entry and its offset, or else the empty
/// slot where `key` belongs. A valid index is never full, so `None` means that the store is corrupt
/// or cannot be mapped.
#[inline(always)]
pub fn probe<'a>(
    store: &'a ArenaReader,
    index: &'a [AtomicU64],
    key: &StoreKey<'_>,
    hash: u64,
) -> Option<(&'a AtomicU64, Option<(u64, Entry<'a>)>)> {
    for step in 0..index.len() {
        let slot = &index[(hash as usize).wrapping_add(step) & (index.len() - 1)];
        let Some(tagged) = TaggedOffset::load(slot) else { return Some((slot, None)) };
        if tagged == TaggedOffset::to_entry(tagged.offset(), hash) {
            let entry = Entry::read_at(store, tagged.offset())?;
            if entry.key == *key {
                return Some((slot, Some((tagged.offset(), entry))));
            }
        }
    }
    None
}

/// Returns the current entry of `key`. It is valid until the agent next reuses memory.
pub fn find_entry<'a>(store: &'a ArenaReader, key: &StoreKey<'a>) -> Option<Entry<'a>> {
    let Found { version, value, .. } = Root::of(store).search(key).ok()??;
    Some(Entry { key: *key, version, value })
}

/// Returns the current value of `key`. It is valid until the agent next reuses memory.
pub fn find<'a>(store: &'a ArenaReader, key: &StoreKey<'_>) -> Option<Encoded<'a>> {
    Root::of(store).search(key).ok()?.map(|found| found.value)
}

/// Returns the first of `ranks`, which run on `node`, that may have a value for `key`, whose own rank is
/// ignored. It reads the node's blocks once, so it is faster than a [`read`] for each rank.
pub fn find_candidate_owner(
    store: &ArenaReader,
    key: &StoreKey<'_>,
    node: NodeId,
    ranks: Range<u32>,
) -> Option<Rank> {
    let root = Root::of(store);
    let search = || {
        let mut blocks = SmallVec::<_, { BLOCKS_PER_NODE + 1 }>::new();
        root.visit_blocks(node, |block| blocks.push(block)).ok()?;
        let index = root.get_table(RootWord::Index)?;
        Some(ranks.clone().map(Rank).find(|&rank| {
            let key = StoreKey { owner: ProcId { rank, ..key.owner }, ..*key };
            let hash = key.hash();
            blocks.iter().any(|block| block.find(&key, hash).is_some())
                || !matches!(probe(store, index, &key, hash), Some((_, None)))
        }))
    };
    let generation = root.generation().begin_read();
    match search() {
        Some(rank) if root.generation().is_current(generation) => rank,
        _ => ranks.map(Rank).next(),
    }
}

/// Calls `use_value` with the current value of `key`, which stays pinned in `pins` meanwhile. Fails
/// with `ERR_NOMEM` if the process lacks the address space for the store.
#[inline(always)]
pub fn read<R>(
    store: &ArenaReader,
    pins: &PinTable,
    key: &StoreKey<'_>,
    use_value: impl FnOnce(Encoded<'_>) -> R,
) -> Result<Option<R>, Status> {
    let root = Root::of(store);
    loop {
        let generation = root.generation().begin_read();
        match root.search(key) {
            Ok(Some(Found { offset, value, .. })) => {
                let Some(_pin) = pins.pin(offset) else {
                    return Ok(read_copy(store, key)?.map(|value| use_value(Encoded(&value))));
                };
                if root.generation().is_current(generation) {
                    return Ok(Some(use_value(value)));
                }
            }
            _ if !root.generation().is_current(generation) => {}
            Ok(None) => return Ok(None),
            Err(Unreadable) => return Err(Status::ERR_NOMEM),
        }
    }
}

/// Like [`read`], but returns a copy of the encoded value, and needs no pin.
#[cold]
pub fn read_copy(store: &ArenaReader, key: &StoreKey<'_>) -> Result<Option<Vec<u8>>, Status> {
    let copy_value = |Found { value, .. }: Found<'_>| {
        let mut copy = Vec::new();
        copy.try_reserve_exact(value.0.len()).map_err(|_| Unreadable)?;
        copy.extend_from_slice(value.0);
        Ok(copy)
    };
    let root = Root::of(store);
    loop {
        let generation = root.generation().begin_read();
        let result = root.search(key).and_then(|found| found.map(copy_value).transpose());
        if root.generation().is_current(generation) {
            return result.map_err(|Unreadable| Status::ERR_NOMEM);
        }
    }
}

#[test]
fn get_table_returns_none_for_an_impossible_slot_count() {
    let arena = wireup_shm::Arena::create("test").unwrap();
    let root = Root::of(arena.reader());
    for (log2_slot_count, slot_count) in [(2, Some(4)), (63, None), (64, None), (0xffff, None)] {
        TaggedOffset(log2_slot_count << TaggedOffset::OFFSET_BITS)
            .store(root.get_word(RootWord::Index));
        assert_eq!(root.get_table(RootWord::Index).map(<[_]>::len), slot_count);
    }
}
