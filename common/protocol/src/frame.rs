//! The framing of messages on a byte stream.
//!
//! A frame is the length of its body, as a 32-bit little-endian integer, followed by the body: one
//! message in postcard's encoding. A receiver rejects a length above [`MAX_LEN`]. postcard encodes
//! fields and enum variants by position, so reordering them changes the format and requires a new
//! [`VERSION`](crate::VERSION).

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes, BytesMut};
use serde::{Serialize, de::DeserializeOwned};

use wireup_types::{Status, alloc_check, encoding};

/// The maximum length of a frame's body, in bytes.
pub const MAX_LEN: usize = 1 << 30;
/// A larger frame is worth handling without a copy, and its buffer is not retained.
pub const LARGE_FRAME_BYTES: usize = 16 << 10;
const HEADER_BYTES: usize = size_of::<u32>();

/// Appends `message` to `buffer` without a length prefix.
pub fn encode_unframed(message: &impl Serialize, buffer: &mut Vec<u8>) {
    encoding::append(message, buffer);
}

/// Appends `message` to `buffer` as one frame.
pub fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) {
    let start = buffer.len();
    buffer.extend_from_slice(&[0; HEADER_BYTES]);
    encode_unframed(message, buffer);
    write_length_prefix(buffer, start);
}

/// Like [`encode`], but returns `ERR_NOMEM` if `buffer` cannot grow.
pub fn try_encode(message: &impl Serialize, buffer: &mut Vec<u8>) -> Result<(), Status> {
    let start = buffer.len();
    buffer.extend_from_slice(&[0; HEADER_BYTES]);
    encoding::try_append(message, buffer)?;
    write_length_prefix(buffer, start);
    Ok(())
}

/// Writes the length prefix of the frame that begins at `start` and ends with `buffer`.
fn write_length_prefix(buffer: &mut [u8], start: usize) {
    let len = u32::try_from(buffer.len() - start - HEADER_BYTES).unwrap_or(u32::MAX);
    buffer[start..start + HEADER_BYTES].copy_from_slice(&len.to_le_bytes());
}

/// Returns the length of the frame for `message`, including the length prefix.
pub fn encoded_len(message: &impl Serialize) -> usize {
    HEADER_BYTES
        + postcard::serialized_size(message).expect("every wireup type has a postcard encoding")
}

/// Decodes a frame's body.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Writes one frame to a blocking stream.
pub fn write(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = Vec::new();
    encode(message, &mut frame);
    stream.write_all(&frame)
}

/// Like [`write()`], but passes long byte strings to `stream` without a copy, and the rest in pieces.
pub fn write_in_pieces(stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut stream = io::BufWriter::new(stream);
    let len = u32::try_from(encoded_len(message) - HEADER_BYTES).unwrap_or(u32::MAX);
    stream.write_all(&len.to_le_bytes())?;
    let result = encoding::write(message, &mut stream);
    // After an error, the destructor would try to write again.
    drop(stream.into_parts());
    result
}

/// Reads one frame from a blocking stream, and consumes no byte after that frame.
pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header)?;
    let len = parse_body_len(header)?;
    let mut body = Vec::new();
    if stream.take(len as u64).read_to_end(&mut body)? < len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    decode(&body)
}

fn parse_body_len(header: [u8; HEADER_BYTES]) -> io::Result<usize> {
    match u32::from_le_bytes(header) as usize {
        len @ ..=MAX_LEN => Ok(len),
        len => Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("a message of {len} bytes exceeds the limit of {MAX_LEN}"),
        )),
    }
}

/// Reassembles frames from a stream that arrives in arbitrary chunks.
#[derive(Debug, Default)]
pub struct Decoder(BytesMut);

impl Decoder {
    /// Appends the next chunk of the stream.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// Like [`feed`](Self::feed), but fails with `OutOfMemory` if the buffer cannot grow.
    pub fn try_feed(&mut self, bytes: &[u8]) -> io::Result<()> {
        let len = self.0.len() + bytes.len();
        if len > self.0.capacity() {
            alloc_check::check_available(2 * len).map_err(|_| io::ErrorKind::OutOfMemory)?;
        }
        self.feed(bytes);
        Ok(())
    }

    /// Returns the next frame's body length, and all buffered bytes after its length prefix.
    pub fn peek(&self) -> Option<(usize, &[u8])> {
        let (header, rest) = self.0.split_first_chunk()?;
        Some((u32::from_le_bytes(*header) as usize, rest))
    }

    /// Allocates the memory for the next frame at once, if it is not very large, so that it is not moved.
    pub fn reserve_frame(&mut self) {
        const MAX_RESERVED_BYTES: usize = 4 << 20;

        if let Some((len, buffered)) = self.peek() {
            self.0.reserve(len.min(MAX_RESERVED_BYTES).saturating_sub(buffered.len()));
        }
    }

    /// Removes and decodes the next message, or returns `None` if its frame is incomplete.
    pub fn pop<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.pop_with(|body| decode(body))
    }

    /// Like [`pop`](Self::pop), but passes the body of a large frame to `decode_shared`, whose result may
    /// share its memory.
    #[inline]
    pub fn pop_with<T: DeserializeOwned>(
        &mut self,
        decode_shared: impl FnOnce(&Bytes) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        let Some(header) = self.0.first_chunk() else { return Ok(None) };
        let end = HEADER_BYTES + parse_body_len(*header)?;
        let Some(body) = self.0.get(HEADER_BYTES..end) else { return Ok(None) };
        if end <= LARGE_FRAME_BYTES {
            let message = decode(body);
            self.0.advance(end);
            return message.map(Some);
        }
        let rest = BytesMut::from(&self.0[end..]);
        let frame = std::mem::replace(&mut self.0, rest).freeze();
        decode_shared(&frame.slice(HEADER_BYTES..end)).map(Some)
    }
}
