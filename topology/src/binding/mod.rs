//! Assigns CPUs and GPUs to the ranks of one host, as a pure function of that host's topology.
//!
//! A [`BindingPolicy`] describes three steps. Each rank is *mapped* to one object of its
//! [`Target`], where it reserves the least loaded *units*, usually cores. It is then *bound* to the
//! [`Extent`] around those units. Finally the ranks are put in their [`LocalOrder`].

mod allocator;
mod selection;

use serde::{Deserialize, Serialize};

pub use self::{
    allocator::{Assignment, CpuAllocator},
    selection::{CpuSelection, IndexList, ParseSelectionError},
};
use crate::Level;

/// How the ranks of one host are mapped, bound and ordered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BindingPolicy {
    /// The objects to which ranks are mapped.
    pub target: Target,
    /// How ranks are distributed over those objects.
    pub distribution: Distribution,
    /// The level of the units that ranks reserve.
    pub unit: Level,
    /// The logical indices of the only units that may be used, in the order of their use.
    pub unit_list: Option<IndexList>,
    /// The CPUs to which each rank is bound.
    pub extent: Extent,
    /// Whether a rank with several units gets them from one package, if any has enough free ones.
    pub prefers_one_package: bool,
    /// What happens if a unit would be reserved twice.
    pub overload: Overload,
    /// The order of the ranks.
    pub order: LocalOrder,
    /// Whether each rank is assigned a GPU.
    pub assigns_gpus: bool,
}

/// The objects to which ranks are mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// The whole host, as one object.
    Host,
    /// Each core, cache, NUMA node or package.
    Level(Level),
    /// Each visible GPU, with the CPUs that are nearest to it.
    Gpu,
}

/// How ranks are distributed over objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Distribution {
    /// One rank to each object in turn, skipping the objects that have no free unit.
    RoundRobin,
    /// Each rank to the object with the fewest ranks per unit.
    Proportional,
    /// This many consecutive ranks to each object in turn.
    Block(u32),
}

/// The CPUs to which a rank is bound.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Extent {
    /// The rank is not bound.
    Unbound,
    /// All the units that may be used.
    AllUnits,
    /// The object at this level that contains the rank's unit.
    Object(Level),
    /// This many units.
    Units(u32),
    /// An equal share of the units of the rank's object.
    Share,
    /// The selection at the rank's index in its namespace. A rank without one is not bound.
    ByRank(Vec<Option<CpuSelection>>),
    /// The selection at the rank's index on its host. A rank without one is not bound.
    ByLocalRank(Vec<Option<CpuSelection>>),
}

/// What happens if a unit would be reserved twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Overload {
    /// Ranks share units, as evenly as possible.
    Allow,
    /// The assignment fails.
    Refuse,
    /// The ranks are not bound.
    Unbind,
}

/// The order in which a host's ranks are numbered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LocalOrder {
    /// The order in which they were mapped.
    Mapped,
    /// All ranks of one object before those of the next.
    Fill,
    /// One rank of each object in turn.
    Span,
}

/// A policy cannot be applied to a host. No message names the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum BindingError {
    /// The host has no usable object at a level.
    #[error("hwloc finds no {level:?} over CPUs {cpus}; change --map-by or --bind-to")]
    NoObject {
        /// The missing level.
        level: Level,
        /// The CPUs that may be used.
        cpus: String,
    },
    /// A list names an object that does not exist.
    #[error(
        "there is no {noun} {index}: the job may use {count} of them, which are numbered from 0"
    )]
    IndexOutOfRange {
        /// The name of the object's level.
        noun: String,
        /// The logical index in the list.
        index: usize,
        /// The number of usable objects.
        count: usize,
    },
    /// A list names CPUs that the job may not use.
    #[error("CPUs {requested} are not all among CPUs {allowed}, which the job may use")]
    CpusNotAllowed {
        /// The CPUs in the list.
        requested: String,
        /// The CPUs that may be used.
        allowed: String,
    },
    /// [`Overload::Refuse`] applies.
    #[error(
        "only {fitting_count} of {rank_count} ranks fit, with {width} of the {unit_count} {noun}s \
         each; use fewer ranks, or add --bind-to :overload-allowed"
    )]
    Overloaded {
        /// The number of ranks that were assigned free units.
        fitting_count: usize,
        /// The number of ranks to assign.
        rank_count: usize,
        /// The number of units of each rank.
        width: usize,
        /// The number of usable units.
        unit_count: usize,
        /// The name of the units' level.
        noun: String,
    },
    /// A rank needs more units than its object has.
    #[error(
        "each rank needs {width} {noun}s, but the object to which it is mapped has {unit_count}; \
         lower PE, or map by a larger object"
    )]
    ObjectTooSmall {
        /// The number of units of each rank.
        width: usize,
        /// The number of units of the object.
        unit_count: usize,
        /// The name of the units' level.
        noun: String,
    },
    /// The host has no GPU that the ranks may use.
    #[error(
        "no GPU is visible; check the driver, the job's allocation, and CUDA_VISIBLE_DEVICES, \
         ROCR_VISIBLE_DEVICES or ZE_AFFINITY_MASK"
    )]
    NoGpu,
}
