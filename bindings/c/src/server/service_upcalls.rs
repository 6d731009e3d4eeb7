//! The upcalls that perform a call of a rank or a tool, such as a lookup, a spawn or a query.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use wireup_abi::callbacks::ReleaseCbFunc;
use wireup_host::server::Callback;
use wireup_protocol::{
    service::{Published, ServiceResponse, ServiceResult},
    upcall::{Upcall, UpcallKind, UpcallQuery},
};
use wireup_types::{DataType, Info, Proc, Status, Value};

use super::pending_upcalls::{Arguments, complete_upcall, make_upcall, op_callback};
use crate::Result;
use crate::boundary::{require, run_guarded};
use crate::heap::{Argv, Bytes, MallocArray};
use crate::types::{
    Element, checked_slice, read_infos,
    records::{App, Pdata, Query},
    write_infos,
};
use wireup_abi::module::{Infos, Module, UpcallId};

pub fn list_upcalls(module: &Module) -> Vec<UpcallKind> {
    let slots = [
        (UpcallKind::Finalize, module.client_finalized.is_some()),
        (UpcallKind::Publish, module.publish.is_some()),
        (UpcallKind::Lookup, module.lookup.is_some()),
        (UpcallKind::Unpublish, module.unpublish.is_some()),
        (UpcallKind::Spawn, module.spawn.is_some()),
        (UpcallKind::Query, module.query.is_some()),
        (UpcallKind::JobControl, module.job_control.is_some()),
        (UpcallKind::Notify, module.notify_event.is_some()),
        (UpcallKind::NotifyHost, module.notify_event.is_some()),
        (UpcallKind::RegisterEvents, module.register_events.is_some()),
    ];
    slots.into_iter().filter_map(|(kind, is_set)| is_set.then_some(kind)).collect()
}

/// The arguments that [`Arguments`] has no field for. They live until the upcall completes.
#[derive(Default)]
struct ExtraArguments {
    keys: Argv,
    apps: MallocArray<App>,
    queries: MallocArray<Query>,
    codes: Vec<Status>,
    input: Bytes,
}

// SAFETY: it owns the memory that it points to, which any thread may free.
unsafe impl Send for ExtraArguments {}
// SAFETY: the library never changes that memory after it has written it.
unsafe impl Sync for ExtraArguments {}

fn write_keys(keys: &[String]) -> Result<Argv> {
    Argv::new(keys.iter().map(String::as_bytes))
}

fn write_extra_arguments(upcall: &Upcall) -> Result<ExtraArguments> {
    let write_query = |(keys, qualifiers): &UpcallQuery| {
        require(keys.first())?;
        Ok(Query { keys: write_keys(keys)?, qualifiers: write_infos(qualifiers)? })
    };
    let mut extra = ExtraArguments::default();
    match upcall {
        Upcall::Lookup(keys, _) if keys.is_empty() => return Err(Status::ERR_BAD_PARAM),
        // A NULL array unpublishes all keys.
        Upcall::Unpublish(keys, _) if keys.is_empty() => {}
        Upcall::Lookup(keys, _) | Upcall::Unpublish(keys, _) => extra.keys = write_keys(keys)?,
        Upcall::Spawn(apps, _) => {
            require(apps.first())?;
            extra.apps = MallocArray::collect(apps.iter().map(App::from_value))?;
        }
        Upcall::Query(queries) => {
            require(queries.first())?;
            extra.queries = MallocArray::collect(queries.iter().map(write_query))?;
        }
        Upcall::RegisterEvents(codes, _) => extra.codes.clone_from(codes),
        Upcall::PushInput(_, bytes) => extra.input = Bytes::copy(bytes)?,
        _ => {}
    }
    Ok(extra)
}

/// Makes `upcall` on this thread.
pub fn start_upcall(
    module: &Module,
    caller: Proc,
    upcall: Upcall,
    callback: Callback<ServiceResponse>,
) {
    let extra = match run_guarded(|| write_extra_arguments(&upcall)) {
        Ok(extra) => Arc::new(extra),
        Err(status) => return callback(Err(status)),
    };
    let (mut procs, kind, retained) = (vec![caller], upcall.kind(), extra.clone());
    let info = match &upcall {
        Upcall::JobControl(targets, info) => {
            procs.extend_from_slice(targets);
            info
        }
        Upcall::PushInput(targets, _) => {
            procs.extend_from_slice(targets);
            &[][..]
        }
        Upcall::Publish(info)
        | Upcall::RegisterEvents(_, info)
        | Upcall::Lookup(_, info)
        | Upcall::Unpublish(_, info)
        | Upcall::Spawn(_, info)
        | Upcall::Notify(.., info) => info,
        _ => &[][..],
    };
    let call = |arguments: &Arguments, id| {
        let (caller, info, ninfo) =
            (arguments.procs.as_ptr(), arguments.info.as_ptr(), arguments.info.len());
        let ExtraArguments { keys, apps, queries, codes, input } = &*extra;
        // SAFETY: the arguments are those of each upcall's C type, and live until it completes. The
        // targets follow the caller in the array.
        let status = unsafe {
            match upcall {
                Upcall::Publish(_) => {
                    module.publish.map(|call| call(caller, info, ninfo, op_callback, id))
                }
                Upcall::Lookup(..) => module
                    .lookup
                    .map(|call| call(caller, keys.as_ptr(), info, ninfo, lookup_callback, id)),
                Upcall::Unpublish(..) => module
                    .unpublish
                    .map(|call| call(caller, keys.as_ptr(), info, ninfo, op_callback, id)),
                Upcall::Spawn(..) => module.spawn.map(|call| {
                    call(caller, info, ninfo, apps.as_ptr(), apps.len(), spawn_callback, id)
                }),
                Upcall::Query(_) => module
                    .query
                    .map(|call| call(caller, queries.as_ptr(), queries.len(), info_callback, id)),
                Upcall::JobControl(ref targets, _) => module.job_control.map(|call| {
                    let first_target = if targets.is_empty() {
                        std::ptr::null()
                    } else {
                        caller.add(1).cast_const()
                    };
                    call(caller, first_target, targets.len(), info, ninfo, info_callback, id)
                }),
                Upcall::Notify(code, range, _) => module
                    .notify_event
                    .map(|call| call(code, caller, range as u8, info, ninfo, op_callback, id)),
                Upcall::RegisterEvents(..) => module
                    .register_events
                    .map(|call| call(codes.as_ptr(), codes.len(), info, ninfo, op_callback, id)),
                Upcall::PushInput(ref targets, _) => module.push_stdin.map(|call| {
                    call(caller, caller.add(1), targets.len(), info, ninfo, input, op_callback, id)
                }),
                Upcall::Finalize
                | Upcall::QueryServer(_)
                | Upcall::DescribeNamespace(_)
                | Upcall::Gather(_) => None,
            }
        };
        status.ok_or(Status::ERR_NOT_SUPPORTED)
    };
    make_upcall(&procs, info, call, move |result| {
        drop(retained);
        callback(result.and_then(|value| build_response(kind, value)));
    });
}

/// `value` is `Undef` if the upcall has returned `PMIX_OPERATION_SUCCEEDED`.
fn build_response(kind: UpcallKind, value: Value) -> ServiceResult {
    let read_published = |record: Value| {
        let Value::Record(_, fields) = record else { return None };
        let [Value::Proc(publisher), key, value] = <[Value; 3]>::try_from(fields).ok()? else {
            return None;
        };
        Some(Published { publisher, key: key.as_str()?.into(), value })
    };
    Ok(match (kind, value) {
        (UpcallKind::Lookup, Value::Array(_, records)) if !records.is_empty() => {
            ServiceResponse::Found(records.into_iter().filter_map(read_published).collect())
        }
        (UpcallKind::Query, results) if results.infos().next().is_some() => {
            ServiceResponse::Infos(Vec::<Info>::try_from(results)?)
        }
        (UpcallKind::Lookup | UpcallKind::Query, _) => return Err(Status::ERR_NOT_FOUND),
        (UpcallKind::Spawn, name) => {
            ServiceResponse::Namespace(name.as_str().unwrap_or_default().into())
        }
        _ => ServiceResponse::Done,
    })
}

/// The rank's library finds a partial success from the number of results.
fn check_status(status: Status) -> Result {
    if status == Status::ERR_PARTIAL_SUCCESS { Ok(()) } else { status.into_result() }
}

unsafe extern "C" fn lookup_callback(
    status: Status,
    data: *const Pdata,
    count: usize,
    id: UpcallId,
) {
    let read_records = || {
        check_status(status)?;
        // SAFETY: the caller's contract.
        let records = unsafe { checked_slice(data, count) }?.iter().map(Element::convert);
        Ok(Value::Array(DataType::PDATA, records.collect::<Result<_>>()?))
    };
    complete_upcall(id, run_guarded(read_records));
}

unsafe extern "C" fn spawn_callback(status: Status, name: *const c_char, id: UpcallId) {
    // SAFETY: the caller's contract.
    let read_name = || Value::String(unsafe { CStr::from_ptr(name) }.to_bytes().into());
    complete_upcall(
        id,
        status.into_result().map(|()| (!name.is_null()).then(read_name).unwrap_or_default()),
    );
}

unsafe extern "C" fn info_callback(
    status: Status,
    info: Infos,
    ninfo: usize,
    id: UpcallId,
    release: Option<ReleaseCbFunc>,
    release_context: *mut c_void,
) {
    // SAFETY: the caller's contract.
    let results =
        run_guarded(|| check_status(status).and_then(|()| unsafe { read_infos(info, ninfo) }));
    // SAFETY: the caller's contract. The results have been copied.
    release.inspect(|release| unsafe { release(release_context) });
    complete_upcall(id, results.map(Value::from));
}
