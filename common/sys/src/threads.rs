//! The threads of this process.

use std::{fs, os::unix::fs::MetadataExt};

/// Returns the number of threads, or `None` if `/proc` does not give it.
pub fn count_threads() -> Option<u64> {
    // The directory has a link from each thread's subdirectory, from its parent and from itself.
    fs::metadata("/proc/self/task").ok()?.nlink().checked_sub(2).filter(|&count| count > 0)
}
