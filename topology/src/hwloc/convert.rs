//! Converts hwloc's object tree into a [`Machine`].

use std::{
    collections::{BTreeMap, HashSet},
    ffi::{CStr, c_char, c_int},
    iter,
    mem::ManuallyDrop,
    slice,
};

use super::{
    Bitmap, Topology,
    api::{self, Handle, Object},
};
use crate::{
    CpuSet, Device, DeviceTypes, Level, Machine, Part, Route,
    gpu::{GpuCard, Vendor},
};

/// The PMIx device types, indexed by `hwloc_obj_osdev_type_t`.
const DEVICE_TYPES: [DeviceTypes; 6] = [
    DeviceTypes::BLOCK,
    DeviceTypes::GPU,
    DeviceTypes::NETWORK,
    DeviceTypes::OPENFABRICS,
    DeviceTypes::DMA,
    DeviceTypes::COPROCESSOR,
];
const PCI_CLASS_DISPLAY: &str = "03";
/// AMD's Instinct cards have this class.
const PCI_CLASS_ACCELERATOR: &str = "12";
const PORT_ACTIVE: &str = "4";

impl Topology {
    /// Copies the topology into plain data.
    pub fn machine(&self) -> Machine {
        // SAFETY: the handle is a loaded topology.
        let height = unsafe { (self.api.topology_get_depth)(self.handle) };
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for object in (1..height).chain([api::DEPTH_NUMA]).flat_map(|depth| self.objects(depth)) {
            if let Some(level) = object.level() {
                let part = Part { number: object.os_index, cpus: self.copy_bitmap(object.cpuset) };
                parts.entry(level).or_default().push(part);
            }
        }

        let os_devices = self.objects(api::DEPTH_OS_DEVICE);
        let mut os_devices: Vec<_> = os_devices
            .filter_map(|object| Some((object, self.convert_device(object, height)?)))
            .collect();
        // If no management library lists a GPU, the first compute device on its card represents it.
        let gpus = os_devices.iter().filter(|(_, device)| device.has_type(DeviceTypes::GPU));
        let mut gpu_addresses: HashSet<_> = gpus.map(|(_, device)| device.pci.clone()).collect();
        for (object, device) in &mut os_devices {
            if device.has_type(DeviceTypes::COPROCESSOR)
                && self
                    .get_pci_attribute(object, "class=")
                    .is_some_and(|class| class.starts_with(PCI_CLASS_DISPLAY))
                && gpu_addresses.insert(device.pci.clone())
            {
                device.types = device.types | DeviceTypes::GPU;
            }
        }
        let mut devices: Vec<_> = os_devices.into_iter().map(|(_, device)| device).collect();
        devices.sort_by_key(|device| device.types.first_among(DeviceTypes::ALL));

        let cpus =
            self.objects(0).next().map(|root| self.copy_bitmap(root.cpuset)).unwrap_or_default();
        let cards = self.objects(api::DEPTH_PCI_DEVICE);
        let gpu_cards = cards.filter_map(|card| self.convert_gpu_card(card, height)).collect();
        Machine { cpus, devices, parts, gpu_cards }
    }

    fn convert_gpu_card(&self, card: &Object<'_>, height: c_int) -> Option<GpuCard> {
        let vendor = Vendor::from_pci_id(self.get_pci_attribute(card, "id=")?.get(..4)?)?;
        let class = self.get_pci_attribute(card, "class=")?;
        let is_instinct = vendor == Vendor::Amd && class.starts_with(PCI_CLASS_ACCELERATOR);
        if !class.starts_with(PCI_CLASS_DISPLAY) && !is_instinct {
            return None;
        }
        let is_on_card = |object: &&Object<'_>| {
            object.parent.is_some_and(|parent| parent.gp_index == card.gp_index)
        };
        let os_devices = || self.objects(api::DEPTH_OS_DEVICE).filter(is_on_card);
        let library_index = os_devices().find_map(|object| {
            let name = object.borrow_str(object.name)?;
            ["nvml", "rsmi", "ze"].iter().find_map(|prefix| name.strip_prefix(prefix)?.parse().ok())
        });
        let uuid = os_devices().flat_map(Object::infos).find_map(|(key, value)| match key {
            "NVIDIAUUID" => Some(value.to_owned()),
            "AMDUUID" => Some(format!("GPU-{value}")),
            _ => None,
        });
        let name = self.get_pci_attribute(card, "busid=")?;
        let device = self.locate_device(card, &name, DeviceTypes::GPU, height);
        Some(GpuCard { vendor, device, uuid, library_index })
    }

    fn objects(&self, depth: c_int) -> impl Iterator<Item = &Object<'_>> {
        // SAFETY: the result is NULL, or an object that lives as long as the topology.
        let first: Option<&Object<'_>> =
            unsafe { (self.api.get_obj_by_depth)(self.handle, depth, 0).as_ref() };
        iter::successors(first, |object| object.next_cousin)
    }

    /// Copies an object's CPU set or node set. `handle` is NULL for devices and bridges.
    fn copy_bitmap(&self, handle: Handle) -> CpuSet {
        let bitmap = ManuallyDrop::new(Bitmap { api: self.api, handle });
        if handle.is_null() { CpuSet::default() } else { bitmap.cpus() }
    }

    fn convert_device(&self, object: &Object<'_>, height: c_int) -> Option<Device> {
        // SAFETY: an OS device's attributes are its type.
        let types =
            *DEVICE_TYPES.get(*unsafe { object.attributes.cast::<u32>().as_ref() }? as usize)?;
        let name = object.borrow_str(object.name)?;
        // `card*` is a DRM display node, which a server's management controller has too. OpenPMIx
        // omits such devices.
        if types == DeviceTypes::GPU && name.starts_with("card") {
            return None;
        }
        Some(self.locate_device(object, name, types, height))
    }

    fn locate_device(
        &self,
        object: &Object<'_>,
        name: &str,
        types: DeviceTypes,
        height: c_int,
    ) -> Device {
        // OpenPMIx's metric: the number of levels from a hardware thread up to the common ancestor,
        // plus a penalty if that ancestor is the root.
        let distance = |depth| if depth == 0 { 2 * height - 1 } else { height - depth } as u16;
        let cpu_ancestors = object.ancestors().filter(|ancestor| !ancestor.cpuset.is_null());
        let mut path: Vec<_> = object
            .ancestors()
            .map(|ancestor| (ancestor.gp_index, self.classify_route(ancestor)))
            .collect();
        path.reverse();
        let ports = || object.infos().filter(|(key, _)| key.ends_with("State"));
        Device {
            name: name.to_owned(),
            types,
            pci: self.get_pci_attribute(object, "busid="),
            is_down: ports().next().is_some() && ports().all(|(_, state)| state != PORT_ACTIVE),
            active_port: ports()
                .find(|&(_, state)| state == PORT_ACTIVE)
                .and_then(|(key, _)| key.strip_prefix("Port")?.strip_suffix("State")?.parse().ok()),
            address: object.format_uuid(types),
            path,
            cpu_distances: cpu_ancestors
                .map(|ancestor| (self.copy_bitmap(ancestor.cpuset), distance(ancestor.depth)))
                .collect(),
        }
    }

    /// Returns the attribute `label` of the PCI device at or above `object`. The attribute is parsed from
    /// hwloc's text output, because builds with 32-bit PCI domains have a different structure
    /// layout under the same soname.
    fn get_pci_attribute(&self, object: &Object<'_>, label: &str) -> Option<String> {
        let card = iter::once(object)
            .chain(object.ancestors())
            .find(|ancestor| ancestor.kind == api::PCI_DEVICE)?;
        let mut text = [0_u8; 128];
        let (start, size) = (text.as_mut_ptr().cast(), text.len());
        // SAFETY: the function writes at most `size` bytes, including the NUL terminator.
        unsafe { (self.api.obj_attr_snprintf)(start, size, card, c" ".as_ptr(), 1) };
        let text = CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy();
        text.split(' ').find_map(|word| word.strip_prefix(label)).map(str::to_owned)
    }

    /// Returns the route between two devices whose nearest common ancestor is `object`.
    fn classify_route(&self, object: &Object<'_>) -> Route {
        let is_host_bridge = object.parent.is_some_and(|parent| parent.kind != api::BRIDGE);
        let is_package = |object: &Object<'_>| object.kind == api::PACKAGE;
        match object.kind {
            api::BRIDGE if is_host_bridge => Route::HostBridge,
            _ if object.cpuset.is_null() => Route::Switch,
            _ if self.copy_bitmap(object.nodeset).len() == 1 => Route::Numa,
            _ if iter::once(object).chain(object.ancestors()).any(is_package) => Route::Package,
            _ => Route::Machine,
        }
    }
}

impl<'t> Object<'t> {
    fn level(&self) -> Option<Level> {
        Some(match self.kind {
            api::PACKAGE => Level::Package,
            api::L3_CACHE => Level::L3,
            api::L2_CACHE => Level::L2,
            api::L1_CACHE => Level::L1,
            api::CORE => Level::Core,
            api::PU => Level::Thread,
            api::NUMA_NODE => Level::Numa,
            _ => return None,
        })
    }

    fn ancestors(&self) -> impl Iterator<Item = &'t Self> + use<'t> {
        iter::successors(self.parent, |object| object.parent)
    }

    /// Borrows `text`, which must be one of this object's string fields.
    fn borrow_str(&self, text: *const c_char) -> Option<&str> {
        // SAFETY: the object's non-NULL strings are NUL-terminated, and live as long as the object.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?.to_str().ok()
    }

    fn infos(&self) -> impl Iterator<Item = (&str, &str)> {
        let infos = match self.infos_count {
            0 => &[],
            // SAFETY: `infos` points to `infos_count` elements.
            count => unsafe { slice::from_raw_parts(self.infos, count as usize) },
        };
        infos.iter().filter_map(|&[key, value]| self.borrow_str(key).zip(self.borrow_str(value)))
    }

    /// Returns the UUID that Open MPI expects for an adapter.
    fn format_uuid(&self, types: DeviceTypes) -> Option<String> {
        let info = |name| self.infos().find(|&(key, _)| key == name).map(|(_, value)| value);
        match types {
            DeviceTypes::OPENFABRICS => {
                Some(format!("fab://{}::{}", info("NodeGUID")?, info("SysImageGUID")?))
            }
            DeviceTypes::NETWORK => {
                let address = info("Address")?;
                // `ipv4` denotes an Ethernet hardware address, and `ipv6` an InfiniBand one.
                match address.split(':').count() {
                    6 => Some(format!("ipv4://{address}")),
                    20 => Some(format!("ipv6://{address}")),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}
