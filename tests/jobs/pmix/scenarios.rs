//! Runs every scenario of the programs in `c/`: on one node, on two nodes, and with the victim rank
//! alone on the root node or on a leaf node.

use super::{TEST_DIRECTORY, build_program};
use crate::support::run_locally;

fn run_scenarios(name: &str) {
    let program = build_program(name);
    for (victim, flags) in [
        (3, "--local-nodes 1"),
        (1, "--local-nodes 2"),
        (0, "--local-nodes 4 --algorithm tree"),
        (2, "--local-nodes 4 --algorithm ring"),
    ] {
        let result = run_locally(&format!(
            "VICTIM={victim} '{TEST_DIRECTORY}/run-scenarios' '{program}' --transport tcp {flags}"
        ));
        assert!(result.expect_success().ends_with(" passed\n"), "{result:?}");
    }
}

#[test]
fn modex_scenarios_pass() {
    run_scenarios("modex");
}

#[test]
fn destruct_scenarios_pass() {
    run_scenarios("destruct");
}

#[test]
fn group_scenarios_pass() {
    run_scenarios("groups");
}

#[test]
fn lifetime_scenarios_pass() {
    run_scenarios("lifetimes");
}

#[test]
fn event_scenarios_pass() {
    run_scenarios("events");
}

#[test]
fn service_scenarios_pass() {
    run_scenarios("services");
}

#[test]
fn resource_exhaustion_scenarios_pass() {
    let result = run_locally(&format!(
        "VICTIM=1 '{TEST_DIRECTORY}/run-scenarios' '{}' --local-nodes 2",
        build_program("resource_exhaustion")
    ));
    assert!(result.expect_success().ends_with(" passed\n"), "{result:?}");
}

/// Covers six library states, both as a singleton and in a job.
#[test]
fn every_function_returns_status_for_invalid_arguments() {
    let result = run_locally(&format!(
        r#"library=$(wireup info --library) program='{}'
        nm -D --defined-only -j "$library" | grep ^PMIx_ >names
        LD_PRELOAD=$library "$program" <names 2>stderr && wireup run -n 1 "$program" <names 2>>stderr
        grep -v -e 'exceeds the limit' -e 'was forked' -e /no/such/program stderr"#,
        build_program("every_call")
    ));
    let counts: Vec<_> = result.stdout.lines().collect();
    assert!(
        counts.len() == 12 && counts.iter().all(|line| line.ends_with(" calls")),
        "{result:#?}"
    );
}

#[test]
fn process_scenarios_pass() {
    run_scenarios("processes");
}

#[test]
fn unauthenticated_connection_scenarios_pass() {
    run_scenarios("unauthenticated");
}

#[test]
fn faulty_rank_scenarios_pass() {
    run_scenarios("faulty_ranks");
}
