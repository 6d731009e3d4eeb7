//! A memory reserve, so that a failed small allocation yields `ERR_NOMEM` instead of an abort.
//! [`alloc_check`] covers large allocations and describes the whole scheme.
//!
//! When a small allocation fails, one block of the reserve is freed and the current call completes
//! in that memory. Later calls return `ERR_NOMEM` until the block can be allocated again. The second
//! block serves what cannot be refused: callbacks, `PMIx_Abort` and `PMIx_Finalize`.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use wireup_sys::allocator::{HookedAllocator, OutOfMemoryHandler};
use wireup_types::{Status, alloc_check};

use crate::Result;

/// A block is never written, so it consumes only address space.
const BLOCK_BYTES: usize = 4 * alloc_check::UNCHECKED_BYTES;

static BLOCKS: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(ptr::null_mut()) }; 2];

#[global_allocator]
static ALLOCATOR: HookedAllocator<FreeReserve> = HookedAllocator(FreeReserve);

struct FreeReserve;

impl OutOfMemoryHandler for FreeReserve {
    #[cold]
    fn handle_failure(&self, size_bytes: usize, retry_count: usize) -> bool {
        let slot = BLOCKS.get(retry_count).filter(|_| size_bytes <= BLOCK_BYTES / 2);
        slot.inspect(|slot| replace_block(slot, ptr::null_mut())).is_some()
    }
}

fn replace_block(slot: &AtomicPtr<c_void>, block: *mut c_void) {
    // SAFETY: a slot holds NULL or a `malloc` block, which the swap transfers to this thread.
    unsafe { libc::free(slot.swap(block, Ordering::AcqRel)) };
}

/// Allocates the blocks that are missing from the reserve, or returns `ERR_NOMEM`.
#[inline]
pub fn refill_blocks() -> Result {
    #[cold]
    fn allocate_block(slot: &AtomicPtr<c_void>) -> Result {
        // SAFETY: `malloc` has no preconditions.
        let block = ptr::NonNull::new(unsafe { libc::malloc(BLOCK_BYTES) });
        block.map(|block| replace_block(slot, block.as_ptr())).ok_or(Status::ERR_NOMEM)
    }

    BLOCKS.iter().filter(|slot| slot.load(Ordering::Relaxed).is_null()).try_for_each(allocate_block)
}

/// Makes 4 KiB available to `malloc`, from the reserve if necessary. glibc allocates directly, as
/// when it registers a thread-local destructor, and aborts if that fails.
pub fn ensure_libc_headroom() {
    std::hint::black_box(Vec::<u8>::with_capacity(4 << 10));
}
