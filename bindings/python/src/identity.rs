//! This process's name.

use std::ptr;

use wireup_abi::{heap::MallocArray, types::Element};
use wireup_types::Proc;

use crate::library::pmix;

/// Returns this process's name, even if another library called `PMIx_Init`.
pub fn get_own_proc() -> Option<Proc> {
    let mut found = ptr::null_mut();
    // SAFETY: the key is a C string. The caller of `PMIx_Get` owns the value, unless it is NULL.
    let found = unsafe {
        (pmix().PMIx_Get)(ptr::null(), c"pmix.procid".as_ptr(), ptr::null(), 0, &mut found)
            .into_result()
            .ok()?;
        MallocArray::from_raw(found, 1)
    };
    found.items().ok()?.first()?.to_value().ok()?.try_into().ok()
}
