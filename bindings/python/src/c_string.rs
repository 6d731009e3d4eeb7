//! The strings that the library returns.

use std::ffi::{CStr, c_char};

/// Copies a string that the library owns.
///
/// # Safety
/// `string` is NULL or NUL-terminated.
pub unsafe fn copy_c_string(string: *const c_char) -> Option<String> {
    // SAFETY: the caller's contract.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned())
}
