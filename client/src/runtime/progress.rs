//! The progress thread. It runs callbacks and event handlers; blocking calls never pass through it.

use std::{
    cell::Cell,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc,
    thread::{self, JoinHandle},
};

use nix::sys::signal::{SigSet, SigmaskHow};
use parking_lot::MutexGuard;
use wireup_shm::SpinWait;
use wireup_sys::{print_diagnostic, thread_sanitizer};
use wireup_types::Status;

use super::{
    poll::CALLER_CHANNELS,
    shared::{Runtime, State},
};
use crate::{connection::LIVENESS_CHECK_INTERVAL, error::Result};

const STACK_BYTES: usize = 8 << 20;

thread_local! {
    static IS_PROGRESS_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub fn is_progress_thread() -> bool {
    IS_PROGRESS_THREAD.get()
}

/// Starts the thread with every signal blocked, so that it receives none meant for the program.
fn spawn_thread(runtime: Runtime) -> io::Result<JoinHandle<()>> {
    thread_sanitizer::resolve_functions();
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread =
        thread::Builder::new().name("wireup".into()).stack_size(STACK_BYTES).spawn(move || {
            IS_PROGRESS_THREAD.set(true);
            runtime.run_progress_loop();
        });
    mask.thread_set_mask()?;
    thread
}

impl Runtime {
    /// Starts the progress thread, unless it runs or has been stopped.
    pub fn start_progress_thread(&self, state: &mut State) -> io::Result<()> {
        // Every call that passes a callback or a handler gets here.
        thread_sanitizer::annotate_release();
        if state.tasks.needs_worker() {
            state.tasks.set_worker(spawn_thread(self.clone())?);
        }
        Ok(())
    }

    /// Fails unless the progress thread runs or can be started.
    pub fn ensure_progress_thread(&self, state: &mut State) -> Result<()> {
        state.tasks.check_running()?;
        self.start_progress_thread(state).map_err(|error| {
            print_diagnostic(format_args!(
                "cannot start the thread that runs callbacks: {error}; \
                 see `ulimit -u` and `ulimit -v`"
            ));
            Status::ERR_OUT_OF_RESOURCE
        })
    }

    /// Queues `task` for the progress thread. If there can be no such thread, runs `task` now, unless
    /// callbacks are disabled.
    pub fn enqueue_or_run(&self, task: impl FnOnce() + Send + 'static) {
        let mut state = self.lock();
        if state.tasks.is_stopping() || self.ensure_progress_thread(&mut state).is_ok() {
            return self.enqueue(&mut state, task);
        }
        let is_disabled = state.tasks.is_disabled();
        drop(state);
        if !is_disabled {
            task();
        }
    }

    /// Waits until the progress thread has run every task that is due.
    pub fn flush_tasks(&self) {
        let (sender, receiver) = mpsc::channel::<()>();
        let mut state = self.lock();
        self.poll(&mut state);
        if !state.tasks.has_worker() {
            return;
        }
        self.enqueue(&mut state, move || drop(sender));
        drop(state);
        // `recv` returns an error when the task has dropped the sender.
        let _ = receiver.recv();
        thread_sanitizer::annotate_acquire();
    }

    /// Runs the tasks that are due, stops the progress thread, and drops all later callbacks.
    pub fn disable_callbacks(&self) -> Result<()> {
        if !is_progress_thread() {
            self.flush_tasks();
        }
        let mut state = self.lock();
        state.tasks.disable();
        self.stop_progress_thread(state)
    }

    /// Makes the progress thread exit once its queue is empty, and joins it.
    pub fn stop_progress_thread(&self, mut state: MutexGuard<'_, State>) -> Result<()> {
        // Dropping a task may lock the state, so the discarded tasks outlive the guard.
        let (thread, _discarded_tasks) = state.tasks.request_stop();
        drop(state);
        self.segments().wake_progress_thread();
        let thread = thread.filter(|_| !is_progress_thread());
        thread.map_or(Ok(()), JoinHandle::join).map_err(|_| Status::ERROR)
    }

    fn run_progress_loop(&self) {
        let mut spin_wait: Option<SpinWait> = None;
        let mut last_report = None;
        loop {
            let mut state = self.lock();
            self.poll(&mut state);
            if let Some(task) = state.tasks.pop_front() {
                drop(state);
                thread_sanitizer::annotate_acquire();
                // The panic hook has printed the panic, and other callbacks must still run.
                let _ = catch_unwind(AssertUnwindSafe(task));
                thread_sanitizer::annotate_release();
                last_report = None;
                if self.connection.is_inherited() {
                    // The task forked and this is the child, which must not use the parent's segments.
                    return;
                }
                spin_wait = spin_wait.map(|_| SpinWait::new(false));
                continue;
            }
            if state.tasks.is_stopping() {
                return state.tasks.mark_stopped();
            }
            let has_awaited_calls = state.tasks.has_awaited_calls();
            drop(state);
            // Yielding continues after a callback has run, because callers often start their next
            // call from it.
            if has_awaited_calls && spin_wait.is_none() {
                spin_wait = Some(SpinWait::new(false));
            }
            if !spin_wait.as_mut().is_some_and(SpinWait::pause) {
                spin_wait = None;
                self.sleep_while_idle();
                self.report_awaited_callback(&mut last_report);
            }
        }
    }

    fn sleep_while_idle(&self) {
        let channel = CALLER_CHANNELS + self.client_index % CALLER_CHANNELS;
        let waiter = self.segments().node().event_count.prepare_wait(channel);
        waiter.register(&self.segments().flags().event_waiters);
        let mut state = self.lock();
        // Even an idle thread polls periodically, to complete the calls that no thread waits for.
        let max_sleep = match state.tasks.has_awaited_calls() {
            true => self.register_waiter(&mut state, &waiter),
            false => LIVENESS_CHECK_INTERVAL,
        };
        let has_work =
            self.poll(&mut state) || !state.tasks.is_empty() || state.tasks.is_stopping();
        drop(state);
        if !has_work {
            waiter.sleep(max_sleep);
            self.check_agent_liveness(None);
        }
    }
}
