//! Tells ThreadSanitizer about synchronization that it cannot see, because the library is not
//! instrumented. In a program without that sanitizer, these functions do nothing.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    sync::atomic::{AtomicPtr, Ordering},
};

/// The sanitizer's `__tsan_release` and `__tsan_acquire`, or NULL.
static RELEASE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static ACQUIRE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// Looks up the sanitizer's functions. Call it before starting the thread that runs callbacks.
pub fn resolve_functions() {
    let resolve = |function: &AtomicPtr<c_void>, name: &CStr| {
        // SAFETY: `name` is a string. `dlerror` clears the error that a missing symbol leaves.
        unsafe {
            function.store(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()), Ordering::Relaxed);
            libc::dlerror();
        }
    };
    resolve(&RELEASE, c"__tsan_release");
    resolve(&ACQUIRE, c"__tsan_acquire");
}

/// Orders this thread's earlier accesses before every later [`annotate_acquire`].
#[inline]
pub fn annotate_release() {
    call_function(&RELEASE);
}

/// Orders this thread's later accesses after every earlier [`annotate_release`].
#[inline]
pub fn annotate_acquire() {
    call_function(&ACQUIRE);
}

#[inline]
fn call_function(function: &AtomicPtr<c_void>) {
    // SAFETY: both functions have this type, and use their argument only to identify a lock.
    unsafe {
        let function: Option<unsafe extern "C" fn(*const c_void)> =
            std::mem::transmute(function.load(Ordering::Relaxed));
        if let Some(function) = function {
            function((&raw const RELEASE).cast());
        }
    }
}
