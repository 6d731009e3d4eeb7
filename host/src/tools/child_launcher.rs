//! A launcher that a tool starts as its own child, to debug the launcher's job from its beginning.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    process::{Child, Command},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use wireup_protocol::{
    client::Event,
    spawn::{SpawnRequest, StopPoint},
    tool::build_job_end_event,
};
use wireup_types::{Proc, Rank, Status, keys};

use super::Address;

/// A launcher's namespace is this prefix followed by its process ID.
const NAME_PREFIX: &str = "launcher.";

/// Tells a launcher which process debugs it, and where its ranks stop.
const DEBUGGER_VARIABLE: &str = "WIREUP_DEBUGGER";

fn format_debugger(pid: u32, point: StopPoint) -> String {
    format!("{pid}:{}", point.key())
}

/// Returns the process ID of the debugger that has started this process, and where the ranks must wait for
/// it. A launcher inside a rank inherits the variable, but has another parent.
pub fn find_debugger() -> Option<(i32, StopPoint)> {
    let (value, pid) =
        (std::env::var(DEBUGGER_VARIABLE).ok()?, std::os::unix::process::parent_id());
    let point = StopPoint::ALL.into_iter().find(|&point| format_debugger(pid, point) == value)?;
    Some((pid as i32, point))
}

/// Starts the one process of `request`, which shares this process's standard streams. Returns the
/// name of its namespace. `on_exit` gets that namespace's `PMIX_EVENT_JOB_END`, on another thread.
pub fn start_launcher(
    request: &SpawnRequest,
    on_exit: impl FnOnce(Event) + Send + 'static,
) -> Result<String, Status> {
    let [app] = &request.apps[..] else { return Err(Status::ERR_NOT_SUPPORTED) };
    if app.rank_count != 1 {
        return Err(Status::ERR_NOT_SUPPORTED);
    }
    let mut argv = app.argv.iter().map(|argument| OsStr::from_bytes(argument));
    let mut command = Command::new(argv.next().ok_or(Status::ERR_JOB_NO_EXE_SPECIFIED)?);
    let variables = app
        .environment
        .iter()
        .map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value)));
    command.args(argv).envs(variables).current_dir(OsStr::from_bytes(&app.directory));
    if let Some(point) = app.stop_point {
        command.env(DEBUGGER_VARIABLE, format_debugger(std::process::id(), point));
    }
    // The thread comes first, so that its failure leaves no process behind.
    let (sender, started) = mpsc::channel();
    let wait_for_exit = move || started.recv().map(|child| on_exit(wait_for_job_end(child)));
    let thread = thread::Builder::new().name("launcher".into()).spawn(wait_for_exit);
    thread.map_err(|_| Status::ERR_OUT_OF_RESOURCE)?;
    let child = command.spawn().map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => Status::ERR_JOB_EXE_NOT_FOUND,
        _ => Status::ERR_JOB_FAILED_TO_LAUNCH,
    })?;
    let name = format_launcher_name(&child);
    sender.send(child).expect("the thread waits for the child");
    Ok(name)
}

fn format_launcher_name(child: &Child) -> String {
    format!("{NAME_PREFIX}{}", child.id())
}

fn wait_for_job_end(mut child: Child) -> Event {
    let exit_code = child.wait().map(|status| status.code());
    let status = match exit_code {
        Ok(Some(0)) => Status::SUCCESS,
        Ok(Some(_)) => Status::ERR_JOB_NON_ZERO_TERM,
        _ => Status::ERR_JOB_ABORTED_BY_SIG,
    };
    let mut event =
        build_job_end_event(Proc::new(format_launcher_name(&child), Rank::WILDCARD), status);
    // The status is unknown if the tool has reaped the process, or ignores SIGCHLD.
    event.info.retain(|info| exit_code.is_ok() || info.key != keys::JOB_TERM_STATUS);
    event
}

/// Returns the process ID in a name from [`start_launcher`].
pub fn parse_launcher_name(namespace: &str) -> Option<i32> {
    namespace.strip_prefix(NAME_PREFIX)?.parse().ok().filter(|&pid| pid > 0)
}

/// Waits until process `pid` listens for tools. Fails if it exits first, or after `timeout`.
pub fn wait_for_launcher(pid: i32, timeout: Option<Duration>) -> Result<(), Status> {
    const POLL_INTERVAL: Duration = Duration::from_millis(10);

    let start_time = Instant::now();
    while !Address::list_all()
        .map_err(|_| Status::ERR_UNREACH)?
        .iter()
        .any(|address| address.pid == pid)
    {
        let pid = rustix::process::Pid::from_raw(pid).ok_or(Status::ERR_BAD_PARAM)?;
        rustix::process::test_kill_process(pid).map_err(|_| Status::ERR_UNREACH)?;
        if timeout.is_some_and(|timeout| start_time.elapsed() >= timeout) {
            return Err(Status::ERR_TIMEOUT);
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}
