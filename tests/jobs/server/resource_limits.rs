//! Limits on the resources that connections and jobs can make a launcher or a server hold.

use super::build_test_program;
use crate::support::{programs::ROOT, run_on_cluster};

/// Returns script lines that flood a socket of the process `$host`, first as another user and then
/// as the same user.
fn format_flood_script(prefix: &str, max_files: u32) -> String {
    format!(
        r#"cp '{ROOT}/tests/jobs/server/connection_flood.py' /run
        setpriv --reuid nobody --regid nogroup --clear-groups /usr/bin/python3 /run/connection_flood.py {prefix} once
        count_files() {{ ls /proc/$host/fd | wc -l; }}
        before=$(count_files)
        python3 /run/connection_flood.py {prefix} idle & flooder=$!
        wait_until files_exist held
        (($(count_files) <= before + {max_files}))"#
    )
}

#[test]
fn connection_flood_does_not_lock_tools_out_of_a_launcher() {
    let script = format!(
        "set -e
        wireup run -n 1 bash -c 'touch up; wait_until files_exist go; echo finished' & host=$!
        wait_until files_exist up
        {}
        is_listed() {{ wireup ps $host 2>&1 | grep 'not initialized'; }}
        wait_until is_listed
        touch go; wait $host; kill $flooder",
        format_flood_script("wireup-tools-", 130)
    );
    assert_eq!(
        run_on_cluster(1, &script).expect_success(),
        "  not initialized: 0 on n0\nfinished\n"
    );
}

#[test]
fn launcher_limits_descriptors_of_unauthenticated_connections() {
    let script = format!(
        r#"set -e
        prlimit --nofile=320 wireup run --local-nodes 2 -n 2 --node-timeout 100 \
            bash -c 'wait_until files_exist go' & host=$!
        list_sockets() {{ ss -Htnp "$@" | grep "pid=$host,"; }}
        is_connected() {{ (($(list_sockets state established | wc -l) == 2)); }}
        wait_until is_connected
        port=$(list_sockets state listening | awk -F '[: ]+' '{{ print $4 }}')
        python3 '{ROOT}/tests/jobs/server/connection_flood.py' $port idle & flooder=$!
        is_backlog_empty() {{ list_sockets state listening | grep -q '^0 '; }}
        wait_until files_exist held; wait_until is_backlog_empty
        (($(list_sockets state established | wc -l) <= 2 + 320 / 16 + 1))
        touch go; wait $host; kill $flooder"#
    );
    assert_eq!(run_on_cluster(1, &script).expect_success(), "");
}

/// Starts `unresponsive_host idle` as `$host`.
fn format_idle_host_script() -> String {
    format!(
        "set -e
        LD_PRELOAD=$(wireup info --library) '{}' idle >log & host=$!
        wait_until grep -qs listening log",
        build_test_program("unresponsive_host")
    )
}

#[test]
fn connection_flood_does_not_lock_ranks_out_of_a_server() {
    let script = format!(
        "{}
        {}
        has_few_threads() {{ (($(ls /proc/$host/task | wc -l) < 30)); }}
        is_backlog_empty() {{ ss -Hxl | awk '/wireup-ranks/ {{ exit $3 }}'; }}
        wait_until is_backlog_empty; wait_until has_few_threads
        touch go; wait_until grep status log; kill $flooder $host",
        format_idle_host_script(),
        format_flood_script("wireup-ranks-", 38)
    );
    assert_eq!(run_on_cluster(1, &script).expect_success(), "rank exit status 0\n");
}

#[test]
fn stopped_agent_exits_when_its_host_is_killed() {
    let script = format!(
        "{}
        agent=$(pgrep --full 'wireup agent$')
        kill -STOP $agent; wait_until is_stopped $agent
        disown; kill -KILL $host",
        format_idle_host_script()
    );
    assert_eq!(run_on_cluster(1, &script).expect_success(), "");
}

#[test]
fn server_limits_pending_upcalls_and_event_size() {
    let script = format!(
        "LD_PRELOAD=$(wireup info --library) '{}' flood",
        build_test_program("unresponsive_host")
    );
    let result = run_on_cluster(1, &script);
    assert!(
        result.stdout == "16 1 4096\n" && result.stderr.contains("limit of 16 MiB"),
        "{result:?}"
    );
}
