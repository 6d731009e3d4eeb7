//! `PMIx_tool_*` and `PMIx_IOF_*`. A tool is attached to one server at a time.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::{Arc, atomic::Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use wireup_abi::callbacks::{HdlrRegCbFunc, IofCbFunc, OpCbFunc};
use wireup_host::tools::{Address, Tool, parse_launcher_name, wait_for_launcher};
use wireup_protocol::tool::{Channels, Output, ToolMessage, URI_PREFIX};
use wireup_sys::rank_environment::DEBUGGER_DAEMON_VARIABLE;
use wireup_types::{Info, Proc, Status, Value, keys};

use super::{print_diagnostic, read_directives, run_and_complete};
use crate::Result;
use crate::boundary::{Context, Out, guard, guard_teardown, require, run_guarded, to_status};
use crate::calls::{
    attachment::{
        ATTACHED_TOOL, MAY_START_LAUNCHER, are_child_launchers, call_as_tool, raise_tool_event,
    },
    session,
};
use crate::heap::{self, Bytes};
use crate::types::{CInfo, CProc, read_procs, write_infos};

/// The directives that `PMIx_tool_init` and `PMIx_tool_attach_to_server` support.
const DIRECTIVES: &[&str] = &[
    keys::SERVER_PIDINFO,
    keys::SERVER_NSPACE,
    keys::SERVER_URI,
    keys::TOOL_DO_NOT_CONNECT,
    keys::TOOL_CONNECT_OPTIONAL,
    keys::LAUNCHER,
];

/// The directives that say where a tool attaches.
const SERVER_DIRECTIVES: [&str; 4] =
    [keys::SERVER_PIDINFO, keys::SERVER_NSPACE, keys::SERVER_URI, keys::TOOL_DO_NOT_CONNECT];

struct ToolState {
    initialized: bool,
    iof_handlers: BTreeMap<usize, IofCbFunc>,
    last_id: usize,
}

/// Never held across a callback or a wait.
static STATE: Mutex<ToolState> =
    Mutex::new(ToolState { initialized: false, iof_handlers: BTreeMap::new(), last_id: 0 });

fn get_attached_tool() -> Result<Arc<Tool>> {
    session::get_client()?;
    let state = STATE.lock();
    let error = if state.initialized { Status::ERR_UNREACH } else { Status::ERR_INIT };
    ATTACHED_TOOL.lock().clone().ok_or(error)
}

/// Replaces the server connection, which cancels all IOF subscriptions.
fn replace_tool(tool: Option<Arc<Tool>>) {
    let mut state = STATE.lock();
    state.iof_handlers.clear();
    let _old = std::mem::replace(&mut *ATTACHED_TOOL.lock(), tool);
    drop(state);
}

fn detach_from_server() {
    let tool = ATTACHED_TOOL.lock().clone();
    tool.inspect(|tool| tool.detach());
    replace_tool(None);
}

/// Attaches to the server that `info` names, or else to the only one that has a job of this user.
fn attach_to_server(info: &[Info]) -> Result<Arc<Tool>> {
    let pid = Info::find(info, keys::SERVER_PIDINFO).map(Value::as_integer);
    let name = Info::find(info, keys::SERVER_NSPACE).map(Value::as_str);
    let uri = Info::find(info, keys::SERVER_URI);
    let name = name.or(uri.map(|uri| uri.as_str()?.strip_prefix(URI_PREFIX)));
    let (pid, name) = (pid.map(require).transpose()?, name.map(require).transpose()?);
    let addresses = Address::list_all().map_err(|_| Status::ERR_UNREACH)?;
    let (mut tools, mut error) = (Vec::new(), Status::ERR_UNREACH);
    for address in
        addresses.iter().filter(|address| pid.is_none_or(|pid| pid == address.pid.into()))
    {
        let client = session::get_client()?;
        match Tool::attach(address, move |message| match message {
            ToolMessage::Output(id, output) => {
                client.defer(move || _ = invoke_iof_handler(id, &output))
            }
            ToolMessage::Event(event) => raise_tool_event(&client, &event),
            _ => {}
        }) {
            Ok(tool) if name.is_none_or(|name| *tool.host.namespace == *name) => tools.push(tool),
            Err(status) if pid.is_some() => error = status,
            _ => {}
        }
    }
    if tools.len() > 1 {
        print_diagnostic(
            "several servers run your jobs; choose with PMIX_SERVER_PIDINFO (see `wireup ps`)",
        );
        return Err(Status::ERR_BAD_PARAM);
    }
    let tool = Arc::new(tools.pop().ok_or(error)?);
    replace_tool(Some(tool.clone()));
    Ok(tool)
}

fn invoke_iof_handler(id: usize, output: &Output) -> Result {
    let handler = require(STATE.lock().iof_handlers.get(&id).copied())?;
    let (mut source, mut bytes) = (CProc::new(&output.source)?, Bytes::copy(&output.bytes)?);
    let info =
        write_infos(output.complete.then(|| Info::new(keys::IOF_COMPLETE, true)).as_slice())?;
    // SAFETY: `source`, `bytes` and `info` outlive the call.
    unsafe { handler(id, output.channel.0, &mut source, &mut bytes, info.as_ptr(), info.len()) };
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_tool_init(
    me: Out<CProc>,
    info: *const CInfo,
    ninfo: usize,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let info = unsafe { read_directives(info, ninfo, DIRECTIVES) }?;
        session::check_init_allowed()?;
        if STATE.lock().initialized {
            return Err(Status::ERR_EXISTS);
        }
        let has_flag = |key| super::is_set(&info, key);
        let names_server = SERVER_DIRECTIVES.iter().any(|key| Info::find(&info, key).is_some());
        if !names_server && std::env::var_os(DEBUGGER_DAEMON_VARIABLE).is_some() {
            // A debugger's daemon is a rank, whose server is its node's agent.
            let name = CProc::new(session::acquire_client()?.me());
            STATE.lock().initialized = true;
            return name.map(|name| me.set_optional(name));
        }
        let client = session::acquire_singleton()?;
        let name = match (!has_flag(keys::TOOL_DO_NOT_CONNECT)).then(|| attach_to_server(&info)) {
            Some(Ok(tool)) => tool.me.clone(),
            Some(Err(status)) if !has_flag(keys::TOOL_CONNECT_OPTIONAL) => {
                return session::release_reference().and(Err(status));
            }
            _ => client.me().clone(),
        };
        STATE.lock().initialized = true;
        MAY_START_LAUNCHER.store(has_flag(keys::LAUNCHER), Ordering::Relaxed);
        // A debugger passes its URI to the launcher that it starts.
        let uri = Value::from(format!("{URI_PREFIX}{}", name.namespace));
        for key in [keys::SERVER_URI, keys::MYSERVER_URI] {
            client.store_internal(client.me(), key, &uri)?;
        }
        CProc::new(&name).map(|name| me.set_optional(name))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_tool_finalize() -> Status {
    guard_teardown(|| {
        session::check_init_allowed()?;
        if !std::mem::take(&mut STATE.lock().initialized) {
            return Err(Status::ERR_INIT);
        }
        MAY_START_LAUNCHER.store(false, Ordering::Relaxed);
        detach_from_server();
        session::release_reference()
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_tool_attach_to_server(
    me: Out<CProc>,
    server: Out<CProc>,
    info: *const CInfo,
    ninfo: usize,
) -> Status {
    guard(|| {
        if session::get_client().is_err() || !STATE.lock().initialized {
            return Err(Status::ERR_INIT);
        }
        // SAFETY: the caller's contract.
        let tool = attach_to_server(&unsafe { read_directives(info, ninfo, DIRECTIVES) }?)?;
        me.set_optional(CProc::new(&tool.me)?);
        server.set_optional(CProc::new(&tool.host)?);
        Ok(())
    })
}

/// Attaches to the server whose namespace is that of `server`. If that is a launcher that this tool has
/// started, the call first waits until it listens, or for `PMIX_TIMEOUT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_tool_set_server(
    server: Option<&CProc>,
    info: *const CInfo,
    ninfo: usize,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let info =
            unsafe { read_directives(info, ninfo, &[keys::WAIT_FOR_CONNECTION, keys::TIMEOUT]) }?;
        let namespace = require(server)?.to_proc()?.namespace;
        let selector = match (get_attached_tool(), parse_launcher_name(&namespace)) {
            (Err(Status::ERR_INIT), _) => return Err(Status::ERR_INIT),
            (Ok(tool), _) if tool.host.namespace == namespace => return Ok(()),
            (_, Some(pid)) => {
                let seconds = Info::find(&info, keys::TIMEOUT)
                    .and_then(|value| value.as_integer()?.try_into().ok());
                wait_for_launcher(
                    pid,
                    seconds.filter(|&seconds| seconds > 0).map(Duration::from_secs),
                )?;
                Info::new(keys::SERVER_PIDINFO, Value::Pid(pid))
            }
            (_, None) => Info::new(keys::SERVER_NSPACE, &*namespace),
        };
        attach_to_server(&[selector]).map(drop)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_tool_disconnect(server: Option<&CProc>) -> Status {
    guard(|| {
        let is_attached = require(server)?.to_proc()? == get_attached_tool()?.host;
        is_attached.then(detach_from_server).ok_or(Status::ERR_NOT_FOUND)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_tool_is_connected() -> bool {
    get_attached_tool().is_ok_and(|tool| tool.is_attached())
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_tool_get_servers(servers: Out<*mut CProc>, count: Out<usize>) -> Status {
    guard(|| {
        servers.check_non_null().and(count.check_non_null())?;
        servers.set(heap::malloc_box(CProc::new(&get_attached_tool()?.host)?)?).and(count.set(1))
    })
}

/// If `callback` is NULL, returns the handler's ID instead of `PMIX_SUCCESS`. The arguments of
/// `handler` are valid only until it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_IOF_pull(
    procs: *const CProc,
    nprocs: usize,
    info: *const CInfo,
    ninfo: usize,
    channels: Channels,
    handler: Option<IofCbFunc>,
    callback: Option<HdlrRegCbFunc>,
    context: Context,
) -> Status {
    let result = run_guarded(|| {
        let (tool, handler) = (get_attached_tool()?, require(handler)?);
        // SAFETY: the caller's contract.
        let procs =
            unsafe { read_directives(info, ninfo, &[]).and(read_procs(procs, nprocs, &tool.me)) }?;
        if channels.overlaps(Channels::STDIN) {
            return Err(Status::ERR_NOT_SUPPORTED);
        }
        require(procs.first())?;
        let mut state = STATE.lock();
        state.last_id += 1;
        let id = state.last_id;
        state.iof_handlers.insert(id, handler);
        drop(state);
        let pull = move || {
            tool.pull(id, procs, channels)
                .inspect_err(|_| _ = STATE.lock().iof_handlers.remove(&id))
        };
        let Some(callback) = callback else { return pull().map(|()| Status(id as i32)) };
        // Subscribing on the progress thread makes `callback` run before the first output is
        // delivered.
        session::get_client()?.defer(move || {
            let status = to_status(&pull());
            // SAFETY: the C caller passed the function together with this `cbdata`.
            unsafe { callback(status, id, context) }
        });
        Ok(Status::SUCCESS)
    });
    result.unwrap_or_else(|status| status)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_IOF_deregister(
    id: usize,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    run_and_complete(callback, context, || {
        // SAFETY: the caller's contract.
        let tool = unsafe { read_directives(info, ninfo, &[]) }.and(get_attached_tool())?;
        STATE.lock().iof_handlers.remove(&id).ok_or(Status::ERR_NOT_FOUND)?;
        // An error means that the connection is closed, which also ends the output.
        let _disconnected = tool.stop(id);
        Ok(())
    })
}

fn push_input(targets: &[Proc], bytes: &[u8]) -> Result {
    call_as_tool(&session::get_client()?, |tool| tool.push_input(targets, bytes))
        .unwrap_or(Err(Status::ERR_UNREACH))
}

/// Pushes this process's standard input to `targets`, until it ends or a push fails.
fn forward_standard_input(targets: &[Proc]) -> Result {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let length = match io::stdin().read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result.unwrap_or(0),
        };
        push_input(targets, &buffer[..length])?;
        if length == 0 {
            return Ok(());
        }
    }
}

/// Writes `bytes` to the standard input of `targets`. `PMIX_IOF_COMPLETE` or an empty `bytes` closes
/// it. With `PMIX_IOF_PUSH_STDIN`, a thread forwards this process's standard input instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_IOF_push(
    targets: *const CProc,
    ntargets: usize,
    bytes: Option<&Bytes>,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    run_and_complete(callback, context, || {
        let (tool, supported_keys) =
            (get_attached_tool()?, [keys::IOF_COMPLETE, keys::IOF_PUSH_STDIN]);
        // SAFETY: the caller's contract.
        let (targets, info) = unsafe {
            (
                read_procs(targets, ntargets, &tool.me)?,
                read_directives(info, ninfo, &supported_keys)?,
            )
        };
        require(targets.first())?;
        let is_complete = super::is_set(&info, keys::IOF_COMPLETE);
        if super::is_set(&info, keys::IOF_PUSH_STDIN) && !is_complete {
            if are_child_launchers(&targets) {
                return Ok(());
            }
            let thread = std::thread::Builder::new().name("wireup-stdin".into());
            return thread
                .spawn(move || forward_standard_input(&targets))
                .map(drop)
                .map_err(|_| Status::ERR_OUT_OF_RESOURCE);
        }
        let bytes = bytes.map(Bytes::items).transpose()?.or(is_complete.then_some(&[]));
        let bytes = require(bytes)?;
        push_input(&targets, bytes)?;
        if is_complete && !bytes.is_empty() { push_input(&targets, &[]) } else { Ok(()) }
    })
}
