//! The agent's side of the store.

use std::{ops::Range, sync::atomic::Ordering};

use bytes::Bytes;
use serde::Serialize;
use wireup_protocol::{
    VERSION,
    store::{self, BlockArray, Entry, ROOT_WORDS, RootWord, StoreKey, TaggedOffset},
};
use wireup_shm::{Arena, ArenaReader, Region};
use wireup_types::{Encoded, JobId, NodeId, ProcMap, encoding};

use super::{
    IS_MAPPED,
    blocks::BlockTable,
    heap::{Allocation, Heap, MIN_PAGED_BYTES},
    index::{Index, retire_entry},
    node_maps::{add_node_map, clear_node_map, retain_node_maps},
};
use crate::error::{AgentError, Result};

/// Memory is reclaimed when this many pages are retired, and one more for each
/// [`PINS_PER_RECLAIMED_PAGE`] pin tables and pins that reclaiming has to read.
const MIN_RECLAIMED_PAGES: usize = 4;
const PINS_PER_RECLAIMED_PAGE: usize = 16;

/// A search for each smaller entry would cost more than the memory that it could free.
const MIN_SWEPT_ENTRY_BYTES: usize = 4 << 10;
/// A smaller store is not worth a sweep.
const MIN_SWEPT_STORE_BYTES: usize = 4 << 20;

/// A node's store. It is public so that the scale model can measure it.
#[derive(Debug)]
pub struct Store {
    heap: Heap,
    index: Index,
    blocks: BlockTable,
    /// The extent that the root's block array describes, and the offset of that description.
    unindexed_array: Option<(ExtentLayout, u64)>,
    has_other_nodes: bool,
    last_pin_count: usize,
    /// The size of the store after the last sweep, or its least size since.
    swept_bytes: usize,
}

/// Pages of the store that the network fills with other nodes' blocks. They follow this node's own
/// block, which the allgather forwards.
#[derive(Debug)]
pub struct StoreExtent {
    /// The pages.
    pub region: Region,
    layout: ExtentLayout,
}

#[derive(Debug)]
struct ExtentLayout {
    allocation: Allocation,
    /// The offsets in the store of the other nodes' blocks.
    received: Range<u64>,
}

impl Store {
    /// Creates the store of a job with `node_count` nodes, in an empty `arena`.
    pub fn new(arena: Arena, page_size: usize, node_count: usize) -> Result<Self> {
        let mut heap = Heap::new(arena, page_size);
        heap.allocate_table(ROOT_WORDS)?;
        heap.root().get_word(RootWord::Version).store(VERSION.into(), Ordering::Release);
        let (index, blocks) = (Index::new(&mut heap)?, BlockTable::new(&mut heap, node_count)?);
        Ok(Self {
            heap,
            index,
            blocks,
            unindexed_array: None,
            has_other_nodes: node_count > 1,
            last_pin_count: 0,
            swept_bytes: 0,
        })
    }

    #[inline]
    pub(crate) fn reader(&self) -> &ArenaReader {
        self.heap.reader()
    }

    /// The size of all that the store holds, without the memory that waits to be reused.
    pub(crate) fn used_bytes(&self) -> usize {
        self.heap.used_bytes()
    }

    /// Registers a namespace, before any of its values is stored.
    pub(crate) fn add_namespace(&mut self, job: JobId, map: &ProcMap) -> Result<()> {
        if self.has_other_nodes { add_node_map(&mut self.heap, job, map) } else { Ok(()) }
    }

    /// Hides the values of the ranks of `job`, which [`retain`](Self::retain) can then remove.
    pub(super) fn hide_namespace(&mut self, job: JobId) {
        clear_node_map(&mut self.heap, job);
    }

    /// Forgets the hidden namespaces that do not satisfy `predicate`. Their values must be removed.
    pub(super) fn retain_namespaces(&mut self, predicate: impl Fn(JobId) -> bool) -> Result<()> {
        if self.has_other_nodes { retain_node_maps(&mut self.heap, predicate) } else { Ok(()) }
    }

    pub(crate) fn contains(&self, key: &StoreKey<'_>) -> bool {
        store::find(self.reader(), key).is_some()
    }

    /// Returns the entry of a local rank's `key`, and its offset.
    pub(super) fn find_local(&self, key: &StoreKey<'_>) -> Option<(u64, Entry<'_>)> {
        self.index.find(&self.heap, key)
    }

    #[inline(always)]
    pub(super) fn get_entry(&self, offset: u64) -> Entry<'_> {
        Entry::read_at(self.reader(), offset).expect(IS_MAPPED)
    }

    /// Stores a local rank's entry. Returns its offset, and that of the entry that it replaces, which
    /// stays valid until it is passed to [`retire_entry`](Self::retire_entry).
    pub(super) fn insert_local(&mut self, entry: &Entry<'_>) -> Result<(u64, Option<u64>)> {
        self.index.insert(&mut self.heap, entry)
    }

    pub(super) fn retire_entry(&mut self, offset: u64) {
        retire_entry(&mut self.heap, offset);
    }

    /// Stores an entry that no local rank has committed, unless a later version is stored.
    pub(crate) fn insert(&mut self, entry: &Entry<'_>) -> Result<()> {
        self.index.replace(&mut self.heap, entry)
    }

    /// Stores one of the agent's own values, which ranks decode with [`frame::decode`](wireup_protocol::frame::decode).
    pub(crate) fn insert_encoded(
        &mut self,
        key: StoreKey<'_>,
        value: &impl Serialize,
    ) -> Result<()> {
        let mut encoded = Vec::new();
        encoding::append(value, &mut encoded);
        self.insert(&Entry { key, version: 0, value: Encoded(&encoded) })
    }

    /// Inserts those of another node's `entries` that are newer than the stored ones.
    pub(crate) fn insert_entries(&mut self, mut entries: &[u8]) -> Result<()> {
        while !entries.is_empty() {
            let entry = Entry::parse(entries).ok_or(AgentError::MalformedEntries)?;
            let current = store::find_entry(self.reader(), &entry.key);
            if current.is_none_or(|current| current.version < entry.version) {
                self.insert(&entry)?;
            }
            entries = &entries[entry.size()..];
        }
        self.sweep_if_grown()
    }

    /// Copies the blocks that other nodes have sent inline, and makes them visible to ranks.
    pub(crate) fn insert_blocks(&mut self, blocks: &[Bytes]) -> Result<()> {
        let size_bytes @ 1.. = blocks.iter().map(Bytes::len).sum::<usize>() else { return Ok(()) };
        let start = self.heap.allocate(size_bytes)?;
        let mut end = start;
        for block in blocks {
            self.heap.arena().write(end, block);
            end += block.len() as u64;
        }
        self.index_blocks(ExtentLayout { allocation: (start, size_bytes), received: start..end })
    }

    /// Allocates `size_bytes`, of which this node's block takes the first `local_bytes`. The extent
    /// consists of whole pages, so that its remote key covers nothing else.
    pub fn allocate_extent(
        &mut self,
        local_bytes: usize,
        size_bytes: usize,
    ) -> Result<StoreExtent> {
        /// A longer local block goes in private memory, which is freed after the allgather. For a
        /// shorter one, reusing pages of the store saves more time than it costs memory.
        const MIN_PRIVATE_BYTES: usize = 4 << 20;

        let private_bytes = match local_bytes {
            ..MIN_PRIVATE_BYTES => 0,
            _ => local_bytes - local_bytes % self.heap.page_size(),
        };
        let shared_bytes = (size_bytes - private_bytes).max(MIN_PAGED_BYTES);
        let start = self.heap.allocate(shared_bytes)?;
        let pages = start..start + self.heap.round_up(shared_bytes);
        let region = self.heap.arena().region_with_prefix(private_bytes, pages);
        let to_offset = |position: usize| start + (position - private_bytes) as u64;
        Ok(StoreExtent {
            region: region.map_err(AgentError::StoreAllocation)?,
            layout: ExtentLayout {
                allocation: (start, shared_bytes),
                received: to_offset(local_bytes)..to_offset(size_bytes),
            },
        })
    }

    /// Makes the other nodes' blocks in a filled extent visible to ranks.
    pub(crate) fn publish_extent(&mut self, extent: StoreExtent) -> Result<()> {
        self.index_blocks(extent.layout)
    }

    /// Makes the other nodes' blocks visible in constant time, for an extent that has a block
    /// of `block_bytes` from each of `nodes`. The memory that those blocks replace is not reused
    /// until [`index_block_array`](Self::index_block_array) is called.
    pub fn publish_block_array(
        &mut self,
        extent: StoreExtent,
        block_bytes: usize,
        nodes: Range<u32>,
        local_node: NodeId,
    ) -> Result<()> {
        self.index_block_array()?;
        let start = extent.layout.received.start - block_bytes as u64;
        let offset = self.heap.allocate(size_of::<BlockArray>())?;
        let array = BlockArray::new(start, block_bytes, nodes, local_node);
        self.heap.arena().write(offset, array.encode());
        TaggedOffset::to_block(offset).store(self.heap.root().get_word(RootWord::BlockArray));
        self.unindexed_array = Some((extent.layout, offset));
        Ok(())
    }

    /// Moves the blocks of the block array, if there is one, to the directory.
    pub fn index_block_array(&mut self) -> Result<()> {
        let Some((layout, offset)) = self.unindexed_array.take() else { return Ok(()) };
        self.index_blocks(layout)?;
        TaggedOffset::clear(self.heap.root().get_word(RootWord::BlockArray));
        self.heap.retire((offset, size_of::<BlockArray>()));
        Ok(())
    }

    fn index_blocks(&mut self, ExtentLayout { allocation, received }: ExtentLayout) -> Result<()> {
        self.blocks.publish(&mut self.heap, &mut self.index, allocation, received)?;
        self.sweep_if_grown()
    }

    /// Removes the large entries that a block with other keys, or the index, has replaced. A sweep waits
    /// until the store has doubled, so its cost is small beside that of touching the new pages.
    fn sweep_if_grown(&mut self) -> Result<()> {
        self.swept_bytes = self.swept_bytes.min(self.used_bytes());
        if self.used_bytes() < MIN_SWEPT_STORE_BYTES.max(2 * self.swept_bytes) {
            return Ok(());
        }
        let reader = self.heap.reader().clone();
        let is_needed = |entry: &Entry<'_>| {
            entry.size() < MIN_SWEPT_ENTRY_BYTES
                || store::find_entry(&reader, &entry.key)
                    .is_none_or(|current| current.version <= entry.version)
        };
        // A search in progress may have missed the newer entry, and not yet reached the replaced one.
        self.heap.root().generation().advance();
        self.blocks.retain(&mut self.heap, &mut self.index, MIN_SWEPT_ENTRY_BYTES, is_needed)?;
        if self.index.list_entries(&self.heap).any(|entry| !is_needed(&entry)) {
            self.index.retain(&mut self.heap, is_needed)?;
        }
        self.swept_bytes = self.used_bytes();
        Ok(())
    }

    /// Frees an extent that was not filled.
    pub(crate) fn free_extent(&mut self, extent: StoreExtent) {
        self.heap.free(extent.layout.allocation);
    }

    /// Removes the entries that do not satisfy `predicate`. No commit log may refer to them.
    pub(super) fn retain(&mut self, predicate: impl Fn(&Entry<'_>) -> bool) -> Result<()> {
        // A search in progress may have started before the entries were hidden.
        self.heap.root().generation().advance();
        self.blocks.retain(&mut self.heap, &mut self.index, 0, &predicate)?;
        self.index.retain(&mut self.heap, predicate)
    }

    /// Starts to reclaim memory, if enough is retired for the cost of reading the pins of
    /// `reader_count` ranks. The caller then collects those pins for `finish_reclaim`.
    #[inline]
    pub fn try_begin_reclaim(&mut self, reader_count: usize) -> bool {
        let pin_count = reader_count + self.last_pin_count;
        let is_due =
            self.heap.has_retired(MIN_RECLAIMED_PAGES + pin_count / PINS_PER_RECLAIMED_PAGE);
        if is_due {
            self.heap.begin_reclaim();
        }
        is_due
    }

    /// Reuses the retired memory that holds none of the offsets in `pins`.
    pub fn finish_reclaim(&mut self, mut pins: Vec<u64>) {
        pins.sort_unstable();
        self.last_pin_count = pins.len();
        self.heap.finish_reclaim(&pins);
    }
}
