//! Moving a link to verbs, and falling back to TCP.

use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities},
};

use super::*;

/// Runs `work` without `CAP_IPC_LOCK` and with `RLIMIT_MEMLOCK` set to `bytes`.
fn with_memlock(bytes: u64, work: impl FnOnce()) {
    let (limit, original) = (getrlimit(Resource::Memlock), capabilities(None).unwrap());
    let effective = original.effective - CapabilitySet::IPC_LOCK;
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), ..limit }).unwrap();
    set_capabilities(None, CapabilitySets { effective, ..original }).unwrap();
    work();
    set_capabilities(None, original).unwrap();
    setrlimit(Resource::Memlock, limit).unwrap();
}

#[test]
#[ignore = "needs a verbs device"]
fn busy_link_moves_to_verbs_without_loss() {
    let mut cluster = Cluster::new(&vec![device_settings(Transport::Auto); 2]);
    cluster.exchange_messages(40, |_| {});
    wait_until_on_verbs(&mut cluster);
    assert!(cluster.links(A).traffic().tcp_messages > 0);
    assert_eq!(
        measure_traffic(&mut cluster, |cluster| cluster.exchange_messages(20, |_| {})).tcp_bytes,
        0
    );
    cluster.assert_no_warnings();
}

#[test]
#[ignore = "needs a verbs device"]
fn peer_exit_produces_no_warning() {
    let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
    cluster.links(B).send(A, b"bye");
    while !cluster.links(B).is_drained() {
        cluster.0[1].poll(Duration::from_millis(10));
    }
    cluster.0.pop();
    cluster.expect_messages(A, &[b"bye"]);
    cluster.0[0].assert_becomes_idle();
    cluster.assert_no_warnings();
}

#[test]
#[ignore = "needs a verbs device"]
fn verbs_node_reaches_tcp_only_peer() {
    let verbs = device_settings(Transport::Verbs);
    let mut cluster =
        Cluster::new(&[verbs.clone(), LinkSettings { transport: Transport::Tcp, ..verbs }]);
    cluster.round_trip();
    assert_eq!(cluster.links(A).traffic().verbs_requests, 0);
    cluster.assert_no_warnings();
}

#[test]
#[ignore = "needs a verbs device"]
fn peer_without_device_is_notice_or_error_by_transport() {
    let auto = device_settings(Transport::Auto);
    let missing_device = LinkSettings { devices: vec!["nonesuch".into()], ..auto.clone() };
    let mut cluster = Cluster::new(&[auto.clone(), missing_device.clone()]);
    cluster.exchange_messages(10, |_| {});
    cluster.run_until(|nodes| nodes.iter().all(|end| !end.notices.is_empty()));
    cluster.0.iter().for_each(|end| assert_single_notice(end, "no device is named nonesuch"));

    let mut cluster =
        Cluster::new(&[LinkSettings { transport: Transport::Verbs, ..auto }, missing_device]);
    cluster.links(A).send(B, b"held");
    let (mut verbs_only, mut result) = (cluster.0.remove(0).links, Ok(()));
    cluster.run_until(|_| {
        result = verbs_only.poll(Some(Duration::ZERO), &mut Vec::new());
        result.is_err()
    });
    let error = result.unwrap_err().to_string();
    assert!(error.contains("node 1") && error.contains("nonesuch"), "{error}");
    assert_eq!(cluster.0[0].messages.len(), 0);
}

#[test]
#[ignore = "needs a verbs device"]
fn low_memlock_limit_falls_back_to_copying() {
    let auto = device_settings(Transport::Auto);
    for limit in [64 << 10, 4 << 10] {
        with_memlock(limit, || {
            let mut cluster = Cluster::new(&vec![auto.clone(); 2]);
            cluster.exchange_messages(10, |_| {});
            assert_eq!(transfer(&mut cluster, 300_000).verbs_remote_write_bytes, 0);
            let notices = &cluster.0[0].notices;
            assert!(notices.iter().any(|text| text.contains("ulimit -l")), "{notices:?}");
        });
    }
}
