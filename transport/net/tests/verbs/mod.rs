//! Fixtures for the tests over a verbs device.

mod fast_path;
mod guest;
mod polling;
mod remote_write;
mod upgrade;

use std::time::Duration;

use wireup_shm::Region;
use wireup_transport::verbs::query_devices;
use wireup_types::{LinkSettings, NodeId, TrafficCounters, Transport};

use crate::common::{A, B, Cluster, Node, loopback_settings, make_pattern};

fn device_settings(transport: Transport) -> LinkSettings {
    let inventory = query_devices();
    assert!(
        inventory.selection.is_some(),
        "CANNOT RUN without a device; use hw-tests/suite: {inventory:?}"
    );
    let mut settings = loopback_settings(transport);
    settings.path.retry_time = Some(Duration::from_millis(900));
    settings
}

/// Returns two nodes whose link has moved to verbs.
fn connect_over_verbs(settings: LinkSettings) -> Cluster {
    let mut cluster = Cluster::new(&[settings.clone(), settings]);
    wait_until_on_verbs(&mut cluster);
    cluster
}

fn wait_until_on_verbs(cluster: &mut Cluster) {
    let bytes =
        |cluster: &mut Cluster| [A, B].map(|node| cluster.links(node).traffic().verbs_bytes);
    let moved = (0..10_000).any(|_| {
        let before = bytes(cluster);
        cluster.round_trip();
        bytes(cluster).iter().zip(before).all(|(&after, before)| after > before)
    });
    assert!(moved, "the link stays on TCP: {:?}", [&cluster.0[0].notices, &cluster.0[1].notices]);
}

/// Returns what A sends during `work`.
fn measure_traffic(cluster: &mut Cluster, work: impl FnOnce(&mut Cluster)) -> TrafficCounters {
    let before = cluster.links(A).traffic();
    work(cluster);
    let after = cluster.links(A).traffic();
    TrafficCounters {
        tcp_messages: after.tcp_messages - before.tcp_messages,
        tcp_bytes: after.tcp_bytes - before.tcp_bytes,
        verbs_requests: after.verbs_requests - before.verbs_requests,
        verbs_bytes: after.verbs_bytes - before.verbs_bytes,
        verbs_remote_write_bytes: after.verbs_remote_write_bytes - before.verbs_remote_write_bytes,
    }
}

fn transfer(cluster: &mut Cluster, len: usize) -> TrafficCounters {
    measure_traffic(cluster, |cluster| {
        let transfer = cluster.start_transfer(len);
        cluster.finish_transfer(transfer);
    })
}

#[track_caller]
fn assert_single_notice(end: &Node, expected: &str) {
    assert!(matches!(&end.notices[..], [only] if only.contains(expected)), "{:?}", end.notices);
}
