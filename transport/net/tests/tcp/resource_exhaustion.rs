//! Exhaustion of descriptors or memory. Resource limits apply to a whole process, so each test runs
//! in a subprocess.

use std::{fs::File, iter};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use wireup_transport::{LinkError, max_unauthenticated_descriptors};

use super::*;
use crate::common::rerun_in_subprocess;

const DESCRIPTOR_LIMIT: u64 = 64;

fn set_limit(resource: Resource, current: u64) {
    setrlimit(resource, Rlimit { current: Some(current), ..getrlimit(resource) }).unwrap();
}

fn take_free_descriptors() -> Vec<File> {
    iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// Opens `count` idle connections to `node`. Their client descriptors are moved above the limit, so
/// that they do not count against it.
fn open_idle_connections(cluster: &mut Cluster, node: NodeId, count: u64) -> Vec<TcpStream> {
    let target = get_address(cluster, node);
    set_limit(Resource::Nofile, 1000);
    let move_above_limit =
        |stream| rustix::io::fcntl_dupfd_cloexec(stream, DESCRIPTOR_LIMIT as i32).unwrap().into();
    let streams =
        (0..count).map(|_| move_above_limit(TcpStream::connect(target).unwrap())).collect();
    set_limit(Resource::Nofile, DESCRIPTOR_LIMIT);
    streams
}

#[test]
fn unauthenticated_connections_stay_within_limit() {
    let None = rerun_in_subprocess(
        "tcp::resource_exhaustion::unauthenticated_connections_stay_within_limit",
        &[],
    ) else {
        return;
    };
    let mut cluster = tcp_cluster(2);
    let _connections = open_idle_connections(&mut cluster, B, 2 * DESCRIPTOR_LIMIT - 8);
    let free = take_free_descriptors().len() as u64;
    cluster.round_trip();
    let (link_descriptors, held) = (2, free - take_free_descriptors().len() as u64);
    assert!(held <= link_descriptors + max_unauthenticated_descriptors(DESCRIPTOR_LIMIT), "{held}");
    cluster.assert_no_warnings();
}

#[test]
fn connect_evicts_unauthenticated_connection_on_emfile() {
    let None = rerun_in_subprocess(
        "tcp::resource_exhaustion::connect_evicts_unauthenticated_connection_on_emfile",
        &[],
    ) else {
        return;
    };
    let mut cluster = tcp_cluster(2);
    let connections = [A, B].map(|node| {
        open_idle_connections(
            &mut cluster,
            node,
            max_unauthenticated_descriptors(DESCRIPTOR_LIMIT) + 1,
        )
    });
    connections.iter().for_each(|streams| drop(read_to_close(&mut cluster, &streams[0])));
    let _occupied = take_free_descriptors();
    cluster.round_trip();
    cluster.assert_no_warnings();
}

#[test]
fn poll_reports_emfile_backs_off_and_recovers() {
    let None = rerun_in_subprocess(
        "tcp::resource_exhaustion::poll_reports_emfile_backs_off_and_recovers",
        &[],
    ) else {
        return;
    };
    let mut cluster = Cluster::new(&vec![short_timeout_settings(); 2]);
    set_limit(Resource::Nofile, DESCRIPTOR_LIMIT);
    let mut occupied = take_free_descriptors();
    cluster.links(A).send(B, b"late");
    cluster.run_until(|nodes| !nodes[0].unreachable.is_empty());
    assert!(cluster.0[0].unreachable[0].1.contains("ulimit -n"), "{:?}", cluster.0[0].unreachable);
    cluster.0[0].assert_becomes_idle();

    // One descriptor lets A connect, but does not let B accept.
    occupied.pop();
    cluster.run_until(|nodes| !nodes[1].notices.is_empty());
    assert!(cluster.0[1].notices[0].contains("ulimit -n"), "{:?}", cluster.0[1].notices);
    let start = std::time::Instant::now();
    (0..10).for_each(|_| cluster.0[1].poll(Duration::from_millis(20)));
    assert!(start.elapsed() > Duration::from_millis(50), "poll busy-waits");

    drop(occupied);
    cluster.expect_messages(B, &[b"late"]);
    assert_eq!(cluster.0[1].notices.len(), 1);
}

#[test]
fn open_fails_without_descriptors() {
    let None = rerun_in_subprocess("tcp::resource_exhaustion::open_fails_without_descriptors", &[])
    else {
        return;
    };
    set_limit(Resource::Nofile, DESCRIPTOR_LIMIT);
    let mut occupied = take_free_descriptors();
    while let Err(error) = Links::open(A, loopback_settings(Transport::Tcp)) {
        assert!(error.to_string().contains("Too many open files"), "{error}");
        occupied.pop().unwrap();
    }
}

#[test]
fn poll_fails_when_message_exceeds_memory() {
    let None = rerun_in_subprocess(
        "tcp::resource_exhaustion::poll_fails_when_message_exceeds_memory",
        &[],
    ) else {
        return;
    };
    let mut cluster = tcp_cluster(2);
    cluster.links(A).send_parts(B, &[], &[vec![0; 512 << 20].into()]);
    set_limit(Resource::As, 1 << 30);
    let (mut receiver, mut result) = (cluster.0.remove(1).links, Ok(()));
    cluster.run_until(|_| {
        result = receiver.poll(Some(Duration::ZERO), &mut Vec::new());
        result.is_err()
    });
    assert!(matches!(result, Err(LinkError::Memory(A))), "{result:?}");
}
