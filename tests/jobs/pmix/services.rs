//! The scenarios of `c/services.c` that need a setup other than one job of four ranks.

use super::build_program;
use crate::support::{ScriptResult, run_locally, run_on_cluster};

fn prepend_program_path(script: &str) -> String {
    format!("services='{}'\n{script}", build_program("services"))
}

#[test]
fn service_calls_succeed_after_directory_primary_is_lost() {
    let script = "VICTIM=2 wireup run -H n0,n1,n2:2 --keep-going --node-timeout 6 $services survive_primary_loss >log &
        wait_until grep -qs daemon log
        kill -KILL $(get_agent_pid $(awk '/daemon/ { print $2 }' log))
        wait $!; status=$?; grep -c ok log; exit $status";
    assert_eq!(
        run_on_cluster(3, &prepend_program_path(script)).expect_failure(1, &["lost n0"]).stdout,
        "3\n"
    );
}

#[test]
fn validate_credential_rejects_other_job() {
    let script =
        "for job in 1 2; do wireup run -n 1 $services check_stored_credential || exit; done";
    assert_eq!(run_locally(&prepend_program_path(script)).expect_success(), "ok\nok\n");
}

#[test]
fn cleanup_removes_registered_files_after_exit_or_kill() {
    let list_files_after = |job: &str| -> ScriptResult {
        run_locally(&prepend_program_path(&format!(
            "mkdir -p tree/a tree/b outside; touch file tree/a/x tree/b/ignored outside/x
            ln -s ../outside tree/link
            {job} &>/dev/null; rmdir registered; find . -mindepth 1"
        )))
    };
    let expected_files = ["./outside", "./outside/x", "./tree", "./tree/b", "./tree/b/ignored"];
    assert_eq!(
        list_files_after("wireup run -n 1 $services register_cleanup").expect_sorted_lines(),
        expected_files
    );
    let killed_job = "WAIT_FOR_KILL=1 wireup run -n 1 $services register_cleanup &
        { wait_until files_exist registered; kill -KILL $!; wait; wait_until eval '! files_exist file && ! files_exist tree/a && ! test -L tree/link'; }";
    assert_eq!(list_files_after(killed_job).expect_sorted_lines(), expected_files);
}

#[test]
fn log_prints_aggregated_message_once() {
    let result = run_locally(&prepend_program_path(
        "wireup run --local-nodes 2 -n 3 $services log_messages",
    ));
    let per_rank_count = result.stdout.matches("each\n").count();
    assert!(result.status == 0 && per_rank_count == 3 && result.stderr == "once\n", "{result:?}");
}

#[test]
fn pset_option_defines_process_sets() {
    let script = "wireup run --local-nodes 3 -n 2 --pset sea $services print_process_set \\
        : -n 1 --pset air $services print_process_set";
    let (air, sea) = ("1 in air of air,sea: ok", "2 in sea of air,sea: ok");
    assert_eq!(run_locally(&prepend_program_path(script)).expect_sorted_lines(), [air, sea, sea]);
}

#[test]
fn spawn_follows_its_mapping_and_binding_directives() {
    let result = run_locally(&prepend_program_path(
        "wireup run -n 1 --local-nodes 2 --report-bindings $services spawn_with_policies",
    ));
    for expected in [
        "-0: rank 0 is not bound",
        "-1: rank 0 of job 2 is bound",
        "-0: rank 1 of job 2 is bound",
        "-1: rank 2 of job 2 is bound",
        "\"board\" is not supported",
    ] {
        assert!(result.status == 0 && result.stderr.contains(expected), "{expected}: {result:?}");
    }
}

#[test]
fn spawn_reuses_cpus_of_exited_rank() {
    let result = run_locally(&prepend_program_path(
        "RANKS=1 CHILD='grep Cpus_allowed_list /proc/self/status' \\
        wireup run -n 1 --bind-to hwthread --report-bindings $services spawn_twice | grep Cpus | uniq | wc -l",
    ));
    assert!(
        result.stdout == "1\n" && result.stderr.contains("rank 0 of job 3 is bound"),
        "{result:?}"
    );
}

#[test]
fn spawn_raises_open_file_limit() {
    let script = "ulimit -Sn 64
        RANKS=70 CHILD=\"exec $services run_barrier\" wireup run -n 1 $services spawn_twice";
    assert_eq!(run_locally(&prepend_program_path(script)).expect_success(), "ok\n".repeat(141));
}

#[test]
fn spawn_accepts_host_address_from_command_line() {
    let script = "CHILD_HOST=127.0.0.1 RANKS=1 CHILD='echo child' wireup run -H 127.0.0.1 $services spawn_twice";
    assert_eq!(
        run_locally(&prepend_program_path(script)).expect_sorted_lines(),
        ["child", "child", "ok"]
    );
}

#[test]
fn spawn_follows_host_file_and_search_path() {
    let script =
        "mkdir programs; ln -s /bin/hostname programs/child; echo 'n2 slots=1 # last' >hosts
        wireup run -H n0,n1,n2 -n 1 $services spawn_with_host_file | sort";
    let result = run_on_cluster(3, &prepend_program_path(script));
    assert_eq!(result.stdout, "n2\nn2\nok\n", "{result:?}");
    assert!(result.stderr.contains("absent: No such file"), "{result:?}");
}

#[test]
fn exec_failure_fails_spawn_but_not_job() {
    for flags in ["", "--keep-going --local-nodes 3"] {
        let result = run_locally(&prepend_program_path(&format!(
            "echo true >no_interpreter; echo '#!/absent' >missing_interpreter; chmod +x *
            wireup run -n 1 {flags} $services spawn_unexecutable_programs"
        )));
        let error_count =
            result.stderr.lines().filter(|line| line.contains("cannot spawn")).count();
        assert!(result.status == 0 && result.stdout == "ok\n", "{result:?}");
        assert!(error_count == 2 && result.stderr.lines().count() == 2, "{result:?}");
    }
}

#[test]
fn spawned_ranks_count_towards_oversubscription() {
    // The spawned ranks and their parent exceed the CPU count by one.
    let script = "wireup run -n $(nproc) $services print_oversubscription | uniq
        RANKS=$(nproc) CHILD=\"exec $services print_oversubscription\" \
            wireup run --local-nodes 2 -n 1 $services spawn_twice | uniq";
    assert_eq!(
        run_locally(&prepend_program_path(script)).expect_success(),
        "not-oversubscribed ok\noversubscribed ok\nok\n"
    );
}
