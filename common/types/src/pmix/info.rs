//! A key-value pair: a directive to a call, a result, or an attribute of an event.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::Value;

/// A `pmix_info_t`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Info {
    /// One of the reserved [`keys`](super::keys), or an application-defined key.
    pub key: Cow<'static, str>,
    /// The key's value.
    pub value: Value,
    /// Whether the call must fail if it cannot honour this directive.
    pub required: bool,
    /// Whether this is a qualifier, which selects among several values of one key.
    pub qualifier: bool,
}

impl Info {
    /// Creates an info that is neither required nor a qualifier.
    pub fn new(key: impl Into<Cow<'static, str>>, value: impl Into<Value>) -> Self {
        Self { key: key.into(), value: value.into(), required: false, qualifier: false }
    }

    /// Returns the value of the first element of `infos` that has `key`.
    pub fn find<'a>(infos: &'a [Self], key: &str) -> Option<&'a Value> {
        infos.iter().find(|info| info.key == key).map(|info| &info.value)
    }
}
