//! `PMIx_Process_monitor` and `PMIx_Heartbeat`.

use parking_lot::Mutex;
use wireup_abi::callbacks::InfoCbFunc;
use wireup_client::{Client, HeartbeatMonitor, Info, Status, Value, keys};

use super::{results::InfoCompletion, with_client};
use crate::Result;
use crate::boundary::{Context, Out, guard, require};
use crate::types::{CInfo, read_infos};

/// The active monitors, each with its `PMIX_MONITOR_ID`.
static MONITORS: Mutex<Vec<(Option<Value>, HeartbeatMonitor)>> = Mutex::new(Vec::new());

pub fn cancel_monitors() {
    MONITORS.lock().clear();
}

fn send_heartbeat() {
    MONITORS.lock().iter().for_each(|(_, monitor)| monitor.send_heartbeat());
}

fn apply_action(client: &Client, action: &Info, code: Status, info: &[Info]) -> Result {
    match &*action.key {
        keys::SEND_HEARTBEAT => send_heartbeat(),
        keys::MONITOR_HEARTBEAT => {
            let code = if code == Status::SUCCESS { Status::MONITOR_HEARTBEAT_ALERT } else { code };
            let monitor = client.monitor_heartbeats(code, info)?;
            MONITORS.lock().push((Info::find(info, keys::MONITOR_ID).cloned(), monitor));
        }
        keys::MONITOR_CANCEL if action.value.as_bytes().is_none() => cancel_monitors(),
        keys::MONITOR_CANCEL => {
            let mut monitors = MONITORS.lock();
            if monitors.extract_if(.., |(id, _)| id.as_ref() == Some(&action.value)).count() == 0 {
                return Err(Status::ERR_NOT_FOUND);
            }
        }
        _ => return Err(Status::ERR_NOT_SUPPORTED),
    }
    Ok(())
}

/// # Safety
/// `info` has `ninfo` items.
unsafe fn run_monitor(
    action: Option<&CInfo>,
    code: Status,
    info: *const CInfo,
    ninfo: usize,
    completion: InfoCompletion,
) -> Status {
    let start = |client: &Client| {
        // SAFETY: the caller's contract.
        let (action, info) =
            unsafe { (read_infos(require(action)?, 1)?, read_infos(info, ninfo)?) };
        apply_action(client, &action[0], code, &info)?;
        Ok(client.create_completed_call())
    };
    completion.run(start, |()| Ok(Default::default()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Process_monitor(
    action: Option<&CInfo>,
    code: Status,
    info: *const CInfo,
    ninfo: usize,
    results: Out<*mut CInfo>,
    nresults: Out<usize>,
) -> Status {
    // SAFETY: the caller's contract.
    unsafe { run_monitor(action, code, info, ninfo, InfoCompletion::Blocking(results, nresults)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Process_monitor_nb(
    action: Option<&CInfo>,
    code: Status,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<InfoCbFunc>,
    context: Context,
) -> Status {
    // SAFETY: the caller's contract.
    unsafe { run_monitor(action, code, info, ninfo, InfoCompletion::Callback(callback, context)) }
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Heartbeat() {
    guard(|| with_client(|_| Ok(())).map(|()| send_heartbeat()));
}
