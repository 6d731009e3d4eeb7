//! Observes the ranks that the resource manager has forked from this process.

use std::fs;

use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group};

/// A child of this process, as `/proc` has just described it.
pub(super) struct ChildProcess {
    pub pid: Pid,
    process_group: i32,
    pub is_stopped: bool,
}

impl ChildProcess {
    /// Returns `None` unless `pid` is a child of this process.
    pub fn find(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The command name precedes the fields, and may contain any character.
        let fields = stat.rsplit(|&byte| byte == b')').next()?;
        let mut fields = str::from_utf8(fields).ok()?.split_ascii_whitespace();
        let (state, parent) = (fields.next()?, fields.next()?.parse().ok()?);
        let process_group = fields.next()?.parse().ok()?;
        (Pid::from_raw(parent) == Some(getpid())).then_some(Self {
            pid,
            process_group,
            is_stopped: state == "T",
        })
    }

    /// Returns the value that the variable `name` had when the process started.
    pub fn get_variable(&self, name: &str) -> Option<String> {
        let environment = fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let mut variables = environment.split(|&byte| byte == 0);
        let value =
            variables.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        Some(String::from_utf8_lossy(value?).into())
    }

    /// Kills the process, and the process group that it leads.
    pub fn kill(&self) {
        // These fail only if the process has just exited.
        if self.process_group == self.pid.as_raw_pid() {
            let _ = kill_process_group(self.pid, Signal::KILL);
        }
        let _ = kill_process(self.pid, Signal::KILL);
    }
}
