//! Calls that wait for a key or for an unknown rank, and deadlocks.

use super::{TEST_DIRECTORY, build_program};
use crate::support::run_locally;

#[test]
fn wait_scenarios_pass_on_one_node_and_on_four() {
    let program = build_program("waits");
    let result = run_locally(&format!(
        "for nodes in 1 4; do
            CONCURRENCY=16 VICTIM=$((nodes / 4)) '{TEST_DIRECTORY}/run-scenarios' '{program}' \
                --transport tcp --node-timeout 4 --local-nodes $nodes &
        done
        wait"
    ));
    assert_eq!(result.expect_success(), "13 passed\n".repeat(2));
}

#[test]
fn deadlock_report_and_timeout_report_say_who_waits_for_whom() {
    let program = build_program("waits");
    let result = run_locally(&format!(
        "export VICTIM=3
        wireup run -n 4 --timeout 3 '{program}' lookup_fails_if_publisher_exits 2>timeout >/dev/null &
        wireup run -n 4 '{program}' fence_survives_deadlock_with_lookup 2>&1 >/dev/null
        wait; cat timeout"
    ));
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let expected = [
        "deadlock: every rank is blocked in a PMIx call that cannot complete, so calls fail".into(),
        format!("waits for rank 3 on {host}"),
        format!("rank 3 on {host} waits for a publisher of \"port\""),
        "the job exceeded its --timeout of 3s".into(),
        format!("ranks 0-2 on {host} wait for a publisher of \"port\""),
    ];
    let lines: Vec<_> = result.expect_success().lines().collect();
    assert_eq!(lines.len(), expected.len(), "{result:?}");
    assert!(lines.iter().zip(&expected).all(|(line, end)| line.ends_with(end)), "{result:?}");
}
