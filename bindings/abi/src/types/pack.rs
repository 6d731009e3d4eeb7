//! The format of `PMIx_Data_pack` and `PMIx_Data_unpack`.
//!
//! Each call packs a header with the data type and the item count, and then each item in the
//! store's encoding, which is the same on every architecture.

use std::ffi::c_void;
use std::mem;

use wireup_types::{DataType, Encoded, Status, Value};

use super::{CBuffer, kind};
use crate::Result;
use crate::boundary::require;

impl CBuffer {
    /// Appends `count` items of the type `tag`. On an error the buffer is unchanged.
    ///
    /// # Safety
    /// `items` is NULL or points to `count` items of that type.
    pub unsafe fn pack(&mut self, items: *const c_void, count: i32, tag: DataType) -> Result {
        let kind = kind(tag)?;
        let count = usize::try_from(count).ok().filter(|&count| count == 0 || !items.is_null());
        let count = require(count)?;
        let mut packed = Vec::new();
        Value::Code(tag, count as u64).encode(&mut packed);
        for index in 0..count {
            // SAFETY: the caller's contract.
            unsafe { kind.read(items.byte_add(index * kind.size())) }?.try_encode(&mut packed)?;
        }
        self.append(&packed)
    }

    /// Unpacks the items of one [`pack`](Self::pack) call. `*count` is the capacity of `items` on
    /// entry, and the number of items written on return. On an error the read position is unchanged.
    ///
    /// # Safety
    /// `items` is NULL or is writable for `*count` items of the type `tag`.
    pub unsafe fn unpack(&mut self, items: *mut c_void, count: &mut i32, tag: DataType) -> Result {
        let kind = kind(tag)?;
        let capacity = require(u64::try_from(mem::take(count)).ok().filter(|_| !items.is_null()))?;
        let unread = self.unread()?;
        let (packed_count, mut remaining) = decode_header(unread, tag)?;
        for index in 0..packed_count.min(capacity) as usize {
            let value;
            (value, remaining) = remaining.decode_first()?;
            // SAFETY: `index` is below `capacity`.
            unsafe { kind.write(&value, items.byte_add(index * kind.size())) }?;
            *count += 1;
        }
        if packed_count > capacity {
            return Err(Status::ERR_UNPACK_INADEQUATE_SPACE);
        }
        self.advance(unread.len() - remaining.0.len());
        Ok(())
    }
}

/// Returns the item count and the bytes that follow the header.
fn decode_header(unread: &[u8], expected_tag: DataType) -> Result<(u64, Encoded<'_>)> {
    if unread.is_empty() {
        return Err(Status::ERR_UNPACK_READ_PAST_END_OF_BUFFER);
    }
    match Encoded(unread).decode_first()? {
        (Value::Code(tag, count), remaining) if tag == expected_tag => Ok((count, remaining)),
        (Value::Code(..), _) => Err(Status::ERR_TYPE_MISMATCH),
        _ => Err(Status::ERR_UNPACK_FAILURE),
    }
}
