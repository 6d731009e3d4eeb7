//! Tells the agent that a thread is blocked in a call, for [deadlock detection](wireup_protocol::deadlock).

use std::time::{Duration, Instant};

use wireup_protocol::client::ClientRequest;
use wireup_sys::count_threads;

use super::shared::Runtime;

/// Slightly less than the longest sleep of a waiting thread, so that each such sleep ends in a report.
const REPORT_INTERVAL: Duration = Duration::from_millis(900);

/// One wait of one thread. The state must be unlocked when this is dropped.
pub(super) struct BlockedThread<'a> {
    runtime: &'a Runtime,
    last_report: Option<Instant>,
}

impl<'a> BlockedThread<'a> {
    #[inline]
    pub fn new(runtime: &'a Runtime) -> Self {
        Self { runtime, last_report: None }
    }

    /// Called after each sleep but the first. A sleep can end early, so the first call only starts
    /// the interval.
    #[cold]
    pub fn send_report(&mut self) {
        let now = Instant::now();
        let mut state = self.runtime.lock();
        let Some(last_report) = &mut self.last_report else {
            self.last_report = Some(now);
            state.blocked_thread_count += 1;
            return;
        };
        if now - *last_report >= REPORT_INTERVAL {
            *last_report = now;
            let idle_count = state.blocked_thread_count + u64::from(state.tasks.has_idle_worker());
            let has_other_threads = count_threads().is_none_or(|count| count > idle_count);
            // Sending fails only if the agent is lost, which ends the wait.
            let _ = self
                .runtime
                .send_message(&mut state, &ClientRequest::Blocked { has_other_threads });
        }
    }
}

impl Runtime {
    /// Reports a rank that has waited for a callback since `last_report`. The thread that waits may
    /// be polling or computing, so it counts as one that could end the wait.
    pub(super) fn report_awaited_callback(&self, last_report: &mut Option<Instant>) {
        let (now, mut state) = (Instant::now(), self.lock());
        if !state.tasks.has_awaited_calls() || state.blocked_thread_count > 0 {
            *last_report = None;
        } else if now - *last_report.get_or_insert(now) >= REPORT_INTERVAL {
            *last_report = Some(now);
            // Sending fails only if the agent is lost, which ends the wait.
            let _ =
                self.send_message(&mut state, &ClientRequest::Blocked { has_other_threads: true });
        }
    }
}

impl Drop for BlockedThread<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.last_report.is_some() {
            self.runtime.lock().blocked_thread_count -= 1;
        }
    }
}
