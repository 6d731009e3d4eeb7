//! The standard error of a launch channel: that of ssh, the login shell and wireup's own processes.

use tokio::{io::AsyncReadExt, net::unix::pipe};

use super::framing::READ_CHUNK_BYTES;

/// Buffers the most recent part of the stream.
#[derive(Default)]
pub struct StderrTail {
    pipe: Option<pipe::Receiver>,
    buffer: Vec<u8>,
}

impl StderrTail {
    /// At least this many trailing bytes are retained.
    const RETAINED_BYTES: usize = 4096;
    /// How many lines explain a failure.
    pub const SUMMARY_LINES: usize = 3;

    pub fn new(pipe: pipe::Receiver) -> Self {
        Self { pipe: Some(pipe), buffer: Vec::new() }
    }

    /// Reads more data into the buffer. Once the pipe has closed, this never completes.
    pub async fn read_more(&mut self) {
        let Some(pipe) = &mut self.pipe else { return std::future::pending().await };
        self.buffer.drain(..self.buffer.len().saturating_sub(Self::RETAINED_BYTES));
        self.buffer.reserve(Self::RETAINED_BYTES);
        if pipe.read_buf(&mut self.buffer).await.unwrap_or(0) == 0 {
            self.pipe = None;
        }
    }

    /// Removes the complete lines from the buffer, and returns those that are not blank.
    pub fn take_lines(&mut self) -> Vec<String> {
        let end = self.buffer.iter().rposition(|&byte| byte == b'\n').map_or(0, |index| index + 1);
        let text = String::from_utf8_lossy(self.buffer.drain(..end).as_slice()).into_owned();
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect()
    }

    /// Consumes all that has been written so far, and returns its last lines joined into one. This
    /// cannot wait for end of file, because a shared ssh connection keeps the pipe open.
    pub fn take_summary(&mut self) -> Option<String> {
        if let Some(pipe) = &self.pipe {
            self.buffer.reserve(READ_CHUNK_BYTES);
            let _ = rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut self.buffer));
        }
        self.buffer.push(b'\n');
        let lines = self.take_lines();
        (!lines.is_empty())
            .then(|| lines[lines.len().saturating_sub(Self::SUMMARY_LINES)..].join("; "))
    }
}
