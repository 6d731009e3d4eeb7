//! A growing shared-memory arena with one writer and many readers.
//!
//! It is one memfd, mapped on demand in windows that double in size. So an offset stays valid,
//! and the address space in use grows with the contents. A writer that reuses memory must follow the
//! protocol of [`PinTable`](crate::PinTable).
//!
//! Once the first window is mapped, the file is sealed against further writes, writable mappings
//! and hole punching, through any descriptor. The writer obtains later windows by extending its
//! existing mapping with `mremap`.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, OnceLock, atomic::AtomicU64},
};

use memmap2::{Advice, MmapOptions, MmapRaw, RemapOptions};
use rustix::{
    fs::{Mode, SealFlags},
    io::Errno,
    mm::MremapFlags,
    param::page_size,
};

use super::segment::{create_memfd, grow_file};
use crate::Region;

const FIRST_WINDOW_BYTES: u64 = 4 << 20;
const MAX_WINDOWS: usize = 20;
/// This many bytes are prefaulted, so that a small job's first modex takes no page fault.
const PREFAULT_BYTES: usize = 128 << 10;

/// The window that holds `offset`.
#[inline]
fn find_window(offset: u64) -> usize {
    (offset / FIRST_WINDOW_BYTES + 1).ilog2() as usize
}

#[inline]
fn window_start(window: usize) -> u64 {
    FIRST_WINDOW_BYTES * ((1 << window) - 1)
}

fn window_options(window: usize) -> MmapOptions {
    let mut options = MmapOptions::new();
    options.offset(window_start(window)).len((FIRST_WINDOW_BYTES << window) as usize);
    options
}

/// Maps the shared pages at `source` a second time, replacing `target` from `offset` to its end.
///
/// # Safety
///
/// `source` is the start of a page of a shared mapping, and nothing uses that part of `target`.
unsafe fn alias_pages(source: *mut u8, target: &MmapRaw, offset: usize) -> io::Result<()> {
    let (destination, len) = (target.as_mut_ptr().wrapping_add(offset), target.len() - offset);
    // SAFETY: an old size of zero leaves the source in place, and the caller gives up the target.
    unsafe {
        rustix::mm::mremap_fixed(source.cast(), 0, len, MremapFlags::MAYMOVE, destination.cast())?
    };
    Ok(())
}

/// Maps `len` bytes of the file, starting at the last page of its shared `mapping`.
fn map_from_last_page(mapping: &MmapRaw, len: usize) -> io::Result<MmapRaw> {
    let page_bytes = page_size();
    let mut next: MmapRaw = MmapOptions::new().len(page_bytes).map_anon()?.into();
    // SAFETY: `mapping` consists of whole shared pages, and nothing points into `next` yet.
    unsafe {
        alias_pages(mapping.as_mut_ptr().add(mapping.len() - page_bytes), &next, 0)?;
        next.remap(len, RemapOptions::new().may_move(true))?;
    }
    Ok(next)
}

/// Prefaults pages with one call, which is cheaper than a fault for each page, and returns `ENOMEM`
/// where a fault would raise `SIGBUS`.
fn populate(mapping: &MmapRaw, offset: usize, len: usize) -> io::Result<()> {
    let result = mapping.advise_range(Advice::PopulateWrite, offset, len);
    match result.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::FAULT | Errno::NOMEM) => Err(Errno::NOMEM.into()),
        // Older kernels reject the advice, and fault the pages in on use.
        _ => Ok(()),
    }
}

fn map_read_only(file: &File, window: usize) -> io::Result<MmapRaw> {
    // Reading a page past the end of the file would raise SIGBUS.
    if file.metadata()?.len() < window_start(window + 1) {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    window_options(window).map_raw_read_only(file)
}

/// The writer's side.
#[derive(Debug)]
pub struct Arena {
    window: Arc<MmapRaw>,
    start: u64,
    used: usize,
    populated: usize,
    /// Its windows are the writable ones, so the writer sees its own writes through it.
    reader: Arc<ArenaReader>,
}

impl Arena {
    /// Creates an empty arena. `name` appears in `/proc/PID/maps`.
    pub fn create(name: &str) -> io::Result<Self> {
        let file = create_memfd(name)?;
        grow_file(&file, FIRST_WINDOW_BYTES)?;
        let window = Arc::new(window_options(0).map_raw(&file)?);
        let reader = ArenaReader::with_first_window(file, window.clone());
        match rustix::fs::fcntl_add_seals(&reader.file, SealFlags::FUTURE_WRITE) {
            // Before Linux 5.1 there is no such seal.
            Err(Errno::INVAL) => rustix::fs::fchmod(&reader.file, Mode::RUSR)?,
            sealed => sealed?,
        }
        rustix::fs::fcntl_add_seals(&reader.file, SealFlags::SEAL)?;
        Ok(Self { window, start: 0, used: 0, populated: 0, reader: Arc::new(reader) })
    }

    /// Maps the first later window that can hold `len` bytes, and allocates from it from now on.
    fn open_window(&mut self, len: usize) -> io::Result<()> {
        let fits = |&window: &usize| FIRST_WINDOW_BYTES << window >= len as u64;
        let window = (find_window(self.start) + 1..MAX_WINDOWS).find(fits).ok_or(Errno::NOMEM)?;
        let (start, end) = (window_start(window), window_start(window + 1));
        grow_file(&self.reader.file, end)?;
        let skipped = (start - self.start) as usize - self.window.len();
        let gap_mapping = map_from_last_page(&self.window, skipped + 2 * page_size())?;
        self.window = Arc::new(map_from_last_page(&gap_mapping, (end - start) as usize)?);
        self.reader.windows[window].get_or_init(|| self.window.clone());
        (self.start, self.used, self.populated) = (start, 0, 0);
        Ok(())
    }

    /// Opens a read-only descriptor for [`ArenaReader::new`].
    pub fn share(&self) -> io::Result<OwnedFd> {
        Ok(File::open(format!("/proc/self/fd/{}", self.reader.file.as_raw_fd()))?.into())
    }

    /// Allocates `len` zeroed bytes at a multiple of `align`. Returns their offset and their
    /// region.
    pub fn allocate(&mut self, len: usize, align: usize) -> io::Result<(u64, Region)> {
        if len > self.window.len().saturating_sub(self.used.next_multiple_of(align)) {
            self.open_window(len)?;
        }
        let window_offset = self.used.next_multiple_of(align);
        self.used = window_offset + len;
        if self.used > self.populated {
            let end = self.used.next_multiple_of(PREFAULT_BYTES / 4);
            populate(&self.window, self.populated, end - self.populated)?;
            self.populated = end;
        }
        Ok((
            self.start + window_offset as u64,
            Region::new(self.window.clone(), window_offset..self.used),
        ))
    }

    /// Returns whether a window starts at `offset`. No access may span two windows.
    pub fn is_window_start(offset: u64) -> bool {
        offset == window_start(find_window(offset))
    }

    /// Returns the region of an allocated `range`.
    fn region(&self, range: Range<u64>) -> Region {
        let index = find_window(range.start);
        let window = self.reader.windows[index].get().expect("`range` is allocated");
        let to_window_offset = |offset| (offset - window_start(index)) as usize;
        Region::new(window.clone(), to_window_offset(range.start)..to_window_offset(range.end))
    }

    /// Returns a contiguous region that consists of `prefix_len` bytes of private memory, which are
    /// freed with the region, followed by the allocated range `pages`. Both must be whole pages.
    pub fn region_with_prefix(&self, prefix_len: usize, pages: Range<u64>) -> io::Result<Region> {
        let pages = self.region(pages);
        if prefix_len == 0 {
            return Ok(pages);
        }
        let len = prefix_len + pages.len();
        assert!(
            [prefix_len, pages.as_ptr().addr(), len].iter().all(|size| size % page_size() == 0)
        );
        let joined: MmapRaw = MmapOptions::new().len(len).map_anon()?.into();
        // SAFETY: these are pages of a window, and nothing points into `joined` yet.
        unsafe { alias_pages(pages.as_ptr(), &joined, prefix_len)? };
        populate(&joined, 0, len)?;
        Ok(Region::new(Arc::new(joined), 0..len))
    }

    /// Copies `bytes` to `offset`, in an allocation that no reader uses.
    #[inline]
    pub fn write(&self, offset: u64, bytes: &[u8]) {
        // SAFETY: the range is inside a writable window.
        unsafe { self.get_target(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Zeroes `len` bytes at `offset`, in an allocation that no reader uses.
    pub fn clear(&self, offset: u64, len: usize) {
        // SAFETY: the range is inside a writable window.
        unsafe { self.get_target(offset, len).write_bytes(0, len) }
    }

    #[inline]
    fn get_target(&self, offset: u64, len: usize) -> *mut u8 {
        match len {
            // `offset` may be the end of the last window.
            0 => std::ptr::dangling_mut(),
            _ => self.reader.address(offset, len).expect("the range is allocated").cast_mut(),
        }
    }

    /// The readers' view of the arena, except that its [words](ArenaReader::words) are writable.
    pub fn reader(&self) -> &Arc<ArenaReader> {
        &self.reader
    }
}

/// A reader's side.
#[derive(Debug)]
pub struct ArenaReader {
    file: File,
    /// The exposed address of the first window. A search of the store resolves several offsets, and
    /// going through `windows` would cost two dependent loads for each.
    first_address: usize,
    windows: [OnceLock<Arc<MmapRaw>>; MAX_WINDOWS],
}

impl ArenaReader {
    /// Maps the descriptor that [`Arena::share`] returned.
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        let file = File::from(file);
        let window = map_read_only(&file, 0)?;
        // Only a hint: older kernels reject it and fault the pages in on use.
        let _ = window.advise_range(Advice::PopulateRead, 0, PREFAULT_BYTES);
        Ok(Self::with_first_window(file, Arc::new(window)))
    }

    fn with_first_window(file: File, window: Arc<MmapRaw>) -> Self {
        let first_address = window.as_ptr().expose_provenance();
        let reader = Self { file, first_address, windows: Default::default() };
        reader.windows[0].get_or_init(|| window);
        reader
    }

    /// Faults in the pages that the first allocations will use. It has an effect only on the writer's
    /// [view](Arena::reader).
    pub fn prefault_for_writing(&self) {
        // An allocation reports a lack of memory.
        let _ = self.windows[0].get().map(|window| populate(window, 0, PREFAULT_BYTES));
    }

    #[cold]
    fn map(&self, window: usize) -> io::Result<&Arc<MmapRaw>> {
        let mapping = map_read_only(&self.file, window)?;
        Ok(self.windows[window].get_or_init(|| Arc::new(mapping)))
    }

    #[inline(always)]
    fn address(&self, offset: u64, len: usize) -> Option<*const u8> {
        if offset < FIRST_WINDOW_BYTES {
            let is_inside = len as u64 <= FIRST_WINDOW_BYTES - offset;
            let address = self.first_address + offset as usize;
            return is_inside.then(|| std::ptr::with_exposed_provenance(address));
        }
        self.find_address(offset, len)
    }

    #[inline(never)]
    fn find_address(&self, offset: u64, len: usize) -> Option<*const u8> {
        let window = find_window(offset);
        let mapping = self.windows.get(window)?.get().or_else(|| self.map(window).ok())?;
        let window_offset = (offset - window_start(window)) as usize;
        (len <= mapping.len() - window_offset).then(|| mapping.as_ptr().wrapping_add(window_offset))
    }

    /// Bytes that the writer has published, or `None` if they cannot be mapped.
    #[inline(always)]
    pub fn bytes(&self, offset: u64, len: usize) -> Option<&[u8]> {
        // SAFETY: the range is inside a mapping that lives as long as `self`, and published bytes
        // change only when they are reused. A reader that races with reuse checks every length that
        // it reads, and discards its result.
        self.address(offset, len).map(|start| unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// Words that the writer updates in place. Only the writer may store to them.
    #[inline(always)]
    pub fn words(&self, offset: u64, count: usize) -> Option<&[AtomicU64]> {
        let start = self.address(offset, count.checked_mul(size_of::<u64>())?)?.cast::<AtomicU64>();
        // SAFETY: the range is aligned and inside a mapping that lives as long as `self`.
        start.is_aligned().then(|| unsafe { std::slice::from_raw_parts(start, count) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_returns_data_appended_in_any_window() {
        let mut arena = Arena::create("test").unwrap();
        let reader = ArenaReader::new(arena.share().unwrap()).unwrap();
        for (fill, len) in (1..).zip([1, 3 << 20, 2 << 20, 5, 17 << 20, 9, 16 << 20]) {
            let (offset, region) = arena.allocate(len, 8).unwrap();
            region.write(0, &vec![fill; len]);
            assert!(reader.bytes(offset, len).unwrap() == vec![fill; len]);
        }
    }

    #[test]
    fn bytes_returns_none_past_last_window() {
        let reader = ArenaReader::new(Arena::create("test").unwrap().share().unwrap()).unwrap();
        assert_eq!(reader.bytes(FIRST_WINDOW_BYTES - 1, 1), Some(&[0][..]));
        assert!(
            [FIRST_WINDOW_BYTES, 1 << 40, u64::MAX]
                .iter()
                .all(|&offset| reader.bytes(offset, 1).is_none())
        );
    }

    #[test]
    fn region_with_prefix_aliases_arena_pages_after_private_prefix() {
        let (mut arena, page_bytes) = (Arena::create("test").unwrap(), page_size());
        let (offset, _) = arena.allocate(3 * page_bytes, page_bytes).unwrap();
        let middle = offset + page_bytes as u64..offset + 2 * page_bytes as u64;
        let region = arena.region_with_prefix(page_bytes, middle).unwrap();
        region.write(0, &[vec![1; page_bytes], vec![2; page_bytes]].concat());
        let expected = [vec![0; page_bytes], vec![2; page_bytes], vec![0; page_bytes]].concat();
        assert!(arena.reader().bytes(offset, 3 * page_bytes).unwrap() == expected);
    }
}
