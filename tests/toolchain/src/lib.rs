//! The system's C compiler and PMIx headers.

use std::process::Command;

/// Runs `command` and returns its standard output. Panics unless it succeeds.
pub fn capture_stdout(command: &mut Command) -> String {
    let result = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let (stdout, stderr) =
        (String::from_utf8_lossy(&result.stdout), String::from_utf8_lossy(&result.stderr));
    assert!(result.status.success(), "{command:?}: {}\n{stdout}{stderr}", result.status);
    stdout.into_owned()
}

/// Returns a `cc` command that finds `pmix.h`, which Debian ships in `libpmix-dev`.
pub fn create_cc_command() -> Command {
    let includes = capture_stdout(Command::new("pkg-config").args(["--cflags-only-I", "pmix"]));
    let mut compiler = Command::new("cc");
    compiler.args(["-g", "-Wall", "-Werror", "-pthread"]).args(includes.split_whitespace());
    compiler
}
