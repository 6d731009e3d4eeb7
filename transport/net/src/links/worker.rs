//! Runs blocking verbs calls on threads of their own, so that the event loop never waits for them.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, mpsc},
    thread,
};

use mio::{Interest, Registry, unix::SourceFd};
use rustix::event::{EventfdFlags, eventfd};

use super::PollSource;

const STACK_BYTES: usize = 256 << 10;

/// Each result raises an event for [`PollSource::Workers`].
pub(super) struct Workers<T> {
    sender: mpsc::Sender<T>,
    pub results: mpsc::Receiver<T>,
    doorbell: Arc<OwnedFd>,
}

impl<T: Send + 'static> Workers<T> {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (source, token) = (&mut SourceFd(&doorbell.as_raw_fd()), PollSource::Workers.into());
        registry.register(source, token, Interest::READABLE)?;
        let (sender, results) = mpsc::channel();
        Ok(Self { sender, results, doorbell: Arc::new(doorbell) })
    }

    /// Runs `job` once: on a new thread, or on this one if no thread can be created.
    pub fn spawn(&self, job: impl FnOnce() -> T + Clone + Send + 'static) {
        let (sender, doorbell) = (self.sender.clone(), self.doorbell.clone());
        let run_job = move || {
            let _ = sender.send(job());
            // Every write raises an edge-triggered event, so the counter is never read.
            let _ = rustix::io::write(&*doorbell, &1u64.to_ne_bytes());
        };
        let builder = thread::Builder::new().name("verbs".into()).stack_size(STACK_BYTES);
        if builder.spawn(run_job.clone()).is_err() {
            run_job();
        }
    }
}
