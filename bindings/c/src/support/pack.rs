//! `PMIx_Data_*`: packing values into buffers, and moving bytes between buffers.

use std::ffi::c_void;
use std::{mem, slice};

use wireup_types::{DataType, Status, Value};

use crate::boundary::{Out, guard, guard_or, require};
use crate::heap::{Bytes, MallocString};
use crate::types::{CBuffer, CProc, kind, read_argument};

/// Appends `count` items of the type `tag` to `buffer`. The format does not depend on `target`.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Data_pack(
    _target: *const CProc,
    buffer: Option<&mut CBuffer>,
    items: *const c_void,
    count: i32,
    tag: DataType,
) -> Status {
    // SAFETY: the caller's contract.
    guard(|| unsafe { require(buffer)?.pack(items, count, tag) })
}

/// Unpacks the items of one `PMIx_Data_pack` call. Pass the capacity of `items` in `*count`; it
/// receives the number of items written. On an error the read position is unchanged, so you can
/// repeat the call with the correct type or a larger array.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Data_unpack(
    _source: *const CProc,
    buffer: Option<&mut CBuffer>,
    items: *mut c_void,
    count: Option<&mut i32>,
    tag: DataType,
) -> Status {
    // SAFETY: the caller's contract.
    guard(|| unsafe { require(buffer)?.unpack(items, require(count)?, tag) })
}

/// Returns a new copy of one item. A string or a pointer is passed and returned as itself.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Data_copy(
    copy: Out<*mut c_void>,
    item: *mut c_void,
    tag: DataType,
) -> Status {
    guard(|| {
        copy.check_non_null()?;
        // SAFETY: the caller's contract.
        copy.set(match unsafe { read_argument(item, tag) }? {
            _ if item.is_null() => return Err(Status::ERR_BAD_PARAM),
            _ if tag == DataType::POINTER => item,
            Value::String(text) if tag == DataType::STRING => {
                MallocString::new(text)?.into_raw().cast()
            }
            value => kind(tag)?.write_array(slice::from_ref(&value))?,
        })
    })
}

/// Appends the unread bytes of `source` to `target`. `source` is unchanged.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Data_copy_payload(
    target: *mut CBuffer,
    source: *const CBuffer,
) -> Status {
    guard(|| {
        if source == target {
            return Err(Status::ERR_BAD_PARAM);
        }
        // SAFETY: the caller's contract, and they are not the same buffer.
        let (target, source) = unsafe { (target.as_mut(), source.as_ref()) };
        require(target)?.append(require(source)?.unread()?)
    })
}

/// Replaces the buffer's contents with the payload, which is left empty.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Data_load(buffer: Option<&mut CBuffer>, payload: Option<&mut Bytes>) -> Status {
    guard(|| {
        let buffer = require(buffer)?;
        *buffer = mem::take(require(payload)?).into();
        Ok(())
    })
}

/// Replaces the buffer's contents with a copy of the payload.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Data_embed(buffer: Option<&mut CBuffer>, payload: Option<&Bytes>) -> Status {
    guard(|| {
        *require(buffer)? = Bytes::copy(require(payload)?.items()?)?.into();
        Ok(())
    })
}

/// Moves the unread bytes to `payload`, and leaves `buffer` empty.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Data_unload(buffer: Option<&mut CBuffer>, payload: Out<Bytes>) -> Status {
    guard(|| {
        payload.check_non_null()?;
        payload.set(mem::take(require(buffer)?).into_unread()?)
    })
}

/// Like `PMIx_Data_load`: `buffer` takes ownership of `bytes`, which must come from `malloc`.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Data_buffer_load(
    buffer: Option<&mut CBuffer>,
    bytes: *mut u8,
    size: usize,
) {
    if let Some(buffer) = buffer {
        // SAFETY: the caller transfers ownership of the block.
        *buffer = unsafe { Bytes::from_raw(bytes, size) }.into();
    }
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Data_buffer_unload(
    buffer: Option<&mut CBuffer>,
    bytes: Out<*mut u8>,
    size: Out<usize>,
) {
    let payload = guard_or(Bytes::default(), || {
        bytes.check_non_null()?;
        mem::take(require(buffer)?).into_unread()
    });
    size.set_optional(payload.len());
    bytes.set_optional(payload.into_raw());
}
