//! The structures that carry their contents' type: values, arrays and infos.

use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::{ptr, slice};

use wireup_types::{Borrowed, DataType, Encoded, Info, Status, Value};

use super::kind::{Kind, kind, read_argument};
use super::{Element, Key, Purpose, SizeEstimator, checked_slice};
use crate::Result;
use crate::heap::{Bytes, MallocArray, MallocString, malloc_box};

/// A `pmix_value_t`.
#[repr(C)]
pub struct CValue {
    pub(super) tag: DataType,
    /// The union: an item of the tag's type, or a pointer to one.
    pub(super) data: MaybeUninit<[u64; 3]>,
}

impl CValue {
    /// Decodes `encoded` into a new value, which the caller must free. Bytes and strings are copied
    /// once, directly into their `malloc` block.
    #[inline]
    pub fn malloc_from_encoded(encoded: Encoded<'_>) -> Result<*mut Self> {
        match encoded.borrowed() {
            Some(Borrowed::Bytes(bytes)) => Bytes::copy(bytes).and_then(Self::malloc_from_item),
            Some(Borrowed::String(text)) => {
                MallocString::new(text).and_then(Self::malloc_from_item)
            }
            None => malloc_box(Self::from_value(&encoded.decode()?)?),
        }
    }

    /// Copies `data`, as `PMIx_Value_load` does.
    ///
    /// # Safety
    /// As for [`read_argument`].
    pub unsafe fn load(data: *const c_void, tag: DataType) -> Result<Self> {
        // SAFETY: the caller's contract.
        Self::from_value(&unsafe { read_argument(data, tag) }?)
    }

    /// Fills the block in place: moving a value that was just written in pieces stalls the CPU.
    #[inline]
    fn malloc_from_item<T: Element>(item: T) -> Result<*mut Self> {
        const { assert!(T::INLINE && size_of::<T>() <= size_of::<[u64; 3]>()) };
        let value = malloc_box(Self::zeroed(T::TYPE))?;
        // SAFETY: it fits, as asserted, and no C type here is aligned more strictly than the union.
        unsafe { (&raw mut (*value).data).cast::<T>().write(item) };
        Ok(value)
    }

    /// A value that owns `array`.
    pub fn from_array(array: CArray) -> Result<Self> {
        let (array, mut result) = (malloc_box(array)?, Self::zeroed(DataType::DATA_ARRAY));
        // SAFETY: the union is large enough for a pointer.
        unsafe { result.data.as_mut_ptr().cast::<*mut CArray>().write(array) };
        Ok(result)
    }

    /// All zero is a valid item of every inline type, and NULL for the others.
    fn zeroed(tag: DataType) -> Self {
        Self { tag, data: MaybeUninit::zeroed() }
    }

    #[inline]
    fn kind(&self) -> Result<&'static dyn Kind> {
        // The union has no member for another value.
        if self.tag == Self::TYPE { Err(Status::ERR_BAD_PARAM) } else { kind(self.tag) }
    }

    /// The item, wherever it is held. It may be NULL.
    #[inline]
    fn item(&self, kind: &dyn Kind) -> *const c_void {
        let union = self.data.as_ptr();
        if kind.is_inline() {
            union.cast()
        } else {
            // SAFETY: for a type that is not inline, the union holds a pointer.
            unsafe { union.cast::<*const c_void>().read() }
        }
    }
}

/// A value that contains itself would be freed twice, and a very deep one would overflow the stack.
fn can_be_freed(item: &impl Element) -> bool {
    SizeEstimator::check_items(slice::from_ref(item), Purpose::Free).is_ok()
}

impl Default for CValue {
    fn default() -> Self {
        Self::zeroed(DataType::UNDEF)
    }
}

impl Drop for CValue {
    #[inline]
    fn drop(&mut self) {
        let Ok(kind) = self.kind() else { return };
        // SAFETY: the item has the tag's type, and is owned.
        unsafe {
            if kind.is_inline() {
                kind.destruct(self.data.as_mut_ptr().cast());
            } else if can_be_freed(self) {
                kind.free_array(self.item(kind).cast_mut(), 1);
            }
        }
    }
}

impl Element for CValue {
    const TYPE: DataType = DataType::VALUE;
    const INLINE: bool = false;

    #[inline]
    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        let Ok(kind) = self.kind() else { return Ok(()) };
        let item = self.item(kind);
        if item.is_null() {
            return Ok(());
        }
        if !kind.is_inline() {
            estimator.add_values(1, kind.size())?;
        }
        // SAFETY: the item has the tag's type.
        unsafe { kind.estimate_size(item, estimator) }
    }

    fn convert(&self) -> Result<Value> {
        let kind = self.kind()?;
        let item = self.item(kind);
        // SAFETY: the item has the tag's type.
        if item.is_null() { Ok(Value::Null(self.tag)) } else { unsafe { kind.convert(item) } }
    }

    fn from_value(value: &Value) -> Result<Self> {
        let mut result = Self::zeroed(value.data_type());
        let (kind, union) = (result.kind()?, result.data.as_mut_ptr());
        match value {
            Value::Null(_) => {}
            // SAFETY: the union is large enough for a pointer.
            _ if kind.is_inline() => unsafe { kind.write(value, union.cast()) }?,
            _ => {
                let item = kind.write_array(slice::from_ref(value))?;
                // SAFETY: the union is large enough for a pointer.
                unsafe { union.cast::<*mut c_void>().write(item) };
            }
        }
        Ok(result)
    }
}

/// A `pmix_data_array_t`.
#[repr(C)]
pub struct CArray {
    pub(super) tag: DataType,
    pub(super) size: usize,
    pub(super) array: *mut c_void,
}

impl CArray {
    /// An array of no items.
    pub fn empty(tag: DataType) -> Self {
        Self { tag, size: 0, array: ptr::null_mut() }
    }

    /// An array of newly constructed items.
    pub fn create(tag: DataType, size: usize) -> Result<Self> {
        Ok(Self { tag, size, array: kind(tag)?.create_array(size)? })
    }
}

impl<T: Element> From<MallocArray<T>> for CArray {
    fn from(items: MallocArray<T>) -> Self {
        Self { tag: T::TYPE, size: items.len(), array: items.into_raw().cast() }
    }
}

impl Default for CArray {
    fn default() -> Self {
        Self::empty(DataType::UNDEF)
    }
}

impl Drop for CArray {
    fn drop(&mut self) {
        // Any other cycle passes through a `CValue`, whose `drop` makes this check.
        if self.tag == Self::TYPE && !can_be_freed(self) {
            return;
        }
        // SAFETY: the items have the tag's type, and are owned along with their block.
        unsafe {
            match kind(self.tag) {
                Ok(kind) => kind.free_array(self.array, self.size),
                Err(_) => libc::free(self.array),
            }
        }
    }
}

impl Element for CArray {
    const TYPE: DataType = DataType::DATA_ARRAY;
    const INLINE: bool = false;

    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        // SAFETY: the items have the tag's type.
        kind(self.tag).map_or(Ok(()), |kind| unsafe {
            kind.estimate_array_size(self.array, self.size, estimator)
        })
    }

    fn convert(&self) -> Result<Value> {
        // SAFETY: the items have the tag's type.
        unsafe { kind(self.tag)?.read_array(self.array, self.size) }
    }

    fn from_value(value: &Value) -> Result<Self> {
        let Value::Array(tag, values) = value else { return Err(Status::ERR_TYPE_MISMATCH) };
        Ok(Self { tag: *tag, size: values.len(), array: kind(*tag)?.write_array(values)? })
    }
}

/// A `pmix_info_t`.
#[derive(Default)]
#[repr(C)]
pub struct CInfo {
    pub key: Key,
    pub flags: u32,
    /// Owned, unless the info is [`Self::PERSISTENT`].
    pub(super) value: ManuallyDrop<CValue>,
}

impl CInfo {
    pub const REQUIRED: u32 = 0x01;
    pub const ARRAY_END: u32 = 0x02;
    pub const PROCESSED: u32 = 0x04;
    pub const QUALIFIER: u32 = 0x08;
    pub const PERSISTENT: u32 = 0x10;

    /// An info with no flags.
    pub fn new(key: &str, value: CValue) -> Result<Self> {
        Ok(Self { key: Key::new(key)?, flags: 0, value: ManuallyDrop::new(value) })
    }

    /// The info's value.
    pub fn value(&self) -> &CValue {
        &self.value
    }

    /// Whether `flag` is set.
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Copies this to an `Info`. Its size must have been checked.
    pub fn to_info(&self) -> Result<Info> {
        Ok(Info {
            key: self.key.as_str()?.to_owned().into(),
            value: self.value.convert()?,
            required: self.has(Self::REQUIRED),
            qualifier: self.has(Self::QUALIFIER),
        })
    }

    fn from_info(info: &Info) -> Result<Self> {
        let mut result = Self::new(&info.key, CValue::from_value(&info.value)?)?;
        result.flags = if info.required { Self::REQUIRED } else { 0 }
            | if info.qualifier { Self::QUALIFIER } else { 0 };
        Ok(result)
    }
}

impl Drop for CInfo {
    fn drop(&mut self) {
        if !self.has(Self::PERSISTENT) {
            // SAFETY: the value is owned, and not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

impl Element for CInfo {
    const TYPE: DataType = DataType::INFO;
    const INLINE: bool = false;

    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        match estimator.is_for_freeing() && self.has(Self::PERSISTENT) {
            true => Ok(()),
            false => estimator.descend(|estimator| self.value.estimate_size(estimator)),
        }
    }

    fn convert(&self) -> Result<Value> {
        self.to_info().map(Value::from)
    }

    fn from_value(value: &Value) -> Result<Self> {
        let Value::Info(info) = value else { return Err(Status::ERR_TYPE_MISMATCH) };
        Self::from_info(info)
    }

    /// The copy keeps every flag, but owns its value even if this one does not.
    fn duplicate(&self) -> Result<Self> {
        let mut copy = Self::new(self.key.as_str()?, self.value.duplicate()?)?;
        copy.flags = self.flags & !Self::PERSISTENT;
        Ok(copy)
    }
}

/// Copies an array of infos out of C's memory.
///
/// # Safety
/// As for [`checked_slice`].
#[inline]
pub unsafe fn read_infos(infos: *const CInfo, count: usize) -> Result<Vec<Info>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the caller's contract.
    unsafe { checked_slice(infos, count) }?.iter().map(CInfo::to_info).collect()
}

/// Copies infos into C's memory.
pub fn write_infos(infos: &[Info]) -> Result<MallocArray<CInfo>> {
    MallocArray::collect(infos.iter().map(CInfo::from_info))
}
