//! Loading, unloading, copying and comparing values.

use std::cmp::Ordering;
use std::ffi::c_void;
use std::{ptr, slice};

use wireup_types::{DataType, Status, Value};

use crate::Result;
use crate::boundary::{Out, guard, guard_or, require};
use crate::heap::{Bytes, MallocString};
use crate::types::{CValue, Element, kind};

/// A `pmix_boolean_t`.
#[repr(C)]
pub enum Boolean {
    True,
    False,
    NonBool,
}

/// A `pmix_value_cmp_t`.
#[repr(C)]
enum Comparison {
    Equal = 0,
    FirstGreater = 1,
    SecondGreater = 2,
    TypesDiffer = 3,
    NotAvailable = 5,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Value_load(
    value: Out<CValue>,
    data: *const c_void,
    tag: DataType,
) -> Status {
    // SAFETY: the caller's contract.
    guard(|| value.set(unsafe { CValue::load(data, tag) }?))
}

/// For a number or a name, `*data` must point to your storage for one item. For any other type,
/// `*data` receives a new copy that you must free; for a byte object, that is the bytes themselves.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Value_unload(
    value: Option<&CValue>,
    data: Out<*mut c_void>,
    size: Out<usize>,
) -> Status {
    guard(|| {
        let value = match require(value)?.to_value()? {
            Value::Record(
                DataType::COMPRESSED_STRING | DataType::COMPRESSED_BYTE_OBJECT,
                mut fields,
            ) => fields.remove(0),
            other => other,
        };
        let kind = kind(value.data_type())?;
        data.check_non_null().and(size.check_non_null())?;
        let (address, length) = match &value {
            Value::Undef => return Err(Status::ERR_UNKNOWN_DATA_TYPE),
            Value::Null(_) => (ptr::null_mut(), 0),
            Value::Pointer(address) => (ptr::with_exposed_provenance_mut(*address), kind.size()),
            Value::String(text) => (MallocString::new(text)?.into_raw().cast(), text.len()),
            Value::Bytes(bytes) => (Bytes::copy(bytes)?.into_raw().cast(), bytes.len()),
            // SAFETY: for these types `*data` is an input that points to storage for one item.
            _ if is_flat(&value) => unsafe {
                let storage = data.get_caller_storage()?.as_ptr();
                kind.write(&value, storage)?;
                (storage, kind.size())
            },
            _ => (kind.write_array(slice::from_ref(&value))?, kind.size()),
        };
        data.set(address).and(size.set(length))
    })
}

/// Whether C's form of `value` owns no memory.
fn is_flat(value: &Value) -> bool {
    match value {
        Value::Record(tag, _) => *tag == DataType::TIMEVAL,
        Value::Array(..) | Value::Info(_) => false,
        _ => true,
    }
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Value_xfer(target: Out<CValue>, source: Option<&CValue>) -> Status {
    guard(|| target.set(require(source)?.duplicate()?))
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Value_true(value: Option<&CValue>) -> Boolean {
    let Some(value) = value else { return Boolean::False };
    match guard_or(None, || Ok(value.to_value()?.as_flag())) {
        Some(true) => Boolean::True,
        Some(false) => Boolean::False,
        None => Boolean::NonBool,
    }
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Value_compare(a: Option<&CValue>, b: Option<&CValue>) -> Comparison {
    guard_or(Comparison::NotAvailable, || {
        let (a, b) = (require(a)?.to_value()?, require(b)?.to_value()?);
        if a.data_type() != b.data_type() {
            return Ok(Comparison::TypesDiffer);
        }
        Ok(match compare_values(&a, &b)? {
            Ordering::Equal => Comparison::Equal,
            Ordering::Greater => Comparison::FirstGreater,
            Ordering::Less => Comparison::SecondGreater,
        })
    })
}

/// Numbers and strings have their natural order, and the rest an arbitrary but fixed one.
fn compare_values(a: &Value, b: &Value) -> Result<Ordering> {
    let encode = |value: &Value| {
        let mut bytes = Vec::new();
        value.try_encode(&mut bytes).map(|()| bytes)
    };
    let float = |value| as_float(value).unwrap_or_default();
    let natural = (a.as_integer(), a.as_bytes(), a.as_str())
        .cmp(&(b.as_integer(), b.as_bytes(), b.as_str()))
        .then_with(|| float(a).total_cmp(&float(b)));
    Ok(if natural.is_eq() { encode(a)?.cmp(&encode(b)?) } else { natural })
}

fn as_float(value: &Value) -> Option<f64> {
    match *value {
        Value::Float(float) => Some(float.into()),
        Value::Double(float) => Some(float),
        _ => value.as_integer().map(|integer| integer as f64),
    }
}

/// Converts a number to the type that `tag` names. An integer type must hold it exactly.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Value_get_number(
    value: Option<&CValue>,
    number: Out<c_void>,
    tag: DataType,
) -> Status {
    guard(|| {
        number.check_non_null()?;
        let converted = convert_number(&require(value)?.to_value()?, tag)?;
        // SAFETY: `number` points to storage for the type `tag`.
        unsafe { kind(tag)?.write(&converted, number.as_ptr()) }
    })
}

fn convert_number(value: &Value, tag: DataType) -> Result<Value> {
    let float = require(as_float(value))?;
    Ok(match tag {
        DataType::FLOAT if float.is_finite() && (float as f32).is_infinite() => {
            return Err(Status::ERR_LOST_PRECISION);
        }
        DataType::FLOAT => Value::Float(float as f32),
        DataType::DOUBLE => Value::Double(float),
        DataType::SIZE => Value::Size(convert_exactly(value)?),
        DataType::PID => Value::Pid(convert_exactly(value)?),
        DataType::INT => Value::Int(convert_exactly(value)?),
        DataType::INT8 => Value::I8(convert_exactly(value)?),
        DataType::INT16 => Value::I16(convert_exactly(value)?),
        DataType::INT32 => Value::I32(convert_exactly(value)?),
        DataType::INT64 => Value::I64(convert_exactly(value)?),
        DataType::UINT => Value::Uint(convert_exactly(value)?),
        DataType::UINT8 => Value::U8(convert_exactly(value)?),
        DataType::UINT16 => Value::U16(convert_exactly(value)?),
        DataType::UINT32 => Value::U32(convert_exactly(value)?),
        DataType::UINT64 => Value::U64(convert_exactly(value)?),
        DataType::PROC_RANK => wireup_types::Rank(convert_exactly(value)?).into(),
        DataType::STATUS => Status(convert_exactly(value)?).into(),
        _ => return Err(Status::ERR_BAD_PARAM),
    })
}

fn convert_exactly<T: TryFrom<i128>>(value: &Value) -> Result<T> {
    let integral_float =
        || as_float(value).filter(|float| float.fract() == 0.0).map(|float| float as i128);
    let integer = value.as_integer().or_else(integral_float).ok_or(Status::ERR_LOST_PRECISION)?;
    T::try_from(integer).map_err(|_| match T::try_from(-1) {
        Err(_) if integer < 0 => Status::ERR_CHANGE_SIGN,
        _ => Status::ERR_LOST_PRECISION,
    })
}
