//! Runs work that may block on a thread of its own, so that the event loop keeps sending heartbeats.

use std::{io, os::fd::OwnedFd, sync::mpsc, thread};

use mio::Registry;

use crate::source::create_doorbell;

/// A thread that rings a doorbell when its result is ready.
pub(crate) struct BackgroundTask<T> {
    result: mpsc::Receiver<T>,
    /// An event is lost when the last descriptor of its eventfd closes.
    _doorbell: OwnedFd,
}

impl<T: Send + 'static> BackgroundTask<T> {
    pub fn spawn(
        name: &str,
        registry: &Registry,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, result) = mpsc::channel();
        let doorbell = create_doorbell(registry)?;
        let thread_doorbell = doorbell.try_clone()?;
        thread::Builder::new().name(name.into()).spawn(move || {
            let _agent_exited = sender.send(work());
            let _saturated = rustix::io::write(thread_doorbell, &1u64.to_ne_bytes());
        })?;
        Ok(Self { result, _doorbell: doorbell })
    }

    /// Returns the result, once the thread has finished.
    pub fn poll(&self) -> Option<T> {
        self.result.try_recv().ok()
    }

    /// Blocks until the thread has finished.
    pub fn join(self) {
        let _ = self.result.recv();
    }
}
