//! Device distances, NIC affinity and CPU binding.
//!
//! [`hwloc`] loads libhwloc at run time and converts a topology into a [`Machine`]. Every other
//! module computes on that plain structure.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `cpus` | CPU sets, their text format, and thread affinity. |
//! | `machine` | The CPUs of each core, cache and package, and the position of each device. |
//! | `distance` | The PMIx distance between a CPU set and a device. |
//! | `locality` | PMIx locality strings, and the relative locality of two processes. |
//! | `nic_affinity` | Selects the nearest network adapter for each GPU. |
//! | `binding` | Maps the ranks of one host to its objects, and chooses their CPUs. |
//! | `gpu` | The GPUs that a rank may use, and the variables that select one. |

mod binding;
mod cpus;
mod distance;
mod gpu;
pub mod hwloc;
mod locality;
mod machine;
mod nic_affinity;

pub use binding::{
    Assignment, BindingError, BindingPolicy, CpuAllocator, CpuSelection, Distribution, Extent,
    IndexList, LocalOrder, Overload, ParseSelectionError, Target,
};
pub use cpus::{CpuSet, ParseCpuListError};
pub use distance::{Distance, Filter};
pub use gpu::VisibleGpu;
pub use locality::Locality;
pub use machine::{Device, DeviceTypes, Discovery, Level, Machine, Part};
pub use nic_affinity::{NicAffinity, Route};
