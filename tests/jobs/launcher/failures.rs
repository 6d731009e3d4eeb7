//! Failures of ranks and nodes, and the exit status and message that each gives.

use crate::support::{ScriptResult, run_on_cluster};

#[test]
fn first_failure_terminates_the_job_with_its_status() {
    let job = |end| format!("wireup run -H n0,n1:2 sh -c '[ $PMIX_RANK = 2 ] && {end}; sleep 999'");
    run_on_cluster(2, &job("exit 7")).expect_failure(7, &["rank 2 on n1 exited with status 7"]);
    run_on_cluster(2, &job("kill -KILL $$"))
        .expect_failure(137, &["rank 2 on n1 was killed by SIGKILL"]);
}

#[test]
fn keep_going_lets_other_ranks_finish() {
    let result = run_on_cluster(
        2,
        "wireup run -H n0,n1 --keep-going bash -c \
            '((PMIX_RANK)) && exit 7; wait_until grep -qs rank log; echo survived; exit 9' 2>log
        echo $?; cat log",
    );
    assert_eq!(
        result.expect_success(),
        "survived\n7\nwireup: rank 1 on n1 exited with status 7\n\
         wireup: rank 0 on n0 exited with status 9\n"
    );
}

#[test]
fn exec_failure_is_reported_once() {
    for (setup, program, status, words) in [
        ("", "absent", 127, "not on the PATH"),
        ("", "./absent", 127, "no such file"),
        ("touch plain", "./plain", 126, "not executable"),
        ("echo '#!/absent' >script; chmod +x script", "./script", 127, "interpreter"),
        ("", "--wdir /absent true", 1, "cannot enter /absent"),
    ] {
        run_on_cluster(3, &format!("{setup}\nwireup run --keep-going -H 'n[0-2]:4' {program}"))
            .expect_failure(status, &[words]);
    }
}

#[test]
fn timeout_lists_running_ranks() {
    let result =
        run_on_cluster(2, "wireup run -H n0,n1:2 --timeout 6 sh -c 'sleep $((PMIX_RANK * 999))'");
    assert_eq!(result.status, 110, "{result:?}");
    assert!(
        result.stderr.starts_with("wireup: the job exceeded its --timeout of 6s\n"),
        "{result:?}"
    );
    assert!(result.stderr.ends_with("still running: ranks 1-2 on n1\n"), "{result:?}");
}

/// Runs the command `fault` against n1, whose node daemon is `$daemon`. Each rank that is still
/// running after the loss is reported prints its host name.
fn inject_node_fault(flags: &str, fault: &str) -> ScriptResult {
    let script = format!(
        r#"wireup run -H n0,n1,n2 {flags} bash -c 'echo $PPID >daemon$PMIX_RANK; touch up$PMIX_RANK
            wait_until grep -qs lost log; echo $HOSTNAME' 2>log & job=$!
        wait_until files_exist up0 up1 up2
        daemon=$(<daemon1); {fault}
        wait $job; status=$?; cat log >&2; exit $status"#
    );
    let mut result = run_on_cluster(3, &script);
    let mut survivors: Vec<_> = result.stdout.lines().collect();
    survivors.sort_unstable();
    result.stdout = survivors.join(" ");
    result
}

#[test]
fn killed_agent_causes_node_loss() {
    for (flags, survivors) in [("", ""), ("--keep-going", "n0 n2")] {
        let result = inject_node_fault(flags, "kill -KILL $(get_agent_pid $daemon)");
        assert_eq!(
            result.expect_failure(1, &["lost n1: its agent was killed by SIGKILL"]).stdout,
            survivors
        );
    }
}

#[test]
fn heartbeat_timeout_causes_node_loss() {
    for fault in ["kill -STOP $(get_agent_pid $daemon)", "$CLUSTER_CABLE n1 down"] {
        let result = inject_node_fault("--keep-going --node-timeout 6", fault);
        assert_eq!(result.expect_failure(1, &["lost n1: "]).stdout, "n0 n2", "{fault}");
    }
}

#[test]
fn signaled_node_daemon_is_named_in_the_loss_message() {
    inject_node_fault("", "kill -TERM $daemon")
        .expect_failure(1, &["lost n1: the node daemon (pid ", ") received SIGTERM"]);
}
