//! Removes the files and directories that ranks register for clean-up.

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, path::Path};

use wireup_types::CleanupEntry;

/// Removes as much of `entry` as possible, without following symbolic links. Errors are ignored,
/// because the rank that registered the entry has terminated.
pub fn remove_path(entry: &CleanupEntry) {
    let path = Path::new(OsStr::from_bytes(&entry.path));
    if is_ignored(entry, path) {
        return;
    }
    if !entry.is_directory {
        let _ = fs::remove_file(path);
    } else if path.components().as_path().symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
    {
        remove_contents(entry, path);
        if !entry.keep_top {
            let _ = fs::remove_dir(path);
        }
    }
}

fn remove_contents(entry: &CleanupEntry, directory: &Path) {
    for child in fs::read_dir(directory).into_iter().flatten().flatten() {
        let path = child.path();
        match child.file_type().is_ok_and(|file_type| file_type.is_dir()) {
            _ if is_ignored(entry, &path) => {}
            true if entry.recursive => {
                remove_contents(entry, &path);
                let _ = fs::remove_dir(path);
            }
            false if !entry.only_empty => drop(fs::remove_file(path)),
            _ => {}
        }
    }
}

fn is_ignored(entry: &CleanupEntry, path: &Path) -> bool {
    entry.ignored.iter().any(|name| path.ends_with(OsStr::from_bytes(name)))
}
