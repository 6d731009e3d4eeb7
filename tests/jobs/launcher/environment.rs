//! The arguments, environment and descriptors of a rank.

use crate::support::{run_locally, run_on_cluster};

#[test]
fn run_forwards_arguments_variables_and_directory_unchanged() {
    let result = run_on_cluster(
        2,
        r#"special=$' "a\'b" $(touch oops) `x` \\ *\n\xff;'
        mkdir "$special" && cd "$special"
        print_script='printf "<%s>" "$@" "$INHERITED" "$GIVEN" "$(pwd)"'
        INHERITED=$special wireup run -H n1 -x "GIVEN=$special=" bash -c "$print_script" - "$special" '' -n >../actual
        INHERITED=$special GIVEN=$special= bash -c "$print_script" - "$special" '' -n | cmp - ../actual && ls -A"#,
    );
    assert_eq!(result.expect_success(), "");
}

#[test]
fn run_omits_stale_and_host_specific_variables() {
    let result = run_on_cluster(
        2,
        r#"export PMIX_SERVER_URI4=old PMI_PORT=9 PMIX_RANK=77 PMIX_KEPT=yes DISPLAY=:0
        wireup run -H n0,n1 -x PMIX_KEPT sh -c \
            'echo $PMIX_RANK ${PMIX_SERVER_URI4-none} ${PMI_PORT-none} $PMIX_KEPT ${DISPLAY-none}'"#,
    );
    assert_eq!(result.expect_sorted_lines(), ["0 none none yes :0", "1 none none yes none"]);
    run_locally("wireup run -x UNSET_VARIABLE true")
        .expect_failure(0, &["warning", "UNSET_VARIABLE", "not set"]);
}

#[test]
fn run_sets_mpirun_variables() {
    let result = run_locally(
        "wireup run --local-nodes 2 -n 3 --mca btl ^tcp sh -c 'echo $OMPI_COMM_WORLD_RANK \
         $OMPI_COMM_WORLD_SIZE $OMPI_COMM_WORLD_LOCAL_RANK $OMPI_COMM_WORLD_LOCAL_SIZE $OMPI_MCA_btl'",
    );
    assert_eq!(result.expect_sorted_lines(), ["0 3 0 2 ^tcp", "1 3 1 2 ^tcp", "2 3 0 1 ^tcp"]);
}

#[test]
fn run_prepends_libpmix_to_ld_preload() {
    let result = run_locally(
        r#"actual=$(LD_PRELOAD=libm.so.6 wireup run -n 1 printenv LD_PRELOAD)
        echo "${actual#*/libpmix.so*:}""#,
    );
    assert_eq!(result.expect_success(), "libm.so.6\n");
}

#[test]
fn run_accepts_special_characters_in_the_install_prefix() {
    let result = run_on_cluster(
        2,
        r#"prefix="$PWD/it's a: \$(touch oops) é! \\x"
        mkdir -p "$prefix/bin" "$prefix/lib/wireup"
        cp "$(command -v wireup)" "$prefix/bin/wireup"
        cp "$(wireup info --library)" "$prefix/lib/wireup/libpmix.so.2"
        unset WIREUP_LIBRARY
        "$prefix/bin/wireup" run -H n0,n1 grep -qF 'x/lib/wireup' /proc/self/maps || exit
        rm "$prefix/lib/wireup/libpmix.so.2"
        "$prefix/bin/wireup" run -H n0,n1 true"#,
    );
    result.expect_failure(1, &["libpmix.so.2 is in neither", "WIREUP_LIBRARY"]);
}

#[test]
fn rank_inherits_only_standard_streams_and_pmi_socket() {
    let result = run_locally(
        "wireup run -n 1 true : -n 1 bash -c 'exec {PMI_FD}>&-; ls /proc/self/fd'; ls /proc/self/fd",
    );
    let lines: Vec<_> = result.expect_success().lines().collect();
    assert_eq!(lines[..lines.len() / 2], lines[lines.len() / 2..]);
}

#[test]
fn job_on_one_node_does_not_load_libibverbs() {
    let result = run_locally("wireup run -n 1 sh -c 'cat /proc/$PPID/maps'");
    let mappings = result.expect_success();
    assert!(mappings.contains("libc.so") && !mappings.contains("libibverbs"), "{mappings}");
}

#[test]
fn rank_starts_with_default_signal_state() {
    let result = run_locally(
        "env --block-signal --ignore-signal=CHLD,HUP,INT,TERM,USR1,TTOU,PIPE,RTMIN wireup run -n 1 \\
            grep -E '^Sig(Blk|Ign)' /proc/self/status >masks
        # The C library reserves signals 32 and 33.
        while read -r name mask; do echo $name $((0x$mask & ~(3 << 31))); done <masks
        timeout -s KILL 30 env --block-signal=CHLD wireup run -n 2 sh -c 'exit 3' 2>/dev/null; echo $?",
    );
    assert_eq!(result.expect_success(), "SigBlk: 0\nSigIgn: 0\n3\n");
}

#[test]
fn nested_launch_inherits_only_what_the_user_set() {
    let result = run_on_cluster(
        2,
        r#"cat >inner <<'END'
            export MPIR_CVAR_PMI_VERSION=2
            wireup run -H n1 sh -c 'test -d "$OMPI_MCA_osc_sm_backing_directory" &&
                echo $MPIR_CVAR_PMI_VERSION ${LD_PRELOAD#*:} ${OMPI_MCA_btl_tcp_if_include-unset}'
            wireup run -n 1 sh -c 'ls -l /proc/self/fd | grep -c socket'
END
        LD_PRELOAD=libm.so.6 wireup run -n 1 sh inner"#,
    );
    assert_eq!(result.expect_success(), "2 libm.so.6 unset\n1\n");
}

#[test]
fn loopback_default_yields_to_the_users_interface_filter() {
    let result = run_locally(
        r#"print_filter() { wireup run -n 1 sh -c 'echo ${OMPI_MCA_btl_tcp_if_include-unset}'; }
        export HOME=$PWD; mkdir -p .openmpi mpi/etc
        echo '# btl_tcp_if_exclude = ib0' >.openmpi/mca-params.conf; print_filter
        OMPI_MCA_btl_tcp_if_exclude=ib0 print_filter
        printf ' btl_tcp_if_include=ib0\r\n' >mpi/etc/openmpi-mca-params.conf
        PATH=$PWD/mpi/bin:$PATH print_filter
        echo 'btl_tcp_if_exclude = ib0' >>.openmpi/mca-params.conf; print_filter"#,
    );
    assert_eq!(result.expect_success(), "lo\nunset\nunset\nunset\n");
}

#[test]
fn omni_path_key_is_shared_within_a_job_and_differs_between_jobs() {
    let result = run_locally(
        "for job in 1 2; do
            wireup run --local-nodes 2 printenv OMPI_MCA_orte_precondition_transports
        done | grep -xE '[0-9a-f]{16}-[0-9a-f]{16}' | uniq -c | awk '{ print $1 }'",
    );
    assert_eq!(result.expect_success(), "2\n2\n");
}

#[test]
fn any_usable_tmpdir_holds_the_session_directory() {
    let result = run_locally(
        r#"for name in relative $'a b:$c\n\xff"' "$(printf 'long%0200d/' {1..10})"; do
            mkdir -p "$name"
            TMPDIR=$name wireup run -n 1 sh -c 'ls "$TMPDIR" | cut -c-7'; rmdir "$name"
        done
        TMPDIR= wireup run -n 1 find . -name 'wireup-*' | wc -l"#,
    );
    assert_eq!(result.expect_success(), "wireup-\nwireup-\nwireup-\n0\n");
}

#[test]
fn unusable_tmpdir_is_replaced_and_reported() {
    for name in ["absent", "file", "a,b", "$long"] {
        let result = run_locally(&format!(
            "long=$(printf '%0200d/' {{1..19}}); mkdir -p a,b $long; touch file
            TMPDIR=$PWD/{name} wireup run --local-nodes 2 true"
        ));
        result.expect_failure(0, &["using /tmp", "cannot create a directory in", "TMPDIR"]);
    }
}
