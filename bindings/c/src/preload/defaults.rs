//! Restores the launcher's defaults for the MPIs after a container wrapper has dropped them.
//!
//! Such a wrapper forwards only `PMIX_*`, `PMI_*`, `SLURM_*` and `LD_*`. Open MPI 4 would then run
//! each rank as a singleton.

use std::{
    env,
    ffi::{CString, OsStr, c_char, c_int},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use wireup_sys::rank_environment::split_defaults;

type Setenv = unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> c_int;

/// Sets the variables in `defaults` that are unset. If any still has its default value, the
/// environment was not filtered and the user has unset the others, so nothing is set.
pub fn restore_defaults(defaults: &[u8]) {
    let assignments = || {
        split_defaults(defaults).filter_map(|assignment| {
            let (name, value) = assignment.split_at(assignment.iter().position(|&c| c == b'=')?);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
        })
    };
    if assignments().any(|(name, value)| env::var_os(name).is_some_and(|actual| actual == value)) {
        return;
    }
    // bash defines its own `setenv`, which must not be called before its `main`.
    // SAFETY: the symbol is libc's `setenv`, which has this type, or NULL.
    let setenv: Option<Setenv> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"setenv".as_ptr())) };
    let Some(setenv) = setenv else { return };
    // A container may not have the job's directories.
    let is_usable = |value: &Path| value.is_relative() || value.exists();
    for (name, value) in assignments().filter(|(_, value)| is_usable(value.as_ref())) {
        if let (Ok(name), Ok(value)) =
            (CString::new(name.as_bytes()), CString::new(value.as_bytes()))
        {
            // SAFETY: a preloaded library's constructor runs before the program starts a thread.
            unsafe { setenv(name.as_ptr(), value.as_ptr(), 0) };
        }
    }
}
