//! `PMIxServer`, which inherits the calls of `PMIxClient`.

mod upcalls;

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{PyByteArray, PyDict},
};
use wireup_abi::{
    heap::{Argv, Bytes, MallocString},
    types::CProc,
};
use wireup_types::Status;

use super::{Client, event};
use crate::{
    Object,
    arguments::{Infos, Procs, Str, StructArg},
    call,
    identity::get_own_proc,
    results::{CallbackData, DmodexResult, InfoResult, SetupResult},
};

/// Calls a function without a callback, which is then complete when it returns.
macro_rules! run_server_call {
    ($py:ident, $function:ident($($argument:expr),*)) => {
        match call::run_detached($py, || pmix!($function($($argument,)* None, CallbackData::NONE))) {
            Status::OPERATION_SUCCEEDED => Status::SUCCESS.0,
            status => status.0,
        }
    };
}

/// The PMIx server of a resource manager. A process has at most one.
#[pyclass(name = "PMIxServer", module = "pmix", extends = Client, frozen, subclass)]
pub struct Server;

/// Joins `items` with `separator`, and returns the status and the map that `generate` makes of them.
fn generate_map<'py>(
    py: Python<'py>,
    (items, separator): (&[String], &str),
    generate: impl FnOnce(&Str, &mut MallocString) -> Status,
) -> PyResult<(i32, Bound<'py, PyByteArray>)> {
    let (list, mut map) =
        (items.join(separator).into_pyobject(py)?.extract()?, MallocString::default());
    let status = generate(&list, &mut map);
    Ok((status.0, PyByteArray::new(py, map.bytes().unwrap_or_default())))
}

#[pymethods]
impl Server {
    #[new]
    fn new() -> PyClassInitializer<Self> {
        PyClassInitializer::from(Client).add_subclass(Self)
    }

    /// Starts the server. map holds a function for each upcall that the resource manager handles.
    fn init(&self, py: Python<'_>, dicts: Infos, map: &Bound<'_, PyDict>) -> PyResult<i32> {
        let (module, handlers) = upcalls::build_module(map)?;
        let status = call::run_detached(py, || {
            pmix!(PMIx_server_init(&module, dicts.as_ptr(), dicts.len()))
        });
        // No upcall precedes the registration of a client.
        if status == Status::SUCCESS {
            upcalls::replace_handlers(handlers);
        }
        Ok(status.0)
    }

    /// Waits for the agents to exit, and stops the server.
    fn finalize(&self, py: Python<'_>) -> i32 {
        let status = call::run_detached(py, || pmix!(PMIx_server_finalize()));
        if get_own_proc().is_none() {
            upcalls::replace_handlers(Default::default());
            event::remove_all_handlers();
        }
        status.0
    }

    /// Returns the status and the value of PMIX_NODE_MAP for a list of host names.
    fn generate_regex<'py>(
        &self,
        py: Python<'py>,
        hosts: Vec<String>,
    ) -> PyResult<(i32, Bound<'py, PyByteArray>)> {
        generate_map(py, (&hosts, ","), |list, map| pmix!(PMIx_generate_regex(list.as_ptr(), map)))
    }

    /// Returns the status and the value of PMIX_PROC_MAP for each host's ranks, such as "0-2,5".
    fn generate_ppn<'py>(
        &self,
        py: Python<'py>,
        procs: Vec<String>,
    ) -> PyResult<(i32, Bound<'py, PyByteArray>)> {
        generate_map(py, (&procs, ";"), |list, map| pmix!(PMIx_generate_ppn(list.as_ptr(), map)))
    }

    /// Registers the namespace ns, which has nlocalprocs ranks on this node.
    fn register_nspace(&self, py: Python<'_>, ns: Str, nlocalprocs: i32, dicts: Infos) -> i32 {
        run_server_call!(
            py,
            PMIx_server_register_nspace(ns.as_ptr(), nlocalprocs, dicts.as_ptr(), dicts.len())
        )
    }

    /// Removes the namespace ns.
    fn deregister_nspace(&self, py: Python<'_>, ns: Str) {
        call::run_detached(py, || {
            pmix!(PMIx_server_deregister_nspace(ns.as_ptr(), None, CallbackData::NONE))
        });
    }

    /// Registers a local rank, which runs as the user uid and the group gid.
    fn register_client(&self, py: Python<'_>, proc: StructArg<CProc>, uid: u32, gid: u32) -> i32 {
        run_server_call!(py, PMIx_server_register_client(&proc.0, uid, gid, 0))
    }

    /// Reports that the process of a local rank has terminated.
    fn deregister_client(&self, py: Python<'_>, proc: StructArg<CProc>) -> i32 {
        call::run_detached(py, || {
            pmix!(PMIx_server_deregister_client(&proc.0, None, CallbackData::NONE))
        });
        Status::SUCCESS.0
    }

    /// Adds the variables that proc needs to the dictionary envin.
    fn setup_fork(&self, proc: StructArg<CProc>, envin: &Object<'_>) -> PyResult<i32> {
        let mut variables = Argv::default();
        let status = pmix!(PMIx_server_setup_fork(&proc.0, &mut variables));
        for assignment in variables.iter_bytes() {
            let mut parts = assignment.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let pair = parts.next().zip(parts.next());
            let (name, value) =
                pair.ok_or_else(|| PyValueError::new_err("a variable has no value"))?;
            envin.set_item(name, value)?;
        }
        Ok(status.0)
    }

    /// Waits until the local rank proc has committed or terminated. Returns the status, and its values
    /// for other nodes as a pair of bytes and size. dataout is accepted for compatibility, and unused.
    #[pyo3(signature = (proc, dataout = None))]
    fn dmodex_request<'py>(
        &self,
        py: Python<'py>,
        proc: StructArg<CProc>,
        #[expect(unused_variables, reason = "OpenPMIx's binding has it")] dataout: Option<
            Object<'py>,
        >,
    ) -> PyResult<Object<'py>> {
        let start = start!(PMIx_server_dmodex_request(&proc.0));
        call::build_return_value(py, call::wait_for_call::<DmodexResult>(py, start)?)
    }

    /// Returns the status and the infos to pass to setup_local_support on each node of the namespace ns.
    fn setup_application<'py>(
        &self,
        py: Python<'py>,
        ns: Str,
        dicts: Infos,
    ) -> PyResult<Object<'py>> {
        let start = start!(PMIx_server_setup_application(ns.as_ptr(), dicts.as_ptr(), dicts.len()));
        call::build_return_value(py, call::wait_for_call::<SetupResult>(py, start)?)
    }

    /// Applies each PMIX_SET_ENVAR in ilist to the ranks of the namespace ns.
    fn setup_local_support(&self, py: Python<'_>, ns: Str, ilist: Infos) -> i32 {
        run_server_call!(
            py,
            PMIx_server_setup_local_support(ns.as_ptr(), ilist.as_ptr(), ilist.len())
        )
    }

    /// Adds job-level values to the namespaces that are registered later.
    fn register_resources(&self, py: Python<'_>, directives: Infos) -> i32 {
        run_server_call!(py, PMIx_server_register_resources(directives.as_ptr(), directives.len()))
    }

    /// Removes the resources that have the keys of directives.
    fn deregister_resources(&self, py: Python<'_>, directives: Infos) -> i32 {
        run_server_call!(
            py,
            PMIx_server_deregister_resources(directives.as_ptr(), directives.len())
        )
    }

    /// Returns the status and this node's network adapters.
    fn collect_inventory<'py>(&self, py: Python<'py>, pydirs: Infos) -> PyResult<Object<'py>> {
        let start = start!(PMIx_server_collect_inventory(pydirs.as_ptr(), pydirs.len()));
        call::build_return_value(py, call::wait_for_call::<InfoResult>(py, start)?)
    }

    /// Keeps what collect_inventory has returned on any node, for the ranks to query.
    fn deliver_inventory(&self, py: Python<'_>, pyinfo: Infos, pydirs: Infos) -> i32 {
        run_server_call!(
            py,
            PMIx_server_deliver_inventory(
                pyinfo.as_ptr(),
                pyinfo.len(),
                pydirs.as_ptr(),
                pydirs.len()
            )
        )
    }

    /// Copies the output pydata of the rank pysrc to the tools that have pulled it.
    fn iof_deliver(
        &self,
        py: Python<'_>,
        pysrc: StructArg<CProc>,
        pychannel: u16,
        pydata: StructArg<Bytes>,
        pydirs: Infos,
    ) -> i32 {
        run_server_call!(
            py,
            PMIx_server_IOF_deliver(&pysrc.0, pychannel, &pydata.0, pydirs.as_ptr(), pydirs.len())
        )
    }

    /// Defines the process set name.
    fn define_process_set(&self, py: Python<'_>, members: Procs, name: Str) -> i32 {
        call::run_detached(py, || {
            pmix!(PMIx_server_define_process_set(members.as_ptr(), members.len(), name.as_ptr()))
        })
        .0
    }

    /// Deletes the process set name.
    fn delete_process_set(&self, py: Python<'_>, name: Str) -> i32 {
        call::run_detached(py, || pmix!(PMIx_server_delete_process_set(name.as_ptr()))).0
    }
}
