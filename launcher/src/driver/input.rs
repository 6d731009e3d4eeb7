//! The launcher's standard input. A thread reads it, because a read may block indefinitely.

use std::{
    io::{self, IsTerminal},
    os::fd::AsFd,
    sync::mpsc,
    thread,
    time::Duration,
};

use bytes::Bytes;
use rustix::{event::PollFlags, io::Errno};
use tokio::sync::mpsc::UnboundedSender;

use super::console::retry_blocking;
use crate::{
    channel::READ_CHUNK_BYTES,
    controller::ControllerEvent,
    error::{ErrorContext, SystemError},
};

/// Reads a bounded number of chunks ahead of the rank that consumes them.
pub struct InputReader(mpsc::Sender<()>);

impl InputReader {
    /// Sends each chunk as [`ControllerEvent::Input`]. The last is empty.
    pub fn start(events: UnboundedSender<ControllerEvent>) -> Result<Self, SystemError> {
        const READ_AHEAD_CHUNKS: usize = 4;
        let (sender, requests) = mpsc::channel();
        let read_chunks = move || {
            block_sigttin();
            for () in std::iter::repeat_n((), READ_AHEAD_CHUNKS).chain(requests) {
                let chunk = read_chunk();
                let is_end_of_file = chunk.is_empty();
                if events.send(ControllerEvent::Input(chunk)).is_err() || is_end_of_file {
                    break;
                }
            }
        };
        let thread = thread::Builder::new().name("input".into());
        thread.spawn(read_chunks).context("start the input thread")?;
        Ok(Self(sender))
    }

    /// Allows the thread to read one more chunk.
    pub fn request_chunk(&self) {
        let _ = self.0.send(());
    }
}

fn read_chunk() -> Bytes {
    /// A running process is not notified when it is moved to the foreground.
    const BACKGROUND_RETRY_INTERVAL: Duration = Duration::from_millis(250);
    let stdin = io::stdin();
    let mut chunk = Vec::with_capacity(READ_CHUNK_BYTES);
    loop {
        let read = || rustix::io::read(&stdin, rustix::buffer::spare_capacity(&mut chunk));
        match retry_blocking(stdin.as_fd(), PollFlags::IN, read) {
            Err(Errno::IO) if stdin.is_terminal() => thread::sleep(BACKGROUND_RETRY_INTERVAL),
            _ => return chunk.into(),
        }
    }
}

/// Makes this thread's terminal reads fail with `EIO` while the process is in the background.
/// SIGTTIN would otherwise stop the whole launcher, and the agents' leases would expire.
#[allow(unsafe_code)]
fn block_sigttin() {
    let mut signals = std::mem::MaybeUninit::uninit();
    // SAFETY: the first call initializes the set, and the mask affects only this thread.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGTTIN);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
    }
}
