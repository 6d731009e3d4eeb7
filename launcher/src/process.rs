//! This process and its children: the async runtime, reaping, signalling, and killing descendants.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs,
    path::PathBuf,
    rc::Rc,
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::{
    io::Errno,
    process::{self, Pid, Signal, WaitOptions, WaitStatus},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};
use wireup_protocol::host::ProcExit;

use crate::{
    error::{ErrorContext, SystemError},
    rlimit::check_free_descriptors,
};

static HAS_STARTED_RUNTIME: AtomicBool = AtomicBool::new(false);

/// Returns whether this process has called [`block_on`].
pub fn has_started_runtime() -> bool {
    HAS_STARTED_RUNTIME.load(Ordering::Relaxed)
}

/// Runs `future` on a single-threaded runtime, on which it may spawn local tasks.
pub fn block_on<T, E: From<SystemError>>(
    future: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    /// Tokio's poll set, waker and signal pipe, with their duplicates.
    const RUNTIME_DESCRIPTORS: usize = 6;
    HAS_STARTED_RUNTIME.store(true, Ordering::Relaxed);
    let runtime = check_free_descriptors(RUNTIME_DESCRIPTORS)
        .and_then(|()| tokio::runtime::Builder::new_current_thread().enable_all().build())
        .context("start the event loop")?;
    tokio::task::LocalSet::new().block_on(&runtime, future)
}

/// Waits for all children of this process, including the orphans that it adopts.
///
/// A child is signalled only until it is reaped, so a reused process ID is never signalled.
#[derive(Clone, Default)]
pub struct Reaper(Rc<RefCell<HashMap<Pid, WatchedChild>>>);

struct WatchedChild {
    exit: oneshot::Sender<ProcExit>,
    /// The signal that has stopped the child, until it continues.
    stop_signal: Option<i32>,
}

impl Reaper {
    /// Starts reaping in a local task.
    pub fn start() -> Result<Self, SystemError> {
        let mut child_signals = signal(SignalKind::child()).context("handle SIGCHLD")?;
        let reaper = Self::default();
        let watchers = reaper.0.clone();
        tokio::task::spawn_local(async move {
            // A child may have exited before the handler was installed.
            loop {
                let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
                while let Ok(Some((pid, status))) = process::wait(options) {
                    let mut children = watchers.borrow_mut();
                    if status.stopped() || status.continued() {
                        let child = children.entry(pid);
                        child.and_modify(|child| child.stop_signal = status.stopping_signal());
                    } else if let Some(child) = children.remove(&pid) {
                        let _ = child.exit.send(to_proc_exit(status));
                    }
                }
                if child_signals.recv().await.is_none() {
                    break;
                }
            }
        });
        Ok(reaper)
    }

    /// Registers the child `pid`, which must lead a process group, and returns a future of its exit.
    /// Nothing may be awaited between spawning the child and this call.
    pub fn watch_child(&self, pid: Pid) -> impl Future<Output = ProcExit> + use<> {
        let (watcher, exit) = oneshot::channel();
        self.0.borrow_mut().insert(pid, WatchedChild { exit: watcher, stop_signal: None });
        // Only `kill_descendants` drops a watcher.
        async { exit.await.unwrap_or(ProcExit::Signal(Signal::KILL.as_raw())) }
    }

    /// Returns the signal that has stopped the watched child `pid`, if it is stopped.
    pub fn get_stop_signal(&self, pid: Pid) -> Option<i32> {
        self.0.borrow().get(&pid)?.stop_signal
    }

    /// Signals the process group of the watched child `pid`.
    pub fn signal_group(&self, pid: Pid, signal: Signal) {
        if self.0.borrow().contains_key(&pid) && process::kill_process_group(pid, signal).is_err() {
            // The child has moved to another group, and its original group is empty.
            let _ = process::kill_process(pid, signal);
        }
    }

    /// Kills and reaps every descendant, except the children in `excluded` and their descendants.
    pub fn kill_descendants(&self, excluded: &[Pid]) {
        let targets: Vec<Pid> =
            self.0.borrow().keys().copied().filter(|pid| !excluded.contains(pid)).collect();
        targets.iter().for_each(|&pid| self.signal_group(pid, Signal::KILL));
        self.0.borrow_mut().retain(|pid, _| excluded.contains(pid));
        kill_and_reap(targets);
        kill_children(excluded);
    }
}

/// Makes this process adopt each descendant whose parent exits.
pub fn become_subreaper() -> Result<(), SystemError> {
    process::set_child_subreaper(Some(process::getpid())).context("become a child subreaper")
}

/// Kills and reaps all children except `excluded`, and then the orphans that this process adopts.
pub fn kill_children(excluded: &[Pid]) {
    use process::{WaitId, WaitIdOptions as Options};
    // Reading /proc takes milliseconds, and most jobs leave no child.
    let peek = || process::waitid(WaitId::All, Options::EXITED | Options::NOHANG | Options::NOWAIT);
    while !matches!(peek(), Err(Errno::CHILD))
        && kill_and_reap(
            list_children(process::getpid()).filter(|pid| !excluded.contains(pid)).collect(),
        )
    {}
}

/// Returns whether any of `children` could be killed.
fn kill_and_reap(mut children: Vec<Pid>) -> bool {
    children.retain(|&pid| process::kill_process(pid, Signal::KILL).is_ok());
    for &pid in &children {
        let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
    }
    !children.is_empty()
}

/// Reads the parent of every process, because not every kernel has `/proc/PID/task/TID/children`.
pub fn list_children(parent: Pid) -> impl Iterator<Item = Pid> {
    let expected_pid = parent.as_raw_nonzero().to_string();
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The name may contain any byte. It is followed by a space, the state, a space, the parent.
        let parent_pid =
            stat.rsplit(|&byte| byte == b')').next()?.split(|&byte| byte == b' ').nth(2)?;
        (parent_pid == expected_pid.as_bytes()).then_some(pid)
    })
}

/// Converts the wait status of a terminated process.
pub fn to_proc_exit(status: WaitStatus) -> ProcExit {
    match status.terminating_signal() {
        Some(signal) => ProcExit::Signal(signal),
        None => ProcExit::Code(status.exit_status().unwrap_or(1)),
    }
}

/// Returns the path of the running executable.
pub fn find_executable() -> Result<PathBuf, SystemError> {
    std::env::current_exe().context("find the wireup executable")
}
