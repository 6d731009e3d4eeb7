//! The tool's side: finds the hosts on this machine, and sends requests to one.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, BufReader},
    net::Shutdown,
    os::unix::net::UnixStream,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use wireup_protocol::{
    client::Event,
    frame, handshake,
    tool::{
        Attachment, Channels, JobStatus, ToolCommand, ToolConnectResponse, ToolMessage, ToolRequest,
    },
};
use wireup_types::{Proc, Status};

use super::{COMMAND_TIMEOUT, PREFIX, REQUEST_TIMEOUT};

/// Where a host listens for tools.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// The host's process.
    pub pid: i32,
    name: String,
}

impl Address {
    /// Lists the hosts on this machine, of all users.
    pub fn list_all() -> io::Result<BTreeSet<Self>> {
        let sockets = fs::read("/proc/net/unix")?;
        let parse = |line: &str| {
            let name = line.rsplit_once(" @")?.1;
            let pid = name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok()?;
            Some(Self { pid, name: name.to_owned() })
        };
        Ok(String::from_utf8_lossy(&sockets).lines().filter_map(parse).collect())
    }

    /// Any process can bind such a name, so the connect does not block, and the listener must
    /// belong to root or to this user.
    fn connect(&self) -> io::Result<UnixStream> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(self.name.as_bytes())?)?;
        let owner = wireup_sys::PeerCredentials::from_socket(&socket)?.uid;
        if !owner.is_root() && owner != rustix::process::geteuid() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let socket = UnixStream::from(socket);
        socket.set_nonblocking(false)?;
        Ok(socket)
    }
}

/// A tool's attachment to one host.
pub struct Tool {
    /// The name that the host assigned to this tool.
    pub me: Proc,
    /// The host's name.
    pub host: Proc,
    /// Whether the host is a launcher, and not a resource manager.
    pub is_launcher: bool,
    socket: UnixStream,
    /// Dropped before the tool closes the connection, so that the close is not reported as a loss.
    attachment: Option<Arc<()>>,
    /// Locked from a request to its reply.
    replies: Mutex<Receiver<ToolMessage>>,
    reader: Option<JoinHandle<()>>,
}

impl Tool {
    /// Attaches to a host that runs a job of this user; any other gives `ERR_NO_PERMISSIONS`.
    /// `on_message` is called on a thread of its own with each output and event. The last event is
    /// `ERR_LOST_CONNECTION` if the host closes the connection.
    pub fn attach(
        address: &Address,
        mut on_message: impl FnMut(ToolMessage) + Send + 'static,
    ) -> Result<Self, Status> {
        let mut socket = address.connect().map_err(to_status)?;
        let Attachment { tool: me, host, is_launcher } =
            run_handshake(&mut socket).map_err(to_status)??;
        let mut incoming = BufReader::new(socket.try_clone().map_err(to_status)?);
        let (reply_sender, replies) = mpsc::channel();
        let attachment = Arc::new(());
        let (weak_attachment, source) = (Arc::downgrade(&attachment), host.clone());
        let reader = thread::Builder::new().name("tool".into()).spawn(move || {
            while let Ok(reply) = frame::read(&mut incoming) {
                match reply {
                    ToolMessage::Output(..) | ToolMessage::Event(_) => on_message(reply),
                    reply => drop(reply_sender.send(reply)),
                }
            }
            if weak_attachment.strong_count() > 0 {
                let code = Status::ERR_LOST_CONNECTION;
                on_message(ToolMessage::Event(Event { code, source, info: Vec::new() }));
            }
        });
        let reader = Some(reader.map_err(to_status)?);
        Ok(Self {
            me,
            host,
            is_launcher,
            socket,
            attachment: Some(attachment),
            replies: Mutex::new(replies),
            reader,
        })
    }

    /// Tells a launcher that the ranks that wait for this tool may continue.
    pub fn detach(&self) {
        if self.is_launcher {
            // This fails only if the job has ended.
            let _ = self.send_request(&ToolRequest::Command(ToolCommand::Detach(self.me.clone())));
        }
    }

    /// Whether the connection to the host is still open.
    pub fn is_attached(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| !reader.is_finished())
    }

    /// Returns the status of this user's jobs under the host.
    pub fn query_jobs(&self) -> Result<Vec<JobStatus>, Status> {
        match self.send_request(&ToolRequest::QueryJobs)? {
            ToolMessage::Jobs(statuses) => Ok(statuses),
            _ => Err(Status::ERROR),
        }
    }

    /// Subscribes to the future output of `procs`, under the subscription ID `id`.
    pub fn pull(&self, id: usize, procs: Vec<Proc>, channels: Channels) -> Result<(), Status> {
        self.run_command(&ToolRequest::Subscribe(id, procs, channels))
    }

    /// Cancels the subscription `id`.
    pub fn stop(&self, id: usize) -> Result<(), Status> {
        self.run_command(&ToolRequest::Unsubscribe(id))
    }

    fn run_command(&self, request: &ToolRequest) -> Result<(), Status> {
        match self.send_request(request)? {
            ToolMessage::Done(status) => status.into_result(),
            _ => Err(Status::ERROR),
        }
    }

    /// Sends `request`, and waits for the response.
    pub fn send_request(&self, request: &ToolRequest) -> Result<ToolMessage, Status> {
        let replies = self.replies.lock();
        frame::write(&mut &self.socket, request).map_err(|_| Status::ERR_LOST_CONNECTION)?;
        let is_command = matches!(request, ToolRequest::Command(_) | ToolRequest::Upcall(_));
        let host_timeout = if is_command { COMMAND_TIMEOUT } else { REQUEST_TIMEOUT };
        replies.recv_timeout(host_timeout + REQUEST_TIMEOUT).map_err(|error| {
            // A late reply would be mistaken for the reply to the next request.
            let _ = self.socket.shutdown(Shutdown::Both);
            match error {
                RecvTimeoutError::Timeout => Status::ERR_TIMEOUT,
                RecvTimeoutError::Disconnected => Status::ERR_LOST_CONNECTION,
            }
        })
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        drop(self.attachment.take());
        let _ = self.socket.shutdown(Shutdown::Both);
        self.reader.take().map(JoinHandle::join);
    }
}

fn run_handshake(socket: &mut UnixStream) -> io::Result<ToolConnectResponse> {
    socket.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    handshake::receive_version(socket)?;
    handshake::send_version(socket)?;
    let response = frame::read(socket)?;
    socket.set_read_timeout(None)?;
    Ok(response)
}

fn to_status(error: io::Error) -> Status {
    match error.kind() {
        // A host closes the connection of a user who has no job there, without a reply.
        io::ErrorKind::PermissionDenied | io::ErrorKind::UnexpectedEof => {
            Status::ERR_NO_PERMISSIONS
        }
        io::ErrorKind::WouldBlock => Status::ERR_TIMEOUT,
        io::ErrorKind::InvalidData => Status::ERR_HANDSHAKE_FAILED,
        _ => Status::ERR_UNREACH,
    }
}
