//! The handshake on the agent's Unix socket.

use std::{
    env, io,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
};

use wireup_protocol::{
    handshake::{decode_versioned, encode_versioned},
    host::{NAMESPACE_VARIABLE, RANK_VARIABLE, SOCKET_VARIABLE},
};
use wireup_sys::{
    LivenessSocket, PeerCredentials, receive_with_descriptors, send_with_descriptors,
};
use wireup_types::{Proc, Rank};

use crate::error::ConnectError;

/// The agent closes a connection whose request is late, for example because the rank was stopped.
const MAX_ATTEMPTS: usize = 32;

/// Connects to the agent that the environment names. Returns the socket, and the descriptors of the
/// node segment, the client segment, the store and the doorbell.
pub fn connect_to_agent() -> Result<(LivenessSocket, [OwnedFd; 4]), ConnectError> {
    let namespace = env::var(NAMESPACE_VARIABLE).map_err(|_| ConnectError::NoLauncher)?;
    let socket_name = env::var(SOCKET_VARIABLE).map_err(|_| ConnectError::ForeignServer)?;
    let rank = env::var(RANK_VARIABLE).ok().and_then(|rank| rank.parse().ok());
    let rank = rank.ok_or_else(|| io::Error::other(format!("{RANK_VARIABLE} is not a number")))?;

    let request = encode_versioned(&Proc::new(namespace, Rank(rank)));
    let address = SocketAddr::from_abstract_name(socket_name)?;
    let accepted = (0..MAX_ATTEMPTS).find_map(|_| try_connect(&address, &request).transpose());
    let Accepted { socket, response, descriptors } = accepted.unwrap_or_else(|| {
        Err(io::Error::other("it closed the connection; only the job's user may connect"))
    })?;
    decode_versioned::<Result<(), String>>(&response)
        .map_err(|error| error.downcast().map_or_else(ConnectError::Io, ConnectError::Version))?
        .map_err(ConnectError::Refused)?;
    let descriptors = descriptors
        .try_into()
        .map_err(|_| io::Error::other("cannot receive its file descriptors; raise `ulimit -n`"))?;
    Ok((socket, descriptors))
}

struct Accepted {
    socket: LivenessSocket,
    /// An encoded `ConnectResponse`.
    response: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

/// Sends `request` on a new connection. Returns `None` if the agent closes it without a response.
fn try_connect(address: &SocketAddr, request: &[u8]) -> io::Result<Option<Accepted>> {
    let socket = UnixStream::connect_addr(address).map_err(|error| match error.kind() {
        // An abstract socket is visible only in its own network namespace.
        io::ErrorKind::ConnectionRefused => io::Error::new(
            error.kind(),
            "nothing listens at its socket; unless the job has ended, this process is in another \
             network namespace, so give its container the host's network",
        ),
        _ => error,
    })?;
    let socket = LivenessSocket::new(socket);
    let owner = PeerCredentials::from_socket(&*socket)?.uid;
    if !owner.is_root() && owner != rustix::process::geteuid() {
        return Err(io::Error::other("its socket belongs to another user"));
    }
    let is_closed = |error: &io::Error| {
        matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
    };
    // An agent that has already closed the connection may have sent its reason first.
    send_with_descriptors(&*socket, request, &[])
        .or_else(|error| if is_closed(&error) { Ok(()) } else { Err(error) })?;
    match receive_with_descriptors(&*socket) {
        Ok((response, _)) if response.is_empty() => Ok(None),
        Ok((response, descriptors)) => Ok(Some(Accepted { socket, response, descriptors })),
        Err(error) if is_closed(&error) => Ok(None),
        Err(error) => Err(error),
    }
}
