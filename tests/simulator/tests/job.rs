//! Whole agents under random PMIx calls, crashes, stalls and partitions.

use std::collections::BTreeSet;

use wireup_simulator::job::{RunReport, Scenario, run_scenario};

fn expect_success(seed: u64) -> RunReport {
    let scenario = Scenario::generate(seed, 64);
    run_scenario(&scenario)
        .unwrap_or_else(|violation| panic!("{scenario:?}\nseed {seed}: {violation}"))
}

#[test]
fn seeded_schedules_keep_every_invariant_and_reach_every_protocol() {
    let covered: BTreeSet<_> =
        (0..10_000).flat_map(|seed| expect_success(seed).coverage.into_keys()).collect();
    for name in [
        "abort for an unresponsive peer",
        "agreement",
        "block array",
        "bootstrap start",
        "call with an expired member",
        "cancelled Get",
        "deadlock",
        "deadlock without a launcher",
        "direct modex",
        "directory fail-over",
        "early shutdown",
        "event",
        "eviction",
        "eviction for a link",
        "eviction for a timed-out call",
        "expiry",
        "flood",
        "lease expiry",
        "lease lapse",
        "leave",
        "loss by quorum",
        "lost quorum",
        "message before registration",
        "rank failure",
        "bulk allgather",
        "reclamation",
        "silence report",
        "size exchange",
        "status",
        "survived announced suspension",
        "survived stall",
        "survived unannounced suspension",
        "suspension without a launcher",
        "timeout of a queued call",
    ] {
        assert!(covered.contains(name), "no schedule has reached: {name}");
    }
}

#[test]
fn rare_interleavings_keep_every_invariant() {
    // Reports of a blocked rank that queue up during a stall (twice); a collective that overtakes the
    // one whose values it omits; a status query whose response is lost under a resource manager; a
    // construct whose second half a lost node has started (twice); a deadlock during a partition; a
    // link that delivers a small message and then blocks a large one; a coordinator that is cut off
    // and finds a deadlock; a shutdown message that one link loses; an overtaken collective whose
    // timestamp is less than that of an outcome that a node got before it voted (twice); a leave
    // from a lost node that has more members in the group than the survivors.
    for seed in [
        15_948, 41_811, 32_268, 50_477, 406_798, 669_181, 577_414, 51_184, 13_465, 25_863, 467_304,
        913_596, 826_922,
    ] {
        assert!(expect_success(seed).event_count > 0);
    }
}

#[test]
fn rare_expiries_and_queue_timeouts_keep_every_invariant() {
    // A call that times out in the queue of a node that is then lost; a member whose namespace expires
    // before a rank reads the result; an expiry that waits for an eviction (twice).
    for seed in [189_808, 200_862, 336_139, 526_864] {
        assert!(expect_success(seed).event_count > 0);
    }
}

#[test]
fn run_scenario_is_deterministic() {
    for seed in 0..300 {
        assert_eq!(expect_success(seed), expect_success(seed), "seed {seed}");
    }
}

#[test]
fn departures_and_exclusions_without_a_launcher_keep_every_invariant() {
    // An agent that leaves while a silent node lacks its decision (three times); a coordinator whose
    // departure only some nodes learn of; a decision that reaches the node that it excludes; a wait
    // for a node whose departure is in flight; a shutdown decision that a link never delivers.
    for seed in [317_472, 325_333, 429_826, 376_276, 414_163, 442_439, 705_669] {
        assert!(expect_success(seed).event_count > 0);
    }
}
