//! Memory from `malloc`. The macros of older PMIx headers call `malloc` and `free` inline, so
//! memory whose ownership passes between the caller and this library must be a plain `malloc` block
//! with the layout that those macros expect.

use std::ffi::{CStr, c_char};
use std::mem::{self, ManuallyDrop};
use std::{io, ptr};

use wireup_types::{Status, alloc_check};

use crate::Result;
use crate::boundary::slice;

/// Allocates uninitialized memory for `count` items. Returns NULL if `count` is 0.
#[inline]
fn allocate<T>(count: usize) -> Result<*mut T> {
    if count == 0 {
        return Ok(ptr::null_mut());
    }
    // Zero-sized items take one byte each, so that `malloc` bounds `count` and the loops over it.
    let size = count.checked_mul(size_of::<T>().max(1)).ok_or(Status::ERR_NOMEM)?;
    // SAFETY: `malloc` has no preconditions, and its alignment suits every C type.
    let block = unsafe { libc::malloc(size) };
    if block.is_null() { Err(Status::ERR_NOMEM) } else { Ok(block.cast()) }
}

/// Moves `item` to a new `malloc` block, which the caller must free.
#[inline]
pub fn malloc_box<T>(item: T) -> Result<*mut T> {
    let block = allocate::<T>(1)?;
    // SAFETY: the block is new, and of the item's size.
    unsafe { block.write(item) };
    Ok(block)
}

/// An owned array and its length, in the order in which PMIx's structures hold them.
#[repr(C)]
pub struct MallocArray<T> {
    /// C callers take ownership by setting this to NULL, and may leave `count` unchanged.
    items: *mut T,
    count: usize,
}

/// A `pmix_byte_object_t`.
pub type Bytes = MallocArray<u8>;

// SAFETY: it owns its items, and `free` may be called from any thread.
unsafe impl<T: Send> Send for MallocArray<T> {}
// SAFETY: a shared reference gives only shared access to the items.
unsafe impl<T: Sync> Sync for MallocArray<T> {}

impl<T> MallocArray<T> {
    /// Builds an array, or frees what was built so far at the first error.
    #[inline]
    pub fn collect(source: impl ExactSizeIterator<Item = Result<T>>) -> Result<Self> {
        let capacity = source.len();
        let mut array = Self { items: allocate(capacity)?, count: 0 };
        for item in source.take(capacity) {
            // SAFETY: `count` is below `capacity`.
            unsafe { array.items.add(array.count).write(item?) };
            array.count += 1;
        }
        Ok(array)
    }

    /// An array of newly constructed items.
    pub fn create(count: usize) -> Result<Self>
    where
        T: Default,
    {
        Self::collect((0..count).map(|_| Ok(T::default())))
    }

    /// Takes ownership of an array.
    ///
    /// # Safety
    /// `items` is NULL, or a `malloc` block of `count` items that nobody else will free.
    pub unsafe fn from_raw(items: *mut T, count: usize) -> Self {
        Self { items, count }
    }

    /// Releases ownership of the array, which the caller must free.
    pub fn into_raw(self) -> *mut T {
        ManuallyDrop::new(self).items
    }

    /// The raw pointer. This array keeps ownership.
    pub fn as_ptr(&self) -> *mut T {
        self.items
    }

    /// The number of items.
    pub fn len(&self) -> usize {
        if self.items.is_null() { 0 } else { self.count }
    }

    /// Whether the array has no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The items. Returns `ERR_BAD_PARAM` if C has left a NULL pointer with a nonzero count.
    pub fn items(&self) -> Result<&[T]> {
        // SAFETY: the type's invariant.
        unsafe { slice(self.items, self.count) }
    }
}

impl Bytes {
    /// A copy of `bytes`.
    #[inline]
    pub fn copy(bytes: &[u8]) -> Result<Self> {
        Self::copy_with_padding(bytes, 0)
    }

    #[inline]
    fn copy_with_padding(bytes: &[u8], padding: usize) -> Result<Self> {
        let items = allocate(bytes.len() + padding)?;
        // SAFETY: the block is new and large enough, and a zero-length copy accepts NULL.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), items, bytes.len()) };
        Ok(Self { items, count: bytes.len() })
    }
}

impl<T> Default for MallocArray<T> {
    fn default() -> Self {
        Self { items: ptr::null_mut(), count: 0 }
    }
}

impl<T> Drop for MallocArray<T> {
    #[inline]
    fn drop(&mut self) {
        if !self.items.is_null() {
            let count = self.items().map_or(0, <[T]>::len);
            // SAFETY: the items and their block are owned.
            unsafe {
                ptr::slice_from_raw_parts_mut(self.items, count).drop_in_place();
                libc::free(self.items.cast());
            }
        }
    }
}

/// An owned `char *`, which may be NULL.
#[repr(transparent)]
pub struct MallocString(*mut c_char);

impl MallocString {
    /// A terminated copy of `bytes`.
    #[inline]
    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let bytes = bytes.as_ref();
        let text = Bytes::copy_with_padding(bytes, 1)?.into_raw();
        // SAFETY: this is the padding byte.
        unsafe { text.add(bytes.len()).write(0) };
        Ok(Self(text.cast()))
    }

    /// Collects the output of `write` into a new string.
    pub fn from_writer(write: impl FnOnce(&mut dyn io::Write) -> io::Result<()>) -> Result<Self> {
        let mut text = Vec::new();
        write(&mut wireup_types::encoding::FallibleBuffer(&mut text))
            .map_err(|_| Status::ERR_NOMEM)?;
        Self::new(text)
    }

    /// A copy of a string that may be NULL.
    pub fn optional(bytes: Option<&[u8]>) -> Result<Self> {
        bytes.map_or(Ok(Self::default()), Self::new)
    }

    /// The string's bytes, unless it is NULL.
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the type's invariant.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    /// Releases ownership of the string, which the caller must free.
    pub fn into_raw(self) -> *mut c_char {
        ManuallyDrop::new(self).0
    }
}

impl Default for MallocString {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

impl Drop for MallocString {
    fn drop(&mut self) {
        // SAFETY: the block is owned, or NULL.
        unsafe { libc::free(self.0.cast()) };
    }
}

/// An owned, NULL-terminated `char **`. An empty vector is a NULL pointer.
#[repr(transparent)]
pub struct Argv(*mut MallocString);

impl Argv {
    /// A vector of copies of `strings`.
    pub fn new<'a>(strings: impl IntoIterator<Item = &'a [u8]>) -> Result<Self> {
        let mut copies = Vec::new();
        strings.into_iter().try_for_each(|string| {
            alloc_check::try_push(&mut copies, MallocString::new(string)?)
        })?;
        if !copies.is_empty() {
            alloc_check::try_push(&mut copies, MallocString::default())?;
        }
        Ok(Self(MallocArray::collect(copies.into_iter().map(Ok))?.into_raw()))
    }

    /// The strings, without the terminating NULL.
    pub fn as_strings(&self) -> &[MallocString] {
        let end = if self.0.is_null() { 0 } else { usize::MAX };
        // SAFETY: the count stops at the NULL string, and nothing past it is read.
        unsafe {
            let count = (0..end).take_while(|&index| !(*self.0.add(index)).0.is_null()).count();
            slice(self.0, count).unwrap_or_default()
        }
    }

    /// Iterates over the bytes of each string.
    pub fn iter_bytes(&self) -> impl Iterator<Item = &[u8]> {
        self.as_strings().iter().filter_map(MallocString::bytes)
    }

    /// Inserts `string` at `index`, or appends it if `index` is past the end. The other strings
    /// keep their addresses.
    pub fn insert(&mut self, index: usize, string: &[u8]) -> Result {
        let (text, count) = (MallocString::new(string)?, self.as_strings().len());
        let index = index.min(count);
        // SAFETY: the block is owned, and grows to hold `count` strings, the new one and the NULL.
        unsafe {
            let reallocated = libc::realloc(self.0.cast(), (count + 2) * size_of::<MallocString>());
            self.0 = ptr::NonNull::new(reallocated).ok_or(Status::ERR_NOMEM)?.cast().as_ptr();
            self.0.add(index).copy_to(self.0.add(index + 1), count - index);
            self.0.add(index).write(text);
            self.0.add(count + 1).write(MallocString::default());
        }
        Ok(())
    }

    /// Replaces the string at `index`.
    pub fn replace(&mut self, index: usize, string: &[u8]) -> Result {
        self.iter_bytes().nth(index).ok_or(Status::ERR_NOT_FOUND)?;
        // SAFETY: that string exists, and is owned.
        drop(mem::replace(unsafe { &mut *self.0.add(index) }, MallocString::new(string)?));
        Ok(())
    }

    /// The vector's address.
    pub fn as_ptr(&self) -> *mut MallocString {
        self.0
    }
}

impl Default for Argv {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

impl Drop for Argv {
    fn drop(&mut self) {
        // SAFETY: the strings and their block are owned.
        drop(unsafe { MallocArray::from_raw(self.0, self.as_strings().len()) });
    }
}
