//! The memory usage of agents and ranks.

use super::build_program;
use crate::support::run_locally;

/// Runs `c/memory_usage.c` and returns the sizes that it prints, in KiB.
fn measure_memory(placement: &str, arguments: &str) -> Vec<i64> {
    let rank = r#"AGENT=$(get_agent_pid $PPID) exec "$@""#;
    let result = run_locally(&format!(
        "wireup run {placement} bash -c '{rank}' - '{}' {arguments}",
        build_program("memory_usage")
    ));
    result.expect_success().split_whitespace().map(|number| number.parse().unwrap()).collect()
}

/// Returns, for each measured process, the growth of its private memory, and its shared memory before
/// and after, in KiB.
fn measure_growth(placement: &str, arguments: &str) -> Vec<[i64; 3]> {
    let sizes = measure_memory(placement, arguments);
    let (rows @ [_, ..], []) = sizes.as_chunks() else { panic!("unexpected output: {sizes:?}") };
    rows.to_vec()
}

fn expect_growth_below(limit_kib: i64, rows: &[[i64; 3]]) {
    let is_flat = |&[private, before, after]: &[i64; 3]| private + after - before < limit_kib;
    assert!(rows.iter().all(is_flat), "{rows:?} KiB");
}

#[test]
fn repeated_construct_and_destruct_do_not_grow_memory() {
    for placement in ["-n 2", "-n 3 --local-nodes 3"] {
        // A leak of 16 bytes per round would exceed this bound.
        expect_growth_below(150, &measure_growth(placement, "rounds 10000"));
    }
}

#[test]
fn repeated_spawns_do_not_grow_memory() {
    // A private leak of 110 bytes per spawn would exceed the first bound. The shared memory is the store's
    // peak, which depends on when each expiry completes, so it has a bound on its total. All these
    // namespaces together store more than 7 MiB.
    let rows = measure_growth("-n 1 --local-nodes 2", "spawns 1500");
    assert!(
        rows.iter().all(|&[private, _, shared]| private < 160 && shared < 2560),
        "{rows:?} KiB"
    );
}

#[test]
fn fences_of_distinct_subsets_do_not_grow_memory() {
    // There are 9,139 subsets.
    expect_growth_below(250, &measure_growth("-n 40 --local-nodes 2", "subsets"));
}

#[test]
fn agent_stores_one_copy_of_modex_data() {
    let (rank_count, kib_per_rank) = (64, 256);
    let total_kib: i64 =
        measure_memory("-n 64 --local-nodes 2", &format!("modex {}", kib_per_rank << 10))
            .iter()
            .sum();
    assert!(total_kib < rank_count * kib_per_rank + 10_000, "{total_kib} KiB");
}
