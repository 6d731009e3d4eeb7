//! Every callback type in docs/callbacks.md, driven by its real operation, under valgrind.

use std::{collections::BTreeSet, fs};

use super::build_test_program;
use crate::support::{programs::ROOT, run_on_cluster};

#[test]
fn all_19_callback_types_have_the_documented_arguments_thread_and_ownership() {
    let [rank, host, tool] = ["rank", "host", "tool"].map(build_test_program);
    let script = format!(
        r#"set -e
        export VALGRIND_OPTS='-q --error-exitcode=9 --leak-check=full --child-silent-after-fork=yes
            --show-leak-kinds=definite,indirect --errors-for-leak-kinds=definite,indirect
            --trace-children=yes --trace-children-skip=*/wireup'
        HWLOC_XMLFILE='{ROOT}/topology/tests/machines/two-sockets.xml' \
            wireup run -n 1 env HWLOC_PLUGINS_PATH=/none valgrind '{rank}'
        # The host under valgrind starts long after the other.
        export LD_PRELOAD=$(wireup info --library) WIREUP_NODE_TIMEOUT=200
        '{host}' 1 &
        valgrind '{host}' 0 '{tool}'
        wait $!"#
    );
    let result = run_on_cluster(1, &script);
    let checked: BTreeSet<&str> = result.expect_success().lines().collect();

    let manual = fs::read_to_string(format!("{ROOT}/docs/callbacks.md")).unwrap();
    let rows = manual.lines().filter(|row| row.starts_with("| `pmix_"));
    assert_eq!(checked, rows.filter_map(|row| row.split('`').nth(1)).collect());
    assert_eq!(checked.len(), 19);
}

#[test]
fn host_performs_service_calls_for_namespaces_that_it_registers_in_any_order() {
    let script =
        format!("LD_PRELOAD=$(wireup info --library) '{}'", build_test_program("service_host"));
    assert_eq!(run_on_cluster(1, &script).expect_success(), "");
}
