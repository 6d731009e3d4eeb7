//! The results that the library's callbacks deliver: one type for each callback signature.

use std::{
    ffi::{c_char, c_void},
    ptr,
};

use pyo3::{IntoPyObjectExt, prelude::*, types::PyBytes};
use wireup_abi::{
    boundary::{catch_panic, guard_or, slice},
    callbacks::{OpCbFunc, ReleaseCbFunc},
    heap::Bytes,
    types::{
        CInfo, CValue, Element,
        records::{DeviceDistance, Pdata},
    },
};
use wireup_types::{Status, Value};

use crate::{Object, c_string::copy_c_string, to_python};

/// The results of a call. The default value is that of a failed call.
pub trait CallResult: Default + Send + 'static {
    /// The C callback's type.
    type Callback;
    /// The C callback. It copies the results and passes them to the handler in its `cbdata`.
    const CALLBACK: Self::Callback;
    /// Whether the library blocks if the call is given no callback.
    const CALLBACK_IS_OPTIONAL: bool = false;

    /// The arguments that a Python callback receives between the status and `cbdata`.
    fn into_python(self, py: Python<'_>) -> PyResult<Vec<Object<'_>>>;
}

/// The type of the C callback that delivers an `A`.
pub type Callback<A> = <A as CallResult>::Callback;

type ResultHandler<A> = Box<dyn FnOnce(Status, A) + Send>;

/// A `void *cbdata` that owns the handler of a result. `discard` or `deliver` consumes it.
#[repr(transparent)]
pub struct CallbackData<A>(*mut ResultHandler<A>);

impl<A> Copy for CallbackData<A> {}

impl<A> Clone for CallbackData<A> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A: Default> CallbackData<A> {
    /// For a call with no callback.
    pub const NONE: Self = Self(ptr::null_mut());

    pub fn new(on_result: impl FnOnce(Status, A) + Send + 'static) -> Self {
        Self(Box::into_raw(Box::new(Box::new(on_result))))
    }

    /// # Safety
    /// `self` comes from `new` and has not been consumed.
    pub unsafe fn discard(self) {
        // SAFETY: the caller's contract.
        drop(unsafe { Box::from_raw(self.0) });
    }

    /// # Safety
    /// As for `discard`.
    unsafe fn deliver(self, status: Status, read: impl FnOnce() -> Result<A, Status>) {
        // SAFETY: the caller's contract.
        let on_result = unsafe { Box::from_raw(self.0) };
        let (status, result) =
            catch_panic(read).map_or_else(|error| (error, A::default()), |result| (status, result));
        guard_or((), || {
            on_result(status, result);
            Ok(())
        });
    }
}

/// Copies a C array.
///
/// # Safety
/// As for [`slice()`].
pub unsafe fn copy_array<T: Element>(items: *const T, count: usize) -> Result<Vec<Value>, Status> {
    // SAFETY: the caller's contract.
    unsafe { slice(items, count) }?.iter().map(T::to_value).collect()
}

/// Copies a C array, and then calls the library's `release` function.
///
/// # Safety
/// The arguments are those of one callback.
unsafe fn copy_and_release<T: Element>(
    items: *const T,
    count: usize,
    release: Option<ReleaseCbFunc>,
    release_data: *mut c_void,
) -> Result<Vec<Value>, Status> {
    // SAFETY: the caller's contract.
    unsafe {
        let copies = copy_array(items, count);
        release.inspect(|release| release(release_data));
        copies
    }
}

/// Defines a `CallResult` from each row: the result's fields; the callback's arguments before and
/// after `cbdata`; the code that copies those; and the conversion of the copy to Python.
macro_rules! call_results {
    ($(
        $(#[$doc:meta])*
        $name:ident($field_type:ty) from ($($before:ident: $before_type:ty),*; $($after:ident: $after_type:ty),*) $read:block
        to |$py:ident, $fields:pat_param| [$($part:expr),*] $(, optional: $optional:literal)?;
    )*) => {$(
        $(#[$doc])*
        #[derive(Default)]
        pub struct $name(pub $field_type);

        impl CallResult for $name {
            type Callback = unsafe extern "C" fn(Status, $($before_type,)* CallbackData<Self>, $($after_type),*);
            $(const CALLBACK_IS_OPTIONAL: bool = $optional;)?
            const CALLBACK: Self::Callback = {
                unsafe extern "C" fn callback(
                    status: Status, $($before: $before_type,)* cbdata: CallbackData<$name>, $($after: $after_type),*
                ) {
                    // SAFETY: the library calls back once, with the arguments that the PMIx headers
                    // declare.
                    unsafe { cbdata.deliver(status, || Ok($name($read))) }
                }
                callback
            };

            fn into_python(self, $py: Python<'_>) -> PyResult<Vec<Object<'_>>> {
                let $fields = self.0;
                Ok(vec![$($part?),*])
            }
        }
    )*};
}

call_results! {
    /// Only a status.
    OpResult(()) from (;) {} to |_py, ()| [], optional: true;

    /// The value of a get.
    GetResult(Option<Value>)
    from (value: *const CValue;) { value.as_ref().map(CValue::to_value).transpose()? }
    to |py, value| [value.map(|value| to_python::convert_tagged_value(py, &value)).transpose()?.into_bound_py_any(py)];

    /// A list of infos.
    InfoResult(Vec<Value>)
    from (infos: *const CInfo, count: usize; release: Option<ReleaseCbFunc>, release_data: *mut c_void) {
        copy_and_release(infos, count, release, release_data)?
    }
    to |py, infos| [to_python::convert_list(py, &infos)];

    /// The values that a lookup found.
    LookupResult(Vec<Value>)
    from (data: *const Pdata, count: usize;) { copy_array(data, count)? }
    to |py, data| [to_python::convert_list(py, &data)];

    /// The name of a spawned job.
    SpawnResult(Option<String>)
    from (name: *const c_char;) { copy_c_string(name).filter(|name| !name.is_empty()) }
    to |py, name| [name.into_bound_py_any(py)];

    /// A credential, which the callback must free, and its attributes.
    CredentialResult((Value, Vec<Value>))
    from (bytes: *mut Bytes, infos: *const CInfo, count: usize;) {
        (std::mem::take(&mut *bytes).to_value()?, copy_array(infos, count)?)
    }
    to |py, (bytes, infos)| [to_python::convert_value(py, &bytes), to_python::convert_list(py, &infos)];

    /// The attributes of a credential's owner.
    ValidationResult(Vec<Value>)
    from (infos: *const CInfo, count: usize;) { copy_array(infos, count)? }
    to |py, infos| [to_python::convert_list(py, &infos)];

    /// The values that a rank has committed for other nodes.
    DmodexResult(Vec<u8>)
    from (data: *mut u8, size: usize;) { slice(data, size)?.to_vec() }
    to |py, data| [(PyBytes::new(py, &data), data.len()).into_bound_py_any(py)];

    /// The directives that prepare the nodes for an application.
    SetupResult(Vec<Value>)
    from (infos: *const CInfo, count: usize; release: Option<OpCbFunc<*mut c_void>>, release_data: *mut c_void) {
        let copies = copy_array(infos, count);
        release.inspect(|release| release(Status::SUCCESS, release_data));
        copies?
    }
    to |py, infos| [to_python::convert_list(py, &infos)];

    /// The distance to each device.
    DistanceResult(Vec<Value>)
    from (rows: *const DeviceDistance, count: usize; release: Option<ReleaseCbFunc>, release_data: *mut c_void) {
        copy_and_release(rows, count, release, release_data)?
    }
    to |py, rows| [to_python::convert_list(py, &rows)];
}
