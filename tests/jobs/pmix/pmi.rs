//! Sends PMI-1 commands from a shell, and PMI-2 commands through Slurm's library.

use crate::support::{ScriptResult, programs::compile_program, run_locally};

/// Runs `script` as three ranks on two nodes, after PMI-1's `init`. In the script, `send_command`
/// sends a PMI-1 command and prints the response.
fn run_pmi_script(flags: &str, script: &str) -> ScriptResult {
    let send_command =
        r#"send_command() { echo "cmd=$*" >&$PMI_FD; read -r reply <&$PMI_FD && echo "$reply"; }"#;
    let send_init = "send_command init pmi_version=1 pmi_subversion=1 >/dev/null";
    run_locally(&format!(
        "wireup run --local-nodes 2 -n 3 {flags} bash -c '{send_command}; {send_init}; {script}'"
    ))
}

#[test]
fn pmi_gets_remote_key_and_rejects_invalid_requests() {
    let result = run_pmi_script(
        "",
        "{ [[ $PMI_RANK == 2 ]] && send_command put key=k0 value=a b=c; send_command barrier_in; } >/dev/null
        [[ $PMI_RANK == 0 ]] && { send_command get key=k0; send_command get key=none; send_command put key=bare; }
        send_command finalize >/dev/null",
    );
    let expected = "cmd=get_result rc=0 value=a b=c
cmd=get_result rc=-1 msg=PMIX_ERR_NOT_FOUND
cmd=put_result rc=-1 msg=PMIX_ERR_BAD_PARAM
";
    assert_eq!(result.expect_success(), expected);
}

#[test]
fn pmi_barrier_does_not_wait_for_lost_rank() {
    let result = run_pmi_script(
        "--keep-going",
        "((PMI_RANK)) || exit 7; send_command barrier_in || echo closed",
    );
    assert!(result.status == 7 && result.stdout == "closed\nclosed\n", "{result:?}");
}

#[test]
fn pmi_starts_no_process_for_a_rank() {
    let result = run_pmi_script(
        "",
        "send_command barrier_in >/dev/null; ps -o comm= --ppid $PPID >children$PMI_RANK
        send_command barrier_in >/dev/null; grep -vc bash children$PMI_RANK
        send_command finalize >/dev/null",
    );
    // The node daemon's only other child is the agent.
    assert_eq!(result.expect_success(), "1\n1\n1\n");
}

#[test]
fn pmi_rank_can_initialize_again() {
    let result = run_pmi_script(
        "",
        "for _ in {1..20}; do send_command barrier_in; done >/dev/null
        ((PMI_RANK)) || { send_command finalize; send_command init pmi_version=1; } >/dev/null
        send_command barrier_in; send_command finalize >/dev/null",
    );
    assert_eq!(result.expect_success(), "cmd=barrier_out rc=0\n".repeat(3));
}

#[test]
fn pmi_rank_that_reads_no_replies_does_not_block_others() {
    let result = run_pmi_script(
        "",
        "if ((PMI_RANK == 0)); then
            yes cmd=get_maxes | head -n 50000 >&$PMI_FD &
            wait_until files_exist done; head -n 50000 <&$PMI_FD | uniq -c
        elif ((PMI_RANK == 1)); then
            for _ in {1..2000}; do send_command get_appnum; done | uniq -c; touch done
        fi
        send_command finalize >/dev/null",
    );
    let expected = [
        "   2000 cmd=appnum rc=0 appnum=0",
        "  50000 cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
    ];
    assert_eq!(result.expect_sorted_lines(), expected);
}

#[test]
fn pmi_rank_fails_if_it_closes_or_misuses_its_socket() {
    for (action, expected) in [
        ("exec {PMI_FD}>&-", "rank 2 on "),
        (
            "send_command unheard_of",
            "closed the PMI socket of rank 2: unknown command \"unheard_of\"",
        ),
    ] {
        let script = format!("((PMI_RANK == 2)) && {action}; exec sleep 60");
        let result = run_pmi_script("", &script);
        assert!(result.status == 1 && result.stderr.contains(expected), "{result:?}");
    }
}

fn run_pmi_2_job(arguments: &str) -> ScriptResult {
    let program = compile_program("tests/jobs/pmix/c/pmi2_cases.c", "pmi2", "-lpmi2");
    run_locally(&format!("cases='{program}'; wireup run {arguments}"))
}

#[test]
fn pmi_2_exchanges_values_attributes_and_names() {
    let result = run_pmi_2_job("--local-nodes 2 -n 3 $cases exchange : -n 1 $cases exchange");
    let expected = [(0, 0), (1, 0), (2, 0), (3, 1)]
        .map(|(rank, app)| format!("rank {rank} of 4, app {app}, (vector,(0,2,2))"));
    assert_eq!(result.expect_sorted_lines(), expected);
}

#[test]
fn pmi_2_spawn_passes_preput_values() {
    let result = run_pmi_2_job("-n 1 $cases spawn");
    assert_eq!(result.expect_sorted_lines(), ["child 0 of 2 read 42", "child 1 of 2 read 42"]);
}

#[test]
fn pmi_2_abort_ends_job_with_its_message() {
    run_pmi_2_job("-n 2 $cases abort").expect_failure(1, &["rank 1", "invalid input"]);
}

#[test]
fn pmi_2_attribute_wait_ends_when_no_rank_can_put_it() {
    assert_eq!(run_pmi_2_job("-n 3 $cases orphaned-wait").expect_success(), "found 0\nfound 0\n");
}

#[test]
fn intel_mpi_is_told_to_compare_host_names_if_the_mapping_lists_one_period() {
    let print_variable = |rank_count| {
        let flags = format!("--local-nodes 2 --map-by node --oversubscribe -n {rank_count}");
        let script = "((PMI_RANK)) || echo ${I_MPI_NODEMAP_ALGORITHM-unset}";
        run_locally(&format!("wireup run {flags} bash -c '{script}'")).expect_success().to_owned()
    };
    assert_eq!([8, 260].map(print_variable), ["unset\n", "pmi_alltoall\n"]);
}
