//! Registers, calls and deregisters event handlers, and raises events.

use std::{collections::BTreeMap, ffi::c_void, mem, ptr, sync::Arc};

use parking_lot::Mutex;
use pyo3::prelude::*;
use wireup_abi::{
    boundary::{Context, guard_or},
    callbacks::EventNotificationCbFunc,
    types::{CInfo, CProc, Element},
};
use wireup_types::Status;

use super::Client;
use crate::{
    Object,
    arguments::{Callable, Infos, StructArg},
    call, from_python,
    results::{self, OpResult},
    to_python,
};

/// The handlers by ID. No thread waits for the GIL or runs Python code while it holds this lock.
static HANDLERS: Mutex<BTreeMap<usize, Arc<Callable>>> = Mutex::new(BTreeMap::new());

pub fn remove_all_handlers() {
    let handlers = mem::take(&mut *HANDLERS.lock());
    drop(handlers);
}

fn remove_handler(id: usize) {
    let handler = HANDLERS.lock().remove(&id);
    drop(handler);
}

/// Calls the Python handler `id`. If that fails, the event passes to the next handler.
unsafe extern "C" fn invoke_handler(
    id: usize,
    code: Status,
    source: *const CProc,
    info: *const CInfo,
    ninfo: usize,
    results: *const CInfo,
    nresults: usize,
    finish: EventNotificationCbFunc,
    cbdata: *mut c_void,
) {
    let handler_result = guard_or(None, || {
        let handler = HANDLERS.lock().get(&id).cloned().ok_or(Status::ERR_NOT_FOUND)?;
        // SAFETY: the library's arrays have those lengths.
        let (info, results) =
            unsafe { (results::copy_array(info, ninfo)?, results::copy_array(results, nresults)?) };
        // SAFETY: the library always passes a source.
        let source = unsafe { &*source }.to_value()?;
        Ok(call::invoke_callback(&handler, |py, handler| {
            let (info, results) =
                (to_python::convert_list(py, &info)?, to_python::convert_list(py, &results)?);
            parse_handler_result(&handler.call1((
                id,
                code.0,
                to_python::convert_value(py, &source)?,
                info,
                results,
            ))?)
        }))
    });
    let (status, results, count) = match &handler_result {
        Some(Some((status, results))) => (Status(*status), results.as_ptr(), results.len()),
        _ => (Status::EVENT_NO_ACTION_TAKEN, ptr::null(), 0),
    };
    // SAFETY: `finish` is called once, and copies the results before it returns.
    unsafe { finish(status, results, count, None, Context::NULL, cbdata) }
}

fn parse_handler_result(returned: &Object<'_>) -> PyResult<Option<(i32, Infos)>> {
    let pair: Option<(i32, Object<'_>)> = (returned.extract()).map_err(|_| {
        from_python::type_error("the handler to return (status, results)", returned)
    })?;
    pair.map(|(status, results)| Ok((status, results.extract()?))).transpose()
}

#[pymethods]
impl Client {
    /// Registers hdlr(id, code, source, info, results) for events with one of pycodes, or for all
    /// events if pycodes is empty. Returns the status and the handler's ID.
    fn register_event_handler(
        &self,
        py: Python<'_>,
        pycodes: Option<Vec<i32>>,
        pyinfo: Infos,
        hdlr: Callable,
    ) -> (i32, i32) {
        let codes = pycodes.unwrap_or_default();
        let (info, ninfo) = (pyinfo.as_ptr(), pyinfo.len());
        call::run_detached(py, || {
            // The lock is taken first, because an event may be dispatched before the ID is stored.
            let mut handlers = HANDLERS.lock();
            let Status(result) = pmix!(PMIx_Register_event_handler(
                codes.as_ptr().cast(),
                codes.len(),
                info,
                ninfo,
                Some(invoke_handler),
                None,
                Context::NULL
            ));
            let Ok(id) = result.try_into() else { return (result, -1) };
            handlers.insert(id, Arc::new(hdlr));
            (Status::SUCCESS.0, result)
        })
    }

    /// Deregisters a handler, after the queued events have been handled. It blocks until then,
    /// unless cbfunc is given.
    #[pyo3(signature = (r#ref, cbfunc = None, cbdata = None))]
    fn deregister_event_handler(
        &self,
        py: Python<'_>,
        r#ref: usize,
        cbfunc: Option<Callable>,
        cbdata: Option<Py<PyAny>>,
    ) -> PyResult<i32> {
        let start = start!(PMIx_Deregister_event_handler(r#ref));
        let Some(cbfunc) = cbfunc else {
            let (status, OpResult(())) = call::wait_after_queued_callbacks(py, start)?;
            remove_handler(r#ref);
            return Ok(status.0);
        };
        let on_result = move |status, done: OpResult| {
            remove_handler(r#ref);
            call::wrap_callback(cbfunc, cbdata)(status, done);
        };
        Ok(call::run_detached(py, || call::start_call(start, on_result)).0)
    }

    /// Raises an event in each process in range. Its source is pysrc, or the caller if that is
    /// None.
    #[pyo3(signature = (status, pysrc, range, pyinfo, cbfunc = None, cbdata = None))]
    fn notify_event(
        this: &Bound<'_, Self>,
        status: i32,
        pysrc: Option<StructArg<CProc>>,
        range: u8,
        pyinfo: Infos,
        cbfunc: Option<Callable>,
        cbdata: Option<Py<PyAny>>,
    ) -> PyResult<i32> {
        let source = StructArg::or_null(&pysrc);
        let start = start!(PMIx_Notify_event(status, source, range, pyinfo.as_ptr(), pyinfo.len()));
        Ok(match cbfunc {
            Some(cbfunc) => call::start_with_callback::<OpResult>(this.py(), start, cbfunc, cbdata),
            // The call waits for no other process, so it need not wait for the handlers that it
            // triggers.
            None => call::run_detached(this.py(), || start(None, results::CallbackData::NONE)).0,
        })
    }
}
