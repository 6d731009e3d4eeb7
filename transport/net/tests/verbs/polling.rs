//! Busy polling, wake-ups through the completion channel, and flow control.

use super::*;

fn assert_wakes(cluster: &mut Cluster, from: NodeId, receiver: NodeId) {
    cluster.0[receiver.0 as usize].assert_becomes_idle();
    cluster.links(from).send(receiver, b"wake up");
    cluster.links(from).flush();
    // The last poll armed the completion channel, and only that can make the poll set readable.
    let poll_set = cluster.links(receiver).registry();
    let mut poll_fds = [rustix::event::PollFd::new(poll_set, rustix::event::PollFlags::IN)];
    let limit = rustix::event::Timespec { tv_sec: 30, tv_nsec: 0 };
    assert_eq!(rustix::event::poll(&mut poll_fds, Some(&limit)), Ok(1));
    cluster.expect_messages(receiver, &[b"wake up"]);
}

#[test]
#[ignore = "needs a verbs device"]
fn busy_poll_reports_caller_tokens_while_events_are_queued() {
    let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
    cluster.links(A).send(B, b"left unread");
    let mut ready = Vec::new();
    cluster.links(A).flush();
    while !cluster.links(B).has_event() {
        cluster.links(B).poll(Some(Duration::ZERO), &mut ready).unwrap();
    }
    let waker = mio::Waker::new(cluster.links(B).registry(), mio::Token(7)).unwrap();
    waker.wake().unwrap();
    std::thread::sleep(Duration::from_millis(1));
    (0..20).for_each(|_| cluster.links(B).poll(Some(Duration::ZERO), &mut ready).unwrap());
    assert_eq!(ready, [mio::Token(7)]);
}

#[test]
#[ignore = "needs a verbs device"]
fn one_way_stream_receives_credits() {
    let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
    let flood: Vec<_> = (0..1000).map(|i| make_pattern(30, i)).collect();
    for message in &flood {
        cluster.links(A).send(B, message);
        cluster.links(A).flush();
    }
    cluster.expect_messages(B, &flood);
    assert!(cluster.links(B).traffic().verbs_requests < 100);
    cluster.assert_no_warnings();
}

#[test]
#[ignore = "needs a verbs device"]
fn completion_channel_wakes_poll() {
    let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
    assert_wakes(&mut cluster, A, B);
}

#[test]
#[ignore = "needs a verbs device"]
fn is_backed_up_only_when_ring_buffer_is_full() {
    connect_over_verbs(device_settings(Transport::Verbs)).assert_backs_up_only_when_full(1 << 20);
}

#[test]
#[ignore = "needs a verbs device"]
fn completion_channel_wakes_poll_for_every_completion_queue() {
    let mut cluster = Cluster::new(&vec![device_settings(Transport::Verbs); 12]);
    (1..12).for_each(|node| cluster.links(NodeId(node)).send(A, b"here"));
    cluster.expect_messages(A, &[b"here"; 11]);
    assert!(cluster.0.iter().all(|end| end.links.traffic().tcp_messages == 0));
    (1..12).for_each(|node| assert_wakes(&mut cluster, NodeId(node), A));
}
