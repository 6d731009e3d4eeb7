//! A range of mapped memory that can be the source or target of a remote write.
#![allow(unsafe_code)]

use std::{io, ops::Range, sync::Arc};

use memmap2::{MmapOptions, MmapRaw};

/// A range of a writable mapping, which it keeps alive. Clones share the memory.
///
/// Each byte is written once, by [`write`](Self::write) or by a device, and read only afterwards. The
/// owner of the memory may reuse it once no reader depends on the contents.
#[derive(Clone, Debug)]
pub struct Region {
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Region {
    pub(crate) fn new(mapping: Arc<MmapRaw>, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= mapping.len());
        Self { mapping, range }
    }

    /// Maps `len` bytes of private memory.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Ok(Self::new(Arc::new(MmapOptions::new().len(len).map_anon()?.into()), 0..len))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The address of the first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(self.range.start)
    }

    /// Copies `bytes` to `offset`. Panics if they do not fit in the region.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset <= self.len() && bytes.len() <= self.len() - offset);
        // SAFETY: the range is inside the mapping, and is not read before it is written.
        unsafe { self.as_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Lets `fill`, such as a read from a socket, write to `range`. Panics if it is out of bounds.
    pub fn write_with<R>(&self, range: Range<usize>, fill: impl FnOnce(&mut [u8]) -> R) -> R {
        assert!(range.start <= range.end && range.end <= self.len());
        // SAFETY: the range is inside the mapping, and is not read before it is written.
        fill(unsafe { std::slice::from_raw_parts_mut(self.as_ptr().add(range.start), range.len()) })
    }

    /// Borrows `range`, which must have been written. Panics if it is out of bounds.
    pub fn read(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.len());
        // SAFETY: the range is inside the mapping, and written bytes do not change.
        unsafe { std::slice::from_raw_parts(self.as_ptr().add(range.start), range.len()) }
    }
}
