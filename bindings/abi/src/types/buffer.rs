//! The buffer that values are packed into.

use std::mem::ManuallyDrop;
use std::ptr;

use wireup_types::{DataType, Status, Value};

use super::{Element, SizeEstimator};
use crate::Result;
use crate::boundary::slice;
use crate::heap::Bytes;

/// A `pmix_data_buffer_t`. C callers read its fields, so all five are kept consistent.
#[derive(Default)]
#[repr(C)]
pub struct CBuffer {
    pub(super) base_ptr: *mut u8,
    pub(super) pack_ptr: *mut u8,
    pub(super) unpack_ptr: *mut u8,
    pub(super) bytes_allocated: usize,
    pub(super) bytes_used: usize,
}

impl CBuffer {
    /// The bytes that are packed and not yet unpacked.
    pub fn unread(&self) -> Result<&[u8]> {
        // SAFETY: the block holds `bytes_used` bytes.
        let packed = unsafe { slice(self.base_ptr, self.bytes_used) }?;
        packed.get(self.bytes_read()..).ok_or(Status::ERR_BAD_PARAM)
    }

    /// Marks the first `count` unread bytes as read.
    pub(super) fn advance(&mut self, count: usize) {
        self.unpack_ptr = self.unpack_ptr.wrapping_add(count);
    }

    /// Adds `bytes` at the end.
    pub fn append(&mut self, bytes: &[u8]) -> Result {
        self.unread()?;
        let (read, used) = (self.bytes_read(), self.bytes_used + bytes.len());
        if used > self.bytes_allocated {
            let size = used.max(self.bytes_allocated.saturating_mul(2));
            // SAFETY: the block is owned, or NULL.
            let reallocated = unsafe { libc::realloc(self.base_ptr.cast(), size) };
            self.base_ptr =
                ptr::NonNull::new(reallocated).ok_or(Status::ERR_NOMEM)?.cast().as_ptr();
            self.bytes_allocated = size;
        }
        // SAFETY: the block has capacity for `used` bytes.
        unsafe { self.base_ptr.add(self.bytes_used).copy_from(bytes.as_ptr(), bytes.len()) };
        self.bytes_used = used;
        self.pack_ptr = self.base_ptr.wrapping_add(used);
        self.unpack_ptr = self.base_ptr.wrapping_add(read);
        Ok(())
    }

    /// Returns the unread bytes. They are copied only if part of the buffer has been read.
    pub fn into_unread(self) -> Result<Bytes> {
        if self.bytes_read() > 0 {
            return Bytes::copy(self.unread()?);
        }
        let buffer = ManuallyDrop::new(self);
        // SAFETY: the block is owned, and the buffer is not dropped.
        Ok(unsafe { Bytes::from_raw(buffer.base_ptr, buffer.bytes_used) })
    }

    fn bytes_read(&self) -> usize {
        self.unpack_ptr.addr().wrapping_sub(self.base_ptr.addr())
    }
}

impl From<Bytes> for CBuffer {
    fn from(payload: Bytes) -> Self {
        let (size, base_ptr) = (payload.len(), payload.into_raw());
        Self {
            base_ptr,
            pack_ptr: base_ptr.wrapping_add(size),
            unpack_ptr: base_ptr,
            bytes_allocated: size,
            bytes_used: size,
        }
    }
}

impl Drop for CBuffer {
    fn drop(&mut self) {
        // SAFETY: the block is owned, or NULL.
        unsafe { libc::free(self.base_ptr.cast()) };
    }
}

impl Element for CBuffer {
    const TYPE: DataType = DataType::DATA_BUFFER;
    const INLINE: bool = false;

    fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
        estimator.descend(|estimator| estimator.add_bytes(|| self.unread().map_or(0, <[u8]>::len)))
    }

    fn convert(&self) -> Result<Value> {
        Ok(Value::Record(Self::TYPE, vec![self.unread()?.into()]))
    }

    fn from_value(value: &Value) -> Result<Self> {
        match value {
            Value::Record(Self::TYPE, fields) if fields.len() == 1 => {
                Bytes::from_value(&fields[0]).map(Self::from)
            }
            _ => Err(Status::ERR_TYPE_MISMATCH),
        }
    }
}
