//! Reads the directives of a call.

use std::time::Duration;

use wireup_types::{Info, Proc, Range, Status, Value, keys};

use crate::error::Result;

/// A call's directives. A value of the wrong type is `ERR_BAD_PARAM`.
#[derive(Clone, Copy)]
pub(crate) struct Directives<'a>(&'a [Info]);

impl<'a> Directives<'a> {
    /// Fails with `ERR_NOT_SUPPORTED` if a directive that is marked as required is not in
    /// `supported`.
    pub fn new(info: &'a [Info], supported: &[&str]) -> Result<Self> {
        let has_unsupported =
            info.iter().any(|info| info.required && !supported.contains(&&*info.key));
        if has_unsupported { Err(Status::ERR_NOT_SUPPORTED) } else { Ok(Self(info)) }
    }

    /// Accepts any key.
    pub fn unchecked(info: &'a [Info]) -> Self {
        Self(info)
    }

    pub fn get_value(self, key: &str) -> Option<&'a Value> {
        Info::find(self.0, key)
    }

    /// Converts the value of `key`, if present. `convert` returns `None` for a wrong type.
    pub fn get_with<T>(
        self,
        key: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get_value(key).map(|value| convert(value).ok_or(Status::ERR_BAD_PARAM)).transpose()
    }

    pub fn get_flag(self, key: &str) -> Result<Option<bool>> {
        self.get_with(key, Value::as_flag)
    }

    pub fn is_set(self, key: &str) -> Result<bool> {
        Ok(self.get_flag(key)?.unwrap_or(false))
    }

    pub fn get_integer<T: TryFrom<i128>>(self, key: &str) -> Result<Option<T>> {
        self.get_with(key, |value| value.as_integer()?.try_into().ok())
    }

    /// Reads one process or an array of processes.
    pub fn get_procs(self, key: &str) -> Result<Option<Vec<Proc>>> {
        self.get_with(key, |value| {
            let procs: Vec<Proc> = value.procs().cloned().collect();
            (!procs.is_empty() || matches!(value, Value::Array(_, items) if items.is_empty()))
                .then_some(procs)
        })
    }

    /// Reads `PMIX_RANGE`, given as a `pmix_data_range_t` or as an integer.
    pub fn get_range(self) -> Result<Option<Range>> {
        self.get_with(keys::RANGE, |value| match value {
            Value::Range(range) => Some(*range),
            number => u8::try_from(number.as_integer()?).ok()?.try_into().ok(),
        })
    }

    /// Reads `PMIX_TIMEOUT`. Zero means no timeout.
    pub fn get_timeout(self) -> Result<Option<Duration>> {
        let seconds = self.get_integer::<u64>(keys::TIMEOUT)?.filter(|&seconds| seconds > 0);
        Ok(seconds.map(Duration::from_secs))
    }
}
