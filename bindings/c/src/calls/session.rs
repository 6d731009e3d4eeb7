//! The process's single client, which lives from the first `PMIx_Init` to the last `PMIx_Finalize`.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;
use wireup_client::{Client, ConnectError, ForkHandler, Info, Status};
use wireup_sys::print_diagnostic;
use wireup_types::alloc_check;

use super::data;
use crate::boundary::{Out, Str, guard, guard_teardown};
use crate::types::{CInfo, CProc, read_infos, read_procs};
use crate::{Result, reserve};

/// Locked only to be cloned or replaced.
static CLIENT: Mutex<Option<Client>> = Mutex::new(None);

/// Incremented each time `CLIENT` is replaced.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// The number of `PMIx_Init` calls without a matching `PMIx_Finalize`. Locked while the client
/// starts or stops, because `CLIENT` must then stay readable for pending callbacks.
static REFERENCES: Mutex<usize> = Mutex::new(0);

/// A copy of `REFERENCES` for readers that must not wait for its lock.
static REFERENCE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The number of references taken with [`wireup_abi::UNLISTED`].
static UNLISTED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Whether this process was forked from one that had a client. The client segment belongs to the
/// parent, the progress thread does not exist, and any lock may stay locked, so no state here may
/// be used.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

static FORK_HANDLER: ForkHandler = ForkHandler::new({
    extern "C" fn mark_forked() {
        if REFERENCE_COUNT.load(Ordering::Relaxed) > 0
            || REFERENCES.is_locked()
            || CLIENT.is_locked()
        {
            IS_FORKED.store(true, Ordering::Relaxed);
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
    }
    mark_forked
});

fn is_unlisted(info: &[Info]) -> bool {
    Info::find(info, wireup_abi::UNLISTED).is_some()
}

thread_local! {
    /// This thread's clone of `CLIENT`. Taking a lock would be a sixth of the time of a `PMIx_Get`.
    static CACHED_CLIENT: Cell<Option<Client>> = const { Cell::new(None) };
    /// The generation of `CACHED_CLIENT`, or 0 if it was never set. Unlike `CACHED_CLIENT`, its
    /// first access does not allocate.
    static CACHED_GENERATION: Cell<u64> = const { Cell::new(0) };
}

/// Runs `call` with the client, or returns `ERR_INIT`.
#[inline]
pub fn with_client<T>(call: impl FnOnce(&Client) -> Result<T>) -> Result<T> {
    let generation = GENERATION.load(Ordering::Acquire);
    // `atexit` handlers may call PMIx after thread-local storage has been destroyed.
    let is_current = generation != 0 && CACHED_GENERATION.get() == generation;
    let client = match is_current.then(|| CACHED_CLIENT.try_with(Cell::take)) {
        Some(Ok(Some(client))) => client,
        _ => get_client().inspect(|_| reserve::ensure_libc_headroom())?,
    };
    let result = call(&client);
    CACHED_GENERATION.set(generation);
    let _tls_destroyed = CACHED_CLIENT.try_with(|cache| cache.set(Some(client)));
    result
}

/// Returns a clone of the client. It takes a lock, so hot paths use [`with_client`].
pub fn get_client() -> Result<Client> {
    // The fork handler is installed by the first `PMIx_Init`. Until then a lock is not safe to
    // take.
    if GENERATION.load(Ordering::Acquire) == 0 || IS_FORKED.load(Ordering::Relaxed) {
        return Err(Status::ERR_INIT);
    }
    CLIENT.lock().clone().ok_or(Status::ERR_INIT)
}

/// Runs `task` on the progress thread, or on this thread if there is no client.
pub fn defer_or_run(task: impl FnOnce() + Send + 'static) {
    match get_client() {
        Ok(client) => client.defer(task),
        Err(_) => task(),
    }
}

fn replace_client(client: Option<Client>) {
    *CLIENT.lock() = client;
    GENERATION.fetch_add(1, Ordering::Release);
    if CACHED_GENERATION.get() != 0 {
        let _tls_destroyed = CACHED_CLIENT.try_with(Cell::take);
    }
}

/// Fails unless this thread may acquire or release a reference.
pub fn check_init_allowed() -> Result {
    if IS_FORKED.load(Ordering::Relaxed) {
        return Err(Status::ERR_INIT);
    }
    // A callback must not wait for the lock, whose holder may be waiting for callbacks to end.
    get_client().map_or(Ok(()), |client| client.may_block())
}

/// Acquires a reference. The status is `ERR_UNREACH` if this started a singleton.
fn acquire_reference(start: fn() -> Result<(Client, Status)>) -> Result<(Client, Status)> {
    check_init_allowed()?;
    FORK_HANDLER.install();
    let mut references = REFERENCES.lock();
    let (client, status) =
        get_client().map(|client| (client, Status::SUCCESS)).or_else(|_| start())?;
    replace_client(Some(client.clone()));
    *references += 1;
    REFERENCE_COUNT.store(*references, Ordering::Release);
    Ok((client, status))
}

/// Acquires a reference for a server or a tool. It runs as a singleton even if its environment
/// belongs to a job.
pub fn acquire_singleton() -> Result<Client> {
    let start = || Ok((Client::alone().map_err(|_| Status::ERR_INIT)?, Status::SUCCESS));
    let (client, _) = acquire_reference(start)?;
    client.prepare_callbacks().inspect_err(|_| _ = release_reference())?;
    Ok(client)
}

/// Acquires a reference for a tool that a launcher has started as a rank.
pub fn acquire_client() -> Result<Client> {
    acquire_reference(connect_client).map(|(client, _)| client)
}

fn connect_client() -> Result<(Client, Status)> {
    let started = match Client::connect_lazily() {
        Err(ConnectError::NoLauncher) => {
            Client::alone().map(|client| (client, Status::ERR_UNREACH)).map_err(ConnectError::Io)
        }
        connected => connected.map(|client| (client, Status::SUCCESS)),
    };
    // The diagnostic gives the remedy, which a status cannot. The status must not be `ERR_UNREACH`,
    // on which an MPI library would run each rank as a singleton.
    started.map_err(|error| {
        print_diagnostic(format_args!("PMIx_Init failed: {error}"));
        Status::ERR_INIT
    })
}

/// Releases a reference. Releasing the last one finalizes the client.
pub fn release_reference() -> Result {
    let mut references = REFERENCES.lock();
    *references = references.checked_sub(1).ok_or(Status::ERR_INIT)?;
    REFERENCE_COUNT.store(*references, Ordering::Release);
    if *references > 0 {
        return Ok(());
    }
    super::monitor::cancel_monitors();
    let result = get_client()?.finalize();
    replace_client(None);
    data::free_borrowed_values();
    result
}

/// Connects to the node's agent and writes your process name to `me`, unless that is NULL. Without
/// a launcher it starts a usable singleton and returns `PMIX_ERR_UNREACH`. Match each call with one
/// `PMIx_Finalize`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Init(me: Out<CProc>, info: *const CInfo, ninfo: usize) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let info = unsafe { read_infos(info, ninfo) }?;
        if IS_FORKED.load(Ordering::Relaxed) {
            print_diagnostic(
                "PMIx_Init failed: this process was forked from an initialized PMIx client; call exec first",
            );
        }
        let (client, status) = acquire_reference(connect_client)?;
        let name = client
            .embedded_barrier(&info)
            .and_then(|()| client.declare_model(&info))
            .and_then(|()| CProc::new(client.me()));
        me.set_optional(name.inspect_err(|_| _ = release_reference())?);
        UNLISTED_COUNT.fetch_add(is_unlisted(&info).into(), Ordering::AcqRel);
        status.into_result()
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Initialized() -> c_int {
    let unlisted = UNLISTED_COUNT.load(Ordering::Acquire);
    (get_client().is_ok() && (unlisted == 0 || REFERENCE_COUNT.load(Ordering::Acquire) > unlisted))
        .into()
}

/// Releases one reference, even if the fence of `PMIX_EMBED_BARRIER` fails. In a forked child it
/// does nothing and succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Finalize(info: *const CInfo, ninfo: usize) -> Status {
    guard_teardown(|| {
        if IS_FORKED.load(Ordering::Relaxed) {
            // The child holds no reference, and may only be running its parent's `atexit` handlers.
            return Ok(());
        }
        let client = get_client()?;
        client.may_block()?;
        // SAFETY: the caller's contract.
        let info = unsafe { read_infos(info, ninfo) }?;
        let result = client.embedded_barrier(&info).and(release_reference());
        let decrement = |count: usize| count.checked_sub(is_unlisted(&info).into());
        let _already_zero =
            UNLISTED_COUNT.try_update(Ordering::AcqRel, Ordering::Acquire, decrement);
        result
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Abort(
    status: c_int,
    message: Str,
    procs: *const CProc,
    nprocs: usize,
) -> Status {
    guard_teardown(|| {
        let client = get_client()?;
        // SAFETY: the caller's contract.
        let procs = unsafe { read_procs(procs, nprocs, client.me()) }?;
        let mut message = message.bytes().unwrap_or_default();
        // If there is no memory to copy the message, truncate it: the abort must still happen.
        while alloc_check::check_available(8 * message.len()).is_err() {
            message = &message[..message.len() / 2];
        }
        client.abort(status, &String::from_utf8_lossy(message), &procs)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Get_version() -> *const c_char {
    concat!("wireup ", env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Does nothing. The progress thread runs whenever it has work.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Progress() {}

/// Runs the pending callbacks and stops the library's only progress thread. The directives are
/// ignored.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Progress_thread_stop(_info: *const CInfo, _ninfo: usize) {
    guard_teardown(|| get_client()?.stop_callbacks());
}
