//! Asks the drivers which GPUs this process may open. The PCI bus also lists those that a device
//! cgroup or a container hides, and a GPU runtime numbers only the rest.

#![allow(unsafe_code, reason = "this module calls a C library")]

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    fs::{self, File},
    ptr,
};

use libloading::Library;

use super::{GpuCard, Vendor};
use crate::{Device, DeviceTypes, Machine};

impl Machine {
    /// Restricts the GPUs of this topology, which must be of the running system, to those that this
    /// process may open.
    pub fn retain_accessible_gpus(&mut self) {
        let (nvidia, others): (Vec<_>, Vec<_>) =
            self.gpu_cards.drain(..).partition(|card| card.vendor == Vendor::Nvidia);
        let to_card = |(index, (pci, uuid)): (u32, (String, String))| {
            let known = nvidia.iter().find(|card| card.device.pci.as_ref() == Some(&pci));
            let device = known.map_or_else(|| create_unlocated(pci), |card| card.device.clone());
            GpuCard { vendor: Vendor::Nvidia, device, uuid: Some(uuid), library_index: Some(index) }
        };
        self.gpu_cards.extend((0..).zip(list_nvml_gpus().unwrap_or_default()).map(to_card));
        let is_accessible =
            |card: &GpuCard| card.device.pci.as_deref().is_some_and(can_open_render_node);
        self.gpu_cards.extend(others.into_iter().filter(is_accessible));
    }
}

/// Describes a GPU that hwloc does not list, as in a sandbox without sysfs.
fn create_unlocated(pci: String) -> Device {
    Device {
        name: pci.clone(),
        types: DeviceTypes::GPU,
        pci: Some(pci),
        is_down: false,
        active_port: None,
        address: None,
        path: Vec::new(),
        cpu_distances: Vec::new(),
    }
}

fn can_open_render_node(pci: &str) -> bool {
    let entries = fs::read_dir(format!("/sys/bus/pci/devices/{pci}/drm")).into_iter().flatten();
    (entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()))
        .any(|name| name.starts_with("renderD") && File::open(format!("/dev/dri/{name}")).is_ok())
}

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    _legacy_bus_id: [c_char; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    _device_ids: [c_uint; 2],
    _bus_id: [c_char; 32],
}

/// Returns the PCI address and UUID of each GPU that NVIDIA's management library can open, in PCI
/// order. Returns `None` if the driver is not installed.
fn list_nvml_gpus() -> Option<Vec<(String, String)>> {
    type Handle = *mut c_void;
    // SAFETY: the signatures are those of nvml.h, each buffer has the size that is passed with it,
    // and the handles are used between `nvmlInit_v2` and `nvmlShutdown`.
    unsafe {
        // NVML starts threads, so it is never unloaded.
        let library = std::mem::ManuallyDrop::new(Library::new("libnvidia-ml.so.1").ok()?);
        let initialize: unsafe extern "C" fn() -> c_int = *library.get(b"nvmlInit_v2").ok()?;
        let shut_down: unsafe extern "C" fn() -> c_int = *library.get(b"nvmlShutdown").ok()?;
        let get_count: unsafe extern "C" fn(*mut c_uint) -> c_int =
            *library.get(b"nvmlDeviceGetCount_v2").ok()?;
        let get_handle: unsafe extern "C" fn(c_uint, *mut Handle) -> c_int =
            *library.get(b"nvmlDeviceGetHandleByIndex_v2").ok()?;
        let get_pci_info: unsafe extern "C" fn(Handle, *mut PciInfo) -> c_int =
            *library.get(b"nvmlDeviceGetPciInfo_v3").ok()?;
        let get_uuid: unsafe extern "C" fn(Handle, *mut u8, c_uint) -> c_int =
            *library.get(b"nvmlDeviceGetUUID").ok()?;
        if initialize() != 0 {
            return None;
        }
        let describe_gpu = |index| {
            let (mut handle, mut info, mut uuid) = (ptr::null_mut(), PciInfo::default(), [0; 96]);
            if get_handle(index, &mut handle) != 0 {
                return None;
            }
            // A sandbox may refuse these queries for a GPU that works. The fields then stay zero.
            get_pci_info(handle, &mut info);
            get_uuid(handle, uuid.as_mut_ptr(), uuid.len() as c_uint);
            let pci = format!("{:04x}:{:02x}:{:02x}.0", info.domain, info.bus, info.device);
            Some((pci, CStr::from_bytes_until_nul(&uuid).ok()?.to_string_lossy().into_owned()))
        };
        let mut count = 0;
        get_count(&mut count);
        let mut gpus: Vec<_> = (0..count).filter_map(describe_gpu).collect();
        shut_down();
        gpus.sort();
        Some(gpus)
    }
}
