//! Splits the bytes from a rank into requests.

use std::ops::Range;

use bstr::ByteSlice;

use crate::{
    error::{MAX_REQUEST_BYTES, SessionError},
    request::{LENGTH_BYTES, Request, Syntax},
};

/// The capacity that is retained between requests.
pub const RETAINED_BUFFER_BYTES: usize = 4096;

#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    /// The offset in `buffer` of the next request.
    start: usize,
    /// How many bytes of the next request have been searched for its end.
    searched_bytes: usize,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        if self.buffer.is_empty() {
            self.buffer.shrink_to(RETAINED_BUFFER_BYTES);
        }
        self.buffer.extend_from_slice(bytes);
    }

    /// Returns the next request, if all of it has arrived.
    pub fn pop(&mut self) -> Result<Option<Request<'_>>, SessionError> {
        let unread = &self.buffer[self.start..];
        let frame = find_frame(unread, self.searched_bytes)?;
        if frame.as_ref().map_or(unread.len(), |frame| frame.size_bytes) > MAX_REQUEST_BYTES {
            return Err(SessionError::RequestTooLong);
        }
        let Some(Frame { syntax, body, size_bytes }) = frame else {
            self.searched_bytes = unread.len();
            return Ok(None);
        };
        (self.start, self.searched_bytes) = (self.start + size_bytes, 0);
        let text = str::from_utf8(&unread[body]).map_err(|_| SessionError::InvalidText)?;
        Ok(Some(Request::parse(syntax, text)))
    }
}

struct Frame {
    syntax: Syntax,
    /// The range that holds the pairs, starting with `cmd=`.
    body: Range<usize>,
    size_bytes: usize,
}

/// The first bytes select the syntax, because a PMI-2 client sends its `init` in that of PMI-1.
fn find_frame(bytes: &[u8], searched_bytes: usize) -> Result<Option<Frame>, SessionError> {
    let (syntax, body_start, terminator) = match bytes {
        [b' ' | b'0'..=b'9', ..] => return find_counted_frame(bytes),
        [b'm', b'c', b'm', b'd', b'=', ..] => (Syntax::Lines, 1, "\nendcmd\n"),
        _ => (Syntax::Words, 0, "\n"),
    };
    let search_start = searched_bytes.saturating_sub(terminator.len());
    let body_end = bytes[search_start..].find(terminator).map(|offset| search_start + offset);
    Ok(body_end.map(|end| Frame {
        syntax,
        body: body_start..end,
        size_bytes: end + terminator.len(),
    }))
}

fn find_counted_frame(bytes: &[u8]) -> Result<Option<Frame>, SessionError> {
    let Some(header) = bytes.get(..LENGTH_BYTES) else { return Ok(None) };
    let header = String::from_utf8_lossy(header);
    let Ok(body_bytes) = header.trim().parse::<usize>() else {
        return Err(SessionError::InvalidLength(header.into()));
    };
    let size_bytes = LENGTH_BYTES + body_bytes;
    let frame = Frame { syntax: Syntax::Fields, body: LENGTH_BYTES..size_bytes, size_bytes };
    Ok((size_bytes <= bytes.len()).then_some(frame))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_commands(stream: &[u8], chunk_bytes: usize) -> Result<Vec<String>, SessionError> {
        let (mut decoder, mut commands) = (Decoder::default(), Vec::new());
        for chunk in stream.chunks(chunk_bytes) {
            decoder.feed(chunk);
            while let Some(request) = decoder.pop()? {
                commands.push(request.command().to_owned());
            }
        }
        Ok(commands)
    }

    #[test]
    fn pop_returns_the_same_requests_for_any_chunk_size() {
        let stream = b"cmd=init\nmcmd=spawn\narg1=endcmd\nendcmd\n10    cmd=abort;     8cmd=a\nb;";
        for chunk_bytes in 1..=stream.len() {
            let commands = decode_commands(stream, chunk_bytes).unwrap();
            assert_eq!(commands, ["init", "spawn", "abort", "a\nb"]);
        }
    }

    #[test]
    fn pop_rejects_an_invalid_frame() {
        let line = format!("key={}\n", "v".repeat(1000));
        let oversized = format!("mcmd=spawn\n{}endcmd\n", line.repeat(9000));
        for (stream, expected) in [
            (oversized.as_bytes(), SessionError::RequestTooLong),
            (b"12cmd=abort;", SessionError::InvalidLength("12cmd=".into())),
            (b"cmd=\xff\n", SessionError::InvalidText),
        ] {
            assert_eq!(decode_commands(stream, 4096), Err(expected));
        }
    }
}
