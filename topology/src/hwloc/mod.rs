//! A wrapper of libhwloc, which is loaded on first use. Linking libhwloc would force one copy on
//! every process into which libpmix is preloaded, and would prevent `wireup` from starting on a
//! machine without hwloc.

#![allow(unsafe_code, reason = "this module calls a C library")]

mod api;
mod convert;

use std::{
    ffi::{CStr, CString, c_int, c_void},
    io,
    mem::ManuallyDrop,
    ptr,
};

use self::api::{Api, Handle, get_api};
use crate::CpuSet;

/// An error from loading or using hwloc.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// libhwloc could not be loaded.
    #[error("cannot load hwloc 2; install libhwloc15 or hwloc-libs ({0})")]
    Missing(String),
    /// hwloc rejected the XML.
    #[error("the XML is not a topology that hwloc 2 can read; `lstopo --of xml` writes one")]
    Malformed,
    /// An hwloc function failed. The fields are the attempted action and the system's error
    /// message.
    #[error("hwloc cannot {0}: {1}")]
    Failed(&'static str, String),
}

fn check_result(result: c_int, action: &'static str) -> Result<(), Error> {
    if result < 0 { Err(get_last_error(action)) } else { Ok(()) }
}

fn get_last_error(action: &'static str) -> Error {
    Error::Failed(action, io::Error::last_os_error().to_string())
}

/// The source of a topology.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// This machine, or the file that `HWLOC_XMLFILE` names.
    ThisMachine,
    /// Like `ThisMachine`, but without I/O devices, whose discovery takes most of the time.
    LocalCpusOnly,
    /// An XML description of any machine.
    Xml(&'a [u8]),
    /// An XML description of this machine. hwloc's binding functions work on the resulting
    /// topology.
    LocalXml(&'a [u8]),
}

/// A loaded `hwloc_topology_t`.
pub struct Topology {
    api: &'static Api,
    handle: Handle,
}

// SAFETY: an hwloc topology has no thread affinity.
unsafe impl Send for Topology {}
// SAFETY: hwloc allows concurrent reads of a loaded topology, and this crate never modifies one.
unsafe impl Sync for Topology {}

impl Topology {
    /// Loads a topology from `source`, with the same I/O device filter as OpenPMIx.
    pub fn load(source: Source<'_>) -> Result<Self, Error> {
        let (api, mut handle) = (get_api()?, ptr::null_mut());
        let xml = match source {
            Source::Xml(xml) | Source::LocalXml(xml) => {
                Some(CString::new(xml).map_err(|_| Error::Malformed)?)
            }
            _ => None,
        };
        if matches!(source, Source::ThisMachine) {
            api::expose_to_plugins();
        }
        // SAFETY: the handle is used between `init` and `destroy`, and `xml` outlives the load.
        unsafe {
            check_result((api.topology_init)(&mut handle), "initialize a topology")?;
            let topology = Self { api, handle };
            if !matches!(source, Source::LocalCpusOnly) {
                let result = (api.topology_set_io_types_filter)(handle, api::FILTER_KEEP_IMPORTANT);
                check_result(result, "set the I/O device filter")?;
            }
            if matches!(source, Source::LocalXml(_)) {
                check_result(
                    (api.topology_set_flags)(handle, api::FLAG_IS_THISSYSTEM),
                    "set the topology flags",
                )?;
            }
            if let Some(xml) = &xml {
                let size =
                    xml.as_bytes_with_nul().len().try_into().map_err(|_| Error::Malformed)?;
                let is_loaded = (api.topology_set_xmlbuffer)(handle, xml.as_ptr(), size) == 0
                    && (api.topology_load)(handle) == 0;
                return is_loaded.then_some(topology).ok_or(Error::Malformed);
            }
            // The `gl` component connects to X servers, and can hang if another service listens on
            // an X port.
            if let Ok(set) = api.library.get::<api::SetComponents>(b"hwloc_topology_set_components")
            {
                set(handle, api::COMPONENTS_BLACKLIST, c"gl".as_ptr());
            }
            check_result((api.topology_load)(handle), "discover this machine's topology")?;
            Ok(topology)
        }
    }

    /// Wraps a topology that C code created. Unwrapping the `ManuallyDrop` takes ownership.
    ///
    /// # Safety
    /// `handle` must be a loaded topology of this process's libhwloc, and must outlive the result.
    pub unsafe fn borrow(handle: *mut c_void) -> Result<ManuallyDrop<Self>, Error> {
        Ok(ManuallyDrop::new(Self { api: get_api()?, handle }))
    }

    /// Returns the `hwloc_topology_t`.
    pub fn as_ptr(&self) -> *mut c_void {
        self.handle
    }

    /// Returns whether hwloc considers the topology to describe the running system.
    pub fn is_this_machine(&self) -> bool {
        // SAFETY: the handle is a loaded topology.
        unsafe { (self.api.topology_is_thissystem)(self.handle) != 0 }
    }

    /// Exports the topology in hwloc 2's XML format.
    pub fn xml(&self) -> Result<String, Error> {
        let (Self { api, handle }, mut text, mut size) = (self, ptr::null_mut(), 0);
        // SAFETY: on success, `text` is a NUL-terminated string that the caller must free.
        unsafe {
            check_result(
                (api.topology_export_xmlbuffer)(*handle, &mut text, &mut size, 0),
                "export the topology as XML",
            )?;
            let xml = CStr::from_ptr(text).to_string_lossy().into_owned();
            (api.free_xmlbuffer)(*handle, text);
            Ok(xml)
        }
    }
}

impl Drop for Topology {
    fn drop(&mut self) {
        // SAFETY: the handle is owned.
        unsafe { (self.api.topology_destroy)(self.handle) }
    }
}

/// An `hwloc_bitmap_t`.
pub struct Bitmap {
    api: &'static Api,
    handle: Handle,
}

impl Bitmap {
    /// Allocates a bitmap that contains `cpus`.
    pub fn new(cpus: &CpuSet) -> Result<Self, Error> {
        let api = get_api()?;
        // SAFETY: `hwloc_bitmap_alloc` has no preconditions.
        let bitmap = Self { api, handle: unsafe { (api.bitmap_alloc)() } };
        // SAFETY: the closure is called only after the handle is checked for NULL.
        let set = |cpu| unsafe { (api.bitmap_set)(bitmap.handle, cpu as u32) == 0 };
        let is_complete = !bitmap.handle.is_null() && cpus.iter().all(set);
        if is_complete { Ok(bitmap) } else { Err(get_last_error("allocate a bitmap")) }
    }

    /// Wraps a bitmap that C code created. Unwrapping the `ManuallyDrop` takes ownership.
    ///
    /// # Safety
    /// `handle` must be a bitmap of this process's libhwloc, and must outlive the result.
    pub unsafe fn borrow(handle: *mut c_void) -> Result<ManuallyDrop<Self>, Error> {
        Ok(ManuallyDrop::new(Self { api: get_api()?, handle }))
    }

    /// Transfers ownership of the `hwloc_bitmap_t` to the caller.
    pub fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).handle
    }

    /// Returns the bitmap's contents, up to [`CpuSet::LIMIT`].
    pub fn cpus(&self) -> CpuSet {
        // SAFETY: the handle is a bitmap.
        let next =
            |previous: &c_int| Some(unsafe { (self.api.bitmap_next)(self.handle, *previous) });
        let members = std::iter::successors(next(&-1), next);
        members.map_while(|cpu| cpu.try_into().ok().filter(|&cpu| cpu < CpuSet::LIMIT)).collect()
    }
}

impl Drop for Bitmap {
    fn drop(&mut self) {
        // SAFETY: the handle is owned, or NULL.
        unsafe { (self.api.bitmap_free)(self.handle) }
    }
}
