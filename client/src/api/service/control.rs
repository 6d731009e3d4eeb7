//! `PMIx_Job_control`: signals processes, and registers files for removal.

use rustix::process::Signal;
use wireup_protocol::service::{HostRequest, ServiceRequest};
use wireup_types::{BString, CleanupEntry, Info, Proc, Status, alloc_check, keys};

use super::request::request_service;
use crate::{api::client::Client, directives::Directives, error::Result, pending::Pending};

const SIGNALS: [(&str, Signal); 4] = [
    (keys::JOB_CTRL_KILL, Signal::KILL),
    (keys::JOB_CTRL_TERMINATE, Signal::TERM),
    (keys::JOB_CTRL_PAUSE, Signal::STOP),
    (keys::JOB_CTRL_RESUME, Signal::CONT),
];

const DIRECTIVES: &[&str] = &[
    keys::JOB_CTRL_ID,
    keys::JOB_CTRL_SIGNAL,
    keys::JOB_CTRL_KILL,
    keys::JOB_CTRL_TERMINATE,
    keys::JOB_CTRL_PAUSE,
    keys::JOB_CTRL_RESUME,
    keys::REGISTER_CLEANUP,
    keys::REGISTER_CLEANUP_DIR,
    keys::CLEANUP_RECURSIVE,
    keys::CLEANUP_EMPTY,
    keys::CLEANUP_IGNORE,
    keys::CLEANUP_LEAVE_TOPDIR,
    keys::TIMEOUT,
];

impl Client {
    /// Signals `targets`, or registers files on this node for removal once the `targets` on this
    /// node have exited (`PMIx_Job_control`). One call cannot do both. If `targets` is empty, the
    /// call applies to the caller's namespace.
    pub fn control(&self, targets: &[Proc], info: &[Info]) -> Result<Pending<()>> {
        if let Some(forwarded) = self.forward_job_control(targets, info) {
            return forwarded;
        }
        let directives = Directives::new(info, DIRECTIVES)?;
        let timeout = directives.get_timeout()?;
        let _call = self.runtime.starting_calls.add_call(timeout);
        let targets =
            self.runtime.resolver().resolve_members(&self.runtime.lock_open()?.groups, targets)?;
        let signal = parse_signal(info)?;
        let entries = parse_cleanup_entries(info)?;
        let request = match (signal, entries.is_empty()) {
            (None, true) => return Err(Status::ERR_NOT_SUPPORTED),
            (None, false) => ServiceRequest::RegisterCleanup(targets, entries),
            (Some(signal), true) => {
                ServiceRequest::Host(HostRequest::Signal(targets, signal.as_raw()))
            }
            _ => return Err(Status::ERR_BAD_PARAM),
        };
        request_service(&self.runtime, request, timeout, |_, _| Some(()))
    }
}

/// Returns the signal that `info` requests. More than one is `ERR_BAD_PARAM`.
pub(super) fn parse_signal(info: &[Info]) -> Result<Option<Signal>> {
    let directives = Directives::new(info, DIRECTIVES)?;
    let mut signals = Vec::from_iter(directives.get_with(keys::JOB_CTRL_SIGNAL, |number| {
        Signal::from_named_raw(number.as_integer()?.try_into().ok()?)
    })?);
    for (key, signal) in SIGNALS {
        signals.extend(directives.is_set(key)?.then_some(signal));
    }
    if signals.len() > 1 { Err(Status::ERR_BAD_PARAM) } else { Ok(signals.pop()) }
}

fn parse_cleanup_entries(info: &[Info]) -> Result<Vec<CleanupEntry>> {
    let directives = Directives::unchecked(info);
    let list_paths = |key| {
        let mut paths = Vec::new();
        for info in info.iter().filter(|info| info.key == key) {
            let list = info.value.as_bytes().ok_or(Status::ERR_BAD_PARAM)?;
            for path in list.split(|&c| c == b',').filter(|path| !path.is_empty()) {
                alloc_check::check_cumulative(path.len())?;
                alloc_check::try_push(&mut paths, BString::from(path))?;
            }
        }
        Ok::<_, Status>(paths)
    };
    let mut entries = Vec::new();
    for (key, is_directory) in [(keys::REGISTER_CLEANUP, false), (keys::REGISTER_CLEANUP_DIR, true)]
    {
        for path in list_paths(key)? {
            // The agent has a different working directory.
            if !path.starts_with(b"/") {
                return Err(Status::ERR_BAD_PARAM);
            }
            let entry = CleanupEntry {
                path,
                is_directory,
                recursive: directives.is_set(keys::CLEANUP_RECURSIVE)?,
                only_empty: directives.is_set(keys::CLEANUP_EMPTY)?,
                keep_top: directives.is_set(keys::CLEANUP_LEAVE_TOPDIR)?,
                ignored: list_paths(keys::CLEANUP_IGNORE)?,
            };
            alloc_check::try_push(&mut entries, entry)?;
        }
    }
    Ok(entries)
}
