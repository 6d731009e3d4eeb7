//! Fixtures for the tests over loopback TCP.

mod configuration;
mod connections;
mod delivery;
mod resource_exhaustion;
mod unauthenticated;

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::Duration,
};

use crate::common::{A, B, Cluster, Node, loopback_settings, make_pattern};
use bytes::Bytes;
use wireup_shm::Region;
use wireup_transport::Links;
use wireup_types::{LinkSettings, ListenAddresses, NodeId, TrafficCounters, Transport};

fn tcp_cluster(count: usize) -> Cluster {
    Cluster::new(&vec![loopback_settings(Transport::Tcp); count])
}

fn short_timeout_settings() -> LinkSettings {
    LinkSettings { link_timeout: Duration::from_millis(200), ..loopback_settings(Transport::Tcp) }
}

fn get_address(cluster: &mut Cluster, node: NodeId) -> SocketAddr {
    cluster.links(node).listen_addresses().addresses[0]
}

/// Tells A that B is at `addresses`.
fn set_addresses_of_b(cluster: &mut Cluster, addresses: &[SocketAddr]) {
    cluster.links(A).set_peers(vec![
        ListenAddresses::default(),
        ListenAddresses { addresses: addresses.to_vec() },
    ]);
}

fn bind_listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Starts a TCP relay to `target` that closes each connection once its client has sent `byte_limit`
/// bytes. Returns the relay's address, and a channel with the bytes that each client sent.
fn start_relay(target: SocketAddr, byte_limit: u64) -> (SocketAddr, mpsc::Receiver<Vec<u8>>) {
    start_relay_at("127.0.0.1:0", target, byte_limit)
}

fn start_relay_at(
    bind_address: &str,
    target: SocketAddr,
    byte_limit: u64,
) -> (SocketAddr, mpsc::Receiver<Vec<u8>>) {
    let (listener, (recorder, recordings)) =
        (TcpListener::bind(bind_address).unwrap(), mpsc::channel());
    let address = listener.local_addr().unwrap();
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (client, server) = (listener.accept()?.0, TcpStream::connect(target)?);
            let (mut reverse_source, mut reverse_sink) = (server.try_clone()?, client.try_clone()?);
            thread::spawn(move || io::copy(&mut reverse_source, &mut reverse_sink));
            let (mut limited, mut forwarded, mut buffer) =
                ((&client).take(byte_limit), vec![], [0; 4096]);
            while let Ok(count @ 1..) = limited.read(&mut buffer)
                && (&server).write_all(&buffer[..count]).is_ok()
            {
                forwarded.extend_from_slice(&buffer[..count]);
            }
            let _ = (
                client.shutdown(Shutdown::Both),
                server.shutdown(Shutdown::Both),
                recorder.send(forwarded),
            );
        }
    });
    (address, recordings)
}

/// Polls the cluster until it has closed `stream`, and returns the bytes that it sent.
fn read_to_close(cluster: &mut Cluster, mut stream: &TcpStream) -> Vec<u8> {
    let mut output = Vec::new();
    stream.set_nonblocking(true).unwrap();
    let is_open = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
    cluster.run_until(|_| !stream.read_to_end(&mut output).is_err_and(is_open));
    output
}
