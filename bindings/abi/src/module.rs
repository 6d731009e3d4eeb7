//! `pmix_server_module_t`: the resource manager's table of upcalls.

use std::ffi::{c_char, c_int};

use wireup_types::Status;

use crate::boundary::Context;
use crate::callbacks::{
    CredentialCbFunc, InfoCbFunc, LookupCbFunc, OpCbFunc, SpawnCbFunc, ValidationCbFunc,
};
use crate::heap::{Bytes, MallocString};
use crate::types::{
    CInfo, CProc,
    records::{App, Query},
};

/// Identifies an upcall in its `cbdata`. It is not a pointer, because Slurm completes some upcalls
/// twice and others never.
pub type UpcallId = usize;

/// A `pmix_modex_cbfunc_t`.
pub type ModexCbFunc = unsafe extern "C" fn(
    Status,
    *const u8,
    usize,
    UpcallId,
    Option<extern "C" fn(Context)>,
    Context,
);
/// A `pmix_tool_connection_cbfunc_t`.
pub type ToolConnectionCbFunc = extern "C" fn(Status, Option<&CProc>, UpcallId);
/// A `pmix_connection_cbfunc_t`.
pub type ConnectionCbFunc = unsafe extern "C" fn(c_int, Context);

pub type Procs = *const CProc;
pub type Infos = *const CInfo;
pub type ClientEventFn = unsafe extern "C" fn(Procs, usize, OpCbFunc<UpcallId>, UpcallId) -> Status;
pub type ClientConnected2Fn =
    unsafe extern "C" fn(Procs, usize, Infos, usize, OpCbFunc<UpcallId>, UpcallId) -> Status;
pub type AbortFn = unsafe extern "C" fn(
    Procs,
    usize,
    c_int,
    *const c_char,
    Procs,
    usize,
    OpCbFunc<UpcallId>,
    UpcallId,
) -> Status;
pub type FenceNbFn = unsafe extern "C" fn(
    Procs,
    usize,
    Infos,
    usize,
    *mut u8,
    usize,
    ModexCbFunc,
    UpcallId,
) -> Status;
pub type DmodexReqFn = unsafe extern "C" fn(Procs, Infos, usize, ModexCbFunc, UpcallId) -> Status;
pub type GetCredentialFn =
    unsafe extern "C" fn(Procs, Infos, usize, CredentialCbFunc<UpcallId>, UpcallId) -> Status;
pub type ValidateCredentialFn = unsafe extern "C" fn(
    Procs,
    *const Bytes,
    Infos,
    usize,
    ValidationCbFunc<UpcallId>,
    UpcallId,
) -> Status;
pub type IofFn =
    unsafe extern "C" fn(Procs, usize, Infos, usize, u16, OpCbFunc<UpcallId>, UpcallId) -> Status;
pub type PublishFn =
    unsafe extern "C" fn(Procs, Infos, usize, OpCbFunc<UpcallId>, UpcallId) -> Status;
pub type KeysFn<Callback> =
    unsafe extern "C" fn(Procs, *mut MallocString, Infos, usize, Callback, UpcallId) -> Status;
pub type SpawnFn = unsafe extern "C" fn(
    Procs,
    Infos,
    usize,
    *const App,
    usize,
    SpawnCbFunc<UpcallId>,
    UpcallId,
) -> Status;
pub type NotifyEventFn =
    unsafe extern "C" fn(Status, Procs, u8, Infos, usize, OpCbFunc<UpcallId>, UpcallId) -> Status;
pub type QueryFn =
    unsafe extern "C" fn(Procs, *const Query, usize, InfoCbFunc<UpcallId>, UpcallId) -> Status;
pub type JobControlFn = unsafe extern "C" fn(
    Procs,
    Procs,
    usize,
    Infos,
    usize,
    InfoCbFunc<UpcallId>,
    UpcallId,
) -> Status;

pub type RegisterEventsFn = unsafe extern "C" fn(
    *const Status,
    usize,
    Infos,
    usize,
    OpCbFunc<UpcallId>,
    UpcallId,
) -> Status;
pub type PushStdinFn = unsafe extern "C" fn(
    Procs,
    Procs,
    usize,
    Infos,
    usize,
    *const Bytes,
    OpCbFunc<UpcallId>,
    UpcallId,
) -> Status;

/// The prefix of `pmix_server_module_t` that is the same in PMIx 4 and all later versions.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Module {
    pub client_connected: Option<ClientEventFn>,
    pub client_finalized: Option<ClientEventFn>,
    pub abort: Option<AbortFn>,
    pub fence_nb: Option<FenceNbFn>,
    pub direct_modex: Option<DmodexReqFn>,
    pub publish: Option<PublishFn>,
    pub lookup: Option<KeysFn<LookupCbFunc<UpcallId>>>,
    pub unpublish: Option<KeysFn<OpCbFunc<UpcallId>>>,
    pub spawn: Option<SpawnFn>,
    connect_and_disconnect: [usize; 2],
    pub register_events: Option<RegisterEventsFn>,
    deregister_events: usize,
    pub listener: Option<unsafe extern "C" fn(c_int, ConnectionCbFunc, Context) -> Status>,
    pub notify_event: Option<NotifyEventFn>,
    pub query: Option<QueryFn>,
    pub tool_connected: Option<unsafe extern "C" fn(Infos, usize, ToolConnectionCbFunc, UpcallId)>,
    log_and_allocate: [usize; 2],
    pub job_control: Option<JobControlFn>,
    monitor: usize,
    pub get_credential: Option<GetCredentialFn>,
    pub validate_credential: Option<ValidateCredentialFn>,
    pub iof_pull: Option<IofFn>,
    pub push_stdin: Option<PushStdinFn>,
    group_and_fabric: [usize; 2],
    pub client_connected2: Option<ClientConnected2Fn>,
}

impl Module {
    /// Copies the resource manager's module. A PMIx 3 module ends before `client_connected2`, so
    /// that field is read only if `client_connected` is NULL.
    ///
    /// # Safety
    /// `source` is NULL or points to a `pmix_server_module_t`.
    pub unsafe fn read(source: *const Self) -> Self {
        let mut module = Self::default();
        if !source.is_null() {
            // SAFETY: the caller's contract.
            unsafe {
                let length = match (*source).client_connected {
                    Some(_) => std::mem::offset_of!(Self, group_and_fabric),
                    None => size_of::<Self>(),
                };
                (&raw mut module).cast::<u8>().copy_from(source.cast(), length);
            }
        }
        module
    }
}
