//! Starting nodes on other hosts.

use crate::support::{ScriptResult, run_on_cluster};

/// Runs `job` with the shell script `agent` as the launch agent.
fn run_with_launch_agent(hosts: u32, agent: &str, job: &str) -> ScriptResult {
    let script = format!(
        "cat >agent <<'END'\n#!/bin/sh\n{agent}\nEND
        chmod +x agent; export WIREUP_LAUNCH_AGENT=$PWD/agent
        {job}"
    );
    run_on_cluster(hosts, &script)
}

#[test]
fn unreachable_host_is_reported_once() {
    run_on_cluster(2, "wireup run -H n0,n1,n7:4,n8 sleep 999")
        .expect_failure(1, &["cannot start on n", "unknown host"]);
    run_on_cluster(2, "wireup run -H n1 --launch-agent absent true")
        .expect_failure(1, &["cannot run absent"]);
}

#[test]
fn keep_going_runs_on_the_reachable_hosts() {
    let result = run_on_cluster(2, "wireup run --keep-going -H n7,n1 hostname");
    assert_eq!(result.expect_failure(1, &["cannot start on n7"]).stdout, "n1\n");
}

#[test]
fn unresponsive_host_shows_progress_and_times_out() {
    let job = "wireup run -H n0,n1 --launch-timeout 6 true";
    let result = run_with_launch_agent(2, "sleep 999", &format!("script -qec '{job}' /dev/null"));
    assert_eq!(result.status, 1);
    assert!(
        result.stdout.contains("wireup: 1 of 2 hosts ready, waiting for n1\r\x1b[K"),
        "{result:?}"
    );
    assert!(result.stdout.ends_with("on n1: no answer within 6s; see --launch-timeout\r\n"));
}

#[test]
fn login_output_is_skipped() {
    let agent = r#"printf 'Welcome\nno newline'; echo Warning >&2; exec $CLUSTER_SSH "$@""#;
    assert_eq!(
        run_with_launch_agent(2, agent, "wireup run -H n1 hostname").expect_success(),
        "n1\n"
    );
    run_with_launch_agent(2, "exec yes", "wireup run -H n1 true")
        .expect_failure(1, &["did not start wireup"]);
}

#[test]
fn version_mismatch_is_rejected_before_the_secret_is_sent() {
    let agent = r"printf '\001wireup node 0.0.1 (protocol 0)\n'; exec cat >>received";
    let result = run_with_launch_agent(
        2,
        agent,
        "touch received; wireup run -H n1 true; s=$?; cat received; exit $s",
    );
    assert_eq!(result.expect_failure(1, &["n1", "0.0.1", "one release"]).stdout, "");
}

#[test]
fn hosts_start_each_other_as_a_tree() {
    let agent = r#"echo $(hostname) $1 >>/run/starts; exec /run/cluster-ssh "$@""#;
    let job = "seq 3 | wireup run -H 'n[1-6]' --launch-fanout 2 --stdin 5 --tag-output tail -1";
    let result = run_with_launch_agent(7, agent, &format!("{job}; cat /run/starts"));
    assert_eq!(
        result.expect_sorted_lines(),
        ["[1,5]<stdout>: 3", "n0 n1", "n0 n4", "n1 n2", "n1 n3", "n4 n5", "n4 n6"]
    );
    run_on_cluster(3, "wireup run -H n1,n2,n7 --launch-fanout 1 sleep 999")
        .expect_failure(1, &["start on n7"]);
}

#[test]
fn two_hundred_hosts_fit_in_1024_open_files() {
    let job = "wireup run -H 'n[0-199]' --node-timeout 60";
    let count = "hostname | sort -u | wc -l";
    let result =
        run_on_cluster(200, &format!("ulimit -n 1024; {job} {count}; {job} --keep-going {count}"));
    assert_eq!(result.expect_success(), "200\n200\n");
}

#[test]
fn launch_ignores_unreachable_and_duplicate_addresses() {
    // The job outlasts the time that a node has for its first heartbeat.
    let result = run_on_cluster(
        2,
        r#"for i in 0 1; do
            $CLUSTER_SSH n$i "ip link add dead up type veth peer name end; ip link set end up
                ip address add 172.17.0.1/16 dev dead; ip address add 10.1.0.$((i + 1))/24 dev dead"
        done
        wireup run -H n0,n1 --node-timeout 5 sh -c 'sleep 11; hostname'"#,
    );
    assert_eq!(result.expect_sorted_lines(), ["n0", "n1"]);
}

#[test]
fn flags_choose_the_interface_and_the_ports() {
    let ports = r"ss -Hltn | awk '{ sub(/.*:/, x, \$4); print \$4 }' | sort -u";
    let result = run_on_cluster(
        3,
        &format!(r#"wireup run -H n1,n2 --interface eth0 --port-range 5100-5100 sh -c "{ports}""#),
    );
    assert_eq!(result.expect_sorted_lines(), ["5100"; 2]);
    run_on_cluster(2, "wireup run -H n0,n1 --interface ib9 true")
        .expect_failure(1, &["ib9", "eth0"]);
}

#[test]
fn launch_works_with_a_real_sshd() {
    let result = run_on_cluster(
        2,
        r#"mkdir /run/sshd /run/ssh; cd /run/ssh
        for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done
        printf '%s\n' "HostKey $PWD/host" "AuthorizedKeysFile $PWD/user.pub" "PidFile $PWD/pid" \
            'StrictModes no' "SetEnv TMPDIR=$TMPDIR HOME=$PWD" >sshd_config
        printf '%s\n' "IdentityFile $PWD/user" "UserKnownHostsFile $PWD/known" \
            'RemoteCommand tmux' 'RequestTTY force' 'LocalForward 10.9.9.9:1 n1:1' \
            'ExitOnForwardFailure yes' >ssh_config
        mount --bind $PWD /etc/ssh
        $CLUSTER_SSH n1 "/usr/sbin/sshd -f $PWD/sshd_config"; wait_until files_exist pid
        trap 'kill $(<pid)' EXIT
        unset WIREUP_LAUNCH_AGENT

        wireup run -H n1 true 2>&1 | grep -o 'Host key verification failed'
        echo "n1 $(<host.pub)" >known
        head -c 5000000 /dev/urandom >data
        wireup run -H n1,n0 cat <data | cmp - data
        wireup run -H n1 sh -c 'hostname; touch up; exec sleep 999' >out &
        wait_until files_exist up; wait_until test -s out; cat out; kill -KILL $!; wait $! 2>/dev/null; echo $?"#,
    );
    assert_eq!(result.expect_success(), "Host key verification failed\nn1\n137\n");
}

#[test]
fn inside_slurm_nodes_start_as_steps() {
    let result = run_on_cluster(
        3,
        r#"unset WIREUP_LAUNCH_AGENT
        head -c 3000000 /dev/urandom >data
        cat >job <<'END'
            wireup run sh -c 'echo $PMIX_RANK $(hostname) ${SLURM_STEP_ID+step}'
            wireup run -H n2 cat <data | cmp - data
END
        $SUPPORT/slurm salloc --quiet --nodes 3 --ntasks-per-node 2 sh job"#,
    );
    assert_eq!(
        result.expect_sorted_lines(),
        ["0 n0", "1 n0", "2 n1 step", "3 n1 step", "4 n2 step", "5 n2 step"]
    );
}

#[test]
fn inside_slurm_one_step_starts_all_nodes_and_survives_the_loss_of_one() {
    let result = run_on_cluster(
        3,
        r#"unset WIREUP_LAUNCH_AGENT
        $SUPPORT/slurm salloc --quiet --nodes 3 --ntasks-per-node 1 wireup run --keep-going sh -c '
            case $PMIX_RANK in
            1) echo $SLURM_STEP_NUM_NODES >count; kill -KILL $PPID;;
            2) until test -s count; do sleep 0.1; done; sleep 1; echo $(cat count) $SLURM_STEP_NUM_NODES;;
            esac'"#,
    );
    assert!(result.stdout == "2 2\n" && result.stderr.contains("lost n1"), "{result:?}");
}

#[test]
fn srun_option_variables_reach_the_ranks_but_not_the_step() {
    let result = run_on_cluster(
        2,
        r#"unset WIREUP_LAUNCH_AGENT
        cat >job <<'END'
            for variable in SLURM_LABELIO=1 SLURM_EXACT=1 SLURM_DEBUG=1 SLURM_STDINMODE=none \
                SLURM_STDOUTMODE=none SLURM_GPUS_PER_TASK=1 SRUN_CPUS_PER_TASK=2; do
                env $variable wireup run -H n1 sh -c "echo \$${variable%=*} \$SLURM_CPUS_ON_NODE"
            done
END
        $SUPPORT/slurm salloc --quiet --nodes 2 --exclusive sh job"#,
    );
    assert_eq!(result.expect_success(), "1 16\n1 16\n1 16\nnone 16\nnone 16\n1 16\n2 16\n");
}
