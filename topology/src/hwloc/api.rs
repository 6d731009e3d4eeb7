//! The subset of libhwloc's ABI that this crate uses. The ABI is stable for the soname.

use std::{
    ffi::{c_char, c_int, c_uint, c_ulong, c_void},
    sync::LazyLock,
};

use libloading::{Library, os::unix};

use super::Error;

/// Opening the library by its soname finds any copy that the process has already loaded, such as
/// its MPI's copy.
const SONAME: &str = "libhwloc.so.15";

pub type Handle = *mut c_void;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// libhwloc's functions, without the `hwloc_` prefix.
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            pub library: Library,
        }

        fn load_api() -> Result<Api, libloading::Error> {
            // SAFETY: the signatures are those of hwloc 2, and the library is never closed.
            unsafe {
                let library = Library::new(SONAME)?;
                Ok(Api {
                    $($name: *library.get(concat!("hwloc_", stringify!($name)).as_bytes())?,)*
                    library,
                })
            }
        }
    };
}

functions! {
    topology_init(*mut Handle) -> c_int;
    topology_set_flags(Handle, c_ulong) -> c_int;
    topology_set_io_types_filter(Handle, c_int) -> c_int;
    topology_set_xmlbuffer(Handle, *const c_char, c_int) -> c_int;
    topology_load(Handle) -> c_int;
    topology_destroy(Handle);
    topology_is_thissystem(Handle) -> c_int;
    topology_export_xmlbuffer(Handle, *mut *mut c_char, *mut c_int, c_ulong) -> c_int;
    free_xmlbuffer(Handle, *mut c_char);
    topology_get_depth(Handle) -> c_int;
    get_obj_by_depth(Handle, c_int, c_uint) -> *const Object<'static>;
    obj_attr_snprintf(*mut c_char, usize, *const Object<'_>, *const c_char, c_int) -> c_int;
    bitmap_alloc() -> Handle;
    bitmap_free(Handle);
    bitmap_set(Handle, c_uint) -> c_int;
    bitmap_next(Handle, c_int) -> c_int;
}

/// `hwloc_topology_set_components`, which hwloc 2.0 lacks.
pub type SetComponents = unsafe extern "C" fn(Handle, c_ulong, *const c_char) -> c_int;

pub fn get_api() -> Result<&'static Api, Error> {
    static API: LazyLock<Result<Api, Error>> =
        LazyLock::new(|| load_api().map_err(|cause| Error::Missing(cause.to_string())));
    API.as_ref().map_err(Error::clone)
}

/// Makes libhwloc's symbols global, so that its plugins can resolve them. The plugins are not
/// linked against libhwloc, and hwloc detects no GPU without them.
pub fn expose_to_plugins() {
    // SAFETY: the library is open already, and is never closed.
    drop(unsafe { unix::Library::open(Some(SONAME), unix::RTLD_LAZY | unix::RTLD_GLOBAL) });
}

pub const FLAG_IS_THISSYSTEM: c_ulong = 2;
pub const FILTER_KEEP_IMPORTANT: c_int = 3;
pub const COMPONENTS_BLACKLIST: c_ulong = 1;

pub const DEPTH_NUMA: c_int = -3;
pub const DEPTH_PCI_DEVICE: c_int = -5;
pub const DEPTH_OS_DEVICE: c_int = -6;

pub const PACKAGE: c_int = 1;
pub const CORE: c_int = 2;
pub const PU: c_int = 3;
pub const L1_CACHE: c_int = 4;
pub const L2_CACHE: c_int = 5;
pub const L3_CACHE: c_int = 6;
pub const NUMA_NODE: c_int = 13;
pub const BRIDGE: c_int = 14;
pub const PCI_DEVICE: c_int = 15;

/// `struct hwloc_obj`, in a topology that lives for `'t`.
#[repr(C)]
pub struct Object<'t> {
    pub kind: c_int,
    _subtype: *const c_char,
    pub os_index: c_uint,
    pub name: *const c_char,
    _total_memory: u64,
    pub attributes: *const c_void,
    pub depth: c_int,
    _logical_index: c_uint,
    pub next_cousin: Option<&'t Self>,
    _previous_cousin: Handle,
    pub parent: Option<&'t Self>,
    _sibling_rank: c_uint,
    _siblings: [Handle; 2],
    _arity: c_uint,
    _children: [Handle; 3],
    _symmetric_subtree: c_int,
    _memory_arity: c_uint,
    _memory_first_child: Handle,
    _io_arity: c_uint,
    _io_first_child: Handle,
    _misc_arity: c_uint,
    _misc_first_child: Handle,
    pub cpuset: Handle,
    _complete_cpuset: Handle,
    pub nodeset: Handle,
    _complete_nodeset: Handle,
    /// An array of `infos_count` name-value pairs.
    pub infos: *const [*const c_char; 2],
    pub infos_count: c_uint,
    _userdata: Handle,
    pub gp_index: u64,
}
