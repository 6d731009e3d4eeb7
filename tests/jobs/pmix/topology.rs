//! The topology calls and keys, binding, and `wireup topo`.

use crate::support::{
    ScriptResult,
    programs::{ROOT, build_mpi_program, compile_program, find_conda_environment},
    run_locally,
};

/// Runs `script` with the path of `c/topology.c`'s executable in `$program`, and the directory of
/// synthetic hwloc topologies in `$machines`.
fn run_script(script: &str) -> ScriptResult {
    let flags = "$(pkg-config --cflags pmix) -lpmix -lhwloc -pthread";
    let program = compile_program("tests/jobs/pmix/c/topology.c", "pmix", flags);
    run_locally(&format!("program='{program}' machines='{ROOT}/topology/tests/machines'\n{script}"))
}

#[test]
fn topology_calls_pass_valgrind_and_distances_outlive_callback() {
    // Only the agent loads the synthetic topology, so the rank must have obtained it from the
    // agent.
    let result = run_script(
        "HWLOC_XMLFILE=$machines/two-sockets.xml wireup run -n 1 \
        env -u HWLOC_XMLFILE HWLOC_PLUGINS_PATH=/none valgrind --quiet --error-exitcode=9 \
        --leak-check=full --errors-for-leak-kinds=definite,indirect \
        --show-leak-kinds=definite,indirect $program calls $machines/split-l3.xml",
    );
    assert_eq!(result.expect_success(), "ok\n");
}

#[test]
fn unbound_rank_gets_minimum_and_maximum_distances() {
    let result =
        run_script("HWLOC_XMLFILE=$machines/two-sockets.xml wireup run -n 2 $program unbound");
    assert_eq!(result.expect_success(), "ok\nok\n");
}

#[test]
fn locality_keys_match_rank_affinity() {
    assert_eq!(
        run_script("wireup run -n 2 --bind-to hwthread $program bound").expect_success(),
        "ok\nok\n"
    );
}

#[test]
fn local_nodes_bind_to_distinct_cpus() {
    let result = run_script(
        "wireup run --local-nodes 2 -n 2 --bind-to hwthread \
        grep Cpus_allowed_list /proc/self/status | sort -u | wc -l",
    );
    assert_eq!(
        result.expect_success().trim(),
        wireup_launcher::hosts::count_cpus().min(2).to_string()
    );
}

#[test]
fn oversubscribed_nodes_do_not_change_rank_affinity() {
    let cpus = wireup_topology::CpuSet::of_this_thread().unwrap();
    let two_cpus = wireup_topology::CpuSet::from_iter(cpus.iter().take(2));
    for level in ["none", "hwthread"] {
        let job =
            format!("wireup run --local-nodes 4 -n 8 --bind-to {level} $program oversubscribed");
        assert_eq!(
            run_script(&format!("taskset -c {two_cpus} {job}")).expect_success(),
            "ok\n".repeat(8)
        );
    }
}

#[test]
fn binding_stays_within_the_given_cpus_and_is_reported() {
    let cpu = wireup_topology::CpuSet::of_this_thread().unwrap().iter().last().unwrap();
    let result = run_script(&format!(
        "taskset -c {cpu} wireup run -n 2 --bind-to package --report-bindings \
         awk '/Cpus_allowed_list/ {{ print $2 }}' /proc/self/status"
    ));
    assert_eq!(result.stdout, format!("{cpu}\n{cpu}\n"));
    assert!(result.stderr.contains("rank 1 is bound to package"), "{result:?}");
    assert_eq!(result.stderr.matches(&format!("(CPUs {cpu})")).count(), 2, "{result:?}");
    run_script("HWLOC_XMLFILE=$machines/no-devices.xml wireup run -n 1 --bind-to l2cache true")
        .expect_failure(1, &["no L2", "--bind-to"]);
}

#[test]
fn missing_hwloc_fails_topo_but_not_run() {
    let hide_hwloc = "echo >libhwloc.so.15; export LD_LIBRARY_PATH=$PWD";
    assert_eq!(
        run_script(&format!("{hide_hwloc}; wireup run -n 1 echo hello")).expect_success(),
        "hello\n"
    );
    run_script(&format!("{hide_hwloc}; wireup topo")).expect_failure(1, &["install libhwloc15"]);
}

#[test]
fn topo_prints_tables_and_json() {
    let result = run_script("wireup topo --input $machines/two-sockets.xml | tr -s ' '");
    for line in ["mlx5_2 openfabrics (down) 0000:80:01.0 9 4", "nvml0 mlx5_1 PCI switch"] {
        assert!(result.expect_success().lines().any(|actual| actual == line), "{line}: {result:?}");
    }
    let result = run_script("wireup topo --json --input $machines/split-l3.xml");
    let json: serde_json::Value = serde_json::from_str(result.expect_success()).unwrap();
    assert_eq!(json["devices"][0]["distances"], serde_json::json!([5, 4]));
}

#[test]
fn topo_reports_missing_devices_and_invalid_files() {
    assert!(
        run_script("wireup topo -i $machines/no-devices.xml")
            .expect_success()
            .contains("hwloc finds no")
    );
    run_script("head -c 900 $machines/split-l3.xml >truncated.xml; wireup topo -i truncated.xml")
        .expect_failure(1, &["truncated.xml", "not a topology"]);
    run_script("wireup topo -i absent.xml").expect_failure(1, &["absent.xml", "No such file"]);
}

#[test]
fn open_mpi_loads_topology_from_agent() {
    let Some(prefix) = find_conda_environment("openmpi") else { return };
    let ring = build_mpi_program("tests/jobs/pmix/c/mpi_ring.c", &prefix);
    let result =
        run_script(&format!("wireup run -n 2 --bind-to core --mca hwloc_base_verbose 2 '{ring}'"));
    assert_eq!(result.status, 0, "{result:?}");
    assert_eq!(result.stderr.matches("loading topology from XML").count(), 2, "{result:?}");
}

#[test]
fn distances_equal_those_of_openpmix() {
    let Some(_) = find_conda_environment("openmpi") else { return };
    let result = run_script(&format!(
        "WIREUP=wireup '{ROOT}/bench/distances' $machines/{{two-sockets,split-l3}}.xml"
    ));
    assert_eq!(
        result.expect_success(),
        "two-sockets.xml: 32 rows, equal\nsplit-l3.xml: 4 rows, equal\n"
    );
}

#[test]
fn topo_loads_same_hwloc_plugins_as_lstopo() {
    let list_loaded_plugins = |command| {
        let filter = "grep -o 'Plugin descriptor .* ready' | sort";
        run_locally(&format!("HWLOC_PLUGINS_VERBOSE=1 {command} 2>&1 | {filter}")).stdout
    };
    let expected = list_loaded_plugins("lstopo-no-graphics");
    assert!(!expected.is_empty(), "hwloc or its plugins are missing; run `ci/setup test`");
    assert_eq!(list_loaded_plugins("wireup topo"), expected);
}
