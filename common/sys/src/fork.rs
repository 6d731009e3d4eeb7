//! Prevents a forked child from using or keeping open its parent's connection to the agent.
#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    ops::Deref,
    os::{fd::AsRawFd, unix::net::UnixStream},
    sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering},
};

/// The number of forks between this process and the ancestor that created the first
/// [`LivenessSocket`].
static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);
/// The descriptor of this process's [`LivenessSocket`], which a forked child closes.
static LIVENESS_DESCRIPTOR: AtomicI32 = AtomicI32::new(NO_DESCRIPTOR);
const NO_DESCRIPTOR: i32 = -1;

/// A function to run in each forked child. It must be async-signal-safe.
#[derive(Debug)]
pub struct ForkHandler {
    handler: extern "C" fn(),
    is_installed: AtomicBool,
}

impl ForkHandler {
    /// Creates a handler that is not yet installed.
    pub const fn new(handler: extern "C" fn()) -> Self {
        Self { handler, is_installed: AtomicBool::new(false) }
    }

    /// Registers the handler with `pthread_atfork`, unless it is already registered. This does not
    /// use `Once`, because a child forked during the call would find the `Once` locked permanently.
    pub fn install(&self) {
        if !self.is_installed.swap(true, Ordering::AcqRel) {
            // SAFETY: `pthread_atfork` accepts any function of this type.
            let error_code = unsafe { libc::pthread_atfork(None, None, Some(self.handler)) };
            self.is_installed.store(error_code == 0, Ordering::Release);
        }
    }
}

/// A socket whose closing tells the peer that this process has terminated. No forked child may keep
/// the socket open.
#[derive(Debug)]
pub struct LivenessSocket {
    socket: ManuallyDrop<UnixStream>,
    fork_depth: u32,
}

impl LivenessSocket {
    /// Wraps `socket`. Forked children close it, unless the process already has a liveness socket.
    pub fn new(socket: UnixStream) -> Self {
        extern "C" fn close_in_child() {
            FORK_DEPTH.fetch_add(1, Ordering::Relaxed);
            match LIVENESS_DESCRIPTOR.swap(NO_DESCRIPTOR, Ordering::Relaxed) {
                NO_DESCRIPTOR => {}
                // SAFETY: the owning `LivenessSocket` detects the fork through `FORK_DEPTH`, and
                // does not close the descriptor again.
                descriptor => _ = unsafe { libc::close(descriptor) },
            }
        }
        static CLOSE_IN_CHILD: ForkHandler = ForkHandler::new(close_in_child);

        CLOSE_IN_CHILD.install();
        replace_descriptor(NO_DESCRIPTOR, socket.as_raw_fd());
        Self { socket: ManuallyDrop::new(socket), fork_depth: FORK_DEPTH.load(Ordering::Relaxed) }
    }

    /// Returns whether this process is a forked child of the socket's creator, in which case it
    /// must not use the socket.
    pub fn is_inherited(&self) -> bool {
        self.fork_depth != FORK_DEPTH.load(Ordering::Relaxed)
    }

    /// Disconnects the peer immediately, and allows the process to create another liveness socket.
    pub fn shutdown(&self) {
        // This fails only if the peer has already disconnected.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        replace_descriptor(self.socket.as_raw_fd(), NO_DESCRIPTOR);
    }
}

fn replace_descriptor(expected: i32, new: i32) {
    let _owned_by_another_socket =
        LIVENESS_DESCRIPTOR.compare_exchange(expected, new, Ordering::SeqCst, Ordering::Relaxed);
}

impl Deref for LivenessSocket {
    type Target = UnixStream;

    fn deref(&self) -> &UnixStream {
        &self.socket
    }
}

impl Drop for LivenessSocket {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.shutdown();
            // SAFETY: `self.socket` is not used after this call.
            unsafe { ManuallyDrop::drop(&mut self.socket) };
        }
    }
}
