//! Qualified values: several values of one key, which their qualifiers tell apart.
//!
//! Each is stored under its key followed by a digest of its qualifiers, so the store and the modex
//! treat it as any other value.

use std::hash::{DefaultHasher, Hash, Hasher};

use wireup_types::{Info, Status, Value};

use crate::{error::Result, protocol::local_store::validate_key};

/// Separates the key from the digest.
pub const SEPARATOR: char = '\u{1f}';

/// Returns the stored key for `key` with `qualifiers`, whose order does not matter.
pub fn build_stored_key<'a>(
    key: &str,
    qualifiers: impl Iterator<Item = &'a Info>,
) -> Result<String> {
    let encode = |qualifier: &'a Info| {
        let mut bytes = Vec::new();
        qualifier.value.try_encode(&mut bytes).map(|()| (&*qualifier.key, bytes))
    };
    let mut qualifiers = qualifiers.map(encode).collect::<Result<Vec<_>>>()?;
    validate_key(key)?;
    if qualifiers.is_empty() {
        return Ok(key.into());
    }
    qualifiers.sort_unstable();
    // All ranks of a job run the same release, so they have the same hash function.
    let mut hasher = DefaultHasher::new();
    qualifiers.hash(&mut hasher);
    Ok(format!("{key}{SEPARATOR}{:016x}", hasher.finish()))
}

/// Splits a `PMIX_QUALIFIED_VALUE` into its primary info and its qualifiers.
pub fn split_value(value: &Value) -> Result<(&Info, Vec<&Info>)> {
    let Value::Array(_, items) = value else { return Err(Status::ERR_BAD_PARAM) };
    let mut infos = items.iter().map(|item| match item {
        Value::Info(info) => Ok(&**info),
        _ => Err(Status::ERR_BAD_PARAM),
    });
    Ok((infos.next().ok_or(Status::ERR_BAD_PARAM)??, infos.collect::<Result<_>>()?))
}
