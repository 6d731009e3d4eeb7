//! Starts an agent that inherits no privilege, descriptor or environment variable from the host,
//! and is not its child.
//!
//! An intermediate process forks the agent and exits at once. The agent is orphaned, so it can shut
//! down in order even if the host kills its descendants when the ranks have exited, as Slurm may.
//! The intermediate process has no exit signal, because a host may take any `SIGCHLD` for the exit
//! of a rank. [`std::process::Command`] cannot start such a process.

#![allow(unsafe_code, reason = "only the `clone` system call can omit the exit signal")]

use std::{
    convert::Infallible,
    ffi::{CStr, CString},
    fs::File,
    io::{self, Read},
    mem::zeroed,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
    ptr::{null, null_mut},
};

use rustix::{
    io::retry_on_intr,
    process::{self, Gid, Pid, Resource, Uid, WaitOptions},
    stdio, thread,
};

use super::{
    User,
    signal_pipe::{SignalPipe, move_above_stdio},
};
use crate::AGENT_SUBCOMMAND;

/// Starts `executable` as an agent whose standard input is `socket`.
pub(super) fn start_agent(
    executable: &Path,
    user: User,
    socket: OwnedFd,
    signal_pipe: &SignalPipe,
) -> io::Result<()> {
    let argv = [CString::new(executable.as_os_str().as_bytes())?, CString::new(AGENT_SUBCOMMAND)?];
    let (mut error_reader, error_writer) = io::pipe()?;
    let null_device = move_above_stdio(File::options().write(true).open("/dev/null")?.into())?;
    let (socket, error_writer) =
        (move_above_stdio(socket)?, move_above_stdio(error_writer.into())?);

    // SAFETY: the new processes make only system calls, and end with `execve` or `_exit`.
    let Some(intermediate) = (unsafe { fork_without_exit_signal() })? else {
        let Err(error) = exec_agent([&argv[0], &argv[1]], user, &socket, &null_device, signal_pipe);
        let _ = rustix::io::write(&error_writer, &error.raw_os_error().unwrap_or(0).to_ne_bytes());
        // SAFETY: `_exit` runs none of the host's code.
        unsafe { libc::_exit(1) }
    };
    drop(error_writer);
    let options = WaitOptions::from_bits_retain(libc::__WCLONE as u32);
    // This fails only if the host has reaped the process with `__WALL`.
    let _ = retry_on_intr(|| process::waitpid(Some(intermediate), options));
    let mut errno = [0; size_of::<i32>()];
    match error_reader.read_exact(&mut errno) {
        Ok(()) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
        Err(_) => Ok(()),
    }
}

/// Returns `None` in the child. A debugger of the host does not trace the child, which it would take
/// for a thread.
///
/// # Safety
/// The C library does not know of the fork, so the child must make only system calls.
unsafe fn fork_without_exit_signal() -> io::Result<Option<Pid>> {
    // SAFETY: without `CLONE_VM`, the child runs on a copy of the caller's stack.
    match unsafe {
        libc::syscall(
            libc::SYS_clone,
            libc::CLONE_UNTRACED as usize,
            0usize,
            0usize,
            0usize,
            0usize,
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

/// Runs in the intermediate process, and makes only system calls.
fn exec_agent(
    [executable, subcommand]: [&CStr; 2],
    (uid, gid): User,
    socket: &OwnedFd,
    null_device: &OwnedFd,
    signal_pipe: &SignalPipe,
) -> io::Result<Infallible> {
    // Not a new session, which Linux would schedule apart from the ranks.
    process::setpgid(None, None)?;
    stdio::dup2_stdin(socket)?;
    stdio::dup2_stdout(null_device)?;
    stdio::dup2_stderr(null_device)?;
    // The C library's versions of these calls would wait for the host's other threads.
    if process::geteuid().is_root() {
        // A user namespace may forbid this. An agent of the host's own user gains no group by that.
        thread::set_thread_groups(&[])
            .or_else(|error| if uid == 0 { Ok(()) } else { Err(error) })?;
        thread::set_thread_gid(Gid::from_raw_unchecked(gid))?;
    }
    thread::set_thread_uid(Uid::from_raw_unchecked(uid))?;
    process::chdir(c"/")?;
    let descriptor_limit = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let (argv, environment) = ([executable.as_ptr(), subcommand.as_ptr(), null()], [null()]);
    // SAFETY: these are system calls, and both arrays end with a null pointer.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
            // Linux before 5.11.
            (3..descriptor_limit.min(1 << 20) as i32)
                .for_each(|fd| _ = libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC));
        }
        if fork_without_exit_signal()?.is_some() {
            libc::_exit(0);
        }
        signal_pipe.attach_this_process()?;
        let mut empty_set = zeroed();
        libc::sigemptyset(&mut empty_set);
        libc::sigprocmask(libc::SIG_SETMASK, &empty_set, null_mut());
        libc::execve(executable.as_ptr(), argv.as_ptr(), environment.as_ptr());
    }
    Err(io::Error::last_os_error())
}
