//! The names of constants, and human-readable descriptions of values.

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;

use wireup_types::{DataType, Range, Scope, Status, keys};

use crate::Result;
use crate::boundary::{Out, Str, guard, guard_or, require};
use crate::heap::MallocString;
use crate::types::records::{App, ResourceUnit};
use crate::types::{CInfo, CProc, CValue, Element, read_argument};

fn or_unknown(name: Option<&'static CStr>) -> *const c_char {
    name.unwrap_or(c"UNKNOWN").as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Error_string(status: Status) -> *const c_char {
    or_unknown(status.name())
}

/// Returns `INT32_MIN` if no status has this name.
#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Error_code(name: Str) -> Status {
    name.key().ok().and_then(Status::from_name).unwrap_or(Status(i32::MIN))
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Data_type_string(tag: DataType) -> *const c_char {
    or_unknown(tag.name())
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Scope_string(scope: u8) -> *const c_char {
    or_unknown(Scope::try_from(scope).ok().map(Scope::name))
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Data_range_string(range: u8) -> *const c_char {
    or_unknown(Range::try_from(range).ok().map(Range::name))
}

/// Returns `text` itself if it is not in `table`: Open MPI uses the result as a key without
/// checking it.
fn look_up_attribute(text: Str, table: fn(&str) -> Option<&'static CStr>) -> *const c_char {
    text.key().ok().and_then(table).map_or(text.as_ptr(), CStr::as_ptr)
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Get_attribute_string(name: Str) -> *const c_char {
    look_up_attribute(name, keys::from_name)
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Get_attribute_name(key: Str) -> *const c_char {
    look_up_attribute(key, keys::name_of)
}

/// Exports the name functions of the enumerations that no other part of wireup uses.
macro_rules! export_enum_names {
    ($($function:ident($type:ty) { $($number:literal $name:literal)* })*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $function(number: $type) -> *const c_char {
            or_unknown(match number {
                $($number => Some($name),)*
                _ => None,
            })
        }
    )*};
}

export_enum_names! {
    PMIx_Proc_state_string(u8) {
        0 c"UNDEF" 1 c"PREPPED" 2 c"LAUNCH_UNDERWAY" 3 c"RESTART" 4 c"TERMINATE" 5 c"RUNNING"
        6 c"CONNECTED" 15 c"UNTERMINATED" 20 c"TERMINATED" 50 c"ERROR" 51 c"KILLED_BY_CMD"
        52 c"ABORTED" 53 c"FAILED_TO_START" 54 c"ABORTED_BY_SIG" 55 c"TERM_WO_SYNC"
        56 c"COMM_FAILED" 57 c"SENSOR_BOUND_EXCEEDED" 58 c"CALLED_ABORT" 59 c"HEARTBEAT_FAILED"
        60 c"MIGRATING" 61 c"CANNOT_RESTART" 62 c"TERM_NON_ZERO" 63 c"FAILED_TO_LAUNCH"
    }
    PMIx_Job_state_string(u8) {
        0 c"UNDEF" 1 c"AWAITING_ALLOC" 2 c"LAUNCH_UNDERWAY" 3 c"RUNNING" 4 c"SUSPENDED"
        5 c"CONNECTED" 15 c"UNTERMINATED" 20 c"TERMINATED" 50 c"TERMINATED_WITH_ERROR"
    }
    PMIx_Persistence_string(u8) {
        0 c"INDEF" 1 c"FIRST_READ" 2 c"PROC" 3 c"APP" 4 c"SESSION" 255 c"INVALID"
    }
    PMIx_Device_type_string(u64) {
        0x1 c"BLOCK" 0x2 c"GPU" 0x4 c"NETWORK" 0x8 c"OPENFABRICS" 0x10 c"DMA" 0x20 c"COPROC"
        0x40 c"MEMORY" 0x80 c"CORE" 0x100 c"HWT" 0x200 c"CPU" 0x400 c"NODE"
    }
    PMIx_Value_comparison_string(u32) {
        0 c"EQUAL" 1 c"VALUE1_GREATER" 2 c"VALUE2_GREATER" 3 c"TYPE_DIFFERENT"
        4 c"INCOMPATIBLE_OBJECTS" 5 c"COMPARISON_NOT_AVAIL"
    }
    PMIx_Alloc_directive_string(u8) {
        1 c"NEW" 2 c"EXTEND" 3 c"RELEASE" 4 c"REAQUIRE" 5 c"REQ_CANCEL" 128 c"EXTERNAL"
    }
    PMIx_Resource_block_directive_string(u8) {
        1 c"DEFINE" 2 c"EXTEND" 3 c"REMOVE" 4 c"DELETE" 128 c"EXTERNAL"
    }
    PMIx_Alloc_inheritance_string(u8) { 1 c"NONE" 2 c"CHILD" 3 c"DEFAULT" 4 c"CHILD_DEFAULT" }
    PMIx_IOF_channel_string(u16) { 0 c"NONE" 1 c"STDIN" 2 c"STDOUT" 4 c"STDERR" 8 c"STDDIAG" }
    PMIx_Link_state_string(u8) { 1 c"DOWN" 2 c"UP" }
    PMIx_Group_operation_string(u32) { 0 c"CONSTRUCT" 1 c"DESTRUCT" 2 c"NONE" 3 c"CANCEL" }
}

/// Formats a value as a new string. Returns NULL if `get_value` fails.
fn format_string<T: Display>(get_value: impl FnOnce() -> Result<T>) -> MallocString {
    guard_or(MallocString::default(), || {
        get_value().and_then(|value| MallocString::from_writer(|text| write!(text, "{value}")))
    })
}

macro_rules! export_formatters {
    ($($function:ident($type:ty))*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $function(item: Option<&$type>) -> MallocString {
            format_string(|| require(item)?.to_value())
        }
    )*};
}

export_formatters! {
    PMIx_Value_string(CValue)
    PMIx_Info_string(CInfo)
    PMIx_Proc_string(CProc)
    PMIx_App_string(App)
    PMIx_Resource_unit_string(ResourceUnit)
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_directives_string(flags: u32) -> MallocString {
    let flag_names = [
        (CInfo::PROCESSED, ":PROCESSED"),
        (CInfo::QUALIFIER, ":QUALIFIER"),
        (CInfo::PERSISTENT, ":PERSISTENT"),
        (CInfo::ARRAY_END, ":END"),
    ];
    let requirement = if flags & CInfo::REQUIRED == 0 { "OPTIONAL" } else { "REQUIRED" };
    let set = flag_names.into_iter().filter(|(flag, _)| flags & flag != 0).map(|(_, name)| name);
    format_string(|| Ok(std::iter::once(requirement).chain(set).collect::<String>()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Data_print(
    output: Out<MallocString>,
    prefix: Str,
    item: *const c_void,
    tag: DataType,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let value = unsafe { read_argument(item, tag) }?;
        output.set(MallocString::from_writer(|text| {
            text.write_all(prefix.bytes().unwrap_or_default())?;
            write!(text, "{tag} {value}")
        })?)
    })
}
