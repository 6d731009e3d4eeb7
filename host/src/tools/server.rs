//! The host's side of tool connections. The host may run as root, so it takes a tool's identity
//! only from the kernel, and no tool can block it or grow its memory without limit.

use std::{
    io::{self, Read, Write},
    os::unix::net::UnixListener,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;
use wireup_protocol::{
    client::Event,
    frame, handshake,
    service::ServiceResult,
    tool::{
        Attachment, Channels, JobStatus, Output, ToolCommand, ToolConnectResponse, ToolMessage,
        ToolRequest,
    },
    upcall::Upcall,
};
use wireup_types::{Proc, Rank, Status};

use super::{PREFIX, REQUEST_TIMEOUT};
use crate::{
    connections::{ConnectionTable, LimitedConnection},
    listener,
};

/// The limit on one user's tool connections.
const MAX_TOOLS_PER_USER: usize = 64;
/// The limit on the processes that all subscriptions of one tool name.
const MAX_SUBSCRIBED_PROCS: usize = 1 << 16;
const MAX_REQUEST_BYTES: u64 = 1 << 20;
/// A tool whose unsent output exceeds this is disconnected, so that it never blocks the job.
const MAX_BACKLOG_BYTES: usize = 32 << 20;
/// A tool that reads nothing for this long is disconnected.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// The delay after a failed `accept`, as when the host has no free descriptor.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The credentials of a tool's process, from `SO_PEERCRED`.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names are the kernel's")]
pub struct ToolCredentials {
    pub uid: u32,
    pub gid: u32,
    pub pid: i32,
}

impl ToolCredentials {
    /// The name of a tool whose host does not assign one.
    pub fn default_name(self) -> Proc {
        Self::build_default_name(self.pid)
    }

    /// Returns the [default name](Self::default_name) of process `pid`.
    pub fn build_default_name(pid: i32) -> Proc {
        Proc::new(format!("tool.{pid}"), Rank(0))
    }
}

/// The host's part of a [`ToolServer`]. Each tool's requests arrive on a dedicated thread, which
/// may block.
pub trait ToolBackend: Send + Sync + 'static {
    /// Whether the host implements [`run_command`](Self::run_command).
    fn is_launcher(&self) -> bool {
        false
    }

    /// Whether the user has a job here.
    fn has_jobs(&self, uid: u32) -> bool;

    /// Assigns a name to a tool of such a user, or refuses the tool.
    fn connect_tool(&self, credentials: ToolCredentials) -> Result<Proc, Status> {
        Ok(credentials.default_name())
    }

    /// Returns the status of the user's jobs.
    fn query_jobs(&self, uid: u32) -> Vec<JobStatus>;

    /// Performs `command`. Only a host with one user may implement this.
    fn run_command(&self, _command: ToolCommand) -> ToolMessage {
        ToolMessage::Done(Status::ERR_NOT_SUPPORTED)
    }

    /// Passes the call of the tool `caller` to a resource manager.
    fn run_upcall(
        &self,
        _caller: &Proc,
        _credentials: ToolCredentials,
        _upcall: Upcall,
    ) -> ServiceResult {
        Err(Status::ERR_NOT_SUPPORTED)
    }

    /// Whether `namespace` is the user's.
    fn owns_namespace(&self, uid: u32, namespace: &str) -> bool;

    /// Arranges for the output of `procs` to be passed to [`ToolServer::deliver`].
    fn pull(&self, _procs: &[Proc], _channels: Channels) -> Result<(), Status> {
        Ok(())
    }
}

/// Accepts a host's tools. Dropping it sends their queued messages and closes their connections.
pub struct ToolServer {
    listener: UnixListener,
    shared: Arc<Shared>,
    accept_thread: Option<JoinHandle<()>>,
}

struct Shared {
    host: Proc,
    backend: Box<dyn ToolBackend>,
    subscriptions: Mutex<Vec<IofSubscription>>,
    send_queues: Mutex<Vec<SendQueue>>,
    /// Locked before `send_queues`.
    retained_event: Mutex<Option<Event>>,
    connections: ConnectionTable,
    closed: AtomicBool,
}

/// One `PMIx_IOF_pull` of one tool.
struct IofSubscription {
    send_queue: SendQueue,
    id: usize,
    procs: Vec<Proc>,
    channels: Channels,
}

/// The messages that are queued for one tool.
#[derive(Clone)]
struct SendQueue {
    uid: u32,
    connection: Arc<LimitedConnection>,
    frames: mpsc::Sender<Vec<u8>>,
    queued_bytes: Arc<AtomicUsize>,
}

impl SendQueue {
    fn send(&self, message: &ToolMessage) {
        if self.queued_bytes.load(Ordering::Relaxed) > MAX_BACKLOG_BYTES {
            return self.connection.shut_down();
        }
        let mut bytes = Vec::new();
        frame::encode(message, &mut bytes);
        self.queued_bytes.fetch_add(Self::get_size_bytes(&bytes), Ordering::Relaxed);
        // This fails only after the writer thread has shut the connection down.
        let _ = self.frames.send(bytes);
    }

    fn get_size_bytes(frame: &Vec<u8>) -> usize {
        size_of_val(frame) + frame.capacity()
    }

    fn owns_subscription(&self, subscription: &IofSubscription) -> bool {
        Arc::ptr_eq(&self.connection, &subscription.send_queue.connection)
    }
}

impl ToolServer {
    /// The maximum number of descriptors that one user's tools occupy.
    pub const MAX_DESCRIPTORS: usize = 2 * MAX_TOOLS_PER_USER;

    /// Starts listening, as `host`.
    pub fn open(host: Proc, backend: impl ToolBackend) -> io::Result<Self> {
        let (_, listener) = listener::bind_listener(PREFIX)?;
        let (subscriptions, connections, closed) = Default::default();
        let shared = Arc::new(Shared {
            host,
            backend: Box::new(backend),
            subscriptions,
            send_queues: Mutex::default(),
            retained_event: Mutex::default(),
            connections,
            closed,
        });
        let (thread_listener, thread_shared) = (listener.try_clone()?, shared.clone());
        let accept_thread = thread::Builder::new()
            .name("tools".into())
            .spawn(move || thread_shared.accept_connections(&thread_listener))?;
        Ok(Self { listener, shared, accept_thread: Some(accept_thread) })
    }

    /// Queues `event` for the tools of the users who own `namespace`. It never blocks on a tool.
    pub fn send_event(&self, namespace: &str, event: &Event) {
        let (message, queues) =
            (ToolMessage::Event(event.clone()), self.shared.send_queues.lock().clone());
        let is_owner =
            |queue: &&SendQueue| self.shared.backend.owns_namespace(queue.uid, namespace);
        queues.iter().filter(is_owner).for_each(|queue| queue.send(&message));
    }

    /// Like [`send_event`](Self::send_event), and also for each tool that attaches later. Only a host
    /// with one user may call this.
    pub fn retain_event(&self, namespace: &str, event: &Event) {
        self.send_event(namespace, self.shared.retained_event.lock().insert(event.clone()));
    }

    /// Queues `output` for the tools that have subscribed to it. It never blocks on a tool.
    pub fn deliver(&self, output: &Output) {
        let matches_source = |proc: &Proc| {
            proc.namespace == output.source.namespace
                && [Rank::WILDCARD, output.source.rank].contains(&proc.rank)
        };
        for subscription in self.shared.subscriptions.lock().iter() {
            if subscription.channels.overlaps(output.channel)
                && subscription.procs.iter().any(matches_source)
            {
                subscription.send_queue.send(&ToolMessage::Output(subscription.id, output.clone()));
            }
        }
    }
}

impl Drop for ToolServer {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::SeqCst);
        // The shutdown makes `accept` fail.
        if rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).is_ok() {
            self.accept_thread.take().map(JoinHandle::join);
        }
    }
}

impl Shared {
    fn accept_connections(&self, listener: &UnixListener) {
        thread::scope(|scope| {
            loop {
                let socket = match listener.accept() {
                    Ok((socket, _)) => socket,
                    Err(_) if self.closed.load(Ordering::SeqCst) => break,
                    Err(_) => {
                        thread::sleep(ACCEPT_RETRY_INTERVAL);
                        continue;
                    }
                };
                let Ok(peer) = wireup_sys::PeerCredentials::from_socket(&socket) else { continue };
                let (uid, gid) = (peer.uid.as_raw(), peer.gid);
                if self.backend.has_jobs(uid)
                    && let Some(connection) =
                        self.connections.try_insert(socket, uid, MAX_TOOLS_PER_USER)
                {
                    let credentials = ToolCredentials { uid, gid, pid: peer.pid };
                    // If the thread cannot be created, the connection is closed.
                    let _ = thread::Builder::new().spawn_scoped(scope, move || {
                        self.handle_connection(&connection, credentials)
                    });
                }
            }
            self.connections.shut_down_reads();
        });
    }

    /// Returns the tool's name, if the tool was accepted.
    fn run_handshake(
        &self,
        connection: &LimitedConnection,
        credentials: ToolCredentials,
    ) -> io::Result<Option<Proc>> {
        let mut stream = &connection.socket;
        stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
        stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        handshake::send_version(&mut stream)?;
        handshake::receive_version(&mut stream)?;
        stream.set_read_timeout(None)?;
        if !self.connections.complete_handshake(connection) {
            return Ok(None);
        }
        let (host, is_launcher) = (self.host.clone(), self.backend.is_launcher());
        let response: ToolConnectResponse = self
            .backend
            .connect_tool(credentials)
            .map(|tool| Attachment { tool, host, is_launcher });
        frame::write(&mut stream, &response)?;
        Ok(response.ok().map(|attachment| attachment.tool))
    }

    fn handle_connection(
        &self,
        connection: &Arc<LimitedConnection>,
        credentials: ToolCredentials,
    ) -> io::Result<()> {
        let Some(name) = self.run_handshake(connection, credentials)? else { return Ok(()) };
        let (mut stream, queued_bytes) = (&connection.socket, Arc::new(AtomicUsize::new(0)));
        let (frames, queue) = mpsc::channel();
        let send_queue = SendQueue {
            uid: credentials.uid,
            connection: connection.clone(),
            frames,
            queued_bytes: queued_bytes.clone(),
        };
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, move || {
                let _ = queue.iter().try_for_each(|bytes| {
                    queued_bytes.fetch_sub(SendQueue::get_size_bytes(&bytes), Ordering::Relaxed);
                    stream.write_all(&bytes)
                });
                connection.shut_down();
            })?;
            let retained_event = self.retained_event.lock();
            retained_event
                .iter()
                .for_each(|event| send_queue.send(&ToolMessage::Event(event.clone())));
            self.send_queues.lock().push(send_queue.clone());
            drop(retained_event);
            while let Ok(request) = frame::read(&mut stream.take(MAX_REQUEST_BYTES)) {
                send_queue.send(&self.handle_request(request, &name, credentials, &send_queue));
            }
            self.subscriptions
                .lock()
                .retain(|subscription| !send_queue.owns_subscription(subscription));
            self.send_queues.lock().retain(|queue| !Arc::ptr_eq(&queue.connection, connection));
            drop(send_queue);
            Ok(())
        })
    }

    fn handle_request(
        &self,
        request: ToolRequest,
        name: &Proc,
        credentials: ToolCredentials,
        send_queue: &SendQueue,
    ) -> ToolMessage {
        let uid = credentials.uid;
        let unsubscribe = |id| {
            self.subscriptions.lock().retain(|subscription| {
                !(send_queue.owns_subscription(subscription) && subscription.id == id)
            })
        };
        let count_subscribed_procs = || -> usize {
            let subscriptions = self.subscriptions.lock();
            subscriptions
                .iter()
                .filter(|subscription| send_queue.owns_subscription(subscription))
                .map(|subscription| subscription.procs.len().max(1))
                .sum()
        };
        ToolMessage::Done(match request {
            ToolRequest::QueryJobs => return ToolMessage::Jobs(self.backend.query_jobs(uid)),
            ToolRequest::Command(command) => return self.backend.run_command(command),
            ToolRequest::Upcall(upcall) => {
                let result = self.backend.run_upcall(name, credentials, upcall);
                return result.map_or_else(ToolMessage::Done, ToolMessage::Response);
            }
            ToolRequest::Subscribe(_, procs, _)
                if !procs.iter().all(|proc| self.backend.owns_namespace(uid, &proc.namespace)) =>
            {
                Status::ERR_NO_PERMISSIONS
            }
            ToolRequest::Subscribe(_, procs, _)
                if count_subscribed_procs() + procs.len().max(1) > MAX_SUBSCRIBED_PROCS =>
            {
                Status::ERR_OUT_OF_RESOURCE
            }
            ToolRequest::Subscribe(id, procs, channels) => {
                // Subscribe first: the host may deliver buffered output before it completes the
                // pull.
                let subscription = IofSubscription {
                    send_queue: send_queue.clone(),
                    id,
                    procs: procs.clone(),
                    channels,
                };
                self.subscriptions.lock().push(subscription);
                self.backend.pull(&procs, channels).inspect_err(|_| unsubscribe(id)).into()
            }
            ToolRequest::Unsubscribe(id) => {
                unsubscribe(id);
                Status::SUCCESS
            }
        })
    }
}
