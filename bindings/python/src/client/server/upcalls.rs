//! Passes the library's upcalls to the Python functions of a `PMIxServer`.
//!
//! Each function receives its arguments as a dictionary. It returns a status, or the status and a
//! result, and the upcall is then complete.

use std::{
    collections::BTreeMap,
    ffi::{c_char, c_int},
    mem::ManuallyDrop,
    ptr,
    sync::Arc,
};

use parking_lot::Mutex;
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{PyByteArray, PyCFunction, PyDict},
};
use wireup_abi::{
    boundary::{Context, catch_panic},
    callbacks::{
        CredentialCbFunc, InfoCbFunc, LookupCbFunc, OpCbFunc, SpawnCbFunc, ValidationCbFunc,
    },
    heap::{Argv, Bytes, MallocString},
    module::{Infos as InfoArray, ModexCbFunc, Module, Procs, ToolConnectionCbFunc, UpcallId},
    types::{
        CProc, Element,
        records::{App, Pdata, Query},
    },
};
use wireup_types::{Status, Value};

use crate::{
    Object,
    arguments::{ArrayArg, Callable, Infos, Str, StructArg},
    c_string::copy_c_string,
    call,
    results::copy_array,
    to_python,
};

type Result<T> = std::result::Result<T, Status>;
/// The functions by the names of their upcalls.
pub type Handlers = BTreeMap<String, Arc<Callable>>;

/// No thread waits for the GIL or runs Python code while it holds this lock.
static HANDLERS: Mutex<Handlers> = Mutex::new(BTreeMap::new());

pub fn replace_handlers(handlers: Handlers) {
    let old = std::mem::replace(&mut *HANDLERS.lock(), handlers);
    drop(old);
}

/// The upcalls that the library never makes for such a host, because its agents do that work.
const UNUSED_UPCALLS: &[&str] =
    &["directmodex", "connect", "disconnect", "deregisterevents", "group", "log"];

/// Returns the module that has the upcalls which `map` names, and their functions.
pub fn build_module(map: &Bound<'_, PyDict>) -> PyResult<(Module, Handlers)> {
    let (mut module, mut handlers) = (Module::default(), Handlers::new());
    for (name, function) in map {
        let name: String = name.extract()?;
        match &*name {
            "clientconnected" => module.client_connected = Some(on_client_connected),
            "clientfinalized" => module.client_finalized = Some(on_client_finalized),
            "abort" => module.abort = Some(on_abort),
            "fencenb" => module.fence_nb = Some(on_fence),
            "publish" => module.publish = Some(on_publish),
            "lookup" => module.lookup = Some(on_lookup),
            "unpublish" => module.unpublish = Some(on_unpublish),
            "spawn" => module.spawn = Some(on_spawn),
            "registerevents" => module.register_events = Some(on_register_events),
            "notifyevent" => module.notify_event = Some(on_notify_event),
            "query" => module.query = Some(on_query),
            "toolconnected" => module.tool_connected = Some(on_tool_connected),
            "jobcontrol" => module.job_control = Some(on_job_control),
            "getcredential" => module.get_credential = Some(on_get_credential),
            "validatecredential" => module.validate_credential = Some(on_validate_credential),
            "iofpull" => module.iof_pull = Some(on_iof_pull),
            "pushstdin" => module.push_stdin = Some(on_push_stdin),
            name if UNUSED_UPCALLS.contains(&name) => {}
            _ => {
                return Err(PyValueError::new_err(format!(
                    "map has the unsupported upcall {name:?}"
                )));
            }
        }
        handlers.insert(name, Arc::new(function.extract()?));
    }
    Ok((module, handlers))
}

/// An argument of an upcall.
enum Argument {
    One(Value),
    List(Vec<Value>),
    Data(Vec<u8>),
}

impl Argument {
    fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        match self {
            Self::One(value) => to_python::convert_value(py, value),
            Self::List(values) => to_python::convert_list(py, values),
            Self::Data(bytes) => Ok(PyByteArray::new(py, bytes).into_any()),
        }
    }
}

/// # Safety
/// `item` points to one `T`.
unsafe fn read_one<T: Element>(item: *const T) -> Result<Argument> {
    // SAFETY: the caller's contract.
    unsafe { &*item }.to_value().map(Argument::One)
}

/// # Safety
/// As for [`copy_array`].
unsafe fn read_list<T: Element>(items: *const T, count: usize) -> Result<Argument> {
    // SAFETY: the caller's contract.
    unsafe { copy_array(items, count) }.map(Argument::List)
}

/// # Safety
/// `keys` is NULL or a NULL-terminated array of strings.
unsafe fn read_keys(keys: *mut MallocString) -> Argument {
    // SAFETY: `Argv` is such a pointer, and is not freed here.
    let keys = unsafe { std::mem::transmute::<*mut MallocString, ManuallyDrop<Argv>>(keys) };
    Argument::List(keys.iter_bytes().map(|key| Value::String(key.into())).collect())
}

/// Passes `call` the function of upcall `name` and its arguments. An exception gives `PMIX_ERROR`.
fn with_handler<T>(
    name: &str,
    arguments: &[(&str, Argument)],
    call: impl for<'py> FnOnce(&Object<'py>, Bound<'py, PyDict>) -> PyResult<Result<T>>,
) -> Result<T> {
    let handler = HANDLERS.lock().get(name).cloned().ok_or(Status::ERR_NOT_SUPPORTED)?;
    let result = call::invoke_callback(&handler, |py, handler| {
        let dict = PyDict::new(py);
        arguments
            .iter()
            .try_for_each(|(key, argument)| dict.set_item(key, argument.to_python(py)?))?;
        call(handler, dict)
    });
    result.unwrap_or(Err(Status::ERROR))
}

fn check_status(status: i32) -> Result<()> {
    match Status(status) {
        Status::OPERATION_SUCCEEDED | Status::ERR_PARTIAL_SUCCESS => Ok(()),
        status => status.into_result(),
    }
}

/// Runs an upcall whose function returns only a status. The upcall needs no callback.
fn run_operation(name: &str, arguments: &[(&str, Argument)]) -> Result<()> {
    with_handler(name, arguments, |handler, dict| {
        let status = match name {
            "clientconnected" | "clientfinalized" => handler.call1((dict.get_item("proc")?,)),
            _ => handler.call1((dict,)),
        };
        status?.extract().map(check_status)
    })?;
    Err(Status::OPERATION_SUCCEEDED)
}

/// What a function can return after its status.
trait UpcallResult: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr> {}

impl<T: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>> UpcallResult for T {}

fn read_result<T: UpcallResult>(returned: &Object<'_>) -> PyResult<Result<T>> {
    let (status, result): (i32, Object<'_>) = returned.extract()?;
    check_status(status).map_or_else(|status| Ok(Err(status)), |()| result.extract().map(Ok))
}

/// Runs an upcall whose function returns the status and a result.
fn run_query<T: UpcallResult>(name: &str, arguments: &[(&str, Argument)]) -> Result<T> {
    with_handler(name, arguments, |handler, dict| {
        read_result(&match name {
            "query" => handler.call1((&dict, dict.get_item("queries")?)),
            _ => handler.call1((dict,)),
        }?)
    })
}

/// Runs `fencenb` on a thread of its own, because it waits for other nodes, which may be in the fence of
/// another namespace. The interpreter may end that thread at exit, so no Rust frame is on its stack.
fn start_fence_thread(
    arguments: &[(&str, Argument)],
    finish: impl Fn(Result<StructArg<Bytes>>) + Send + Sync + 'static,
) -> Result<()> {
    with_handler("fencenb", arguments, |handler, dict| {
        let py = handler.py();
        let on_return = PyCFunction::new_closure(py, None, None, move |returned, _| {
            let result = returned.get_item(0).and_then(|returned| read_result(&returned));
            let (result, error) = result
                .map_or_else(|error| (Err(Status::ERROR), Err(error)), |result| (result, Ok(())));
            call::run_detached(returned.py(), || finish(result));
            error
        })?;
        py.import("pmix._upcalls")?
            .call_method1("start_upcall_thread", (handler, dict, on_return))?;
        Ok(Ok(()))
    })
}

fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    catch_panic(body).into()
}

/// Defines each upcall from its C parameters and its body, which may read those and call its callback.
macro_rules! upcalls {
    ($($name:ident($($parameter:tt: $type:ty),*) $body:block)*) => {$(
        unsafe extern "C" fn $name($($parameter: $type),*) -> Status {
            // SAFETY: the library passes each array with its length, and keeps both valid until the
            // upcall is complete. It copies the arguments of a callback.
            guard(|| unsafe { $body })
        }
    )*};
}

type Done = OpCbFunc<UpcallId>;

upcalls! {
    on_client_connected(proc: Procs, _: usize, _: Done, _: UpcallId) {
        run_operation("clientconnected", &[("proc", read_one(proc)?)])
    }

    on_client_finalized(proc: Procs, _: usize, _: Done, _: UpcallId) {
        run_operation("clientfinalized", &[("proc", read_one(proc)?)])
    }

    on_abort(caller: Procs, _: usize, status: c_int, text: *const c_char, targets: Procs, count: usize, _: Done, _: UpcallId) {
        let (status, text) = (Value::Int(status), copy_c_string(text).unwrap_or_default());
        run_operation("abort", &[
            ("caller", read_one(caller)?),
            ("status", Argument::One(status)),
            ("msg", Argument::One(text.into())),
            ("targets", read_list(targets, count)?),
        ])
    }

    on_fence(procs: Procs, count: usize, info: InfoArray, ninfo: usize, data: *mut u8, size: usize, callback: ModexCbFunc, id: UpcallId) {
        let data = Bytes::from_raw(data, size);
        let arguments = [
            ("procs", read_list(procs, count)?),
            ("directives", read_list(info, ninfo)?),
            ("data", Argument::Data(data.items()?.into())),
        ];
        let finish = move |result: Result<StructArg<Bytes>>| match result {
            Ok(StructArg(data)) => callback(Status::SUCCESS, data.as_ptr(), data.len(), id, None, Context::NULL),
            Err(status) => callback(status, ptr::null(), 0, id, None, Context::NULL),
        };
        start_fence_thread(&arguments, finish)
    }

    on_publish(proc: Procs, info: InfoArray, ninfo: usize, _: Done, _: UpcallId) {
        run_operation("publish", &[("proc", read_one(proc)?), ("directives", read_list(info, ninfo)?)])
    }

    on_lookup(proc: Procs, keys: *mut MallocString, info: InfoArray, ninfo: usize, callback: LookupCbFunc<UpcallId>, id: UpcallId) {
        let arguments = [("proc", read_one(proc)?), ("keys", read_keys(keys)), ("directives", read_list(info, ninfo)?)];
        let found: ArrayArg<Pdata> = run_query("lookup", &arguments)?;
        callback(Status::SUCCESS, found.as_ptr(), found.len(), id);
        Ok(())
    }

    on_unpublish(proc: Procs, keys: *mut MallocString, info: InfoArray, ninfo: usize, _: Done, _: UpcallId) {
        let arguments = [("proc", read_one(proc)?), ("keys", read_keys(keys)), ("directives", read_list(info, ninfo)?)];
        run_operation("unpublish", &arguments)
    }

    on_spawn(proc: Procs, info: InfoArray, ninfo: usize, apps: *const App, count: usize, callback: SpawnCbFunc<UpcallId>, id: UpcallId) {
        let arguments = [("proc", read_one(proc)?), ("jobinfo", read_list(info, ninfo)?), ("apps", read_list(apps, count)?)];
        let name: Str = run_query("spawn", &arguments)?;
        callback(Status::SUCCESS, name.as_ptr(), id);
        Ok(())
    }

    on_register_events(codes: *const Status, count: usize, info: InfoArray, ninfo: usize, _: Done, _: UpcallId) {
        let codes = wireup_abi::boundary::slice(codes, count)?.iter().map(|&code| code.into()).collect();
        run_operation("registerevents", &[("codes", Argument::List(codes)), ("directives", read_list(info, ninfo)?)])
    }

    on_notify_event(code: Status, source: Procs, range: u8, info: InfoArray, ninfo: usize, _: Done, _: UpcallId) {
        run_operation("notifyevent", &[
            ("code", Argument::One(code.into())),
            ("source", read_one(source)?),
            ("range", Argument::One(Value::U8(range))),
            ("directives", read_list(info, ninfo)?),
        ])
    }

    on_query(source: Procs, queries: *const Query, count: usize, callback: InfoCbFunc<UpcallId>, id: UpcallId) {
        let results: Infos = run_query("query", &[("source", read_one(source)?), ("queries", read_list(queries, count)?)])?;
        callback(Status::SUCCESS, results.as_ptr(), results.len(), id, None, ptr::null_mut());
        Ok(())
    }

    on_job_control(source: Procs, targets: Procs, count: usize, info: InfoArray, ninfo: usize, _: InfoCbFunc<UpcallId>, _: UpcallId) {
        run_operation("jobcontrol", &[
            ("source", read_one(source)?),
            ("targets", read_list(targets, count)?),
            ("directives", read_list(info, ninfo)?),
        ])
    }

    on_get_credential(source: Procs, info: InfoArray, ninfo: usize, callback: CredentialCbFunc<UpcallId>, id: UpcallId) {
        let arguments = [("source", read_one(source)?), ("directives", read_list(info, ninfo)?)];
        let (StructArg::<Bytes>(mut credential), results): (_, Infos) = with_handler("getcredential", &arguments, |handler, dict| {
            let (status, credential, results): (i32, Object<'_>, Object<'_>) = handler.call1((dict,))?.extract()?;
            match check_status(status) {
                Ok(()) => Ok(Ok((credential.extract()?, results.extract()?))),
                Err(status) => Ok(Err(status)),
            }
        })?;
        callback(Status::SUCCESS, &mut credential, results.as_ptr(), results.len(), id);
        Ok(())
    }

    on_validate_credential(source: Procs, credential: *const Bytes, info: InfoArray, ninfo: usize, callback: ValidationCbFunc<UpcallId>, id: UpcallId) {
        let arguments = [("source", read_one(source)?), ("credential", read_one(credential)?), ("directives", read_list(info, ninfo)?)];
        let owner: Infos = run_query("validatecredential", &arguments)?;
        callback(Status::SUCCESS, owner.as_ptr(), owner.len(), id);
        Ok(())
    }

    on_iof_pull(sources: Procs, count: usize, info: InfoArray, ninfo: usize, channels: u16, _: Done, _: UpcallId) {
        run_operation("iofpull", &[
            ("sources", read_list(sources, count)?),
            ("channels", Argument::One(Value::U16(channels))),
            ("directives", read_list(info, ninfo)?),
        ])
    }

    on_push_stdin(source: Procs, targets: Procs, count: usize, info: InfoArray, ninfo: usize, bytes: *const Bytes, _: Done, _: UpcallId) {
        run_operation("pushstdin", &[
            ("source", read_one(source)?),
            ("targets", read_list(targets, count)?),
            ("directives", read_list(info, ninfo)?),
            ("payload", read_one(bytes)?),
        ])
    }
}

unsafe extern "C" fn on_tool_connected(
    info: InfoArray,
    ninfo: usize,
    callback: ToolConnectionCbFunc,
    id: UpcallId,
) {
    let status = guard(|| {
        // SAFETY: the library's array has that length.
        let directives = unsafe { read_list(info, ninfo) }?;
        let StructArg::<CProc>(name) = run_query("toolconnected", &[("directives", directives)])?;
        callback(Status::SUCCESS, Some(&name), id);
        Ok(())
    });
    if status != Status::SUCCESS {
        callback(status, None, id);
    }
}
