//! `PMIx_Info_list_*`: growable lists of infos.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;

use wireup_types::{DataType, Status};

use crate::Result;
use crate::boundary::{Out, Str, guard, guard_or, require};
use crate::heap::MallocArray;
use crate::types::{CArray, CInfo, CValue, Element};

/// Boxed, because a caller may keep an info's address while the list grows.
type List = VecDeque<Box<CInfo>>;

/// Where a new info goes.
enum InsertPosition {
    Front,
    Back,
    /// At the back, unless its key is in the list.
    Unique {
        overwrite: bool,
    },
}

fn insert_info(
    list: Option<&mut List>,
    position: InsertPosition,
    create_info: impl FnOnce() -> Result<CInfo>,
) -> Status {
    guard(|| {
        let (list, info) = (require(list)?, create_info()?);
        list.try_reserve(1).map_err(|_| Status::ERR_NOMEM)?;
        match position {
            InsertPosition::Front => list.push_front(Box::new(info)),
            InsertPosition::Back => list.push_back(Box::new(info)),
            InsertPosition::Unique { overwrite } => {
                match list.iter_mut().find(|existing| existing.key.bytes() == info.key.bytes()) {
                    Some(existing) if overwrite => **existing = info,
                    Some(_) => {}
                    None => list.push_back(Box::new(info)),
                }
            }
        }
        Ok(())
    })
}

/// Exports functions that load a new info as `PMIx_Info_load` does.
macro_rules! export_list_loaders {
    ($($name:ident($($overwrite:ident)?) => $position:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            list: Option<&mut List>,
            key: Str,
            data: *const c_void,
            tag: DataType,
            $($overwrite: bool)?
        ) -> Status {
            // SAFETY: the caller's contract.
            insert_info(list, $position, || CInfo::new(key.key()?, unsafe { CValue::load(data, tag) }?))
        }
    )*};
}

export_list_loaders! {
    PMIx_Info_list_add() => InsertPosition::Back;
    PMIx_Info_list_prepend() => InsertPosition::Front;
    PMIx_Info_list_add_unique(overwrite) => InsertPosition::Unique { overwrite };
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_start() -> Option<Box<List>> {
    guard_or(None, || Ok(Some(Box::default())))
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_release(list: Option<Box<List>>) {
    drop(list);
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_add_value(
    list: Option<&mut List>,
    key: Str,
    value: Option<&CValue>,
) -> Status {
    insert_info(list, InsertPosition::Back, || CInfo::new(key.key()?, require(value)?.duplicate()?))
}

/// PMIx 6.0 declares no `overwrite` parameter, so the argument may be arbitrary. Only 1 means true.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_add_value_unique(
    list: Option<&mut List>,
    key: Str,
    value: Option<&CValue>,
    overwrite: u8,
) -> Status {
    let overwrite = overwrite == 1;
    insert_info(list, InsertPosition::Unique { overwrite }, || {
        CInfo::new(key.key()?, require(value)?.duplicate()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_xfer(list: Option<&mut List>, info: Option<&CInfo>) -> Status {
    insert_info(list, InsertPosition::Back, || require(info)?.duplicate())
}

/// Copies `info`, as `PMIx_Info_list_xfer` does. You still own and must free the original.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_insert(list: Option<&mut List>, info: Option<&CInfo>) -> Status {
    PMIx_Info_list_xfer(list, info)
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_xfer_unique(
    list: Option<&mut List>,
    info: Option<&CInfo>,
    overwrite: bool,
) -> Status {
    insert_info(list, InsertPosition::Unique { overwrite }, || require(info)?.duplicate())
}

/// Copies the list to `array`. You may destruct `array` whatever the returned status.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_convert(list: Option<&List>, array: Out<CArray>) -> Status {
    guard(|| {
        array.set(CArray::empty(DataType::INFO))?;
        let list = require(list)?;
        if list.is_empty() {
            return Err(Status::ERR_EMPTY);
        }
        array.set(MallocArray::collect(list.iter().map(|info| info.duplicate()))?.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_get_size(list: Option<&List>) -> usize {
    list.map_or(0, List::len)
}

/// Iterates over the list. `cursor` is an opaque pointer: pass NULL for the first info, and then
/// the value of `*next`, which is NULL after the last info.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_list_get_info(
    list: Option<&mut List>,
    cursor: usize,
    next: Out<usize>,
) -> *mut CInfo {
    let Some(list) = list else { return ptr::null_mut() };
    next.set_optional(cursor.checked_add(1).filter(|&next| next < list.len()).unwrap_or(0));
    list.get_mut(cursor).map_or(ptr::null_mut(), |info| &raw mut **info)
}
