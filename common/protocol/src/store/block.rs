//! A block: the entries that one node sends in one collective, with their own hash index.
//!
//! A block is little-endian and has no alignment or absolute offset, so the receiver uses it
//! wherever the network has put it.
//!
//! | Bytes | Field |
//! |---|---|
//! | 32 | The [`BlockHeader`] |
//! | 4 for each slot | The index |
//! | Variable | The [entries](Entry), whose keys are distinct |
//! | The remainder | Zeros, if the block is padded to the size of other nodes' blocks |
//!
//! The index is an open-addressed table with linear probing, and has one and a half slots for each
//! entry, plus one. A search starts at the high half of [`StoreKey::hash`], scaled to the slot count.
//! A slot is zero if it is empty. Otherwise it holds the entry's offset in the block, in as many bits
//! as the block's size has, below the low bits of the hash.

use wireup_shm::ArenaReader;
use wireup_types::NodeId;
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U32, U64},
};

use super::{Entry, StoreKey};

const HEADER_BYTES: usize = size_of::<BlockHeader>();
const SLOT_BYTES: usize = size_of::<U32>();

/// The start of a block.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct BlockHeader {
    node: U32,
    entry_count: U32,
    size_bytes: U64,
    /// A sum of the hashes of all keys.
    key_digest: U64,
    version_sum: U64,
}

impl BlockHeader {
    /// Returns the node whose ranks own the entries.
    #[inline]
    pub fn node(&self) -> NodeId {
        NodeId(self.node.get())
    }

    /// Returns the number of entries.
    #[inline]
    pub fn entry_count(&self) -> usize {
        self.entry_count.get() as usize
    }

    /// Returns the size of the whole block.
    #[inline]
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes.get()
    }

    /// Returns the sum of the entries' versions. A node sends only current entries, so of two blocks
    /// with the [same keys](Self::has_same_keys), the one with the greater sum replaces the other.
    #[inline]
    pub fn version_sum(&self) -> u64 {
        self.version_sum.get()
    }

    /// Returns whether both blocks have the same set of keys.
    #[inline]
    pub fn has_same_keys(&self, other: &Self) -> bool {
        (self.entry_count, self.key_digest) == (other.entry_count, other.key_digest)
    }
}

#[inline]
fn count_slots(entry_count: usize) -> usize {
    entry_count + entry_count / 2 + 1
}

/// Returns the index of the first slot to probe, and the bits of a slot above its offset.
#[inline]
fn split_hash(hash: u64, slot_count: usize, offset_bits: u32) -> (usize, u32) {
    ((((hash >> 32) * slot_count as u64) >> 32) as usize, (hash as u32).unbounded_shl(offset_bits))
}

/// A block in the store.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// A copy of the header.
    pub header: BlockHeader,
    /// The block's offset in the store.
    pub offset: u64,
    /// The whole block.
    pub bytes: &'a [u8],
}

impl<'a> Block<'a> {
    /// Returns the size of a block whose `entry_count` entries have `entry_bytes` in total.
    #[inline]
    pub fn compute_size(entry_count: usize, entry_bytes: usize) -> usize {
        HEADER_BYTES + SLOT_BYTES * count_slots(entry_count) + entry_bytes
    }

    /// Passes each piece of a block to `write`, with its offset in the block. `size_bytes` must be
    /// at least the result of [`compute_size`](Self::compute_size), and below 4 GiB.
    pub fn write<'entry>(
        node: NodeId,
        size_bytes: usize,
        entries: impl ExactSizeIterator<Item = Entry<'entry>>,
        mut write: impl FnMut(usize, &[u8]),
    ) {
        /// Slots are filled in batches, so that their cache misses overlap.
        const BATCH_LEN: usize = 64;

        let (entry_count, offset_bits) = (entries.len(), (size_bytes as u32).bit_width());
        let mut slots = vec![0u32; count_slots(entry_count)];
        let (mut key_digest, mut version_sum, mut batch) = (0u64, 0u64, [(0, 0); BATCH_LEN]);
        let mut offset = Self::compute_size(entry_count, 0);
        for (number, entry) in entries.enumerate() {
            let hash = entry.key.hash();
            // The factor separates short keys of different owners whose hashes are equal.
            key_digest =
                key_digest.wrapping_add(hash.wrapping_mul(entry.key.pack_owner() << 1 | 1));
            version_sum = version_sum.wrapping_add(entry.version);
            let (index, tag) = split_hash(hash, slots.len(), offset_bits);
            batch[number % BATCH_LEN] = (index, tag | offset as u32);
            entry.write(|bytes| {
                write(offset, bytes);
                offset += bytes.len();
            });
            if (number + 1) % BATCH_LEN == 0 || number + 1 == entry_count {
                fill_slots(&mut slots, &batch[..=number % BATCH_LEN]);
            }
        }
        let padding_bytes =
            size_bytes.checked_sub(offset).expect("the entries fit in `size_bytes`");
        write(offset, &vec![0; padding_bytes]);
        let header = BlockHeader {
            node: node.0.into(),
            entry_count: (entry_count as u32).into(),
            size_bytes: (size_bytes as u64).into(),
            key_digest: key_digest.into(),
            version_sum: version_sum.into(),
        };
        write(0, header.as_bytes());
        write(HEADER_BYTES, slots.as_bytes());
    }

    /// Returns the block at `offset` in `store`, or `None` if it is malformed or out of bounds.
    #[inline(always)]
    pub fn read_at(store: &'a ArenaReader, offset: u64) -> Option<Self> {
        let header = BlockHeader::read_from_bytes(store.bytes(offset, HEADER_BYTES)?).ok()?;
        let bytes = store.bytes(offset, u32::try_from(header.size_bytes()).ok()? as usize)?;
        Self::from_parts(header, offset, bytes)
    }

    /// Like [`read_at`](Self::read_at), for the block at the start of `bytes`, which lie at `offset`.
    #[inline(always)]
    pub fn parse(offset: u64, bytes: &'a [u8]) -> Option<Self> {
        let (header, _) = BlockHeader::read_from_prefix(bytes).ok()?;
        Self::from_parts(
            header,
            offset,
            bytes.get(..u32::try_from(header.size_bytes()).ok()? as usize)?,
        )
    }

    #[inline(always)]
    fn from_parts(header: BlockHeader, offset: u64, bytes: &'a [u8]) -> Option<Self> {
        let is_valid = Self::compute_size(header.entry_count(), 0) <= bytes.len();
        is_valid.then_some(Self { header, offset, bytes })
    }

    /// Returns the block's offset and size.
    #[inline]
    pub fn get_span(&self) -> (u64, usize) {
        (self.offset, self.bytes.len())
    }

    /// Returns the entry of `key`, whose hash is `hash`.
    #[inline(always)]
    pub fn find(&self, key: &StoreKey<'_>, hash: u64) -> Option<Entry<'a>> {
        let slot_count = count_slots(self.header.entry_count());
        let slots = &self.bytes[HEADER_BYTES..].as_chunks::<SLOT_BYTES>().0[..slot_count];
        let offset_bits = (self.bytes.len() as u32).bit_width();
        let (mut index, tag) = split_hash(hash, slot_count, offset_bits);
        for _ in 0..slot_count {
            let slot = u32::from_le_bytes(*slots.get(index)?);
            if slot == 0 {
                break;
            }
            // The tags are equal if no bit above the offset remains.
            if (slot ^ tag).unbounded_shr(offset_bits) == 0 {
                let entry = Entry::parse(self.bytes.get((slot ^ tag) as usize..)?)?;
                if entry.key == *key {
                    return Some(entry);
                }
            }
            index = if index + 1 == slot_count { 0 } else { index + 1 };
        }
        None
    }

    /// Returns the entries, up to the first that is malformed.
    pub fn list_entries(&self) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        let mut rest = &self.bytes[Self::compute_size(self.header.entry_count(), 0)..];
        let parse_next = move || Entry::parse(rest).inspect(|entry| rest = &rest[entry.size()..]);
        std::iter::from_fn(parse_next).take(self.header.entry_count())
    }
}

/// Stores each value of `batch` in the first empty slot from its index on.
fn fill_slots(slots: &mut [u32], batch: &[(usize, u32)]) {
    std::hint::black_box(batch.iter().fold(0, |bits, &(index, _)| bits | slots[index]));
    for &(mut index, value) in batch {
        while slots[index] != 0 {
            index = if index + 1 == slots.len() { 0 } else { index + 1 };
        }
        slots[index] = value.to_le();
    }
}
