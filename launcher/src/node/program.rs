//! Starts the processes of one program. `std::process::Command` would copy and encode the whole
//! environment twice for each of them, which is a tenth of the cost of a launch.

use std::{
    collections::BTreeMap,
    ffi::{CString, OsStr, OsString},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use nix::{
    spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn},
    sys::signal::Signal,
};
use rustix::{
    fs::{Mode, OFlags},
    process::{Pid, chdir, fchdir},
};

use crate::environment::Variables;

/// An executable with its arguments, working directory and environment.
pub struct Program {
    path: PathBuf,
    argv: Vec<CString>,
    directory: PathBuf,
    /// Each variable as `NAME=VALUE`, by its name.
    assignments: BTreeMap<OsString, CString>,
}

impl Program {
    /// Fails if an argument or a variable contains a NUL byte.
    pub fn new(
        path: PathBuf,
        argv: &[OsString],
        directory: PathBuf,
        variables: BTreeMap<OsString, OsString>,
    ) -> io::Result<Self> {
        let argv =
            argv.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<_, _>>()?;
        let assignments = (variables.into_iter())
            .map(|(name, value)| encode_assignment(&name, &value).map(|text| (name, text)))
            .collect::<io::Result<_>>()?;
        Ok(Self { path, argv, directory, assignments })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn get_variable(&self, name: &str) -> Option<&[u8]> {
        Some(&self.assignments.get(OsStr::new(name))?.as_bytes()[name.len() + 1..])
    }

    /// Starts a process in a process group of its own. `overrides` replace the program's variables,
    /// and `streams` become its standard input, output and error.
    pub fn spawn(&self, overrides: &Variables, streams: &[OwnedFd; 3]) -> io::Result<Pid> {
        let own_assignments: Vec<_> = (overrides.iter())
            .map(|(name, value)| encode_assignment(name, value))
            .collect::<io::Result<_>>()?;
        let is_kept = |name: &OsString| overrides.iter().all(|(other, _)| other != name);
        let shared = self.assignments.iter().filter(|(name, _)| is_kept(name));
        let environment = Vec::from_iter(shared.map(|(_, text)| text).chain(&own_assignments));

        let mut actions = PosixSpawnFileActions::init()?;
        for (stream, number) in streams.iter().zip(0..) {
            actions.add_dup2(stream.as_raw_fd(), number)?;
        }
        let mut attributes = PosixSpawnAttr::init()?;
        // Rust ignores SIGPIPE in this process.
        attributes.set_sigdefault(&Signal::SIGPIPE.into())?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF | PosixSpawnFlags::POSIX_SPAWN_SETPGROUP,
        )?;

        // `posix_spawn` can change the directory only from glibc 2.29 on.
        let own_directory = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        chdir(&self.directory)?;
        let result = posix_spawn(&self.path, &actions, &attributes, &self.argv, &environment);
        // This process needs no particular directory if it could not search its own.
        let _ = own_directory.and_then(fchdir);
        Ok(Pid::from_raw(result?.as_raw()).expect("a child's ID is positive"))
    }
}

fn encode_assignment(name: &OsStr, value: &OsStr) -> io::Result<CString> {
    Ok(CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())?)
}
