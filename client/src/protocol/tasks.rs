//! The progress thread's queue of callbacks and event handlers, and its life cycle.

use std::collections::VecDeque;

use wireup_types::Status;

use crate::error::Result;

pub type Task = Box<dyn FnOnce() + Send>;

/// `W` is the handle of the worker that runs the tasks.
pub struct TaskQueue<W> {
    queue: VecDeque<Task>,
    /// The calls in flight that have a callback or a waker. While there are any, the worker polls
    /// for their completion.
    awaited_calls: usize,
    phase: Phase,
    /// Set by `PMIx_Progress_thread_stop`: callbacks that become due later are dropped.
    is_disabled: bool,
    worker: Option<W>,
    /// The worker has taken a task, and has not asked for the next.
    is_executing: bool,
}

#[derive(PartialEq)]
enum Phase {
    Running,
    /// The worker exits when the queue is empty.
    Stopping,
    Stopped,
}

impl<W> Default for TaskQueue<W> {
    fn default() -> Self {
        Self {
            queue: VecDeque::new(),
            awaited_calls: 0,
            phase: Phase::Running,
            is_disabled: false,
            worker: None,
            is_executing: false,
        }
    }
}

impl<W> TaskQueue<W> {
    /// Whether a worker runs and has not been asked to stop.
    pub fn has_worker(&self) -> bool {
        self.worker.is_some()
    }

    /// Whether a worker exists and runs no callback.
    pub fn has_idle_worker(&self) -> bool {
        self.has_worker() && !self.is_executing && self.queue.is_empty()
    }

    pub fn needs_worker(&self) -> bool {
        self.worker.is_none() && self.phase == Phase::Running
    }

    pub fn set_worker(&mut self, worker: W) {
        self.worker = Some(worker);
    }

    /// Fails if the queue accepts no new callbacks.
    pub fn check_running(&self) -> Result<()> {
        match self.phase {
            _ if self.is_disabled => Err(Status::ERR_NOT_AVAILABLE),
            Phase::Stopping | Phase::Stopped => Err(Status::ERR_INIT),
            Phase::Running => Ok(()),
        }
    }

    pub fn push_back(&mut self, task: Task) {
        self.queue.push_back(task);
    }

    pub fn push_front(&mut self, task: Task) {
        self.queue.push_front(task);
    }

    pub fn pop_front(&mut self) -> Option<Task> {
        self.is_executing = !self.queue.is_empty();
        self.queue.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn add_awaited_call(&mut self) {
        self.awaited_calls += 1;
    }

    pub fn remove_awaited_call(&mut self) {
        self.awaited_calls -= 1;
    }

    pub fn has_awaited_calls(&self) -> bool {
        self.awaited_calls > 0
    }

    pub fn disable(&mut self) {
        self.is_disabled = true;
    }

    pub fn is_disabled(&self) -> bool {
        self.is_disabled
    }

    /// Asks the worker to exit once the queue is empty. Returns the worker to join, and the tasks
    /// that no worker will run.
    pub fn request_stop(&mut self) -> (Option<W>, VecDeque<Task>) {
        if self.has_worker() || self.is_stopping() {
            self.phase = Phase::Stopping;
            return (self.worker.take(), VecDeque::new());
        }
        self.phase = Phase::Stopped;
        (None, std::mem::take(&mut self.queue))
    }

    pub fn is_stopping(&self) -> bool {
        self.phase == Phase::Stopping
    }

    pub fn mark_stopped(&mut self) {
        self.phase = Phase::Stopped;
    }

    pub fn is_stopped(&self) -> bool {
        self.phase == Phase::Stopped
    }
}
