//! The layouts of the shared-memory segments that ranks can write.
//!
//! Each segment is a zero-initialized `memfd` that holds one `repr(C)` structure in the node's byte
//! order. A node has one [`NodeSegment`], and one [`ClientSegment`] for each connected rank. A
//! faulty rank can write any value to either segment, so every bit pattern is valid and the agent
//! validates what it reads. The third segment, which ranks map read-only, is the
//! [store](crate::store).

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use wireup_shm::{EventCount, PinTable, Pipe, ReadySet, ShmBarrier, WaiterSet};
use zerocopy::FromBytes;

use crate::collective::Digest;

/// The agent always polls the pipes of the clients with an index below this. Each other client adds
/// itself to [`NodeSegment::ready_clients`], so that a request does not cost a scan of all clients.
pub const POLLED_CLIENT_COUNT: usize = 32;

/// The segment that the agent shares with all the ranks of its node.
#[derive(Debug, FromBytes)]
#[repr(C)]
pub struct NodeSegment {
    /// The futex on which ranks sleep.
    pub event_count: EventCount,
    /// The number of groups that ranks have constructed through a shared-memory barrier.
    pub group_serial: CachePadded<AtomicU64>,
    /// The clients that have written to their request pipe.
    pub ready_clients: ReadySet,
    barriers: [ShmBarrier; 512],
}

impl NodeSegment {
    /// Returns the shared-memory barrier for the node-local collective with `digest`, and the tag
    /// that distinguishes that collective from others that hash to the same barrier.
    pub fn select_barrier(&self, digest: Digest) -> (&ShmBarrier, u64) {
        (&self.barriers[digest.0 as usize % self.barriers.len()], (digest.0 >> 64) as u64)
    }
}

/// The segment that the agent shares with one rank.
#[derive(Debug, FromBytes)]
#[repr(C)]
pub struct ClientSegment {
    /// The state that the agent and the rank share without messages.
    pub flags: CachePadded<ClientFlags>,
    /// The offsets in the store that the rank is reading.
    pub pins: CachePadded<PinTable>,
    /// Carries [`AgentMessage`](crate::client::AgentMessage)s in [frames](crate::frame).
    pub messages: Pipe<1024>,
    /// Carries [`ClientRequest`](crate::client::ClientRequest)s in [frames](crate::frame).
    pub requests: Pipe<4096>,
}

/// The flags and counters of a [`ClientSegment`].
#[derive(Debug, FromBytes)]
#[repr(C)]
pub struct ClientFlags {
    /// The number of node-local collectives that are waiting for the rank at the agent. While it is
    /// non-zero, the rank does not use the shared-memory barriers, because the other members may
    /// have fallen back to the agent.
    pub agent_collectives: AtomicU32,
    /// Non-zero while the agent has queued messages that did not fit in the pipe.
    pub backlog: AtomicU32,
    /// The number of the rank's commits that the agent has applied to the store.
    pub stored_commits: AtomicU64,
    /// Incremented at each update that concerns the rank's threads, so that a waiting thread polls
    /// a single word.
    update_count: AtomicU32,
    /// The threads to wake at every update.
    pub update_waiters: WaiterSet,
    /// The threads to wake at an update that the rank did not request, such as an event.
    pub event_waiters: WaiterSet,
}

impl ClientFlags {
    /// Returns the number of updates so far. Read it before checking for updates, so that a
    /// concurrent update is not missed.
    #[inline]
    pub fn update_count(&self) -> u32 {
        self.update_count.load(Ordering::Acquire)
    }

    /// Increments the update count, and takes the set of waiters that the caller must wake.
    pub fn publish_update(&self) -> u32 {
        self.update_count.fetch_add(1, Ordering::Release);
        self.update_waiters.take()
    }
}

/// Aligns and pads a value so that it shares no cache line with another value.
#[derive(Debug, FromBytes)]
#[repr(C, align(128))]
pub struct CachePadded<T>(T);

impl<T> std::ops::Deref for CachePadded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
