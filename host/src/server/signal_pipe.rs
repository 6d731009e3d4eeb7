//! Signals an agent that is not the host's child, and that no resource manager tracks.
//!
//! The agent holds the read end of a pipe in `O_ASYNC` mode, so the kernel signals it when the pipe
//! is written to or closed. The host thus needs no process ID, which could be reused; the signal is
//! sent with the permissions of the job's user; and it arrives even if the host is killed.

#![allow(unsafe_code, reason = "no safe wrapper has these requests")]

use std::{
    ffi::c_int,
    io::{self, PipeReader, PipeWriter, Write},
    os::fd::{AsRawFd, OwnedFd, RawFd},
};

/// The libc crate defines this for only a few targets.
const F_SETSIG: c_int = 10;

/// Dropping it sends `SIGKILL` to the agent. If the host dies instead, the agent receives
/// `SIGCONT`.
pub(super) struct SignalPipe {
    reader: PipeReader,
    writer: PipeWriter,
}

impl SignalPipe {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        let signal_pipe = Self { reader: move_above_stdio(reader.into())?.into(), writer };
        signal_pipe.set_signal(libc::SIGCONT);
        Ok(signal_pipe)
    }

    /// The agent's process must call this between fork and exec. It makes only system calls.
    pub fn attach_this_process(&self) -> io::Result<()> {
        let pipe = self.reader.as_raw_fd();
        call_fcntl(pipe, libc::F_SETFD, 0)?;
        call_fcntl(pipe, libc::F_SETOWN, std::process::id() as c_int)?;
        call_fcntl(pipe, libc::F_SETFL, libc::O_ASYNC)
    }

    /// Sends the current signal, which resumes a stopped agent.
    pub fn send_signal(&self) {
        let _ = (&self.writer).write(&[0]);
    }

    fn set_signal(&self, signal: c_int) {
        // This fails only for an invalid signal number.
        let _ = call_fcntl(self.reader.as_raw_fd(), F_SETSIG, signal);
    }
}

impl Drop for SignalPipe {
    fn drop(&mut self) {
        self.set_signal(libc::SIGKILL);
        // A forked child of the host may keep the pipe from closing.
        self.send_signal();
    }
}

/// If the host has closed a standard stream, a new descriptor has that stream's number, which the
/// agent's process replaces.
pub(super) fn move_above_stdio(descriptor: OwnedFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(descriptor, 3)?)
}

fn call_fcntl(pipe: RawFd, request: c_int, value: c_int) -> io::Result<()> {
    // SAFETY: each request made here takes an integer.
    match unsafe { libc::fcntl(pipe, request, value) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::{
        os::unix::process::{CommandExt, ExitStatusExt},
        process::Command,
        sync::Arc,
    };

    use super::*;

    #[test]
    fn drop_kills_the_attached_process() {
        let signal_pipe = Arc::new(SignalPipe::new().unwrap());
        let hook_pipe = signal_pipe.clone();
        // SAFETY: the hook makes only system calls.
        let child = unsafe {
            Command::new("sleep")
                .arg("60")
                .pre_exec(move || hook_pipe.attach_this_process())
                .spawn()
        };
        signal_pipe.send_signal();
        drop(signal_pipe);
        assert_eq!(child.unwrap().wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}
