//! The entries that one collective sends.

use std::mem;

use wireup_protocol::store::{Block, Entry};
use wireup_shm::Region;
use wireup_types::NodeId;

use super::writer::Store;

/// A block's index has 32-bit offsets, so entries beyond this size start another block.
const MAX_BLOCK_ENTRY_BYTES: usize = 1 << 30;

/// Refers to entries of commit logs, so that they are copied only once, into the memory from which
/// they are sent. Its [`offsets`](Self::offsets) must stay pinned until then.
#[derive(Debug, Default)]
pub(crate) struct Selection {
    offsets: Vec<u64>,
    /// The number and the total size of the entries of each block.
    blocks: Vec<(usize, usize)>,
}

impl Selection {
    pub(super) fn reserve(&mut self, entry_count: usize) {
        self.offsets.reserve(entry_count);
    }

    #[inline]
    pub(super) fn add(&mut self, offset: u64, size_bytes: usize) {
        self.offsets.push(offset);
        match self.blocks.last_mut() {
            Some((count, bytes @ ..MAX_BLOCK_ENTRY_BYTES)) => {
                (*count, *bytes) = (*count + 1, *bytes + size_bytes)
            }
            _ => self.blocks.push((1, size_bytes)),
        }
    }

    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }

    /// Returns the size of the encoded blocks.
    pub fn size_bytes(&self) -> usize {
        self.blocks.iter().map(|&(count, bytes)| Block::compute_size(count, bytes)).sum()
    }

    pub fn encode(&self, store: &Store, node: NodeId) -> Vec<u8> {
        let mut buffer = vec![0; self.size_bytes()];
        self.write(store, node, 0, |offset, bytes| {
            buffer[offset..][..bytes.len()].copy_from_slice(bytes)
        });
        buffer
    }

    /// Encodes the blocks in the first `size_bytes` of `region`, padding them to that size.
    pub fn encode_into(&self, store: &Store, node: NodeId, region: &Region, size_bytes: usize) {
        let padding_bytes = size_bytes - self.size_bytes();
        self.write(store, node, padding_bytes, |offset, bytes| region.write(offset, bytes));
    }

    fn write(
        &self,
        store: &Store,
        node: NodeId,
        mut padding_bytes: usize,
        mut write: impl FnMut(usize, &[u8]),
    ) {
        let (mut offsets, mut start) = (self.offsets.iter(), 0);
        for &(count, entry_bytes) in &self.blocks {
            let size_bytes =
                Block::compute_size(count, entry_bytes) + mem::take(&mut padding_bytes);
            let entries = offsets.by_ref().take(count).map(|&offset| export_entry(store, offset));
            Block::write(node, size_bytes, entries, |offset, bytes| write(start + offset, bytes));
            start += size_bytes;
        }
    }
}

/// Returns a local rank's entry in the form that other nodes store.
#[inline(always)]
pub(super) fn export_entry(store: &Store, offset: u64) -> Entry<'_> {
    let mut entry = store.get_entry(offset);
    entry.key.context = 0;
    entry
}
