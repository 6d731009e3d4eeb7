//! Tests the built library from C programs, without a launcher.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use wireup_toolchain::{capture_stdout, create_cc_command};

/// Cargo does not build a package's `cdylib` for that package's tests, so this builds it.
static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    let executable = std::env::current_exe().unwrap();
    let directory = executable.ancestors().find(|path| path.join(".cargo-lock").exists()).unwrap();
    let profile = directory.file_name().filter(|&name| name != "debug").unwrap_or("dev".as_ref());
    // This selection enables the features of `cargo test --workspace`, so nothing is compiled twice.
    cargo.args(["build", "--workspace", "--lib", "--bins", "--examples", "--message-format=json"]);
    let messages = capture_stdout(cargo.arg("--profile").arg(profile));
    let artifact = messages
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap())
        .find(|message| message["target"]["name"] == "pmix" && message["filenames"].is_array());
    artifact.expect("cargo reports the library")["filenames"][0].as_str().unwrap().into()
});

/// Compiles `tests/c/NAME.c` and runs it under valgrind. A leak or a timeout also fails the test.
fn run_c_program(name: &str) {
    let directory = tempfile::tempdir().unwrap();
    let (library, program) = (directory.path().join("libpmix.so.2"), directory.path().join(name));
    std::fs::copy(&*LIBRARY, &library).unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/c/{name}.c"));
    capture_stdout(create_cc_command().arg(source).arg(library).arg("-o").arg(&program));
    capture_stdout(
        Command::new("timeout")
            .args(["--kill-after=5", "60", "valgrind"])
            .args(["--quiet", "--error-exitcode=9", "--leak-check=full"])
            .args(["--errors-for-leak-kinds=definite,indirect", "--fair-sched=try"])
            .args(["--show-leak-kinds=definite,indirect"])
            .arg(program)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("LD_LIBRARY_PATH", directory.path()),
    );
}

macro_rules! c_programs {
    ($($test:ident: $name:ident,)*) => {$(
        #[test]
        fn $test() {
            run_c_program(stringify!($name));
        }
    )*};
}

c_programs! {
    values_of_every_type_round_trip: values,
    helper_functions_match_the_header_macros: helpers,
    data_buffers_pack_and_unpack: buffers,
    bad_arguments_return_a_status: bad_arguments,
    singleton_supports_every_call: singleton,
    event_handlers_receive_info_and_results: events,
    other_openpmix_versions_are_compatible: versions,
    functions_of_pmix_3_are_exported: legacy,
}

fn list_exports() -> BTreeSet<String> {
    let symbols =
        capture_stdout(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(&*LIBRARY));
    symbols.lines().map(str::to_owned).collect()
}

#[test]
fn library_has_the_soname_and_links_only_the_c_runtime() {
    let dynamic = capture_stdout(Command::new("readelf").arg("-d").arg(&*LIBRARY));
    assert!(dynamic.contains("soname: [libpmix.so.2]"), "{dynamic}");
    assert!(!dynamic.contains("VERDEF"), "its symbols have versions: {dynamic}");
    for needed in dynamic.lines().filter(|line| line.contains("(NEEDED)")) {
        let runtime = ["[libc.so", "[libm.so", "[libgcc_s.so", "[ld-linux"];
        assert!(runtime.iter().any(|name| needed.contains(name)), "{needed}");
    }
}

/// Verbs are loaded at run time, so `readelf -d` alone would not show them.
#[test]
fn library_contains_no_verbs_code() {
    let symbols = capture_stdout(Command::new("nm").arg(&*LIBRARY));
    assert!(symbols.contains("wireup_protocol"), "the library has been stripped");
    assert_eq!(
        symbols.lines().find(|line| line.contains("ibv_") || line.contains("sideway")),
        None
    );
}

#[test]
fn library_exports_only_pmix_and_support_symbols() {
    let prefixes = ["PMIx_", "pmix_argv_", "pmix_info_list_", "pmix_value_"];
    let others: Vec<_> = list_exports()
        .into_iter()
        .filter(|name| !prefixes.iter().any(|prefix| name.starts_with(prefix)))
        .collect();
    assert_eq!(
        others,
        [
            "__asan_default_options",
            "__tsan_default_suppressions",
            "pmix_framework_names",
            "pmix_setenv",
            "wireup_set_inline_wait"
        ]
    );
}

#[test]
fn library_exports_every_open_mpi_import() {
    let exports = list_exports();
    let imports = include_str!("openmpi-5-imports.txt").split_whitespace();
    assert_eq!(imports.filter(|name| !exports.contains(*name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn library_exports_every_declared_function() {
    let headers = ["-include", "pmix_server.h", "-include", "pmix_tool.h"];
    let text =
        capture_stdout(create_cc_command().args(headers).args(["-E", "-x", "c", "/dev/null"]));
    let tokens = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    let declared: BTreeSet<_> =
        tokens.filter(|token| token.starts_with("PMIx_")).map(String::from).collect();
    assert!(declared.len() > 100);
    assert_eq!(declared.difference(&list_exports()).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn example_builds_with_only_wireup_headers_and_pkg_config_file() {
    let (prefix, source) = (tempfile::tempdir().unwrap(), env!("CARGO_MANIFEST_DIR"));
    let script = r#"set -e
        mkdir pkgconfig; cp "$0/pmix.pc" pkgconfig; cp -r "$0/include" .
        ln -s "$1" libpmix.so; ln -s "$1" libpmix.so.2
        flags=$(PKG_CONFIG_LIBDIR=$PWD/pkgconfig pkg-config --cflags --libs pmix)
        cc -Wall -Werror "$0/../../examples/survivor.c" $flags -o survivor
        cc -Wall -Werror "$0/../../tests/jobs/server/c/host.c" $flags -o host
        env -u LD_LIBRARY_PATH ldd survivor"#;
    let mut shell = Command::new("sh");
    let libraries =
        capture_stdout(shell.args(["-c", script, source]).arg(&*LIBRARY).current_dir(&prefix));
    assert!(libraries.contains(prefix.path().to_str().unwrap()), "{libraries}");

    let functions = include_str!("../include/wireup/functions.h");
    let tokens = functions.split(|c: char| !c.is_alphanumeric() && c != '_');
    let declared: BTreeSet<_> =
        tokens.filter(|token| token.starts_with("PMIx_")).map(String::from).collect();
    assert_eq!(declared.difference(&list_exports()).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn loading_library_starts_no_thread_and_opens_no_file() {
    let count_threads_and_files = |preload: &Path| {
        let mut find = Command::new("find");
        find.args(["/proc/self/task/", "/proc/self/fd/", "-maxdepth", "1"]);
        capture_stdout(find.env("LD_PRELOAD", preload)).lines().count()
    };
    assert_eq!(count_threads_and_files(&LIBRARY), count_threads_and_files(Path::new("")));
}
