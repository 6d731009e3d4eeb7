//! A failed system call, in a form that can be sent to another process.

use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// A failed operation and its cause. If the cause is a resource limit, the message names the limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SystemError {
    /// Completes "cannot ...".
    operation: String,
    cause: String,
    errno: Option<i32>,
    remedy: Option<String>,
}

impl SystemError {
    /// Describes the failure of `operation`, a phrase that completes "cannot ...".
    pub fn new(operation: impl fmt::Display, cause: &io::Error) -> Self {
        Self {
            operation: operation.to_string(),
            cause: cause.to_string(),
            errno: cause.raw_os_error(),
            remedy: suggest_remedy(cause).map(Into::into),
        }
    }

    /// Appends `hint` to the message, unless the cause is a resource limit.
    pub fn with_hint(mut self, hint: &str) -> Self {
        self.remedy.get_or_insert_with(|| hint.into());
        self
    }

    /// Returns the cause's error number, if it has one.
    pub fn errno(&self) -> Option<i32> {
        self.errno
    }
}

impl fmt::Display for SystemError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot {}: {}", self.operation, self.cause)?;
        self.remedy.iter().try_for_each(|remedy| write!(formatter, "; {remedy}"))
    }
}

impl std::error::Error for SystemError {}

/// Converts the error of a system call to a [`SystemError`].
pub trait ErrorContext<T> {
    /// Names the `operation` that failed, in a phrase that completes "cannot ...".
    fn context(self, operation: impl fmt::Display) -> Result<T, SystemError>;
}

impl<T, E: Into<io::Error>> ErrorContext<T> for Result<T, E> {
    fn context(self, operation: impl fmt::Display) -> Result<T, SystemError> {
        self.map_err(|error| SystemError::new(operation, &error.into()))
    }
}

/// Returns which limit to raise, if `error` reports that a resource limit was reached.
pub fn suggest_remedy(error: &io::Error) -> Option<&'static str> {
    Errno::from_io_error(error).and_then(wireup_sys::suggest_remedy)
}

#[test]
fn with_hint_yields_to_the_remedy_for_a_resource_limit() {
    let format_error = |errno: Errno| {
        SystemError::new("open a file", &errno.into()).with_hint("check the path").to_string()
    };
    assert!(format_error(Errno::MFILE).ends_with("(os error 24); raise `ulimit -n`"));
    assert!(format_error(Errno::NOENT).ends_with("(os error 2); check the path"));
}
