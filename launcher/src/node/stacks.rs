//! Reads the stacks of this node's ranks with gdb or eu-stack.

use std::{
    cell::RefCell,
    fs, io,
    num::NonZero,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    rc::Rc,
    time::Duration,
};

use rustix::process::{Pid, Signal};
use tokio::{
    io::AsyncReadExt,
    task::JoinSet,
    time::{Instant, timeout_at},
};
use wireup_types::ProcId;

use crate::{
    pipe::to_async_reader,
    process::{Reaper, list_children},
};

/// How long a node spends on all its ranks.
pub const COLLECTION_TIMEOUT: Duration = Duration::from_secs(40);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// The limit on the printed frames of a stack, which a runaway recursion exceeds.
const MAX_FRAMES: usize = 100;

/// The commands that print a main thread's stack, if a process ID is appended.
#[rustfmt::skip]
const DEBUGGERS: [&[&str]; 2] = [
    &["gdb", "-nx", "-batch", "-iex", "set auto-load off", "-ex", "set print frame-arguments none",
      "-ex", "set width 0", "-ex", "backtrace 1000", "-p"],
    &["eu-stack", "-1", "-p"],
];
/// The programs whose only child is taken for the rank.
const WRAPPERS: &[&str] = &["sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "time", "timeout"];
/// The frames inside these calls are omitted, because they differ between ranks that poll.
const LIBRARY_PREFIXES: &[&str] = &["PMIx_", "MPI_", "PMPI_"];

/// Returns the stack of each of `ranks` with one frame on each line, or why it cannot be read.
pub async fn collect_stacks(reaper: Reaper, ranks: Vec<(ProcId, Pid)>) -> Vec<(ProcId, String)> {
    let deadline = Instant::now() + COLLECTION_TIMEOUT;
    let (queue, mut workers) = (Rc::new(RefCell::new(ranks)), JoinSet::new());
    for _ in 0..std::thread::available_parallelism().map_or(1, NonZero::get).min(16) {
        let (queue, reaper) = (queue.clone(), reaper.clone());
        workers.spawn_local(async move {
            let (pop_rank, mut stacks) = (|| queue.borrow_mut().pop(), Vec::new());
            while let Some((id, pid)) = pop_rank() {
                let stack = read_stack(&reaper, skip_wrappers(pid), deadline).await;
                stacks.push((id, stack.unwrap_or_else(|error| format!("no stack: {error}"))));
            }
            stacks
        });
    }
    workers.join_all().await.concat()
}

fn skip_wrappers(pid: Pid) -> Pid {
    let executable = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    if WRAPPERS.iter().any(|name| executable.ends_with(name))
        && let [child] = list_children(pid).collect::<Vec<_>>()[..]
    {
        return skip_wrappers(child);
    }
    pid
}

async fn read_stack(reaper: &Reaper, pid: Pid, deadline: Instant) -> io::Result<String> {
    if Instant::now() >= deadline {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let (debugger, reader) = start_debugger(pid)?;
    let (_exit, mut output) = (reaper.watch_child(debugger), Vec::new());
    let mut reader = to_async_reader(reader)?.take(MAX_OUTPUT_BYTES);
    let result = timeout_at(deadline, reader.read_to_end(&mut output)).await;
    reaper.signal_group(debugger, Signal::KILL);
    result??;
    parse_stack(&String::from_utf8_lossy(&output))
}

fn start_debugger(pid: Pid) -> io::Result<(Pid, io::PipeReader)> {
    for argv in DEBUGGERS {
        let (reader, writer) = io::pipe()?;
        let mut command = Command::new(argv[0]);
        command.args(&argv[1..]).arg(pid.to_string()).env_remove("DEBUGINFOD_URLS");
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        match command.spawn() {
            Ok(child) => return Ok((Pid::from_child(&child), reader)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("install gdb or eu-stack on the host"))
}

/// Removes what differs between ranks that are at the same point: addresses and arguments.
fn parse_stack(output: &str) -> io::Result<String> {
    let frames: Vec<_> = output.lines().filter_map(parse_frame).collect();
    if frames.is_empty() {
        let reason = output.lines().find(|line| line.contains("ptrace")).or(output.lines().last());
        return Err(io::Error::other(reason.unwrap_or("the debugger printed nothing")));
    }
    let is_library_call =
        |frame: &&str| LIBRARY_PREFIXES.iter().any(|name| frame.starts_with(name));
    let find_call =
        |frame: &String| frame.split([':', ' ']).find(is_library_call).map(str::to_owned);
    let outermost_call =
        frames.iter().enumerate().rev().find_map(|(i, frame)| Some((i, find_call(frame)?)));
    let skipped_count = outermost_call.as_ref().map_or(0, |(index, _)| index + 1);
    let frames = outermost_call
        .map(|(_, name)| name)
        .into_iter()
        .chain(frames.into_iter().skip(skipped_count));
    Ok(frames.take(MAX_FRAMES).collect::<Vec<_>>().join("\n"))
}

/// Parses `#N [ADDRESS [in]] FUNCTION [(ARGUMENTS)] [at FILE:LINE]`.
fn parse_frame(line: &str) -> Option<String> {
    let mut text = line.strip_prefix('#')?.split_once(' ')?.1.trim_start();
    if text.starts_with("0x") {
        text = text.split_once(' ').map_or("??", |(_, rest)| rest.trim_start_matches("in "));
    }
    let function = text.split_once(" (").map_or(text, |(function, _)| function);
    Some(match text.rsplit_once(") at ") {
        Some((_, location)) => format!("{function} at {location}"),
        None => function.into(),
    })
}

#[test]
fn parse_stack_keeps_the_frames_from_the_outermost_library_call() {
    let gdb = "0x7f01 in poll ()\n#0  0x7f01 in poll () from /lib/libc.so.6\n\
               #1  0x7f02 in PMIx_Fence (procs=...) at fence.c:7\n#2  main (argc=...) at app.c:12\n";
    assert_eq!(parse_stack(gdb).unwrap(), "PMIx_Fence\nmain at app.c:12");
    let eu_stack = "TID 7:\n#0  0x7f01 pause\n#1  0x7f02\n#2  0x5501 main\n";
    assert_eq!(parse_stack(eu_stack).unwrap(), "pause\n??\nmain");
    let error = parse_stack("ptrace: Operation not permitted.\nNo stack.\n").unwrap_err();
    assert_eq!(error.to_string(), "ptrace: Operation not permitted.");
}
