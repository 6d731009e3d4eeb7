//! `PMIx_Put`, `PMIx_Get`, `PMIx_Fence` and related calls.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ptr;

use parking_lot::Mutex;
use wireup_abi::callbacks::ValueCbFunc;
use wireup_client::{Client, Info, Pending, Status, Value, keys};

use super::attachment::call_as_tool;
use super::inline_wait::{DeliverResult, start_nonblocking};
use super::with_client;
use crate::Result;
use crate::boundary::{Context, Out, Str, guard, require, to_status};
use crate::heap::{MallocArray, MallocString, malloc_box};
use crate::types::{CInfo, CProc, CProcs, CValue, Element, Purpose, read_infos};

/// The values returned under `PMIX_GET_POINTER_VALUES`, keyed by their encoding, so that a repeated
/// request allocates nothing. Callers never release them.
static BORROWED_VALUES: Mutex<BTreeMap<Vec<u8>, Box<CValue>>> = Mutex::new(BTreeMap::new());

/// Stages a copy of `value` for the next `PMIx_Commit`. A `PMIX_DEL_*` scope deletes `key` instead.
#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Put(scope: u8, key: Str, value: Option<&CValue>) -> Status {
    /// The first `PMIX_DEL_*` scope. These scopes are in the same order as the ordinary ones.
    const DEL_LOCAL: u8 = 5;

    guard(|| {
        with_client(|client| match scope {
            DEL_LOCAL.. => client.delete((scope - DEL_LOCAL + 1).try_into()?, key.key()?),
            _ => client.put(
                scope.try_into()?,
                key.key()?,
                &require(value)?.to_value_for(Purpose::Put)?,
            ),
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Commit() -> Status {
    guard(|| with_client(Client::commit))
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Store_internal(
    proc: Option<&CProc>,
    key: Str,
    value: Option<&CValue>,
) -> Status {
    guard(|| {
        with_client(|client| {
            let proc = CProc::to_proc_or_self(proc, client.me())?;
            client.store_internal(&proc, key.key()?, &require(value)?.to_value_for(Purpose::Put)?)
        })
    })
}

/// Returns a new value in `*result`; free it with `PMIX_VALUE_RELEASE`. With
/// `PMIX_GET_POINTER_VALUES` the library owns the value until `PMIx_Finalize`. With
/// `PMIX_GET_STATIC_VALUES`, `*result` must point to your own storage. A NULL `proc` means the
/// caller.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Get(
    proc: Option<&CProc>,
    key: Str,
    info: *const CInfo,
    ninfo: usize,
    result: Out<*mut CValue>,
) -> Status {
    guard(|| {
        result.check_non_null()?;
        if ninfo == 0
            && !key.as_ptr().is_null()
            && let Some(value) = with_client(|client| get_if_present(client, proc, key))?
        {
            return result.set(value);
        }
        // SAFETY: the caller's contract.
        unsafe { get_and_wait(proc, key, &read_infos(info, ninfo)?, result) }
    })
}

/// The fast path, for a value that is already on this node: one copy and no other allocation.
#[inline]
fn get_if_present(client: &Client, proc: Option<&CProc>, key: Str) -> Result<Option<*mut CValue>> {
    let me = client.me();
    let (namespace, rank) = match proc {
        Some(proc) if !proc.nspace.equals(&me.namespace) => (proc.nspace.as_str()?, proc.rank),
        _ => (&*me.namespace, proc.map_or(me.rank, |proc| proc.rank)),
    };
    client.peek(namespace, rank, key.key()?, CValue::malloc_from_encoded).transpose()
}

fn start_get(
    client: &Client,
    proc: Option<&CProc>,
    key: Str,
    info: &[Info],
) -> Result<Pending<Value>> {
    let proc = CProc::to_proc_or_self(proc, client.me())?;
    if key.as_ptr().is_null() {
        return client.get_all(&proc, info);
    }
    let key = key.key()?;
    call_as_tool(client, |tool| tool.get(&proc, key, info))
        .unwrap_or_else(|| client.get(&proc, key, info))
}

/// # Safety
/// With `PMIX_GET_STATIC_VALUES`, `*result` is NULL or points to storage for one value.
unsafe fn get_and_wait(
    proc: Option<&CProc>,
    key: Str,
    info: &[Info],
    result: Out<*mut CValue>,
) -> Result {
    let is_set = |key| Info::find(info, key).map_or(Ok(false), |value| require(value.as_flag()));
    let returns_pointer = is_set(keys::GET_POINTER_VALUES)?;
    let storage = match is_set(keys::GET_STATIC_VALUES)? {
        // SAFETY: the caller's contract.
        true => Some(unsafe { result.get_caller_storage() }?),
        false => result.set(ptr::null_mut()).map(|()| None)?,
    };
    let value = with_client(|client| start_get(client, proc, key, info))?.wait()?;
    match (storage, returns_pointer) {
        (None, false) => result.set(malloc_box(CValue::from_value(&value)?)?),
        (None, true) => result.set(intern_value(&value)?),
        (Some(storage), false) => storage.set(CValue::from_value(&value)?),
        // SAFETY: the interned value lives until `PMIx_Finalize`, and the caller must not destruct
        // this shallow copy.
        (Some(storage), true) => storage.set(unsafe { intern_value(&value)?.read() }),
    }
}

fn intern_value(value: &Value) -> Result<*mut CValue> {
    let mut encoded = Vec::new();
    value.try_encode(&mut encoded)?;
    Ok(match BORROWED_VALUES.lock().entry(encoded) {
        Entry::Occupied(entry) => &raw mut **entry.into_mut(),
        Entry::Vacant(entry) => &raw mut **entry.insert(Box::new(CValue::from_value(value)?)),
    })
}

pub fn free_borrowed_values() {
    BORROWED_VALUES.lock().clear();
}

/// The value that `callback` receives is valid only until the callback returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Get_nb(
    proc: Option<&CProc>,
    key: Str,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<ValueCbFunc>,
    context: Context,
) -> Status {
    guard(|| {
        let callback = require(callback)?;
        // SAFETY: the caller's contract.
        let info = unsafe { read_infos(info, ninfo) }?;
        let pending = start_nonblocking(|client| start_get(client, proc, key, &info))?;
        pending.deliver_result(move |result| {
            let mut value = result.and_then(|value| CValue::from_value(&value));
            let status = to_status(&value);
            let pointer = value.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
            // SAFETY: `value` outlives the callback.
            unsafe { callback(status, pointer, context) }
        });
        Ok(())
    })
}

export_blocking_and_nb! {
    /// Blocks until every process in `procs` has called it. NULL means the caller's namespace.
    PMIx_Fence, PMIx_Fence_nb(procs: *const CProc, nprocs: usize)
    run_collective |client, info| client.fence(&CProcs::new(procs, nprocs, client.me())?, info);
}

/// Free `*procs` with `PMIX_PROC_FREE`.
#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Resolve_peers(
    host: Str,
    namespace: Str,
    procs: Out<*mut CProc>,
    count: Out<usize>,
) -> Status {
    guard(|| {
        procs.set(ptr::null_mut()).and(count.set(0))?;
        let (host, namespace) = (host.optional_name()?, namespace.optional_name()?);
        let peers = with_client(|client| client.resolve_peers(host, namespace))?;
        procs.set(MallocArray::collect(peers.iter().map(CProc::new))?.into_raw())?;
        count.set(peers.len())
    })
}

/// Returns a comma-separated list of host names, or NULL if there are none. Free it with `free`.
#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Resolve_nodes(namespace: Str, list: Out<MallocString>) -> Status {
    guard(|| {
        list.set(MallocString::default())?;
        let hosts = with_client(|client| client.resolve_nodes(namespace.optional_name()?))?;
        if hosts.is_empty() { Ok(()) } else { list.set(MallocString::new(hosts.join(","))?) }
    })
}
