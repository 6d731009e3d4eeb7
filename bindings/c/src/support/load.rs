//! Loading and copying the remaining structs. These functions return no status, so a bad argument
//! leaves the target unchanged.

use std::ffi::c_void;

use wireup_types::{DataType, MAX_KEY_LEN};

use crate::boundary::{Out, Str, guard_or, require};
use crate::heap::{Bytes, MallocString};
use crate::types::records::{Envar, Pdata, Regattr};
use crate::types::scalars::{Byte, Tag};
use crate::types::{CProc, CValue, Element, Key};

/// `object` takes ownership of `bytes`, which must come from `malloc`.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Byte_object_load(object: Out<Bytes>, bytes: *mut u8, size: usize) {
    if object.check_non_null().is_ok() {
        // SAFETY: the caller transfers ownership of the block.
        object.set_optional(unsafe { Bytes::from_raw(bytes, size) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Envar_load(envar: Out<Envar>, name: Str, value: Str, separator: u8) {
    guard_or((), || {
        envar.set(Envar {
            envar: MallocString::optional(name.bytes())?,
            value: MallocString::optional(value.bytes())?,
            separator: Byte(separator),
        })
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Pdata_load(
    pdata: Out<Pdata>,
    proc: Option<&CProc>,
    key: Str,
    data: *const c_void,
    tag: DataType,
) {
    guard_or((), || {
        // SAFETY: the caller's contract.
        let value = unsafe { CValue::load(data, tag) }?;
        pdata.set(Pdata { proc: require(proc)?.clone(), key: Key::new(key.key()?)?, value })
    });
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Pdata_xfer(target: Out<Pdata>, source: Option<&Pdata>) {
    guard_or((), || target.set(require(source)?.duplicate()?));
}

/// Each call appends a line to the description. A NULL argument leaves its field unchanged.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Regattr_load(
    attribute: Option<&mut Regattr>,
    name: Str,
    key: Str,
    tag: DataType,
    description: Str,
) {
    guard_or((), || {
        let attribute = require(attribute)?;
        if let Some(name) = name.bytes() {
            attribute.name = MallocString::new(name)?;
        }
        if !key.as_ptr().is_null() {
            attribute.string = Key::truncated(key.prefix(MAX_KEY_LEN));
        }
        attribute.r#type = Tag(tag.0);
        description.bytes().map_or(Ok(()), |line| attribute.description.insert(usize::MAX, line))
    });
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Regattr_xfer(target: Out<Regattr>, source: Option<&Regattr>) {
    guard_or((), || target.set(require(source)?.duplicate()?));
}
