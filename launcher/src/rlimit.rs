//! Resource limits: raises the one on open files, and turns signals that the others cause into
//! errors.

use std::{ffi::c_int, io, os::fd::AsFd};

use rustix::process::{self, Resource, Rlimit};
use wireup_sys::OUT_OF_MEMORY_REMEDY;

/// Fails unless `count` more descriptors can be opened. Call it before code that would panic.
pub fn check_free_descriptors(count: usize) -> io::Result<()> {
    let stderr = io::stderr();
    let duplicates = (0..count).map(|_| stderr.as_fd().try_clone_to_owned());
    duplicates.collect::<io::Result<Vec<_>>>().map(drop)
}

/// Returns how many more descriptors can be opened, up to `max_count`.
pub fn count_free_descriptors(max_count: usize) -> usize {
    let stderr = io::stderr();
    let duplicates = (0..max_count).map_while(|_| stderr.as_fd().try_clone_to_owned().ok());
    Vec::from_iter(duplicates).len()
}

/// Raises the soft limit if fewer than twice `count` descriptors are free.
pub fn reserve_more_descriptors(count: usize) {
    if count_free_descriptors(2 * count) < 2 * count {
        raise_descriptor_limit();
    }
}

fn raise_descriptor_limit() {
    let limit = process::getrlimit(Resource::Nofile);
    // If the limit is still too low, the call that runs out reports it.
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Prepares the process for `count` descriptors in addition to its fixed ones. This is fastest
/// before any thread starts.
pub fn reserve_descriptors(count: usize) {
    const FIXED_DESCRIPTORS: usize = 32;
    let required = count + FIXED_DESCRIPTORS;
    // Ranks inherit the limit, so it is raised only if the user's value is too low.
    let limit = process::getrlimit(Resource::Nofile);
    let get_usable = |soft| soft - wireup_transport::max_unauthenticated_descriptors(soft);
    if limit.current.is_some_and(|soft| get_usable(soft) <= required as u64) {
        raise_descriptor_limit();
    }
    // Once threads share the descriptor table, the kernel takes many milliseconds to grow it.
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stdin(), required.try_into().unwrap_or(i32::MAX));
}

/// Handles two signals. An abort after a failed allocation, by Rust or the C library, becomes an
/// exit with status 1. A write beyond `ulimit -f` fails with `EFBIG`.
#[allow(unsafe_code)]
pub fn install_rlimit_handlers() {
    extern "C" fn handle_abort(_: c_int) {
        if io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM) {
            let parts = ["wireup: out of memory; ", OUT_OF_MEMORY_REMEDY, "\n"];
            let parts = parts.map(|part| io::IoSlice::new(part.as_bytes()));
            let _ = rustix::io::writev(io::stderr(), &parts);
            signal_hook::low_level::exit(1);
        }
        let _ = signal_hook::low_level::emulate_default_handler(libc::SIGABRT);
    }
    /// Ranks would inherit `SIG_IGN`, but do not inherit a handler.
    extern "C" fn do_nothing(_: c_int) {}

    // SAFETY: the handlers neither lock nor allocate.
    unsafe {
        libc::signal(libc::SIGABRT, handle_abort as *const () as libc::sighandler_t);
        let previous = libc::signal(libc::SIGXFSZ, do_nothing as *const () as libc::sighandler_t);
        if previous == libc::SIG_IGN {
            libc::signal(libc::SIGXFSZ, previous);
        }
    }
}
