//! Detects an Open MPI 4 whose bundled PMIx has renamed functions, as in Open MPI 4.0. Such a build
//! never calls this library, and its own error message does not say why it fails.

use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// The library of Open MPI 3 and 4 that loads the PMIx component.
const OPAL_SONAME: &str = "libopen-pal.so.40";
/// The bundled PMIx component, relative to the directory of [`OPAL_SONAME`].
const BUNDLED_COMPONENT: &str = "openmpi/mca_pmix_pmix3x.so";

/// Prints a diagnostic if this process links such an Open MPI.
pub fn report_bundled_pmix() {
    if let Some(component) =
        find_opal_library().map(|library| library.with_file_name(BUNDLED_COMPONENT)).filter(
            |component| fs::read(component).is_ok_and(|contents| has_renamed_functions(&contents)),
        )
    {
        wireup_sys::print_diagnostic(format_args!(
            "this program's Open MPI was built with its bundled PMIx ({}), so it cannot join a \
             wireup job; configure Open MPI with --with-pmix=external, or use Open MPI 5",
            component.display()
        ));
    }
}

/// The bundled PMIx of Open MPI 4.1.6 keeps the standard names, so this library replaces it.
fn has_renamed_functions(component: &[u8]) -> bool {
    const RENAMED_FUNCTION: &[u8] = b"OPAL_MCA_PMIX3X_PMIx_Init";
    component.windows(RENAMED_FUNCTION.len()).any(|window| window == RENAMED_FUNCTION)
}

fn find_opal_library() -> Option<PathBuf> {
    unsafe extern "C" fn visit_object(
        object: *mut libc::dl_phdr_info,
        _size: usize,
        result: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid object, whose name is a string.
        let name = unsafe { CStr::from_ptr((*object).dlpi_name) };
        let path = Path::new(OsStr::from_bytes(name.to_bytes()));
        let is_match = path.ends_with(OPAL_SONAME);
        if is_match {
            // SAFETY: `result` points to the variable below.
            unsafe { *result.cast() = Some(path.to_owned()) };
        }
        is_match.into()
    }
    let mut result: Option<PathBuf> = None;
    // SAFETY: `result` outlives the call, and has the type that `visit_object` writes.
    unsafe { libc::dl_iterate_phdr(Some(visit_object), (&raw mut result).cast()) };
    result
}
