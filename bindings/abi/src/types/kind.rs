//! Elements whose type is known only at run time, from their tag.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use wireup_types::{DataType, MAX_NAME_LEN, Status, Value};

use super::hwloc::{CCpuset, CTopology};
use super::records::*;
use super::scalars::*;
use super::{
    CArray, CBuffer, CInfo, CProc, CValue, Element, Namespace, Purpose, SizeEstimator, read_array,
};
use crate::Result;
use crate::boundary::{read_bounded_str, slice};
use crate::heap::{Bytes, MallocArray, MallocString};

/// An [`Element`] behind `void *`.
///
/// # Safety
/// The unsafe methods need a pointer to this kind's type: to one item, or to `count`.
pub trait Kind {
    /// The size of one item.
    fn size(&self) -> usize;
    /// See [`Element::INLINE`].
    fn is_inline(&self) -> bool;
    /// See [`Element::estimate_size`]. The item need not be aligned.
    unsafe fn estimate_size(&self, item: *const c_void, estimator: &mut SizeEstimator) -> Result;
    /// See [`Element::convert`]. The item need not be aligned.
    unsafe fn convert(&self, item: *const c_void) -> Result<Value>;
    /// Checks the size of one item, and copies it to a `Value`.
    unsafe fn read(&self, item: *const c_void) -> Result<Value> {
        // SAFETY: the trait's contract.
        unsafe {
            SizeEstimator::check_with(Purpose::Copy, |estimator| {
                self.estimate_size(item, estimator)
            })?;
            self.convert(item)
        }
    }
    /// Initialises one item. It need not be aligned.
    unsafe fn write(&self, value: &Value, item: *mut c_void) -> Result;
    /// Frees what one item owns.
    unsafe fn destruct(&self, item: *mut c_void);
    /// Adds an array to `estimator`.
    unsafe fn estimate_array_size(
        &self,
        items: *const c_void,
        count: usize,
        estimator: &mut SizeEstimator,
    ) -> Result;
    /// Copies an array to a `Value`. Its size must have been checked.
    unsafe fn read_array(&self, items: *const c_void, count: usize) -> Result<Value>;
    /// Allocates an array that holds `values`.
    fn write_array(&self, values: &[Value]) -> Result<*mut c_void>;
    /// Allocates an array of newly constructed items.
    fn create_array(&self, count: usize) -> Result<*mut c_void>;
    /// Frees an array, and what its items own.
    unsafe fn free_array(&self, items: *mut c_void, count: usize);
}

impl<T: Element> Kind for PhantomData<T> {
    fn size(&self) -> usize {
        size_of::<T>()
    }

    fn is_inline(&self) -> bool {
        T::INLINE
    }

    unsafe fn estimate_size(&self, item: *const c_void, estimator: &mut SizeEstimator) -> Result {
        // SAFETY: the trait's contract; the bitwise copy is not dropped.
        ManuallyDrop::new(unsafe { item.cast::<T>().read_unaligned() }).estimate_size(estimator)
    }

    unsafe fn convert(&self, item: *const c_void) -> Result<Value> {
        // SAFETY: the trait's contract; the bitwise copy is not dropped.
        ManuallyDrop::new(unsafe { item.cast::<T>().read_unaligned() }).convert()
    }

    unsafe fn estimate_array_size(
        &self,
        items: *const c_void,
        count: usize,
        estimator: &mut SizeEstimator,
    ) -> Result {
        // SAFETY: the trait's contract.
        estimator.add_array(unsafe { slice(items.cast::<T>(), count) })
    }

    unsafe fn write(&self, value: &Value, item: *mut c_void) -> Result {
        // SAFETY: the trait's contract.
        T::from_value(value).map(|result| unsafe { item.cast::<T>().write_unaligned(result) })
    }

    unsafe fn destruct(&self, item: *mut c_void) {
        // SAFETY: the trait's contract.
        unsafe { item.cast::<T>().drop_in_place() }
    }

    unsafe fn read_array(&self, items: *const c_void, count: usize) -> Result<Value> {
        // SAFETY: the trait's contract.
        read_array(unsafe { slice(items.cast::<T>(), count) }?)
    }

    fn write_array(&self, values: &[Value]) -> Result<*mut c_void> {
        Ok(MallocArray::collect(values.iter().map(T::from_value))?.into_raw().cast())
    }

    fn create_array(&self, count: usize) -> Result<*mut c_void> {
        Ok(MallocArray::<T>::create(count)?.into_raw().cast())
    }

    unsafe fn free_array(&self, items: *mut c_void, count: usize) {
        // SAFETY: the trait's contract.
        drop(unsafe { MallocArray::from_raw(items.cast::<T>(), count) });
    }
}

/// Returns the operations of the C type that `tag` identifies.
// With `#[inline]` each caller gets a copy of all vtables, which every rank must relocate at start-up.
pub fn kind(tag: DataType) -> Result<&'static dyn Kind> {
    macro_rules! one_of {
        ($($type:ty)*) => {
            match tag {
                $(<$type>::TYPE => Ok(&PhantomData::<$type>),)*
                _ if tag.name().is_some() => Err(Status::ERR_NOT_SUPPORTED),
                _ => Err(Status::ERR_UNKNOWN_DATA_TYPE),
            }
        };
    }
    one_of! {
        Undef Bool Byte Size Pid Int I8 I16 I32 I64 Uint U8 U16 U32 U64 Float Double Time Pointer
        CStatus CRank CScope CRange Persistence Command Directives Tag ProcState JobState LinkState
        AllocDirective AllocInheritance BlockDirective Channel DeviceType Locality
        StorageMedium StorageAccess StoragePersistence StorageAccessType
        MallocString Bytes Namespace CProc CValue CInfo CArray CBuffer
        Timeval Envar CompressedString CompressedBytes ProcInfo Pdata App Query Regattr Coord
        Geometry Endpoint Device DeviceDistance ResourceUnit NodePid Regex CCpuset CTopology
        ProcStats DiskStats NetStats NodeStats
    }
}

/// Copies a `void *` argument of the type `tag`. A string or a pointer is passed by value and any
/// other type by address. NULL means true for `PMIX_BOOL`, and otherwise a null value.
///
/// # Safety
/// `data` is NULL or has the type that `tag` names.
pub unsafe fn read_argument(data: *const c_void, tag: DataType) -> Result<Value> {
    // The maps that `PMIx_generate_regex` makes are plain strings.
    let tag = if tag == DataType::REGEX { DataType::STRING } else { tag };
    let kind = kind(tag)?;
    let item = match tag {
        DataType::STRING | DataType::POINTER => (&raw const data).cast(),
        DataType::BOOL if data.is_null() => return Ok(Value::Bool(true)),
        _ if data.is_null() => return Ok(Value::Null(tag)),
        DataType::PROC_NSPACE => {
            // SAFETY: `data` is a string, which may be shorter than a `pmix_nspace_t`.
            return Ok(Value::Namespace(
                unsafe { read_bounded_str(data.cast(), MAX_NAME_LEN) }?.into(),
            ));
        }
        _ => data,
    };
    // SAFETY: the caller's contract.
    unsafe { kind.read(item) }
}
