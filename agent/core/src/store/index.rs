//! The entries that are stored one by one, and their hash index.

use std::sync::atomic::AtomicU64;

use wireup_protocol::store::{self, Entry, RootWord, StoreKey, TaggedOffset};

use super::{IS_MAPPED, heap::Heap};
use crate::error::Result;

const INITIAL_SLOT_COUNT: usize = 1024;

#[derive(Debug)]
pub(super) struct Index {
    offset: u64,
    slot_count: usize,
    used_slots: usize,
}

impl Index {
    pub fn new(heap: &mut Heap) -> Result<Self> {
        let index = Self::allocate(heap, INITIAL_SLOT_COUNT)?;
        index.publish(heap);
        Ok(index)
    }

    fn allocate(heap: &mut Heap, slot_count: usize) -> Result<Self> {
        Ok(Self { offset: heap.allocate_table(slot_count)?, slot_count, used_slots: 0 })
    }

    fn publish(&self, heap: &Heap) {
        TaggedOffset::to_table(self.offset, self.slot_count)
            .store(heap.root().get_word(RootWord::Index));
    }

    fn probe<'a>(
        &self,
        heap: &'a Heap,
        key: &StoreKey<'_>,
        hash: u64,
    ) -> (&'a AtomicU64, Option<(u64, Entry<'a>)>) {
        let slots = heap.get_table(self.offset, self.slot_count);
        store::probe(heap.reader(), slots, key, hash).expect(IS_MAPPED)
    }

    /// Returns the entry of `key` and its offset.
    pub fn find<'a>(&self, heap: &'a Heap, key: &StoreKey<'_>) -> Option<(u64, Entry<'a>)> {
        self.probe(heap, key, key.hash()).1
    }

    pub fn list_entries<'a>(&self, heap: &'a Heap) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        let slots =
            heap.get_table(self.offset, self.slot_count).iter().filter_map(TaggedOffset::load);
        slots.map(|slot| Entry::read_at(heap.reader(), slot.offset()).expect(IS_MAPPED))
    }

    /// Stores a copy of `entry`. Returns its offset, and that of the entry that it replaces, which
    /// the caller must retire.
    pub fn insert(&mut self, heap: &mut Heap, entry: &Entry<'_>) -> Result<(u64, Option<u64>)> {
        let offset = heap.allocate(entry.size())?;
        let mut end = offset;
        entry.write(|bytes| {
            heap.arena().write(end, bytes);
            end += bytes.len() as u64;
        });
        let replaced_offset = self.link(heap, &entry.key, offset);
        if self.used_slots > self.slot_count / 2 {
            self.rebuild(heap, self.slot_count * 4, |_| true)?;
        }
        Ok((offset, replaced_offset))
    }

    /// Like [`insert`](Self::insert), unless the index has a later version. Retires the replaced entry.
    pub fn replace(&mut self, heap: &mut Heap, entry: &Entry<'_>) -> Result<()> {
        if self.find(heap, &entry.key).is_none_or(|(_, current)| current.version <= entry.version)
            && let (_, Some(replaced_offset)) = self.insert(heap, entry)?
        {
            retire_entry(heap, replaced_offset);
        }
        Ok(())
    }

    fn link(&mut self, heap: &Heap, key: &StoreKey<'_>, offset: u64) -> Option<u64> {
        let hash = key.hash();
        let (slot, current) = self.probe(heap, key, hash);
        TaggedOffset::to_entry(offset, hash).store(slot);
        self.used_slots += usize::from(current.is_none());
        current.map(|(offset, _)| offset)
    }

    /// Retires the entries that do not satisfy `predicate`.
    pub fn retain(
        &mut self,
        heap: &mut Heap,
        predicate: impl Fn(&Entry<'_>) -> bool,
    ) -> Result<()> {
        self.rebuild(heap, self.slot_count, predicate)
    }

    /// A reader may finish its search in the old index, which lacks only later entries.
    fn rebuild(
        &mut self,
        heap: &mut Heap,
        slot_count: usize,
        must_keep: impl Fn(&Entry<'_>) -> bool,
    ) -> Result<()> {
        let old = std::mem::replace(self, Self::allocate(heap, slot_count)?);
        let reader = heap.reader().clone();
        let old_slots = reader.words(old.offset, old.slot_count).expect(IS_MAPPED);
        for offset in old_slots.iter().filter_map(TaggedOffset::load).map(TaggedOffset::offset) {
            let entry = Entry::read_at(&reader, offset).expect(IS_MAPPED);
            match must_keep(&entry) {
                true => _ = self.link(heap, &entry.key, offset),
                false => retire_entry(heap, offset),
            }
        }
        self.publish(heap);
        heap.retire((old.offset, size_of_val(old_slots)));
        Ok(())
    }
}

pub(super) fn retire_entry(heap: &mut Heap, offset: u64) {
    let size_bytes = Entry::read_at(heap.reader(), offset).expect(IS_MAPPED).size();
    heap.retire((offset, size_bytes));
}
