//! Stopped processes, slow logins and links that deliver nothing.

use super::build_program;
use crate::support::{ScriptResult, run_on_cluster};

/// Runs `script` on three hosts, with `$fence` naming `c/gated_fence.c`, and these functions:
///
/// - `start_job RANKS ARG...` starts `wireup run ARG...` as `$job`, with its standard error in `log`,
///   and waits until that many ranks are ready.
/// - `list_tree PID` prints a process and its descendants.
/// - `finish_job` waits for the job, copies `log` to standard error, and returns the job's status.
fn run_stall_script(script: &str) -> ScriptResult {
    let prologue = r#"start_job() {
            wireup run "${@:2}" 2>log & job=$!
            for ((rank = 0; rank < $1; rank++)); do wait_until test -s ready$rank; done
        }
        list_tree() { echo $1; for child in $(pgrep --parent $1); do list_tree $child; done; }
        finish_job() { wait $job; local status=$?; cat log >&2; return $status; }"#;
    run_on_cluster(3, &format!("fence='{}'\n{prologue}\n{script}", build_program("gated_fence")))
}

/// The jobs run concurrently, because each takes the default node timeout.
#[test]
fn default_timeouts_report_a_stall_and_lose_only_a_node_that_blocks_a_timed_out_call() {
    let result = run_stall_script(
        r#"stall() {
            kill -STOP "$@"; wait_until grep -q 'not responding' log; kill -CONT "$@"
            wait_until grep -q 'responding again' log
        }
        node() { start_job 3 -H n0,n1,n2 $fence 0 8; stall $(list_tree $(<ready1)); }
        agent() { start_job 2 -H n1:2 $fence 0 8; stall $(get_agent_pid $(<ready0)); }
        daemon() { start_job 2 -H n1:2 $fence 0 8; stall $(<ready0); }
        launcher() { start_job 2 -H n0,n1 $fence 0 8; kill -STOP $job; sleep 11; kill -CONT $job; }
        timeout() {
            start_job 2 -H n0,n1 $fence 5 8
            # The first heartbeat would have twice the time.
            sleep 1; kill -STOP $(get_agent_pid $(<ready1)); wait_until grep -q lost log
        }
        own_agent() {
            start_job 2 -H n1:2 $fence 5 8
            kill -STOP $(get_agent_pid $(<ready0)); wait_until grep -q 'has lost its agent on n1' log
        }
        for name in node agent daemon launcher timeout own_agent; do
            mkdir $name
            (cd $name; $name; touch go; wait $job; echo $name $? $(grep -o 'n[0-2] is [a-z ]*\|lost n1\|PMIX_TIMEOUT' log | tail -2)) |
                tail -1 &
        done; wait"#,
    );
    let recovery = "0 n1 is not responding n1 is responding again";
    let expected = [
        &format!("agent {recovery}"),
        &format!("daemon {recovery}"),
        "launcher 0",
        &format!("node {recovery}"),
        "own_agent 1 n1 is not responding lost n1",
        "timeout 1 lost n1 PMIX_TIMEOUT",
    ];
    assert_eq!(result.expect_sorted_lines(), expected);
}

/// The jobs run concurrently, because most take the default node timeout. `run_job CALL HOSTS RANK`
/// stops the agent of `RANK`.
#[test]
fn stalled_agent_blocks_neither_a_timed_call_nor_an_abort() {
    let result = run_stall_script(&format!(
        r#"run_job() {{
            mkdir $1; cd $1; start_job 2 -H $2 '{}' $1
            agent=$(get_agent_pid $(<ready$3)); kill -STOP $agent; wait_until is_stopped $agent; touch go
            wait_until grep -q returned log; kill -CONT $agent 2>/dev/null
            wait $job; echo $1 $? $(grep -o 'returned.*' log)
        }}
        run_job publish n0,n1 0 & run_job commit n1,n2 1 &
        for name in abort barrier large_publish thread_abort thread_fence; do run_job $name n1:2 1 & done
        wait"#,
        build_program("gated_call")
    ));
    let lines = result.expect_sorted_lines();
    let calls = lines.iter().map(|line| line.split(' ').collect::<Vec<_>>());
    let calls = calls.map(|words| (words[0], words[1] != "0", words[3]));
    let (lost, timeout) = ("PMIX_ERR_LOST_CONNECTION", "PMIX_ERR_TIMEOUT");
    let expected = [
        ("abort", true, lost),
        ("barrier", true, lost),
        ("commit", true, lost),
        ("large_publish", true, lost),
        ("publish", true, timeout),
        ("thread_abort", true, lost),
        ("thread_fence", true, lost),
    ];
    assert_eq!(Vec::from_iter(calls), expected);
}

#[test]
fn mismatched_non_blocking_collective_is_reported() {
    let result = run_stall_script(&format!(
        "touch go; start_job 2 -H n0,n1 '{}' poll
        wait_until grep -q 'fence 1 waits for rank 0' log; kill $job; finish_job",
        build_program("gated_call")
    ));
    let expected = "every rank waits for a PMIx call that cannot complete";
    assert!(result.status == 143 && result.stderr.contains(expected), "{result:#?}");
}

#[test]
fn stalled_host_without_ranks_does_not_fail_the_job() {
    let result = run_stall_script(
        r#"printf '#!/bin/sh\necho $$ >channel\nexec %s "$@"\n' $CLUSTER_SSH >ssh; chmod +x ssh
        start_job 2 -n 2 -H n0:2,n1 --launch-agent $PWD/ssh $fence 0 8
        has_agent() { [[ -s channel && $(list_tree $(<channel) | wc -l) == 3 ]]; }
        wait_until has_agent; pids=$(list_tree $(<channel)); kill -STOP $pids; touch go
        finish_job; status=$?; kill -CONT $pids 2>/dev/null; exit $status"#,
    );
    assert_eq!(result.stdout, "fence succeeded\n");
    assert_eq!(result.status, 0, "{result:#?}");
}

#[test]
fn job_and_its_timed_call_survive_a_stop_of_all_processes() {
    let result = run_stall_script(
        "start_job 3 -H n0,n1,n2 --keep-going --node-timeout 4 $fence 5 8
        pids=$(list_tree $job); kill -STOP $pids; sleep 6; kill -CONT $pids; touch go; finish_job",
    );
    assert_eq!(result.expect_success(), "fence succeeded\n");
}

#[test]
fn stopped_process_of_a_one_node_job_is_lost() {
    for (pid, expected) in [
        ("$(<ready0)", "lost n1: its node daemon did not respond for 2s"),
        ("$(get_agent_pid $(<ready0))", "lost n1: its agent did not respond for 2s"),
    ] {
        let start = "start_job 2 -H n1:2 --node-timeout 2 $fence 0 8";
        run_stall_script(&format!("{start}; kill -STOP {pid}; finish_job"))
            .expect_failure(1, &[expected]);
    }
}

#[test]
fn stopped_supervisor_does_not_delay_the_end_of_the_job() {
    let result = run_stall_script(
        "start_job 1 -H n1 $fence 0 8; kill -STOP $(get_supervisor_pid $(<ready0)); touch go; finish_job",
    );
    assert_eq!(result.expect_success(), "fence succeeded\n");
}

#[test]
fn mtu_mismatch_ends_the_job_and_names_both_hosts() {
    let result = run_stall_script(
        "for host in n0 n1; do $CLUSTER_SSH $host ip link set eth0 mtu 9000 gso_max_segs 1; done
        nsenter -t 1 -n ip link set to-n0 mtu 9000
        touch go; wireup run -H n0,n1 --node-timeout 3 $fence 0 4096",
    );
    let has_line = |words: &[&str]| {
        result.stderr.lines().any(|line| words.iter().all(|word| line.contains(word)))
    };
    assert!(has_line(&["n0", "n1", "connections are established", "MTU"]), "{result:#?}");
    assert!(result.status == 1 && has_line(&["lost", "n0", "n1", "MTU"]), "{result:#?}");
}

#[test]
fn slow_login_causes_no_message_unless_it_blocks_a_timed_out_call() {
    let run_job = |delay, timeout| {
        run_stall_script(&format!(
            r#"printf '#!/bin/sh\nsleep {delay}\nexec %s "$@"\n' $CLUSTER_SSH >slow-ssh; chmod +x slow-ssh
            touch go; wireup run -H n0,n1 --launch-agent $PWD/slow-ssh --node-timeout 3 $fence {timeout} 8"#
        ))
    };
    assert_eq!(run_job(4, 0).expect_success(), "fence succeeded\n");
    run_job(999, 1).expect_failure(1, &["cannot start on n1", "PMIX_TIMEOUT"]);
}

#[test]
fn slow_cleanup_completes_without_losing_the_node() {
    let result = run_stall_script(
        r#"cc -shared -fPIC -o slow.so -x c - <<<'#include <fcntl.h>
            #include <string.h>
            #include <unistd.h>
            int unlink(const char *path) {
                if (strstr(path, "registered") && access(path, F_OK) == 0) sleep(4);
                return unlinkat(AT_FDCWD, path, 0);
            }'
        touch go registered
        LD_PRELOAD=$PWD/slow.so wireup run -H n0 --node-timeout 3 $fence 0 8 $PWD/registered &&
            [[ $SECONDS -ge 4 && ! -e registered ]]"#,
    );
    assert_eq!(result.expect_success(), "fence succeeded\n");
}
