//! Debian's Slurm, unmodified, with our library preloaded.

use super::{STALLED_PS_OUTPUT, build_test_program};
use crate::support::{
    ScriptResult,
    programs::{ROOT, build_mpi_program, build_pmix_program, find_conda_environment},
    run_on_cluster,
};

/// Runs `script` beside a Slurm on `hosts` hosts, with `programs` in its directory.
pub fn run_with_slurm(
    hosts: u32,
    slurmd_env: &str,
    programs: &[&str],
    script: &str,
) -> ScriptResult {
    run_on_cluster(hosts, &format_slurm_command(slurmd_env, programs, script))
}

/// Returns the command that [`run_with_slurm`] runs inside the cluster.
fn format_slurm_command(slurmd_env: &str, programs: &[&str], script: &str) -> String {
    let programs = programs.join("' '");
    let command = format!("SLURMD_ENV='{slurmd_env}' '{ROOT}/tests/jobs/server/site'");
    format!("{command} \"$(cat <<'END'\n{script}\nEND\n)\" '{programs}'")
}

#[test]
fn srun_runs_groups_for_root_and_for_a_non_root_user() {
    let (bench, steps) = (build_pmix_program("bench/pmix_bench.c"), build_test_program("steps"));
    let script = "srun -Q --mpi=pmix -N4 -n8 ./pmix_bench 5
        as_nobody srun -Q --mpi=pmix -N4 -n7 --distribution cyclic ./pmix_bench 5 100000
        as_nobody srun -Q -N1 -n2 ./pmix_bench 5
        srun -Q -N4 true
        srun -Q -N4 ./steps topology";
    let result = run_with_slurm(4, "", &[&bench, &steps], script);
    assert_eq!(result.expect_success().matches("destruct ").count(), 3, "{result:?}");
}

#[test]
fn task_prolog_preloads_the_library_only_in_pmix_steps() {
    let script = r#"print_preload='echo ${LD_PRELOAD:+preloaded}.'
        srun -Q --mpi=none sh -c "$print_preload"
        sbatch -Q --output batch --wrap "$print_preload"; wait_until test -s batch; cat batch
        srun -Q --mpi=pmix sh -c "$print_preload"
        salloc -Q -N2 mpirun.openmpi --allow-run-as-root -N 1 hostname | sort"#;
    assert_eq!(
        run_with_slurm(2, "", &["/bin/true"], script).expect_success(),
        ".\n.\npreloaded.\nn0\nn1\n"
    );
}

#[test]
fn slow_task_launch_on_one_node_does_not_hang_the_step() {
    let script = "{ echo n0; yes n1 | head -100; echo n2; } >hosts
        for step in {1..6}; do
            as_nobody SLURM_HOSTFILE=hosts srun -Q -O -n102 --distribution arbitrary ./steps fence
        done";
    assert_eq!(run_with_slurm(3, "", &[&build_test_program("steps")], script).expect_success(), "");
}

#[test]
fn srun_runs_open_mpi_5_with_communicators_from_groups() {
    let Some(prefix) = find_conda_environment("openmpi") else { return };
    let ring = build_mpi_program("tests/jobs/pmix/c/mpi_ring.c", &prefix);
    // The non-root user may lack access to the parent directory of the prefix.
    let script = format!(
        "mkdir /run/mpi
        for host in $CLUSTER_HOSTS; do $CLUSTER_SSH $host mount --bind '{}' /run/mpi; done
        export LD_LIBRARY_PATH=/run/mpi/lib OPAL_PREFIX=/run/mpi OMPI_MCA_mpi_yield_when_idle=1
        srun -Q --mpi=pmix -N4 -n8 ./mpi_ring
        as_nobody srun -Q --mpi=pmix -N4 -n8 ./mpi_ring",
        prefix.display()
    );
    assert_eq!(
        run_with_slurm(4, "", &[&ring], &script).expect_success(),
        "8 ranks, 2 here, sums 28 28\n".repeat(2)
    );
}

#[test]
fn early_exit_of_a_node_loses_no_value_and_causes_no_failure_or_hang() {
    let script = r#"srun -Q -N4 -n4 ./steps early >early &
        has_rank_0_ended() { $CLUSTER_SSH n1 /run/wireup/bin/wireup ps | grep -q 'ended: 0 on n0$'; }
        wait_until has_rank_0_ended
        has_step_left_n0() { ! ls /run/slurm/spool-n0/n0_* &>/dev/null; }
        wait_until has_step_left_n0
        touch gone
        wait $!
        cat early
        srun -Q -N2 -n4 ./steps absent"#;
    assert_eq!(
        run_with_slurm(4, "", &[&build_test_program("steps")], script).expect_success(),
        "fence failed\n".repeat(6)
    );
}

#[test]
fn abort_or_crash_ends_the_step() {
    let script = "srun -Q -N2 -n4 ./steps abort 2>/dev/null || echo $?
        srun -Q -N2 -n4 ./steps crash 2>/dev/null || echo failed
        srun -Q -N2 -n2 ./steps crash 2>/dev/null || echo failed";
    assert_eq!(
        run_with_slurm(2, "", &[&build_test_program("steps")], script).expect_success(),
        "7\nfailed\nfailed\n"
    );
}

#[test]
fn rank_exit_before_the_address_exchange_ends_the_step() {
    let script = "srun -Q -N2 bash -c '((SLURM_PROCID)) || exec sleep 999; exec ./steps exit'";
    let result = run_with_slurm(2, "", &[&build_test_program("steps")], script);
    assert_eq!(result.status, 1, "{result:#?}");
}

#[test]
fn killed_or_stopped_agent_aborts_the_step() {
    let script = "is_stalled() { wireup ps | grep -q 'waits for'; }
        for signal in KILL STOP; do
            srun -Q -N2 -n4 ./steps stall 2>errors &
            wait_until is_stalled
            kill -$signal $(pgrep -nf 'wireup agent$')
            wait $! || echo $?
            grep -Eom1 'the agent has died|(stopped|not) respond' errors | sed -E 's/.* respond/silent/'
        done";
    let result =
        run_with_slurm(2, "WIREUP_NODE_TIMEOUT=2", &[&build_test_program("steps")], script);
    assert_eq!(result.expect_success(), "1\nthe agent has died\n1\nsilent\n");
}

#[test]
fn stopped_agent_exits_with_its_step() {
    let script = "as_nobody srun -Q -N2 bash -c 'touch up$SLURM_PROCID; wait_until files_exist go' &
        wait_until files_exist up0 up1
        for agent in $(pgrep --full 'wireup agent$'); do kill -STOP $agent; wait_until is_stopped $agent; done
        touch go
        wait $!
        has_no_agent() { ! pgrep --full 'wireup agent$' >/dev/null; }
        wait_until has_no_agent";
    assert_eq!(run_with_slurm(2, "", &[&build_test_program("steps")], script).expect_success(), "");
}

#[test]
fn unreachable_agent_error_names_the_hosts_and_ports() {
    let script = "for host in $CLUSTER_HOSTS; do
            $CLUSTER_SSH $host ip rule add ipproto 6 dport 20000-20009 prohibit
        done
        srun -Q -N2 ./steps fence";
    let env = "WIREUP_PORTS=20000-20009 WIREUP_NODE_TIMEOUT=2";
    let result = run_with_slurm(2, env, &[&build_test_program("steps")], script);
    let names_hosts_and_ports = |line: &str| {
        ["wireup: on n", "n0", "n1", "TCP ports 20000-20009"].iter().all(|word| line.contains(word))
    };
    assert!(result.status != 0 && result.stderr.lines().any(names_hosts_and_ports), "{result:#?}");
}

#[test]
fn uninitialized_node_error_names_pmix_init() {
    let script = "srun -Q -N2 bash -c '((SLURM_PROCID)) || exec ./steps fence'";
    let command =
        format_slurm_command("WIREUP_NODE_TIMEOUT=1", &[&build_test_program("steps")], script);
    let result = run_on_cluster(
        2,
        &format!("mkdir /run/slurm; echo PMIxTimeout=2 >/run/slurm/mpi.conf; {command}"),
    );
    assert!(result.status != 0 && result.stderr.contains("as far as PMIx_Init"), "{result:#?}");
}

#[test]
fn agent_runs_as_the_job_user_and_ps_lists_it_only_for_that_user() {
    let script = r#"as_nobody srun -Q -N2 -n4 ./steps stall &
        is_stalled() { as_nobody wireup ps >listing; grep -q 'destruct .* waits for 3 on n1$' listing; }
        wait_until is_stalled
        sed 1d listing
        wireup ps
        agent=/proc/$(pgrep -nf 'wireup agent$')
        awk '/^(Uid|Gid|Groups):/ { $1 = $1; print }' $agent/status
        as_nobody cat $agent/environ
        touch go
        wait $!"#;
    let ids = "65534 65534 65534 65534";
    let expected = format!("{STALLED_PS_OUTPUT}Uid: {ids}\nGid: {ids}\nGroups:\n");
    assert_eq!(
        run_with_slurm(2, "", &[&build_test_program("steps")], script).expect_success(),
        expected
    );
}

#[test]
fn ps_does_not_affect_a_step_without_pmix() {
    let script = "srun -Q -N2 bash -c 'wait_until files_exist go' &
        is_listed() { wireup ps >listing; [[ -s listing ]]; }
        wait_until is_listed
        sed 1d listing
        sleep 1.5 # An agent that had sent to the other would report a timeout after one second.
        touch go
        wait $!";
    let result =
        run_with_slurm(2, "WIREUP_NODE_TIMEOUT=1", &[&build_test_program("steps")], script);
    assert_eq!(result.expect_success(), "  not initialized: 0 on n0\n  no answer: 1 on n1\n");
}

#[test]
fn init_under_openpmix_server_prints_the_remedy() {
    let steps = build_test_program("steps");
    let script = format!(
        "SLURM_EXTRA=MpiDefault=pmix $SUPPORT/slurm \
            srun env LD_PRELOAD=\"$(wireup info --library)\" '{steps}' fence"
    );
    let result = run_on_cluster(1, &script);
    assert!(
        result.status != 0 && result.stderr.contains("preload wireup's library"),
        "{result:#?}"
    );
}

#[test]
fn timed_out_fence_aborts_a_step_whose_other_node_never_initializes() {
    let script = "srun -Q -N2 bash -c '((SLURM_PROCID)) && exec sleep 999; exec ./gated_fence 1 8'";
    let program = build_pmix_program("tests/jobs/pmix/c/gated_fence.c");
    let result = run_with_slurm(2, "WIREUP_NODE_TIMEOUT=2", &[&program], script);
    assert!(result.status != 0 && result.stderr.contains("as far as PMIx_Init"), "{result:#?}");
}

#[test]
fn destruct_scenarios_pass_with_no_kill() {
    let script = r#"./destruct >scenarios
        run_scenario() {
            VICTIM=$3 srun -Q --overlap --no-kill "-N$4" -n4 -o "$1-%t" ./destruct "$1" </dev/null &>"$1" || true
            cat "$1"-? >>"$1"
            [[ $(grep -c '^ok$' "$1") == "$2" ]] && ! grep -q FAILED "$1" || tail -n+1 "$1" /dev/null
        }
        run_scenarios() {
            while read -r name survivor_count; do
                run_scenario "$name" "$survivor_count" $((index % 4)) $((index % 3 ? 4 : 1)) &
                ((++index % 8)) || wait
            done <scenarios
            wait
            echo "$index scenarios"
        }
        export -f run_scenario run_scenarios
        salloc -Q -N4 -n16 bash -c run_scenarios"#;
    let program = build_pmix_program("tests/jobs/pmix/c/destruct.c");
    let result = run_with_slurm(4, "", &[&program], script);
    let count = result.expect_success().strip_suffix(" scenarios\n").map(str::parse::<u32>);
    assert!(matches!(count, Some(Ok(1..))), "{result:#?}");
}

#[test]
fn survivors_continue_without_a_lost_node_with_no_kill() {
    // The first step loses its coordinator to a crash, and the second loses n2 to a partition. Output
    // goes to files, because srun can drop the last lines of a step.
    let script = r#"is_stalled() { wireup ps | grep -q 'waits for'; }
        srun -Q --no-kill -N3 -o out%J-%t -e err%J-%t ./steps survive 0 &
        wait_until is_stalled
        kill -KILL "$(pgrep --ns "$(</run/cluster/n0)" --nslist uts -f 'wireup agent$')"
        wait $! || true
        SLURM_NO_KILL=set srun -Q -N3 -o out%J-%t -e err%J-%t ./steps survive 2 &
        wait_until is_stalled
        for rule in {d,s}port; do $CLUSTER_SSH n2 ip rule add ipproto 6 $rule 20000-20009 blackhole; done
        wait $! || true
        cat out*; cat err* >&2"#;
    let env = "WIREUP_PORTS=20000-20009 WIREUP_NODE_TIMEOUT=2";
    let result = run_with_slurm(3, env, &[&build_test_program("steps")], script);
    let expected = ["survived rank 0\n".repeat(2), "survived rank 2\n".repeat(2)].concat();
    assert_eq!((result.status, &result.stdout), (0, &expected), "{result:#?}");
    assert_eq!(result.stderr.matches(": lost n").count(), 2, "{result:#?}");
}

#[test]
fn deadlock_is_reported_although_the_first_node_has_finished() {
    let script = "srun -Q -N3 -e errors%t ./steps deadlock; cat errors* >&2";
    let result = run_with_slurm(3, "", &[&build_test_program("steps")], script);
    assert!(result.status == 0 && result.stderr.contains("a publisher of \"port\""), "{result:#?}");
}

#[test]
fn suspended_step_resumes_without_a_timeout() {
    let script = "srun -Q -N2 ./steps timed &
        is_waiting() { wireup ps | grep -q 'waits for'; }
        wait_until is_waiting
        scontrol suspend 1
        sleep 9 # Longer than the fence's timeout and the node timeout.
        touch go
        scontrol resume 1
        wait $!";
    let result =
        run_with_slurm(2, "WIREUP_NODE_TIMEOUT=3", &[&build_test_program("steps")], script);
    assert_eq!((result.status, &*result.stderr), (0, ""), "{result:#?}");
}
