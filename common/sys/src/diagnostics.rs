//! Prints error details that a PMIx status cannot express.

use std::fmt::Display;

use wireup_types::{Status, ValueLimitError};

/// Writes `message` to standard error as one line. It takes no lock, because a forked child could
/// inherit the lock in the locked state.
pub fn print_diagnostic(message: impl Display) {
    let _write_error =
        rustix::io::write(rustix::stdio::stderr(), format!("wireup: {message}\n").as_bytes());
}

/// Prints which limit a value exceeds, which a status cannot express, and returns the status.
#[cold]
pub fn report_value_limit(error: ValueLimitError) -> Status {
    print_diagnostic(error);
    Status::ERR_OUT_OF_RESOURCE
}
