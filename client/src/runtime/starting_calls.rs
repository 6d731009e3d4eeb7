//! The timeouts of the calls that have begun, but whose requests are not yet in the pipe.
//!
//! A thread that waits for space in the pipe holds the state's lock, so it alone can notice that a
//! stalled agent blocks such a call.

use std::time::Duration;

use parking_lot::Mutex;

#[derive(Default)]
pub struct StartingCalls {
    timeouts: Mutex<Vec<Duration>>,
}

/// Removes one call from [`StartingCalls`] when it is dropped.
pub struct StartingCall<'a> {
    calls: &'a StartingCalls,
    timeout: Duration,
}

impl StartingCalls {
    /// Records a call that has a `timeout`. Call this before locking the state, and keep the result
    /// until the request has been sent.
    #[inline]
    #[must_use]
    pub fn add_call(&self, timeout: Option<Duration>) -> Option<StartingCall<'_>> {
        let timeout = timeout?;
        self.timeouts.lock().push(timeout);
        Some(StartingCall { calls: self, timeout })
    }

    pub fn find_min_timeout(&self) -> Option<Duration> {
        self.timeouts.lock().iter().copied().min()
    }
}

impl Drop for StartingCall<'_> {
    fn drop(&mut self) {
        let mut timeouts = self.calls.timeouts.lock();
        let index = timeouts.iter().position(|&timeout| timeout == self.timeout);
        timeouts.swap_remove(index.expect("each starting call has added its timeout"));
    }
}
