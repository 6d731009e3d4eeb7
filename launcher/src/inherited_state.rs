//! Resets the process state that survives `execve`, so that a job does not depend on its caller.
#![allow(unsafe_code, reason = "std has no safe calls for signal state or the environment")]

use std::{
    env,
    ffi::{OsString, c_int},
    mem::MaybeUninit,
    os::unix::ffi::{OsStrExt, OsStringExt},
    ptr,
};

use wireup_sys::rank_environment::{DEFAULTS_VARIABLE, is_job_assignment};

use crate::environment::{PRELOAD_VARIABLE, get_user_preload};

/// Unblocks every signal, and restores the default action of each ignored signal except these:
///
/// - SIGHUP, which `nohup` ignores;
/// - SIGPIPE, which Rust ignores in this process and restores in its children;
/// - SIGXFSZ, whose action belongs to the inherited `ulimit -f`.
///
/// Call it before starting a thread, which would keep the previous mask.
pub fn reset_signals() {
    let preserved = [libc::SIGHUP, libc::SIGPIPE, libc::SIGXFSZ];
    if is_ignored(libc::SIGALRM) {
        // SAFETY: this only cancels a timer, whose signal the caller did not mean to have an effect.
        unsafe { libc::alarm(0) };
    }
    discard_pending_signals();
    (1..=libc::SIGRTMAX()).filter(|number| !preserved.contains(number)).for_each(stop_ignoring);
    let mut empty_set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set.
    unsafe {
        libc::sigemptyset(empty_set.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, empty_set.as_ptr(), ptr::null_mut());
    }
}

/// A signal that was blocked in the caller was meant for the caller, unless it requests termination.
fn discard_pending_signals() {
    let mut pending = MaybeUninit::uninit();
    // SAFETY: `sigpending` initializes the set. Ignoring a signal discards it, and runs no code.
    unsafe {
        libc::sigpending(pending.as_mut_ptr());
        for number in 1..=libc::SIGRTMAX() {
            if libc::sigismember(pending.as_ptr(), number) == 1
                && ![libc::SIGHUP, libc::SIGINT, libc::SIGTERM].contains(&number)
            {
                libc::signal(number, libc::signal(number, libc::SIG_IGN));
            }
        }
    }
}

/// Restores the default action of signal `number`, if it is ignored.
pub fn stop_ignoring(number: c_int) {
    if is_ignored(number) {
        // SAFETY: the default action runs no code in this process.
        unsafe { libc::signal(number, libc::SIG_DFL) };
    }
}

/// Returns whether signal `number` is ignored.
pub fn is_ignored(number: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with a null new action the call only fills `action`, for which zeroes are valid too.
    unsafe {
        libc::sigaction(number, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// If this process runs inside a rank, removes that rank's variables, and keeps its PMI socket from
/// this process's children. Call it before starting a thread.
pub fn leave_enclosing_job() {
    // A script may have reused the descriptor's number for a file that the ranks need.
    if let Some(descriptor) = env::var("PMI_FD").ok().and_then(|text| text.parse::<c_int>().ok())
        && std::fs::read_link(format!("/proc/self/fd/{descriptor}"))
            .is_ok_and(|target| target.as_os_str().as_bytes().starts_with(b"socket:"))
    {
        // SAFETY: the call changes only a flag of the descriptor.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    let defaults = env::var_os(DEFAULTS_VARIABLE).map(OsString::into_vec).unwrap_or_default();
    for (name, value) in env::vars_os() {
        let assignment = [name.as_bytes(), b"=", value.as_bytes()].concat();
        let user_value = if name == PRELOAD_VARIABLE {
            get_user_preload(&value)
        } else if is_job_assignment(&assignment, &defaults) {
            None
        } else {
            continue;
        };
        // SAFETY: the process has one thread.
        unsafe {
            match user_value {
                Some(value) => env::set_var(name, value),
                None => env::remove_var(name),
            }
        }
    }
}
