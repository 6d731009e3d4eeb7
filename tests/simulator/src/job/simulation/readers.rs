//! Readers of a node's store that are stopped in the middle of a Get.

use std::collections::VecDeque;

use wireup_protocol::store::{Entry, Root, RootWord, TaggedOffset};
use wireup_shm::ArenaReader;

/// When more readers are stopped, the oldest but one continues. The oldest is never resumed.
const MAX_STOPPED_READERS: usize = 4;

/// The offset that each reader has pinned, and the bytes that were there.
#[derive(Default)]
pub(super) struct StoppedReaders(VecDeque<(u64, Vec<u8>)>);

impl StoppedReaders {
    /// Stops one more reader, in the block or entry of `store` that `choice` selects.
    pub fn stop_reader(&mut self, store: &ArenaReader, choice: usize) {
        let root = Root::of(store);
        let slots = root.get_table(RootWord::Index).unwrap_or_default();
        let entries = slots.iter().filter_map(TaggedOffset::load).filter_map(|target| {
            let entry = Entry::read_at(store, target.offset()).filter(|entry| entry.version > 0)?;
            Some((target.offset(), store.bytes(target.offset(), entry.size())?))
        });
        let blocks = root.list_blocks().map(|block| (block.offset, block.bytes));
        let objects: Vec<_> = blocks.chain(entries).collect();
        if let Some(&(offset, bytes)) = objects.get(choice % objects.len().max(1)) {
            self.0.push_back((offset, bytes.to_vec()));
        }
        if self.0.len() > MAX_STOPPED_READERS {
            self.0.remove(1);
        }
    }

    /// Returns the pinned offsets, or an error if the memory of one has been reused.
    pub fn collect_pins(&self, store: &ArenaReader) -> Result<Vec<u64>, String> {
        for (offset, bytes) in &self.0 {
            let is_intact = store.bytes(*offset, bytes.len()) == Some(bytes);
            require!(is_intact, "the store has reused pinned offset {offset}");
        }
        Ok(self.0.iter().map(|&(offset, _)| offset).collect())
    }
}
