//! Link settings and modes, and the errors that invalid settings produce.

use super::*;

#[test]
fn traffic_excludes_tcp_only_link() {
    let mut cluster = tcp_cluster(2);
    cluster.links(A).set_tcp_only(B);
    cluster.links(A).connect(B);
    cluster.round_trip();
    assert_eq!(cluster.links(A).traffic(), TrafficCounters::default());
}

#[test]
fn poll_without_peers_reports_caller_tokens() {
    let mut links = Links::without_peers().unwrap();
    let waker = mio::Waker::new(links.registry(), mio::Token(7)).unwrap();
    waker.wake().unwrap();
    let mut ready = Vec::new();
    links.poll(None, &mut ready).unwrap();
    assert_eq!((ready, links.listen_addresses().addresses), (vec![mio::Token(7)], vec![]));
}

#[test]
fn open_explains_invalid_settings() {
    let (_occupied, occupied) = bind_listener();
    let open_error = |settings| Links::open(A, settings).err().unwrap().to_string();
    let tcp = || loopback_settings(Transport::Tcp);
    let ports =
        open_error(LinkSettings { ports: Some(occupied.port()..=occupied.port()), ..tcp() });
    assert!(ports.contains(&occupied.port().to_string()), "{ports}");
    let interfaces = vec!["nonesuch".into()];
    let interface = open_error(LinkSettings { loopback_only: false, interfaces, ..tcp() });
    assert!(interface.contains("nonesuch") && interface.contains("lo"), "{interface}");
    let devices = vec!["nonesuch".into()];
    let verbs = open_error(LinkSettings { devices, ..loopback_settings(Transport::Verbs) });
    assert!(verbs.contains("--transport auto"), "{verbs}");
}

#[test]
fn missing_named_device_is_reported_once() {
    let settings =
        LinkSettings { devices: vec!["nonesuch".into()], ..loopback_settings(Transport::Auto) };
    let mut cluster = Cluster::new(&vec![settings; 3]);
    cluster.links(NodeId(2)).send(A, b"too");
    cluster.expect_messages(A, &[b"too"]);
    cluster.round_trip();
    for Node { notices, .. } in &cluster.0 {
        assert!(matches!(&notices[..], [only] if only.contains("using TCP")), "{notices:?}");
        assert_eq!(notices, &cluster.0[0].notices, "the launcher drops only exact repeats");
    }
}
