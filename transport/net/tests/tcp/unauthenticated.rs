//! Connections without the job's secret.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

const HANDSHAKE_MESSAGE_LEN: usize = 68;
const PROOF_LEN: usize = 32;

/// Connects to B and sends `bytes`.
fn connect_and_send(cluster: &mut Cluster, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(get_address(cluster, B)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn receive_exact(cluster: &mut Cluster, mut stream: &TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.set_nonblocking(true).unwrap();
    cluster.run_until(|_| stream.peek(&mut bytes).is_ok_and(|count| count == len));
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// Makes A connect to a test listener in place of B. Returns that connection and A's request.
fn intercept_request(cluster: &mut Cluster) -> (TcpStream, Vec<u8>) {
    let (listener, intercept_address) = bind_listener();
    set_addresses_of_b(cluster, &[intercept_address]);
    cluster.links(A).send(B, b"private");
    cluster.links(A).flush();
    let stream = listener.accept().unwrap().0;
    let request = receive_exact(cluster, &stream, HANDSHAKE_MESSAGE_LEN);
    (stream, request)
}

#[test]
fn handshake_rejects_other_secret_and_reports_address() {
    let mut cluster = Cluster::new(&[short_timeout_settings(), short_timeout_settings()]);
    cluster.links(A).send(B, b"intruder");
    cluster.run_until(|nodes| !nodes[0].unreachable.is_empty());
    let (peer, reason) = cluster.0[0].unreachable[0].clone();
    assert!(peer == B && reason.contains(&get_address(&mut cluster, B).to_string()), "{reason}");
    assert_eq!(cluster.0[1].messages.len(), 0);
}

#[test]
fn handshake_closes_without_response_to_random_bytes() {
    let (mut cluster, mut rng) = (tcp_cluster(2), StdRng::seed_from_u64(0));
    cluster.round_trip();
    // The last prefix is the frame header of a message that is larger than any memory.
    let oversized_header = [&[1, 0, 0xff, 0xff][..], &[0; 12], &[0xff; 8]].concat();
    let prefixes =
        [&b""[..], b"GET / HTTP/1.1\r\n", b"wireup\x03\0", &[0xff; 8], &oversized_header];
    for prefix in prefixes.into_iter().cycle().take(500) {
        let rest = (0..rng.random_range(HANDSHAKE_MESSAGE_LEN..2000)).map(|_| rng.random::<u8>());
        let stream =
            connect_and_send(&mut cluster, &prefix.iter().copied().chain(rest).collect::<Vec<_>>());
        assert_eq!(read_to_close(&mut cluster, &stream), b"");
    }
    cluster.round_trip();
    cluster.assert_no_warnings();
}

#[test]
fn slow_handshakes_do_not_block_links() {
    let mut cluster = tcp_cluster(2);
    let slow: Vec<_> = (0..10).map(|_| connect_and_send(&mut cluster, b"wireup\x03\0")).collect();
    for _ in 8..HANDSHAKE_MESSAGE_LEN {
        // On a loaded machine, the handshake may already have timed out and been closed.
        slow.iter().for_each(|mut stream| _ = stream.write(&[0]));
        cluster.round_trip();
    }
    slow.iter().for_each(|stream| assert_eq!(read_to_close(&mut cluster, stream), b""));
}

#[test]
fn handshake_rejects_altered_or_repeated_request() {
    let mut cluster = tcp_cluster(2);
    let (_stream, request) = intercept_request(&mut cluster);
    for index in 8..HANDSHAKE_MESSAGE_LEN {
        let mut altered = request.clone();
        altered[index] ^= 1;
        let stream = connect_and_send(&mut cluster, &altered);
        assert_eq!(read_to_close(&mut cluster, &stream), b"");
    }
    let first = connect_and_send(&mut cluster, &request);
    receive_exact(&mut cluster, &first, HANDSHAKE_MESSAGE_LEN);
    let second = connect_and_send(&mut cluster, &request);
    assert_eq!(read_to_close(&mut cluster, &second), b"");
}

#[test]
fn handshake_rejects_replay_to_restarted_node() {
    let settings = loopback_settings(Transport::Tcp);
    let mut cluster = Cluster::new(&vec![settings.clone(); 2]);
    let (relay_address, recordings) = start_relay(get_address(&mut cluster, B), u64::MAX);
    set_addresses_of_b(&mut cluster, &[relay_address]);
    cluster.round_trip();
    cluster.links(A).remove_peer(B);
    let recording = recordings.recv().unwrap();

    cluster.0[1] = Node::open(B, &settings);
    let stream = connect_and_send(&mut cluster, &recording);
    assert!(read_to_close(&mut cluster, &stream).len() <= HANDSHAKE_MESSAGE_LEN);
    assert_eq!(cluster.0[1].messages.len(), 0);
}

#[test]
fn handshake_rejects_reflected_messages() {
    let mut cluster = tcp_cluster(2);
    let (mut initiator, request) = intercept_request(&mut cluster);
    initiator.write_all(&request).unwrap();
    assert_eq!(
        read_to_close(&mut cluster, &initiator),
        b"",
        "a request was accepted as its response"
    );

    let mut to_sender = TcpStream::connect(get_address(&mut cluster, A)).unwrap();
    to_sender.write_all(&request).unwrap();
    assert_eq!(read_to_close(&mut cluster, &to_sender), b"", "a node accepted its own request");

    let mut listener = connect_and_send(&mut cluster, &request);
    let response = receive_exact(&mut cluster, &listener, HANDSHAKE_MESSAGE_LEN);
    listener.write_all(&response[HANDSHAKE_MESSAGE_LEN - PROOF_LEN..]).unwrap();
    assert_eq!(read_to_close(&mut cluster, &listener), b"", "a response was accepted as its proof");

    let mut to_initiator = TcpStream::connect(get_address(&mut cluster, A)).unwrap();
    to_initiator.write_all(&response).unwrap();
    assert_eq!(
        read_to_close(&mut cluster, &to_initiator),
        b"",
        "a response was accepted as a request"
    );
}

#[test]
fn handshake_rejects_relay_from_other_address() {
    let mut cluster = Cluster::new(&vec![short_timeout_settings(); 2]);
    let (relay_address, recordings) =
        start_relay_at("127.0.0.2:0", get_address(&mut cluster, B), u64::MAX);
    set_addresses_of_b(&mut cluster, &[relay_address]);
    cluster.links(A).send(B, b"private");
    cluster.run_until(|nodes| !nodes[0].unreachable.is_empty() || !nodes[1].messages.is_empty());
    cluster.links(A).remove_peer(B);
    assert_eq!(cluster.0[1].messages.len(), 0);
    assert!(recordings.recv().unwrap().len() <= HANDSHAKE_MESSAGE_LEN);
}
