//! Threads for calls into the resource manager that may block, because they send to another node.
//!
//! If that node has exited, Slurm retries for 30 seconds before it returns. Each such call has its
//! own thread, so that it delays neither an abort nor the calls for other nodes.

use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

static THREADS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

/// If the thread cannot be created, `call` is dropped, and the nodes that wait for it time out.
pub fn spawn_thread(call: impl FnOnce() + Send + 'static) {
    let thread = thread::Builder::new().name("startup barrier".into()).spawn(call);
    THREADS.lock().extend(thread);
}

/// Waits for all the threads. This must happen before the resource manager frees what they use.
pub fn join_threads() {
    let threads = std::mem::take(&mut *THREADS.lock());
    threads.into_iter().for_each(|thread| _ = thread.join());
}
