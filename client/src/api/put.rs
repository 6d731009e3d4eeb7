//! `PMIx_Put`, `PMIx_Commit` and `PMIx_Store_internal`.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use wireup_protocol::{client::ClientRequest, store::StoreKey};
use wireup_sys::report_value_limit;
use wireup_types::{Proc, ProcId, Scope, Status, Value, keys};

use super::{client::Client, get};
use crate::{error::Result, protocol::local_store::validate_key, qualified};

impl Client {
    /// Stages `value` for the processes in `scope` to read once it is committed (`PMIx_Put`). It
    /// replaces an earlier value of `key`.
    ///
    /// With `QUALIFIED_VALUE` as `key`, `value` is an array of infos: the actual key and value,
    /// followed by the qualifiers that a Get must give.
    pub fn put(&self, scope: Scope, key: &str, value: &Value) -> Result<()> {
        if key == keys::QUALIFIED_VALUE {
            let (primary, qualifiers) = qualified::split_value(value)?;
            // A Get reads these keys as directives, so it could never select the value.
            if qualifiers.iter().any(|info| get::DIRECTIVES.contains(&&*info.key)) {
                return Err(Status::ERR_NOT_SUPPORTED);
            }
            let key = qualified::build_stored_key(&primary.key, qualifiers.into_iter())?;
            return self.stage_put(scope, &key, encode_value(&key, &primary.value)?);
        }
        self.stage_put(scope, key, encode_value(key, value)?)
    }

    /// Stages the removal of `key` for the processes in `scope` (`PMIx_Put` with a `PMIX_DEL_`
    /// scope). It propagates as a new value would.
    pub fn delete(&self, scope: Scope, key: &str) -> Result<()> {
        validate_key(key)?;
        self.stage_put(scope, key, Bytes::new())
    }

    fn stage_put(&self, scope: Scope, key: &str, value: Bytes) -> Result<()> {
        let runtime = &self.runtime;
        let mut state = runtime.lock_open()?;
        state.staged_puts.reserve()?;
        runtime.local_store.write().insert(&StoreKey::new(runtime.me.id, key), value.clone())?;
        // Other processes read only the node's store.
        if scope != Scope::Internal && runtime.connection.store().is_some() {
            state.staged_puts.push(scope, key, value);
        }
        Ok(())
    }

    /// Sends the staged values to the agent (`PMIx_Commit`).
    pub fn commit(&self) -> Result<()> {
        let runtime = &self.runtime;
        let mut state = runtime.lock_open()?;
        runtime.commit_staged_puts(&mut state)?;
        // A resource manager's request for this rank's values waits for its first commit, even an
        // empty one.
        if runtime.connection.store().is_some() && state.staged_puts.count_empty_first_commit() {
            runtime.send_message(&mut state, &ClientRequest::Commit(Vec::new()))?;
        }
        Ok(())
    }

    /// Stores a value about `proc` that only this process can read (`PMIx_Store_internal`).
    pub fn store_internal(&self, proc: &Proc, key: &str, value: &Value) -> Result<()> {
        let job = self.runtime.resolver().find_job(&proc.namespace).ok_or(Status::ERR_NOT_FOUND)?;
        let value = encode_value(key, value)?;
        let key = StoreKey::new(ProcId { job, rank: proc.rank }, key);
        if job != self.runtime.me.id.job {
            self.runtime.count_cross_namespace_call(&mut self.runtime.lock());
        }
        self.runtime.has_values_of_others.store(true, Ordering::Relaxed);
        self.runtime.local_store.write().insert(&key, value)
    }
}

/// Checks `key` and `value` against the limits, and returns the value in its stored form.
pub(super) fn encode_value(key: &str, value: &Value) -> Result<Bytes> {
    validate_key(key)?;
    let size_bytes = value.stored_len().map_err(report_value_limit)?;
    let mut encoded = Vec::new();
    encoded.try_reserve_exact(size_bytes).map_err(|_| Status::ERR_NOMEM)?;
    value.encode(&mut encoded);
    Ok(encoded.into())
}
