//! A host's listening sockets. They are in the abstract namespace, so they leave no file behind.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

use rustix::rand::{GetRandomFlags, getrandom};

/// Binds a name that starts with `prefix`. Its random suffix keeps another process from binding it
/// first.
pub(crate) fn bind_listener(prefix: &str) -> io::Result<(String, UnixListener)> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let name = format!("{prefix}{}-{:016x}", std::process::id(), u64::from_ne_bytes(random));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    Ok((name, listener))
}
