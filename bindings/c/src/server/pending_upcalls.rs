//! Starts upcalls, and matches the resource manager's callbacks to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use wireup_host::server::Callback;
use wireup_types::{Info, Proc, Status, Value};

use crate::Result;
use crate::boundary::{guard_teardown, run_guarded};
use crate::heap::MallocArray;
use crate::types::{CInfo, CProc, write_infos};
use wireup_abi::module::UpcallId;

/// The upcalls that have not completed, and the last ID that was assigned.
static PENDING_UPCALLS: Mutex<(BTreeMap<UpcallId, Callback<Value>>, UpcallId)> =
    Mutex::new((BTreeMap::new(), 0));

pub fn complete_upcall(upcall_id: UpcallId, result: Result<Value>) {
    let callback = PENDING_UPCALLS.lock().0.remove(&upcall_id);
    guard_teardown(|| callback.map(|callback| callback(result)).ok_or(Status::ERR_NOT_FOUND));
}

/// Frees the arguments of the upcalls that never completed.
pub fn drop_pending_upcalls() {
    let _pending = std::mem::take(&mut PENDING_UPCALLS.lock().0);
}

pub extern "C" fn op_callback(status: Status, upcall_id: UpcallId) {
    complete_upcall(upcall_id, status.into_result().map(|()| Value::Undef));
}

/// An upcall's arguments in C's form. They live until the upcall completes.
pub struct Arguments {
    pub procs: MallocArray<CProc>,
    pub info: MallocArray<CInfo>,
}

/// Converts `procs` and `info`, passes them to `call`, and passes the upcall's result to
/// `callback`.
pub fn make_upcall(
    procs: &[Proc],
    info: &[Info],
    call: impl FnOnce(&Arguments, UpcallId) -> Result<Status>,
    callback: impl FnOnce(Result<Value>) + Send + 'static,
) {
    let arguments = match run_guarded(|| {
        let procs = MallocArray::collect(procs.iter().map(CProc::new))?;
        Ok(Arc::new(Arguments { procs, info: write_infos(info)? }))
    }) {
        Ok(arguments) => arguments,
        Err(status) => return callback(Err(status)),
    };
    let (retained, mut pending) = (arguments.clone(), PENDING_UPCALLS.lock());
    pending.1 += 1;
    let upcall_id = pending.1;
    pending.0.insert(upcall_id, Box::new(move |result| (callback(result), drop(retained)).0));
    drop(pending);
    match call(&arguments, upcall_id).unwrap_or_else(|status| status) {
        Status::SUCCESS => {}
        Status::OPERATION_SUCCEEDED => complete_upcall(upcall_id, Ok(Value::Undef)),
        status => complete_upcall(upcall_id, Err(status)),
    }
}
