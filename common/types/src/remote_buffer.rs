//! Handles for memory that a peer node may write.

use serde::{Deserialize, Serialize};

/// Identifies a registered buffer on the node that registered it. IDs increase with each registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RegionId(pub u32);

/// Authorizes one peer to write one registered buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteBuffer {
    /// The buffer's ID on the node that registered it.
    pub id: RegionId,
    /// The buffer's size in bytes.
    pub len: usize,
    /// Present if the buffer is registered with a verbs device.
    pub remote: Option<RemoteKeys>,
}

/// The maximum number of verbs ports that a node uses.
pub const MAX_RAILS: usize = 8;

/// The address of a buffer, and its remote key on each port with which it is registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteKeys {
    address: u64,
    /// Bit `i` is set if `keys[i]` is valid.
    slot_mask: u8,
    keys: [u32; MAX_RAILS],
}

impl RemoteKeys {
    /// Describes the buffer at `address`, with no key yet.
    pub fn new(address: u64) -> Self {
        Self { address, slot_mask: 0, keys: [0; MAX_RAILS] }
    }

    /// Sets the key for the port in `slot`.
    pub fn set_key(&mut self, slot: usize, key: u32) {
        self.keys[slot] = key;
        self.slot_mask |= 1 << slot;
    }

    /// Returns the number of ports with which the buffer is registered.
    pub fn count_keys(self) -> u32 {
        self.slot_mask.count_ones()
    }

    /// Returns the buffer as it is reached through the port in `slot`.
    pub fn get(self, slot: usize) -> Option<RemoteMemory> {
        let Self { address, slot_mask, keys } = self;
        (slot_mask >> slot & 1 == 1).then_some(RemoteMemory { address, key: keys[slot] })
    }

    /// Returns the same buffer, starting `offset` bytes further.
    pub fn with_offset(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

/// The address and remote key with which an RDMA write reaches a memory region on another node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteMemory {
    /// The virtual address of the first byte.
    pub address: u64,
    /// The memory region's `rkey`.
    pub key: u32,
}

impl RemoteMemory {
    /// Returns the same memory region, starting `offset` bytes further.
    pub fn with_offset(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}
