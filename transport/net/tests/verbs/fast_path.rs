//! The cost of a small message on an established link: work requests, allocations and system calls.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use super::*;
use crate::common::rerun_in_subprocess;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: it forwards each call to the system allocator.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn small_message_takes_one_work_request_and_no_allocation() {
    let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
    let mut caller_tokens = Vec::new();
    let mut ping_pong = |cluster: &mut Cluster| {
        for (from, to) in [(A, B), (B, A)] {
            cluster.links(from).send_lazily(to, &[1; 20]);
            cluster.links(from).send(to, &[2; 100]);
            cluster.links(from).flush();
            for _ in 0..2 {
                while cluster.links(to).next_event().is_none() {
                    cluster.links(to).poll(Some(Duration::ZERO), &mut caller_tokens).unwrap();
                }
            }
        }
    };
    (0..10).for_each(|_| ping_pong(&mut cluster));
    let allocations = ALLOCATIONS.get();
    // 500 messages wrap around the ring buffer.
    let sent = measure_traffic(&mut cluster, |cluster| (0..500).for_each(|_| ping_pong(cluster)));
    assert_eq!(ALLOCATIONS.get(), allocations);
    assert_eq!((sent.verbs_requests, sent.tcp_bytes), (500, 0));
    assert_eq!(cluster.links(A).traffic().tcp_messages, 0, "messages wait for the queue pair");
}

/// Registering memory is a system call too.
#[test]
#[ignore = "needs a verbs device"]
fn small_message_makes_no_system_call() {
    const ROUNDS: usize = 300;
    // Some virtual machines have no clock that can be read without the kernel.
    let strace = ["strace", "-fy", "-e", "trace=!clock_gettime"];
    let Some(trace) =
        rerun_in_subprocess("verbs::fast_path::small_message_makes_no_system_call", &strace)
    else {
        let mut cluster = connect_over_verbs(device_settings(Transport::Verbs));
        (0..10).for_each(|_| cluster.round_trip());
        // A marker in the trace, which labels the system calls since the previous marker.
        let mark = |name| _ = rustix::fs::access(name, rustix::fs::Access::EXISTS);
        mark(c"/mark/warm");
        for (from, to) in [(A, B), (B, A)].into_iter().cycle().take(ROUNDS) {
            cluster.0[to.0 as usize].poll(Duration::ZERO);
            mark(c"/mark/waited");
            cluster.links(from).send(to, &[2; 100]);
            cluster.links(from).flush();
            mark(c"/mark/sent");
            while cluster.links(to).next_event().is_none() {
                cluster.links(to).poll(Some(Duration::ZERO), &mut Vec::new()).unwrap();
                mark(if cluster.links(to).has_event() {
                    c"/mark/received"
                } else {
                    c"/mark/waited"
                });
            }
        }
        return;
    };
    let (mut calls, mut received) = (Vec::new(), 0);
    for line in trace.lines() {
        let Some((_, mark)) = line.split_once("\"/mark/") else {
            calls.push(line);
            continue;
        };
        let only = |name: &str, file: &str| match calls[..] {
            [] => true,
            [call] => call.contains(name) && call.contains(file),
            _ => false,
        };
        match mark.split('"').next().unwrap() {
            // A software device's provider rings its doorbell through the kernel.
            "sent" => assert!(only(" write(", "/infiniband/uverbs"), "{calls:?}"),
            "received" => {
                assert_eq!(calls, [""; 0]);
                received += 1;
            }
            "waited" => assert!(only(" epoll_", "eventpoll"), "{calls:?}"),
            _ => {}
        }
        calls.clear();
    }
    assert_eq!(received, ROUNDS);
}
