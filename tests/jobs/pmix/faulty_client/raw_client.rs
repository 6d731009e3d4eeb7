//! A protocol client that validates nothing and reads from its agent only on request.

use std::{
    env,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    thread,
    time::Duration,
};

use wireup_protocol::{
    VERSION,
    client::{AgentMessage, ClientRequest, RequestId, Response},
    frame,
    host::{NAMESPACE_VARIABLE, RANK_VARIABLE, SOCKET_VARIABLE},
    segments::ClientSegment,
};
use wireup_shm::{PipeReader, PipeWriter, Shared};
use wireup_sys::{PeerCredentials, receive_with_descriptors};
use wireup_types::{JobId, Members, Proc, ProcId, Rank};

pub struct RawClient {
    pub id: ProcId,
    pub agent_pid: i32,
    socket: UnixStream,
    segment: Shared<ClientSegment>,
    doorbell: File,
    writer: PipeWriter,
    reader: PipeReader,
    decoder: frame::Decoder,
}

pub fn make_proc_id(rank: u32) -> ProcId {
    ProcId { job: JobId(0), rank: Rank(rank) }
}

pub fn make_members(ranks: &[u32]) -> Members {
    ranks.iter().copied().map(make_proc_id).collect()
}

impl RawClient {
    pub fn connect() -> Self {
        let read_variable = |name| env::var(name).unwrap();
        let address = SocketAddr::from_abstract_name(read_variable(SOCKET_VARIABLE)).unwrap();
        let (id, mut connect_request) =
            (make_proc_id(read_variable(RANK_VARIABLE).parse().unwrap()), Vec::new());
        frame::encode_unframed(
            &(VERSION, Proc::new(read_variable(NAMESPACE_VARIABLE), id.rank)),
            &mut connect_request,
        );
        let mut socket = UnixStream::connect_addr(&address).unwrap();
        socket.write_all(&connect_request).unwrap();
        let (_, descriptors) = receive_with_descriptors(&socket).unwrap();
        let [_, segment, _, doorbell] = <[OwnedFd; 4]>::try_from(descriptors).unwrap();
        socket.set_nonblocking(true).unwrap();
        let (agent_pid, segment) = (
            PeerCredentials::from_socket(&socket).unwrap().pid,
            Shared::map(segment.as_fd()).unwrap(),
        );
        let (writer, reader, decoder) = Default::default();
        Self { id, agent_pid, socket, segment, doorbell: doorbell.into(), writer, reader, decoder }
    }

    /// Signals the doorbell and sleeps briefly. Returns whether the agent is still connected.
    pub fn poll_connection(&mut self) -> bool {
        self.doorbell.write_all(&1u64.to_ne_bytes()).unwrap();
        thread::sleep(Duration::from_micros(50));
        self.socket.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Writes `bytes` to the request pipe. Returns false if the agent has closed the connection.
    pub fn write(&mut self, mut bytes: &[u8]) -> bool {
        loop {
            bytes = &bytes[self.writer.write(&self.segment.requests, bytes)..];
            if bytes.is_empty() || !self.poll_connection() {
                return bytes.is_empty();
            }
        }
    }

    pub fn send(&mut self, request: &ClientRequest) -> bool {
        let mut bytes = Vec::new();
        frame::encode(request, &mut bytes);
        self.write(&bytes)
    }

    /// Sends `request` and waits for its response, discarding all other messages. Returns `None` if
    /// the agent closes the connection first.
    pub fn send_and_wait(
        &mut self,
        request: impl FnOnce(RequestId) -> ClientRequest,
    ) -> Option<Response> {
        const AWAITED_ID: RequestId = RequestId(u64::MAX);
        self.send(&request(AWAITED_ID));
        while self.poll_connection() {
            let mut bytes = Vec::new();
            self.reader.read(&self.segment.messages, &mut bytes).unwrap();
            self.decoder.feed(&bytes);
            while let Some(message) = self.decoder.pop().unwrap() {
                if let AgentMessage::Response(AWAITED_ID, response) = message {
                    return Some(response);
                }
            }
        }
        None
    }

    pub fn is_connected(&mut self) -> bool {
        self.send_and_wait(ClientRequest::Traffic).is_some()
    }

    pub fn finalize(&mut self) {
        assert!(self.send(&ClientRequest::Finalize(Default::default(), Vec::new())));
        self.poll_connection();
    }
}
