//! Delivery of messages and remote writes, acknowledgements and backpressure.

use super::*;

#[test]
fn send_delivers_any_size_in_order_when_both_nodes_connect() {
    let mut cluster = tcp_cluster(2);
    cluster.exchange_messages(200, |_| {});
    let huge = make_pattern(40 << 20, 0);
    cluster.links(A).send(B, &huge);
    cluster.expect_messages(B, &[huge]);
    cluster.assert_no_warnings();
}

#[test]
fn send_delivers_all_to_all() {
    let mut cluster = tcp_cluster(12);
    for (from, to) in (0..144).map(|i| (i / 12, i % 12)).filter(|(from, to)| from != to) {
        cluster.links(NodeId(from)).send(NodeId(to), b"hello");
    }
    (0..12).for_each(|node| cluster.expect_messages(NodeId(node), &[b"hello"; 11]));
}

#[test]
fn send_parts_delivers_one_message() {
    let mut cluster = tcp_cluster(2);
    let tail = [10, 100_000, 0, 3000, 4096, 5].map(|len| Bytes::from(make_pattern(len, len)));
    cluster.links(A).send_parts(B, b"head", &tail);
    cluster.expect_messages(B, &[[&b"head"[..], &tail.concat()].concat()]);
    assert_eq!(cluster.links(A).traffic().tcp_messages, 1);
}

#[test]
fn send_lazily_piggybacks_or_sends_after_timeout() {
    let mut cluster = tcp_cluster(2);
    cluster.round_trip();
    let before = cluster.links(A).traffic();
    cluster.links(A).send_lazily(B, b"lazy");
    cluster.links(A).flush();
    assert_eq!(cluster.links(A).traffic(), before);
    cluster.links(A).send(B, b"eager");
    cluster.expect_messages(B, &["lazy", "eager"]);
    cluster.links(A).send_lazily(B, b"alone");
    cluster.expect_messages(B, &["alone"]);
    assert_eq!(cluster.links(A).traffic().tcp_messages, before.tcp_messages + 1);
}

#[test]
fn acknowledgements_are_deferred_and_free_sent_blocks() {
    let mut cluster = tcp_cluster(2);
    for _ in 0..100 {
        cluster.links(A).send(B, b"x");
        cluster.expect_messages(B, &[b"x"]);
    }
    assert_eq!(cluster.links(B).traffic().tcp_bytes, 0);
    let block = Bytes::from(make_pattern(100_000, 0));
    cluster.links(A).send_parts(B, &[], std::slice::from_ref(&block));
    assert!(!block.is_unique(), "a large tail is queued by reference");
    cluster.run_until(|_| block.is_unique());
}

#[test]
fn write_remote_reports_progress_and_survives_deregistration() {
    let mut cluster = tcp_cluster(2);
    cluster.deregister_target_in_flight();
    let transfer = cluster.start_transfer(3_000_000);
    cluster.finish_transfer(transfer);
}

#[test]
fn write_remote_is_ignored_from_unauthorized_peer() {
    let mut cluster = tcp_cluster(3);
    let source = cluster.links(A).register_buffer(B, Region::anonymous(4096).unwrap()).id;
    let buffer = cluster.links(B).register_buffer(NodeId(2), Region::anonymous(4096).unwrap());
    cluster.links(A).write_remote(B, buffer, source, 0..4096, 0);
    cluster.round_trip();
    assert_eq!(cluster.0[1].remote_writes, []);
}

#[test]
fn is_backed_up_only_when_socket_is_full() {
    let mut cluster = tcp_cluster(2);
    cluster.round_trip();
    cluster.assert_backs_up_only_when_full(64 << 20);
}
