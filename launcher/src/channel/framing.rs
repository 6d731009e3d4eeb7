//! The byte format of the launch channel.

use std::io;

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::mpsc::UnboundedReceiver,
};
use wireup_protocol::{frame, handshake};

/// How many bytes are read from a pipe at once.
pub const READ_CHUNK_BYTES: usize = 64 << 10;
/// Marks the start of the version line in whatever a login shell prints.
pub const VERSION_MARKER: &str = "\u{1}wireup node ";

/// Returns the first line that a node writes, which identifies its release.
pub fn format_version_line() -> String {
    format!("{VERSION_MARKER}{}\n", handshake::format_release())
}

/// Reads frames from a byte stream.
pub struct FrameReader<R> {
    source: R,
    buffer: Vec<u8>,
    decoder: frame::Decoder,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub fn new(source: R) -> Self {
        let buffer = Vec::with_capacity(READ_CHUNK_BYTES);
        Self { source, buffer, decoder: frame::Decoder::default() }
    }

    /// Returns the next message, or `None` at the end of the stream. This is cancel safe.
    pub async fn read_message<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            if let Some(message) = self.decoder.pop()? {
                return Ok(Some(message));
            }
            self.buffer.clear();
            // A socket whose peer exited with unread input returns an error in place of EOF.
            if self.source.read_buf(&mut self.buffer).await.unwrap_or(0) == 0 {
                return Ok(None);
            }
            self.decoder.feed(&self.buffer);
        }
    }
}

/// Writes each message of `queue` to `sink` as a frame, until `queue` is closed.
pub async fn write_frames<T: Serialize>(
    queue: &mut UnboundedReceiver<T>,
    sink: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    const MAX_BATCH_LEN: usize = 64;
    let (mut batch, mut bytes) = (Vec::new(), Vec::new());
    while queue.recv_many(&mut batch, MAX_BATCH_LEN).await > 0 {
        bytes.clear();
        batch.drain(..).for_each(|message| frame::encode(&message, &mut bytes));
        sink.write_all(&bytes).await?;
    }
    Ok(())
}
