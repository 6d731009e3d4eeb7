//! The lower-case functions that the macros of PMIx 3.2 to 4.1 call. Each has the parameters of the
//! function that replaced it.

use std::ffi::{c_char, c_int, c_void};

use wireup_types::Status;

type Pointer = *mut c_void;

macro_rules! export_aliases {
    ($($alias:ident = $target:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $alias($($argument: $type),*) -> $result {
            unsafe extern "C" {
                fn $target($($argument: $type),*) -> $result;
            }
            // SAFETY: the caller's contract, which is the same for both functions.
            unsafe { $target($($argument),*) }
        }
    )*};
}

export_aliases! {
    pmix_value_load = PMIx_Value_load(value: Pointer, data: Pointer, tag: u16) -> Status;
    pmix_value_unload = PMIx_Value_unload(value: Pointer, data: Pointer, size: Pointer) -> Status;
    pmix_value_xfer = PMIx_Value_xfer(target: Pointer, source: Pointer) -> Status;
    pmix_setenv = PMIx_Setenv(name: Pointer, value: Pointer, overwrite: bool, env: Pointer) -> Status;
    pmix_argv_append_nosize = PMIx_Argv_append_nosize(argv: Pointer, argument: Pointer) -> Status;
    pmix_argv_prepend_nosize = PMIx_Argv_prepend_nosize(argv: Pointer, argument: Pointer) -> Status;
    pmix_argv_append_unique_nosize = PMIx_Argv_append_unique_nosize(argv: Pointer, argument: Pointer) -> Status;
    pmix_argv_copy = PMIx_Argv_copy(argv: Pointer) -> Pointer;
    pmix_argv_count = PMIx_Argv_count(argv: Pointer) -> c_int;
    pmix_argv_free = PMIx_Argv_free(argv: Pointer) -> ();
    pmix_argv_join = PMIx_Argv_join(argv: Pointer, delimiter: c_int) -> *mut c_char;
    pmix_argv_split = PMIx_Argv_split(text: Pointer, delimiter: c_int) -> Pointer;
    pmix_info_list_start = PMIx_Info_list_start() -> Pointer;
    pmix_info_list_add = PMIx_Info_list_add(list: Pointer, key: Pointer, data: Pointer, tag: u16) -> Status;
    pmix_info_list_xfer = PMIx_Info_list_xfer(list: Pointer, info: Pointer) -> Status;
    pmix_info_list_convert = PMIx_Info_list_convert(list: Pointer, array: Pointer) -> Status;
    pmix_info_list_release = PMIx_Info_list_release(list: Pointer) -> ();
}
