//! A job's session directories on one node.

use std::{
    env,
    fs::Permissions,
    io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{self, Path, PathBuf},
};

use tempfile::TempDir;

use crate::error::{ErrorContext, SystemError};

const SHM_DIRECTORY: &str = "/dev/shm";
/// The directories that replace an unusable `TMPDIR`, in order of preference.
const FALLBACK_DIRECTORIES: [&str; 2] = ["/tmp", SHM_DIRECTORY];
/// Leaves the MPIs room for their own path components below `PATH_MAX`.
const MAX_PARENT_BYTES: usize = 3072;

/// Private directories, which are removed when this is dropped.
pub struct SessionDirs {
    temp_directory: TempDir,
    shm_directory: Option<TempDir>,
    /// Tells the user why `TMPDIR` is not used.
    pub notice: Option<String>,
}

impl SessionDirs {
    /// If `TMPDIR` is unusable, this uses another directory.
    pub fn create() -> Result<Self, SystemError> {
        let parent = env::var_os("TMPDIR").filter(|path| !path.is_empty());
        let parent = parent.as_deref().map_or(Path::new(FALLBACK_DIRECTORIES[0]), Path::new);
        let mut notice = None;
        let temp_directory = create_directory_in(parent)
            .context(format_args!("create a directory in {}", parent.display()))
            .map_err(|error| error.with_hint("set TMPDIR"))
            .or_else(|error| {
                let fallback = FALLBACK_DIRECTORIES.iter().find_map(|fallback| {
                    Some((fallback, create_directory_in(fallback.as_ref()).ok()?))
                });
                let Some((fallback, directory)) = fallback else { return Err(error) };
                notice = Some(format!("using {fallback}: {error}"));
                Ok(directory)
            })?;
        let shm_directory = create_directory_in(SHM_DIRECTORY.as_ref()).ok();
        Ok(Self { temp_directory, shm_directory, notice })
    }

    /// Returns the job's directory under `TMPDIR`.
    pub fn temp_directory(&self) -> &Path {
        self.temp_directory.path()
    }

    /// Returns the `PMIX_NSDIR` of `namespace`.
    pub fn get_namespace_directory(&self, namespace: &str) -> PathBuf {
        self.temp_directory().join(namespace)
    }

    /// Removes those directories on another thread, because a file system can block for longer than the
    /// node timeout. What remains after an error is removed with the job's directory.
    pub fn remove_namespace_directories<'a>(&self, namespaces: impl Iterator<Item = &'a str>) {
        let directories = Vec::from_iter(namespaces.map(|name| self.get_namespace_directory(name)));
        let remove = || directories.into_iter().for_each(|path| _ = std::fs::remove_dir_all(path));
        let _ = std::thread::Builder::new().name("cleanup".into()).spawn(remove);
    }

    /// Returns the job's directory under `/dev/shm`, if it could be created.
    pub fn shm_directory(&self) -> Option<&Path> {
        self.shm_directory.as_ref().map(TempDir::path)
    }

    /// Iterates over the directories, starting with the one that a container most likely shares.
    pub fn iter_directories(&self) -> impl Iterator<Item = &Path> {
        self.shm_directory().into_iter().chain([self.temp_directory()])
    }
}

fn create_directory_in(parent: &Path) -> io::Result<TempDir> {
    let parent = path::absolute(parent)?;
    let bytes = parent.as_os_str().as_bytes();
    if bytes.len() > MAX_PARENT_BYTES {
        return Err(io::Error::other(format!("the path is longer than {MAX_PARENT_BYTES} bytes")));
    }
    // `PMIX_REGISTER_CLEANUP` would split a path in this directory, and remove both parts.
    if bytes.contains(&b',') {
        return Err(io::Error::other("PMIx separates the paths to clean up by commas"));
    }
    let permissions = Permissions::from_mode(0o700);
    let directory =
        tempfile::Builder::new().prefix("wireup-").permissions(permissions).tempdir_in(parent);
    // The full error would repeat the path, with a random suffix.
    directory.map_err(|error| error.kind().into())
}
