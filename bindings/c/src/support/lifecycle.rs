//! `construct`, `destruct`, `create` and `free`, for every structure.

use std::ptr;

use wireup_types::DataType;

use crate::boundary::{Out, guard_or, require};
use crate::heap::{Bytes, MallocArray, malloc_box};
use crate::types::hwloc::{CCpuset, CTopology};
use crate::types::records::*;
use crate::types::{CArray, CBuffer, CInfo, CProc, CValue};

/// Exports the listed functions of each type, as `PMIx_<Prefix>_<function>`.
macro_rules! lifecycle {
    ($($prefix:literal: $type:ty { $($function:ident)* })*) => {
        $($(const _: () = {
            lifecycle!(@$function concat!("PMIx_", $prefix, "_", stringify!($function)), $type);
        };)*)*
    };
    (@construct $name:expr, $type:ty) => {
        #[unsafe(export_name = $name)]
        extern "C" fn construct(item: Out<$type>) {
            item.set_optional(Default::default());
        }
    };
    // Leaves the item constructed, so that a second destruct is harmless.
    (@destruct $name:expr, $type:ty) => {
        #[unsafe(export_name = $name)]
        extern "C" fn destruct(item: Option<&mut $type>) {
            if let Some(item) = item {
                *item = Default::default();
            }
        }
    };
    (@create $name:expr, $type:ty) => {
        #[unsafe(export_name = $name)]
        extern "C" fn create(count: usize) -> *mut $type {
            MallocArray::create(count).map_or(ptr::null_mut(), MallocArray::into_raw)
        }
    };
    (@free $name:expr, $type:ty) => {
        #[unsafe(export_name = $name)]
        unsafe extern "C" fn free(items: *mut $type, count: usize) {
            // SAFETY: the caller transfers ownership.
            drop(unsafe { MallocArray::from_raw(items, count) });
        }
    };
    (@release $name:expr, $type:ty) => {
        #[unsafe(export_name = $name)]
        unsafe extern "C" fn release(item: *mut $type) {
            // SAFETY: the caller transfers ownership.
            drop(unsafe { MallocArray::from_raw(item, 1) });
        }
    };
}

lifecycle! {
    "Value": CValue { construct destruct create free }
    "Info": CInfo { construct destruct free }
    "Proc": CProc { construct destruct create free }
    "Byte_object": Bytes { construct destruct create free }
    "Data_array": CArray { destruct }
    "Data_buffer": CBuffer { construct destruct release }
    "Proc_info": ProcInfo { construct destruct create free }
    "Pdata": Pdata { construct destruct create free }
    "App": App { construct destruct create free release }
    "Query": Query { construct destruct create free release }
    "Envar": Envar { construct destruct create free }
    "Regattr": Regattr { construct destruct create free }
    "Coord": Coord { construct destruct free }
    "Geometry": Geometry { construct destruct create free }
    "Endpoint": Endpoint { construct destruct create free }
    "Device": Device { construct destruct create free }
    "Device_distance": DeviceDistance { construct destruct create free }
    "Resource_unit": ResourceUnit { construct destruct create free }
    "Node_pid": NodePid { construct destruct create free }
    "Regex2": Regex { construct destruct create free }
    "Proc_stats": ProcStats { construct destruct create free }
    "Disk_stats": DiskStats { construct destruct create free }
    "Net_stats": NetStats { construct destruct create free }
    "Node_stats": NodeStats { construct destruct create free }
    "Topology": CTopology { construct create free }
    "Cpuset": CCpuset { construct destruct create free }
    "Fabric": Fabric { construct }
}

/// Creates `count` infos, and sets `ARRAY_END` on the last one.
fn create_infos(count: usize) -> MallocArray<CInfo> {
    let infos = (0..count).map(|index| {
        let mut info = CInfo::default();
        info.flags = if index + 1 == count { CInfo::ARRAY_END } else { 0 };
        Ok(info)
    });
    MallocArray::collect(infos).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_create(count: usize) -> *mut CInfo {
    create_infos(count).into_raw()
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_App_info_create(app: Option<&mut App>, count: usize) {
    guard_or((), || require(app).map(|app| app.info = create_infos(count)));
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Query_qualifiers_create(query: Option<&mut Query>, count: usize) {
    guard_or((), || require(query).map(|query| query.qualifiers = create_infos(count)));
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Coord_create(dimensions: usize, count: usize) -> *mut Coord {
    let coord = |_| Ok(Coord { coord: MallocArray::create(dimensions)?, ..Coord::default() });
    MallocArray::collect((0..count).map(coord)).map_or(ptr::null_mut(), MallocArray::into_raw)
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Data_buffer_create() -> *mut CBuffer {
    malloc_box(CBuffer::default()).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Data_array_init(array: Out<CArray>, tag: DataType) {
    array.set_optional(CArray::empty(tag));
}

/// Leaves `array` empty if `tag` is unknown or the allocation fails.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Data_array_construct(array: Out<CArray>, count: usize, tag: DataType) {
    array.set_optional(CArray::create(tag, count).unwrap_or(CArray::empty(tag)));
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Data_array_create(count: usize, tag: DataType) -> *mut CArray {
    CArray::create(tag, count).and_then(malloc_box).unwrap_or_default()
}

// Unlike the other `*_free` functions, this one takes no count.
const _: () = {
    lifecycle!(@release "PMIx_Data_array_free", CArray);
};
