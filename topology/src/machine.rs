//! A machine's topology as plain data, independent of hwloc.

use std::{collections::BTreeMap, ops::BitOr};

use serde::{Deserialize, Serialize};

use crate::{
    CpuSet,
    gpu::GpuCard,
    hwloc::{self, Source, Topology},
};

/// A machine's CPUs and devices.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The CPUs that may be used.
    pub cpus: CpuSet,
    /// The devices, sorted by type and then in hwloc's order.
    pub devices: Vec<Device>,
    pub(crate) parts: BTreeMap<Level, Vec<Part>>,
    pub(crate) gpu_cards: Vec<GpuCard>,
}

impl Machine {
    /// Returns the parts at `level`, indexed by hwloc's logical index.
    pub fn parts(&self, level: Level) -> &[Part] {
        self.parts.get(&level).map_or(&[], Vec::as_slice)
    }
}

/// A level of the topology. The variants are in the order of a locality string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    /// A socket.
    Package,
    /// A third-level cache.
    L3,
    /// A second-level cache.
    L2,
    /// A first-level data cache.
    L1,
    /// A core.
    Core,
    /// A hardware thread.
    Thread,
    /// A NUMA node.
    Numa,
}

impl Level {
    /// Returns the name of one object at this level, for messages.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Package => "package",
            Self::L3 => "L3 cache",
            Self::L2 => "L2 cache",
            Self::L1 => "L1 cache",
            Self::Core => "core",
            Self::Thread => "hardware thread",
            Self::Numa => "NUMA node",
        }
    }
}

/// One core, cache, package or NUMA node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// The kernel's index of the part, if the kernel assigns one.
    pub number: u32,
    /// The part's CPUs. The set is empty for a NUMA node that has only memory.
    pub cpus: CpuSet,
}

/// A `pmix_device_type_t`: a bit mask of device types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceTypes(pub u64);

impl DeviceTypes {
    /// A disk.
    pub const BLOCK: Self = Self(0x01);
    /// A GPU.
    pub const GPU: Self = Self(0x02);
    /// A network interface.
    pub const NETWORK: Self = Self(0x04);
    /// An RDMA adapter.
    pub const OPENFABRICS: Self = Self(0x08);
    /// A DMA engine.
    pub const DMA: Self = Self(0x10);
    /// A CUDA, OpenCL or other compute device.
    pub const COPROCESSOR: Self = Self(0x20);
    /// Every type.
    pub const ALL: Self = Self(0x3f);

    /// Returns the lowest type bit that is set in both `self` and `mask`.
    pub fn first_among(self, mask: Self) -> Option<Self> {
        let common = self.0 & mask.0;
        (common != 0).then(|| Self(1 << common.trailing_zeros()))
    }

    /// Returns the name of the lowest type bit that is set.
    pub fn name(self) -> &'static str {
        let names = ["block", "gpu", "network", "openfabrics", "dma", "coprocessor"];
        names.get(self.0.trailing_zeros() as usize).unwrap_or(&"unknown")
    }
}

impl BitOr for DeviceTypes {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A device that the operating system or a compute runtime lists. One PCI card may appear as
/// several devices.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    /// The device's name, such as `mlx5_0`.
    pub name: String,
    /// The device's type. A GPU that only a compute runtime lists is also a coprocessor.
    pub types: DeviceTypes,
    /// The PCI address of the device's card.
    pub pci: Option<String>,
    /// Whether the device is an adapter with no active port.
    pub is_down: bool,
    /// The number of an adapter's first active port.
    pub(crate) active_port: Option<u8>,
    /// The UUID derived from the device's hardware address.
    pub(crate) address: Option<String>,
    /// The device's ancestors in the topology, starting at the root.
    pub(crate) path: Vec<Ancestor>,
    /// The CPUs of each ancestor that has a CPU set, nearest first, and their distance from the
    /// device.
    pub(crate) cpu_distances: Vec<(CpuSet, u16)>,
}

/// An ancestor of a device: its hwloc `gp_index`, and the route between two devices whose nearest
/// common ancestor it is.
pub(crate) type Ancestor = (u64, crate::Route);

impl Device {
    /// Returns whether the device has any of `types`.
    pub fn has_type(&self, types: DeviceTypes) -> bool {
        self.types.first_among(types).is_some()
    }

    /// Returns the device's cluster-wide identifier. `host` is its machine's host name.
    pub fn uuid(&self, host: &str) -> String {
        let is_accelerator = self.has_type(DeviceTypes::GPU | DeviceTypes::COPROCESSOR);
        let scheme = if is_accelerator { "gpu://" } else { "dev://" };
        self.address.clone().unwrap_or_else(|| [scheme, host, "::", &self.name].concat())
    }
}

/// The topology that one process discovers on behalf of all processes of its node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Discovery {
    /// The topology as plain data.
    pub machine: Machine,
    /// The topology as XML, which hwloc can load.
    pub xml: String,
}

impl Discovery {
    /// Discovers this machine's topology, which takes from milliseconds to seconds.
    pub fn run() -> Result<Self, hwloc::Error> {
        let topology = Topology::load(Source::ThisMachine)?;
        Ok(Self { machine: topology.machine(), xml: topology.xml()? })
    }
}
