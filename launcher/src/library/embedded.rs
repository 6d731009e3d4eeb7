//! The library inside an executable from `cargo install`, which installs no other file.
//!
//! Each node extracts it to the user's cache, or to memory if the cache is insecure or read-only.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{DirBuilderExt, MetadataExt, symlink},
    },
    path::{Path, PathBuf},
    sync::OnceLock,
};

use rustix::fs::{MemfdFlags, SealFlags, StatVfsMountFlags};
use wireup_sys::install_paths::SONAME;

use crate::error::{ErrorContext, SystemError};

/// A library that is compiled into the executable.
pub struct EmbeddedLibrary {
    /// The file's contents.
    pub bytes: &'static [u8],
    /// A hash of `bytes` that is usable as a file name.
    pub hash: &'static str,
}

static REGISTERED_LIBRARY: OnceLock<EmbeddedLibrary> = OnceLock::new();

/// Returns whether a path from [`find_library`](super::find_library) is valid only while this
/// process runs.
pub fn is_transient(library: &Path) -> bool {
    library.starts_with("/proc")
}

/// Extracts the registered library on the first call. Returns `None` if none is registered.
pub(super) fn extract_registered_library(
    executable: &Path,
) -> Option<Result<PathBuf, SystemError>> {
    static EXTRACTED_PATH: OnceLock<Result<PathBuf, SystemError>> = OnceLock::new();
    let library = REGISTERED_LIBRARY.get()?;
    let path = EXTRACTED_PATH.get_or_init(|| {
        let cache = (env::var_os("XDG_CACHE_HOME").map(PathBuf::from))
            .filter(|path| path.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".cache")));
        (library.extract(cache.as_deref(), executable))
            .context(format_args!("extract {SONAME} to the cache or to memory"))
            .map_err(|error| error.with_hint("set XDG_CACHE_HOME"))
    });
    Some(path.clone())
}

impl EmbeddedLibrary {
    /// Makes [`find_library`](super::find_library) return this library. Nothing is written until
    /// that is called.
    pub fn register(self) {
        REGISTERED_LIBRARY.get_or_init(|| self);
    }

    fn extract(&self, cache: Option<&Path>, executable: &Path) -> io::Result<PathBuf> {
        match cache.map(|cache| self.extract_to_cache(cache, executable)) {
            Some(Ok(library)) => Ok(library),
            _ => self.extract_to_memory(),
        }
    }

    fn extract_to_cache(&self, cache: &Path, executable: &Path) -> io::Result<PathBuf> {
        let directory = create_private_directory(&cache.join("wireup/lib").join(self.hash))?;
        let library = directory.join(SONAME);
        // The comparison also detects a file that a crash truncated. The atomic rename lets any
        // number of processes extract concurrently.
        if !fs::read(&library).is_ok_and(|contents| contents == self.bytes) {
            let mut temporary_file = tempfile::NamedTempFile::new_in(&directory)?;
            temporary_file.write_all(self.bytes)?;
            // Replacing the file would invalidate its mappings on other NFS clients.
            if let Err(conflict) = temporary_file.persist_noclobber(&library)
                && fs::read(&library)? != self.bytes
            {
                conflict.file.persist(&library)?;
            }
        }
        // A resource manager that loads the library looks for the executable beside it.
        let link = directory.join("wireup");
        if !link.exists() {
            let temporary_link =
                tempfile::Builder::new().make_in(&directory, |path| symlink(executable, path))?;
            temporary_link.persist(link)?;
        }
        Ok(library)
    }

    fn extract_to_memory(&self) -> io::Result<PathBuf> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut file = File::from(rustix::fs::memfd_create(SONAME, flags)?);
        file.write_all(self.bytes)?;
        let seals = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&file, seals)?;
        let fd: &OwnedFd = Box::leak(Box::new(file.into()));
        // In a PID namespace, this process's number in /proc may differ from getpid().
        Ok(fs::canonicalize("/proc/self")?.join(format!("fd/{}", fd.as_raw_fd())))
    }
}

/// Creates a directory that allows execution, and in which no other user can replace a file.
fn create_private_directory(path: &Path) -> io::Result<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let gid = rustix::process::getegid().as_raw();
    let is_secure = |directory: &Path| {
        fs::metadata(directory).is_ok_and(|metadata| {
            // With user private groups, the default umask makes directories group-writable.
            let forbidden_bits = if metadata.gid() == gid && gid == uid { 0o002 } else { 0o022 };
            let is_sticky = metadata.mode() & 0o1000 != 0;
            [0, uid].contains(&metadata.uid())
                && (metadata.mode() & forbidden_bits == 0 || is_sticky)
        })
    };
    let check_directory = |directory: &Path| {
        let canonical = fs::canonicalize(directory)?;
        let is_noexec = rustix::fs::statvfs(&canonical)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        match !is_noexec && canonical.ancestors().all(is_secure) {
            true => Ok(canonical),
            false => Err(io::Error::from(io::ErrorKind::PermissionDenied)),
        }
    };
    if !path.exists() {
        // Otherwise root, with a user's HOME, would create files that the user cannot remove.
        path.ancestors().find(|ancestor| ancestor.exists()).map(check_directory).transpose()?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    }
    check_directory(path)
}

#[cfg(test)]
mod tests {
    use std::{fs::Permissions, os::unix::fs::PermissionsExt, thread};

    use super::*;

    const LIBRARY: EmbeddedLibrary = EmbeddedLibrary { bytes: &[7; 1 << 20], hash: "0123" };

    fn extract_and_verify(cache: &Path) -> PathBuf {
        let library = LIBRARY.extract(Some(cache), Path::new("/bin/sh")).unwrap();
        assert!(fs::read(&library).unwrap() == LIBRARY.bytes);
        library
    }

    #[test]
    fn concurrent_extractions_produce_one_complete_file() {
        let cache = tempfile::tempdir().unwrap();
        thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| assert!(!is_transient(&extract_and_verify(cache.path()))));
            }
        });
        let library = extract_and_verify(cache.path());
        assert_eq!(fs::read_dir(library.parent().unwrap()).unwrap().count(), 2);
        assert_eq!(fs::read_link(library.with_file_name("wireup")).unwrap(), Path::new("/bin/sh"));
    }

    #[test]
    fn extract_replaces_a_corrupt_copy() {
        let cache = tempfile::tempdir().unwrap();
        let library = extract_and_verify(cache.path());
        fs::write(&library, "truncated").unwrap();
        assert_eq!(extract_and_verify(cache.path()), library);
    }

    #[test]
    fn extract_uses_memory_if_the_cache_is_insecure_or_cannot_be_created() {
        let cache = tempfile::tempdir().unwrap();
        fs::set_permissions(&cache, Permissions::from_mode(0o777)).unwrap();
        assert!(is_transient(&extract_and_verify(cache.path())));
        assert_eq!(fs::read_dir(&cache).unwrap().count(), 0);
        assert!(is_transient(&extract_and_verify(Path::new("/dev/null"))));
    }
}
