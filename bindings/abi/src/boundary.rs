//! Safe types for the pointers that C passes, and guards that keep a panic from unwinding into C.
//!
//! The pointer types have no constructors: one exists only as an exported function's argument, so
//! the caller's contract makes its methods safe.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use wireup_types::{MAX_KEY_LEN, MAX_NAME_LEN, Status, alloc_check};

use crate::Result;

/// Runs the body of an exported function that cannot return a status. Returns `fallback` on an
/// error or a panic.
#[inline]
pub fn guard_or<T>(fallback: T, body: impl FnOnce() -> Result<T>) -> T {
    catch_panic(body).unwrap_or(fallback)
}

/// Runs `body`, and turns a panic into `PMIX_ERROR`.
#[inline]
pub fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Status::ERROR))
}

/// Returns the error of `result`, or `PMIX_SUCCESS`.
pub fn to_status<T>(result: &Result<T>) -> Status {
    result.as_ref().err().copied().unwrap_or(Status::SUCCESS)
}

/// Returns `ERR_BAD_PARAM` for a NULL or invalid argument.
pub fn require<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or(Status::ERR_BAD_PARAM)
}

/// No real array is longer. A larger count is a caller's bug, such as a negative number.
const fn max_item_count<T>() -> usize {
    if size_of::<T>() <= size_of::<u64>() { 1 << 47 } else { i32::MAX as usize }
}

/// Borrows a C array. `items` may be NULL if `count` is 0.
///
/// # Safety
/// `items` is NULL, or points to `count` items that outlive `'a`.
pub unsafe fn slice<'a, T>(items: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if items.is_null() || !items.is_aligned() || count > max_item_count::<T>() {
        return Err(Status::ERR_BAD_PARAM);
    }
    // SAFETY: the caller guarantees the memory; NULL, alignment and length are checked above.
    Ok(unsafe { std::slice::from_raw_parts(items, count) })
}

/// Reads a string of at most `max_len` bytes, which must be UTF-8.
///
/// # Safety
/// `text` is readable for `'a`, up to its NUL or for `max_len + 1` bytes.
#[inline]
pub unsafe fn read_bounded_str<'a>(text: *const c_char, max_len: usize) -> Result<&'a str> {
    // SAFETY: `strnlen` stops at the NUL or at the limit, whichever comes first.
    let bytes = unsafe { slice(text.cast::<u8>(), libc::strnlen(text, max_len + 1)) }?;
    if bytes.len() > max_len {
        return Err(Status::ERR_BAD_PARAM);
    }
    if bytes.is_ascii() {
        // SAFETY: ASCII is UTF-8. For a short key, this check takes half as long as the full one.
        return Ok(unsafe { str::from_utf8_unchecked(bytes) });
    }
    str::from_utf8(bytes).map_err(|_| Status::ERR_BAD_PARAM)
}

/// A `const char *` argument.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Str<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Str<'a> {
    /// The string, unless it is NULL.
    pub fn get(self) -> Option<&'a CStr> {
        // SAFETY: a string argument that is not NULL is terminated.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }

    /// The string, which must be UTF-8. Returns `ERR_NOMEM` unless there is enough memory to parse
    /// it.
    pub fn to_parsable_str(self) -> Result<&'a str> {
        let text = require(self.get().and_then(|text| text.to_str().ok()))?;
        alloc_check::check_available(32 * text.len()).map(|()| text)
    }

    /// The raw pointer.
    pub fn as_ptr(self) -> *const c_char {
        self.0
    }

    /// The string's bytes, unless it is NULL.
    pub fn bytes(self) -> Option<&'a [u8]> {
        self.get().map(CStr::to_bytes)
    }

    /// At most the first `max_len` bytes. NULL yields an empty slice.
    pub fn prefix(self, max_len: usize) -> &'a [u8] {
        if self.0.is_null() {
            return &[];
        }
        // SAFETY: `strnlen` has just read that many bytes.
        unsafe { std::slice::from_raw_parts(self.0.cast(), libc::strnlen(self.0, max_len)) }
    }

    /// The name of a namespace, group or host, unless it is NULL or empty.
    #[inline]
    pub fn optional_name(self) -> Result<Option<&'a str>> {
        self.read_optional_str(MAX_NAME_LEN)
    }

    /// The name of a namespace or group, which must not be NULL or empty.
    #[inline]
    pub fn name(self) -> Result<&'a str> {
        require(self.optional_name()?)
    }

    /// A key, which must not be NULL or empty.
    #[inline]
    pub fn key(self) -> Result<&'a str> {
        require(self.read_optional_str(MAX_KEY_LEN)?)
    }

    #[inline]
    fn read_optional_str(self, max_len: usize) -> Result<Option<&'a str>> {
        if self.0.is_null() {
            return Ok(None);
        }
        // SAFETY: the argument is a terminated string, or an array of `max_len + 1` bytes.
        Ok(Some(unsafe { read_bounded_str(self.0, max_len) }?).filter(|text| !text.is_empty()))
    }
}

/// An output parameter. Its target may be uninitialized, or may alias another argument.
#[repr(transparent)]
pub struct Out<'a, T>(*mut T, PhantomData<&'a mut T>);

impl<T> Out<'_, T> {
    /// Returns `ERR_BAD_PARAM` for NULL. Call it before work that cannot be undone.
    pub fn check_non_null(&self) -> Result {
        if self.0.is_null() { Err(Status::ERR_BAD_PARAM) } else { Ok(()) }
    }

    /// The address, for a result whose type is known only at run time.
    pub fn as_ptr(&self) -> *mut T {
        self.0
    }

    /// Writes `result` without dropping the previous contents. Returns `ERR_BAD_PARAM` for NULL.
    #[inline]
    pub fn set(&self, result: T) -> Result {
        self.check_non_null()?;
        // SAFETY: an output argument that is not NULL is writable.
        unsafe { self.0.write(result) };
        Ok(())
    }

    /// Writes `result`, or drops it if the pointer is NULL.
    pub fn set_optional(&self, result: T) {
        let _null_pointer = self.set(result);
    }
}

impl<'a, T> Out<'a, *mut T> {
    /// Reads the pointer to caller-provided storage that this in/out parameter holds.
    ///
    /// # Safety
    /// The call is one in which this argument is also an input.
    pub unsafe fn get_caller_storage(&self) -> Result<Out<'a, T>> {
        self.check_non_null()?;
        // SAFETY: as an input, it is initialised.
        let storage = Out(unsafe { self.0.read() }, PhantomData);
        storage.check_non_null().map(|()| storage)
    }
}

/// A `void *cbdata`. The library never dereferences it, and only passes it to the callback.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Context(*mut c_void);

impl Context {
    /// For a call that has no callback.
    pub const NULL: Self = Self(std::ptr::null_mut());
}

// SAFETY: PMIx specifies that callbacks may run on another thread.
unsafe impl Send for Context {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn catch_panic_returns_error_and_guard_or_returns_fallback() {
        assert_eq!(catch_panic::<()>(|| panic!("a bug")), Err(Status::ERROR));
        assert_eq!(guard_or(7, || panic!("a bug")), 7);
    }
}
