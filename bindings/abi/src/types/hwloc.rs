//! The structures that point to hwloc's objects.
//!
//! Each owns its object and its source's name only if that source is hwloc. As a [`Value`], a
//! cpuset is its list of CPUs, and a topology is its XML and whether that describes this machine.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use wireup_client::topology::{
    CpuSet,
    hwloc::{self, Bitmap, Source, Topology},
};
use wireup_types::{DataType, Status, Value};

use super::{Element, SizeEstimator};
use crate::Result;
use crate::heap::MallocString;

/// The topology that `PMIx_Load_topology` returns. Callers keep the pointer, so it is never freed.
pub static LOCAL_TOPOLOGY: OnceLock<Topology> = OnceLock::new();

/// Converts an hwloc error to a PMIx status.
pub fn convert_hwloc_error(error: hwloc::Error) -> Status {
    match error {
        hwloc::Error::Missing(_) => Status::ERR_NOT_SUPPORTED,
        hwloc::Error::Malformed => Status::ERR_BAD_PARAM,
        hwloc::Error::Failed(..) => Status::ERROR,
    }
}

/// The `source` field: the library that created an object, such as `hwloc` or `hwloc:2.9.0`.
#[derive(Default)]
#[repr(transparent)]
pub struct SourceName(ManuallyDrop<MallocString>);

impl SourceName {
    fn is_hwloc(&self) -> bool {
        let prefix = self.0.bytes().and_then(|name| name.get(..5));
        prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(b"hwloc"))
    }

    /// Returns `ERR_NOT_SUPPORTED` for an object of another library.
    fn check_supported(&self) -> Result {
        let is_supported = self.0.bytes().is_none() || self.is_hwloc();
        if is_supported { Ok(()) } else { Err(Status::ERR_NOT_SUPPORTED) }
    }

    /// Sets the name to `hwloc` if it is NULL, and fails if it names another library.
    fn set_hwloc(&mut self) -> Result {
        if self.0.bytes().is_none() {
            *self.0 = MallocString::new("hwloc")?;
        }
        self.check_supported()
    }
}

impl Drop for SourceName {
    fn drop(&mut self) {
        if self.is_hwloc() {
            drop(std::mem::take(&mut *self.0));
        }
    }
}

/// A `pmix_cpuset_t`.
#[derive(Default)]
#[repr(C)]
pub struct CCpuset {
    pub(super) source: SourceName,
    pub(super) bitmap: *mut c_void,
}

impl CCpuset {
    /// Creates a cpuset that contains `cpus`.
    pub fn new(cpus: &CpuSet) -> Result<Self> {
        let mut result = Self::default();
        result.fill(cpus).map(|()| result)
    }

    /// Sets a new bitmap. The caller still owns the previous one.
    pub fn fill(&mut self, cpus: &CpuSet) -> Result {
        let bitmap = Bitmap::new(cpus).map_err(convert_hwloc_error)?;
        self.source.set_hwloc()?;
        self.bitmap = bitmap.into_raw();
        Ok(())
    }

    /// The CPUs, or `None` if the bitmap is NULL.
    pub fn cpus(&self) -> Result<Option<CpuSet>> {
        Ok(self.borrow()?.map(|bitmap| bitmap.cpus()))
    }

    fn borrow(&self) -> Result<Option<ManuallyDrop<Bitmap>>> {
        self.source.check_supported()?;
        // SAFETY: `source` identifies the object as hwloc's.
        let borrow = || unsafe { Bitmap::borrow(self.bitmap) }.map_err(convert_hwloc_error);
        (!self.bitmap.is_null()).then(borrow).transpose()
    }
}

impl Drop for CCpuset {
    fn drop(&mut self) {
        if self.source.is_hwloc() {
            drop(self.borrow().unwrap_or_default().map(ManuallyDrop::into_inner));
        }
    }
}

impl Element for CCpuset {
    const TYPE: DataType = DataType::PROC_CPUSET;
    const INLINE: bool = false;

    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        estimator.descend(|_| Ok(()))
    }

    fn convert(&self) -> Result<Value> {
        let list = self.cpus()?.map(|cpus| cpus.to_string().into());
        Ok(Value::Record(Self::TYPE, Vec::from_iter(list)))
    }

    fn from_value(value: &Value) -> Result<Self> {
        let Value::Record(Self::TYPE, fields) = value else {
            return Err(Status::ERR_TYPE_MISMATCH);
        };
        let Some(list) = fields.first() else { return Ok(Self::default()) };
        Self::new(&list.as_str().and_then(|list| list.parse().ok()).ok_or(Status::ERR_BAD_PARAM)?)
    }
}

/// A `pmix_topology_t`.
#[derive(Default)]
#[repr(C)]
pub struct CTopology {
    pub(super) source: SourceName,
    pub(super) topology: *mut c_void,
}

impl CTopology {
    /// Stores a pointer to `topology`.
    pub fn fill(&mut self, topology: &Topology) -> Result {
        self.source.set_hwloc()?;
        self.topology = topology.as_ptr();
        Ok(())
    }

    /// Whether it points at [`LOCAL_TOPOLOGY`].
    pub fn is_local_topology(&self) -> bool {
        LOCAL_TOPOLOGY.get().is_some_and(|local| local.as_ptr() == self.topology)
    }

    /// The topology, or `None` if the pointer is NULL.
    pub fn borrow(&self) -> Result<Option<ManuallyDrop<Topology>>> {
        self.source.check_supported()?;
        // SAFETY: `source` identifies the object as hwloc's.
        let borrow = || unsafe { Topology::borrow(self.topology) }.map_err(convert_hwloc_error);
        (!self.topology.is_null()).then(borrow).transpose()
    }
}

impl Drop for CTopology {
    fn drop(&mut self) {
        if self.source.is_hwloc() && !self.is_local_topology() {
            drop(self.borrow().unwrap_or_default().map(ManuallyDrop::into_inner));
        }
    }
}

impl Element for CTopology {
    const TYPE: DataType = DataType::TOPO;
    const INLINE: bool = false;

    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        estimator.descend(|_| Ok(()))
    }

    fn convert(&self) -> Result<Value> {
        let fields = match self.borrow()? {
            Some(topology) => vec![
                topology.xml().map_err(convert_hwloc_error)?.into(),
                topology.is_this_machine().into(),
            ],
            None => Vec::new(),
        };
        Ok(Value::Record(Self::TYPE, fields))
    }

    fn from_value(value: &Value) -> Result<Self> {
        let Value::Record(Self::TYPE, fields) = value else {
            return Err(Status::ERR_TYPE_MISMATCH);
        };
        let mut result = Self::default();
        let source = match &fields[..] {
            [] => return Ok(result),
            [Value::String(xml), Value::Bool(true)] => Source::LocalXml(xml),
            [Value::String(xml), Value::Bool(false)] => Source::Xml(xml),
            _ => return Err(Status::ERR_TYPE_MISMATCH),
        };
        let topology = Topology::load(source).map_err(convert_hwloc_error)?;
        result.fill(&topology)?;
        std::mem::forget(topology);
        Ok(result)
    }
}
