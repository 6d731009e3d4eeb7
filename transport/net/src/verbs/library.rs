//! libibverbs, which is loaded when the devices are first listed.
//!
//! `rdma-mummy-sys` supplies the types and the inline functions. A reference to one of its other
//! functions would link a constructor that loads libibverbs and libnl into every process at start-up.
#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_int, c_uint, c_void},
    ptr::null_mut,
    sync::LazyLock,
};

use libloading::Library;
pub use rdma_mummy_sys::*;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: the library's constructors have no preconditions, and it is never closed.
    unsafe { Library::new("libibverbs.so.1") }.ok()
});

/// Defines each function to call libibverbs' function of that name. If there is none, it sets `errno`
/// to `EOPNOTSUPP` and returns the given value.
macro_rules! define_functions {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $failure:expr;)*) => {$(
        pub unsafe fn $name($($argument: $type),*) -> $result {
            static FUNCTION: LazyLock<Option<unsafe extern "C" fn($($type),*) -> $result>> = LazyLock::new(|| {
                // SAFETY: the type is that of the function's declaration in libibverbs.
                unsafe { LIBRARY.as_ref()?.get(stringify!($name).as_bytes()).ok().map(|symbol| *symbol) }
            });
            match *FUNCTION {
                // SAFETY: the caller meets the function's preconditions.
                Some(function) => unsafe { function($($argument),*) },
                None => {
                    // SAFETY: the pointer is this thread's `errno`.
                    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
                    $failure
                }
            }
        }
    )*};
}

define_functions! {
    ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device = null_mut();
    ibv_free_device_list(list: *mut *mut ibv_device) -> () = ();
    ibv_get_device_name(device: *mut ibv_device) -> *const c_char = c"".as_ptr();
    ibv_open_device(device: *mut ibv_device) -> *mut ibv_context = null_mut();
    ibv_close_device(context: *mut ibv_context) -> c_int = -1;
    ibv_query_device(context: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int = -1;
    ibv_query_port(context: *mut ibv_context, port: u8, attributes: *mut ibv_port_attr) -> c_int = -1;
    ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, gid: *mut ibv_gid) -> c_int = -1;
    ibv_query_gid_type(context: *mut ibv_context, port: u8, index: c_uint, kind: *mut ibv_gid_type_sysfs) -> c_int = -1;
    _ibv_query_gid_table(context: *mut ibv_context, entries: *mut ibv_gid_entry, count: usize, flags: u32, entry_bytes: usize) -> isize = -(libc::EOPNOTSUPP as isize);
    ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, key: *mut u16) -> c_int = -1;
    ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int = -1;
    ibv_ack_async_event(event: *mut ibv_async_event) -> () = ();
    ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd = null_mut();
    ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int = -1;
    ibv_reg_mr(domain: *mut ibv_pd, address: *mut c_void, length: usize, access: c_int) -> *mut ibv_mr = null_mut();
    ibv_dereg_mr(region: *mut ibv_mr) -> c_int = -1;
    ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel = null_mut();
    ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int = -1;
    ibv_create_cq(context: *mut ibv_context, capacity: c_int, user_data: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq = null_mut();
    ibv_destroy_cq(queue: *mut ibv_cq) -> c_int = -1;
    ibv_get_cq_event(channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, user_data: *mut *mut c_void) -> c_int = -1;
    ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint) -> () = ();
    ibv_wc_status_str(status: ibv_wc_status::Type) -> *const c_char = c"unknown".as_ptr();
    ibv_create_qp(domain: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> *mut ibv_qp = null_mut();
    ibv_modify_qp(queue_pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int = -1;
    ibv_destroy_qp(queue_pair: *mut ibv_qp) -> c_int = -1;
}

pub unsafe fn ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    count: usize,
    flags: u32,
) -> isize {
    // SAFETY: the caller passes `count` entries of this size.
    unsafe { _ibv_query_gid_table(context, entries, count, flags, size_of::<ibv_gid_entry>()) }
}
