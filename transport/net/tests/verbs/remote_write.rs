//! Zero-copy remote writes, and the scope and lifetime of their keys.

use wireup_shm::Arena;

use super::*;

#[test]
#[ignore = "needs a verbs device"]
fn remote_key_rejects_write_outside_its_buffer() {
    let (mut cluster, page) =
        (connect_over_verbs(device_settings(Transport::Verbs)), rustix::param::page_size());
    for shift in [usize::MAX, 1] {
        let mut arena = Arena::create("test").unwrap();
        let [before, region, after] = [(); 3].map(|()| arena.allocate(page, page).unwrap().1);
        let source_region = Region::anonymous(page).unwrap();
        source_region.write(0, &vec![1; page]);
        let source = cluster.links(A).register_buffer(B, source_region).id;
        let mut buffer = cluster.links(B).register_buffer(A, region);
        buffer.remote = buffer.remote.map(|keys| keys.with_offset(shift));
        let sent = measure_traffic(&mut cluster, |cluster| {
            cluster.links(A).write_remote(B, buffer, source, 0..page, 0);
            cluster.round_trip();
        });
        assert!(
            sent.verbs_remote_write_bytes > 0 && sent.tcp_bytes > 0,
            "the write was not rejected: {sent:?}"
        );
        assert!([before, after].iter().all(|neighbor| neighbor.read(0..page) == vec![0; page]));
        wait_until_on_verbs(&mut cluster);
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn write_remote_is_zero_copy() {
    let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
    let sent = transfer(&mut cluster, 6_000_000);
    assert_eq!((sent.verbs_remote_write_bytes, sent.tcp_bytes), (6_000_000, 0));
    assert!(sent.verbs_bytes < 6000, "{sent:?}");
    cluster.assert_no_warnings();
}

#[test]
#[ignore = "needs a verbs device"]
fn queue_pair_is_replaced_after_invalid_remote_key() {
    let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
    let sent = measure_traffic(&mut cluster, Cluster::deregister_target_in_flight);
    assert!(sent.verbs_remote_write_bytes > 0 && sent.tcp_bytes > 0, "{sent:?}");
    wait_until_on_verbs(&mut cluster);
    assert_eq!(transfer(&mut cluster, 500_000).verbs_remote_write_bytes, 500_000);
    cluster.assert_no_warnings();
}

#[test]
#[ignore = "needs a verbs device"]
fn write_remote_completes_after_source_is_deregistered() {
    let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
    let transfer = cluster.start_transfer(6_000_000);
    cluster.links(A).flush();
    cluster.links(A).deregister_buffer(transfer.source);
    cluster.finish_transfer(transfer);
    wait_until_on_verbs(&mut cluster);
    cluster.assert_no_warnings();
}
