//! C's structures. Each is laid out as the PMIx headers have it, is `PMIX_*_CONSTRUCT`ed by
//! `Default` and `PMIX_*_DESTRUCT`ed by `Drop`, and converts to and from a [`Value`]. Copying,
//! packing, comparing and printing all go through that conversion.

mod buffer;
pub mod hwloc;
mod kind;
#[cfg(test)]
mod layout;
mod names;
mod pack;
pub mod records;
pub mod scalars;
mod size_estimator;
mod value;

pub use buffer::CBuffer;
pub use kind::{kind, read_argument};
pub use names::{CProc, CProcs, Key, Namespace, read_procs, write_members};
pub use size_estimator::{Purpose, SizeEstimator};
pub use value::{CArray, CInfo, CValue, read_infos, write_infos};
use wireup_types::{DataType, Status, Value, alloc_check::try_with_capacity};

use crate::Result;
use crate::boundary::slice;
use crate::heap::{Argv, Bytes, MallocArray, MallocString};

/// A C type that has a [`DataType`].
pub trait Element: Default + 'static {
    /// The type's `pmix_data_type_t`.
    const TYPE: DataType;
    /// Whether a `pmix_value_t` holds it in its union, and not by pointer.
    const INLINE: bool = true;

    /// Adds the memory that this item owns to `estimator`.
    fn estimate_size(&self, _estimator: &mut SizeEstimator) -> Result {
        Ok(())
    }

    /// Copies the item to a `Value`. Its size must have been checked by a [`SizeEstimator`].
    fn convert(&self) -> Result<Value>;

    /// Checks the item's size for `purpose`, and copies it to a `Value`.
    #[inline]
    fn to_value_for(&self, purpose: Purpose) -> Result<Value> {
        SizeEstimator::check_items(std::slice::from_ref(self), purpose)?;
        self.convert()
    }

    /// Checks the item's size, and copies it to a `Value`.
    fn to_value(&self) -> Result<Value> {
        self.to_value_for(Purpose::Copy)
    }

    /// Copies `value` into C's memory.
    fn from_value(value: &Value) -> Result<Self>;

    /// A deep copy.
    fn duplicate(&self) -> Result<Self> {
        Self::from_value(&self.to_value()?)
    }
}

/// Borrows an array that a call will copy, after checking its size.
///
/// # Safety
/// As for [`slice()`].
pub unsafe fn checked_slice<'a, T: Element>(items: *const T, count: usize) -> Result<&'a [T]> {
    // SAFETY: the caller's contract.
    let items = unsafe { slice(items, count) }?;
    SizeEstimator::check_items(items, Purpose::Send).map(|()| items)
}

/// Copies an array out of C's memory.
fn read_array<T: Element>(items: &[T]) -> Result<Value> {
    let mut values = try_with_capacity(items.len())?;
    items.iter().try_for_each(|item| item.convert().map(|value| values.push(value)))?;
    Ok(Value::Array(T::TYPE, values))
}

impl Element for MallocString {
    const TYPE: DataType = DataType::STRING;

    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        estimator.add_bytes(|| self.bytes().map_or(0, <[u8]>::len))
    }

    fn convert(&self) -> Result<Value> {
        Ok(self.bytes().map_or(Value::Null(Self::TYPE), |text| Value::String(text.into())))
    }

    fn from_value(value: &Value) -> Result<Self> {
        match value {
            Value::String(text) => Self::new(text),
            Value::Null(Self::TYPE) => Ok(Self::default()),
            _ => Err(Status::ERR_TYPE_MISMATCH),
        }
    }
}

impl Element for Bytes {
    const TYPE: DataType = DataType::BYTE_OBJECT;

    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        estimator.add_bytes(|| self.items().map_or(0, <[u8]>::len))
    }

    fn convert(&self) -> Result<Value> {
        self.items().map(Value::from)
    }

    fn from_value(value: &Value) -> Result<Self> {
        let Value::Bytes(bytes) = value else { return Err(Status::ERR_TYPE_MISMATCH) };
        Self::copy(bytes)
    }
}

/// An array as a field of a struct.
impl<T: Element> Element for MallocArray<T> {
    const TYPE: DataType = DataType::DATA_ARRAY;

    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        estimator.add_array(self.items())
    }

    fn convert(&self) -> Result<Value> {
        read_array(self.items()?)
    }

    fn from_value(value: &Value) -> Result<Self> {
        let Value::Array(_, values) = value else { return Err(Status::ERR_TYPE_MISMATCH) };
        Self::collect(values.iter().map(T::from_value))
    }
}

/// An array as a field of a struct.
impl Element for Argv {
    const TYPE: DataType = DataType::DATA_ARRAY;

    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        estimator.add_array(Ok(self.as_strings()))
    }

    fn convert(&self) -> Result<Value> {
        read_array(self.as_strings())
    }

    fn from_value(value: &Value) -> Result<Self> {
        let Value::Array(_, strings) = value else { return Err(Status::ERR_TYPE_MISMATCH) };
        Self::new(strings.iter().filter_map(Value::as_bytes))
    }
}
