//! Writes the server's `tracing` events and its agents' log lines to standard error.
//!
//! Only `WIREUP_LOG` in the resource manager's own environment enables logging. PMIx does not pass
//! a job's environment to the server before the agent starts.

use std::{
    env,
    sync::atomic::{AtomicUsize, Ordering},
};

use parking_lot::Mutex;
use wireup_sys::{
    logging::{self, FILTER_VARIABLE, InvalidFilter},
    print_diagnostic,
};

/// The lines written since [`start_buffering`], or `None` if lines are not being buffered.
static BUFFERED_LINES: Mutex<Option<Vec<String>>> = Mutex::new(None);

/// Enables logging if `WIREUP_LOG` is set, and returns its value. Only the first subscriber in a
/// process takes effect.
pub fn init_logging() -> Result<Option<String>, InvalidFilter> {
    let Some(filter) = env::var_os(FILTER_VARIABLE).filter(|filter| !filter.is_empty()) else {
        return Ok(None);
    };
    let (filter, hostname) = (filter.to_string_lossy().into_owned(), super::get_hostname());
    logging::init(&filter, move |line| write_line(format!("on {hostname}: {line}")))?;
    Ok(Some(filter))
}

pub(super) fn write_line(line: String) {
    match &mut *BUFFERED_LINES.lock() {
        Some(lines) => lines.push(line),
        None => print_diagnostic(line),
    }
}

/// Keeps log lines in memory until [`stop_buffering`].
pub(super) fn start_buffering() {
    BUFFERED_LINES.lock().get_or_insert_default();
}

/// Writes the buffered lines, and lets later lines go directly to standard error.
pub(super) fn stop_buffering() {
    let mut lines = BUFFERED_LINES.lock();
    lines.take().into_iter().flatten().for_each(print_diagnostic);
}

/// Limits the log output of one agent, which runs as the job's user and is not trusted.
#[derive(Default)]
pub(super) struct LogQuota {
    used_bytes: AtomicUsize,
}

impl LogQuota {
    const MAX_BYTES: usize = 16 << 20;

    /// Returns `line` if it is within the quota, a notice in place of the first line that is not,
    /// and `None` from then on.
    pub fn filter_line(&self, line: String) -> Option<String> {
        let add_line =
            |used_bytes| (used_bytes <= Self::MAX_BYTES).then_some(used_bytes + line.len());
        let used_bytes = self.used_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, add_line);
        if used_bytes.ok()? + line.len() <= Self::MAX_BYTES {
            return Some(line);
        }
        Some(format!(
            "an agent's log has reached the limit of {} MiB and is truncated here; select fewer \
             events with {FILTER_VARIABLE}",
            Self::MAX_BYTES >> 20
        ))
    }
}

#[test]
fn log_quota_replaces_excess_lines_with_one_notice() {
    let (quota, line) = (LogQuota::default(), "x".repeat(LogQuota::MAX_BYTES / 4));
    let written: Vec<String> = (0..8).filter_map(|_| quota.filter_line(line.clone())).collect();
    assert_eq!(written.len(), 5);
    assert!(written[..4].iter().all(|written| *written == line));
    assert!(written[4].contains("limit of 16 MiB"));
}
