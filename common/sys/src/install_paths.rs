//! Finds `libpmix.so.2` from the `wireup` executable or the Python module, and the executable from
//! the library.
//!
//! In a build tree the executable and the library share a directory. An installation has
//! `PREFIX/bin/wireup` and `PREFIX/lib/wireup/libpmix.so.2`.

use std::{
    env, io,
    path::{Path, PathBuf},
};

/// The name under which programs load the library.
pub const SONAME: &str = "libpmix.so.2";
/// The environment variable that overrides the library's path.
pub const LIBRARY_VARIABLE: &str = "WIREUP_LIBRARY";

/// The name that cargo gives the library.
const BUILD_FILE_NAME: &str = "libpmix.so";
/// The library's directory, relative to the installation prefix.
const LIBRARY_DIRECTORY: &str = "lib/wireup";

/// A file of the installation was not found.
#[derive(Debug, thiserror::Error)]
pub enum InstallPathError {
    /// The path in [`LIBRARY_VARIABLE`] does not resolve.
    #[error("{LIBRARY_VARIABLE} names {}: {}", .0.display(), .1)]
    InvalidOverride(PathBuf, io::Error),
    /// The library is in neither of these directories.
    #[error(
        "{SONAME} is in neither {} nor {}; build it with `cargo build`, install with \
         `WIREUP_EMBED=1 cargo install`, or set {LIBRARY_VARIABLE}", .0.display(), .1.display()
    )]
    NoLibraryForExecutable(PathBuf, PathBuf),
    /// No ancestor of this Python module is an installation prefix.
    #[error(
        "no directory above {} has {LIBRARY_DIRECTORY}/{SONAME}; set {LIBRARY_VARIABLE}",
        .0.display()
    )]
    NoLibraryForModule(PathBuf),
    /// The path of the loaded library does not resolve.
    #[error("cannot resolve the library path {}: {}", .0.display(), .1)]
    InvalidLibrary(PathBuf, io::Error),
    /// The executable is at neither of these paths.
    #[error("install the wireup executable as {} or {}", .0.display(), .1.display())]
    NoExecutable(PathBuf, PathBuf),
}

type Result<T> = std::result::Result<T, InstallPathError>;

/// Returns the canonical form of the path in [`LIBRARY_VARIABLE`], or `None` if it is unset.
pub fn get_library_override() -> Option<Result<PathBuf>> {
    let path = PathBuf::from(env::var_os(LIBRARY_VARIABLE)?);
    Some(path.canonicalize().map_err(|error| InstallPathError::InvalidOverride(path, error)))
}

/// Finds the library of the `wireup` executable at `executable`. [`LIBRARY_VARIABLE`] takes
/// precedence.
pub fn find_library_for_executable(executable: &Path) -> Result<PathBuf> {
    get_library_override().unwrap_or_else(|| {
        let build_directory = get_ancestor(executable, 1).to_owned();
        let install_directory = get_ancestor(executable, 2).join(LIBRARY_DIRECTORY);
        let library = [&build_directory, &install_directory]
            .into_iter()
            .flat_map(|directory| [SONAME, BUILD_FILE_NAME].map(|name| directory.join(name)))
            .find(|path| path.is_file());
        library.ok_or(InstallPathError::NoLibraryForExecutable(build_directory, install_directory))
    })
}

/// Finds the library of the Python module at `module`. [`LIBRARY_VARIABLE`] takes precedence.
///
/// pip always puts a wheel's data under some ancestor of its modules; which one depends on pip's
/// options.
pub fn find_library_for_module(module: &Path) -> Result<PathBuf> {
    get_library_override().unwrap_or_else(|| {
        module
            .ancestors()
            .map(|prefix| prefix.join(LIBRARY_DIRECTORY).join(SONAME))
            .find(|path| path.is_file())
            .ok_or_else(|| InstallPathError::NoLibraryForModule(module.to_owned()))
    })
}

/// Finds the `wireup` executable of the library at `library`, which may be a symbolic link.
pub fn find_executable_for_library(library: &Path) -> Result<PathBuf> {
    let library = library
        .canonicalize()
        .map_err(|error| InstallPathError::InvalidLibrary(library.to_owned(), error))?;
    let build_path = get_ancestor(&library, 1).join("wireup");
    let install_path = get_ancestor(&library, 3).join("bin/wireup");
    let executable = [&build_path, &install_path].into_iter().find(|path| path.is_file()).cloned();
    executable.ok_or(InstallPathError::NoExecutable(build_path, install_path))
}

fn get_ancestor(path: &Path, level_count: usize) -> &Path {
    path.ancestors().nth(level_count).unwrap_or(Path::new("/"))
}
