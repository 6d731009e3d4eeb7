//! The result of a call in flight.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use parking_lot::Mutex;
use wireup_protocol::client::{ClientRequest, RequestId, Response};
use wireup_types::Status;

use crate::{
    error::Result,
    runtime::{Runtime, State},
};

/// A call in flight. [`wait`](Self::wait) for it, give it a [callback](Self::then), or await it on
/// any executor. If it is dropped, the call continues and its result is discarded.
#[must_use = "the result tells whether the call succeeded"]
pub struct Pending<T> {
    runtime: Runtime,
    slot: Arc<Mutex<Slot<T>>>,
}

/// Delivers the result of a [`Pending`].
pub(crate) struct Promise<T>(Arc<Mutex<Slot<T>>>);

enum Slot<T> {
    Empty,
    Ready(Result<T>),
    Callback(Box<dyn FnOnce(Result<T>) + Send>),
    Waker(Waker),
}

impl<T> Slot<T> {
    fn take_result(&mut self) -> Option<Result<T>> {
        match std::mem::replace(self, Self::Empty) {
            Self::Ready(result) => Some(result),
            other => {
                *self = other;
                None
            }
        }
    }
}

impl<T: Send + 'static> Promise<T> {
    pub fn complete(self, runtime: &Runtime, state: &mut State, result: Result<T>) {
        let mut slot = self.0.lock();
        match std::mem::replace(&mut *slot, Slot::Empty) {
            Slot::Callback(callback) => runtime.enqueue_completion(state, move || callback(result)),
            Slot::Waker(waker) => {
                *slot = Slot::Ready(result);
                runtime.enqueue_completion(state, || waker.wake());
            }
            _ => *slot = Slot::Ready(result),
        }
    }
}

impl<T: Send + 'static> Pending<T> {
    pub(crate) fn new(runtime: &Runtime) -> (Self, Promise<T>) {
        let slot = Arc::new(Mutex::new(Slot::Empty));
        (Self { runtime: runtime.clone(), slot: slot.clone() }, Promise(slot))
    }

    pub(crate) fn ready(runtime: &Runtime, result: Result<T>) -> Self {
        Self { runtime: runtime.clone(), slot: Arc::new(Mutex::new(Slot::Ready(result))) }
    }

    /// Sends the request that `build` returns. `convert` turns its response into the call's result,
    /// with the state locked.
    pub(crate) fn from_request(
        runtime: &Runtime,
        state: &mut State,
        build: impl FnOnce(RequestId) -> ClientRequest,
        convert: impl FnOnce(&Runtime, Response) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        state.check_open()?;
        let (pending, promise) = Self::new(runtime);
        let continuation =
            move |runtime: &Runtime, state: &mut State, response: Result<Response>| {
                promise.complete(
                    runtime,
                    state,
                    response.and_then(|response| convert(runtime, response)),
                );
            };
        runtime.send_request(state, build, Box::new(continuation));
        Ok(pending)
    }

    /// Blocks this thread until the call completes. It spins, then yields, then sleeps.
    ///
    /// In a callback or event handler this delays all other callbacks and handlers. Other members of
    /// a collective may be waiting for those, so check [`Client::may_block`](crate::Client::may_block)
    /// before starting a collective there.
    pub fn wait(self) -> Result<T> {
        self.block_until(None).expect("only a deadline ends a wait without a result")
    }

    /// Like [`wait`](Self::wait), but returns `Err(self)` at `deadline`. The call then continues.
    pub fn wait_until(self, deadline: Instant) -> std::result::Result<Result<T>, Self> {
        self.block_until(Some(deadline)).ok_or(self)
    }

    #[inline]
    fn block_until(&self, deadline: Option<Instant>) -> Option<Result<T>> {
        let result = self.runtime.block_on(deadline, || self.slot.lock().take_result());
        // A call can wait for callbacks, as the deregistration of a handler does.
        wireup_sys::thread_sanitizer::annotate_acquire();
        result
    }

    /// Runs `callback` once on the progress thread, with the result. If that thread cannot be
    /// started, the calling thread waits for the result and runs `callback` itself.
    pub fn then(self, callback: impl FnOnce(Result<T>) + Send + 'static) {
        let mut state = self.runtime.lock();
        let mut slot = self.slot.lock();
        if let Some(result) = slot.take_result() {
            drop((slot, state));
            self.runtime.enqueue_or_run(move || callback(result));
        } else if self.runtime.ensure_progress_thread(&mut state)
            == Err(Status::ERR_OUT_OF_RESOURCE)
        {
            drop((slot, state));
            callback(self.wait());
        } else {
            *slot = Slot::Callback(Box::new(callback));
            self.runtime.add_awaited_call(&mut state);
        }
    }
}

impl<T: Send + 'static> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let mut state = self.runtime.lock();
        self.runtime.poll(&mut state);
        let mut slot = self.slot.lock();
        if let Some(result) = slot.take_result() {
            return Poll::Ready(result);
        }
        if let Err(status) = self.runtime.ensure_progress_thread(&mut state) {
            return Poll::Ready(Err(status));
        }
        if let Slot::Empty = std::mem::replace(&mut *slot, Slot::Waker(context.waker().clone())) {
            self.runtime.add_awaited_call(&mut state);
        }
        Poll::Pending
    }
}

#[test]
fn wait_until_returns_at_its_deadline_while_the_state_is_locked() {
    let runtime = Runtime::new(crate::connection::Connection::open_singleton().unwrap(), false);
    let (pending, _promise) = Pending::<()>::new(&runtime);
    // A thread that waits for space in the pipe holds the lock like this.
    let state = runtime.lock();
    let result = pending.wait_until(Instant::now() + std::time::Duration::from_millis(10));
    drop(state);
    assert!(result.is_err());
}
