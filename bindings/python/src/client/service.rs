//! Publishing, spawning, connecting, querying and credentials.

use pyo3::prelude::*;
use wireup_abi::{
    heap::{Argv, Bytes},
    types::{
        CProc, Element,
        records::{App, Query},
    },
};
use wireup_types::{DataType, Status, Value};

use super::Client;
use crate::{
    Object,
    arguments::{ArrayArg, Callable, Infos, Keys, Members, Procs, StructArg},
    call, from_python,
    results::{
        CredentialResult, InfoResult, LookupResult, OpResult, SpawnResult, ValidationResult,
    },
};

blocking_and_nb! {
    /// Publishes each of dicts that is not a directive, for other processes to look up.
    publish, publish_nb(dicts: Infos) -> OpResult = PMIx_Publish_nb(dicts.as_ptr(), dicts.len());

    /// Removes keys that the caller has published, or all of them if pykeys is empty.
    unpublish, unpublish_nb(pykeys: Keys, dicts: Infos) -> OpResult
        = PMIx_Unpublish_nb(pykeys.0.as_ptr(), dicts.as_ptr(), dicts.len());

    /// Connects peers across their namespaces. All of them must call this.
    connect, connect_nb(peers: Members, pyinfo: Infos) -> OpResult
        = PMIx_Connect_nb(peers.0.as_ptr(), peers.0.len(), pyinfo.as_ptr(), pyinfo.len());

    /// Undoes a connect.
    disconnect, disconnect_nb(peers: Members, pyinfo: Infos) -> OpResult
        = PMIx_Disconnect_nb(peers.0.as_ptr(), peers.0.len(), pyinfo.as_ptr(), pyinfo.len());

    /// Queries the job and the system. Each query has "keys", and may have "qualifiers".
    query, query_nb(pyq: ArrayArg<Query>) -> InfoResult = PMIx_Query_info_nb(pyq.as_ptr(), pyq.len());

    /// Writes messages to the channels that their keys name.
    log, log_nb(pydata: Infos, pydirs: Infos) -> OpResult
        = PMIx_Log_nb(pydata.as_ptr(), pydata.len(), pydirs.as_ptr(), pydirs.len());

    /// Signals or terminates processes, or registers files for removal.
    job_control, job_control_nb(pytargets: Procs, pydirs: Infos) -> InfoResult
        = PMIx_Job_control_nb(pytargets.as_ptr(), pytargets.len(), pydirs.as_ptr(), pydirs.len());

    /// Gets a credential that identifies the caller.
    get_credential, get_credential_nb(pyinfo: Infos) -> CredentialResult
        = PMIx_Get_credential_nb(pyinfo.as_ptr(), pyinfo.len());

    /// Validates a credential, and returns its owner.
    validate_credential, validate_credential_nb(pycred: StructArg<Bytes>, pyinfo: Infos) -> ValidationResult
        = PMIx_Validate_credential_nb(&pycred.0, pyinfo.as_ptr(), pyinfo.len());
}

#[allow(non_snake_case, reason = "callers may pass the argument by name")]
mod spawning {
    use super::*;

    blocking_and_nb! {
        /// Starts a job, and returns its namespace. Each app has "cmd" and "maxprocs", and may have
        /// "argv", "env", "cwd" and "info".
        spawn, spawn_nb(jobInfo: Infos, pyapps: ArrayArg<App>) -> SpawnResult
            = PMIx_Spawn_nb(jobInfo.as_ptr(), jobInfo.len(), pyapps.as_ptr(), pyapps.len());
    }
}

/// Returns the entry for `key` in `found` or, as in C, an entry with no value.
fn find_entry(found: &[Value], key: &str) -> Value {
    let has_key = |entry: &&Value| match entry {
        Value::Record(_, fields) => fields.get(1).and_then(Value::as_str) == Some(key),
        _ => false,
    };
    found.iter().find(has_key).cloned().unwrap_or_else(|| {
        let empty_proc = CProc::default().to_value().unwrap_or_default();
        Value::Record(DataType::PDATA, vec![empty_proc, key.into(), Value::Undef])
    })
}

#[pymethods]
impl Client {
    /// Looks up the "key" of each item in data. Returns the status and, if any key was found, one
    /// entry per item. The type of an entry that was not found is PMIX_UNDEF.
    fn lookup<'py>(
        &self,
        py: Python<'py>,
        data: Vec<Object<'py>>,
        dicts: Infos,
    ) -> PyResult<Object<'py>> {
        let keys = data.iter().map(from_python::extract_key).collect::<PyResult<Vec<_>>>()?;
        let Ok(argv) = Argv::new(keys.iter().map(String::as_bytes)) else {
            return call::build_return_value(py, (Status::ERR_NOMEM, LookupResult::default()));
        };
        let start = start!(PMIx_Lookup_nb(argv.as_ptr(), dicts.as_ptr(), dicts.len()));
        let (status, LookupResult(found)) = call::wait_for_call(py, start)?;
        let entries = keys.iter().filter(|_| !found.is_empty()).map(|key| find_entry(&found, key));
        call::build_return_value(py, (status, LookupResult(entries.collect())))
    }

    /// Looks up pykeys, and passes the status, the entries found and cbdata to cbfunc.
    #[pyo3(signature = (pykeys, dicts, cbfunc, cbdata = None))]
    fn lookup_nb(
        &self,
        py: Python<'_>,
        pykeys: Keys,
        dicts: Infos,
        cbfunc: Callable,
        cbdata: Option<Py<PyAny>>,
    ) -> i32 {
        let start = start!(PMIx_Lookup_nb(pykeys.0.as_ptr(), dicts.as_ptr(), dicts.len()));
        call::start_with_callback::<LookupResult>(py, start, cbfunc, cbdata)
    }
}
