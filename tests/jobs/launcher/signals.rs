//! Signals to the launcher.

use crate::support::{ScriptResult, run_on_cluster};

/// Starts `rank` on two hosts, as `$job`, and waits until each has called `ready`.
/// `ready` starts no process, because bash would report its death by a forwarded signal.
fn run_with_started_job(flags: &str, rank: &str, commands: &str) -> ScriptResult {
    let script = format!(
        r#"ready() {{ echo $$ >pid$PMIX_RANK; : >ready$PMIX_RANK; }}
        export -f ready
        wireup run -H n0,n1 {flags} bash -c '{rank}' & job=$!
        wait_until files_exist ready0 ready1
        {commands}
        wait $job"#
    );
    run_on_cluster(2, &script)
}

#[test]
fn user_signals_are_forwarded() {
    let rank = r#"trap "echo got it; exit" USR1; sleep 999 & ready; wait"#;
    assert_eq!(
        run_with_started_job("", rank, "kill -USR1 $job").expect_sorted_lines(),
        ["got it"; 2]
    );
}

#[test]
fn sigint_sends_sigterm_and_waits_for_the_ranks() {
    let rank = r#"trap "sleep 0.2; echo saved; exit" TERM; sleep 999 & ready; wait"#;
    let result = run_with_started_job("--grace 60", rank, "kill -INT $job");
    assert_eq!(result.expect_failure(130, &["SIGINT"]).stdout, "saved\nsaved\n");
}

#[test]
fn ranks_that_ignore_term_are_killed() {
    run_with_started_job("--grace 0.1", r#"trap "" TERM; ready; sleep 999"#, "kill -TERM $job")
        .expect_failure(143, &["SIGTERM"]);
}

#[test]
fn second_sigint_skips_the_grace_period() {
    let rank =
        r#"trap ": >termed" TERM; ready; while :; do (trap "" TERM; exec sleep 1) & wait; done"#;
    run_with_started_job(
        "--grace 999",
        rank,
        "kill -INT $job; wait_until files_exist termed; kill -INT $job",
    )
    .expect_failure(130, &["SIGINT"]);
}

#[test]
fn sigterm_ends_the_launcher_despite_a_blocked_reader() {
    let result = run_on_cluster(
        1,
        "mkfifo out; exec 3<>out
        wireup run -n 1 --grace 0 sh -c 'head -c 200000 /dev/zero; touch ready; exec yes' >out &
        wait_until files_exist ready; kill $!; wait $!",
    );
    assert_eq!(result.status, 143, "{result:?}");
}

#[test]
fn suspended_job_survives_the_node_timeout() {
    let result = run_with_started_job(
        "--node-timeout 6",
        "ready; wait_until files_exist go; echo done",
        "kill -TSTP $job
        for pid in $job $(cat pid0 pid1); do wait_until is_stopped $pid; done
        sleep 7; kill -CONT $job; sleep 1; touch go",
    );
    assert_eq!((result.status, &*result.stdout), (0, "done\ndone\n"), "{result:?}");
}

#[test]
fn sighup_terminates_the_job_except_under_nohup() {
    run_with_started_job("", "ready; sleep 999", "kill -HUP $job").expect_failure(129, &["SIGHUP"]);
    let result = run_on_cluster(
        1,
        r#"nohup wireup run -n 1 bash -c 'trap "echo alive; exit" USR1; sleep 999 & : >ready; wait' &
        wait_until files_exist ready; kill -HUP $!; kill -USR1 $!; wait $!"#,
    );
    assert_eq!(result.expect_success(), "alive\n");
}

#[test]
fn stopped_rank_is_reported_and_can_continue() {
    let result = run_on_cluster(
        1,
        r#"wireup run -n 1 --node-timeout 4 bash -c 'echo $$ >pid; kill -STOP $$; echo done' 2>log &
        wait_until grep -q "rank 0 is stopped by SIGSTOP" log; kill -CONT $(<pid); wait $!"#,
    );
    assert_eq!(result.expect_success(), "done\n");
}
