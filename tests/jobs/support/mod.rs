//! Runs bash scripts that use `wireup`, on this machine or on the hosts of `ci/cluster`.
//!
//! A script starts in an empty directory, with `wireup` on its `PATH` and the functions of
//! `prelude.sh` defined. The test fails if the script times out or leaks a process or a temporary
//! file.

pub mod programs;
pub mod python;

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Once,
};

/// The directory that contains this file, exported to scripts as `$SUPPORT`.
const SUPPORT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/support");
const CLUSTER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../ci/cluster");
/// The time limit for one script. Only a failing test reaches it.
const TIMEOUT_SECONDS: &str = "120";

/// The exit status and output of a script.
#[derive(Debug)]
pub struct ScriptResult {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `script` on this machine.
#[track_caller]
pub fn run_locally(script: &str) -> ScriptResult {
    run_script(&[], script)
}

/// Runs `script` on n0 of a cluster of `host_count` hosts, named n0, n1 and so on.
/// `WIREUP_LAUNCH_AGENT` is set so that `wireup` can reach the other hosts.
#[track_caller]
pub fn run_on_cluster(host_count: u32, script: &str) -> ScriptResult {
    run_script(&[CLUSTER, &host_count.to_string()], script)
}

#[track_caller]
fn run_script(wrapper: &[&str], script: &str) -> ScriptResult {
    build_product();
    let sandbox = tempfile::tempdir().unwrap();
    let sandbox_path = |name| sandbox.path().join(name);
    ["work", "tmp"].into_iter().for_each(|name| fs::create_dir(sandbox_path(name)).unwrap());
    fs::write(sandbox_path("script"), script).unwrap();

    let mut command = Command::new("timeout");
    command
        .args(["--signal=KILL", TIMEOUT_SECONDS])
        .args(wrapper)
        .arg(format!("{SUPPORT}/prelude.sh"));
    for (name, _) in env::vars_os() {
        if ["SLURM_", "PBS_", "CLUSTER_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    // Output goes to files, because a leaked process would keep a pipe open and block the reader.
    let status = (command.current_dir(sandbox_path("work")).stdin(Stdio::null()))
        .stdout(fs::File::create(sandbox_path("stdout")).unwrap())
        .stderr(fs::File::create(sandbox_path("stderr")).unwrap())
        .env("SANDBOX", sandbox.path())
        .env("SUPPORT", SUPPORT)
        .env("TMPDIR", sandbox_path("tmp"))
        .env("PATH", build_search_path())
        .env_remove("WIREUP_LAUNCH_AGENT")
        .status()
        .unwrap();

    let read_file =
        |name| fs::read(sandbox_path(name)).map(|bytes| String::from_utf8_lossy(&bytes).into());
    let (stdout, stderr) = (read_file("stdout").unwrap(), read_file("stderr").unwrap());
    let result = ScriptResult { status: status.code().unwrap_or(-1), stdout, stderr };
    let Ok(leaks) = read_file("leaks") else { panic!("the script did not finish: {result:#?}") };
    assert!(leaks.is_empty(), "leaked processes or files:\n{leaks}{result:#?}");
    result
}

fn get_binary_directory() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_faulty_client")).parent().unwrap()
}

fn build_search_path() -> OsString {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let prepended = [get_binary_directory(), Path::new("/usr/sbin")].map(PathBuf::from);
    env::join_paths(prepended.into_iter().chain(env::split_paths(&inherited))).unwrap()
}

/// Builds the executable, the libraries and the examples in the profile under test, and returns that
/// profile's directory. Cargo builds none of them for the tests of another package. `WIREUP_LIBRARY`
/// in the environment means that they are built already.
pub fn build_product() -> &'static Path {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| {
        if env::var_os("WIREUP_LIBRARY").is_some() {
            return;
        }
        let profile = get_binary_directory().file_name().filter(|&name| name != "debug");
        // This selection enables the same features as `cargo test --workspace`, so that no
        // dependency is compiled twice.
        let status = Command::new(env!("CARGO"))
            .args(["build", "--quiet", "--workspace", "--lib", "--bins", "--examples", "--profile"])
            .arg(profile.unwrap_or("dev".as_ref()))
            .arg("--target-dir")
            .arg(get_binary_directory().parent().unwrap())
            .status();
        assert!(status.unwrap().success(), "cannot build the workspace");
    });
    get_binary_directory()
}

impl ScriptResult {
    /// Asserts exit status 0 and an empty standard error, and returns the standard output.
    #[track_caller]
    pub fn expect_success(&self) -> &str {
        assert!(self.status == 0 && self.stderr.is_empty(), "{self:#?}");
        &self.stdout
    }

    /// Like [`expect_success`](Self::expect_success), but returns sorted lines, because ranks write
    /// in any order.
    #[track_caller]
    pub fn expect_sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.expect_success().lines().collect();
        lines.sort_unstable();
        lines
    }

    /// Asserts the exit status `status`, and that standard error is a single `wireup: ` line that
    /// contains all of `substrings`.
    #[track_caller]
    pub fn expect_failure(&self, status: i32, substrings: &[&str]) -> &Self {
        let is_single_line =
            self.stderr.starts_with("wireup: ") && self.stderr.lines().count() == 1;
        let has_substrings = substrings.iter().all(|word| self.stderr.contains(word));
        assert!(
            self.status == status && is_single_line && has_substrings,
            "{status} {substrings:?}: {self:#?}"
        );
        self
    }
}
