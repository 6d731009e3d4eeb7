//! Starts the node daemon and the agent as copies of their parent, which must have one thread.
//! Executing the program again would load and relocate it once more for each.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, c_char},
    fs::File,
    io,
    os::unix::net::UnixStream,
    process::ExitCode,
    sync::LazyLock,
};

use rustix::process::{self, Pid};
use wireup_host::AGENT_SUBCOMMAND;

/// The function that serves an agent's host on standard input.
pub type AgentMain = fn() -> ExitCode;

/// An agent that waits for its configuration.
pub struct ForkedAgent {
    pub pid: Pid,
    pub socket: UnixStream,
}

/// Returns the child's ID in the parent.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the process has one thread, so the child inherits no held lock.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Starts the agent in a process group of its own, and returns only in the parent. The agent
/// inherits every open descriptor except standard input and output, so call this before opening any.
pub fn fork_agent(agent_main: AgentMain) -> io::Result<ForkedAgent> {
    let (socket, agent_socket) = UnixStream::pair()?;
    let null = File::options().write(true).open("/dev/null")?;
    if let Some(pid) = fork()? {
        // This fails only if the agent has exited, which its socket shows.
        let _ = process::setpgid(Some(pid), Some(pid));
        return Ok(ForkedAgent { pid, socket });
    }
    drop(socket);
    rename_process(AGENT_SUBCOMMAND);
    let redirection = rustix::stdio::dup2_stdin(agent_socket).and(rustix::stdio::dup2_stdout(null));
    let has_succeeded = redirection.is_ok() && agent_main() == ExitCode::SUCCESS;
    // Returning would run the destructors of the parent's state.
    std::process::exit(i32::from(!has_succeeded))
}

/// Makes `ps` show `wireup` followed by `subcommand`. The first word is shortened if the original
/// command line has too little room.
pub fn rename_process(subcommand: &str) {
    unsafe extern "C" {
        /// The C library's pointer to `argv[0]`.
        static program_invocation_name: *mut c_char;
    }
    /// The arguments cannot be measured once a parent process has overwritten them.
    static CAPACITY: LazyLock<usize> =
        LazyLock::new(|| env::args_os().map(|argument| argument.len() + 1).sum());
    const NAME: &CStr = c"wireup";

    // The launcher may run under a name such as `mpirun`, which `killall` must not find here.
    let _ = rustix::thread::set_name(NAME);
    let capacity = *CAPACITY;
    let Some(max_name_bytes) = capacity.checked_sub(subcommand.len() + 2) else { return };
    let name = &NAME.to_bytes()[..NAME.count_bytes().min(max_name_bytes)];
    let mut command_line = [name, b"\0", subcommand.as_bytes()].concat();
    command_line.resize(capacity, 0);
    // SAFETY: the kernel stores the arguments contiguously in `capacity` writable bytes, no other
    // thread reads them, and they still end with a NUL.
    unsafe { program_invocation_name.cast::<u8>().copy_from(command_line.as_ptr(), capacity) }
}
