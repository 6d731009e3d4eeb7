//! Lets an `_nb` call complete on the calling thread.
//!
//! The Python module implements its blocking calls with the `_nb` forms, because a blocking form
//! cannot be interrupted to handle a signal. A hand-off from the progress thread would take longer
//! than most calls do.

use std::cell::Cell;
use std::time::{Duration, Instant};

use wireup_client::{Client, Pending};

use super::with_client;
use crate::Result;

thread_local! {
    static INLINE_WAIT: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Makes this thread's later `_nb` calls wait up to `milliseconds` for their result. A call that
/// completes in that time invokes its callback before it returns. 0, the default, disables the
/// wait.
#[unsafe(no_mangle)]
pub extern "C" fn wireup_set_inline_wait(milliseconds: u32) {
    INLINE_WAIT.set(Duration::from_millis(milliseconds.into()));
}

/// Starts a call whose result goes to a callback. Fails if the progress thread is needed and cannot
/// start.
#[inline]
pub fn start_nonblocking<T>(start: impl FnOnce(&Client) -> Result<T>) -> Result<T> {
    with_client(|client| {
        if INLINE_WAIT.get().is_zero() {
            client.prepare_callbacks()?;
        }
        start(client)
    })
}

/// Delivery of a call's result to a C callback.
pub trait DeliverResult<T> {
    /// Like [`Pending::then`], but first waits for this thread's inline wait time.
    fn deliver_result(self, callback: impl FnOnce(Result<T>) + Send + 'static);
}

impl<T: Send + 'static> DeliverResult<T> for Pending<T> {
    fn deliver_result(self, callback: impl FnOnce(Result<T>) + Send + 'static) {
        match INLINE_WAIT.get() {
            Duration::ZERO => self.then(callback),
            timeout => match self.wait_until(Instant::now() + timeout) {
                Ok(result) => callback(result),
                Err(pending) => pending.then(callback),
            },
        }
    }
}
