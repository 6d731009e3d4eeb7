//! The structures that [`Value::Record`] holds field by field, and those that no value can hold.

use std::ffi::c_void;

use wireup_types::{DataType, Status, Value};

use super::scalars::*;
use super::{CInfo, CProc, CValue, Element, Key, SizeEstimator};
use crate::Result;
use crate::heap::{Argv, Bytes, MallocArray, MallocString};

macro_rules! or_default {
    () => {
        Default::default()
    };
    ($initial:expr) => {
        $initial
    };
}

/// Defines one struct for each row: its tag, whether a `pmix_value_t` holds it inline, and its
/// fields, with their initial values where those are not zero.
macro_rules! records {
    ($($name:ident = $tag:ident, inline: $inline:literal {
        $($field:ident: $type:ty $(= $initial:expr)?),*
    })*) => {$(
        #[doc = concat!("`PMIX_", stringify!($tag), "`")]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: or_default!($($initial)?),)* }
            }
        }

        impl Element for $name {
            const TYPE: DataType = DataType::$tag;
            const INLINE: bool = $inline;

            fn estimate_size(&self, estimator: &mut SizeEstimator) -> Result {
                estimator.add_values([$(stringify!($field)),*].len(), 0)?;
                estimator.descend(|estimator| {
                    $(self.$field.estimate_size(estimator)?;)*
                    Ok(())
                })
            }

            fn convert(&self) -> Result<Value> {
                Ok(Value::Record(Self::TYPE, vec![$(self.$field.convert()?),*]))
            }

            fn from_value(value: &Value) -> Result<Self> {
                let fields = match value {
                    Value::Record(Self::TYPE, fields) => &fields[..],
                    _ => &[],
                };
                let [$($field),*] = fields else { return Err(Status::ERR_TYPE_MISMATCH) };
                Ok(Self { $($field: Element::from_value($field)?,)* })
            }
        }
    )*};
}

records! {
    Timeval = TIMEVAL, inline: true { tv_sec: Time, tv_usec: I64 }
    Envar = ENVAR, inline: true { envar: MallocString, value: MallocString, separator: Byte }
    CompressedString = COMPRESSED_STRING, inline: true { bytes: Bytes }
    CompressedBytes = COMPRESSED_BYTE_OBJECT, inline: true { bytes: Bytes }
    ProcInfo = PROC_INFO, inline: false {
        proc: CProc, hostname: MallocString, executable_name: MallocString, pid: Pid, exit_code: Int,
        state: ProcState
    }
    Pdata = PDATA, inline: false { proc: CProc, key: Key, value: CValue }
    App = APP, inline: false {
        cmd: MallocString, argv: Argv, env: Argv, cwd: MallocString, maxprocs: Int, info: MallocArray<CInfo>
    }
    Query = QUERY, inline: false { keys: Argv, qualifiers: MallocArray<CInfo> }
    Regattr = REGATTR, inline: false { name: MallocString, string: Key, r#type: Tag, description: Argv }
    Coord = COORD, inline: false { view: U8, coord: MallocArray<U32> }
    Geometry = GEOMETRY, inline: false {
        fabric: Size, uuid: MallocString, osname: MallocString, coordinates: MallocArray<Coord>
    }
    Endpoint = ENDPOINT, inline: false { uuid: MallocString, osname: MallocString, endpt: Bytes }
    Device = DEVICE, inline: false { uuid: MallocString, osname: MallocString, r#type: DeviceType }
    DeviceDistance = DEVICE_DIST, inline: false {
        uuid: MallocString, osname: MallocString, r#type: DeviceType,
        mindist: U16 = U16(u16::MAX), maxdist: U16 = U16(u16::MAX)
    }
    ResourceUnit = RESOURCE_UNIT, inline: false { r#type: DeviceType, count: Size }
    NodePid = NODE_PID, inline: false {
        hostname: MallocString, nodeid: U32 = U32(u32::MAX), pid: Pid = Pid(-1)
    }
    Regex = REGEX2, inline: false { r#type: MallocString, bytes: Bytes }
    ProcStats = PROC_STATS, inline: false {
        node: MallocString, proc: CProc, pid: Pid, cmd: MallocString, state: Byte, time: Timeval,
        percent_cpu: Float, priority: I32, num_threads: U16, pss: Float, vsize: Float, rss: Float,
        peak_vsize: Float, processor: U16, sample_time: Timeval
    }
    DiskStats = DISK_STATS, inline: false {
        disk: MallocString, num_reads_completed: U64, num_reads_merged: U64, num_sectors_read: U64,
        milliseconds_reading: U64, num_writes_completed: U64, num_writes_merged: U64,
        num_sectors_written: U64, milliseconds_writing: U64, num_ios_in_progress: U64,
        milliseconds_io: U64, weighted_milliseconds_io: U64
    }
    NetStats = NET_STATS, inline: false {
        net_interface: MallocString, num_bytes_recvd: U64, num_packets_recvd: U64, num_recv_errs: U64,
        num_bytes_sent: U64, num_packets_sent: U64, num_send_errs: U64
    }
    NodeStats = NODE_STATS, inline: false {
        node: MallocString, la: Float, la5: Float, la15: Float, total_mem: Float, free_mem: Float,
        buffers: Float, cached: Float, swap_cached: Float, swap_total: Float, swap_free: Float,
        mapped: Float, sample_time: Timeval, diskstats: MallocArray<DiskStats>,
        netstats: MallocArray<NetStats>
    }
}

/// A `pmix_fabric_t`.
#[derive(Default)]
#[repr(C)]
pub struct Fabric {
    pub name: MallocString,
    pub index: usize,
    pub info: MallocArray<CInfo>,
    pub module: *mut c_void,
}
