//! Converts values to Python objects.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use pyo3::{
    IntoPyObjectExt, intern,
    prelude::*,
    types::{PyBytes, PyDict, PyList},
};
use wireup_abi::types::CInfo;
use wireup_topology::CpuSet;
use wireup_types::{DataType, Value};

use crate::{
    Object,
    records::{Field, get_fields},
};

macro_rules! dict {
    ($py:ident; $($key:literal: $value:expr),* $(,)?) => {{
        let dict = PyDict::new($py);
        $(dict.set_item(intern!($py, $key), $value)?;)*
        dict.into_any()
    }};
}

/// `{"value": ..., "val_type": ...}`
pub fn convert_tagged_value<'py>(py: Python<'py>, value: &Value) -> PyResult<Object<'py>> {
    Ok(dict! { py; "value": convert_value(py, value)?, "val_type": value.data_type().0 })
}

/// A list of values without their types.
pub fn convert_list<'py>(py: Python<'py>, values: &[Value]) -> PyResult<Object<'py>> {
    let items =
        values.iter().map(|value| convert_value(py, value)).collect::<PyResult<Vec<_>>>()?;
    Ok(PyList::new(py, items)?.into_any())
}

/// A value without its type.
pub fn convert_value<'py>(py: Python<'py>, value: &Value) -> PyResult<Object<'py>> {
    match value {
        Value::Undef | Value::Null(_) => Ok(py.None().into_bound(py)),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Float(real) => real.into_bound_py_any(py),
        Value::Double(real) => real.into_bound_py_any(py),
        // Bytes that are not UTF-8 are escaped as in file names, so the string can be put again.
        Value::String(text) => OsStr::from_bytes(text).into_bound_py_any(py),
        Value::Namespace(name) => name.into_bound_py_any(py),
        Value::Bytes(bytes) => {
            Ok(dict! { py; "bytes": PyBytes::new(py, bytes), "size": bytes.len() })
        }
        Value::Pointer(address) => address.into_bound_py_any(py),
        Value::Scope(scope) => (*scope as u8).into_bound_py_any(py),
        Value::Range(range) => (*range as u8).into_bound_py_any(py),
        Value::Proc(proc) => Ok(dict! { py; "nspace": &*proc.namespace, "rank": proc.rank.0 }),
        Value::Info(info) => Ok(dict! { py;
            "key": &*info.key,
            "flags": u32::from(info.required) * CInfo::REQUIRED
                + u32::from(info.qualifier) * CInfo::QUALIFIER,
            "value": convert_value(py, &info.value)?,
            "val_type": info.value.data_type().0,
        }),
        Value::Array(DataType::VALUE, values) => {
            let items: PyResult<Vec<_>> =
                values.iter().map(|value| convert_tagged_value(py, value)).collect();
            Ok(dict! { py; "type": DataType::VALUE.0, "array": items? })
        }
        Value::Array(tag, values) => {
            Ok(dict! { py; "type": tag.0, "array": convert_list(py, values)? })
        }
        Value::Record(tag, values) => convert_record(py, *tag, values),
        integer => integer.as_integer().into_bound_py_any(py),
    }
}

fn convert_record<'py>(py: Python<'py>, tag: DataType, values: &[Value]) -> PyResult<Object<'py>> {
    match (tag, values, get_fields(tag)) {
        (DataType::PDATA, [proc, key, value], _) => Ok(dict! { py;
            "proc": convert_value(py, proc)?,
            "key": convert_value(py, key)?,
            "value": convert_value(py, value)?,
            "val_type": value.data_type().0,
        }),
        (DataType::PROC_CPUSET, ..) => {
            let cpus = values.first().and_then(|list| list.as_str()?.parse::<CpuSet>().ok());
            let cpus: Vec<_> = cpus.iter().flat_map(CpuSet::iter).collect();
            Ok(dict! { py; "source": "hwloc", "cpus": cpus })
        }
        (_, _, Some(fields)) => {
            let dict = PyDict::new(py);
            for (&(name, field), value) in fields.iter().zip(values) {
                match (field, value) {
                    (Field::List(_), Value::Array(_, items)) => {
                        dict.set_item(name, convert_list(py, items)?)
                    }
                    (Field::Character, &Value::Byte(code)) => dict.set_item(name, char::from(code)),
                    _ => dict.set_item(name, convert_value(py, value)?),
                }?;
            }
            Ok(dict.into_any())
        }
        _ => convert_list(py, values),
    }
}
