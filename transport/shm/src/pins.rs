//! Lets one writer reuse memory that readers in other processes access without a lock.
//!
//! A reader notes the [`Generation`], searches for an object, and pins the object's offset in its
//! [`PinTable`], as with hazard pointers. If the generation is then unchanged, the search has read
//! no reused memory, and the object stays intact until the pin is dropped. Otherwise the reader
//! starts again.
//!
//! The writer unlinks objects, advances the generation, collects all pins, and reuses the unlinked
//! objects that hold no pinned offset. It never waits, and a stopped reader retains only the objects
//! that it has pinned.

use super::sync::{AtomicU64, Ordering, fence};

#[cfg(not(loom))]
const SLOT_COUNT: usize = 15;
#[cfg(loom)]
const SLOT_COUNT: usize = 1;

/// A counter that only the writer can store to. A read-only mapping permits only relaxed loads, so
/// fences provide the ordering.
#[derive(Clone, Copy, Debug)]
pub struct Generation<'a>(pub &'a AtomicU64);

impl Generation<'_> {
    /// Starts a read, and returns the value for [`is_current`](Self::is_current).
    #[inline]
    pub fn begin_read(self) -> u64 {
        let generation = self.0.load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        generation
    }

    /// Returns whether all that the caller has read since `begin_read` returned `generation` is valid.
    #[inline]
    pub fn is_current(self, generation: u64) -> bool {
        fence(Ordering::Acquire);
        self.0.load(Ordering::Relaxed) == generation
    }

    /// Invalidates the reads in progress. The writer calls this before it collects the pins.
    pub fn advance(self) {
        self.0.store(self.0.load(Ordering::Relaxed) + 1, Ordering::Release);
        fence(Ordering::SeqCst);
    }
}

/// The offsets that the threads of one process have pinned. A corrupt table can only delay reuse.
#[derive(Debug, Default)]
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[repr(C)]
pub struct PinTable {
    is_revoked: AtomicU64,
    slots: [AtomicU64; SLOT_COUNT],
}

/// Releases its slot when it is dropped.
#[derive(Debug)]
pub struct Pin<'a>(&'a AtomicU64);

impl Drop for Pin<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(0, Ordering::Release);
    }
}

impl PinTable {
    /// Pins `offset`, which must not be zero. Returns `None` if the table is full or revoked. The
    /// reader must then copy the object before it checks the generation.
    #[inline]
    pub fn pin(&self, offset: u64) -> Option<Pin<'_>> {
        let claim = |slot: &&AtomicU64| {
            slot.compare_exchange(0, offset, Ordering::SeqCst, Ordering::Relaxed).is_ok()
        };
        let pin = Pin(self.slots.iter().find(claim)?);
        // On x86-64 the locked instruction above is already a full barrier.
        match cfg!(all(target_arch = "x86_64", not(loom))) {
            true => std::sync::atomic::compiler_fence(Ordering::SeqCst),
            false => fence(Ordering::SeqCst),
        }
        (self.is_revoked.load(Ordering::Relaxed) == 0).then_some(pin)
    }

    /// Appends the pinned offsets to `offsets`.
    pub fn collect(&self, offsets: &mut Vec<u64>) {
        let slots = self.slots.iter().map(|slot| slot.load(Ordering::Acquire));
        offsets.extend(slots.filter(|&offset| offset != 0));
    }

    /// Refuses further pins and collects the existing ones, for a writer that gives up the table.
    pub fn revoke(&self, offsets: &mut Vec<u64>) {
        self.is_revoked.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.collect(offsets);
    }
}
