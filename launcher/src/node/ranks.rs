//! The processes of this node's ranks.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use bytes::Bytes;
use rustix::process::{Pid, Signal};
use tokio::{
    select,
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use wireup_protocol::host::{HostRequestId, ProcExit};
use wireup_types::{JobId, Members, ProcId, Rank};

use super::{
    binding::spawn_on_cpus,
    iof::{InputChunk, OutputForwarder, create_output_pipe, forward_input},
    namespace::LocalNamespace,
    pmi::IdlePmiSockets,
    stacks::collect_stacks,
};
use crate::{
    channel::{NodeEvent, StartError, Stream},
    error::{ErrorContext, SystemError},
    pipe::{to_async_reader, to_async_writer},
    process::Reaper,
};

/// The local ranks of all namespaces. Each leads a process group.
pub struct RankProcesses {
    reaper: Reaper,
    forwarder: OutputForwarder,
    running: HashMap<ProcId, Pid>,
    exit_tasks: JoinSet<(ProcId, ProcExit)>,
    output_tasks: JoinSet<()>,
    /// The tasks that end by sending an event. They are cancelled when the node ends.
    reporting_tasks: JoinSet<()>,
    /// The launcher's standard input, which may arrive before the rank that reads it has started.
    input_sender: mpsc::UnboundedSender<InputChunk>,
    input_receiver: Option<mpsc::UnboundedReceiver<InputChunk>>,
    /// The running ranks whose standard input is a pipe.
    inputs: HashMap<ProcId, mpsc::UnboundedSender<InputChunk>>,
}

impl RankProcesses {
    /// How many descriptors of the node daemon each rank uses.
    pub const DESCRIPTORS_PER_RANK: usize = 3;

    pub fn new(reaper: Reaper, forwarder: OutputForwarder) -> Self {
        let (input_sender, input_receiver) = mpsc::unbounded_channel();
        Self {
            reaper,
            forwarder,
            running: HashMap::new(),
            exit_tasks: JoinSet::new(),
            output_tasks: JoinSet::new(),
            reporting_tasks: JoinSet::new(),
            input_sender,
            input_receiver: Some(input_receiver),
            inputs: HashMap::new(),
        }
    }

    /// Starts the ranks of `namespace`, up to the first failure, and appends their process IDs to
    /// `started`. Their agent listens on `socket_name`.
    pub async fn start(
        &mut self,
        namespace: &LocalNamespace,
        socket_name: &str,
        pmi_sockets: &mut IdlePmiSockets,
        started: &mut Vec<(ProcId, i32)>,
    ) -> Result<(), StartError> {
        for local_rank in 0..namespace.ranks.len() {
            // Lets the launch channel make progress between two spawns.
            tokio::task::yield_now().await;
            let id = ProcId { job: namespace.job.id, rank: namespace.ranks[local_rank] };
            let (pmi_socket, streams) = (pmi_sockets.create_socket(id))
                .and_then(|socket| Ok((socket, self.create_streams(id, namespace)?)))
                .context(format_args!("create the pipes of rank {}", id.rank.0))?;
            let mut variables = namespace.build_rank_variables(local_rank, socket_name);
            variables.push(("PMI_FD".into(), pmi_socket.as_raw_fd().to_string().into()));
            let program = namespace.get_program(local_rank);
            let pid = spawn_on_cpus(namespace.cpu_sets.get(local_rank), || {
                program.spawn(&variables, &streams)
            })
            .map_err(|error| describe_spawn_error(program.path(), &error))?;
            let exit = self.reaper.watch_child(pid);
            tracing::debug!(job = id.job.0, rank = id.rank.0, %pid, "rank started");
            self.running.insert(id, pid);
            self.exit_tasks.spawn_local(async move { (id, exit.await) });
            started.push((id, pid.as_raw_pid()));
        }
        Ok(())
    }

    /// Creates a rank's standard streams, and starts the tasks that forward them.
    fn create_streams(
        &mut self,
        id: ProcId,
        namespace: &LocalNamespace,
    ) -> io::Result<[OwnedFd; 3]> {
        let stdin = match namespace.stdin_rank {
            Some(rank) if [id.rank, Rank::WILDCARD].contains(&rank) => {
                let (sender, chunks) = match self.input_receiver.take_if(|_| id.job == JobId(0)) {
                    Some(chunks) => (self.input_sender.clone(), chunks),
                    None => mpsc::unbounded_channel(),
                };
                let (reader, writer) = io::pipe()?;
                tokio::task::spawn_local(forward_input(chunks, to_async_writer(writer)?));
                self.inputs.insert(id, sender);
                reader.into()
            }
            _ => File::open("/dev/null")?.into(),
        };
        let mut create_output = |stream, is_terminal| {
            let (reader, writer) = create_output_pipe(is_terminal)?;
            let (reader, labels) = (to_async_reader(reader)?, namespace.labels.clone());
            self.output_tasks
                .spawn_local(self.forwarder.clone().forward(reader, id, stream, labels));
            io::Result::Ok(writer)
        };
        let stdout = create_output(Stream::Stdout, namespace.stdout_is_terminal)?;
        let stderr = match namespace.merges_stderr {
            true => stdout.try_clone()?,
            false => create_output(Stream::Stderr, false)?,
        };
        Ok([stdin, stdout, stderr])
    }

    /// Queues a chunk of standard input. It is dropped if the rank has closed its pipe.
    pub fn queue_input(&mut self, chunk: Bytes) {
        let (is_written, events) =
            (write_input(&self.input_sender, chunk), self.forwarder.events.clone());
        self.spawn_reporting_task(async move {
            if is_written.await.is_ok() {
                events.send(NodeEvent::InputConsumed);
            }
        });
    }

    /// Queues a tool's `chunk` for the running ranks among `targets`, and answers request `id` later.
    pub fn push_input(&mut self, id: HostRequestId, targets: &Members, chunk: &Bytes) {
        let ranks = self.running.keys().filter(|&&rank| targets.contains(rank));
        let writes = Vec::from_iter(
            ranks.map(|rank| Some(write_input(self.inputs.get(rank)?, chunk.clone()))),
        );
        let events = self.forwarder.events.clone();
        self.spawn_reporting_task(async move {
            let mut is_written = !writes.is_empty();
            for write in writes {
                is_written &= match write {
                    Some(write) => write.await.is_ok(),
                    None => false,
                };
            }
            events.send(NodeEvent::InputPushed(id, is_written));
        });
    }

    fn spawn_reporting_task(&mut self, task: impl Future<Output = ()> + 'static) {
        while self.reporting_tasks.try_join_next().is_some() {}
        self.reporting_tasks.spawn_local(task);
    }

    /// Signals the process group of every rank.
    pub fn signal_all(&self, signal: Signal) {
        self.running.values().for_each(|&pid| self.reaper.signal_group(pid, signal));
    }

    /// Signals the process groups of the local ranks among `targets`.
    pub fn signal_targets(&self, targets: &Members, signal: Signal) {
        let local_targets = self.running.iter().filter(|&(&id, _)| targets.contains(id));
        local_targets.for_each(|(_, &pid)| self.reaper.signal_group(pid, signal));
    }

    /// Starts a task that sends [`NodeEvent::Stacks`].
    pub fn report_stacks(&mut self) {
        let ranks = self.running.iter().map(|(&id, &pid)| (id, pid)).collect();
        let (stacks, events) =
            (collect_stacks(self.reaper.clone(), ranks), self.forwarder.events.clone());
        self.spawn_reporting_task(async move { events.send(NodeEvent::Stacks(stacks.await)) });
    }

    /// Iterates over the ranks that are stopped, each with the signal that has stopped it.
    pub fn iter_stopped(&self) -> impl Iterator<Item = (ProcId, i32)> {
        self.running.iter().filter_map(|(&id, &pid)| Some((id, self.reaper.get_stop_signal(pid)?)))
    }

    pub fn count_running(&self) -> usize {
        self.running.len()
    }

    /// Returns whether every rank has exited and every output stream has closed.
    pub fn are_finished(&self) -> bool {
        self.exit_tasks.is_empty() && self.output_tasks.is_empty()
    }

    /// Waits until a rank exits, or an output stream closes, which returns `None`.
    pub async fn wait_for_exit(&mut self) -> Option<(ProcId, ProcExit)> {
        select! {
            Some(Ok((id, exit))) = self.exit_tasks.join_next() => {
                self.running.remove(&id);
                self.inputs.remove(&id);
                Some((id, exit))
            }
            Some(_) = self.output_tasks.join_next() => None,
            else => std::future::pending().await,
        }
    }
}

impl Drop for RankProcesses {
    /// Output that is still in the pipes must be forwarded.
    fn drop(&mut self) {
        self.output_tasks.detach_all();
    }
}

/// The result is an error if the rank has closed its standard input.
fn write_input(input: &mpsc::UnboundedSender<InputChunk>, chunk: Bytes) -> oneshot::Receiver<()> {
    let (on_written, is_written) = oneshot::channel();
    let _ = input.send((chunk, on_written));
    is_written
}

fn describe_spawn_error(path: &Path, cause: &io::Error) -> StartError {
    let error = SystemError::new(format_args!("run {}", path.display()), cause);
    StartError::Exec(match cause.raw_os_error() {
        // The program's own file was found when the namespace was prepared.
        Some(libc::ENOENT) => error.with_hint("its interpreter is missing"),
        Some(libc::ENOEXEC) => error.with_hint("a script must start with #!"),
        _ => error,
    })
}
