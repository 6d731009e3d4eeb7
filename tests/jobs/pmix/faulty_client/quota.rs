//! Scenarios that exceed a limit through the public client API.

use std::{
    collections::HashMap,
    sync::{Mutex, mpsc},
};

use wireup_client::{Client, Info, Pending, Range, Result, Scope, Status, Value, keys};
use wireup_types::limits::{self, Limit};

const OUT_OF_RESOURCE: Status = Status::ERR_OUT_OF_RESOURCE;
const MIB: usize = 1 << 20;

fn wait_for_status<T: Send + 'static>(call: Result<Pending<T>>) -> Result<()> {
    call?.wait().map(drop)
}

/// Repeats `call`, which consumes `cost` units of `limit`, and asserts that it first fails within
/// one call of the limit.
fn exhaust_limit(limit: Limit, cost: usize, call: impl Fn(usize) -> Result<()>) {
    let call_count = limit.max / cost;
    assert!((0..call_count - 1).all(|n| call(n).is_ok()));
    assert_eq!(call(call_count - 1).and(call(call_count)), Err(OUT_OF_RESOURCE));
}

/// Runs a scenario on the faulty rank while the other ranks run as correct clients.
pub fn run_on_faulty_rank(name: &str) {
    let client = Client::connect().unwrap();
    let publish = |key: &str, len| {
        wait_for_status(client.publish(&[Info::new(key.to_owned(), vec![0; len])]))
    };
    match name {
        "gets" => {
            let (peer, long_timeout) = (client.peer(2), [Info::new(keys::TIMEOUT, 1000)]);
            let get = || client.get(&peer, "never put", &long_timeout);
            (0..limits::GETS.max).for_each(|_| drop(get().unwrap()));
            assert_eq!(wait_for_status(get()), Err(OUT_OF_RESOURCE));
        }
        "lookups" => {
            let (keys, wait) =
                (vec!["key"; limits::OTHER_CALLS.max / 2], [Info::new(keys::WAIT, 0)]);
            let _pending = [(); 2].map(|()| client.lookup(&keys, &wait).unwrap());
            assert_eq!(wait_for_status(client.lookup(&["key"], &[])), Err(OUT_OF_RESOURCE));
        }
        "published" => {
            exhaust_limit(limits::PUBLISHED_BYTES, 8 * MIB, |n| publish(&n.to_string(), 8 * MIB));
            wait_for_status(client.unpublish(&["0"], &[])).unwrap();
            publish("again", 8 * MIB).unwrap();
        }
        "large_lookup_result" => {
            publish("key", MIB).unwrap();
            assert_eq!(wait_for_status(client.lookup(&["key"; 33], &[])), Err(OUT_OF_RESOURCE));
            wait_for_status(client.lookup(&["key"; 2], &[])).unwrap();
        }
        "large_call" => {
            let large = [Info::new("bytes", vec![0; limits::CALL_BYTES.max])];
            assert_eq!(
                wait_for_status(client.notify(Status(-9999), None, Range::Global, &large)),
                Err(OUT_OF_RESOURCE)
            );
            client.share("key", vec![0; limits::CALL_BYTES.max + 1]).unwrap();
            wait_for_status(client.traffic()).unwrap();
        }
        "cleanup_entries" => {
            // The name is too long for any file to have.
            let path = [Info::new(keys::REGISTER_CLEANUP, format!("/{}", "x".repeat(MIB)))];
            exhaust_limit(limits::CLEANUP_BYTES, MIB, |_| {
                wait_for_status(client.control(&[client.peer(3)], &path))
            });
        }
        "slow_handler" => check_slow_handler(&client),
        "unhandled_events" => {
            for _ in 0..=limits::UNHANDLED_EVENTS.max {
                wait_for_status(client.notify(Status(-9999), None, Range::ProcLocal, &[])).unwrap();
            }
            client.on_event(&[], &[], drop, drop).unwrap();
        }
        _ => panic!("unknown scenario {name:?}"),
    }
    client.finalize().unwrap();
}

fn check_slow_handler(client: &Client) {
    let ((release, blocker), (handled_sender, handled_receiver)) =
        (mpsc::channel::<()>(), mpsc::channel());
    let blocker = Mutex::new(blocker);
    let handler = move |_| _ = (blocker.lock().unwrap().recv(), handled_sender.send(()));
    client.on_event(&[Status(-9999)], &[], handler, drop).unwrap();
    let own_range = Info::new(keys::EVENT_CUSTOM_RANGE, vec![client.me().clone()]);
    let info = [own_range, Info::new("bytes", vec![0; MIB])];
    let max_events = limits::EVENT_BYTES.max / MIB;
    for _ in 0..max_events + 10 {
        wait_for_status(client.notify(Status(-9999), None, Range::Custom, &info)).unwrap();
        wait_for_status(client.traffic()).unwrap();
    }
    drop(release);
    handled_receiver.iter().take(max_events).for_each(drop);
    // The queue has capacity again, so one more event is delivered. The deferred closure runs after
    // all pending handlers.
    wait_for_status(client.notify(Status(-9999), None, Range::Custom, &info)).unwrap();
    wait_for_status(client.traffic()).unwrap();
    let (sender, extra_count) = mpsc::channel();
    client.defer(move || sender.send(handled_receiver.try_iter().count()).unwrap());
    assert!((1..=3).contains(&extra_count.recv().unwrap()));
}

/// Runs a scenario on every rank, for cases in which the last rank's call affects all ranks.
pub fn run_on_all_ranks(name: &str) {
    let client = Client::connect().unwrap();
    let (is_last, all_ranks) = (client.rank() + 1 == client.size(), [client.job()]);
    match name {
        "groups" => {
            for n in (0..limits::GROUPS.max).filter(|_| is_last) {
                wait_for_status(client.construct(&n.to_string(), &[client.me().clone()], &[]))
                    .unwrap();
            }
            assert_eq!(
                wait_for_status(client.construct("all", &all_ranks, &[])),
                Err(OUT_OF_RESOURCE)
            );
            if is_last {
                wait_for_status(client.destruct("0", &[])).unwrap();
            }
            wait_for_status(client.construct("all", &all_ranks, &[])).unwrap();
        }
        "group_info" => {
            let len = if is_last { limits::CALL_BYTES.max } else { 1 };
            let info = Info::new(keys::GROUP_INFO, vec![Info::new("bytes", vec![0; len])]);
            assert_eq!(
                wait_for_status(client.construct("all", &all_ranks, &[info])),
                Err(OUT_OF_RESOURCE)
            );
            wait_for_status(client.construct("all", &all_ranks, &[])).unwrap();
        }
        "collectives" => {
            let pair = [client.peer(0), client.me().clone()];
            if is_last {
                (0..limits::COLLECTIVES.max).for_each(|_| drop(client.fence(&pair, &[]).unwrap()));
                // The agent does not count the fences that wait in shared-memory barriers.
                (0..1000).for_each(|_| drop(client.fence(&pair, &[])));
                let result = wait_for_status(client.fence(&pair, &[]));
                return assert_eq!(result, Err(Status::ERR_LOST_CONNECTION));
            }
            assert_eq!(wait_for_status(client.barrier()), Err(Status::ERR_LOST_CONNECTION));
        }
        "concurrent_gets" => check_concurrent_gets(&client),
        "repeated_puts" => check_repeated_puts(&client),
        "refresh" => check_refresh(&client),
        _ => panic!("unknown scenario {name:?}"),
    }
    client.finalize().unwrap();
}

/// Rank 1 requests all of rank 0's keys concurrently, before rank 0 puts them.
fn check_concurrent_gets(client: &Client) {
    let (keys, len, long_timeout) = (0..200, 10_000, [Info::new(keys::TIMEOUT, 100)]);
    let get = |key: usize| client.get(&client.peer(0), &key.to_string(), &long_timeout).unwrap();
    let gets: Vec<_> = keys.clone().filter(|_| client.rank() == 1).map(get).collect();
    wait_for_status(client.barrier()).unwrap();
    for key in keys.clone().filter(|_| client.rank() == 0) {
        client.put(Scope::Global, &key.to_string(), &vec![key as u8; len].into()).unwrap();
    }
    client.commit().unwrap();
    for (key, get) in gets.into_iter().enumerate() {
        assert!(get.wait() == Ok(vec![key as u8; len].into()));
    }
    wait_for_status(client.barrier()).unwrap();
    let sent = client.traffic().unwrap().wait().unwrap().tcp_bytes as usize;
    assert!(sent < 2 * keys.len() * len, "{sent} bytes");
}

/// Rank 0 overwrites a value after putting more data than one message can carry.
fn check_refresh(client: &Client) {
    client.share("key", 1).unwrap();
    wait_for_status(client.exchange()).unwrap();
    if client.rank() == 0 {
        let half = Value::from(vec![0; limits::CONTRIBUTION_BYTES / 2]);
        for key in ["first", "second"] {
            client.put(Scope::Global, key, &half).unwrap();
        }
        client.share("key", 2).unwrap();
    }
    wait_for_status(client.barrier()).unwrap();
    let refresh_cache = [Info::new(keys::GET_REFRESH_CACHE, true)];
    assert_eq!(client.get(&client.peer(0), "key", &refresh_cache).unwrap().wait(), Ok(2.into()));
    wait_for_status(client.barrier()).unwrap();
}

/// Tries every sequence of three puts, from two values and three scopes. A put that the library
/// skips as redundant must not change what any peer reads.
fn check_repeated_puts(client: &Client) {
    let puts =
        [Scope::Local, Scope::Remote, Scope::Global].map(|scope| [(scope, 0), (scope, 1)]).concat();
    let (mut local_values, mut remote_values) = (HashMap::new(), HashMap::new());
    for case in 0..6 * 6 * 6 {
        for (scope, value) in [case % 6, case / 6 % 6, case / 36].map(|index| puts[index]) {
            client.put(scope, &case.to_string(), &value.into()).unwrap();
            local_values.extend((scope != Scope::Remote).then_some((case, Value::from(value))));
            remote_values.extend((scope != Scope::Local).then_some((case, Value::from(value))));
        }
    }
    client.commit().unwrap();
    wait_for_status(client.exchange()).unwrap();
    let node = |rank| client.get_as::<u32>(&client.peer(rank), keys::NODEID).unwrap();
    for peer in (0..client.size()).filter(|&peer| peer != client.rank()) {
        let expected =
            if node(peer) == node(client.rank()) { &local_values } else { &remote_values };
        for case in 0..6 * 6 * 6 {
            let optional = [Info::new(keys::OPTIONAL, true)];
            let actual =
                client.get(&client.peer(peer), &case.to_string(), &optional).unwrap().wait();
            assert_eq!(actual.ok().as_ref(), expected.get(&case), "case {case}");
        }
    }
}
