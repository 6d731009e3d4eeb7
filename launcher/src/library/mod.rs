//! Finds `libpmix.so.2` for the running executable.

mod embedded;
mod preload;

use std::path::PathBuf;

pub use embedded::{EmbeddedLibrary, is_transient};
pub(crate) use preload::create_preload_entry;
use wireup_sys::install_paths::{self, InstallPathError};

use crate::{error::SystemError, process::find_executable};

/// The library cannot be found or extracted.
#[derive(Debug, thiserror::Error)]
pub enum LibraryError {
    /// The installation has no library.
    #[error(transparent)]
    NotFound(#[from] InstallPathError),
    /// A system call failed.
    #[error(transparent)]
    System(#[from] SystemError),
}

/// Returns the path in `WIREUP_LIBRARY`, else that of the embedded library, else that of the
/// installed one.
pub fn find_library() -> Result<PathBuf, LibraryError> {
    if let Some(path) = install_paths::get_library_override() {
        return Ok(path?);
    }
    let executable = find_executable()?;
    match embedded::extract_registered_library(&executable) {
        Some(path) => Ok(path?),
        None => Ok(install_paths::find_library_for_executable(&executable)?),
    }
}
