//! Converts between constants and their names.

use pyo3::prelude::*;

use super::Client;
use crate::{arguments::Str, c_string::copy_c_string};

macro_rules! string_methods {
    ($($(#[$doc:meta])* $method:ident($($name:ident: $type:ty)?) = $call:expr;)*) => {
        #[pymethods]
        impl Client {$(
            $(#[$doc])*
            fn $method(&self, $($name: $type)?) -> Option<String> {
                let string = $call;
                // SAFETY: the string is static, or is the method's argument.
                unsafe { copy_c_string(string) }
            }
        )*}
    };
}

string_methods! {
    /// The library's name and version.
    get_version() = pmix!(PMIx_Get_version());
    /// The name of a status.
    error_string(pystat: i32) = pmix!(PMIx_Error_string(pystat));
    /// The name of a type.
    data_type_string(pystat: u16) = pmix!(PMIx_Data_type_string(pystat));
    /// The name of a scope.
    scope_string(pystat: u8) = pmix!(PMIx_Scope_string(pystat));
    /// The name of a range.
    data_range_string(pystat: u8) = pmix!(PMIx_Data_range_string(pystat));
    /// The name of a persistence.
    persistence_string(pystat: u8) = pmix!(PMIx_Persistence_string(pystat));
    /// The name of a process's state.
    proc_state_string(pystat: u8) = pmix!(PMIx_Proc_state_string(pystat));
    /// The name of a job's state.
    job_state_string(pystat: u8) = pmix!(PMIx_Job_state_string(pystat));
    /// The name of a device type.
    device_type_string(pystat: u64) = pmix!(PMIx_Device_type_string(pystat));
    /// The key of an attribute: "pmix.job.size" for "PMIX_JOB_SIZE".
    get_attribute_string(rep: Str) = pmix!(PMIx_Get_attribute_string(rep.as_ptr()));
    /// The name of an attribute: "PMIX_JOB_SIZE" for "pmix.job.size".
    get_attribute_name(rep: Str) = pmix!(PMIx_Get_attribute_name(rep.as_ptr()));
}

#[pymethods]
impl Client {
    /// The status that has this name.
    fn error_code(&self, errname: Str) -> i32 {
        pmix!(PMIx_Error_code(errname.as_ptr())).0
    }
}
