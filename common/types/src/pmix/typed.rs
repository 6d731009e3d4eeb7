//! Conversions from [`Value`] to Rust types. A conversion that fails returns `ERR_TYPE_MISMATCH`.

use super::{Info, Proc, Rank, Status, Value};

macro_rules! try_from {
    ($($($target:ty),*: |$value:ident| $conversion:expr;)*) => {$($(
        impl TryFrom<Value> for $target {
            type Error = Status;

            fn try_from($value: Value) -> Result<Self, Status> {
                $conversion.ok_or(Status::ERR_TYPE_MISMATCH)
            }
        }
    )*)*};
}

try_from! {
    // Any integer type converts if the number is in range, so that a caller need not know that
    // `LOCAL_RANK` has 16 bits.
    i8, i16, i32, i64, u8, u16, u32, u64, usize: |value| value.as_integer().and_then(narrow_integer);
    Rank: |value| value.as_integer().and_then(narrow_integer).map(Rank);
    bool: |value| value.as_flag();
    f32: |value| if let Value::Float(number) = value { Some(number) } else { None };
    f64: |value| match value {
        Value::Float(number) => Some(number.into()),
        Value::Double(number) => Some(number),
        _ => None,
    };
    String: |value| value.as_str().map(str::to_owned);
    Vec<u8>: |value| match value {
        Value::Bytes(bytes) => Some(bytes),
        Value::String(text) => Some(text.into()),
        _ => None,
    };
    Proc: |value| if let Value::Proc(proc) = value { Some(proc) } else { None };
    Info: |value| if let Value::Info(info) = value { Some(*info) } else { None };
    Vec<Proc>, Vec<Info>: |value| convert_elements(value);
}

fn narrow_integer<T: TryFrom<i128>>(number: i128) -> Option<T> {
    number.try_into().ok()
}

fn convert_elements<T: TryFrom<Value>>(value: Value) -> Option<Vec<T>> {
    let Value::Array(_, elements) = value else { return None };
    elements.into_iter().map(|element| element.try_into().ok()).collect()
}
