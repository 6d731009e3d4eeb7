//! Delivers a call's array of infos to the C caller.

use std::{ffi::c_void, ptr};

use wireup_abi::callbacks::InfoCbFunc;
use wireup_client::{Client, Pending, Status};

use super::inline_wait::{DeliverResult, start_nonblocking};
use super::with_client;
use crate::Result;
use crate::boundary::{Context, Out, guard};
use crate::heap::MallocArray;
use crate::types::CInfo;

/// Infos for the caller to free or release.
pub type Results = MallocArray<CInfo>;

/// The destination of a call's results.
pub enum InfoCompletion<'a> {
    /// The caller waits for the results and frees them. It may pass NULL to discard them.
    Blocking(Out<'a, *mut CInfo>, Out<'a, usize>),
    /// If the callback is NULL, the results are discarded. Event handlers often join groups that
    /// way.
    Callback(Option<InfoCbFunc>, Context),
}

impl InfoCompletion<'_> {
    /// Runs a call. `convert` copies its outcome to C infos.
    #[inline]
    pub fn run<T: Send + 'static>(
        self,
        start: impl FnOnce(&Client) -> Result<Pending<T>>,
        convert: impl FnOnce(T) -> Result<Results> + Send + 'static,
    ) -> Status {
        self.run_with_status(start, |_| Status::SUCCESS, convert)
    }

    /// Like [`Self::run`], for a call that may succeed partially. `get_status` computes its status.
    #[inline]
    pub fn run_with_status<T: Send + 'static>(
        self,
        start: impl FnOnce(&Client) -> Result<Pending<T>>,
        get_status: impl FnOnce(&T) -> Status + Send + 'static,
        convert: impl FnOnce(T) -> Result<Results> + Send + 'static,
    ) -> Status {
        guard(|| match self {
            Self::Blocking(infos, count) => {
                infos.set_optional(ptr::null_mut());
                count.set_optional(0);
                let outcome = with_client(start)?.wait()?;
                let status = get_status(&outcome);
                write_results(&infos, &count, || convert(outcome)).and(status.into_result())
            }
            Self::Callback(callback, context) => {
                let pending = start_nonblocking(start)?;
                if let Some(callback) = callback {
                    pending.deliver_result(move |outcome| {
                        let results = outcome
                            .and_then(|outcome| Ok((get_status(&outcome), convert(outcome)?)));
                        invoke_info_callback(results, callback, context);
                    });
                } else {
                    // The call must be driven to completion even without a callback.
                    pending.then(drop);
                }
                Ok(())
            }
        })
    }
}

/// Writes the results of a blocking call, unless `infos` or `count` is NULL.
#[inline]
pub fn write_results(
    infos: &Out<*mut CInfo>,
    count: &Out<usize>,
    results: impl FnOnce() -> Result<Results>,
) -> Result {
    if infos.check_non_null().and(count.check_non_null()).is_ok() {
        let results = results()?;
        count.set_optional(results.len());
        infos.set_optional(results.into_raw());
    }
    Ok(())
}

/// The status and the results of a call, which are empty if it failed.
pub fn split_status<T: Default>(results: Result<(Status, T)>) -> (Status, T) {
    results.unwrap_or_else(|status| (status, T::default()))
}

/// A `pmix_release_cbfunc_t` for results that were passed to C in a box.
///
/// # Safety
/// `owner` is NULL or comes from `Box::<T>::into_raw`, and is released only once.
pub unsafe extern "C" fn release_box<T>(owner: *mut c_void) {
    if !owner.is_null() {
        // SAFETY: the caller's contract.
        drop(unsafe { Box::from_raw(owner.cast::<T>()) });
    }
}

fn invoke_info_callback(
    results: Result<(Status, Results)>,
    callback: InfoCbFunc,
    context: Context,
) {
    let (status, results) = split_status(results);
    let (info, ninfo) = (results.as_ptr(), results.len());
    let owner = Box::into_raw(Box::new(results)).cast();
    // SAFETY: `info` has `ninfo` items, and lives until `owner` is released.
    unsafe { callback(status, info, ninfo, context, Some(release_box::<Results>), owner) }
}

/// Returns `ERR_PARTIAL_SUCCESS` if fewer items were found than requested.
pub fn get_partial_status(found_count: usize, requested_count: usize) -> Status {
    if found_count < requested_count { Status::ERR_PARTIAL_SUCCESS } else { Status::SUCCESS }
}
