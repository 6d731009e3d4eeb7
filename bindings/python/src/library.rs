//! The process's `libpmix.so.2`.

use std::{error::Error, mem::ManuallyDrop, path::Path, sync::OnceLock};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use wireup_abi::signatures::*;
use wireup_sys::install_paths::{SONAME, find_library_for_module};

use crate::{c_string::copy_c_string, results::CallbackData};

/// The result type that each C callback type delivers.
mod result_types {
    pub use crate::results::{
        CredentialResult as CredentialCbFunc, DistanceResult as DeviceDistCbFunc,
        DmodexResult as DmodexResponseFn, GetResult as ValueCbFunc, InfoResult as InfoCbFunc,
        LookupResult as LookupCbFunc, OpResult as OpCbFunc, SetupResult as SetupApplicationCbFunc,
        SpawnResult as SpawnCbFunc, ValidationResult as ValidationCbFunc,
    };
}

type Str = *const c_char;

/// Defines `Functions` from the rows of [`wireup_abi::with_signatures`].
macro_rules! functions {
    ($($name:ident($($argument:ty),* $(=> $callback:ident)?) -> $result:ty;)*) => {
        #[allow(non_snake_case, reason = "the PMIx Standard fixes the names")]
        pub struct Functions {$(
            pub $name: unsafe extern "C" fn(
                $($argument,)*
                $(Option<$callback<CallbackData<result_types::$callback>>>, CallbackData<result_types::$callback>)?
            ) -> $result,
        )*}

        impl Functions {
            fn resolve(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the types that the PMIx headers declare.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

wireup_abi::with_signatures!(functions);

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// The library's functions.
pub fn pmix() -> &'static Functions {
    FUNCTIONS.get().expect("importing the module opens the library")
}

/// Uses the library that the process has already loaded, as each rank of `wireup run` has.
/// Otherwise loads the one that was installed with `module`, so that an MPI library finds it by its
/// soname.
pub fn open_library(module: &Path) -> Result<(), Box<dyn Error>> {
    // SAFETY: loading wireup's library runs no code, and any other library is already loaded.
    let load = |path: &Path, flags| unsafe { Library::open(Some(path), flags) };
    let library = match load(SONAME.as_ref(), RTLD_NOW | libc::RTLD_NOLOAD) {
        Ok(loaded) => loaded,
        Err(_) => load(&find_library_for_module(module)?, RTLD_NOW | RTLD_GLOBAL)?,
    };
    let library = ManuallyDrop::new(library);
    // SAFETY: every PMIx library has this function, which returns a static string.
    let version = unsafe {
        let version = library.get::<unsafe extern "C" fn() -> Str>(b"PMIx_Get_version");
        copy_c_string(version?()).unwrap_or_default()
    };
    if !version.starts_with("wireup ") {
        return Err(format!(
            "this process already has the {SONAME} of {version}; start it with `wireup run`, or \
             import pmix before the module that loads that library"
        )
        .into());
    }
    let functions = Functions::resolve(&library)?;
    FUNCTIONS.get_or_init(|| functions);
    Ok(())
}
