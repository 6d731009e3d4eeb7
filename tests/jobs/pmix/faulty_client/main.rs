//! `faulty_client MODULE::SCENARIO`: a job whose last ranks exceed their agent's limits or send
//! invalid requests.
//!
//! The first three ranks are correct clients. They exchange values in a ring, wait for the faulty
//! ranks to exit, and then construct a group. Each rank prints "ok" if all of its checks pass. In
//! the `all_ranks` and `all_ranks_flood` scenarios, every rank runs the scenario.

mod floods;
mod invalid_requests;
mod quota;
mod raw_client;

use std::{env, fs};

use wireup_client::{Client, Info, Proc, Status, keys};

const CORRECT_RANK_COUNT: u32 = 3;

fn main() {
    let scenario = env::args().nth(1).unwrap();
    let rank: u32 = env::var("PMIX_RANK").unwrap().parse().unwrap();
    match (rank.checked_sub(CORRECT_RANK_COUNT), scenario.split_once("::").unwrap()) {
        (_, ("all_ranks", name)) => quota::run_on_all_ranks(name),
        (_, ("all_ranks_flood", name)) => floods::run_scenario(name),
        (None, _) => run_correct_rank(&Client::connect_lazily().unwrap()),
        (Some(index), ("invalid_requests", name)) => {
            invalid_requests::run_scenario(name, index as usize)
        }
        (_, ("floods", name)) => floods::run_scenario(name),
        (_, (_, name)) => quota::run_on_faulty_rank(name),
    }
    println!("ok");
}

fn run_correct_rank(client: &Client) {
    let long_timeout = [Info::new(keys::TIMEOUT, 100)];
    for round in 0..20 {
        let (key, next) = (format!("round {round}"), (client.rank() + 1) % CORRECT_RANK_COUNT);
        client.share(&key, client.rank()).unwrap();
        let value = client.get(&client.peer(next), &key, &long_timeout).unwrap().wait();
        assert_eq!(value, Ok(next.into()));
    }
    client.share("exchange_complete", true).unwrap();
    for faulty_rank in CORRECT_RANK_COUNT..client.size() {
        let result =
            client.get(&client.peer(faulty_rank), "never put", &long_timeout).unwrap().wait();
        assert_eq!(result, Err(Status::ERR_NOT_FOUND));
    }
    let members: Vec<Proc> = (0..CORRECT_RANK_COUNT).map(|rank| client.peer(rank)).collect();
    client.construct("correct", &members, &[]).unwrap().wait().unwrap();
    client.destruct("correct", &[]).unwrap().wait().unwrap();
    client.finalize().unwrap();
}

/// Reads the size `field` from `/proc/{pid}/status`, in MiB.
fn read_status_mib(pid: i32, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
}
