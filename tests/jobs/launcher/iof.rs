//! Forwarding of standard input, output and error.

use crate::support::{run_locally, run_on_cluster};

#[test]
fn input_and_output_are_forwarded_unchanged() {
    let result = run_on_cluster(
        2,
        "head -c 30000000 /dev/urandom >data
        wireup run -H n1:2,n0:1 cat <data | cmp - data
        echo hello | wireup run -H n0,n1 --stdin 1 --tag-output cat
        echo hello | { wireup run --stdin none cat; cat; }",
    );
    assert_eq!(result.expect_success(), "[1,1]<stdout>: hello\nhello\n");
}

#[test]
fn unread_infinite_input_does_not_block_exit() {
    assert_eq!(run_locally("yes | wireup run -n 1 head -1").expect_success(), "y\n");
}

#[test]
fn stdout_and_stderr_stay_separate() {
    let result = run_locally("wireup run -n 1 --tag-output sh -c 'printf out; printf err >&2'");
    assert_eq!(
        (&*result.stdout, &*result.stderr),
        ("[1,0]<stdout>: out\n", "[1,0]<stderr>: err\n")
    );
}

#[test]
fn tagged_lines_are_whole_and_none_is_lost() {
    // Each line is longer than a pipe holds, and is written in many pieces.
    let result = run_locally(
        r#"wireup run --local-nodes 2 -n 4 --tag-output sh -c \
            'head -c 4000000 /dev/zero | tr "\0" $PMIX_RANK | fold -w 100000' |
            awk '{ rank = substr($1, 4, 1); print rank, gsub(rank, "", $2), NF, $2 == "" }' |
            sort | uniq -c | tr -s ' '"#,
    );
    assert_eq!(
        result.expect_sorted_lines(),
        [0, 1, 2, 3].map(|rank| format!(" 40 {rank} 100000 2 1"))
    );
}

#[test]
fn partial_line_is_forwarded_without_its_newline() {
    let result = run_locally(
        r#"{ wait_until grep -qs name out; echo Ada; } |
            wireup run -n 1 sh -c 'printf "name? "; read name; echo $name' >out; cat out"#,
    );
    assert_eq!(result.expect_success(), "name? Ada\n");
}

#[test]
fn slow_reader_blocks_the_ranks_without_data_or_node_loss() {
    // The reader sleeps through the node timeout; had anything buffered, the ranks would be done.
    let result = run_on_cluster(
        2,
        "wireup run -H n0,n1 --node-timeout 6 sh -c 'head -c 20000000 /dev/zero; touch done' |
            { sleep 7; ls; wc -c; }",
    );
    assert_eq!(result.expect_success(), "40000000\n");
}

#[test]
fn broken_pipe_terminates_the_job_silently() {
    let result = run_locally("wireup run -n 2 yes | head -1; echo ${PIPESTATUS[0]}");
    assert_eq!(result.expect_success(), "y\n141\n");
}

#[test]
fn output_write_error_fails_the_job() {
    run_locally("wireup run -n 2 echo hello >/dev/full")
        .expect_failure(1, &["cannot write", "No space"]);
}

#[test]
fn rank_output_precedes_the_failure_message() {
    let result =
        run_locally("wireup run -n 1 sh -c 'seq 100000; exit 3' 2>&1 | tail -2 | cut -c-14");
    assert_eq!(result.expect_success(), "100000\nwireup: rank 0\n");
}

#[test]
fn rank_stdout_is_a_terminal_if_the_launcher_stdout_is() {
    let result = run_locally(
        r#"job="wireup run -n 1 --stdin none sh -c 'test -t 1 && echo yes || echo no'"
        script -qec "$job" /dev/null; eval "$job""#,
    );
    assert_eq!(result.expect_success(), "yes\r\nno\n");
}

#[test]
fn background_job_is_not_stopped_by_sigttin() {
    let result = run_locally(
        r#"echo 'set -m; wireup run -n 1 sleep 0.5 & wait $!; echo $? >status' >background
        wait_until files_exist status | script -qec 'bash background' /dev/null >/dev/null; cat status"#,
    );
    assert_eq!(result.expect_success(), "0\n");
}
