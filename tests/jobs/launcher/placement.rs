//! Host lists, mapping flags and multiple programs.

use crate::support::{run_locally, run_on_cluster};

/// Runs `setup`, and returns the host of each rank that a dry run with `flags` prints.
fn list_dry_run_hosts(setup: &str, flags: &str) -> String {
    let result = run_on_cluster(3, &format!("{setup}\nwireup run --dry-run {flags} app"));
    let hosts =
        result.expect_success().lines().skip(1).map(|row| row.split_whitespace().nth(1).unwrap());
    hosts.collect::<Vec<_>>().join(" ")
}

#[test]
fn dry_run_matches_the_actual_placement() {
    let flags = "--host n2:1,n0:2,n1:1 -n 4 --bind-to none";
    assert_eq!(list_dry_run_hosts("", flags), "n2 n0 n0 n1");
    let result =
        run_on_cluster(3, &format!("wireup run {flags} sh -c 'echo $PMIX_RANK $(hostname)'"));
    assert_eq!(result.expect_sorted_lines(), ["0 n2", "1 n0", "2 n0", "3 n1"]);
}

#[test]
fn mpirun_flags_give_the_same_placement() {
    for (flags, hosts) in [
        ("-np 3 -H n1:2,n2:2", "n1 n1 n2"),
        ("-np 3 -host n1:2 -host n2:2 -map-by node", "n1 n2 n1"),
        ("-H 'n[0-2]:4' -N 1", "n0 n1 n2"),
        ("-H n1,n2 --map-by ppr:2:node", "n1 n1 n2 n2"),
        ("-H n1:1,n2:1 -n 4 --oversubscribe --allow-run-as-root", "n1 n1 n2 n2"),
        ("-H n1:2,n2:2 -n 1 manager : -np 2 worker : -H n0", "n1 n1 n2 n0"),
    ] {
        assert_eq!(list_dry_run_hosts("", flags), hosts, "{flags}");
    }
}

#[test]
fn aliases_of_one_machine_merge_into_one_host() {
    for names in ["n0 n1 n1", "localhost n1 n1.cluster.test", "10.77.0.1 n1 10.77.0.2"] {
        let setup = format!("printf '%s slots=1\\n' {names} >hosts");
        assert_eq!(list_dry_run_hosts(&setup, "--hostfile hosts"), "n0 n1 n1", "{names}");
    }
}

#[test]
fn hostfile_accepts_utf16_and_crlf() {
    let setup = r"printf '# rack\r\nn1 slots=2\r\nN2:1\r\n' | iconv -t UTF-16 >hosts";
    assert_eq!(list_dry_run_hosts(setup, "-machinefile hosts"), "n1 n1 N2");
}

#[test]
fn allocation_supplies_hosts_and_slots() {
    let slurm = "export SLURM_JOB_NODELIST='n[0-2]' SLURM_TASKS_PER_NODE='1(x2),2'";
    assert_eq!(list_dry_run_hosts(slurm, ""), "n0 n1 n2 n2");
    let pbs = "printf '%s\\n' n1 n2 n1 >nodes; export PBS_NODEFILE=nodes";
    assert_eq!(list_dry_run_hosts(pbs, ""), "n1 n1 n2");
}

#[test]
fn local_machine_allows_oversubscription() {
    assert_eq!(
        run_locally("wireup run -n 32 sh -c 'echo $PMIX_RANK' | sort -u | wc -l").expect_success(),
        "32\n"
    );
    assert_eq!(
        run_locally("test $(wireup run echo | wc -l) = $(nproc) && echo same").expect_success(),
        "same\n"
    );
    let daemons = "wireup run --local-nodes 4 -n 12 sh -c 'echo $PPID' | sort | uniq -c";
    assert_eq!(
        run_locally(&format!("{daemons} | awk '{{print $1}}'")).expect_sorted_lines(),
        ["3"; 4]
    );
}

#[test]
fn each_program_has_its_own_arguments_variables_and_directory() {
    let result = run_locally(
        r#"mkdir sub
        print_script='echo $PMIX_RANK $0 $A $B ${PWD##*/}'
        wireup run -n 1 -x A=1 sh -c "$print_script" one : -np 2 -x B=2 -wdir sub sh -c "$print_script" two
        wireup run -n 1 --literal echo 3 : -np"#,
    );
    assert_eq!(
        result.expect_sorted_lines(),
        ["0 one 1 work", "1 two 1 2 sub", "2 two 1 2 sub", "3 : -np"]
    );
}

#[test]
fn impossible_placement_gives_a_one_line_error() {
    for (script, words) in [
        (
            "wireup run -H localhost:2 -n 3 true",
            &["3 ranks", "2 free slots", "--oversubscribe"][..],
        ),
        ("printf 'a\\nb slots=x\\n' >h; wireup run --hostfile h true", &["line 2", "\"x\""]),
        ("wireup run --hostfile absent true", &["absent", "No such file"]),
        ("wireup run -n 2 --stdin 2 true", &["--stdin 2"]),
        ("wireup run -n 4000000000 true", &["at most"]),
    ] {
        assert_eq!(run_locally(script).expect_failure(1, words).stdout, "");
    }
}

#[test]
fn invalid_argument_is_named_in_the_error() {
    for (arguments, word) in [
        ("-n 0 true", "for -n:"),
        ("--bind-to board true", "--bind-to"),
        ("--timeout soon true", "--timeout"),
        ("--node-timeout nan true", "--node-timeout"),
        ("--port-range 9-1 true", "--port-range"),
        ("--host='a;b' true", "not a host name"),
        ("--local-nodes 2 -H a true", "cannot be used with"),
        ("true : -n 2", "PROGRAM"),
        ("", "PROGRAM"),
    ] {
        let result = run_locally(&format!("wireup run {arguments}"));
        assert!(
            result.status == 2 && result.stdout.is_empty() && result.stderr.contains(word),
            "{result:?}"
        );
    }
}
