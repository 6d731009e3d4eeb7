//! The launcher under low resource limits.

use crate::support::{run_locally, run_on_cluster};

/// Defines `limited`, which runs a command under `$value` of a limit, as a user who has no other
/// process, and who can run `./wireup`.
fn format_prologue(limit: &str) -> String {
    format!(
        r#"mkdir /run/bin; cd /run/bin; chmod 1777 $TMPDIR
        cp "$(command -v wireup)" "$(wireup info --library)" .; unset WIREUP_LIBRARY RUST_BACKTRACE
        user=$((100000 + SRANDOM % 1000000))
        limited() {{ setpriv --reuid $user --regid $user --clear-groups prlimit --{limit}=$value "$@"; }}"#
    )
}

/// Runs a job under each of the `values` of a limit. It must either run or exit with status 1 and
/// advise raising `flag`, and both outcomes must occur.
fn check_limit_range(limit: &str, values: &str, flag: &str) {
    let prologue = format_prologue(limit);
    let script = format!(
        r#"{prologue}
        for value in {values}; do
            # Below this value, the system cannot even load the executable.
            {{ limited ./wireup --version; }} &>/dev/null || continue
            output=$(limited ./wireup run --local-nodes 2 -n 4 true 2>&1)
            case $?:$output in
            0:) echo ran ;;
            1:*'{flag}'*) echo refused ;;
            *) echo "$value: $output" ;;
            esac
        done | sort -u"#
    );
    assert_eq!(run_on_cluster(1, &script).expect_success(), "ran\nrefused\n");
}

#[test]
fn descriptor_exhaustion_error_names_the_limit() {
    check_limit_range("nofile", "$(seq 4 32) 100", "ulimit -n");
}

#[test]
fn process_exhaustion_error_names_the_limit() {
    check_limit_range("nproc", "$(seq 20) 100", "ulimit -u");
}

#[test]
fn memory_exhaustion_error_names_the_limit() {
    check_limit_range("as", "$(seq 4000000 500000 40000000) 4000000000", "ulimit -v");
}

#[test]
fn host_resolution_works_without_threads() {
    let job = "value=1 limited ./wireup run -H n0,n1 --dry-run true";
    let result =
        run_on_cluster(2, &format!("{}\n{job} | grep -ow 'n[01]'", format_prologue("nproc")));
    assert_eq!(result.expect_success(), "n0\nn1\n");
}

#[test]
fn file_size_error_names_the_limit() {
    run_locally("ulimit -f 5000; wireup run -n 1 head -c 6000000 /dev/zero >output")
        .expect_failure(1, &["cannot write", "ulimit -f"]);
    run_locally("ulimit -f 1; wireup man pages").expect_failure(1, &["ulimit -f"]);
}

#[test]
fn rank_inherits_the_original_sigxfsz_disposition() {
    let job = "ulimit -f 5000; wireup run -n 1 truncate -s 6000000 file 2>/dev/null; echo $?";
    assert_eq!(run_locally(&format!("{job}; trap '' XFSZ; {job}")).expect_success(), "153\n1\n");
}

#[test]
fn keep_going_job_is_refused_if_its_links_would_lack_descriptors() {
    let job = "wireup run --keep-going --local-nodes 20 -n 20 true";
    run_locally(&format!("ulimit -n 76; {job}")).expect_failure(1, &["20 nodes", "ulimit -n"]);
    run_locally(&format!("ulimit -Sn 76; {job}")).expect_success();
}
