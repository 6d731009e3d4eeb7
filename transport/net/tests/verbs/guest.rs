//! Device removal, connection resets and packet loss. These tests change the machine's network, so
//! they run only in a guest.

use std::{
    env,
    io::{self, Read, Write},
    process::{Child, Command, Stdio},
    time::Instant,
};

use wireup_transport::Links;
use wireup_types::{ListenAddresses, RemoteBuffer};

use super::*;

fn run_shell(script: &str) {
    assert!(env::var_os("WIREUP_GUEST").is_some(), "CANNOT RUN outside hw-tests/guest");
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Settings for a new device `rxeN` on a new interface `spareN`.
fn create_soft_roce_device(n: u8) -> LinkSettings {
    run_shell(&format!(
        "ip link add spare{n} up mtu 4200 type dummy; ip addr add 10.78.{n}.1/24 dev spare{n}
         rdma link add rxe{n} type rxe netdev spare{n}"
    ));
    LinkSettings { devices: vec![format!("rxe{n}")], ..device_settings(Transport::Auto) }
}

#[track_caller]
fn assert_falls_back(cluster: &mut Cluster, reason: &str) {
    cluster.run_until(|nodes| nodes.iter().all(|end| !end.notices.is_empty()));
    cluster.0.iter().for_each(|end| assert_single_notice(end, reason));
    assert_eq!(transfer(cluster, 300_000).verbs_requests, 0);
}

#[test]
#[ignore = "needs hw-tests/guest"]
fn unreachable_device_leaves_link_on_tcp() {
    let isolated = create_soft_roce_device(1);
    let mut cluster = Cluster::new(&[
        LinkSettings { devices: vec!["rxe0".into()], ..isolated.clone() },
        isolated,
    ]);
    cluster.exchange_messages(10, |_| {});
    assert_falls_back(&mut cluster, "using TCP instead of verbs");
    drop(cluster);
    run_shell("ip link del spare1");
}

#[test]
#[ignore = "needs hw-tests/guest"]
fn removed_device_is_closed_and_link_falls_back_to_tcp() {
    let (mut cluster, mut round) = (connect_over_verbs(create_soft_roce_device(2)), 0);
    cluster.exchange_messages(20, |_| {
        round += 1;
        if round == 8 {
            // The removal deletes the GIDs, and then waits for the device to be closed.
            run_shell("ip link del spare2 & while ip -o addr | grep -q spare2; do :; done");
        }
    });
    assert_falls_back(&mut cluster, "lost device rxe2");
    run_shell("timeout 20 sh -c 'while [ -e /sys/class/infiniband/rxe2 ]; do sleep 0.1; done'");
}

#[test]
#[ignore = "needs hw-tests/guest"]
fn reset_connection_gets_new_queue_pair() {
    let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
    let ports = [A, B].map(|node| cluster.links(node).listen_addresses().addresses[0].port());
    let mut once =
        Some(format!("ss -HK 'dport = {} or dport = {}' >/dev/null", ports[0], ports[1]));
    let sent = measure_traffic(&mut cluster, |cluster| {
        cluster.exchange_messages(20, |_| once.take().iter().for_each(|reset| run_shell(reset)));
        wait_until_on_verbs(cluster);
    });
    assert!(sent.tcp_bytes > 0, "the connection was not reset");
    cluster.assert_no_warnings();
}

/// Returns whether each of `devices` sends a fair share of the packets of one large transfer.
fn is_transfer_striped(cluster: &mut Cluster, devices: [&str; 2]) -> bool {
    let read_counter = |device| -> usize {
        let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
        std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
    };
    let before = devices.map(read_counter);
    transfer(cluster, STRIPED_LEN);
    let counts = [0, 1].map(|index| read_counter(devices[index]) - before[index]);
    println!("packets on {devices:?}: {counts:?}");
    counts.iter().all(|&count| count > STRIPED_LEN / 4096 / 3)
}

#[test]
#[ignore = "needs hw-tests/guest"]
fn striped_link_survives_loss_of_either_rail_and_uses_it_again() {
    let devices = [3, 4].map(|index| create_soft_roce_device(index).devices).concat();
    let mut cluster =
        connect_over_verbs(LinkSettings { devices, ..device_settings(Transport::Verbs) });
    let wait_until_striped = |cluster: &mut Cluster| {
        let is_striped = (0..20).any(|_| {
            let start = Instant::now();
            cluster.run_until(|_| start.elapsed() > Duration::from_millis(300));
            is_transfer_striped(cluster, ["rxe3", "rxe4"])
        });
        assert!(is_striped, "{:?}", cluster.0[0].notices);
    };
    wait_until_striped(&mut cluster);
    for interface in ["spare3", "spare4"] {
        let sent = measure_traffic(&mut cluster, |cluster| {
            let transfer = cluster.start_transfer(STRIPED_LEN);
            cluster.links(A).flush();
            run_shell(&format!("ip link set {interface} down"));
            cluster.finish_transfer(transfer);
            cluster.exchange_messages(5, |_| {});
        });
        assert!(sent.tcp_bytes < 4096 && sent.tcp_messages == 0, "{sent:?}");
        run_shell(&format!("ip link set {interface} up"));
        wait_until_striped(&mut cluster);
    }
    cluster.0.iter().for_each(|end| assert_single_notice(end, "continuing on the other ports"));
    drop(cluster);
    run_shell("ip link del spare3; ip link del spare4");
}

/// The peers' addresses are in the node's subnet, but no neighbour answers for them there.
#[test]
#[ignore = "needs hw-tests/guest"]
fn unanswered_arp_for_30_peers_never_blocks_the_event_loop() {
    let isolated = create_soft_roce_device(5);
    run_shell(
        "ip link set spare5 arp on; ip route del local 10.78.5.1 dev spare5 table local
        ip route add 10.78.5.1 dev wire0",
    );
    let mut settings = vec![isolated; 31];
    settings[0].devices = vec!["rxe0".into()];
    let mut cluster = Cluster::new(&settings);
    (1..31).for_each(|node| cluster.links(NodeId(node)).send(A, b"here"));
    cluster.expect_messages(A, &[b"here"; 30]);
    // Connecting the 30 queue pairs in turn would block the loop for 30 s, the progress timeout.
    cluster.run_until(|nodes| !nodes[0].notices.is_empty());
    assert_single_notice(&cluster.0[0], "using TCP instead of verbs");
    cluster.round_trip();
    assert!(cluster.0.iter().all(|end| end.unreachable.is_empty()));
    assert_eq!(cluster.links(A).traffic().verbs_bytes, 0);
    drop(cluster);
    run_shell("ip route del 10.78.5.1 dev wire0; ip link del spare5");
}

const STRIPED_LEN: usize = 4 << 20;
const ECHO_VARIABLE: &str = "WIREUP_TEST_ECHO_NODE";
const BLOCK_LEN: usize = 300_000;

/// Starts node A here, and node B on the second guest, which echoes everything that it
/// receives.
fn start_echo(transport: Transport, echo_region: Region) -> (Cluster, Child) {
    let interfaces = vec!["wire0".into()];
    let settings = LinkSettings { loopback_only: false, interfaces, ..device_settings(transport) };
    let mut cluster = Cluster(vec![Node::open(A, &settings)]);
    let buffer = cluster.links(A).register_buffer(B, echo_region);
    let mut echo_process = Command::new(env::var("GUEST_SSH").unwrap())
        .args(["n1", &format!("{ECHO_VARIABLE}=1"), env::current_exe().unwrap().to_str().unwrap()])
        .args(["--ignored", "two_guests"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let config =
        postcard::to_vec(&(settings, cluster.links(A).listen_addresses(), buffer)).unwrap();
    echo_process.stdin.take().unwrap().write_all(&config).unwrap();
    cluster.run_until(|nodes| !nodes[0].messages.is_empty());
    (cluster, echo_process)
}

fn stop_echo(mut cluster: Cluster, mut echo_process: Child) {
    cluster.links(A).send(B, b"");
    cluster.run_until(|_| echo_process.try_wait().unwrap().is_some());
}

#[test]
#[ignore = "needs hw-tests/guest --pair"]
fn probe_detects_path_mtu_below_port_mtu() {
    // Behind the delay, the queue drops an oversized packet without an error to its sender.
    run_shell(
        "tc qdisc replace dev wire0 root handle 1: netem delay 1ms
         tc qdisc add dev wire0 parent 1: bfifo limit 3000",
    );
    let (mut cluster, echo_process) =
        start_echo(Transport::Auto, Region::anonymous(BLOCK_LEN).unwrap());
    cluster.0[0].messages.clear();
    cluster.run_until(|nodes| !nodes[0].notices.is_empty());
    run_shell("tc qdisc del dev wire0 root");
    assert_single_notice(&cluster.0[0], "using TCP instead of verbs");
    cluster.links(A).send(B, &make_pattern(5000, 0));
    cluster.expect_messages(A, &[make_pattern(5000, 0)]);
    assert_eq!(cluster.links(A).traffic().verbs_bytes, 0);
    stop_echo(cluster, echo_process);
}

/// This test is also the entry point of the echo node that `start_echo` runs.
#[test]
#[ignore = "needs hw-tests/guest --pair"]
fn two_guests_deliver_everything_despite_packet_loss() {
    if env::var_os(ECHO_VARIABLE).is_some() {
        return run_echo_node();
    }
    run_shell("tc qdisc replace dev wire0 root netem loss 5%");
    let [source_region, echo_region] = [(); 2].map(|()| Region::anonymous(BLOCK_LEN).unwrap());
    source_region.write(0, &make_pattern(BLOCK_LEN, 1));
    let (mut cluster, echo_process) = start_echo(Transport::Verbs, echo_region.clone());
    let source = cluster.links(A).register_buffer(B, source_region).id;
    let remote_buffer = postcard::from_bytes(&cluster.0[0].messages.remove(0)).unwrap();
    cluster.links(A).write_remote(B, remote_buffer, source, 0..BLOCK_LEN, 0);
    let sent: Vec<_> = (0..50).map(|i| make_pattern(1 + i * 40, i)).collect();
    for message in &sent {
        cluster.links(A).send(B, message);
        cluster.links(A).flush();
    }
    cluster.expect_messages(A, &sent);
    assert!(echo_region.read(0..BLOCK_LEN) == make_pattern(BLOCK_LEN, 1));
    assert!(cluster.links(A).traffic().verbs_remote_write_bytes > 0);
    run_shell("tc -s qdisc show dev wire0 | grep -q 'dropped [1-9]'; tc qdisc del dev wire0 root");
    stop_echo(cluster, echo_process);
}

/// Echoes messages, and each part of a remote write as it arrives, as a ring allgather does. An
/// empty message ends it.
fn run_echo_node() {
    let mut config = Vec::new();
    io::stdin().read_to_end(&mut config).unwrap();
    let (settings, addresses, remote_buffer): (_, ListenAddresses, RemoteBuffer) =
        postcard::from_bytes(&config).unwrap();
    let mut links = Links::open(B, settings).unwrap();
    links.set_peers(vec![addresses]);
    let local_buffer = links.register_buffer(A, Region::anonymous(BLOCK_LEN).unwrap());
    links.send(A, &postcard::to_vec(&local_buffer).unwrap());
    let mut forwarded = 0;
    loop {
        use wireup_transport::LinkEvent::{Message, RemoteWrite};
        match links.next_event() {
            Some(Message(_, message)) if message.is_empty() => return,
            Some(Message(_, message)) => links.send(A, &message),
            Some(RemoteWrite { region, end }) => {
                links.write_remote(A, remote_buffer, region, forwarded..end, forwarded);
                forwarded = end;
            }
            Some(other) => eprintln!("{other:?}"),
            None => links.poll(None, &mut Vec::new()).unwrap(),
        }
    }
}
