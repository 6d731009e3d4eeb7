//! A global allocator that calls a handler when the system's allocator fails.
//!
//! [`wireup_types::alloc_check`] explains how it fits with the other out-of-memory checks.

#![allow(unsafe_code, reason = "`GlobalAlloc` is an unsafe trait")]

use std::alloc::{GlobalAlloc, Layout, System};

/// What a process does when an allocation fails.
pub trait OutOfMemoryHandler {
    /// Returns whether to retry an allocation of `size_bytes` that has failed after `retry_count`
    /// retries. It must neither allocate nor panic.
    fn handle_failure(&self, size_bytes: usize, retry_count: usize) -> bool;
}

/// The system's allocator, with the handler `H`.
#[derive(Debug)]
pub struct HookedAllocator<H>(pub H);

impl<H: OutOfMemoryHandler> HookedAllocator<H> {
    #[inline]
    fn allocate_with_retries(&self, size_bytes: usize, allocate: impl Fn() -> *mut u8) -> *mut u8 {
        let (mut block, mut retry_count) = (allocate(), 0);
        while block.is_null() && self.0.handle_failure(size_bytes, retry_count) {
            (block, retry_count) = (allocate(), retry_count + 1);
        }
        block
    }
}

// SAFETY: every request is forwarded to `System`, and a failed one has no effect, so it may be
// repeated.
unsafe impl<H: OutOfMemoryHandler> GlobalAlloc for HookedAllocator<H> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        self.allocate_with_retries(layout.size(), || unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        self.allocate_with_retries(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller's contract.
        self.allocate_with_retries(new_size, || unsafe { System.realloc(block, layout, new_size) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(block, layout) }
    }
}
