//! Allocations whose size a caller or a peer chooses, and how wireup handles running out of memory.
//!
//! Rust aborts a process whose allocation fails. The library must not abort its application, and
//! returns `ERR_NOMEM` instead. Three layers achieve that:
//!
//! 1. **A buffer that the code grows itself** uses `try_reserve`, whose error converts to
//!    `ERR_NOMEM` with `?`. [`try_with_capacity`], [`try_push`] and
//!    [`FallibleBuffer`](crate::encoding::FallibleBuffer), through which every `try_encode` writes,
//!    are shorthands for that.
//! 2. **A copy that allocates infallibly**, as `clone` and serde do, is preceded by
//!    [`check_available`] with an upper bound on its size, or by [`check_cumulative`] if it is one
//!    of many. For a C value, `wireup_abi::types::SizeEstimator` computes that bound.
//! 3. **An allocation below [`UNCHECKED_BYTES`]** is not checked. If it fails, the global allocator
//!    (`wireup_sys::allocator`) calls a handler. In `libpmix.so.2` the handler frees a reserve, so
//!    that the current call completes and later calls return `ERR_NOMEM`.
//!
//! The agent is a process of its own and has no caller to return a status to. When its allocation
//! fails, it reports that to its host and exits.

use std::{cell::Cell, collections::TryReserveError};

use super::Status;

/// Allocations below this size are assumed to succeed. The reserve of `libpmix.so.2` covers them.
pub const UNCHECKED_BYTES: usize = 512 << 10;

impl From<TryReserveError> for Status {
    fn from(_: TryReserveError) -> Self {
        Self::ERR_NOMEM
    }
}

/// Returns an empty vector that can hold `capacity` items, or `ERR_NOMEM`.
pub fn try_with_capacity<T>(capacity: usize) -> Result<Vec<T>, Status> {
    let mut items = Vec::new();
    items.try_reserve_exact(capacity)?;
    Ok(items)
}

/// Appends `item` to `list`, or returns `ERR_NOMEM`. It also accounts for a name or key that `item`
/// may own.
pub fn try_push<T>(list: &mut Vec<T>, item: T) -> Result<(), Status> {
    const MAX_OWNED_BYTES: usize = 1 << 10;

    list.try_reserve(1)?;
    list.push(item);
    check_cumulative(MAX_OWNED_BYTES)
}

/// Returns `ERR_NOMEM` unless `size_bytes` can be allocated now.
#[inline]
pub fn check_available(size_bytes: usize) -> Result<(), Status> {
    #[cold]
    fn probe_allocator(size_bytes: usize) -> Result<(), Status> {
        let block = try_with_capacity::<u8>(size_bytes.saturating_add(UNCHECKED_BYTES));
        // The optimizer would otherwise remove the unused allocation.
        std::hint::black_box(block).map(drop)
    }

    if size_bytes < UNCHECKED_BYTES { Ok(()) } else { probe_allocator(size_bytes) }
}

/// Like [`check_available`], for one of a series of small allocations. It probes the allocator each
/// time this thread's total reaches [`UNCHECKED_BYTES`].
pub fn check_cumulative(size_bytes: usize) -> Result<(), Status> {
    thread_local! {
        static BYTES_SINCE_PROBE: Cell<usize> = const { Cell::new(0) };
    }

    let total_bytes = BYTES_SINCE_PROBE.take().saturating_add(size_bytes);
    if total_bytes < UNCHECKED_BYTES {
        BYTES_SINCE_PROBE.set(total_bytes);
    }
    check_available(total_bytes)
}

#[test]
fn impossible_allocation_returns_err_nomem() {
    assert_eq!(check_available(2 * UNCHECKED_BYTES), Ok(()));
    assert_eq!(check_available(1 << 62), Err(Status::ERR_NOMEM));
    assert_eq!(check_cumulative(usize::MAX), Err(Status::ERR_NOMEM));
    assert_eq!(try_with_capacity::<u64>(1 << 59), Err(Status::ERR_NOMEM));
}
