//! Failures of ranks, agents and links during a job.

use super::{TEST_DIRECTORY, build_program};
use crate::support::{ScriptResult, run_locally, run_on_cluster};

#[test]
fn survivors_agree_after_random_kills() {
    let result =
        run_locally(&format!("'{TEST_DIRECTORY}/run-chaos' '{}' 1 63", build_program("chaos")));
    assert_eq!(result.expect_success().lines().count(), 63);
}

/// Starts `c/chaos.c` on four hosts and then runs the shell command `inject_fault`. Prints one line
/// for each distinct result: the number of ranks that reported it and the size of their final
/// group. Descriptor 3 of the script writes to the job's standard input.
fn run_with_fault(flags: &str, chaos_arguments: &str, inject_fault: &str) -> ScriptResult {
    let script = format!(
        "mkfifo input; wireup run -H n0,n1:2,n2,n3 {flags} '{}' {chaos_arguments} <input >log & job=$!
        exec 3>input
        wait_until grep -qs started log
        {inject_fault}
        wait $job; status=$?; grep survived log | uniq -c | awk '{{ print $1, $3 }}'; exit $status",
        build_program("chaos")
    );
    run_on_cluster(4, &script)
}

#[test]
fn survivors_agree_after_node_interface_goes_down() {
    for (algorithm, host, expected_output) in [("tree", "n1", "3 3\n"), ("ring", "n2", "4 4\n")] {
        let flags = format!("--keep-going --node-timeout 6 --algorithm {algorithm}");
        let result =
            run_with_fault(&flags, "0", &format!("$CLUSTER_SSH {host} ip link set eth0 down"));
        assert!(
            result.stdout == expected_output && result.status != 0 && result.stderr.contains(host),
            "{result:?}"
        );
    }
}

#[test]
fn connection_resets_lose_no_messages() {
    // Each test host has its own network namespace, so `ss` resets only this job's connections.
    let reset_connections = "while kill -0 $job 2>/dev/null; do
        for host in n0 n2; do $CLUSTER_SSH $host ss -K -t state established >>resets; done; sleep 0.01
        if grep -q 10.77 resets; then exec 3>&-; fi
    done; grep -q 10.77 resets || echo no connection was reset";
    for algorithm in ["tree", "bruck", "ring"] {
        assert_eq!(
            run_with_fault(&format!("--algorithm {algorithm}"), "0 400", reset_connections)
                .expect_success(),
            "5 5\n"
        );
    }
}

#[test]
fn first_failure_ends_job_without_keep_going() {
    let script = format!(
        "VICTIM=2 wireup run -H n0:2,n1,n2 '{}' destruct_fails_on_lost_member_by_default",
        build_program("destruct")
    );
    assert_eq!(
        run_on_cluster(3, &script).expect_failure(137, &["rank 2 on n1", "SIGKILL"]).stdout,
        ""
    );
}

#[test]
fn collective_timeout_reports_missing_ranks() {
    let script = format!(
        "VICTIM=3 wireup run -H n0:3,n1 '{}' destruct_times_out_on_all_ranks_and_keeps_group",
        build_program("destruct")
    );
    run_on_cluster(2, &script)
        .expect_failure(0, &[r#"destruct of group "g" timed out"#, "rank 3 on n1"]);
}

#[test]
fn job_timeout_reports_missing_ranks() {
    for hosts in ["n0:4", "n0:3,n1"] {
        let script = format!(
            "wireup run -H {hosts} --timeout 6 sh -c '[ $PMIX_RANK = 3 ] && sleep 999; \"$0\" fence_sequence_continues_across_finalize' '{}'",
            build_program("modex")
        );
        let result = run_on_cluster(2, &script);
        assert!(
            result.status == 110 && result.stderr.contains("fence 1 waits for rank 3 on n"),
            "{result:?}"
        );
    }
}

#[test]
fn abort_ends_job_with_given_status() {
    // The scenario requires four ranks. With five, its first check fails and calls `PMIx_Abort`.
    let result = run_on_cluster(
        2,
        &format!(
            "wireup run -H n0:2,n1:3 '{}' job_data_has_standard_types",
            build_program("modex")
        ),
    );
    assert!(result.status == 1 && result.stderr.contains("a check failed"), "{result:?}");
}

#[test]
fn soak_job_has_no_errors_or_memory_growth() {
    let script = format!(
        "python3 '{TEST_DIRECTORY}/soak.py' '{}' 1 1 --host 'n[0-3]:3'",
        build_program("soak")
    );
    assert!(run_on_cluster(4, &script).expect_success().ends_with("passed\n"));
}
