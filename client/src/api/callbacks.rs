//! Controls the progress thread, which runs callbacks and event handlers.

use wireup_types::Status;

use super::client::Client;
use crate::{connection::LIVENESS_CHECK_INTERVAL, error::Result, runtime::is_progress_thread};

impl Client {
    /// Returns a call that has already succeeded, for a binding that must invoke a callback.
    #[doc(hidden)]
    pub fn create_completed_call(&self) -> crate::pending::Pending<()> {
        crate::pending::Pending::ready(&self.runtime, Ok(()))
    }

    /// Runs `task` on the progress thread, after the tasks that are due. If the client is finalized
    /// or that thread cannot be started, runs `task` immediately on the calling thread.
    pub fn defer(&self, task: impl FnOnce() + Send + 'static) {
        self.runtime.enqueue_or_run(task);
    }

    /// Starts the progress thread. Call it before a call that has a callback and cannot be undone, so
    /// that a failure to start the thread is reported first.
    pub fn prepare_callbacks(&self) -> Result<()> {
        // If a stalled agent blocks the lock's holder, the call must go on to record its timeout.
        // `Pending::then` starts the thread in that case.
        let state = self.runtime.try_lock_for(LIVENESS_CHECK_INTERVAL);
        state.map_or(Ok(()), |mut state| self.runtime.ensure_progress_thread(&mut state))
    }

    /// Runs the callbacks and event handlers that are due, and no later ones
    /// (`PMIx_Progress_thread_stop`). Blocking calls continue to work.
    pub fn stop_callbacks(&self) -> Result<()> {
        self.runtime.disable_callbacks()
    }

    /// Fails with `ERR_WOULD_BLOCK` in a callback or event handler. Waiting for a collective there
    /// could block a callback that another member waits for.
    pub fn may_block(&self) -> Result<()> {
        if is_progress_thread() { Err(Status::ERR_WOULD_BLOCK) } else { Ok(()) }
    }
}
