//! Serialization with postcard, appended to an existing buffer.

use std::{collections::TryReserveError, convert::Infallible, io};

use postcard::ser_flavors::Flavor;
use serde::Serialize;

use crate::Status;

/// Appends the encoding of `message` to `buffer`.
pub fn append(message: &impl Serialize, buffer: &mut Vec<u8>) {
    *buffer = postcard::serialize_with_flavor(message, std::mem::take(buffer))
        .expect("every wireup type has a postcard encoding");
}

/// Like [`append`], but returns `ERR_NOMEM` if `buffer` cannot grow.
pub fn try_append(message: &impl Serialize, buffer: &mut Vec<u8>) -> Result<(), Status> {
    postcard::serialize_with_flavor(message, FallibleBuffer(buffer)).map_err(|_| Status::ERR_NOMEM)
}

/// Writes the encoding of `message` to `stream`, with one call for each byte string.
pub fn write(message: &impl Serialize, stream: impl io::Write) -> io::Result<()> {
    postcard::serialize_with_flavor(message, Stream(stream))
        .map_err(|_| io::ErrorKind::BrokenPipe.into())
}

struct Stream<W>(W);

impl<W: io::Write> Flavor for Stream<W> {
    type Output = ();
    type PushError = io::Error;
    type FinalizeError = io::Error;

    fn try_push(&mut self, byte: u8) -> io::Result<()> {
        self.try_extend(&[byte])
    }

    fn try_extend(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    fn finalize(mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Appends to a vector, and reports an allocation failure instead of aborting the process.
#[derive(Debug)]
pub struct FallibleBuffer<'a>(pub &'a mut Vec<u8>);

impl io::Write for FallibleBuffer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.try_extend(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Flavor for FallibleBuffer<'_> {
    type Output = ();
    type PushError = TryReserveError;
    type FinalizeError = Infallible;

    #[inline]
    fn try_push(&mut self, byte: u8) -> Result<(), TryReserveError> {
        self.try_extend(&[byte])
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> Result<(), TryReserveError> {
        self.0.try_reserve(bytes.len())?;
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finalize(self) -> Result<(), Infallible> {
        Ok(())
    }
}
