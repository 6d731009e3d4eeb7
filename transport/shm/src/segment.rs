//! A structure of atomics in a memfd that several processes map.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    marker::PhantomData,
    ops::Deref,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::{
    fs::{MemfdFlags, SealFlags},
    io::Errno,
    process::{Resource, getrlimit},
};
use zerocopy::FromBytes;

/// A `T` that several processes map. It is zero-initialized and must consist of atomics.
#[derive(Debug)]
pub struct Shared<T> {
    mapping: MmapRaw,
    contents: PhantomData<T>,
}

/// Creates a memfd that is sealed against shrinking, which would raise `SIGBUS` in every process
/// that maps it. The caller adds the remaining seals before it shares the descriptor.
pub(super) fn create_memfd(name: &str) -> io::Result<File> {
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file.into())
}

/// Extends `file`, which [`create_memfd`] returned, to at least `len` bytes.
pub(super) fn grow_file(file: &File, len: u64) -> io::Result<()> {
    // Exceeding `RLIMIT_FSIZE` would raise `SIGXFSZ`.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len) {
        return Err(Errno::FBIG.into());
    }
    // `set_len` fails if another process has already extended the file beyond `len`.
    file.set_len(len)
        .or_else(|error| if file.metadata()?.len() < len { Err(error) } else { Ok(()) })
}

impl<T: FromBytes + Sync> Shared<T> {
    /// Creates a segment and the descriptor by which other processes map it. `name` appears in
    /// `/proc/PID/maps`.
    pub fn create(name: &str) -> io::Result<(Self, OwnedFd)> {
        let file = create_memfd(name)?;
        grow_file(&file, size_of::<T>() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(file.as_fd())?, file.into()))
    }

    /// Maps a segment that another process created, and prefaults its pages so that later calls
    /// take no page fault.
    pub fn map(file: BorrowedFd<'_>) -> io::Result<Self> {
        let (actual, expected) = (rustix::fs::fstat(file)?.st_size, size_of::<T>() as i64);
        if actual != expected {
            let message =
                format!("a shared-memory segment has {actual} bytes instead of {expected}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        let mapping = MmapOptions::new().len(size_of::<T>()).populate().map_raw(&file)?;
        Ok(Self { mapping, contents: PhantomData })
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and as large as `T`, for which any bytes are valid.
        // `T` consists of atomics, so other processes may write it meanwhile.
        unsafe { &*self.mapping.as_ptr().cast() }
    }
}
