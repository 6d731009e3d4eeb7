//! Deserializers for the variable-size parts of a value. The input determines their sizes, so each
//! allocation is checked first.

use std::{cell::Cell, fmt};

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

use super::{Status, Value, alloc_check, nesting};

thread_local! {
    // postcard's error type cannot carry a status, so this flag records the cause.
    static IS_OUT_OF_MEMORY: Cell<bool> = const { Cell::new(false) };
}

fn record_out_of_memory<E: Error>(status: Status) -> E {
    IS_OUT_OF_MEMORY.set(true);
    E::custom(status)
}

/// Returns the status for the decoding error that this thread has just encountered, and resets it.
pub(super) fn take_error_status() -> Status {
    if IS_OUT_OF_MEMORY.take() { Status::ERR_NOMEM } else { Status::ERR_UNPACK_FAILURE }
}

pub(super) fn deserialize_bytes<'de, D: Deserializer<'de>, T: From<Vec<u8>>>(
    input: D,
) -> Result<T, D::Error> {
    let bytes = <&[u8]>::deserialize(input)?;
    alloc_check::check_cumulative(bytes.len()).map_err(record_out_of_memory)?;
    Ok(bytes.to_vec().into())
}

pub(super) fn deserialize_values<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Vec<Value>, D::Error> {
    struct ValueList(Vec<Value>);

    impl<'de> Deserialize<'de> for ValueList {
        fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
            input.deserialize_seq(Self(Vec::new()))
        }
    }

    impl<'de> Visitor<'de> for ValueList {
        type Value = Self;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("values")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut input: A) -> Result<Self, A::Error> {
            self.0.reserve_exact(input.size_hint().unwrap_or(0).min(64));
            while let Some(value) = input.next_element()? {
                alloc_check::try_push(&mut self.0, value).map_err(record_out_of_memory)?;
            }
            Ok(self)
        }
    }

    nesting::deserialize(input).map(|ValueList(values)| values)
}
