//! Python arguments converted to C types. Each owns its memory, and can be used without the GIL.

use std::{
    ffi::{CString, c_char},
    ptr,
};

use pyo3::{exceptions::PyValueError, prelude::*};
use wireup_abi::{
    heap::{Argv, MallocArray},
    types::{CInfo, CProc, Element},
};
use wireup_types::{DataType, Info, MAX_KEY_LEN, MAX_NAME_LEN, Rank, Status, Value};

use crate::{Object, from_python, identity::get_own_proc};

/// Implements `FromPyObject`.
macro_rules! argument {
    ($name:ident $(<$element:ident>)?, |$object:ident| $read:expr) => {
        impl<'py, $($element: Element)?> FromPyObject<'_, 'py> for $name $(<$element>)? {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
                let $object: &Object<'py> = &object;
                $read
            }
        }
    };
}

/// Converts the error of a value that has the right Python type but no C representation.
fn conversion_error(status: Status) -> PyErr {
    PyValueError::new_err(match status {
        Status::ERR_BAD_PARAM => format!(
            "a key is over {MAX_KEY_LEN} bytes, a namespace is over {MAX_NAME_LEN}, or a list of \
             CPUs is malformed"
        ),
        Status::ERR_NOMEM => return from_python::memory_error(status),
        Status::ERR_TYPE_MISMATCH => "a value is out of the range of its type".into(),
        other => format!("a value cannot be passed to the library: {other}"),
    })
}

/// A string.
pub struct Str(CString);

argument!(Str, |object| Ok(Self(CString::new(from_python::extract_string(object)?)?)));

impl Str {
    pub fn as_ptr(&self) -> *const c_char {
        self.0.as_ptr()
    }

    pub fn or_null(this: &Option<Self>) -> *const c_char {
        this.as_ref().map_or(ptr::null(), Self::as_ptr)
    }
}

/// One structure.
pub struct StructArg<T>(pub T);

argument!(StructArg<T>, |object| {
    T::from_value(&from_python::convert_value(object, T::TYPE)?).map(Self).map_err(conversion_error)
});

impl<T> StructArg<T> {
    pub fn or_null(this: &Option<Self>) -> *const T {
        this.as_ref().map_or(ptr::null(), |argument| &argument.0)
    }
}

/// A list of structures. `None` is an empty list.
pub struct ArrayArg<T>(MallocArray<T>);

/// A list of processes.
pub type Procs = ArrayArg<CProc>;
/// A list of `pmix_info_t`.
pub type Infos = ArrayArg<CInfo>;

argument!(ArrayArg<T>, |object| Self::new(&from_python::convert_list(object, T::TYPE)?));

impl<T: Element> ArrayArg<T> {
    pub fn new(values: &[Value]) -> PyResult<Self> {
        MallocArray::collect(values.iter().map(T::from_value)).map(Self).map_err(conversion_error)
    }

    pub fn as_ptr(&self) -> *const T {
        self.0.as_ptr()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

/// Directives that the binding inspects before it passes them to the library.
#[derive(Default)]
pub struct Directives(pub Vec<Value>);

argument!(Directives, |object| from_python::convert_list(object, DataType::INFO).map(Self));

impl Directives {
    /// Removes the directives named `key`, and returns whether any was true.
    pub fn take_flag(&mut self, key: &str) -> bool {
        let has_key = |value: &mut Value| value.infos().any(|info| info.key == key);
        let is_on = |value: &Value| value.infos().any(|info| info.value.as_flag() == Some(true));
        self.0.extract_if(.., has_key).filter(is_on).count() > 0
    }

    /// Converts the directives to C, and adds `flag` with the value true.
    pub fn to_infos_with_flag(&self, flag: Option<&'static str>) -> PyResult<Infos> {
        let flag = flag.map(|key| Info::new(key, true).into());
        let values: Vec<&Value> = self.0.iter().chain(&flag).collect();
        MallocArray::collect(values.into_iter().map(CInfo::from_value))
            .map(ArrayArg)
            .map_err(conversion_error)
    }
}

/// A list of processes in which an empty list means the caller's namespace. In C it would not.
pub struct Members(pub Procs);

argument!(Members, |object| {
    let mut procs = from_python::convert_list(object, DataType::PROC)?;
    if procs.is_empty() {
        procs.extend(get_own_proc().map(|me| me.with_rank(Rank::WILDCARD).into()));
    }
    Procs::new(&procs).map(Self)
});

/// A list of keys.
pub struct Keys(pub Argv);

argument!(Keys, |object| {
    let keys = Value::Array(DataType::STRING, from_python::convert_list(object, DataType::STRING)?);
    Argv::from_value(&keys).map(Self).map_err(conversion_error)
});

/// A callback or an event handler.
pub struct Callable(pub Py<PyAny>);

argument!(Callable, |object| match object.is_callable() {
    true => Ok(Self(object.clone().unbind())),
    false => Err(from_python::type_error("a function", object)),
});
