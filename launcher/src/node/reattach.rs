//! Connects a running node daemon to the channel that replaces the one to its lost parent.
//!
//! The daemon listens on an abstract socket, whose name is derived from the job's secret. The
//! `wireup node` of the new login connects to it, and copies bytes in both directions.

use std::{
    io,
    os::{fd::AsFd, linux::net::SocketAddrExt, unix::net},
};

use tokio::{
    net::{UnixListener, UnixStream},
    select,
};
use wireup_sys::PeerCredentials;

use crate::{
    channel::NodeSetup,
    error::{ErrorContext, SystemError},
    pipe::{to_async_reader, to_async_writer},
    process::block_on,
};

fn get_address(setup: &NodeSetup) -> io::Result<net::SocketAddr> {
    let node_id = setup.target.node.0.to_le_bytes().into();
    let tag = setup.config.links.secret.sign("wireup reattach", node_id);
    let digits = String::from_iter(tag[..20].iter().map(|byte| format!("{byte:02x}")));
    net::SocketAddr::from_abstract_name(format!("wireup-node-{digits}"))
}

/// Any user can see the name of a socket, and connect to it.
fn is_same_user(socket: impl AsFd) -> bool {
    PeerCredentials::from_socket(&socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

pub struct ReattachListener(UnixListener);

impl ReattachListener {
    pub fn bind(setup: &NodeSetup) -> io::Result<Self> {
        let listener = net::UnixListener::bind_addr(&get_address(setup)?)?;
        listener.set_nonblocking(true)?;
        UnixListener::from_std(listener).map(Self)
    }

    /// Waits for the next channel. This is cancel safe.
    pub async fn accept(&self) -> io::Result<net::UnixStream> {
        loop {
            let (stream, _) = self.0.accept().await?;
            if is_same_user(&stream) {
                return stream.into_std();
            }
        }
    }
}

/// Connects to the daemon of the node that `setup` targets, if it is running.
pub fn connect_to_daemon(setup: &NodeSetup) -> Option<net::UnixStream> {
    net::UnixStream::connect_addr(&get_address(setup).ok()?)
        .ok()
        .filter(|stream| is_same_user(stream))
}

/// Relays standard input and output to a daemon, until that daemon closes the connection.
pub fn relay_to_daemon(stream: net::UnixStream) -> Result<(), SystemError> {
    let relay = async {
        stream.set_nonblocking(true)?;
        let stream = UnixStream::from_std(stream)?;
        let mut input = to_async_reader(io::stdin().as_fd().try_clone_to_owned()?)?;
        let mut output = to_async_writer(io::stdout().as_fd().try_clone_to_owned()?)?;
        let (mut events, mut commands) = stream.into_split();
        let copy_commands = async {
            let _ = tokio::io::copy(&mut input, &mut commands).await;
            // This shuts the socket down for writing, and the daemon's last events follow.
            drop(commands);
            std::future::pending().await
        };
        select! {
            () = copy_commands => {}
            _ = tokio::io::copy(&mut events, &mut output) => {}
        }
        io::Result::Ok(())
    };
    block_on(async { relay.await.context("reattach the node") })
}
