//! The GPUs that a rank may use, and the variables that restrict a rank to one GPU and its adapter.

mod driver;
mod visibility;

use serde::{Deserialize, Serialize};

pub use self::visibility::VisibleGpu;
use crate::Device;

/// The vendor of a GPU. A host with GPUs of several vendors uses those of the first, because the
/// others are then usually integrated graphics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

/// One GPU card. hwloc lists it as a PCI device even without the plugin for its vendor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct GpuCard {
    pub vendor: Vendor,
    /// The card's position in the topology.
    pub device: Device,
    /// The identifier that visibility lists accept, such as `GPU-32559d2f-…`.
    pub uuid: Option<String>,
    /// The card's index in its vendor's library, if hwloc has the plugin for that library.
    pub library_index: Option<u32>,
}

impl Vendor {
    /// Returns the vendor whose PCI ID is `id`, in hexadecimal.
    pub fn from_pci_id(id: &str) -> Option<Self> {
        match id {
            "10de" => Some(Self::Nvidia),
            "1002" => Some(Self::Amd),
            "8086" => Some(Self::Intel),
            _ => None,
        }
    }
}
