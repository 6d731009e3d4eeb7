//! Upcalls into the resource manager. They run on the progress thread, except for those in
//! [`blocking_upcalls`].

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use wireup_host::{
    server::{Callback, ClientInfo, ResourceManager},
    tools::ToolCredentials,
};
use wireup_protocol::{
    service::{CredentialOwner, ServiceResponse},
    tool::Channels,
    upcall::{Upcall, UpcallKind},
};
use wireup_types::{Info, Proc, Rank, Status, Value, alloc_check, keys};

use super::pending_upcalls::{Arguments, complete_upcall, make_upcall, op_callback};
use super::{blocking_upcalls, service_upcalls};
use crate::Result;
use crate::boundary::{Context, require, slice};
use crate::heap::Bytes;
use crate::types::{CProc, Element, Purpose, read_infos};
use wireup_abi::module::{ClientEventFn, Infos, Module, UpcallId};

unsafe extern "C" fn modex_callback(
    status: Status,
    data: *const u8,
    len: usize,
    upcall_id: UpcallId,
    release: Option<extern "C" fn(Context)>,
    context: Context,
) {
    // SAFETY: the caller's contract.
    let data = status.into_result().and_then(|()| unsafe { slice(data, len) });
    complete_upcall(
        upcall_id,
        data.and_then(|data| alloc_check::check_available(2 * len).map(|()| data.into())),
    );
    if let Some(release) = release {
        // Slurm calls this function while it holds a lock that its `release` also takes.
        crate::calls::session::defer_or_run(move || release(context));
    }
}

extern "C" fn tool_connection_callback(status: Status, proc: Option<&CProc>, upcall_id: UpcallId) {
    complete_upcall(
        upcall_id,
        status.into_result().and_then(|()| require(proc)?.to_proc().map(Value::Proc)),
    );
}

/// The credential is copied. The resource manager still owns the original.
unsafe extern "C" fn credential_callback(
    status: Status,
    credential: *mut Bytes,
    _: Infos,
    _: usize,
    upcall_id: UpcallId,
) {
    // SAFETY: the caller's contract.
    let credential = unsafe { credential.as_ref() };
    complete_upcall(
        upcall_id,
        status.into_result().and_then(|()| require(credential)?.to_value_for(Purpose::Send)),
    );
}

unsafe extern "C" fn validation_callback(
    status: Status,
    info: Infos,
    ninfo: usize,
    upcall_id: UpcallId,
) {
    // SAFETY: the caller's contract.
    let read = |()| unsafe { read_infos(info, ninfo) }.map(Value::from);
    complete_upcall(upcall_id, status.into_result().and_then(read));
}

fn copy_bytes(value: Value) -> Vec<u8> {
    value.as_bytes().unwrap_or_default().to_vec()
}

/// A missing ID becomes `u32::MAX`, and a missing process name becomes an empty one.
fn read_credential_owner(results: &Value) -> CredentialOwner {
    let find = |key| results.infos().find(|info| info.key == key).map(|info| &info.value);
    let id = |key| find(key).and_then(|id| id.as_integer()?.try_into().ok()).unwrap_or(u32::MAX);
    let proc = find(keys::PROCID).and_then(|proc| proc.procs().next().cloned());
    let proc = proc.unwrap_or_else(|| Proc::new("", Rank::UNDEF));
    CredentialOwner { proc, uid: id(keys::USERID), gid: id(keys::GRPID) }
}

pub struct Upcalls {
    pub module: Module,
    pub progress: wireup_client::Client,
}

impl Upcalls {
    /// [Makes an upcall](make_upcall) on the progress thread.
    fn defer_upcall(
        &self,
        procs: Vec<Proc>,
        info: Vec<Info>,
        call: impl FnOnce(&Arguments, UpcallId) -> Result<Status> + Send + 'static,
        callback: impl FnOnce(Result<Value>) + Send + 'static,
    ) {
        self.progress.defer(move || make_upcall(&procs, &info, call, callback));
    }

    fn notify_client_event(
        &self,
        ClientInfo { proc, server_object }: ClientInfo,
        upcall: Option<ClientEventFn>,
        callback: Callback<()>,
    ) {
        let call = move |Arguments { procs, .. }: &Arguments, upcall_id| {
            let upcall = upcall.ok_or(Status::ERR_NOT_SUPPORTED)?;
            // SAFETY: the arguments are those of the upcall's C type.
            Ok(unsafe { upcall(procs.as_ptr(), server_object, op_callback, upcall_id) })
        };
        self.defer_upcall(vec![proc], Vec::new(), call, |result| callback(result.map(drop)));
    }
}

impl ResourceManager for Upcalls {
    fn notify_connected(&self, client: ClientInfo, callback: Callback<()>) {
        let Some(upcall) = self.module.client_connected2 else {
            return self.notify_client_event(client, self.module.client_connected, callback);
        };
        let call = move |Arguments { procs, .. }: &Arguments, upcall_id| {
            // SAFETY: the arguments are those of the upcall's C type.
            Ok(unsafe {
                upcall(procs.as_ptr(), client.server_object, ptr::null(), 0, op_callback, upcall_id)
            })
        };
        self.defer_upcall(vec![client.proc], Vec::new(), call, |result| callback(result.map(drop)));
    }

    fn notify_finalized(&self, client: ClientInfo, callback: Callback<()>) {
        self.notify_client_event(client, self.module.client_finalized, callback);
    }

    fn abort(&self, client: ClientInfo, status: i32, message: String, mut procs: Vec<Proc>) {
        let Some(abort) = self.module.abort else {
            return self.write_log(&format!(
                "the resource manager has no abort upcall, so {} cannot abort: {message}",
                client.proc
            ));
        };
        let message = Arc::new(std::ffi::CString::new(message).unwrap_or_default());
        let (retained, target_count) = (message.clone(), procs.len());
        procs.insert(0, client.proc);
        let call = move |arguments: &Arguments, upcall_id| {
            let (caller, text) = (arguments.procs.as_ptr(), message.as_ptr());
            // SAFETY: the targets follow the caller in the array, and `text` lives until the upcall
            // completes.
            Ok(unsafe {
                abort(
                    caller,
                    client.server_object,
                    status,
                    text,
                    caller.add(1),
                    target_count,
                    op_callback,
                    upcall_id,
                )
            })
        };
        self.defer_upcall(procs, Vec::new(), call, move |_| drop(retained));
    }

    fn defer(&self, task: Box<dyn FnOnce() + Send>) {
        self.progress.defer(task);
    }

    fn start_fence(
        &self,
        procs: Vec<Proc>,
        timeout: Option<Duration>,
        data: Vec<u8>,
        callback: Callback<Vec<u8>>,
    ) {
        let fence = self.module.fence_nb;
        let call = move |Arguments { procs, info }: &Arguments, upcall_id| {
            let fence = fence.ok_or(Status::ERR_NOT_SUPPORTED)?;
            let (block, len) = (Bytes::copy(&data)?.into_raw(), data.len());
            // SAFETY: each array has that length, and the resource manager frees `block`.
            Ok(unsafe {
                fence(
                    procs.as_ptr(),
                    procs.len(),
                    info.as_ptr(),
                    info.len(),
                    block,
                    len,
                    modex_callback,
                    upcall_id,
                )
            })
        };
        let mut info = vec![Info::new(keys::COLLECT_DATA, true)];
        // This rounds up, because a `PMIX_TIMEOUT` of zero means no limit.
        let to_seconds =
            |timeout: Duration| Value::Int((timeout.as_secs() + 1).try_into().unwrap_or(i32::MAX));
        info.extend(timeout.map(|timeout| Info::new(keys::TIMEOUT, to_seconds(timeout))));
        self.defer_upcall(procs, info, call, |result| callback(result.map(copy_bytes)));
    }

    fn request_direct_modex(&self, proc: Proc, callback: Callback<()>) {
        let upcall = self.module.direct_modex;
        let call = move |Arguments { procs, .. }: &Arguments, upcall_id| {
            let upcall = upcall.ok_or(Status::ERR_NOT_SUPPORTED)?;
            // SAFETY: the arguments are those of the upcall's C type.
            Ok(unsafe { upcall(procs.as_ptr(), ptr::null(), 0, modex_callback, upcall_id) })
        };
        blocking_upcalls::spawn_thread(move || {
            make_upcall(&[proc], &[], call, |result| callback(result.map(drop)))
        });
    }

    fn issues_credentials(&self) -> bool {
        self.module.get_credential.is_some() || self.module.validate_credential.is_some()
    }

    fn get_credential(&self, proc: Proc, callback: Callback<Vec<u8>>) {
        let upcall = self.module.get_credential;
        let call = move |Arguments { procs, .. }: &Arguments, upcall_id| {
            let upcall = upcall.ok_or(Status::ERR_NOT_SUPPORTED)?;
            // SAFETY: the arguments are those of the upcall's C type.
            Ok(unsafe { upcall(procs.as_ptr(), ptr::null(), 0, credential_callback, upcall_id) })
        };
        self.defer_upcall(vec![proc], Vec::new(), call, |result| callback(result.map(copy_bytes)));
    }

    fn validate_credential(
        &self,
        proc: Proc,
        credential: Vec<u8>,
        callback: Callback<CredentialOwner>,
    ) {
        let upcall = self.module.validate_credential;
        let retained = Arc::new(Bytes::copy(&credential));
        let argument = retained.clone();
        let call = move |Arguments { procs, .. }: &Arguments, upcall_id| {
            let upcall = upcall.ok_or(Status::ERR_NOT_SUPPORTED)?;
            let argument = Result::as_ref(&argument).map_err(|&status| status)?;
            // SAFETY: the credential lives until the upcall completes.
            Ok(unsafe {
                upcall(procs.as_ptr(), argument, ptr::null(), 0, validation_callback, upcall_id)
            })
        };
        self.defer_upcall(vec![proc], Vec::new(), call, move |result| {
            drop(retained);
            callback(result.map(|results| read_credential_owner(&results)));
        });
    }

    /// Without a `tool_connected` upcall, as under Slurm, the tool is accepted under its default
    /// name.
    fn connect_tool(&self, credentials: ToolCredentials, callback: Callback<Proc>) {
        let Some(upcall) = self.module.tool_connected else {
            return callback(Ok(credentials.default_name()));
        };
        let info = vec![
            Info::new(keys::USERID, credentials.uid),
            Info::new(keys::GRPID, credentials.gid),
            Info::new(keys::PROC_PID, Value::Pid(credentials.pid)),
        ];
        let call = move |Arguments { info, .. }: &Arguments, upcall_id| {
            // SAFETY: the array has that length.
            unsafe { upcall(info.as_ptr(), info.len(), tool_connection_callback, upcall_id) };
            Ok(Status::SUCCESS)
        };
        self.defer_upcall(Vec::new(), info, call, |result| {
            callback(result.and_then(|name| require(name.procs().next().cloned())));
        });
    }

    fn pull_output(&self, procs: Vec<Proc>, channels: Channels, callback: Callback<()>) {
        let pull = self.module.iof_pull;
        let call = move |Arguments { procs, .. }: &Arguments, upcall_id| {
            let pull = pull.ok_or(Status::ERR_NOT_SUPPORTED)?;
            // SAFETY: the array has that length.
            Ok(unsafe {
                pull(
                    procs.as_ptr(),
                    procs.len(),
                    ptr::null(),
                    0,
                    channels.0,
                    op_callback,
                    upcall_id,
                )
            })
        };
        self.defer_upcall(procs, Vec::new(), call, |result| callback(result.map(drop)));
    }

    fn list_upcalls(&self) -> Vec<UpcallKind> {
        service_upcalls::list_upcalls(&self.module)
    }

    fn start_upcall(&self, caller: Proc, upcall: Upcall, callback: Callback<ServiceResponse>) {
        let module = self.module;
        self.progress
            .defer(move || service_upcalls::start_upcall(&module, caller, upcall, callback));
    }

    fn write_log(&self, line: &str) {
        super::print_diagnostic(line);
    }
}
