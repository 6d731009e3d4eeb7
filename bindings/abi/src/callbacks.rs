//! The callback types of the PMIx calls, each named after its C typedef.
//!
//! The parameter `C` is the type of `void *cbdata`. The library treats it as an opaque [`Context`];
//! a caller may substitute its own pointer-sized type.

use std::ffi::{c_char, c_void};

use wireup_types::Status;

use crate::{
    boundary::Context,
    heap::Bytes,
    types::{
        CInfo, CProc, CValue,
        records::{DeviceDistance, Pdata},
    },
};

/// `pmix_release_cbfunc_t`
pub type ReleaseCbFunc = unsafe extern "C" fn(*mut c_void);
/// `pmix_op_cbfunc_t`
pub type OpCbFunc<C = Context> = unsafe extern "C" fn(Status, C);
/// `pmix_value_cbfunc_t`
pub type ValueCbFunc<C = Context> = unsafe extern "C" fn(Status, *const CValue, C);
/// `pmix_info_cbfunc_t`
pub type InfoCbFunc<C = Context> =
    unsafe extern "C" fn(Status, *const CInfo, usize, C, Option<ReleaseCbFunc>, *mut c_void);
/// `pmix_lookup_cbfunc_t`
pub type LookupCbFunc<C = Context> = unsafe extern "C" fn(Status, *const Pdata, usize, C);
/// `pmix_spawn_cbfunc_t`
pub type SpawnCbFunc<C = Context> = unsafe extern "C" fn(Status, *const c_char, C);
/// `pmix_credential_cbfunc_t`
pub type CredentialCbFunc<C = Context> =
    unsafe extern "C" fn(Status, *mut Bytes, *const CInfo, usize, C);
/// `pmix_validation_cbfunc_t`
pub type ValidationCbFunc<C = Context> = unsafe extern "C" fn(Status, *const CInfo, usize, C);
/// `pmix_device_dist_cbfunc_t`
pub type DeviceDistCbFunc<C = Context> = unsafe extern "C" fn(
    Status,
    *const DeviceDistance,
    usize,
    C,
    Option<ReleaseCbFunc>,
    *mut c_void,
);
/// `pmix_dmodex_response_fn_t`
pub type DmodexResponseFn<C = Context> = unsafe extern "C" fn(Status, *mut u8, usize, C);
/// `pmix_setup_application_cbfunc_t`, whose last two arguments free its results.
pub type SetupApplicationCbFunc<C = Context> = unsafe extern "C" fn(
    Status,
    *const CInfo,
    usize,
    C,
    Option<OpCbFunc<*mut c_void>>,
    *mut c_void,
);
/// `pmix_hdlr_reg_cbfunc_t`
pub type HdlrRegCbFunc<C = Context> = unsafe extern "C" fn(Status, usize, C);

/// `pmix_notification_fn_t`: an event handler.
pub type NotificationFn = unsafe extern "C" fn(
    handler_id: usize,
    code: Status,
    source: *const CProc,
    info: *const CInfo,
    ninfo: usize,
    results: *const CInfo,
    nresults: usize,
    cbfunc: EventNotificationCbFunc,
    cbdata: *mut c_void,
);

/// `pmix_event_notification_cbfunc_fn_t`: what an event handler calls when it has finished.
pub type EventNotificationCbFunc = unsafe extern "C" fn(
    status: Status,
    results: *const CInfo,
    nresults: usize,
    cbfunc: Option<OpCbFunc>,
    cbdata: Context,
    notification_cbdata: *mut c_void,
);
/// A `pmix_iof_cbfunc_t`.
pub type IofCbFunc = unsafe extern "C" fn(usize, u16, *mut CProc, *mut Bytes, *mut CInfo, usize);
