//! The calls of resource managers and of tools.
//!
//! A server or tool also runs as a singleton client, which provides its progress thread and event
//! handlers.

mod blocking_upcalls;
pub mod calls;
mod pending_upcalls;
pub mod resources;
mod service_upcalls;
pub mod tool;
mod upcalls;

pub use calls::notify_as_server;
use wireup_abi::callbacks::OpCbFunc;
use wireup_sys::print_diagnostic;
use wireup_types::{Info, Status, Value};

use crate::Result;
use crate::boundary::{Context, guard};
use crate::calls::{OpCompletion, session::get_client};
use crate::types::{CInfo, read_infos};

/// Runs a call that is complete when `work` returns. On success, `callback` runs on the progress
/// thread.
fn run_and_complete(
    callback: Option<OpCbFunc>,
    context: Context,
    work: impl FnOnce() -> Result,
) -> Status {
    guard(|| {
        let client = get_client()?;
        work()?;
        if callback.is_some() {
            client.defer(move || OpCompletion(callback, context).invoke(Status::SUCCESS));
        }
        Ok(())
    })
}

/// Like [`run_and_complete`], for the `PMIx_server_*` calls that block if `callback` is NULL. Those
/// then return `PMIX_OPERATION_SUCCEEDED`.
fn run_server_call(
    callback: Option<OpCbFunc>,
    context: Context,
    work: impl FnOnce() -> Result,
) -> Status {
    match run_and_complete(callback, context, work) {
        Status::SUCCESS if callback.is_none() => Status::OPERATION_SUCCEEDED,
        status => status,
    }
}

/// Copies a call's directives. Returns `ERR_NOT_SUPPORTED` if a required one is not in
/// `supported_keys`.
///
/// # Safety
/// As for [`read_infos`].
unsafe fn read_directives(
    info: *const CInfo,
    ninfo: usize,
    supported_keys: &[&str],
) -> Result<Vec<Info>> {
    // SAFETY: the caller's contract.
    let info = unsafe { read_infos(info, ninfo) }?;
    let has_unsupported =
        info.iter().any(|info| info.required && !supported_keys.contains(&&*info.key));
    if has_unsupported { Err(Status::ERR_NOT_SUPPORTED) } else { Ok(info) }
}

fn is_set(info: &[Info], key: &str) -> bool {
    Info::find(info, key).and_then(Value::as_flag) == Some(true)
}
