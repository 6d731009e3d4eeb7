//! With `--keep-going`, hosts outlive the host that has started them.

use crate::support::{ScriptResult, run_on_cluster};

/// Starts an sshd on n1 to n6, so that a node's processes are not descendants of its parent's.
const START_SSHD: &str = r#"
    mkdir /run/sshd /run/ssh; cd /run/ssh
    for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done
    printf '%s\n' "HostKey $PWD/host" "AuthorizedKeysFile $PWD/user.pub" 'StrictModes no' \
        "SetEnv TMPDIR=$TMPDIR HOME=$PWD" >sshd_config
    printf '%s\n' "IdentityFile $PWD/user" "UserKnownHostsFile $PWD/known" \
        'KexAlgorithms curve25519-sha256' >ssh_config
    echo "* $(<host.pub)" >known
    mount --bind $PWD /etc/ssh
    for n in {1..6}; do
        $CLUSTER_SSH n$n "mount --bind $PWD /etc/ssh; /usr/sbin/sshd -f $PWD/sshd_config -o PidFile=$PWD/sshd$n"
        wait_until files_exist sshd$n
    done
    trap 'kill $(cat sshd[1-6])' EXIT
    unset WIREUP_LAUNCH_AGENT
"#;

/// Runs one rank on each of n1 to n6, as the trees n1 (n2, n3) and n4 (n5, n6), or as a chain if
/// `fanout` is 1. Each rank prints consecutive numbers while `inject_fault` runs, in which `$(<daemonN)` is the
/// node daemon of host N. The result has a line for each host whose output was complete.
fn run_with_fault(fanout: u32, inject_fault: &str) -> ScriptResult {
    run_on_cluster(
        7,
        &format!(
            r#"{START_SSHD}
            cat >rank <<'END'
            host=$(hostname); echo $PPID >daemon${{host#n}}
            for ((i = 0; i < 100; i++)); do echo $host $i; done
            until [[ -e stop ]]; do echo $host $((i++)); sleep 0.01; done
            echo $host $i end
END
            wireup run --keep-going --node-timeout 8 --launch-timeout 20 --launch-fanout {fanout} \
                -H 'n[1-6]' bash rank >out 2>errors &
            job=$!
            wait_until files_exist daemon{{1..6}}
            {inject_fault}
            touch stop; wait $job; status=$?; cat errors >&2
            awk '$2 != count[$1]++ {{ bad[$1] }} $3 && !($1 in bad) {{ print $1 }}' out | sort | xargs
            exit $status"#
        ),
    )
}

#[test]
fn children_of_killed_nodes_lose_no_output() {
    let result =
        run_with_fault(1, "kill -KILL $(cat daemon2 daemon3); sleep 1; kill -TERM $(<daemon1)");
    assert!(result.status == 1 && result.stdout.ends_with("n4 n5 n6\n"), "{result:?}");
    assert_eq!(result.stderr.matches("wireup: lost n").count(), 3, "{result:?}");
}

#[test]
fn children_of_a_stopped_node_lose_no_output() {
    let result = run_with_fault(2, "kill -STOP $(<daemon4)");
    // An evicted daemon is continued, and may still deliver its own rank's output.
    let hosts = result.expect_failure(1, &["lost n4"]).stdout.replace("n4 ", "");
    assert_eq!(hosts, "n1 n2 n3 n5 n6\n");
}

#[test]
fn lost_node_that_resumes_adopts_no_healthy_node() {
    let result = run_with_fault(
        1,
        r#"kill -KILL $(<daemon2); wait_until grep -q "lost n2" errors; sleep 1
        stopped="$(get_supervisor_pid $(<daemon1)) $(<daemon1)"
        kill -STOP $stopped
        count=$(grep -c n4 out); wait_until grep -q "lost n1" errors
        has_output() { (($(grep -c n4 out) > count + 500)); }; wait_until has_output
        kill -CONT $stopped; sleep 2"#,
    );
    assert!(result.stdout.ends_with("n3 n4 n5 n6\n"), "{result:?}");
    assert_eq!(result.stderr.matches("wireup: lost n").count(), 2, "{result:?}");
}

#[test]
fn children_start_if_their_parent_fails_during_their_login() {
    let result = run_on_cluster(
        4,
        r#"printf '%s\n' '#!/bin/bash' \
            '[[ $(hostname) != n1 ]] || { kill -KILL $PPID; exit; } 2>/dev/null' \
            'exec /run/cluster-ssh "$@"' >agent; chmod +x agent
        wireup run --keep-going --launch-fanout 1 --launch-agent $PWD/agent -H n1,n2,n3 hostname | sort | xargs"#,
    );
    // The rank on n1 may run before its node daemon is killed.
    assert_eq!(result.expect_failure(0, &["n1"]).stdout.replace("n1 ", ""), "n2 n3\n");
}

#[test]
fn no_process_outlives_a_killed_launcher() {
    assert_eq!(run_with_fault(2, "kill -KILL $job").status, 137);
}

#[test]
fn children_of_an_unknown_host_and_of_a_slow_login_start() {
    let result = run_on_cluster(
        5,
        r#"printf '%s\n' '#!/bin/bash' '[[ $1 != n1 ]] || until [[ -e n2 ]]; do sleep 0.1; done' \
            'exec /run/cluster-ssh "$@"' >agent; chmod +x agent
        wireup run --keep-going --node-timeout 8 --launch-fanout 3 --launch-agent $PWD/agent \
            -H n1,n2,n7,n3,n4 sh -c 'touch $(hostname); hostname' | sort | xargs"#,
    );
    assert_eq!(result.expect_failure(0, &["cannot start on n7"]).stdout, "n1 n2 n3 n4\n");
}

#[test]
fn launcher_needs_no_descriptor_for_each_host() {
    let job = "wireup run --keep-going --launch-fanout 3 -H 'n[1-80]' --node-timeout 8";
    let result = run_on_cluster(81, &format!("ulimit -n 64; {job} sh -c 'sleep 18; echo' | wc -l"));
    assert_eq!(result.expect_success(), "80\n");
}
