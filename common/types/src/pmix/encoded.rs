//! The encoding in which a value is stored and packed.

use serde::Deserialize;

use super::{MAX_NESTING, Status, Value, decoding};
use crate::{encoding, limits::VALUE_BYTES};

/// A value exceeds one of the documented limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ValueLimitError {
    /// The value's encoding is longer than [`VALUE_BYTES`].
    #[error("a value exceeds the limit of {} MiB", VALUE_BYTES >> 20)]
    TooLarge,
    /// The value is nested deeper than [`MAX_NESTING`].
    #[error("a value exceeds the limit of {MAX_NESTING} levels of nesting, or contains itself")]
    TooDeep,
    /// The value has more array elements than the given maximum.
    #[error("a value exceeds the limit of {0} items")]
    TooManyItems(usize),
}

impl Value {
    /// Appends the value's encoding, which [`Encoded`] reads, to `buffer`.
    pub fn encode(&self, buffer: &mut Vec<u8>) {
        encoding::append(self, buffer);
    }

    /// Like [`encode`](Self::encode), but returns `ERR_NOMEM` if `buffer` cannot grow.
    pub fn try_encode(&self, buffer: &mut Vec<u8>) -> Result<(), Status> {
        encoding::try_append(self, buffer)
    }

    /// Returns the length of the value's encoding without encoding it. Fails if the value exceeds a
    /// limit.
    pub fn stored_len(&self) -> Result<usize, ValueLimitError> {
        /// The allowance for the type tag and the length of a byte object of the maximum size.
        const HEADER_BYTES: usize = 16;

        if !self.is_nested_within(MAX_NESTING) {
            return Err(ValueLimitError::TooDeep);
        }
        let len = postcard::serialized_size(self);
        let payload_len = self.as_bytes().map_or(0, <[u8]>::len);
        len.ok()
            .filter(|&len| len <= VALUE_BYTES + HEADER_BYTES && payload_len <= VALUE_BYTES)
            .ok_or(ValueLimitError::TooLarge)
    }

    fn is_nested_within(&self, max_depth: usize) -> bool {
        let nested = match self {
            Self::Info(info) => std::slice::from_ref(&info.value),
            Self::Array(_, values) | Self::Record(_, values) => values,
            _ => return true,
        };
        max_depth > 0 && nested.iter().all(|value| value.is_nested_within(max_depth - 1))
    }
}

/// An encoded value, borrowed from the memory that stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoded<'a>(pub &'a [u8]);

/// The contents of an encoded byte object or string, borrowed without a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Borrowed<'a> {
    /// The contents of a [`Value::Bytes`].
    Bytes(&'a [u8]),
    /// The contents of a [`Value::String`].
    String(&'a [u8]),
}

impl<'a> Encoded<'a> {
    /// Decodes the value into owned memory. Fails with `ERR_UNPACK_FAILURE` if the encoding is
    /// malformed, and with `ERR_NOMEM` if an allocation fails.
    pub fn decode(self) -> Result<Value, Status> {
        self.decode_first().map(|(value, _)| value)
    }

    /// Decodes the first of several concatenated values, and also returns the remaining bytes.
    pub fn decode_first(self) -> Result<(Value, Self), Status> {
        let (value, rest) =
            postcard::take_from_bytes(self.0).map_err(|_| decoding::take_error_status())?;
        Ok((value, Self(rest)))
    }

    /// Returns the contents without a copy, if the value is a byte object or a string.
    #[inline]
    pub fn borrowed(self) -> Option<Borrowed<'a>> {
        postcard::from_bytes(self.0).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DataType, Info, Proc, Rank};

    fn encode(value: &Value) -> Vec<u8> {
        let mut buffer = Vec::new();
        value.encode(&mut buffer);
        buffer
    }

    #[test]
    fn borrowed_returns_bytes_and_strings_without_a_copy() {
        let bytes = [0xff; 1000];
        let stored = encode(&bytes[..].into());
        assert_eq!(stored.len(), bytes.len() + 3);
        assert_eq!(Encoded(&stored).borrowed(), Some(Borrowed::Bytes(&bytes)));
        let stored = encode(&Value::String(b"caf\xe9".into()));
        assert_eq!(Encoded(&stored).borrowed(), Some(Borrowed::String(b"caf\xe9")));
        assert_eq!(Encoded(&encode(&7u32.into())).borrowed(), None);
    }

    #[test]
    fn decode_rejects_every_truncated_encoding() {
        let members = Info::new("members", vec![Proc::new("job", Rank(3))]);
        let value = Value::from(vec![members, Info::new("blob", vec![1u8, 2, 3])]);
        let stored = encode(&value);
        assert_eq!(Encoded(&stored).decode(), Ok(value));
        for end in 0..stored.len() {
            assert_eq!(Encoded(&stored[..end]).decode(), Err(Status::ERR_UNPACK_FAILURE));
        }
    }

    #[test]
    fn decode_and_stored_len_reject_excessive_nesting() {
        let wrap = |nested| Value::Array(DataType::VALUE, vec![nested]);
        let deepest = (0..MAX_NESTING).fold(Value::Undef, |nested, _| wrap(nested));
        assert!(Encoded(&encode(&wrap(deepest.clone()))).decode().is_err());
        assert_eq!(wrap(deepest.clone()).stored_len(), Err(ValueLimitError::TooDeep));
        assert_eq!(deepest.stored_len(), Ok(encode(&deepest).len()));
        assert_eq!(Encoded(&encode(&deepest)).decode(), Ok(deepest));
    }
}
