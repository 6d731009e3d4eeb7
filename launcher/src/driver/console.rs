//! The launcher's standard output and standard error.
//!
//! A thread writes them, because a write may block indefinitely, and making the descriptors
//! non-blocking would affect every process that shares them.

use std::{
    io::{self, IsTerminal},
    os::fd::{AsFd, BorrowedFd},
    sync::mpsc,
    thread,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
use tokio::sync::mpsc::UnboundedSender;
use wireup_sys::logging::{self, InvalidFilter};

use super::output_files::OutputFiles;
use crate::{
    channel::Stream,
    controller::{ConsoleItem, ControllerEvent, format_log_record},
    error::{ErrorContext, SystemError},
    hosts::get_hostname,
};

/// Writes both streams in order, so that lines stay intact where the two are the same file.
pub struct Console(mpsc::Sender<Request>);

enum Request {
    /// Answered by [`ControllerEvent::ConsoleWritten`], even if the write fails.
    Write(ConsoleItem),
    /// A log record of the launcher itself, of which the controller does not know.
    Log(String),
    /// The sender is dropped when all earlier requests are complete.
    Flush(#[expect(dead_code, reason = "only its destructor matters")] mpsc::Sender<()>),
}

impl Console {
    pub fn start(
        events: UnboundedSender<ControllerEvent>,
        files: Option<OutputFiles>,
    ) -> Result<Self, SystemError> {
        let (sender, requests) = mpsc::channel();
        (thread::Builder::new().name("output".into()))
            .spawn(move || serve_requests(&requests, &events, files))
            .context("start the output thread")?;
        Ok(Self(sender))
    }

    /// Writes this process's log records that match `filter` to standard error.
    pub fn install_logger(&self, filter: &str) -> Result<(), InvalidFilter> {
        let (sender, hostname) = (self.0.clone(), get_hostname());
        logging::init(filter, move |record| {
            let _ = sender.send(Request::Log(format_log_record(&hostname, record)));
        })
    }

    pub fn write(&self, item: ConsoleItem) {
        // The thread runs until this sender is dropped.
        let _ = self.0.send(Request::Write(item));
    }

    /// Waits for the last log records. The wait is bounded, because the reader may be blocked.
    pub fn flush(&self) {
        const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
        let (sender, completion) = mpsc::channel();
        let _ = self.0.send(Request::Flush(sender));
        let _ = completion.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn serve_requests(
    requests: &mpsc::Receiver<Request>,
    events: &UnboundedSender<ControllerEvent>,
    mut files: Option<OutputFiles>,
) {
    const ERASE_LINE: &[u8] = b"\r\x1b[K";
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let (stdout, stderr) = (stdout.as_fd(), stderr.as_fd());
    let mut is_progress_shown = false;
    for request in requests {
        if std::mem::take(&mut is_progress_shown) {
            let _ = write_all(stderr, ERASE_LINE);
        }
        let mut rank_output = None;
        match &request {
            Request::Write(ConsoleItem::RankOutput(node, id, stream, bytes)) => {
                let fd = if *stream == Stream::Stdout { stdout } else { stderr };
                let is_printed = files
                    .as_mut()
                    .map_or(Ok(true), |files| files.write(*node, *id, *stream, bytes));
                let print =
                    |is_printed| if is_printed { Ok(write_all(fd, bytes)?) } else { Ok(()) };
                if let Err(error) = is_printed.and_then(print) {
                    let _ = events.send(ControllerEvent::OutputFailed(error));
                }
                rank_output = Some((*node, bytes.len()));
            }
            Request::Write(ConsoleItem::Text(text)) | Request::Log(text) => {
                let _ = write_all(stderr, text.as_bytes());
            }
            Request::Write(ConsoleItem::Progress(text)) => {
                is_progress_shown = !text.is_empty()
                    && stderr.is_terminal()
                    && write_all(stderr, text.as_bytes()).is_ok();
            }
            Request::Flush(_) => {}
        }
        if matches!(request, Request::Write(_)) {
            let _ = events.send(ControllerEvent::ConsoleWritten(rank_output));
        }
    }
}

fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        let written_count = retry_blocking(fd, PollFlags::OUT, || rustix::io::write(fd, bytes))?;
        bytes = &bytes[written_count..];
    }
    Ok(())
}

/// Retries `call` as if `fd` were blocking; another process may have made it non-blocking.
pub fn retry_blocking(
    fd: BorrowedFd,
    interest: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) => drop(poll(&mut [PollFd::new(&fd, interest)], None)),
            result => return result,
        }
    }
}
