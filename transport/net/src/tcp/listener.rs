//! The listening TCP socket, and the addresses that it advertises to peers.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use mio::net::{TcpListener, TcpStream};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use crate::LinkError;
use wireup_types::{LinkSettings, ListenAddresses};

/// Every node of a job may connect to the launcher at once. The kernel caps this at `somaxconn`.
const BACKLOG: i32 = 1 << 16;

pub(crate) struct Listener {
    pub socket: TcpListener,
    pub listen_addresses: ListenAddresses,
    /// Whether connections are accepted only at `listen_addresses`.
    is_restricted: bool,
}

impl Listener {
    pub fn open(settings: &LinkSettings) -> Result<Self, LinkError> {
        let addresses = select_addresses(settings)?;
        let bind_address: IpAddr = match addresses[..] {
            [only] if only.is_loopback() => only,
            _ if addresses.iter().any(IpAddr::is_ipv6) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        let ports = settings.ports.clone().unwrap_or(0..=0);
        let mut socket = Err(io::Error::other("the port range is empty"));
        for port in ports.clone() {
            socket = listen((bind_address, port).into());
            if socket.is_ok() {
                break;
            }
        }
        let socket = socket.map_err(|cause| match settings.ports {
            Some(_) => LinkError::Ports { ports, cause },
            None => LinkError::Listen(cause),
        })?;
        let port = socket.local_addr().map_err(LinkError::Listen)?.port();
        let addresses = addresses.into_iter().map(|ip| (ip, port).into()).collect();
        let listen_addresses = ListenAddresses { addresses };
        Ok(Self { socket, listen_addresses, is_restricted: !settings.interfaces.is_empty() })
    }

    /// Whether `stream` arrived through an interface that the job may use.
    pub fn is_allowed_interface(&self, stream: &TcpStream) -> bool {
        let is_listed = |local: SocketAddr| {
            self.listen_addresses
                .addresses
                .iter()
                .any(|address| address.ip() == local.ip().to_canonical())
        };
        !self.is_restricted || stream.local_addr().is_ok_and(is_listed)
    }
}

/// Opens a non-blocking listening socket on the ports that `settings` allow, and returns its
/// addresses on the allowed interfaces.
pub fn open_listener(
    settings: &LinkSettings,
) -> Result<(std::net::TcpListener, ListenAddresses), LinkError> {
    Listener::open(settings).map(|listener| (listener.socket.into(), listener.listen_addresses))
}

fn select_addresses(settings: &LinkSettings) -> Result<Vec<IpAddr>, LinkError> {
    let loopback = vec![Ipv4Addr::LOCALHOST.into()];
    if settings.loopback_only {
        return Ok(loopback);
    }
    let mut available = if_addrs::get_if_addrs().map_err(LinkError::Listen)?;
    // A link-local IPv6 address is unusable without the peer's own scope id.
    available.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    let requested = &settings.interfaces;
    let selected: Vec<_> = available
        .iter()
        .filter(|interface| match requested[..] {
            [] => !interface.is_loopback(),
            _ => requested.contains(&interface.name),
        })
        .map(|interface| interface.ip())
        .collect();
    match (&selected[..], &requested[..]) {
        ([], []) => Ok(loopback),
        ([], _) => {
            let mut available: Vec<_> =
                available.into_iter().map(|interface| interface.name).collect();
            available.sort();
            available.dedup();
            Err(LinkError::Interfaces { requested: requested.clone(), available })
        }
        _ => Ok(selected),
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    // A narrow port range must be usable again straight after the previous job.
    sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(TcpListener::from_std(socket.into()))
}
