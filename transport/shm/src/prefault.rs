//! Takes page faults at start-up rather than in a job's first modex.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

/// How much heap is prefaulted. The allocator retains this much after it is freed.
const HEAP_PREFAULT_BYTES: usize = 64 << 10;

/// Prefaults the executable or library that contains this function, and some heap.
///
/// An MPI job exchanges its addresses once, so only the first exchange matters, and there a page
/// fault on cold code costs more than a whole collective. Call this only in a process that has a
/// core of its own: on an oversubscribed machine it delays the launch by more than it saves.
pub fn prefault_pages() {
    drop(std::hint::black_box(vec![1u8; HEAP_PREFAULT_BYTES]));
    // SAFETY: the callback has the type that the loader expects, and takes no data.
    unsafe { libc::dl_iterate_phdr(Some(populate_own_object), std::ptr::null_mut()) };
}

unsafe extern "C" fn populate_own_object(
    object: *mut libc::dl_phdr_info,
    _: usize,
    _: *mut c_void,
) -> c_int {
    // SAFETY: the loader passes a valid description, with that many program headers.
    let (base, headers) = unsafe {
        (
            (*object).dlpi_addr,
            std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into()),
        )
    };
    let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
        let start = (base + header.p_vaddr) as usize;
        start..start + header.p_memsz as usize
    });
    let is_own_object =
        segments.clone().any(|segment| segment.contains(&(prefault_pages as fn() as usize)));
    for segment in segments.filter(|_| is_own_object) {
        let start = segment.start - segment.start % rustix::param::page_size();
        // SAFETY: this only reads mapped pages. An older kernel rejects the advice, and faults the
        // pages in on use.
        unsafe {
            libc::madvise(start as *mut c_void, segment.end - start, libc::MADV_POPULATE_READ)
        };
    }
    is_own_object.into()
}
