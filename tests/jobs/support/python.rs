//! Makes the Python module importable without the release build that a wheel needs.

use std::{fs, path::Path, sync::LazyLock};

use super::{build_product, programs::ROOT};

/// Returns the first line for a script, which lets Python import `pmix`.
pub fn prelude() -> &'static str {
    static PRELUDE: LazyLock<String> = LazyLock::new(|| {
        let build_directory = build_product();
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("python");
        fs::create_dir_all(directory.join("pmix")).unwrap();
        for (source, name) in [
            (build_directory.join("lib_pmix.so"), "_pmix.so"),
            (Path::new(ROOT).join("bindings/python/pmix/__init__.py"), "__init__.py"),
            (Path::new(ROOT).join("bindings/python/pmix/_upcalls.py"), "_upcalls.py"),
        ] {
            // Replaces the symlink atomically: another test process may be using it, and an
            // existing one may point to a checkout that has moved.
            let temporary_link = directory.join(std::process::id().to_string());
            std::os::unix::fs::symlink(source, &temporary_link).unwrap();
            fs::rename(temporary_link, directory.join("pmix").join(name)).unwrap();
        }
        format!("export PYTHONPATH='{}' PYTHONDONTWRITEBYTECODE=1", directory.display())
    });
    &PRELUDE
}
