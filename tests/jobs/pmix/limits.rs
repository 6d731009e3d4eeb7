//! Ranks that exceed a limit (see `faulty_client/`), and agents that exhaust a system resource.

use std::sync::LazyLock;

use wireup_types::limits::{self, Limit};

use super::build_program;
use crate::support::{ScriptResult, run_locally};

static FAULTY_CLIENT: LazyLock<String> =
    LazyLock::new(|| format!("'{}'", env!("CARGO_BIN_EXE_faulty_client")));

/// Runs `scenario`, asserts that every rank passed its checks, and returns the job's standard
/// error.
#[track_caller]
fn run_scenario(scenario: &str, rank_count: usize, node_count: u32) -> String {
    let rank = r#"get_agent_pid $PPID >agent-of-$PMIX_RANK; exec "$@""#;
    let result = run_locally(&format!(
        "wireup run -n {rank_count} --local-nodes {node_count} --transport tcp --keep-going --node-timeout 100 \
         bash -c '{rank}' - {} {scenario}",
        *FAULTY_CLIENT
    ));
    assert_eq!(result.stdout, "ok\n".repeat(rank_count), "{}", result.stderr);
    result.stderr
}

#[track_caller]
fn assert_limit_reported_once(limit: Limit, scenario: &str, node_count: u32) {
    let stderr = run_scenario(scenario, 4, node_count);
    assert_eq!(stderr.matches(&limit.to_string()).count(), 1, "{stderr}");
}

#[test]
fn invalid_request_disconnects_only_its_sender() {
    let stderr = run_scenario("invalid_requests::each", 3 + 22, 2);
    assert_eq!(stderr.matches("invalid request").count(), 22, "{stderr}");
}

#[test]
fn agent_survives_random_requests() {
    for node_count in [1, 3, 6] {
        let stderr = run_scenario("invalid_requests::random", 6, node_count);
        assert!(stderr.lines().all(|line| line.contains("time")), "{stderr}");
    }
}

#[test]
fn unread_events_are_bounded() {
    assert_limit_reported_once(limits::EVENT_BYTES, "floods::events", 1);
}

#[test]
fn unhandled_events_are_bounded() {
    assert_limit_reported_once(limits::EVENT_BYTES, "quota::slow_handler", 1);
    assert_limit_reported_once(limits::UNHANDLED_EVENTS, "quota::unhandled_events", 1);
}

#[test]
fn stopped_node_applies_backpressure_to_sender() {
    assert_eq!(run_scenario("floods::events_for_a_stopped_node", 4, 2), "");
}

#[test]
fn unread_responses_are_bounded() {
    assert_limit_reported_once(limits::UNREAD_BYTES, "floods::responses", 1);
}

#[test]
fn collectives_in_flight_are_bounded() {
    assert_limit_reported_once(limits::COLLECTIVES, "all_ranks::collectives", 1);
    assert_limit_reported_once(limits::IN_FLIGHT_BYTES, "floods::large_collectives", 1);
}

#[test]
fn state_retained_after_collectives_is_bounded() {
    assert_limit_reported_once(limits::TIMEOUTS, "floods::timeouts", 1);
    assert_limit_reported_once(limits::ABANDONED_GROUPS, "floods::abandoned_groups", 1);
}

#[test]
fn gets_and_lookups_in_flight_are_bounded() {
    assert_limit_reported_once(limits::GETS, "quota::gets", 1);
    assert_limit_reported_once(limits::OTHER_CALLS, "quota::lookups", 2);
}

#[test]
fn published_data_and_cleanup_entries_are_bounded() {
    assert_limit_reported_once(limits::PUBLISHED_BYTES, "quota::published", 2);
    assert_limit_reported_once(limits::CLEANUP_BYTES, "quota::cleanup_entries", 1);
}

#[test]
fn call_size_limit_exempts_only_commit() {
    assert_limit_reported_once(limits::CALL_BYTES, "quota::large_call", 1);
    assert_limit_reported_once(limits::CALL_BYTES, "quota::large_lookup_result", 2);
}

#[test]
fn construct_fails_for_all_if_one_member_exceeds_limit() {
    assert_limit_reported_once(limits::GROUPS, "all_ranks::groups", 2);
    assert_limit_reported_once(limits::CALL_BYTES, "all_ranks::group_info", 1);
}

#[test]
fn repeated_put_of_same_value_does_not_grow_store() {
    assert_eq!(run_scenario("floods::same_value", 4, 1), "");
    assert_eq!(run_scenario("all_ranks::repeated_puts", 4, 2), "");
}

#[test]
fn replacing_a_value_does_not_grow_store() {
    assert_eq!(run_scenario("floods::replaced_values", 4, 1), "");
}

#[test]
fn concurrent_gets_transfer_each_value_once() {
    assert_eq!(run_scenario("all_ranks::concurrent_gets", 2, 2), "");
}

#[test]
fn refresh_returns_value_beyond_first_dmodex_response() {
    assert_eq!(run_scenario("all_ranks::refresh", 2, 2), "");
}

#[test]
fn reconnecting_rank_does_not_leak_descriptors() {
    assert_eq!(run_scenario("floods::reconnections", 4, 1), "");
}

#[test]
fn init_succeeds_in_separate_pid_namespace() {
    let script =
        format!("wireup run -n 2 unshare --pid --fork {} all_ranks::repeated_puts", *FAULTY_CLIENT);
    assert_eq!(run_locally(&script).expect_success(), "ok\nok\n");
}

#[test]
fn init_in_separate_network_namespace_reports_remedy() {
    let result = run_locally(&format!("wireup run -n 1 unshare --net {}", format_modex_command(1)));
    let remedy = "another network namespace, so give its container the host's network";
    assert!(result.status != 0 && result.stderr.contains(remedy), "{result:?}");
}

/// Applies the `prlimit` option `limit` to the agent and then runs the command `rank`. In `limit`,
/// `$kib` is the agent's virtual size and `$free` is its lowest unused descriptor.
fn run_with_agent_limit(limit: &str, rank: &str) -> ScriptResult {
    run_locally(&format!(
        r#"cat >rank <<'END'
export AGENT=$(get_agent_pid $PPID)
kib=$(awk '/VmSize/ {{ print $2 }}' /proc/$AGENT/status)
for ((free = 0; ; free++)); do [[ -L /proc/$AGENT/fd/$free ]] || break; done
prlimit --pid $AGENT {limit} && exec {rank}
END
wireup run -n 1 bash rank"#
    ))
}

/// Discards the standard error of `rank`, which may report its lost agent before it is killed.
fn discard_stderr(rank: &str) -> String {
    format!("{rank} 2>/dev/null")
}

fn format_modex_command(bytes: usize) -> String {
    format!("'{}' modex {bytes}", build_program("memory_usage"))
}

#[test]
fn agent_out_of_memory_reports_limit_to_raise() {
    let limit = "--as=$(((kib + 6000) * 1024))";
    run_with_agent_limit(limit, &discard_stderr(&format_modex_command(50 << 20)))
        .expect_failure(1, &["cannot get memory", "ulimit -v"]);
    let store_filler = format!("{} all_ranks_flood::new_values", *FAULTY_CLIENT);
    run_with_agent_limit(limit, &discard_stderr(&store_filler))
        .expect_failure(1, &["cannot grow the store", "ulimit -v"]);
}

#[test]
fn file_size_limit_causes_error_instead_of_signal() {
    run_locally("ulimit -f 1000; wireup run -n 1 true")
        .expect_failure(1, &["make the store", "ulimit -f"]);
    run_with_agent_limit("--fsize=5000000", &discard_stderr(&format_modex_command(6 << 20)))
        .expect_failure(1, &["grow the store", "ulimit -f"]);
}

#[test]
fn init_reports_agent_descriptor_exhaustion() {
    for spare_descriptors in 0..3 {
        let result = run_with_agent_limit(
            &format!("--nofile=$((free + {spare_descriptors}))"),
            &format_modex_command(1),
        );
        assert!(result.status != 0 && result.stderr.contains("raise `ulimit -n`"), "{result:?}");
    }
}
