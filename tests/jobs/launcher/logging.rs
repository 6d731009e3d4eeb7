//! `-v` and `WIREUP_LOG`.

use crate::support::{ScriptResult, run_locally, run_on_cluster};

/// Counts the log records of `host` that contain `level` and `text`.
fn count_records(result: &ScriptResult, host: &str, level: &str, text: &str) -> usize {
    let prefix = format!("wireup: {host}: ");
    let records = result.stderr.lines().filter(|line| line.starts_with(&prefix));
    records.filter(|line| line.contains(level) && line.contains(text)).count()
}

#[test]
fn verbose_logs_the_launch_phases_and_every_host_of_the_tree() {
    let result = run_on_cluster(3, "wireup run -v -H n0,n1,n2 --launch-fanout 1 echo output");
    assert_eq!((result.status, &*result.stdout), (0, "output\noutput\noutput\n"), "{result:#?}");
    for phase in ["launching the job", "agents are ready", "all nodes have exited elapsed="] {
        assert_eq!(count_records(&result, "n0", "INFO", phase), 1, "{phase}: {result:#?}");
    }
    for host in ["n0", "n1", "n2"] {
        assert_eq!(count_records(&result, host, "INFO", "started ranks"), 1, "{result:#?}");
    }
    assert!(!result.stderr.contains("DEBUG"), "{result:#?}");
}

#[test]
fn log_variable_selects_targets_on_remote_hosts() {
    let result =
        run_on_cluster(2, "WIREUP_LOG=wireup_launcher::node=debug wireup run -H n1:3 true");
    assert_eq!(count_records(&result, "n1", "DEBUG", "rank started"), 3, "{result:#?}");
    assert!(result.status == 0 && !result.stderr.contains("wireup: n0: "), "{result:#?}");
}

#[test]
fn ranks_receive_the_filter_and_verbose_overrides_the_variable() {
    let result = run_on_cluster(
        2,
        "for flags in -v -vv '-v -v --verbose' -vvvv '' '-v -x WIREUP_LOG=error'; do
            WIREUP_LOG=off wireup run $flags -H n1 printenv WIREUP_LOG 2>/dev/null
        done",
    );
    assert_eq!(result.expect_success(), "info\ndebug\ntrace\ntrace\noff\nerror\n");
}

#[test]
fn failure_message_follows_all_log_records() {
    let result = run_locally("wireup run -vv --local-nodes 2 -n 1 false");
    let last_line = result.stderr.lines().last().unwrap_or_default();
    assert!(result.status == 1 && last_line.ends_with("exited with status 1"), "{result:#?}");
}

#[test]
fn invalid_filter_is_rejected_and_an_empty_one_logs_nothing() {
    for command in ["run -n 1 echo started", "bench -n 1"] {
        let result = run_locally(&format!("WIREUP_LOG=verbose wireup {command}"));
        assert_eq!(result.expect_failure(1, &["WIREUP_LOG", "\"verbose\""]).stdout, "");
    }
    assert_eq!(run_locally("WIREUP_LOG= wireup run -n 1 true").expect_success(), "");
}

#[test]
fn bench_logs_to_standard_error_only() {
    let result =
        run_locally("wireup bench -v -n 2 --iterations 2 --operations fence --format json");
    let rows: Vec<serde_json::Value> = serde_json::from_str(&result.stdout).unwrap();
    assert!(rows.len() == 1 && result.stderr.contains("launching the job"), "{result:#?}");
}
