//! `PMIx_Get`. It searches the local store, then the node's store, and then fetches the value from
//! its owner's node by direct modex.

use std::{ops::Range, sync::atomic::Ordering, time::Duration};

use wireup_protocol::{
    client::{ClientRequest, DmodexRequest, DmodexWait, Response},
    store::{REMOTE_CONTEXT, StoreKey, find_candidate_owner},
};
use wireup_types::{Encoded, Info, Proc, ProcId, Rank, Status, Value, keys};

use super::{client::Client, topology};
use crate::{
    directives::Directives, error::Result, pending::Pending, protocol::local_store::validate_key,
    qualified, reserved, resolve::is_foreign, runtime::Runtime,
};

pub(super) const DIRECTIVES: &[&str] = &[
    keys::OPTIONAL,
    keys::IMMEDIATE,
    keys::TIMEOUT,
    keys::GET_REFRESH_CACHE,
    keys::GET_STATIC_VALUES,
    keys::GET_POINTER_VALUES,
    keys::GROUP_CONTEXT_ID,
    keys::SESSION_INFO,
    keys::JOB_INFO,
    keys::APP_INFO,
    keys::NODE_INFO,
    keys::APPNUM,
    keys::NODEID,
    keys::HOSTNAME,
];

impl Client {
    /// Calls `read` with a value that was put and is already on this node, without a copy or a
    /// message. If this returns `None`, [`get`](Self::get) may still find the value.
    #[inline]
    pub fn peek<R>(
        &self,
        namespace: &str,
        rank: Rank,
        key: &str,
        read: impl FnOnce(Encoded<'_>) -> R,
    ) -> Option<R> {
        peek_value(&self.runtime, namespace, rank, key, read)
    }

    /// Reads an array of infos with the reserved keys of `proc`, and with its unqualified values
    /// (`PMIx_Get` with a NULL key). `proc` is the caller or the wildcard of a namespace; any other
    /// process gives `ERR_NOT_SUPPORTED`.
    pub fn get_all(&self, proc: &Proc, info: &[Info]) -> Result<Pending<Value>> {
        let (runtime, directives) = (&self.runtime, Directives::new(info, DIRECTIVES)?);
        let job = runtime.resolver().find_job(&proc.namespace).ok_or(Status::ERR_NOT_FOUND)?;
        let owner = ProcId { job, rank: proc.rank };
        if owner != runtime.me.id && owner.rank != Rank::WILDCARD {
            return Err(Status::ERR_NOT_SUPPORTED);
        }
        let mut values = std::collections::BTreeMap::new();
        for key in keys::ALL.iter().filter_map(|(_, key)| key.to_str().ok()) {
            let value = find_value(runtime, &StoreKey::new(owner, key))
                .or_else(|| find_reserved_value(runtime, owner, key, directives));
            values.extend(value.transpose()?.map(|value| (key.to_owned(), value)));
        }
        for (key, value) in runtime.local_store.read().iter_values(owner) {
            let key = String::from_utf8_lossy(key);
            if !value.is_empty() && !key.contains(qualified::SEPARATOR) {
                values.insert(key.into_owned(), Encoded(value).decode()?);
            }
        }
        let infos = Vec::from_iter(values.into_iter().map(|(key, value)| Info::new(key, value)));
        Ok(Pending::ready(runtime, Ok(infos.into())))
    }

    /// Reads the value that `proc` has put under `key`, or a reserved key about `proc` (`PMIx_Get`).
    /// A group's name can be used as a namespace.
    ///
    /// A value that no fence has collected is fetched from its owner's node. The call then waits
    /// until the key is committed or the owner terminates, or for `TIMEOUT`, where zero means no
    /// limit. Without `TIMEOUT` it also fails after two seconds if the caller and the owner have
    /// completed a fence that collects data, or if the owner is in a collective that waits for the
    /// caller.
    ///
    /// With `OPTIONAL` or `IMMEDIATE`, or for a reserved key, the call does not wait, except that
    /// keys derived from the topology wait until this node's topology has been discovered.
    pub fn get(&self, proc: &Proc, key: &str, info: &[Info]) -> Result<Pending<Value>> {
        validate_key(key)?;
        let is_qualifier = |info: &&Info| info.qualifier && !DIRECTIVES.contains(&&*info.key);
        if info.iter().any(|info| is_qualifier(&info)) {
            let key = qualified::build_stored_key(key, info.iter().filter(is_qualifier))?;
            let directives =
                Vec::from_iter(info.iter().filter(|info| !is_qualifier(info)).cloned());
            return self.get(proc, &key, &directives);
        }
        let directives = Directives::new(info, DIRECTIVES)?;
        let context = directives.get_integer(keys::GROUP_CONTEXT_ID)?.unwrap_or(0);
        let timeout_seconds = directives.get_integer::<u64>(keys::TIMEOUT)?;
        let (runtime, resolver) = (&self.runtime, self.runtime.resolver());
        let timeout = timeout_seconds.filter(|&seconds| seconds > 0).map(Duration::from_secs);
        let _call = runtime.starting_calls.add_call(timeout);
        let owner = match resolver.find_job(&proc.namespace) {
            Some(job) => ProcId { job, rank: proc.rank },
            None if proc.rank == Rank::WILDCARD => {
                return Ok(Pending::ready(runtime, get_group_value(runtime, &proc.namespace, key)));
            }
            None => match find_group_member(runtime, proc) {
                Some(member) => member,
                None => return Ok(Pending::ready(runtime, Err(Status::ERR_NOT_FOUND))),
            },
        };

        let is_reserved = keys::is_reserved(key);
        let exists = resolver.with_job(owner.job, |job| owner.rank.0 < job.proc_map.size());
        let may_fetch = exists == Some(true)
            && owner != runtime.me.id
            && !is_reserved
            && !is_foreign(owner.job)
            && !directives.is_set(keys::OPTIONAL)?
            && !directives.is_set(keys::IMMEDIATE)?;
        let refresh = may_fetch && directives.is_set(keys::GET_REFRESH_CACHE)?;

        let find =
            |context| find_value(runtime, &StoreKey { context, ..StoreKey::new(owner, key) });
        let stored = match context {
            _ if refresh => None,
            _ if context == 0 || is_reserved => find(context),
            // A Get with a group's context ID also finds what the members have put without one.
            _ => [context, REMOTE_CONTEXT, 0].into_iter().find_map(find),
        };
        if stored.is_none() && may_fetch {
            let wait = match timeout {
                Some(timeout) => DmodexWait::Timeout(timeout),
                None if timeout_seconds.is_some() => DmodexWait::Unlimited,
                None if runtime.lock().collected_peers.contains(owner) => {
                    DmodexWait::AfterCollection
                }
                None => DmodexWait::WhileExpected,
            };
            let request = DmodexRequest { owner, key: (!refresh).then(|| key.to_owned()), wait };
            return fetch_value(runtime, request, key.to_owned());
        }
        let result = stored.or_else(|| match is_reserved {
            true if context != 0 => None,
            true => find_reserved_value(runtime, owner, key, directives),
            false if owner.rank == Rank::UNDEF => find_value_of_any_rank(runtime, owner, key),
            false => None,
        });
        if result.is_none()
            && let Some(derived) = topology::derive_value(runtime, owner, key)
        {
            return derived;
        }
        Ok(Pending::ready(runtime, result.unwrap_or(Err(Status::ERR_NOT_FOUND))))
    }
}

#[inline]
pub(super) fn peek_value<R>(
    runtime: &Runtime,
    namespace: &str,
    rank: Rank,
    key: &str,
    read: impl FnOnce(Encoded<'_>) -> R,
) -> Option<R> {
    let owner = ProcId { job: runtime.resolver().find_job(namespace)?, rank };
    read_stored(runtime, &StoreKey::new(owner, key), read).ok()?
}

/// Calls `read` with the value of `key` in the local store, or else in the node's store.
#[inline]
fn read_stored<R>(
    runtime: &Runtime,
    key: &StoreKey<'_>,
    read: impl FnOnce(Encoded<'_>) -> R,
) -> Result<Option<R>> {
    // No value has an empty encoding, so an empty entry marks a deleted key.
    if (key.owner == runtime.me.id || runtime.has_values_of_others.load(Ordering::Relaxed))
        && let Some(value) = runtime.local_store.read().get(key)
    {
        return Ok((!value.is_empty()).then(|| read(Encoded(value))));
    }
    let read_unless_deleted = |value: Encoded<'_>| (!value.0.is_empty()).then(|| read(value));
    Ok(runtime.connection.read_stored(key, read_unless_deleted)?.flatten())
}

fn find_value(runtime: &Runtime, key: &StoreKey<'_>) -> Option<Result<Value>> {
    read_stored(runtime, key, |value| value.decode()).unwrap_or_else(|status| Some(Err(status)))
}

/// Asks the agent to copy a remote value into the node's store, and then reads `key` there.
fn fetch_value(runtime: &Runtime, request: DmodexRequest, key: String) -> Result<Pending<Value>> {
    let owner = request.owner;
    let build = |id| ClientRequest::Dmodex(id, request);
    Pending::from_request(runtime, &mut runtime.lock(), build, move |runtime, response| {
        let error = match response {
            Response::Status(status @ (Status::ERR_TIMEOUT | Status::ERR_OUT_OF_RESOURCE)) => {
                status
            }
            _ => Status::ERR_NOT_FOUND,
        };
        find_value(runtime, &StoreKey::new(owner, &key)).unwrap_or(Err(error))
    })
}

/// Resolves `proc`, whose namespace is the name of a group.
fn find_group_member(runtime: &Runtime, proc: &Proc) -> Option<ProcId> {
    runtime.lock().groups.get(&proc.namespace).and_then(|group| group.get_member(proc.rank)).ok()
}

/// Returns the value of `key` for group `name` as a whole.
fn get_group_value(runtime: &Runtime, name: &str, key: &str) -> Result<Value> {
    let state = runtime.lock();
    let group = state.groups.get(name)?;
    if key == keys::JOB_SIZE {
        return Ok(Value::U32(group.current_members().len() as u32));
    }
    Info::find(&runtime.describe_group(group).to_results(), key)
        .cloned()
        .ok_or(Status::ERR_NOT_FOUND)
}

/// Returns the value that the host gave for the whole namespace, or else derives one.
fn find_reserved_value(
    runtime: &Runtime,
    owner: ProcId,
    key: &str,
    directives: Directives<'_>,
) -> Option<Result<Value>> {
    // Like the other application keys, these refer to the caller's application if no rank is given.
    if [keys::PSET_NAME, keys::PSET_NAMES].contains(&key)
        && owner == (ProcId { rank: Rank::WILDCARD, ..runtime.me.id })
    {
        return find_value(runtime, &StoreKey::new(runtime.me.id, key));
    }
    find_value(runtime, &StoreKey::new(ProcId { rank: Rank::WILDCARD, ..owner }, key)).or_else(
        || {
            let resolver = runtime.resolver();
            resolver
                .with_job(owner.job, |job| {
                    reserved::derive_value(resolver, job, owner, key, directives)
                })?
                .transpose()
        },
    )
}

/// Returns the value of the lowest rank in the namespace of `owner` that has `key`.
fn find_value_of_any_rank(runtime: &Runtime, owner: ProcId, key: &str) -> Option<Result<Value>> {
    let build_key = |rank| StoreKey::new(ProcId { rank, ..owner }, key);
    // Only for this node's ranks, or after `store_internal`, can the local store have a value.
    let store = runtime.connection.store();
    let store = store.filter(|_| !runtime.has_values_of_others.load(Ordering::Relaxed));
    let find_on_node = |(node, mut ranks): (_, Range<u32>)| loop {
        let rank = match store.filter(|_| node != runtime.me.node) {
            Some(store) => find_candidate_owner(store, &build_key(owner.rank), node, ranks.clone()),
            None => ranks.next().map(Rank),
        };
        ranks.start = rank?.0 + 1;
        if let Some(result) = find_value(runtime, &build_key(rank?)) {
            return Some(result);
        }
    };
    runtime.resolver().with_job(owner.job, |job| {
        job.proc_map.split_by_node(0..job.proc_map.size()).find_map(find_on_node)
    })?
}
