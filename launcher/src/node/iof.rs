//! I/O forwarding between the ranks' standard streams and the launch channel.

use std::{
    io,
    os::fd::OwnedFd,
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use rustix::{pty, termios};
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    sync::{Semaphore, mpsc, oneshot},
    time::timeout,
};
use wireup_types::{NodeId, ProcId};

use crate::{
    channel::{
        EventSender, NamespaceSpec, NodeEvent, NodeTarget, OUTPUT_WINDOW_BYTES, READ_CHUNK_BYTES,
        Stream,
    },
    hosts::{get_hostname, identity::strip_user},
    output::{Pattern, StreamSource},
};

/// A longer tagged line is split, so that output without newlines cannot exhaust memory.
const MAX_TAGGED_LINE_BYTES: usize = 4 << 20;
/// How long an incomplete untagged line is buffered. It may be a prompt.
const PARTIAL_LINE_TIMEOUT: Duration = Duration::from_millis(20);

/// The prefixes of the output lines of one namespace's local ranks.
pub struct LineLabels {
    pattern: Pattern,
    node: NodeId,
    hostname: String,
    rank_count: u32,
    start_time: Instant,
}

impl LineLabels {
    /// Returns `None` if the lines of `spec` have no label.
    pub fn new(spec: &NamespaceSpec, target: &NodeTarget) -> Option<Rc<Self>> {
        Some(Rc::new(Self {
            pattern: spec.output_format.label.clone()?,
            node: target.node,
            hostname: target
                .login
                .as_deref()
                .map_or_else(get_hostname, |login| strip_user(login).into()),
            rank_count: spec.job.proc_map.size(),
            start_time: Instant::now(),
        }))
    }

    /// Prefixes each line of `text`, and terminates the last.
    fn label_lines(&self, id: ProcId, stream: Stream, text: &[u8]) -> Vec<u8> {
        let Self { node, ref hostname, rank_count, .. } = *self;
        let elapsed = self.start_time.elapsed();
        let label =
            self.pattern.expand(&StreamSource { id, stream, node, hostname, rank_count, elapsed });
        let mut lines = Vec::with_capacity(text.len() + label.len());
        for line in text.strip_suffix(b"\n").unwrap_or(text).split(|&byte| byte == b'\n') {
            [&label, line, b"\n"].iter().for_each(|part| lines.extend_from_slice(part));
        }
        lines
    }
}

/// Sends output no faster than the launcher writes it. Meanwhile full pipes block the ranks.
#[derive(Clone)]
pub struct OutputForwarder {
    pub events: EventSender,
    /// One permit for each byte. Once the semaphore is closed, output is sent without credits.
    pub credits: Rc<Semaphore>,
}

impl OutputForwarder {
    /// Forwards `source` until end of file, in whole lines where possible.
    pub async fn forward(
        self,
        source: pipe::Receiver,
        id: ProcId,
        stream: Stream,
        labels: Option<Rc<LineLabels>>,
    ) {
        let max_line_bytes =
            if labels.is_some() { MAX_TAGGED_LINE_BYTES } else { READ_CHUNK_BYTES };
        let mut buffer = Vec::new();
        loop {
            if labels.is_none()
                && !buffer.is_empty()
                && timeout(PARTIAL_LINE_TIMEOUT, source.readable()).await.is_err()
            {
                self.send_output(id, stream, None, &buffer).await;
                buffer.clear();
            }
            // Most streams stay empty, and never allocate a buffer.
            let _ = source.readable().await;
            buffer.reserve(READ_CHUNK_BYTES);
            let read_offset = buffer.len();
            let is_end_of_file = match source.try_read_buf(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                // A terminal reports end of file as an error.
                result => result.unwrap_or(0) == 0,
            };
            let send_len = match buffer[read_offset..].iter().rposition(|&byte| byte == b'\n') {
                Some(newline_index) => read_offset + newline_index + 1,
                None if is_end_of_file || buffer.len() >= max_line_bytes => buffer.len(),
                None => continue,
            };
            self.send_output(id, stream, labels.as_deref(), &buffer[..send_len]).await;
            buffer.drain(..send_len);
            if is_end_of_file {
                return;
            }
        }
    }

    async fn send_output(
        &self,
        id: ProcId,
        stream: Stream,
        labels: Option<&LineLabels>,
        text: &[u8],
    ) {
        if text.is_empty() {
            return;
        }
        let bytes =
            labels.map_or_else(|| text.to_vec(), |labels| labels.label_lines(id, stream, text));
        let credit_count = Self::count_credits(bytes.len()) as u32;
        if let Ok(permits) = self.credits.acquire_many(credit_count).await {
            permits.forget();
        }
        self.events.send(NodeEvent::Output(id, stream, bytes.into()));
    }

    /// Returns the credits that `byte_count` bytes of output use, at most the whole window.
    pub fn count_credits(byte_count: usize) -> usize {
        byte_count.min(OUTPUT_WINDOW_BYTES)
    }
}

/// A chunk of standard input, which is empty at end of file, and the sender that reports when it has
/// been written.
pub type InputChunk = (Bytes, oneshot::Sender<()>);

/// Writes `chunks` to `rank_stdin`, until an empty chunk arrives or the rank closes the pipe.
pub async fn forward_input(
    mut chunks: mpsc::UnboundedReceiver<InputChunk>,
    mut rank_stdin: pipe::Sender,
) {
    while let Some((chunk, on_written)) = chunks.recv().await
        && rank_stdin.write_all(&chunk).await.is_ok()
    {
        let _ = on_written.send(());
        if chunk.is_empty() {
            return;
        }
    }
}

/// Returns the read and write ends of an output stream. If `is_terminal`, it is a pseudoterminal
/// where one is available, which makes the C library flush each line.
pub fn create_output_pipe(is_terminal: bool) -> io::Result<(OwnedFd, OwnedFd)> {
    match is_terminal.then(open_pseudoterminal) {
        Some(Ok(ends)) => Ok(ends),
        _ => io::pipe().map(|(reader, writer)| (reader.into(), writer.into())),
    }
}

fn open_pseudoterminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let peer = pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut attributes = termios::tcgetattr(&peer)?;
    attributes.make_raw();
    termios::tcsetattr(&peer, termios::OptionalActions::Now, &attributes)?;
    Ok((master, peer))
}
