//! Spawning, connecting and controlling processes, and logging.

use std::sync::atomic::Ordering;

use wireup_abi::callbacks::{InfoCbFunc, SpawnCbFunc};
use wireup_client::{App, Client, Pending, Status};
use wireup_host::tools::start_launcher;

use super::inline_wait::{DeliverResult, start_nonblocking};
use super::results::{InfoCompletion, split_status};
use super::with_client;
use super::{
    attachment::{MAY_START_LAUNCHER, call_as_tool, raise_tool_event},
    session,
};
use crate::Result;
use crate::boundary::{Context, Out, guard, require};
use crate::types::{CInfo, CProc, Namespace, checked_slice, read_infos, read_procs, records};

fn read_app(app: &records::App) -> Result<App> {
    Ok(App {
        command: app.cmd.bytes().unwrap_or_default().into(),
        argv: app.argv.iter_bytes().map(Into::into).collect(),
        environment: app.env.iter_bytes().map(Into::into).collect(),
        directory: app.cwd.bytes().map(Into::into),
        ranks: require(app.maxprocs.0.try_into().ok())?,
        info: app.info.items()?.iter().map(CInfo::to_info).collect::<Result<_>>()?,
    })
}

/// # Safety
/// Each array has its count of items.
unsafe fn start_spawn(
    client: &Client,
    info: *const CInfo,
    ninfo: usize,
    apps: *const records::App,
    napps: usize,
) -> Result<Pending<std::sync::Arc<str>>> {
    // SAFETY: the caller's contract.
    let (info, apps) = unsafe { (read_infos(info, ninfo)?, checked_slice(apps, napps)?) };
    let apps = apps.iter().map(read_app).collect::<Result<Vec<_>>>()?;
    call_as_tool(client, |tool| tool.spawn(&info, &apps)).unwrap_or_else(
        || match MAY_START_LAUNCHER.load(Ordering::Relaxed) {
            true => {
                let tool = session::get_client()?;
                let on_exit = move |event| raise_tool_event(&tool, &event);
                client.spawn_launcher(&info, &apps, |request| start_launcher(request, on_exit))
            }
            false => client.spawn(&info, &apps),
        },
    )
}

/// Writes the new job's name to `namespace`, unless that is NULL.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Spawn(
    info: *const CInfo,
    ninfo: usize,
    apps: *const records::App,
    napps: usize,
    namespace: Out<Namespace>,
) -> Status {
    guard(|| {
        namespace.set_optional(Namespace::default());
        // SAFETY: the caller's contract.
        let name = with_client(|client| unsafe { start_spawn(client, info, ninfo, apps, napps) })?
            .wait()?;
        namespace.set_optional(Namespace::new(&name)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Spawn_nb(
    info: *const CInfo,
    ninfo: usize,
    apps: *const records::App,
    napps: usize,
    callback: Option<SpawnCbFunc>,
    context: Context,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let pending =
            start_nonblocking(|client| unsafe { start_spawn(client, info, ninfo, apps, napps) })?;
        if let Some(callback) = callback {
            pending.deliver_result(move |name| {
                let result = name.and_then(|name| Ok((Status::SUCCESS, Namespace::new(&name)?)));
                let (status, mut name) = split_status(result);
                // SAFETY: `name` is a terminated `pmix_nspace_t` that outlives the callback.
                unsafe { callback(status, (&raw mut name).cast(), context) };
            });
        }
        Ok(())
    })
}

export_blocking_and_nb! {
    PMIx_Connect, PMIx_Connect_nb(procs: *const CProc, nprocs: usize)
    run_collective |client, info| client.connect_with(&read_procs(procs, nprocs, client.me())?, info);

    PMIx_Disconnect, PMIx_Disconnect_nb(procs: *const CProc, nprocs: usize)
    run_collective |client, info| client.disconnect_from(&read_procs(procs, nprocs, client.me())?, info);

    PMIx_Log, PMIx_Log_nb(data: *const CInfo, ndata: usize)
    run_local |client, info| client.log(&read_infos(data, ndata)?, info);
}

/// # Safety
/// Each array has its count of items.
unsafe fn run_job_control(
    targets: *const CProc,
    ntargets: usize,
    info: *const CInfo,
    ninfo: usize,
    completion: InfoCompletion,
) -> Status {
    let start = |client: &Client| {
        // SAFETY: the caller's contract.
        let (targets, info) =
            unsafe { (read_procs(targets, ntargets, client.me())?, read_infos(info, ninfo)?) };
        call_as_tool(client, |tool| tool.control(&targets, &info))
            .unwrap_or_else(|| client.control(&targets, &info))
    };
    completion.run(start, |()| Ok(Default::default()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Job_control(
    targets: *const CProc,
    ntargets: usize,
    info: *const CInfo,
    ninfo: usize,
    results: Out<*mut CInfo>,
    nresults: Out<usize>,
) -> Status {
    // SAFETY: the caller's contract.
    unsafe {
        run_job_control(targets, ntargets, info, ninfo, InfoCompletion::Blocking(results, nresults))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Job_control_nb(
    targets: *const CProc,
    ntargets: usize,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<InfoCbFunc>,
    context: Context,
) -> Status {
    // SAFETY: the caller's contract.
    unsafe {
        run_job_control(targets, ntargets, info, ninfo, InfoCompletion::Callback(callback, context))
    }
}
