//! The values that only this process stores.

use bytes::Bytes;
use foldhash::HashMap;
use wireup_protocol::store::StoreKey;
use wireup_types::{JobId, MAX_KEY_LEN, ProcId, Status};

use crate::error::Result;

/// The process's own puts, and what it stores about others with `PMIx_Store_internal`. A Get reads
/// these before the node's store.
#[derive(Default)]
pub struct LocalStore(HashMap<(ProcId, u64), ValuesByName>);

type ValuesByName = HashMap<Box<[u8]>, Bytes>;

impl LocalStore {
    pub fn get(&self, key: &StoreKey<'_>) -> Option<&Bytes> {
        self.0.get(&(key.owner, key.context))?.get(key.name)
    }

    /// Iterates over the keys and the encoded values of `owner` that have no context.
    pub fn iter_values(&self, owner: ProcId) -> impl Iterator<Item = (&[u8], &Bytes)> {
        self.0.get(&(owner, 0)).into_iter().flatten().map(|(name, value)| (&**name, value))
    }

    /// Removes the values about the namespaces that do not satisfy `predicate`. Returns the number of
    /// owners that remain.
    pub fn retain_jobs(&mut self, mut predicate: impl FnMut(JobId) -> bool) -> usize {
        self.0.retain(|(owner, _), _| predicate(owner.job));
        self.0.len()
    }

    /// Fails with `ERR_NOMEM` if a table cannot grow.
    pub fn insert(&mut self, key: &StoreKey<'_>, value: Bytes) -> Result<()> {
        self.0.try_reserve(1).map_err(|_| Status::ERR_NOMEM)?;
        let values = self.0.entry((key.owner, key.context)).or_default();
        values.try_reserve(1).map_err(|_| Status::ERR_NOMEM)?;
        values.insert(key.name.into(), value);
        Ok(())
    }
}

pub fn validate_key(key: &str) -> Result<()> {
    if (1..=MAX_KEY_LEN).contains(&key.len()) { Ok(()) } else { Err(Status::ERR_BAD_PARAM) }
}
