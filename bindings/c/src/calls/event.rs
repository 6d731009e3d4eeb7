//! Registering for events, handling them, and raising them.

use std::{ffi::c_void, ptr::NonNull, sync::Arc};

use wireup_abi::callbacks::{HdlrRegCbFunc, NotificationFn, OpCbFunc};
use wireup_client::{HandlerId, Notification, Status};
use wireup_sys::print_diagnostic;
use wireup_types::alloc_check;
use wireup_types::{Info, Value, keys};

use super::OpCompletion;
use super::attachment::{are_child_launchers, call_as_tool};
use super::session::get_client;
use crate::Result;
use crate::boundary::{Context, guard_teardown, require, run_guarded, slice, to_status};
use crate::heap::MallocArray;
use crate::types::{CInfo, CProc, read_infos, write_infos};

/// The `cbdata` of one call of an event handler. It lives until the handler calls its completion
/// function.
struct HandlerInvocation {
    notification: Notification,
    _arguments: Arc<HandlerArguments>,
}

/// Shared by `invoke_handler` and the invocation: some handlers read their arguments after they
/// call the completion function, and others call it after they return.
struct HandlerArguments {
    source: CProc,
    info: MallocArray<CInfo>,
    results: MallocArray<CInfo>,
}

fn invoke_handler(handler: NotificationFn, notification: Notification) -> Result {
    let (HandlerId(id), event) = (notification.handler(), notification.event());
    let arguments = Arc::new(HandlerArguments {
        source: CProc::new(&event.source)?,
        info: write_infos(&event.info)?,
        results: write_infos(notification.results())?,
    });
    let HandlerArguments { source, info, results } = &*arguments;
    let (code, invocation) =
        (event.code, Box::new(HandlerInvocation { notification, _arguments: arguments.clone() }));
    let invocation = Box::into_raw(invocation).cast();
    let (ninfo, nresults) = (info.len(), results.len());
    // SAFETY: the arrays have `ninfo` and `nresults` items, and outlive this call and the
    // invocation.
    unsafe {
        handler(
            id,
            code,
            source,
            info.as_ptr(),
            ninfo,
            results.as_ptr(),
            nresults,
            finish_handler,
            invocation,
        )
    };
    Ok(())
}

/// The handler's completion function. It passes the event to the next handler, and calls `callback`
/// once `results` has been copied and may be freed.
unsafe extern "C" fn finish_handler(
    status: Status,
    results: *const CInfo,
    nresults: usize,
    callback: Option<OpCbFunc>,
    context: Context,
    invocation: *mut c_void,
) {
    guard_teardown(|| {
        // SAFETY: the caller's contract.
        let results = unsafe { read_infos(results, nresults) };
        OpCompletion(callback, context).defer(to_status(&results));
        // SAFETY: `invocation` comes from `invoke_handler`, and a handler finishes only once.
        let invocation = unsafe {
            Box::from_raw(require(NonNull::new(invocation))?.cast::<HandlerInvocation>().as_ptr())
        };
        invocation.notification.finish(status, results.unwrap_or_default());
        Ok(())
    });
}

/// If `callback` is NULL, returns the handler's ID (zero or more) instead of `PMIX_SUCCESS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Register_event_handler(
    codes: *const Status,
    ncodes: usize,
    info: *const CInfo,
    ninfo: usize,
    handler: Option<NotificationFn>,
    callback: Option<HdlrRegCbFunc>,
    context: Context,
) -> Status {
    let result = run_guarded(|| {
        let (client, handler) = (get_client()?, require(handler)?);
        // SAFETY: the caller's contract.
        let (codes, info) = unsafe { (slice(codes, ncodes)?, read_infos(info, ninfo)?) };
        alloc_check::check_available(size_of_val(codes))?;
        // If the conversion fails, dropping the notification passes the event to the next handler.
        let handler = move |notification| {
            if let Err(status) = invoke_handler(handler, notification) {
                print_diagnostic(format_args!("cannot pass an event to its handler: {status}"));
            }
        };
        let HandlerId(id) = client.on_event(codes, &info, handler, move |HandlerId(id)| {
            if let Some(callback) = callback {
                // SAFETY: the C caller passed the function together with this `cbdata`.
                unsafe { callback(Status::SUCCESS, id, context) };
            }
        })?;
        match callback {
            Some(_) => Ok(Status::SUCCESS),
            None => id.try_into().map(Status).map_err(|_| Status::ERR_OUT_OF_RESOURCE),
        }
    });
    result.unwrap_or_else(|status| status)
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Deregister_event_handler(
    id: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    OpCompletion(callback, context).run_local(|client| client.remove_handler(HandlerId(id)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Notify_event(
    code: Status,
    source: Option<&CProc>,
    range: u8,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    OpCompletion(callback, context).run_local(|client| {
        let source = source.map(CProc::to_proc).transpose()?;
        // SAFETY: the caller's contract.
        let info = unsafe { read_infos(info, ninfo) }?;
        let recipients =
            Info::find(&info, keys::EVENT_CUSTOM_RANGE).into_iter().flat_map(Value::procs);
        if code == Status::DEBUGGER_RELEASE && are_child_launchers(recipients) {
            return Ok(client.create_completed_call());
        }
        let source = source.unwrap_or_else(|| client.me().clone());
        let build_event =
            || wireup_client::Event { code, source: source.clone(), info: info.clone() };
        let range = crate::server::notify_as_server(range.try_into()?, build_event)?;
        call_as_tool(client, |tool| tool.notify(build_event(), range))
            .unwrap_or_else(|| client.notify(code, Some(&source), range, &info))
    })
}
