//! What the library does when it is loaded. `LD_PRELOAD` reaches every descendant of a rank, so
//! the library must not disturb a program that does not use it.

mod bundled_pmix;
mod defaults;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod foreign_launcher;

use std::{env, ffi::c_char, os::unix::ffi::OsStrExt};

use wireup_sys::rank_environment::DEFAULTS_VARIABLE;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = prepare_rank;

extern "C" fn prepare_rank() {
    // Only `wireup run` sets the variable.
    if let Some(defaults) = env::var_os(DEFAULTS_VARIABLE) {
        defaults::restore_defaults(defaults.as_bytes());
        bundled_pmix::report_bundled_pmix();
    }
}

/// AddressSanitizer refuses to start if a library precedes its runtime, because that library could
/// replace the functions that it intercepts. This library replaces none.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// ThreadSanitizer sees this library's calls of `memcpy` and `free` but not its locks, so it would
/// report each access to the library's own state as a race.
#[unsafe(no_mangle)]
extern "C" fn __tsan_default_suppressions() -> *const c_char {
    c"called_from_lib:libpmix.so\n".as_ptr()
}
