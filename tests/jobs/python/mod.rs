//! The Python module, tested with the scenarios in `bindings/python/tests`.

use crate::support::{
    ScriptResult,
    programs::{ROOT, find_conda_environment},
    python, run_locally, run_on_cluster,
};

fn run_with_module(script: &str) -> ScriptResult {
    run_locally(&add_prelude(script))
}

fn add_prelude(script: &str) -> String {
    format!("{}\ntests='{ROOT}/bindings/python/tests'\n{script}", python::prelude())
}

/// Runs a scenario, given as a file and a function in it, on two nodes.
#[track_caller]
fn run_scenario(ranks: usize, scenario: &str) {
    let result = run_with_module(&format!(
        "wireup run --local-nodes 2 -n {ranks} python3 \"$tests\"/{scenario}"
    ));
    assert_eq!(result.expect_success(), "ok\n".repeat(ranks));
}

#[test]
fn get_returns_each_value_type_unchanged() {
    run_scenario(3, "calls.py test_modex");
}

#[test]
fn group_calls_form_and_destruct_groups() {
    run_scenario(3, "calls.py test_groups");
}

#[test]
fn notify_event_runs_the_handler_chain() {
    run_scenario(3, "calls.py test_events");
}

#[test]
fn publish_connect_query_and_spawn_succeed() {
    let result = run_with_module(
        r#"wireup run --local-nodes 2 -n 3 python3 "$tests/calls.py" test_services"#,
    );
    assert_eq!(result.expect_success(), "ok\n".repeat(4));
}

#[test]
fn compute_distances_uses_the_agent_topology() {
    let result = run_with_module(
        r#"HWLOC_XMLFILE=$tests/../../../topology/tests/machines/two-sockets.xml \
        wireup run -n 1 python3 "$tests/calls.py" test_distances"#,
    );
    assert_eq!(result.expect_success(), "ok\n");
}

#[test]
fn invalid_argument_raises_a_descriptive_exception() {
    run_scenario(2, "robustness.py test_invalid_arguments");
}

#[test]
fn failing_or_blocking_callback_does_not_hang() {
    run_scenario(2, "robustness.py test_failing_callbacks");
}

#[test]
fn blocking_call_releases_the_gil_and_handles_sigint() {
    run_scenario(2, "robustness.py test_interrupt");
}

#[test]
fn blocking_call_completes_without_the_progress_thread() {
    run_scenario(2, "robustness.py test_blocked_progress_thread");
}

#[test]
fn put_raises_memory_error_when_memory_is_exhausted() {
    run_scenario(2, "robustness.py test_memory_exhaustion");
}

#[test]
fn forked_child_is_not_initialized() {
    let result =
        run_with_module(r#"wireup run -n 2 python3 -W ignore "$tests/robustness.py" test_fork"#);
    assert_eq!(result.expect_success(), "ok\nok\n");
}

#[test]
fn concurrent_threads_construct_and_destruct_groups() {
    run_scenario(2, "robustness.py test_threads");
}

#[test]
fn mpi4py_shares_the_client_whichever_starts_first() {
    let Some(prefix) = find_conda_environment("openmpi") else { return };
    let script = add_prelude(&format!(
        r#"for first in pmix mpi; do
            wireup run -H n0:1,n1:1 '{}/bin/python' "$tests/with_mpi.py" $first
        done"#,
        prefix.display()
    ));
    assert_eq!(run_on_cluster(2, &script).expect_success(), "ok\n".repeat(4));
}

#[test]
fn init_without_a_launcher_creates_a_singleton() {
    let result = run_with_module(
        r#"WIREUP_LIBRARY=$(wireup info --library) python3 -c '
from pmix import *
client = PMIxClient()
print(client.error_string(client.fence([], [])))
status, me = client.init([])
print(client.error_string(status), me["rank"], client.fence([], []), client.finalize([]))'"#,
    );
    assert_eq!(result.expect_success(), "PMIX_ERR_INIT\nPMIX_ERR_UNREACH 0 0 0\n");
}

#[test]
fn import_reports_another_loaded_pmix_library() {
    let result =
        run_with_module("LD_PRELOAD=libpmix.so.2 python3 -c 'import pmix' 2>&1 | tail -n 1");
    assert!(
        result.expect_success().starts_with("ImportError: this process already has"),
        "{result:?}"
    );
}

#[test]
fn type_stubs_match_the_module() {
    assert_eq!(
        run_with_module(r#"wireup run -n 1 python3 "$tests/stubs.py""#).expect_success(),
        "ok\n"
    );
}

#[test]
fn documented_example_prints_the_expected_output() {
    let result = run_with_module(
        r#"sed -n '/^```python/,/^```$/{/^```$/q;/^```/!p}' \
        "$tests/../../../docs/python.md" >hello.py
        wireup run --local-nodes 2 -n 2 python3 hello.py"#,
    );
    assert_eq!(
        result.expect_sorted_lines(),
        ["0 read port-0: PMIX_SUCCESS", "1 read port-0: PMIX_SUCCESS"]
    );
}

#[test]
fn trace_log_names_the_rank_and_where_each_collective_completed() {
    let result = run_with_module(
        r#"WIREUP_LOG=wireup_client=trace wireup run --local-nodes 2 -n 2 python3 -c '
from pmix import *
client = PMIxClient()
status, me = client.init([])
client.fence([me], [])
client.fence([], [])
client.finalize([])' 2>&1"#,
    );
    let log = result.expect_success();
    for prefix in ["wireup: rank 0: ", "wireup: rank 1: "] {
        for event in ["fence completed in shared memory", "fence 1 completed at the agent"] {
            let matches =
                log.lines().filter(|line| line.starts_with(prefix) && line.contains(event));
            assert_eq!(matches.count(), 1, "{prefix}{event}\n{log}");
        }
    }
}

#[test]
fn tool_queries_a_running_job() {
    let script = r#"wireup run -n 2 bash -c 'touch started; wait_until files_exist done' &
        wait_until files_exist started
        WIREUP_LIBRARY=$(wireup info --library) python3 "$tests/tool.py" $!; status=$?
        touch done; wait; exit $status"#;
    assert_eq!(run_with_module(script).expect_success(), "ok\n");
}

#[test]
fn debugger_stops_and_releases_ranks_and_writes_their_input() {
    let script = r#"wireup run -H n0:1,n1:1 bash -c 'touch running; wait_until files_exist done' >output &
        wait_until files_exist running
        WIREUP_LIBRARY=$(wireup info --library) python3 "$tests/debugger.py" $!; status=$?
        touch done; wait $! && sort output; exit $status"#;
    assert_eq!(run_on_cluster(2, &add_prelude(script)).expect_success(), "0\n0\n0\n0\n3000000\n");
}

#[test]
fn cospawned_daemons_run_unbound_beside_the_application_and_release_it() {
    let script = r#"wireup run -H n0:1,n1:1,n2:1 bash -c 'touch running; wait_until files_exist done' >output &
        wait_until files_exist running
        WIREUP_LIBRARY=$(wireup info --library) python3 "$tests/debugger.py" cospawn $!; status=$?
        touch done; wait $! && sort -k3,3 -k1,1 output; exit $status"#;
    assert_eq!(
        run_on_cluster(3, &add_prelude(script)).expect_success(),
        "0 of 4: daemon on n2, unbound\n\
         1 of 4: daemon on n2, unbound\n\
         2 of 4: application on n2, bound\n\
         3 of 4: application on n2, bound\n\
         0 of 6: application on n0, bound\n\
         1 of 6: application on n0, bound\n\
         2 of 6: application on n1, bound\n\
         3 of 6: application on n1, bound\n\
         4 of 6: daemon on n0, unbound\n\
         5 of 6: daemon on n1, unbound\n"
    );
}

#[test]
fn debugger_starts_a_launcher_whose_ranks_wait_for_it() {
    let script =
        r#"WIREUP_LIBRARY=$(wireup info --library) python3 "$tests/debugger.py" launch </dev/null"#;
    assert_eq!(run_on_cluster(2, &add_prelude(script)).expect_success(), "0\n".repeat(4));
}

#[test]
fn ranks_continue_if_their_debugger_exits_before_attaching() {
    let script = r#"WIREUP_LIBRARY=$(wireup info --library) python3 "$tests/debugger.py" abandon </dev/null | cat"#;
    assert_eq!(run_on_cluster(2, &add_prelude(script)).expect_success(), "0\n".repeat(4));
}

#[test]
fn server_runs_collectives_between_namespaces_on_two_nodes() {
    let script = r#"export WIREUP_LIBRARY=$(wireup info --library)
        export HWLOC_XMLFILE=$tests/../../../topology/tests/machines/two-sockets.xml
        python3 "$tests/server.py" 0 & unshare --map-root-user python3 "$tests/server.py" 1 && wait $!"#;
    let result = run_on_cluster(1, &add_prelude(script));
    assert_eq!(
        result.expect_failure(0, &["timed out; not arrived: rank 1 on n1"]).stdout,
        "ok\nok\n"
    );
}

#[test]
fn join_waits_for_its_invitation() {
    run_scenario(3, "calls.py test_early_join");
}
