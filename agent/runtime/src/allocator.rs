//! Reports an allocation failure to the host, where Rust would abort the agent without a reason.

use std::{
    io::{self, Write},
    sync::OnceLock,
};

use rustix::io::Errno;
use wireup_protocol::{frame, host::AgentEvent};
use wireup_sys::allocator::OutOfMemoryHandler;

use crate::{error::RuntimeError, host};

/// The report as a line for standard error and as a frame for the host. Only an agent sets it.
static OOM_REPORT: OnceLock<(String, Vec<u8>)> = OnceLock::new();

/// Handles an allocation failure in an executable that may run as an agent.
#[derive(Debug)]
pub struct ReportAndExit;

pub(crate) fn prepare_report() {
    let text = RuntimeError::System("get memory", Errno::NOMEM.into()).to_string();
    let mut report = Vec::new();
    frame::encode(&AgentEvent::Fatal(text.clone()), &mut report);
    OOM_REPORT.get_or_init(|| (format!("wireup: {text}\n"), report));
}

impl OutOfMemoryHandler for ReportAndExit {
    #[cold]
    fn handle_failure(&self, _size_bytes: usize, _retry_count: usize) -> bool {
        let Some((line, frame)) = OOM_REPORT.get() else { return false };
        if !host::send_without_allocating(frame) {
            let _closed = io::stderr().write_all(line.as_bytes());
        }
        #[expect(unsafe_code)]
        // SAFETY: `_exit` has no precondition. Unlike `exit`, it runs no handler that might allocate.
        unsafe {
            libc::_exit(1)
        }
    }
}
