//! Connecting, reconnecting and disconnecting.

use super::*;

#[test]
fn send_waits_for_set_peers_only_at_initiator() {
    let settings = loopback_settings(Transport::Tcp);
    let mut cluster = Cluster(vec![Node::open(A, &settings), Node::open(B, &settings)]);
    cluster.links(A).send(B, b"early");
    cluster.0[0].poll(Duration::ZERO);
    let target = get_address(&mut cluster, B);
    set_addresses_of_b(&mut cluster, &[target]);
    cluster.expect_messages(B, &[b"early"]);
    cluster.round_trip();
}

#[test]
fn reconnect_delivers_exactly_once() {
    let mut cluster = tcp_cluster(2);
    let (relay_address, disconnects) = start_relay(get_address(&mut cluster, B), 1_500_007);
    set_addresses_of_b(&mut cluster, &[relay_address]);
    cluster.links(B).set_peers(Vec::new());
    cluster.exchange_messages(300, |_| {});
    let transfer = cluster.start_transfer(5_000_000);
    cluster.finish_transfer(transfer);
    cluster.round_trip();
    assert!(disconnects.try_iter().count() >= 5);
    cluster.assert_no_warnings();
}

#[test]
fn connect_succeeds_despite_unresponsive_and_wrong_addresses() {
    let mut cluster = tcp_cluster(3);
    let (_unresponsive, unresponsive) = bind_listener();
    let addresses = [NodeId(2), A, B].map(|node| get_address(&mut cluster, node));
    set_addresses_of_b(&mut cluster, &[&[unresponsive], &addresses[..]].concat());
    cluster.round_trip();
    assert_eq!(cluster.0[2].messages.len(), 0);
}

#[test]
fn unreachable_peer_is_reported_once_and_retried() {
    let mut cluster = Cluster::new(&vec![short_timeout_settings(); 2]);
    let (_unresponsive, unresponsive) = bind_listener();
    set_addresses_of_b(&mut cluster, &[unresponsive]);
    cluster.links(A).send(B, b"late");
    cluster.run_until(|nodes| !nodes[0].unreachable.is_empty());
    let target = get_address(&mut cluster, B);
    set_addresses_of_b(&mut cluster, &[target]);
    cluster.expect_messages(B, &[b"late"]);
    cluster.run_until(|nodes| nodes[0].reachable == [B]);
    assert_eq!(cluster.0[0].unreachable.len(), 1);
}

#[test]
fn link_that_reconnects_but_delivers_nothing_is_unreachable() {
    let mut cluster = Cluster::new(&vec![short_timeout_settings(); 2]);
    let target = get_address(&mut cluster, B);
    // The relay passes the handshake, and never a whole frame.
    let (relay_address, disconnects) = start_relay(target, 1000);
    set_addresses_of_b(&mut cluster, &[relay_address]);
    let message = make_pattern(4096, 0);
    cluster.links(A).send(B, &message);
    let mut connection_count = 0;
    cluster.run_until(|nodes| {
        // The outage must outlast three further handshakes.
        let is_down = nodes[0].unreachable.len() > nodes[0].reachable.len();
        let new_count = disconnects.try_iter().count();
        connection_count = if is_down { connection_count + new_count } else { 0 };
        connection_count >= 3
    });
    set_addresses_of_b(&mut cluster, &[target]);
    cluster.expect_messages(B, &[message]);
    cluster.run_until(|nodes| nodes[0].unreachable.len() == nodes[0].reachable.len());
}

#[test]
fn handshake_rejects_other_version_and_names_both() {
    let mut cluster = tcp_cluster(2);
    let mut client = TcpStream::connect(get_address(&mut cluster, B)).unwrap();
    client.write_all(b"wireup\x63\0").unwrap();
    assert_eq!(read_to_close(&mut cluster, &client), b"wireup\x03\0");

    let (listener, other) = bind_listener();
    set_addresses_of_b(&mut cluster, &[other]);
    cluster.links(A).connect(B);
    cluster.links(A).flush();
    let mut server = listener.accept().unwrap().0;
    server.write_all(b"wireup\x63\0").unwrap();
    cluster.run_until(|nodes| !nodes[0].notices.is_empty());
    let notice = &cluster.0[0].notices[0];
    assert!(notice.contains("version 99") && notice.contains("version 3;"), "{notice}");
}

#[test]
fn remove_peer_rejects_later_connections() {
    let mut cluster = Cluster::new(&vec![short_timeout_settings(); 2]);
    cluster.round_trip();
    cluster.0[0].unreachable.clear();
    cluster.links(B).remove_peer(A);
    cluster.links(B).send(A, b"ignored");
    cluster.links(A).send(B, b"refused");
    cluster.run_until(|nodes| !nodes[0].unreachable.is_empty());
    assert!(cluster.0.iter().all(|end| end.messages.is_empty()));
}

#[test]
fn drop_delivers_queued_messages_and_peer_becomes_idle() {
    let mut cluster = tcp_cluster(2);
    cluster.round_trip();
    cluster.links(A).send(B, b"unacknowledged");
    cluster.expect_messages(B, &[b"unacknowledged"]);
    cluster.links(B).send(A, b"bye");
    cluster.0.pop();
    cluster.expect_messages(A, &[b"bye"]);
    cluster.0[0].assert_becomes_idle();
    assert!(cluster.links(A).is_drained());
    cluster.assert_no_warnings();
}
