//! Loading and copying infos, and their flags.

use std::ffi::c_void;

use wireup_types::{DataType, Status};

use super::value::{Boolean, PMIx_Value_true};
use crate::boundary::{Out, Str, guard, require};
use crate::types::{CInfo, CValue, Element};

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Info_load(
    info: Out<CInfo>,
    key: Str,
    data: *const c_void,
    tag: DataType,
) -> Status {
    // SAFETY: the caller's contract.
    guard(|| info.set(CInfo::new(key.key()?, unsafe { CValue::load(data, tag) }?)?))
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_xfer(target: Out<CInfo>, source: Option<&CInfo>) -> Status {
    guard(|| target.set(require(source)?.duplicate()?))
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_true(info: Option<&CInfo>) -> Boolean {
    PMIx_Value_true(info.map(CInfo::value))
}

/// Exports a function that sets or clears a flag, and one that tests for that state.
macro_rules! flags {
    ($($set:ident, $test:ident: $flag:ident = $on:literal;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $set(info: Option<&mut CInfo>) {
            if let Some(info) = info {
                info.flags = info.flags & !CInfo::$flag | if $on { CInfo::$flag } else { 0 };
            }
        }

        #[unsafe(no_mangle)]
        extern "C" fn $test(info: Option<&CInfo>) -> bool {
            info.is_some_and(|info| info.has(CInfo::$flag) == $on)
        }
    )*};
}

flags! {
    PMIx_Info_required, PMIx_Info_is_required: REQUIRED = true;
    PMIx_Info_optional, PMIx_Info_is_optional: REQUIRED = false;
    PMIx_Info_processed, PMIx_Info_was_processed: PROCESSED = true;
    PMIx_Info_set_end, PMIx_Info_is_end: ARRAY_END = true;
    PMIx_Info_qualifier, PMIx_Info_is_qualifier: QUALIFIER = true;
    PMIx_Info_persistent, PMIx_Info_is_persistent: PERSISTENT = true;
}
