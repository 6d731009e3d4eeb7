//! Blocking and non-blocking calls.
//!
//! Both use the library's `_nb` form, because its blocking form cannot be interrupted to handle a
//! signal. For a blocking call, the library waits inside the `_nb` function until the next signal
//! check is due, so only a slow call receives its result from the progress thread.

use std::{
    cell::Cell,
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::Duration,
};

use parking_lot::RecursiveRwLock;
use pyo3::{prelude::*, types::PyTuple};
use wireup_types::Status;

use crate::{
    Object,
    arguments::Callable,
    library::pmix,
    results::{CallResult, Callback, CallbackData},
};

/// How often a blocking call lets Python handle its signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// Starts a call with the given callback and `cbdata`. If it returns success, the callback runs
/// exactly once.
pub trait StartCall<A: CallResult>: FnOnce(Option<Callback<A>>, CallbackData<A>) -> Status {}

impl<A: CallResult, F: FnOnce(Option<Callback<A>>, CallbackData<A>) -> Status> StartCall<A> for F {}

/// Runs `work`, which must use no Python object, with the GIL released.
pub fn run_detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> T) -> T {
    struct SameThread<F>(F);
    // SAFETY: `detach` runs the closure on this thread. It requires `Send` only to exclude Python
    // objects, which also excludes raw pointers.
    unsafe impl<F> Send for SameThread<F> {}

    let work = SameThread(work);
    py.detach(move || { work }.0())
}

/// Starts a call. `on_result` receives its result, unless this returns an error.
pub fn start_call<A: CallResult>(
    start: impl StartCall<A>,
    on_result: impl FnOnce(Status, A) + Send + 'static,
) -> Status {
    let cbdata = CallbackData::new(on_result);
    let status = start(Some(A::CALLBACK), cbdata);
    if status != Status::SUCCESS {
        // SAFETY: a call that failed to start never calls back.
        unsafe { cbdata.discard() };
    }
    status
}

/// Sets how long this thread's `_nb` calls wait for their results.
fn set_inline_wait(timeout: Duration) {
    // SAFETY: the function accepts any value.
    unsafe { (pmix().wireup_set_inline_wait)(timeout.as_millis() as u32) }
}

/// Starts a call and waits for it. If a signal handler raises an exception, the call continues and
/// its result is discarded.
pub fn wait_for_call<A: CallResult>(
    py: Python<'_>,
    start: impl StartCall<A>,
) -> PyResult<(Status, A)> {
    wait_with_inline_timeout(py, start, SIGNAL_INTERVAL)
}

/// Like [`wait_for_call`], but returns only after the queued callbacks and event handlers have run.
pub fn wait_after_queued_callbacks<A: CallResult>(
    py: Python<'_>,
    start: impl StartCall<A>,
) -> PyResult<(Status, A)> {
    wait_with_inline_timeout(py, start, Duration::ZERO)
}

fn wait_with_inline_timeout<A: CallResult>(
    py: Python<'_>,
    start: impl StartCall<A>,
    timeout: Duration,
) -> PyResult<(Status, A)> {
    if is_in_callback() {
        // This is the thread that would deliver the result. Only the library knows which calls can
        // complete without it, and those block when they are given no callback.
        let status = match A::CALLBACK_IS_OPTIONAL {
            true => run_detached(py, || start(None, CallbackData::NONE)),
            false => Status::ERR_WOULD_BLOCK,
        };
        return Ok((status, A::default()));
    }
    let (sender, receiver) = mpsc::sync_channel(1);
    let mut result = run_detached(py, || {
        set_inline_wait(timeout);
        let status = start_call(start, move |status, result| _ = sender.send((status, result)));
        set_inline_wait(Duration::ZERO);
        match status {
            Status::SUCCESS => receiver.try_recv().ok(),
            _ => Some((status, A::default())),
        }
    });
    loop {
        if let Some(result) = result {
            return Ok(result);
        }
        py.check_signals()?;
        result = run_detached(py, || match receiver.recv_timeout(SIGNAL_INTERVAL) {
            Err(mpsc::RecvTimeoutError::Timeout) => None,
            received => Some(received.unwrap_or((Status::ERROR, A::default()))),
        });
    }
}

/// Builds what a blocking method returns: the status, paired with the result if the call has one.
pub fn build_return_value<A: CallResult>(
    py: Python<'_>,
    (status, result): (Status, A),
) -> PyResult<Object<'_>> {
    match result.into_python(py)?.into_iter().next() {
        Some(result) => Ok((status.0, result).into_pyobject(py)?.into_any()),
        None => Ok(status.0.into_pyobject(py)?.into_any()),
    }
}

/// Starts a call whose result is passed to `function`.
pub fn start_with_callback<A: CallResult>(
    py: Python<'_>,
    start: impl StartCall<A>,
    function: Callable,
    data: Option<Py<PyAny>>,
) -> i32 {
    run_detached(py, || start_call(start, wrap_callback(function, data))).0
}

/// Returns a handler that calls `function` with the status, the results and `data`.
pub fn wrap_callback<A: CallResult>(
    function: Callable,
    data: Option<Py<PyAny>>,
) -> impl FnOnce(Status, A) + Send {
    move |status, result| {
        invoke_callback(&function, |py, function| {
            let mut arguments = result.into_python(py)?;
            arguments.insert(0, status.0.into_pyobject(py)?.into_any());
            arguments.push(data.into_pyobject(py)?);
            function.call1(PyTuple::new(py, arguments)?).map(drop)
        });
    }
}

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller is a callback or an event handler.
pub fn is_in_callback() -> bool {
    IN_CALLBACK.get()
}

static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// Each running callback holds a read lock.
static RUNNING_CALLBACKS: RecursiveRwLock<()> = RecursiveRwLock::new(());

/// Runs a user's callback, unless Python is exiting. An exception has no caller to propagate to, so
/// it is passed to `sys.unraisablehook`, which prints it.
pub fn invoke_callback<T>(
    function: &Callable,
    call: impl for<'py> FnOnce(Python<'py>, &Object<'py>) -> PyResult<T>,
) -> Option<T> {
    let _running = RUNNING_CALLBACKS.read();
    if IS_EXITING.load(Ordering::SeqCst) {
        return None;
    }
    let outer = IN_CALLBACK.replace(true);
    let result = Python::try_attach(|py| {
        let function = function.0.bind(py);
        call(py, function).map_err(|error| error.write_unraisable(py, Some(function))).ok()
    });
    IN_CALLBACK.set(outer);
    result.flatten()
}

/// Prevents further callbacks. Python suspends a thread that acquires the GIL during interpreter
/// shutdown, and an MPI library that finalizes later would wait for the progress thread forever.
#[pyfunction]
pub fn stop_callbacks(py: Python<'_>) {
    /// Long enough for a callback that is about to return; avoids a hang if one never does.
    const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
    IS_EXITING.store(true, Ordering::SeqCst);
    py.detach(|| drop(RUNNING_CALLBACKS.try_write_for(EXIT_TIMEOUT)));
}
