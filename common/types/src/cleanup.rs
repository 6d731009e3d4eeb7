//! The paths that a rank registers for removal after it terminates.

use bstr::BString;
use serde::{Deserialize, Serialize};

/// A file or directory to remove. The agent removes it, or the host does if it has to kill the
/// agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CleanupEntry {
    /// An absolute path.
    pub path: BString,
    /// Whether `path` is a directory. The files in a directory are removed too.
    pub is_directory: bool,
    /// Whether to remove subdirectories too.
    pub recursive: bool,
    /// Whether to remove only empty directories, and keep all files.
    pub only_empty: bool,
    /// Whether to keep the directory at `path` itself.
    pub keep_top: bool,
    /// The file names and paths to keep.
    pub ignored: Vec<BString>,
}
