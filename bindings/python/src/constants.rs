//! The `PMIX_*` constants, from the same tables as their C strings.

use std::ffi::{CStr, c_char};

use pyo3::prelude::*;
use wireup_abi::types::CInfo;
use wireup_types::{DataType, MAX_KEY_LEN, MAX_NAME_LEN, Range, Rank, Scope, Status, keys};

use crate::{c_string::copy_c_string, library::pmix};

/// The constants for which the library has no name table.
const UNNAMED_CONSTANTS: &[(&str, u32)] = &[
    ("MAX_KEYLEN", MAX_KEY_LEN as u32),
    ("MAX_NSLEN", MAX_NAME_LEN as u32),
    ("INFO_REQD", CInfo::REQUIRED),
    ("INFO_QUALIFIER", CInfo::QUALIFIER),
    ("FWD_STDIN_CHANNEL", 0x1),
    ("FWD_STDOUT_CHANNEL", 0x2),
    ("FWD_STDERR_CHANNEL", 0x4),
    ("GROUP_DECLINE", 0),
    ("GROUP_ACCEPT", 1),
    ("CPUBIND_PROCESS", 0),
    ("CPUBIND_THREAD", 1),
    ("DEVTYPE_UNKNOWN", 0),
    ("LOCALITY_UNKNOWN", 0),
    ("LOCALITY_SHARE_HWTHREAD", 0x1),
    ("LOCALITY_SHARE_CORE", 0x2),
    ("LOCALITY_SHARE_L1CACHE", 0x4),
    ("LOCALITY_SHARE_L2CACHE", 0x8),
    ("LOCALITY_SHARE_L3CACHE", 0x10),
    ("LOCALITY_SHARE_PACKAGE", 0x20),
    ("LOCALITY_SHARE_NUMA", 0x40),
    ("LOCALITY_SHARE_NODE", 0x4000),
    ("LOCALITY_NONLOCAL", 0x8000),
];

pub fn add_constants(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let add = |name: &CStr, number: i64| module.add(name.to_string_lossy(), number);
    Status::ALL.iter().try_for_each(|(name, status)| add(name, status.0.into()))?;
    DataType::ALL.iter().try_for_each(|(name, tag)| add(name, tag.0.into()))?;
    Rank::ALL.iter().try_for_each(|(name, rank)| add(name, rank.0.into()))?;
    for (name, key) in keys::ALL {
        module.add(name.to_string_lossy(), key.to_string_lossy())?;
    }
    for (name, number) in UNNAMED_CONSTANTS {
        module.add(format!("PMIX_{name}"), number)?;
    }

    let add_named = |prefix: &str, name: *const c_char, number: u64| {
        // SAFETY: the names are static strings.
        let name = unsafe { copy_c_string(name) }.filter(|name| name != "UNKNOWN");
        name.map_or(Ok(()), |name| module.add(format!("PMIX_{prefix}_{name}"), number))
    };
    let enumerations = [
        ("PERSIST", pmix().PMIx_Persistence_string),
        ("PROC_STATE", pmix().PMIx_Proc_state_string),
        ("JOB_STATE", pmix().PMIx_Job_state_string),
    ];
    for number in 0..=u8::MAX {
        let names = [Scope::try_from(number).map(Scope::name), number.try_into().map(Range::name)];
        names.into_iter().flatten().try_for_each(|name| add(name, number.into()))?;
        for (prefix, get_name) in enumerations {
            // SAFETY: the function accepts any value.
            add_named(prefix, unsafe { get_name(number) }, number.into())?;
        }
    }
    for bit in (0..u64::BITS).map(|shift| 1 << shift) {
        // SAFETY: the function accepts any value.
        add_named("DEVTYPE", unsafe { (pmix().PMIx_Device_type_string)(bit) }, bit)?;
    }
    Ok(())
}
