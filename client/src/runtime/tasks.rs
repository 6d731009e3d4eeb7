//! Queues work for the progress thread.

use wireup_sys::thread_sanitizer;

use super::shared::{Runtime, State};

impl Runtime {
    /// Queues `task` for the progress thread, which must have been started. That thread sees the
    /// task once the caller unlocks the state.
    pub fn enqueue(&self, state: &mut State, task: impl FnOnce() + Send + 'static) {
        thread_sanitizer::annotate_release();
        self.segments().wake_progress_thread();
        state.tasks.push_back(Box::new(task));
    }

    /// Queues `task` ahead of all others, unless the progress thread has stopped.
    pub(super) fn enqueue_first(&self, task: impl FnOnce() + Send + 'static) {
        let mut state = self.lock();
        if !state.tasks.is_stopped() {
            state.tasks.push_front(Box::new(task));
            self.segments().wake_progress_thread();
        }
    }

    /// Runs `complete`, which completes a call, after the queued callbacks and event handlers.
    pub fn complete_after_queued_tasks(
        &self,
        state: &mut State,
        complete: impl FnOnce(&Self, &mut State) + Send + 'static,
    ) {
        if !state.tasks.has_worker() {
            return complete(self, state);
        }
        let runtime = self.clone();
        self.enqueue(state, move || {
            complete(&runtime, &mut runtime.lock());
            runtime.segments().wake_callers();
        });
    }

    /// Makes the progress thread poll until a matching [`enqueue_completion`](Self::enqueue_completion).
    pub fn add_awaited_call(&self, state: &mut State) {
        self.segments().wake_progress_thread();
        state.tasks.add_awaited_call();
    }

    /// Queues the callback or waker of an awaited call that has completed.
    pub fn enqueue_completion(&self, state: &mut State, task: impl FnOnce() + Send + 'static) {
        state.tasks.remove_awaited_call();
        self.enqueue(state, task);
    }
}
