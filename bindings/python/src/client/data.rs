//! Put, Commit, Fence and Get.

use std::{ffi::c_char, ptr};

use pyo3::prelude::*;
use wireup_abi::{
    heap::{MallocArray, MallocString},
    types::{CInfo, CProc, CValue, Element},
};
use wireup_types::{Status, Value, keys};

use super::Client;
use crate::{
    Object,
    arguments::{Callable, Directives, Infos, Procs, Str, StructArg},
    call,
    results::{self, GetResult, OpResult},
    to_python,
};

/// Calls the blocking `PMIx_Get`.
fn get_blocking(
    proc: *const CProc,
    key: *const c_char,
    info: (*const CInfo, usize),
) -> (Status, GetResult) {
    let mut found = ptr::null_mut();
    let status = pmix!(PMIx_Get(proc, key, info.0, info.1, &mut found));
    // SAFETY: the caller of `PMIx_Get` owns the value, unless it is NULL.
    let found = unsafe { MallocArray::from_raw(found, 1) };
    match found.items().ok().map(|found| found[0].to_value()).transpose() {
        Ok(value) => (status, GetResult(value)),
        Err(status) => (status, GetResult(None)),
    }
}

/// Python always gets a copy, so the directives about memory ownership do not apply.
fn remove_ownership_directives(mut directives: Directives) -> Directives {
    directives.take_flag(keys::GET_STATIC_VALUES);
    directives.take_flag(keys::GET_POINTER_VALUES);
    directives
}

blocking_and_nb! {
    /// Waits for peers, or for the whole job if peers is empty.
    fence, fence_nb(peers: Procs, dicts: Infos) -> OpResult
        = PMIx_Fence_nb(peers.as_ptr(), peers.len(), dicts.as_ptr(), dicts.len());
}

#[pymethods]
impl Client {
    /// Stages a value for the processes in scope to read once it is committed.
    fn put(&self, py: Python<'_>, scope: u8, ky: Str, val: StructArg<CValue>) -> i32 {
        call::run_detached(py, || pmix!(PMIx_Put(scope, ky.as_ptr(), &val.0))).0
    }

    /// Sends the staged values to the agent.
    fn commit(&self, py: Python<'_>) -> i32 {
        call::run_detached(py, || pmix!(PMIx_Commit())).0
    }

    /// Stores a value about a process that only the caller can read.
    fn store_internal(
        &self,
        pyproc: Option<StructArg<CProc>>,
        pykey: Str,
        pyval: StructArg<CValue>,
    ) -> i32 {
        pmix!(PMIx_Store_internal(StructArg::or_null(&pyproc), pykey.as_ptr(), &pyval.0)).0
    }

    /// Returns the status and the value that proc has put, or a reserved key about proc. None means
    /// the caller.
    fn get<'py>(
        &self,
        py: Python<'py>,
        proc: Option<StructArg<CProc>>,
        ky: Str,
        dicts: Directives,
    ) -> PyResult<Object<'py>> {
        let (proc, key, mut dicts) =
            (StructArg::or_null(&proc), ky.as_ptr(), remove_ownership_directives(dicts));
        let refresh = dicts.take_flag(keys::GET_REFRESH_CACHE).then_some(keys::GET_REFRESH_CACHE);
        if refresh.is_none() {
            // Nearly every value is already on the node, and reading it is faster than releasing
            // the GIL.
            let info = dicts.to_infos_with_flag(Some(keys::IMMEDIATE))?;
            let result = get_blocking(proc, key, (info.as_ptr(), info.len()));
            if result.0 != Status::ERR_NOT_FOUND {
                return call::build_return_value(py, result);
            }
        }
        let info = dicts.to_infos_with_flag(refresh)?;
        let result = match call::is_in_callback() {
            true => call::run_detached(py, || get_blocking(proc, key, (info.as_ptr(), info.len()))),
            false => {
                call::wait_for_call(py, start!(PMIx_Get_nb(proc, key, info.as_ptr(), info.len())))?
            }
        };
        call::build_return_value(py, result)
    }

    /// Like get, but passes the status, the value and cbdata to cbfunc.
    #[pyo3(signature = (proc, ky, dicts, cbfunc, cbdata = None))]
    fn get_nb(
        &self,
        py: Python<'_>,
        proc: Option<StructArg<CProc>>,
        ky: Str,
        dicts: Infos,
        cbfunc: Callable,
        cbdata: Option<Py<PyAny>>,
    ) -> i32 {
        let proc = StructArg::or_null(&proc);
        let start = start!(PMIx_Get_nb(proc, ky.as_ptr(), dicts.as_ptr(), dicts.len()));
        call::start_with_callback::<GetResult>(py, start, cbfunc, cbdata)
    }

    /// Returns the status and the processes of a namespace on a node. None means this node, or all
    /// namespaces.
    fn resolve_peers<'py>(
        &self,
        py: Python<'py>,
        pynode: Option<Str>,
        pyns: Option<Str>,
    ) -> PyResult<(i32, Object<'py>)> {
        let (node, namespace) = (Str::or_null(&pynode), Str::or_null(&pyns));
        let (mut procs, mut count) = (ptr::null_mut(), 0);
        let status = pmix!(PMIx_Resolve_peers(node, namespace, &mut procs, &mut count));
        // SAFETY: the array has `count` elements, and the caller owns it.
        let (peers, _freed) =
            unsafe { (results::copy_array(procs, count), MallocArray::from_raw(procs, count)) };
        Ok((status.0, to_python::convert_list(py, &peers.unwrap_or_default())?))
    }

    /// Returns the status and the hosts of a namespace, joined by commas.
    fn resolve_nodes<'py>(
        &self,
        py: Python<'py>,
        pyns: Option<Str>,
    ) -> PyResult<(i32, Object<'py>)> {
        let mut hosts = MallocString::default();
        let status = pmix!(PMIx_Resolve_nodes(Str::or_null(&pyns), &mut hosts));
        Ok((status.0, to_python::convert_value(py, &hosts.to_value().unwrap_or(Value::Undef))?))
    }
}
