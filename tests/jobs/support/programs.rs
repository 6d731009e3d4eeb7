//! Builds the C programs that tests run as ranks.

use std::{
    collections::HashMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{LazyLock, Mutex},
};

/// The root directory of the repository.
pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Compiles `source`, a path relative to [`ROOT`], against the system's OpenPMIx, as an existing
/// application would be.
pub fn build_pmix_program(source: &str) -> String {
    compile_program(source, "pmix", "$(pkg-config --cflags pmix) -lpmix")
}

/// Compiles `source` against the MPI installed at `prefix`.
pub fn build_mpi_program(source: &str, prefix: &Path) -> String {
    let (variant, prefix) = (prefix.file_name().unwrap().to_string_lossy(), prefix.display());
    compile_program(
        source,
        &variant,
        &format!("-I'{prefix}/include' -L'{prefix}/lib' -Wl,-rpath,'{prefix}/lib' -lmpi"),
    )
}

/// Compiles `source` once for each `variant`, with `flags` expanded by the shell, and returns the
/// path of the executable.
pub fn compile_program(source: &str, variant: &str, flags: &str) -> String {
    static BUILT: LazyLock<Mutex<HashMap<PathBuf, bool>>> = LazyLock::new(Mutex::default);

    let source = Path::new(ROOT).join(source);
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(variant);
    let program = directory.join(source.file_stem().unwrap());
    let is_built = *BUILT.lock().unwrap().entry(program.clone()).or_insert_with(|| {
        // The output is renamed atomically, because another test process may be running the
        // previous build.
        let script = format!(
            r#"cc -O2 -g -Wall -Wextra -Werror -o "$1.$$" "$0" {flags} && mv "$1.$$" "$1""#
        );
        let status = fs::create_dir_all(&directory).and_then(|()| {
            Command::new("sh").args(["-c", &script]).args([&source, &program]).status()
        });
        status.is_ok_and(|status| status.success())
    });
    assert!(is_built, "cannot compile {}; run `ci/setup test`", source.display());
    program.to_string_lossy().into_owned()
}

/// Returns the prefix of the conda-forge environment `name`, which `ci/setup` creates. If it is
/// missing, prints that the test is skipped, or panics if `CI` is set.
pub fn find_conda_environment(name: &str) -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let prefix =
        cache.map(|cache| cache.join("wireup/conda").join(name)).filter(|prefix| prefix.exists());
    if prefix.is_none() {
        let reason =
            format!("conda-forge's {name} is missing: install micromamba and run `ci/setup test`");
        assert!(env::var_os("CI").is_none(), "{reason}");
        // A direct write bypasses the test harness, which hides the output of a passing test.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("SKIPPED: {reason}\n").as_bytes(),
        )
        .unwrap();
    }
    prefix
}
