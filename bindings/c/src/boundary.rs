//! The guards of [`wireup_abi::boundary`], extended to return `ERR_NOMEM` while the memory reserve
//! is depleted.

use wireup_abi::boundary::catch_panic;
pub use wireup_abi::boundary::{Context, Out, Str, require, slice, to_status};
use wireup_types::Status;

use crate::{Result, reserve};

/// Runs `body`, and turns a panic into `PMIX_ERROR`.
#[inline]
pub fn run_guarded<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    reserve::refill_blocks().and_then(|()| catch_panic(body))
}

/// Runs the body of an exported function that returns a status.
#[inline]
pub fn guard(body: impl FnOnce() -> Result) -> Status {
    run_guarded(body).into()
}

/// Runs the body of an exported function that cannot return a status. Returns `fallback` on an
/// error.
#[inline]
pub fn guard_or<T>(fallback: T, body: impl FnOnce() -> Result<T>) -> T {
    run_guarded(body).unwrap_or(fallback)
}

/// Like [`guard`], but runs even if the reserve is depleted. It is for calls that others wait on,
/// such as `PMIx_Finalize` and completion callbacks.
pub fn guard_teardown(body: impl FnOnce() -> Result) -> Status {
    catch_panic(body).into()
}
