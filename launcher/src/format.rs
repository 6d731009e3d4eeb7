//! Phrases and exit statuses that the launcher and the node daemon share.

use std::fmt::Display;

use wireup_protocol::host::ProcExit;
use wireup_types::JobId;

/// Formats `count` with its `noun`, such as "1 rank" or "2 ranks".
pub fn format_count(count: impl Display, noun: &str) -> String {
    match count.to_string().as_str() {
        "1" => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// Returns the number by which users know `job`. As under `mpirun`, the first job is 1.
pub fn get_job_number(JobId(job): JobId) -> u32 {
    job + 1
}

/// Formats `exit` as a predicate, such as "exited with status 1".
pub fn format_exit(exit: ProcExit) -> String {
    match exit {
        ProcExit::Code(code) => format!("exited with status {code}"),
        ProcExit::Signal(signal) => format!("was killed by {}", format_signal(signal)),
    }
}

/// Returns the name of `signal`, such as `SIGKILL`.
pub fn format_signal(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), str::to_owned)
}

/// Returns the exit status that a shell reports for `exit`.
pub fn to_shell_status(exit: ProcExit) -> u8 {
    match exit {
        ProcExit::Code(code) => code as u8,
        ProcExit::Signal(signal) => 128 + signal as u8,
    }
}
