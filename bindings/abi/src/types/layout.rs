//! Checks this crate's struct layouts and constants against the system's PMIx headers and wireup's
//! own, with the C compiler. It also generates the header of constants.

use std::fmt::Write as _;
use std::mem::offset_of;

use wireup_types::{DataType, MAX_KEY_LEN, MAX_NAME_LEN, Range, Rank, Scope, Status, keys};

use super::hwloc::{CCpuset, CTopology};
use super::records::*;
use super::{CArray, CBuffer, CInfo, CProc, CValue};
use crate::heap::Bytes;

/// Lists C expressions with their expected values: each type's size and alignment, and each field's
/// offset. A field's C name follows `=` if it differs.
macro_rules! layouts {
    ($($type:ty = $c:literal { $($field:ident $(= $c_field:literal)?)* })*) => {{
        let mut checks = Vec::new();
        $(
            checks.push((format!("sizeof({})", $c), size_of::<$type>()));
            checks.push((format!("_Alignof({})", $c), align_of::<$type>()));
            $(
                let name = [$($c_field,)? stringify!($field).trim_start_matches("r#")][0];
                checks.push((format!("offsetof({}, {name})", $c), offset_of!($type, $field)));
            )*
        )*
        checks
    }};
}

const INCLUDE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../c/include");

/// Runs `body` with `header`, and returns its output.
fn run_c_main(header: &str, body: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let (source, program) = (directory.path().join("abi.c"), directory.path().join("abi"));
    let headers = format!("#include <assert.h>\n#include <stddef.h>\n#include \"{header}\"");
    std::fs::write(&source, format!("{headers}\nint main(void) {{\n{body}}}\n")).unwrap();
    wireup_toolchain::capture_stdout(
        wireup_toolchain::create_cc_command().arg(&source).arg("-o").arg(&program),
    );
    wireup_toolchain::capture_stdout(&mut std::process::Command::new(program))
}

#[test]
fn struct_layouts_match_the_pmix_headers() {
    let checks = layouts! {
        CProc = "pmix_proc_t" { nspace rank }
        CValue = "pmix_value_t" { tag = "type" data }
        CInfo = "pmix_info_t" { key flags value }
        CArray = "pmix_data_array_t" { tag = "type" size array }
        CBuffer = "pmix_data_buffer_t" { base_ptr pack_ptr unpack_ptr bytes_allocated bytes_used }
        Bytes = "pmix_byte_object_t" {}
        Timeval = "struct timeval" { tv_sec tv_usec }
        Envar = "pmix_envar_t" { envar value separator }
        ProcInfo = "pmix_proc_info_t" { proc hostname executable_name pid exit_code state }
        Pdata = "pmix_pdata_t" { proc key value }
        App = "pmix_app_t" { cmd argv env cwd maxprocs info }
        Query = "pmix_query_t" { keys qualifiers }
        Regattr = "pmix_regattr_t" { name string r#type description }
        Coord = "pmix_coord_t" { view coord }
        Geometry = "pmix_geometry_t" { fabric uuid osname coordinates }
        Endpoint = "pmix_endpoint_t" { uuid osname endpt }
        DeviceDistance = "pmix_device_distance_t" { uuid osname r#type mindist maxdist }
        CTopology = "pmix_topology_t" { source topology }
        CCpuset = "pmix_cpuset_t" { source bitmap }
        Fabric = "pmix_fabric_t" { name index info module }
        ProcStats = "pmix_proc_stats_t" {
            node proc pid cmd state time percent_cpu priority num_threads pss vsize rss peak_vsize
            processor sample_time
        }
        DiskStats = "pmix_disk_stats_t" { disk num_reads_completed weighted_milliseconds_io }
        NetStats = "pmix_net_stats_t" { net_interface num_bytes_recvd num_send_errs }
        NodeStats = "pmix_node_stats_t" { node la mapped sample_time diskstats netstats }
    };
    let asserts = checks
        .iter()
        .map(|(c_expression, expected)| format!("assert({c_expression} == {expected});\n"));
    run_c_main("pmix.h", &asserts.clone().collect::<String>());
    // wireup's headers omit the statistics, which only OpenPMIx's own sensors produce.
    let own_asserts: String = asserts.filter(|line| !line.contains("_stats_t")).collect();
    run_c_main(&format!("{INCLUDE_DIRECTORY}/pmix.h"), &own_asserts);
}

#[test]
fn constants_match_the_pmix_headers() {
    let mut body = String::from("int known = 0;\n");
    let mut add_assertion = |name: &std::ffi::CStr, format_condition: &dyn Fn(&str) -> String| {
        let name = name.to_str().unwrap();
        writeln!(body, "#ifdef {name}\nassert({}); known++;\n#endif", format_condition(name))
            .unwrap();
    };
    let numbers = Status::ALL.iter().map(|&(name, status)| (name, i64::from(status.0)));
    let numbers = numbers.chain(DataType::ALL.iter().map(|&(name, tag)| (name, tag.0.into())));
    for (name, expected) in
        numbers.chain(Rank::ALL.iter().map(|&(name, rank)| (name, rank.0.into())))
    {
        add_assertion(name, &|name| format!("({name}) == {expected}"));
    }
    for (name, expected) in keys::ALL {
        add_assertion(name, &|name| format!("strcmp({name}, {expected:?}) == 0"));
    }
    run_c_main("pmix.h", &(body + "assert(known > 300);\n"));
}

/// With `UPDATE_HEADERS` set, this rewrites the header.
#[test]
fn constants_header_is_generated_from_the_tables() {
    let mut text = String::from(
        "/* Generated from wireup's tables by bindings/abi/src/types/layout.rs. */\n\n",
    );
    let mut define = |name: &std::ffi::CStr, value: String| {
        writeln!(text, "#define {} {value}", name.to_str().unwrap()).unwrap();
    };
    define(c"PMIX_MAX_KEYLEN", MAX_KEY_LEN.to_string());
    define(c"PMIX_MAX_NSLEN", MAX_NAME_LEN.to_string());
    Status::ALL.iter().for_each(|(name, status)| define(name, format!("({})", status.0)));
    DataType::ALL.iter().for_each(|(name, tag)| define(name, tag.0.to_string()));
    Rank::ALL.iter().for_each(|(name, rank)| define(name, format!("{}U", rank.0)));
    for number in 0..=u8::MAX {
        let names = [Scope::try_from(number).map(Scope::name), number.try_into().map(Range::name)];
        names.into_iter().flatten().for_each(|name| define(name, number.to_string()));
    }
    keys::ALL.iter().for_each(|(name, key)| define(name, format!("{key:?}")));
    let path = format!("{INCLUDE_DIRECTORY}/wireup/constants.h");
    if std::env::var_os("UPDATE_HEADERS").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(std::fs::read_to_string(&path).unwrap() == text, "rerun with UPDATE_HEADERS=1");
}

#[test]
fn own_declarations_match_the_pmix_headers() {
    let types = std::fs::read_to_string(format!("{INCLUDE_DIRECTORY}/wireup/types.h")).unwrap();
    let constants = types.lines().filter_map(|line| line.strip_prefix("#define ")?.split_once(' '));
    let mut body = String::new();
    for (name, value) in constants.filter(|(name, _)| !name.starts_with("PMIX_VERSION")) {
        writeln!(body, "assert({name} == {value});").unwrap();
    }
    let upcalls = types.split_once("upcalls. */").unwrap().1.split("(*").skip(1);
    for (index, name) in upcalls.map(|text| text.split_once(')').unwrap().0).enumerate() {
        writeln!(
            body,
            "assert(offsetof(pmix_server_module_t, {name}) == {index} * sizeof(void *));"
        )
        .unwrap();
    }
    run_c_main("pmix_server.h", &body);
    // A prototype that differs from the system's is a compile error.
    let mut compiler = wireup_toolchain::create_cc_command();
    compiler.args(["-fsyntax-only", "-Wno-array-parameter", "-xc"]);
    compiler
        .args(["pmix.h", "pmix_server.h", "pmix_tool.h"].map(|name| format!("--include={name}")));
    wireup_toolchain::capture_stdout(
        compiler.arg(format!("{INCLUDE_DIRECTORY}/wireup/functions.h")),
    );
}
