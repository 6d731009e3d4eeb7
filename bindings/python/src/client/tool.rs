//! `PMIxTool`, which inherits the calls of `PMIxClient`.

use std::{collections::BTreeMap, ptr, sync::Arc};

use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyDict};
use wireup_abi::{
    boundary::{Context, guard_or},
    heap::{Bytes, MallocArray},
    types::{CInfo, CProc, Element},
};
use wireup_types::Status;

use super::{Client, event};
use crate::{
    Object,
    arguments::{Callable, Infos, Procs, StructArg},
    call,
    identity::get_own_proc,
    results::{CallbackData, copy_array},
    to_python,
};

/// This process's connection to a server, as a tool. All instances share it.
#[pyclass(name = "PMIxTool", module = "pmix", extends = Client, frozen, subclass)]
pub struct Tool;

/// Returns an empty dictionary unless `status` is success.
fn convert_name<'py>(py: Python<'py>, status: Status, name: &CProc) -> PyResult<Object<'py>> {
    match (status, name.to_value()) {
        (Status::SUCCESS, Ok(name)) => to_python::convert_value(py, &name),
        _ => Ok(PyDict::new(py).into_any()),
    }
}

/// The output handlers by ID. No thread waits for the GIL or runs Python code while it holds this lock.
static OUTPUT_HANDLERS: Mutex<BTreeMap<usize, Arc<Callable>>> = Mutex::new(BTreeMap::new());

unsafe extern "C" fn invoke_output_handler(
    id: usize,
    channel: u16,
    source: *mut CProc,
    bytes: *mut Bytes,
    info: *mut CInfo,
    ninfo: usize,
) {
    guard_or(None, || {
        let handler = OUTPUT_HANDLERS.lock().get(&id).cloned().ok_or(Status::ERR_NOT_FOUND)?;
        // SAFETY: the library passes a source, the bytes, and an array of that length.
        let (source, bytes, info) =
            unsafe { ((*source).to_value()?, (*bytes).to_value()?, copy_array(info, ninfo)?) };
        Ok(call::invoke_callback(&handler, |py, handler| {
            let (source, bytes) =
                (to_python::convert_value(py, &source)?, to_python::convert_value(py, &bytes)?);
            handler
                .call1((id, channel, source, bytes, to_python::convert_list(py, &info)?))
                .map(drop)
        }))
    });
}

#[pymethods]
impl Tool {
    #[new]
    fn new() -> PyClassInitializer<Self> {
        PyClassInitializer::from(Client).add_subclass(Self)
    }

    /// Attaches to a server, and returns the status and this tool's name.
    fn init<'py>(&self, py: Python<'py>, dicts: Infos) -> PyResult<(i32, Object<'py>)> {
        let mut me = CProc::default();
        let status =
            call::run_detached(py, || pmix!(PMIx_tool_init(&mut me, dicts.as_ptr(), dicts.len())));
        Ok((status.0, convert_name(py, status, &me)?))
    }

    /// Runs the callbacks that are due, and disconnects from the server.
    fn finalize(&self, py: Python<'_>) -> i32 {
        let status = call::run_detached(py, || pmix!(PMIx_tool_finalize()));
        if get_own_proc().is_none() {
            event::remove_all_handlers();
            let _handlers = std::mem::take(&mut *OUTPUT_HANDLERS.lock());
        }
        status.0
    }

    /// Replaces the server, and returns the status, this tool's name and the server's name.
    fn attach_to_server<'py>(
        &self,
        py: Python<'py>,
        dicts: Infos,
    ) -> PyResult<(i32, Object<'py>, Object<'py>)> {
        let (mut me, mut server) = (CProc::default(), CProc::default());
        let status = call::run_detached(py, || {
            pmix!(PMIx_tool_attach_to_server(&mut me, &mut server, dicts.as_ptr(), dicts.len()))
        });
        Ok((status.0, convert_name(py, status, &me)?, convert_name(py, status, &server)?))
    }

    /// Replaces the server with server, such as a launcher that spawn has started.
    fn set_server(&self, py: Python<'_>, server: StructArg<CProc>, pyinfo: Infos) -> i32 {
        call::run_detached(py, || {
            pmix!(PMIx_tool_set_server(&server.0, pyinfo.as_ptr(), pyinfo.len()))
        })
        .0
    }

    /// Disconnects from server.
    fn disconnect(&self, py: Python<'_>, server: StructArg<CProc>) -> i32 {
        call::run_detached(py, || pmix!(PMIx_tool_disconnect(&server.0))).0
    }

    /// Calls hdlr(id, channel, source, payload, info) with the output of pyprocs. Returns the status
    /// and the handler's ID.
    fn iof_pull(
        &self,
        py: Python<'_>,
        pyprocs: Procs,
        iof_channel: u16,
        pydirs: Infos,
        hdlr: Callable,
    ) -> (i32, i32) {
        call::run_detached(py, || {
            // The lock is taken first, because output may arrive before the ID is stored.
            let mut handlers = OUTPUT_HANDLERS.lock();
            let Status(result) = pmix!(PMIx_IOF_pull(
                pyprocs.as_ptr(),
                pyprocs.len(),
                pydirs.as_ptr(),
                pydirs.len(),
                iof_channel,
                Some(invoke_output_handler),
                None,
                Context::NULL
            ));
            let Ok(id) = result.try_into() else { return (result, -1) };
            handlers.insert(id, Arc::new(hdlr));
            (Status::SUCCESS.0, result)
        })
    }

    /// Ends the calls of the output handler regid.
    fn iof_deregister(&self, py: Python<'_>, regid: usize, pydirs: Infos) -> i32 {
        let (status, _handler) = call::run_detached(py, || {
            let status = pmix!(PMIx_IOF_deregister(
                regid,
                pydirs.as_ptr(),
                pydirs.len(),
                None,
                CallbackData::NONE
            ));
            (status, OUTPUT_HANDLERS.lock().remove(&regid))
        });
        status.0
    }

    /// Writes data to the standard input of pytargets. Empty data closes it.
    fn iof_push(
        &self,
        py: Python<'_>,
        pytargets: Procs,
        data: Option<StructArg<Bytes>>,
        pydirs: Infos,
    ) -> i32 {
        let (targets, bytes) = (pytargets.as_ptr(), StructArg::or_null(&data));
        call::run_detached(py, || {
            pmix!(PMIx_IOF_push(
                targets,
                pytargets.len(),
                bytes,
                pydirs.as_ptr(),
                pydirs.len(),
                None,
                CallbackData::NONE
            ))
        })
        .0
    }

    /// Returns whether the connection to a server is open.
    fn is_connected(&self) -> bool {
        pmix!(PMIx_tool_is_connected())
    }

    /// Returns the status and the names of the servers to which this tool is attached.
    fn get_servers<'py>(&self, py: Python<'py>) -> PyResult<(i32, Vec<Object<'py>>)> {
        let (mut servers, mut count) = (ptr::null_mut(), 0);
        let status = pmix!(PMIx_tool_get_servers(&mut servers, &mut count));
        // SAFETY: the caller owns the array, unless it is NULL.
        let servers = unsafe { MallocArray::<CProc>::from_raw(servers, count) };
        let names =
            servers.items().unwrap_or_default().iter().map(|name| convert_name(py, status, name));
        Ok((status.0, names.collect::<PyResult<_>>()?))
    }
}
