//! Selects the nearest network adapter for each GPU.

use serde::{Deserialize, Serialize};

use crate::{Device, DeviceTypes, Machine};

/// The highest level of interconnect that traffic between two devices crosses, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Route {
    /// Only PCI switches.
    Switch,
    /// One PCI host bridge.
    HostBridge,
    /// The links within a NUMA node.
    Numa,
    /// The links between the NUMA nodes of a package.
    Package,
    /// The links between packages.
    Machine,
}

/// A GPU and its adapter.
#[derive(Clone, Copy, Debug)]
pub struct NicAffinity<'a> {
    /// The GPU.
    pub gpu: &'a Device,
    /// The selected adapter and the route to it, or `None` if the machine has no adapter.
    pub adapter: Option<(&'a Device, Route)>,
}

/// Returns the route between two devices, and its hop count if it crosses only PCI switches.
fn find_route(first: &Device, second: &Device) -> (Route, usize) {
    let common_depth = first.path.iter().zip(&second.path).take_while(|(a, b)| a.0 == b.0).count();
    match first.path[..common_depth].last().map_or(Route::Machine, |&(_, route)| route) {
        Route::Switch => (Route::Switch, first.path.len() + second.path.len() - 2 * common_depth),
        route => (route, 0),
    }
}

/// A machine's adapters, each with the number of GPUs that it has been assigned.
pub(crate) struct AdapterSelector<'a>(Vec<(&'a Device, u32)>);

impl<'a> AdapterSelector<'a> {
    /// Assigns `gpu` an adapter, and returns it with the route to it.
    pub fn select_nearest(&mut self, gpu: &Device) -> Option<(&'a Device, Route)> {
        let (adapter, use_count) = self.0.iter_mut().min_by_key(|(adapter, use_count)| {
            (adapter.is_down, find_route(gpu, adapter), *use_count)
        })?;
        *use_count += 1;
        Some((*adapter, find_route(gpu, adapter).0))
    }
}

impl Machine {
    pub(crate) fn create_adapter_selector(&self) -> AdapterSelector<'_> {
        let has_rdma = self.devices.iter().any(|device| device.has_type(DeviceTypes::OPENFABRICS));
        let types = if has_rdma { DeviceTypes::OPENFABRICS } else { DeviceTypes::NETWORK };
        let adapters = self.devices.iter().filter(|device| device.has_type(types));
        AdapterSelector(adapters.map(|adapter| (adapter, 0)).collect())
    }

    /// Assigns each GPU the nearest RDMA adapter, preferring adapters that are up. A machine
    /// without RDMA adapters uses its network interfaces. Equally near adapters are assigned
    /// round-robin.
    pub fn nic_affinities(&self) -> Vec<NicAffinity<'_>> {
        let of_type = |types| self.devices.iter().filter(move |device| device.has_type(types));
        let mut adapters = self.create_adapter_selector();
        let assign_adapter = |gpu| NicAffinity { gpu, adapter: adapters.select_nearest(gpu) };
        // A card may be listed twice: by the kernel as a render node, and by its vendor's library.
        let is_alias = |gpu: &Device| {
            let same_card = of_type(DeviceTypes::GPU).filter(|device| device.pci == gpu.pci);
            gpu.name.starts_with("renderD") && gpu.pci.is_some() && same_card.count() > 1
        };
        of_type(DeviceTypes::GPU).filter(|gpu| !is_alias(gpu)).map(assign_adapter).collect()
    }
}
