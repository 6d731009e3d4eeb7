//! Tools under `wireup run`.

use super::{STALLED_PS_OUTPUT, build_test_program};
use crate::support::run_on_cluster;

#[test]
fn iof_pull_delivers_the_output_of_one_rank() {
    let tool = build_test_program("tool");
    let script = format!(
        r#"set -e
        wireup run -n 2 bash -c 'wait_until files_exist pulling; echo hello; wait_until files_exist done' >output &
        is_listed() {{ wireup ps $! >listing 2>/dev/null && [[ -s listing ]]; }}
        wait_until is_listed
        read -r namespace _ <listing
        LD_PRELOAD=$(wireup info --library) '{tool}' $! "$namespace" tool.
        touch done
        wait $!
        cat output"#
    );
    assert_eq!(
        run_on_cluster(1, &script).expect_success(),
        "pmix_hdlr_reg_cbfunc_t\nhello\nhello\n"
    );
}

#[test]
fn ps_shows_a_job_only_to_its_owner() {
    let steps = build_test_program("steps");
    let script = format!(
        r#"set -e
        wireup ps
        wireup run -H n0:2,n1:2 '{steps}' stall &
        is_stalled() {{ wireup ps $! >listing 2>&1; grep -q 'destruct .* waits for 3 on n1$' listing; }}
        wait_until is_stalled
        grep -q "^wireup-.* (process $!)$" listing
        sed 1d listing
        cp "$(command -v wireup)" /run
        setpriv --reuid nobody --regid nogroup --clear-groups /run/wireup ps
        touch go
        wait $!"#
    );
    assert_eq!(run_on_cluster(2, &script).expect_success(), STALLED_PS_OUTPUT);
}

#[test]
fn tool_inspects_and_controls_a_job() {
    let program = build_test_program("job_tool");
    let script = format!(
        r#"set -e
        wireup run -H n0:2,n1:1 --map-by node -n 2 '{program}' >address &
        wait_until test -s address
        wireup ps --ranks | awk '{{ print $2, $3, $4 ~ /^[0-9]+$/, $5 }}'
        wireup ps --json | grep -o '"rank":1,"host":"n1","pid":[1-9]' | wc -l
        LD_PRELOAD=$(wireup info --library) '{program}' $(<address)
        wait $!"#
    );
    assert_eq!(
        run_on_cluster(2, &script).expect_success(),
        "RANK HOST 0 STATE\n0 n0 1 initialized\n1 n1 1 initialized\n1\n"
    );
}

#[test]
fn stacks_are_merged_and_the_rarest_comes_first() {
    let script = r#"set -e
        mkfifo fifo
        rank='if [[ $PMIX_RANK == 1 ]]; then exec cat fifo; fi; sleep 600; true'
        wireup run -H n0:2,n1:1 bash -c "$rank" 2>/dev/null &
        has_two_stacks() { wireup ps --stacks $! 2>&1 | grep 'stack of' >listing; [[ $(wc -l <listing) == 2 ]]; }
        wait_until has_two_stacks
        cat listing
        kill $!
        wireup run -n 1 --timeout 2 --get-stack-traces sleep 600 2>report || echo $?
        grep -A9 '^wireup: stack of rank 0' report | grep -cm1 nanosleep"#;
    assert_eq!(
        run_on_cluster(2, script).expect_success(),
        "  stack of rank 1 on n0:\n  stack of rank 0 on n0; rank 2 on n1:\n110\n1\n"
    );
}
