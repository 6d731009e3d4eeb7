//! Cleanup after a job. The harness fails a test that leaves a process or a file behind.

use crate::support::{ScriptResult, run_on_cluster};

/// A rank that leaves files in the job's directories, and descendants that have left its process
/// group, its session and their parents.
const LEAKING_RANK: &str = r#"
    for directory in "$TMPDIR"/wireup-* /dev/shm/wireup-*; do touch "$directory/leftover"; done
    trap "" TERM HUP
    (setsid sh -c "sleep 999 & sleep 999" &)
    sleep 999 &
    echo $PPID >daemon$PMIX_RANK; touch up$PMIX_RANK"#;

fn kill_during_job(targets: &str) -> ScriptResult {
    let script = format!(
        r#"wireup run -H n0,n1 --grace 0 bash -c '{LEAKING_RANK}; wait' & job=$!
        wait_until files_exist up0 up1
        local_daemon=$(<daemon0) remote_daemon=$(<daemon1)
        kill -KILL {targets}
        wait $job 2>/dev/null"#
    );
    run_on_cluster(2, &script)
}

#[test]
fn successful_job_leaves_nothing() {
    assert_eq!(
        run_on_cluster(2, &format!("wireup run -H n0,n1 bash -c '{LEAKING_RANK}'"))
            .expect_success(),
        ""
    );
}

#[test]
fn killed_launcher_leaves_nothing() {
    assert_eq!(kill_during_job("$job").status, 137);
}

#[test]
fn killed_node_process_leaves_nothing() {
    for target in [
        "$remote_daemon",
        "$(get_supervisor_pid $remote_daemon)",
        "$(get_agent_pid $remote_daemon)",
    ] {
        kill_during_job(target).expect_failure(1, &["lost n1"]);
    }
}

#[test]
fn killing_every_wireup_process_leaves_nothing() {
    let all = "$job $local_daemon $remote_daemon $(get_agent_pid $local_daemon) $(get_agent_pid $remote_daemon)";
    assert_eq!(kill_during_job(all).status, 137);
}

#[test]
fn signal_during_launch_leaves_nothing() {
    let result = run_on_cluster(
        4,
        "for delay in {00..59..3}; do for signal in KILL TERM; do
            wireup run -H n0:3,n1:2,n2,n3 --launch-fanout 2 --grace 999 sleep 999 &
            sleep 0.0$delay; kill -$signal $!; wait $!; echo $?
        done; done 2>/dev/null | sort -u",
    );
    assert_eq!(result.expect_success(), "137\n143\n");
}
