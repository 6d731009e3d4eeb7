//! The layout of a node's store, which holds the values that ranks have committed and the
//! information that the host has registered about their jobs.
//!
//! Ranks map the store read-only, so a Get is a search with no message or lock. An [`Entry`] is either
//! in the node's index, or in a [`Block`] that another node has sent with an index of its own. Of all
//! entries with one key, the one with the highest version is current. Offsets are in bytes from the
//! start of the store. The agent reuses memory by the protocol of [`wireup_shm::PinTable`].
//!
//! # Root
//!
//! The store begins with [`ROOT_WORDS`] 64-bit words, which [`RootWord`] lists. A word that points to
//! a table is a [`TaggedOffset`] with the base-2 logarithm of the table's word count. The root and the
//! tables are in the node's byte order. To enlarge a table, the agent builds a new one and then
//! replaces its word in the root.
//!
//! # Index
//!
//! The index is an open-addressed table of 64-bit slots with linear probing. A search starts at
//! [`StoreKey::hash`] modulo the slot count. A slot is zero if it is empty. Otherwise it is a
//! [`TaggedOffset`] with the offset of an entry and the top 16 bits of the hash of the entry's key.
//!
//! # Block directory
//!
//! A search finds a rank's node in the [`NodeMaps`]. The block directory has [`BLOCKS_PER_NODE`] words for
//! each node, each of which is zero or the offset of a block. The blocks of the latest collective may
//! instead be described by a [`BlockArray`], to which the root points.
//!
//! # Entry
//!
//! Entries are little-endian, and have no padding or alignment. Nodes send each other sequences of
//! entries in this same format.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | The owner's job ID |
//! | 4 | The owner's rank |
//! | 8 | The context |
//! | 8 | The version |
//! | 4 | `value_len` |
//! | 2 | `key_len` |
//! | `key_len` | The key |
//! | `value_len` | The [`Encoded`] value |

mod block;
mod block_array;
mod lookup;
mod node_maps;

use std::sync::atomic::{AtomicU64, Ordering, fence};

pub use block::{Block, BlockHeader};
pub use block_array::BlockArray;
pub use lookup::{Root, find, find_candidate_owner, find_entry, probe, read, read_copy};
pub use node_maps::{NodeMap, NodeMaps};
use wireup_shm::ArenaReader;
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U16, U32, U64},
};

use wireup_types::{Encoded, JobId, ProcId, Rank};

/// The key under which a job's wildcard rank holds the number of CPUs to which the host has bound
/// the job's ranks.
pub const BOUND_CPUS_KEY: &str = "wireup.cpus";
/// The context under which the owner's node stores values of scope `PMIX_REMOTE`. A group exchanges
/// such values among all its members, including those on the owner's node, so a Get that names a
/// group also searches this context.
pub const REMOTE_CONTEXT: u64 = u64::MAX;
/// The number of 64-bit words in the root.
pub const ROOT_WORDS: usize = 32;
/// The most blocks of one node in the directory. A search reads those, and one of a [`BlockArray`].
pub const BLOCKS_PER_NODE: usize = 3;

/// The index of a word in the root.
#[derive(Clone, Copy, Debug)]
pub enum RootWord {
    /// Holds [`VERSION`](crate::VERSION).
    Version,
    /// Points to the index.
    Index,
    /// Points to the table of node maps. It is zero in a job of one node.
    NodeMaps,
    /// Points to the block directory.
    BlockDirectory,
    /// Holds the [`Generation`](wireup_shm::Generation).
    Generation,
    /// Is zero, or the offset of the [`BlockArray`] whose blocks are not yet in the block directory.
    BlockArray,
    /// Holds the [agent sleep flag](get_agent_sleep_flag), on its own cache line.
    AgentSleepFlag = 16,
}

/// The full key of a stored value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoreKey<'a> {
    /// The process that put the value.
    pub owner: ProcId,
    /// The context ID of the group that qualifies the value, [`REMOTE_CONTEXT`], or zero.
    pub context: u64,
    /// The PMIx key, of at most [`MAX_KEY_LEN`](wireup_types::MAX_KEY_LEN) bytes.
    pub name: &'a [u8],
}

impl<'a> StoreKey<'a> {
    /// The key of the node's topology, which is stored when a rank first requests it.
    pub const TOPOLOGY: Self = Self::for_agent(0, b"topology");
    /// The key of the host names of all nodes.
    pub const HOSTNAMES: Self = Self::for_agent(0, b"hostnames");
    /// The key of the IDs of the namespaces that have not ended.
    pub const RUNNING_JOBS: Self = Self::for_agent(0, b"running");

    /// Creates the key of a namespace's [`JobInfo`](wireup_types::JobInfo). Its `hostnames` are
    /// empty, because all namespaces share the list under [`HOSTNAMES`](Self::HOSTNAMES).
    pub const fn for_job_info(job: JobId) -> Self {
        Self::for_agent(job.0 as u64, b"job")
    }

    /// Creates the key of the [`JobId`] of `namespace`.
    pub const fn for_job_id(namespace: &'a str) -> Self {
        // The context is above every job ID, so no name collides with another of the agent's keys.
        Self::for_agent(1 << u32::BITS, namespace.as_bytes())
    }

    /// The agent's own entries belong to no namespace, so they outlive all namespaces, and no Get
    /// can name them.
    const fn for_agent(context: u64, name: &'a [u8]) -> Self {
        Self { owner: ProcId { job: JobId(i32::MAX as u32), rank: Rank::WILDCARD }, context, name }
    }

    /// Creates a key with no context.
    #[inline]
    pub fn new(owner: ProcId, key: &'a str) -> Self {
        Self { owner, context: 0, name: key.as_bytes() }
    }

    /// Returns the hash that selects the first index slot to probe.
    #[inline]
    pub fn hash(&self) -> u64 {
        let seed = self.pack_owner() ^ self.context.rotate_left(24);
        xxhash_rust::xxh3::xxh3_64_with_seed(self.name, seed)
    }

    #[inline]
    fn pack_owner(&self) -> u64 {
        u64::from(self.owner.job.0) << 32 | u64::from(self.owner.rank.0)
    }
}

/// A stored value with its key and version.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// The value's key.
    pub key: StoreKey<'a>,
    /// The sequence number of the owner's Put, counted from one. Among entries with equal keys, the
    /// one with the highest version is current, regardless of the order of arrival.
    pub version: u64,
    /// The value.
    pub value: Encoded<'a>,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct EntryHeader {
    job: U32,
    rank: U32,
    context: U64,
    version: U64,
    value_len: U32,
    key_len: U16,
}

impl EntryHeader {
    #[inline]
    fn body_len(&self) -> usize {
        usize::from(self.key_len.get()) + self.value_len.get() as usize
    }

    #[inline]
    fn with_body<'a>(&self, body: &'a [u8]) -> Entry<'a> {
        let (name, value) = body.split_at(self.key_len.get().into());
        let owner = ProcId { job: JobId(self.job.get()), rank: Rank(self.rank.get()) };
        let key = StoreKey { owner, context: self.context.get(), name };
        Entry { key, version: self.version.get(), value: Encoded(value) }
    }
}

impl<'a> Entry<'a> {
    /// Parses the entry at the start of `bytes`. Returns `None` if the entry is truncated.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = EntryHeader::read_from_prefix(bytes).ok()?;
        Some(header.with_body(rest.get(..header.body_len())?))
    }

    /// Returns the entry at `offset` in `store`, or `None` if it is out of bounds.
    #[inline(always)]
    pub fn read_at(store: &'a ArenaReader, offset: u64) -> Option<Self> {
        let header =
            EntryHeader::read_from_bytes(store.bytes(offset, size_of::<EntryHeader>())?).ok()?;
        Some(
            header.with_body(
                store.bytes(offset + size_of::<EntryHeader>() as u64, header.body_len())?,
            ),
        )
    }

    /// Returns the namespace whose ID or description this entry holds, if it is such an entry.
    pub fn find_described_job(&self) -> Option<JobId> {
        let job = JobId(self.key.context as u32);
        if self.key == StoreKey::for_job_info(job) {
            return Some(job);
        }
        let is_job_id = self.key == StoreKey { name: self.key.name, ..StoreKey::for_job_id("") };
        is_job_id.then(|| crate::frame::decode(self.value.0).ok())?
    }

    /// Returns the size of the encoded entry in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        size_of::<EntryHeader>() + self.key.name.len() + self.value.0.len()
    }

    /// Passes the header, the key and the value to `sink`, in that order.
    #[inline(always)]
    pub fn write(&self, mut sink: impl FnMut(&[u8])) {
        let header = EntryHeader {
            job: self.key.owner.job.0.into(),
            rank: self.key.owner.rank.0.into(),
            context: self.key.context.into(),
            version: self.version.into(),
            value_len: (self.value.0.len() as u32).into(),
            key_len: (self.key.name.len() as u16).into(),
        };
        sink(header.as_bytes());
        sink(self.key.name);
        sink(self.value.0);
    }
}

/// A 64-bit word with a store offset in its low 48 bits and a tag in its high 16 bits. Zero
/// represents no offset.
///
/// In an index slot, the tag is part of the key's hash, so a search skips most non-matching entries
/// without reading them. In the root, the tag is the base-2 logarithm of a table's word count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaggedOffset(u64);

impl TaggedOffset {
    const OFFSET_BITS: u32 = 48;

    /// Creates the index slot for the entry at `offset`, whose key has `hash`.
    #[inline]
    pub fn to_entry(offset: u64, hash: u64) -> Self {
        Self(hash >> Self::OFFSET_BITS << Self::OFFSET_BITS | offset)
    }

    /// Creates the root word for the table at `offset`. `word_count` must be a power of two.
    pub fn to_table(offset: u64, word_count: usize) -> Self {
        Self(u64::from(word_count.ilog2()) << Self::OFFSET_BITS | offset)
    }

    /// Creates the word that points to the block or the block array at `offset`.
    #[inline]
    pub fn to_block(offset: u64) -> Self {
        Self(offset)
    }

    /// Loads `word` with acquire ordering. A read-only mapping permits only relaxed atomic loads,
    /// so a separate fence provides the ordering.
    #[inline]
    pub fn load(word: &AtomicU64) -> Option<Self> {
        let value = word.load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        (value != 0).then_some(Self(value))
    }

    /// Stores the offset in `word` with release ordering, which publishes the data at the offset.
    #[inline]
    pub fn store(self, word: &AtomicU64) {
        word.store(self.0, Ordering::Release);
    }

    /// Stores zero in `word`, with release ordering.
    pub fn clear(word: &AtomicU64) {
        Self(0).store(word);
    }

    #[inline]
    fn tag(self) -> u32 {
        (self.0 >> Self::OFFSET_BITS) as u32
    }

    /// Returns the offset without the tag.
    #[inline]
    pub fn offset(self) -> u64 {
        self.0 & ((1 << Self::OFFSET_BITS) - 1)
    }
}

/// Returns the flag that is non-zero while the agent sleeps. A rank that sends a request while the
/// flag is set must ring the agent's doorbell. The flag is in the read-only store so that a faulty
/// rank cannot clear it and suppress other ranks' wake-ups.
#[inline]
pub fn get_agent_sleep_flag(store: &ArenaReader) -> &AtomicU64 {
    Root::of(store).get_word(RootWord::AgentSleepFlag)
}
