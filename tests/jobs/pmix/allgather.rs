//! Runs the benchmark program, which verifies every rank's modex data, across hosts.

use crate::support::{programs::build_pmix_program, run_on_cluster};

#[test]
fn modex_delivers_all_sizes_with_each_algorithm_on_uneven_hosts() {
    let bench = build_pmix_program("bench/pmix_bench.c");
    for host_count in [1, 2, 3, 7, 16] {
        let placement: Vec<_> =
            (0..host_count).map(|n| format!("n{n}:{}", [2, 1, 3, 1][n % 4])).collect();
        let script = format!(
            "for algorithm in auto tree bruck ring; do for bytes in 1 12000 1000000; do
                wireup run -H {} --algorithm $algorithm '{bench}' 3 $bytes || exit
            done; done",
            placement.join(",")
        );
        let result = run_on_cluster(host_count as u32, &script);
        assert_eq!(result.expect_success().matches("destruct ").count(), 12, "{result:?}");
    }
}

/// The agent polls only its first 32 ranks, and learns from the ready set that another has written.
#[test]
fn modex_delivers_the_values_of_many_ranks_on_one_host() {
    let bench = build_pmix_program("bench/pmix_bench.c");
    let result = run_on_cluster(2, &format!("wireup run -H n0:70,n1:1 '{bench}' 3 70000"));
    assert!(result.expect_success().contains("destruct "), "{result:?}");
}
