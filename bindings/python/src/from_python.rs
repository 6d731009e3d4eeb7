//! Converts Python objects to values. A wrong type raises an exception that names the expected one.

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use pyo3::{
    exceptions::{PyMemoryError, PyTypeError, PyValueError},
    intern,
    prelude::*,
    pybacked::PyBackedBytes,
    types::{PyBool, PyBytes, PyDict, PyMapping, PyMemoryView, PyString},
};
use wireup_abi::types::{CInfo, kind};
use wireup_types::{DataType, Info, MAX_NESTING, Proc, Rank, Status, Value, alloc_check, nested};

use crate::{
    Object,
    records::{Field, get_fields},
};

/// The error for an object that is not `expected`.
pub fn type_error(expected: &str, object: &Object<'_>) -> PyErr {
    let found = object.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("expected {expected}, not {found}"))
}

/// Builds a `MemoryError`.
pub fn memory_error(_: Status) -> PyErr {
    PyMemoryError::new_err(())
}

/// Copies `bytes`, with capacity for a NUL terminator.
fn copy_bytes(bytes: &[u8]) -> PyResult<Vec<u8>> {
    alloc_check::check_cumulative(bytes.len()).map_err(memory_error)?;
    let mut copy = Vec::with_capacity(bytes.len() + 1);
    copy.extend_from_slice(bytes);
    Ok(copy)
}

/// Returns `object[key]`, or `None` if the key is missing.
fn get_optional<'py>(object: &Object<'py>, key: &Bound<'py, PyString>) -> PyResult<Object<'py>> {
    if let Ok(dict) = object.cast::<PyDict>() {
        return Ok(dict.get_item(key)?.unwrap_or_else(|| object.py().None().into_bound(key.py())));
    }
    match object.cast::<PyMapping>() {
        Ok(mapping) => mapping.call_method1("get", (key,)),
        Err(_) => Err(type_error(&format!("a dict with '{key}'"), object)),
    }
}

fn get_required<'py>(object: &Object<'py>, key: &Bound<'py, PyString>) -> PyResult<Object<'py>> {
    let found = get_optional(object, key)?;
    if found.is_none() && !object.contains(key)? {
        return Err(PyTypeError::new_err(format!("'{key}' is missing from {object}")));
    }
    Ok(found)
}

macro_rules! field {
    ($object:ident[$key:literal]) => {
        get_required($object, intern!($object.py(), $key))?
    };
    ($object:ident.get($key:literal)) => {
        get_optional($object, intern!($object.py(), $key))?
    };
}

/// The bytes of a `str`, or of the `bytes` that older bindings use for keys.
pub fn extract_string(object: &Object<'_>) -> PyResult<Vec<u8>> {
    let text = match (object.cast::<PyString>(), object.cast::<PyBytes>()) {
        (Ok(text), _) => match text.to_cow() {
            Ok(text) => copy_bytes(text.as_bytes())?,
            Err(_) => object.extract::<OsString>()?.into_vec(),
        },
        (_, Ok(bytes)) => copy_bytes(bytes.as_bytes())?,
        _ => return Err(type_error("a str", object)),
    };
    if text.contains(&0) {
        return Err(PyValueError::new_err("a string cannot contain NUL; use PMIX_BYTE_OBJECT"));
    }
    Ok(text)
}

fn extract_name(object: &Object<'_>) -> PyResult<String> {
    String::from_utf8(extract_string(object)?)
        .map_err(|_| PyValueError::new_err("a name must be UTF-8"))
}

/// Converts the items of a list or other iterable to type `tag`. `None` is an empty list.
pub fn convert_list(object: &Object<'_>, tag: DataType) -> PyResult<Vec<Value>> {
    if object.is_none() {
        return Ok(Vec::new());
    }
    // A dict or str is iterable too, but passing one is a mistake.
    let is_single = object.is_instance_of::<PyDict>() || object.is_instance_of::<PyString>();
    let items = object.try_iter().ok().filter(|_| !is_single);
    let items = items.ok_or_else(|| type_error(&format!("a list of {tag}"), object))?;
    let mut values = Vec::new();
    let mut add = |value| alloc_check::try_push(&mut values, value).map_err(memory_error);
    with_nesting_limit(|| items.into_iter().try_for_each(|item| add(convert_value(&item?, tag)?)))?;
    Ok(values)
}

fn with_nesting_limit<T>(read: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    nested(read).map_err(|_| {
        PyValueError::new_err(format!("a value is nested more than {MAX_NESTING} levels deep"))
    })?
}

/// Converts `object` to type `tag`. A `PMIX_VALUE` is a dictionary that names its own type.
pub fn convert_value(object: &Object<'_>, tag: DataType) -> PyResult<Value> {
    use DataType as T;
    Ok(match tag {
        T::VALUE => {
            let tag = DataType(field!(object["val_type"]).extract()?);
            let value = field!(object["value"]);
            with_nesting_limit(|| convert_value(&value, tag))?
        }
        T::UNDEF => Value::Undef,
        T::BOOL => Value::Bool(extract_flag(object)?),
        T::BYTE => Value::Byte(object.extract()?),
        T::SIZE => Value::Size(object.extract()?),
        T::PID => Value::Pid(object.extract()?),
        T::INT => Value::Int(object.extract()?),
        T::INT8 => Value::I8(object.extract()?),
        T::INT16 => Value::I16(object.extract()?),
        T::INT32 => Value::I32(object.extract()?),
        T::INT64 => Value::I64(object.extract()?),
        T::UINT => Value::Uint(object.extract()?),
        T::UINT8 => Value::U8(object.extract()?),
        T::UINT16 => Value::U16(object.extract()?),
        T::UINT32 => Value::U32(object.extract()?),
        T::UINT64 => Value::U64(object.extract()?),
        T::FLOAT => Value::Float(object.extract()?),
        T::DOUBLE => Value::Double(object.extract()?),
        T::TIME => Value::Time(object.extract()?),
        T::STATUS => Status(object.extract()?).into(),
        T::PROC_RANK => Rank(object.extract()?).into(),
        T::REGEX => Value::String(extract_bytes(object)?.into()),
        T::STRING if object.is_none() => Value::Null(tag),
        T::STRING => Value::String(extract_string(object)?.into()),
        T::PROC_NSPACE => Value::Namespace(extract_name(object)?),
        T::BYTE_OBJECT => Value::Bytes(extract_bytes(object)?),
        T::PROC => {
            let namespace = extract_name(&field!(object["nspace"]))?;
            Proc::new(namespace, Rank(field!(object["rank"]).extract()?)).into()
        }
        T::INFO => extract_info(object)?.into(),
        T::PDATA => {
            let (proc, key) =
                (convert_value(&field!(object["proc"]), T::PROC)?, extract_key(object)?);
            Value::Record(tag, vec![proc, key.into(), convert_value(object, T::VALUE)?])
        }
        T::DATA_ARRAY => {
            let tag = DataType(field!(object["type"]).extract()?);
            Value::Array(tag, convert_list(&field!(object["array"]), tag)?)
        }
        T::PROC_CPUSET => {
            Value::Record(tag, vec![extract_cpu_list(&field!(object["cpus"]))?.into()])
        }
        _ => match get_fields(tag) {
            Some(fields) => Value::Record(tag, convert_record(object, fields)?),
            // Except for pointers, the remaining types that `pmix_value_t` stores inline are
            // enumerations.
            None if kind(tag).is_ok_and(|kind| kind.is_inline() && kind.size() <= 8)
                && tag != T::POINTER =>
            {
                Value::Code(tag, object.extract()?)
            }
            None => {
                return Err(PyTypeError::new_err(format!("{tag} cannot be converted from Python")));
            }
        },
    })
}

/// Returns the "key" item of a dictionary, and ignores its other items.
pub fn extract_key(object: &Object<'_>) -> PyResult<String> {
    extract_name(&field!(object["key"]))
}

fn extract_info(object: &Object<'_>) -> PyResult<Info> {
    let flags = field!(object.get("flags")).extract::<Option<u32>>()?.unwrap_or(0);
    Ok(Info {
        required: flags & CInfo::REQUIRED != 0,
        qualifier: flags & CInfo::QUALIFIER != 0,
        ..Info::new(extract_key(object)?, convert_value(object, DataType::VALUE)?)
    })
}

fn extract_flag(object: &Object<'_>) -> PyResult<bool> {
    let read = match object.cast::<PyBool>() {
        Ok(flag) => Some(flag.is_true()),
        Err(_) => match extract_string(object) {
            Ok(word) => Value::String(word.into()).as_flag(),
            Err(_) => object.extract::<i64>().ok().map(|number| number != 0),
        },
    };
    read.ok_or_else(|| type_error("a bool", object))
}

/// Reads `{"bytes": data}`, or `data` alone.
fn extract_bytes(object: &Object<'_>) -> PyResult<Vec<u8>> {
    let inner = if object.is_instance_of::<PyDict>() { &field!(object["bytes"]) } else { object };
    if let Ok(bytes) = inner.extract::<PyBackedBytes>() {
        copy_bytes(&bytes)
    } else if let Ok(view) = PyMemoryView::from(inner) {
        copy_bytes(&view.call_method0("tobytes")?.extract::<PyBackedBytes>()?)
    } else if let Ok(text) = inner.cast::<PyString>() {
        copy_bytes(text.to_cow()?.as_bytes())
    } else {
        Err(type_error("bytes", inner))
    }
}

/// Reads a string such as `"0-3,8"`, or a list of numbers and ranges.
fn extract_cpu_list(object: &Object<'_>) -> PyResult<String> {
    let word =
        |item: Object<'_>| item.extract::<u32>().map(|n| n.to_string()).or(extract_name(&item));
    extract_name(object).or_else(|_| {
        let words: PyResult<Vec<_>> = object.try_iter()?.map(|item| word(item?)).collect();
        Ok(words?.join(","))
    })
}

fn convert_record(object: &Object<'_>, fields: &[(&str, Field)]) -> PyResult<Vec<Value>> {
    let read = |&(name, field): &(&str, Field)| {
        let key = &PyString::new(object.py(), name);
        match field {
            Field::One(DataType::STRING) => {
                convert_value(&get_optional(object, key)?, DataType::STRING)
            }
            Field::One(tag) => convert_value(&get_required(object, key)?, tag),
            Field::List(tag) => {
                Ok(Value::Array(tag, convert_list(&get_optional(object, key)?, tag)?))
            }
            Field::Character => u8::try_from(get_required(object, key)?.extract::<char>()?)
                .map(Value::Byte)
                .map_err(|_| PyValueError::new_err(format!("'{name}' must fit in one byte"))),
        }
    };
    fields.iter().map(read).collect()
}
