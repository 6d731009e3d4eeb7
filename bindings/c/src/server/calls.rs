//! `PMIx_server_*`.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::{ffi::OsStrExt, net::UnixStream};
use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use wireup_abi::callbacks::{DmodexResponseFn, OpCbFunc, SetupApplicationCbFunc};
use wireup_host::server::{ClientInfo, HostKind, Options, Server, encode_map, init_logging};
use wireup_protocol::{
    client::Event,
    tool::{Channels, Output},
};
use wireup_types::{DataType, Info, Proc, Range, Rank, Status, Value, keys};

use super::pending_upcalls;
use super::upcalls::Upcalls;
use super::{blocking_upcalls, is_set, print_diagnostic, read_directives, run_server_call};
use crate::Result;
use crate::boundary::{Context, Out, Str, guard, guard_or, guard_teardown, require, to_status};
use crate::calls::{OpCompletion, session};
use crate::heap::{Argv, Bytes, MallocArray, MallocString};
use crate::support::argv;
use crate::types::{CInfo, CProc, Purpose, SizeEstimator, read_infos, write_infos};
use wireup_abi::module::Module;

/// Read without a lock, because `PMIx_server_setup_fork` may run in a forked child.
static SERVER: ArcSwapOption<Server> = ArcSwapOption::const_empty();

/// The prefixes of the variables that `PMIx_server_setup_application` collects: those that
/// configure MPI and its fabric.
const FORWARDED_PREFIXES: [&str; 4] = ["OMPI_MCA_", "PMIX_MCA_", "UCX_", "FI_"];

pub(super) fn get_server() -> Result<Arc<Server>> {
    session::get_client().and_then(|_| get_server_in_any_process())
}

fn get_server_in_any_process() -> Result<Arc<Server>> {
    SERVER.load_full().ok_or(Status::ERR_INIT)
}

/// Delivers an event to the server's clients, if this process is a server. Returns the range in which
/// the process's own client must then raise the event.
pub fn notify_as_server(range: Range, build_event: impl FnOnce() -> Event) -> Result<Range> {
    let Ok(server) = get_server() else { return Ok(range) };
    server.notify_clients(range, build_event())?;
    Ok(Range::ProcLocal)
}

/// Returns the path of the file that this library was loaded from.
fn find_library_path() -> Option<PathBuf> {
    // SAFETY: `dladdr` fills the struct, and `dli_fname` is valid while the library is loaded.
    unsafe {
        let mut symbol_info = std::mem::zeroed();
        (libc::dladdr(find_library_path as *const _, &mut symbol_info) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(symbol_info.dli_fname).to_bytes()).into())
    }
}

fn report_init_error(error: impl std::fmt::Display) -> Status {
    print_diagnostic(format_args!("PMIx_server_init failed: {error}"));
    Status::ERR_INIT
}

fn start_server(
    upcalls: Upcalls,
    log_filter: Option<String>,
    info: &[Info],
) -> std::result::Result<(), String> {
    let options =
        Options::new(&find_library_path().ok_or("dladdr cannot find the path of this library")?)
            .map_err(|error| error.to_string())?;
    let me = upcalls.progress.me();
    let namespace = Info::find(info, keys::SERVER_NSPACE).and_then(Value::as_str);
    let rank = Info::find(info, keys::SERVER_RANK).and_then(|r| r.as_integer()?.try_into().ok());
    let name = Proc::new(namespace.unwrap_or(&me.namespace), rank.map_or(me.rank, Rank));
    let listener = upcalls.module.listener;
    let server = Server::start(name, options, Arc::new(upcalls), log_filter, listener.is_some());
    let server =
        Arc::new(server.map_err(|error| format!("cannot create a listening socket: {error}"))?);
    SERVER.store(Some(server.clone()));
    if let Some((listen, socket)) = listener.zip(server.client_listener()) {
        // SAFETY: the socket stays open until `PMIx_server_finalize`.
        let status = unsafe { listen(socket.as_raw_fd(), handle_connection, Context::NULL) };
        status.into_result().map_err(|status| format!("the listener upcall returned {status}"))?;
    }
    Ok(())
}

/// A `pmix_connection_cbfunc_t`. The library takes ownership of `descriptor`.
unsafe extern "C" fn handle_connection(descriptor: c_int, _: Context) {
    if descriptor >= 0 {
        // SAFETY: the caller's contract.
        let socket = unsafe { UnixStream::from_raw_fd(descriptor) };
        guard_or((), || get_server()?.forward_connection(socket).map_err(|_| Status::ERROR));
    }
}

/// Starts the server. It copies `module`, and reads the `WIREUP_*` settings from this process's
/// environment. On `PMIX_ERR_INIT` the reason is printed to standard error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_init(
    module: *const Module,
    info: *const CInfo,
    ninfo: usize,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let info =
            unsafe { read_directives(info, ninfo, &[keys::SERVER_NSPACE, keys::SERVER_RANK]) }?;
        session::check_init_allowed()?;
        if SERVER.load().is_some() {
            return Err(Status::ERR_EXISTS);
        }
        // SAFETY: the caller's contract.
        let module = unsafe { Module::read(module) };
        // This precedes the singleton client, which would otherwise set up a rank's logging.
        let log_filter = init_logging().map_err(report_init_error)?;
        let upcalls = Upcalls { module, progress: session::acquire_singleton()? };
        start_server(upcalls, log_filter, &info).map_err(|error| {
            let status = report_init_error(error);
            SERVER.store(None);
            session::release_reference().err().unwrap_or(status)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_server_finalize() -> Status {
    guard_teardown(|| {
        session::check_init_allowed()?;
        SERVER.swap(None).ok_or(Status::ERR_INIT)?.close();
        blocking_upcalls::join_threads();
        let released = session::release_reference();
        pending_upcalls::drop_pending_upcalls();
        released
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_generate_regex(list: Str, map: Out<MallocString>) -> Status {
    guard(|| map.set(MallocString::new(encode_map(list.to_parsable_str()?))?))
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_generate_ppn(list: Str, map: Out<MallocString>) -> Status {
    PMIx_generate_regex(list, map)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_register_nspace(
    name: Str,
    local_size: c_int,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    run_server_call(callback, context, || {
        // SAFETY: the caller's contract.
        let info = unsafe { read_infos(info, ninfo) }?;
        get_server()?.register_namespace(name.name()?, require(local_size.try_into().ok())?, &info)
    })
}

/// For the calls that return `void`, and so must also report a failure through `callback`.
fn run_and_always_complete(
    callback: Option<OpCbFunc>,
    context: Context,
    work: impl FnOnce() -> Result,
) {
    OpCompletion(callback, context).defer(guard_teardown(work));
}

/// If the namespace's agent serves no other, waits up to 20 seconds for it to exit, and then kills it.
#[unsafe(no_mangle)]
pub extern "C" fn PMIx_server_deregister_nspace(
    name: Str,
    callback: Option<OpCbFunc>,
    context: Context,
) {
    run_and_always_complete(callback, context, || get_server()?.deregister_namespace(name.name()?));
}

/// Registers a local rank, before or after its namespace. It may start an agent as `uid` and `gid`,
/// and waits until the agent listens. Upcalls about this rank receive `server_object`.
#[unsafe(no_mangle)]
pub extern "C" fn PMIx_server_register_client(
    proc: Option<&CProc>,
    uid: libc::uid_t,
    gid: libc::gid_t,
    server_object: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    run_server_call(callback, context, || {
        get_server()?.register_client(
            ClientInfo { proc: require(proc)?.to_proc()?, server_object },
            (uid, gid),
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_server_deregister_client(
    proc: Option<&CProc>,
    callback: Option<OpCbFunc>,
    context: Context,
) {
    run_and_always_complete(callback, context, || {
        get_server()?.deregister_client(&require(proc)?.to_proc()?)
    });
}

/// Adds the variables that `proc` needs to `env`. You may call it in the forked child, as Slurm
/// does: it takes no lock and needs no other thread.
#[unsafe(no_mangle)]
pub extern "C" fn PMIx_server_setup_fork(proc: Option<&CProc>, env: Option<&mut Argv>) -> Status {
    guard(|| {
        let (variables, env) =
            (get_server_in_any_process()?.setup_fork(&require(proc)?.to_proc()?)?, require(env)?);
        (variables.iter()).try_for_each(|(name, value)| {
            argv::set_variable(env, name.as_bytes(), value.as_bytes(), true)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_server_dmodex_request(
    proc: Option<&CProc>,
    callback: Option<DmodexResponseFn>,
    context: Context,
) -> Status {
    guard(|| {
        let (client, callback) = (session::get_client()?, require(callback)?);
        let proc = require(proc)?.to_proc()?;
        let may_block = HostKind::from_namespace(&proc.namespace).is_modex_response_blocking();
        get_server()?.export_modex(
            &proc,
            Box::new(move |block| {
                let respond = move || {
                    let blob = block.and_then(|block| Bytes::copy(&block));
                    let (status, blob) = (to_status(&blob), blob.unwrap_or_default());
                    // SAFETY: the blob has that length, and outlives the call.
                    unsafe { callback(status, blob.as_ptr(), blob.len(), context) };
                };
                if may_block {
                    blocking_upcalls::spawn_thread(respond)
                } else {
                    client.defer(respond)
                }
            }),
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_setup_application(
    name: Str,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<SetupApplicationCbFunc>,
    context: Context,
) -> Status {
    unsafe extern "C" fn release(_: Status, results: *mut c_void) {
        // SAFETY: the resource manager passes the box that it has received, once.
        drop(unsafe { Box::from_raw(results.cast::<MallocArray<CInfo>>()) });
    }

    guard(|| {
        get_server().and(name.name())?;
        let (supported_keys, callback) =
            ([keys::SETUP_APP_ENVARS, keys::SETUP_APP_ALL], require(callback)?);
        // SAFETY: the caller's contract.
        let info = unsafe { read_directives(info, ninfo, &supported_keys) }?;
        let is_requested = supported_keys.iter().any(|key| is_set(&info, key));
        let forwarded = std::env::vars_os().filter(|(name, _)| {
            is_requested
                && FORWARDED_PREFIXES
                    .iter()
                    .any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
        });
        let results = forwarded.map(|(name, value)| {
            let text = |text: &OsStr| Value::String(text.as_bytes().into());
            let fields = vec![text(&name), text(&value), Value::Byte(b':')];
            Info::new(keys::SET_ENVAR, Value::Record(DataType::ENVAR, fields))
        });
        let results = Box::new(write_infos(&results.collect::<Vec<_>>())?);
        session::get_client()?.defer(move || {
            let (info, ninfo) = (results.as_ptr(), results.len());
            let results = Box::into_raw(results).cast();
            // SAFETY: the array has that length, and lasts until it is released.
            unsafe { callback(Status::SUCCESS, info, ninfo, context, Some(release), results) };
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_setup_local_support(
    name: Str,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    let read_variable = |info: &Info| match &info.value {
        Value::Record(DataType::ENVAR, fields) => {
            Some((fields.first()?.as_str()?.to_owned(), fields.get(1)?.as_str()?.to_owned()))
        }
        _ => None,
    };
    run_server_call(callback, context, || {
        // SAFETY: the caller's contract.
        let info = unsafe { read_directives(info, ninfo, &[keys::SET_ENVAR]) }?;
        let edits = [keys::ADD_ENVAR, keys::UNSET_ENVAR, keys::PREPEND_ENVAR, keys::APPEND_ENVAR];
        if edits.iter().any(|key| Info::find(&info, key).is_some()) {
            return Err(Status::ERR_NOT_SUPPORTED);
        }
        let variables = info.iter().filter(|info| info.key == keys::SET_ENVAR).map(read_variable);
        get_server()?.add_variables(name.name()?, &require(variables.collect())?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_IOF_deliver(
    source: Option<&CProc>,
    channel: Channels,
    bytes: Option<&Bytes>,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    run_server_call(callback, context, || {
        // SAFETY: the caller's contract.
        let info = unsafe { read_directives(info, ninfo, &[keys::IOF_COMPLETE]) }?;
        let complete = is_set(&info, keys::IOF_COMPLETE);
        let (source, bytes) = (require(source)?.to_proc()?, require(bytes)?);
        SizeEstimator::check_items(std::slice::from_ref(bytes), Purpose::Send)?;
        let bytes = bytes.items()?.to_vec();
        get_server()?.deliver(&Output { source, channel, bytes: bytes.into(), complete });
        Ok(())
    })
}
