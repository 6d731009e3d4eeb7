//! The command lines of `mpirun` and `mpiexec.hydra`, schedulers, and output files.

use crate::support::{ScriptResult, run_locally, run_on_cluster};

/// Creates the links, a program that reports its rank, host and `$FOO`, and the input files.
const SETUP: &str = r#"
mkdir links && PATH=$PWD/links:$PATH HOME=$PWD
for name in mpirun mpiexec mpiexec.hydra; do ln -s "$(command -v wireup)" links/$name; done
printf '#!/bin/sh\necho "rank=$PMI_RANK $(hostname)${FOO:+:$FOO}"\n' >report && chmod +x report
printf 'n%s slots=2\n' 0 1 2 >hosts
printf 'n0\nn1\n' >bare_hosts
printf 'n0:2\nn1:2\n' >hydra_hosts
printf 'n0 slots=1 max_slots=1\nn1 slots=1 max_slots=4\n' >limited_hosts
printf 'n1 2 all.q@n1 UNDEFINED\nn2 1 all.q@n2 UNDEFINED\n' >grid_engine_hosts
printf 'rank 0=n1 slot=0\nrank 1=n0 slot=0\n' >ranks
printf -- '-np 1 -H n1 ./report\n-np 1 -H n2 -x FOO=b ./report\n' >apps
"#;

fn run_with_links(script: &str) -> ScriptResult {
    run_locally(&format!("{SETUP}{script}"))
}

/// Runs each command on three hosts, and compares the reports of its ranks in rank order.
#[track_caller]
fn assert_reports(cases: &[(&str, &str)]) {
    let filter = r"grep -o 'rank=.*' | sort | cut -d' ' -f2 | xargs";
    let script = String::from_iter(cases.iter().map(|(line, _)| format!("{line} | {filter}\n")));
    let result = run_on_cluster(3, &format!("{SETUP}{script}"));
    let reports = cases.iter().map(|case| case.0).zip(result.stdout.lines());
    assert_eq!(Vec::from_iter(reports), cases, "{}", result.stderr);
}

#[test]
#[rustfmt::skip]
fn mpirun_places_ranks_as_open_mpi_does() {
    assert_reports(&[
        ("mpirun --allow-run-as-root -np 1 ./report", "n0"),
        ("mpiexec -n 3 -H n1 --oversubscribe ./report", "n1 n1 n1"),
        ("mpirun -H n0,n1 ./report", "n0 n1"),
        ("mpirun -np 3 -H n0:2,n1:2 --bind-to none -x FOO=1 -x UNSET --mca pml ob1 ./report", "n0:1 n0:1 n1:1"),
        ("mpirun --hostfile hosts --host n1:2 --bind-to none -np 2 ./report", "n1 n1"),
        ("mpirun --hostfile hosts --bind-to none -np 4 --map-by node ./report", "n0 n1 n2 n0"),
        ("mpirun --hostfile hosts --pernode ./report", "n0 n1 n2"),
        ("mpirun --hostfile hosts --nolocal --bind-to none -np 2 ./report", "n1 n1"),
        ("mpirun -H n0,n1 --rankfile ranks -np 2 ./report", "n1 n0"),
        ("mpirun --app apps", "n1 n2:b"),
        ("mpirun -np 2 -H n2 --prtemca rmaps_default_mapping_policy :oversubscribe ./report", "n2 n2"),
        ("mpirun -np 1 --mca mca_base_env_list FOO=listed --display-map ./report", "n0:listed"),
        ("mpirun -H n1,n2 -np 1 -x FOO=a ./report : -np 1 ./report", "n1:a n2:a"),
        ("OMPI_MCA_orte_default_hostfile=hosts mpirun -N 1 ./report", "n0 n1 n2"),
        ("env -u WIREUP_LAUNCH_AGENT mpirun --mca plm_rsh_agent $CLUSTER_SSH -H n2 ./report", "n2"),
    ]);
}

#[test]
#[rustfmt::skip]
fn mpiexec_hydra_places_ranks_as_mpich_does() {
    assert_reports(&[
        ("mpiexec.hydra ./report", "n0"),
        ("mpiexec.hydra -n 4 -ppn 2 -f bare_hosts ./report", "n0 n0 n1 n1"),
        ("mpiexec.hydra -n 6 -machinefile hydra_hosts ./report", "n0 n0 n1 n1 n0 n0"),
        ("mpiexec.hydra -n 4 -hosts n0,n1 ./report", "n0 n1 n0 n1"),
        ("mpiexec.hydra -n 2 -genv FOO 1 -genvall -l ./report", "n0:1 n0:1"),
        ("mpiexec.hydra -n 1 -env FOO 1 ./report : -n 1 ./report", "n0:1 n0"),
        ("FOO=1 mpiexec.hydra -hosts n1 -genvnone ./report", "n1"),
        ("FOO=1 mpiexec.hydra -hosts n1 -genvlist FOO ./report", "n1:1"),
        ("wireup mpiexec.hydra -launcher fork -hosts n1,n2 ./report", "n0 n0"),
    ]);
}

#[test]
#[rustfmt::skip]
fn run_follows_allocations_and_host_limits() {
    assert_reports(&[
        ("PE_HOSTFILE=grid_engine_hosts wireup run ./report", "n1 n1 n2"),
        ("LSB_MCPU_HOSTS='n2 1 n0 2 ' wireup run ./report", "n2 n0 n0"),
        ("LSB_HOSTS='n1 n1 n2' wireup run ./report", "n1 n1 n2"),
        ("LSB_MCPU_HOSTS='n0 1 n1 3' mpirun --bind-to none --hostfile bare_hosts ./report", "n0 n1 n1 n1"),
        ("wireup run --hostfile limited_hosts --oversubscribe -n 4 ./report", "n0 n1 n1 n1"),
    ]);
}

#[test]
fn launch_agent_receives_its_arguments_the_port_and_the_user() {
    let script = r#"mkdir -p bin/arch
        cat >bin/arch/qrsh <<'SCRIPT'
#!/bin/bash
echo "${0##*/} ${*:1:$#-1}" >>calls
host=${*: -2:1}
exec $CLUSTER_SSH "${host#*@}" "${*: -1}"
SCRIPT
        chmod +x bin/arch/qrsh && cp bin/arch/qrsh bin/blaunch && cp bin/arch/qrsh bin/agent
        unset WIREUP_LAUNCH_AGENT
        echo 'n1 port=2222 user=me' >hosts
        wireup run --hostfile hosts --launch-agent bin/agent --prtemca plm_ssh_args '-4 -C' hostname
        echo 'n1 1 all.q@n1 UNDEFINED' >hosts
        PE_HOSTFILE=hosts SGE_ROOT=$PWD ARC=arch wireup run hostname
        LSB_MCPU_HOSTS='n1 1' LSF_BINDIR=$PWD/bin wireup run hostname
        cat calls"#;
    assert_eq!(
        run_on_cluster(2, script).expect_success(),
        "n1\nn1\nn1\nagent -4 -C -p 2222 me@n1\nqrsh -inherit -V n1\nblaunch n1\n"
    );
}

#[test]
fn version_names_wireup_and_the_launcher_that_it_replaces() {
    let result = run_with_links("mpirun --version; mpiexec -V; mpiexec.hydra -info");
    let version = concat!("(wireup) ", env!("CARGO_PKG_VERSION"), ", compatible with");
    assert_eq!(
        result.expect_success(),
        format!(
            "mpirun {version} Open MPI 5.0\nmpiexec {version} Open MPI 5.0\nmpiexec.hydra {version} HYDRA 5.0 of MPICH\n"
        )
    );
}

#[test]
fn wheel_script_runs_the_launcher_of_its_name() {
    let result = run_locally(
        r#"mkdir bin && ln -s "$(command -v wireup)" bin
        install -D "$SUPPORT/../../../bindings/python/backend/launcher.sh" lib/wireup/bin/mpiexec.hydra
        lib/wireup/bin/mpiexec.hydra -l echo 'a  b'"#,
    );
    assert_eq!(result.expect_success(), "[0] a  b\n");
}

#[test]
fn cmake_finds_mpiexec_and_ctest_runs_it() {
    let result = run_with_links(
        r#"cat >CMakeLists.txt <<CMAKE
cmake_minimum_required(VERSION 3.10)
project(ring C)
find_package(MPI REQUIRED)
add_executable(ring $SUPPORT/../pmix/c/mpi_ring.c)
target_link_libraries(ring MPI::MPI_C)
enable_testing()
add_test(NAME ring COMMAND \${MPIEXEC_EXECUTABLE} \${MPIEXEC_NUMPROC_FLAG} 2 \$<TARGET_FILE:ring>)
CMAKE
        export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
        { cmake -B build . && cmake --build build && ctest --test-dir build -V; } >log 2>&1 || cat log
        grep -c "Test command: $PWD/links/mpiexec\|100% tests passed" log"#,
    );
    assert_eq!(result.expect_success(), "2\n");
}

#[test]
fn mpiexec_timeout_ends_the_job() {
    assert_eq!(run_locally("MPIEXEC_TIMEOUT=0.2 wireup run -n 1 sleep 60").status, 110);
}

#[test]
fn rejected_flag_gives_a_one_line_usage_error() {
    run_with_links("mpirun -xterm 0 true").expect_failure(2, &["-xterm", "--output-filename"]);
    run_with_links("mpiexec.hydra -genvv A 1 true").expect_failure(2, &["-genvv", "is -genv"]);
}

#[test]
fn path_precedes_the_search_path_and_a_program_may_be_called_node() {
    let result = run_with_links(
        "mkdir sub; ln -s /bin/echo sub/node; ln -s /bin/echo sub/true
        mpirun -n 1 --path absent:sub true found; PATH=$PWD/sub:$PATH mpiexec.hydra node runs",
    );
    assert_eq!(result.expect_success(), "found\nruns\n");
}

#[test]
fn ranks_get_the_variables_that_describe_their_programs() {
    let result = run_locally(
        "wireup run -H localhost:5 -n 2 true : -n 1 printenv OMPI_COMM_WORLD_NODE_RANK \
         OMPI_UNIVERSE_SIZE OMPI_NUM_APP_CTX OMPI_FIRST_RANKS OMPI_APP_CTX_NUM_PROCS OMPI_COMMAND",
    );
    assert_eq!(result.expect_success(), "2\n5\n2\n0 2\n2 1\nprintenv\n");
}

#[test]
fn display_allocation_lists_each_host() {
    let result =
        run_on_cluster(2, "wireup run -H n0:2,n1:3 -n 1 --display-allocation true | xargs");
    assert_eq!(result.expect_success(), "HOST SLOTS RANKS n0 2 1 n1 3 0\n");
}

#[test]
fn output_flags_write_each_rank_to_its_file() {
    let result = run_on_cluster(
        2,
        r#"launch() { wireup run -H n0,n1 "$@" sh -c 'echo out$PMI_RANK; echo err$PMI_RANK >&2'; }
        echo stale >log.0
        launch --output-filename log --merge-stderr-to-stdout | sort | xargs
        launch --output dir=a/b:nocopy
        launch -outfile-pattern %h.%r -prepend-pattern '%r> ' 2>&1 | sort | xargs
        grep -r . log.* a n[01].* | sort"#,
    );
    let expected = "err0 err1 out0 out1\n0> err0 1> err1\n\
        a/b/1/rank.0/stderr:err0\na/b/1/rank.0/stdout:out0\n\
        a/b/1/rank.1/stderr:err1\na/b/1/rank.1/stdout:out1\n\
        log.0:err0\nlog.0:out0\nlog.1:err1\nlog.1:out1\nn0.0:0> out0\nn1.1:1> out1\n";
    assert_eq!(result.expect_success(), expected);
}

#[test]
fn output_files_outnumber_the_open_files_without_loss() {
    let result = run_locally(
        "wireup run -n 70 --output-filename log:nocopy sh -c 'echo a; sleep 0.3; echo b' &&
        cat log.[0-6][0-9] | xargs -n 2 | uniq -c | xargs",
    );
    assert_eq!(result.expect_success(), "70 a b\n");
}

#[test]
fn unwritable_output_file_fails_the_job() {
    run_locally("touch file; wireup run -n 1 --output-filename file/log:nocopy echo text")
        .expect_failure(1, &["cannot write", "file/log.0"]);
}

#[test]
fn merged_streams_keep_their_order_and_get_timestamps() {
    let result = run_locally(
        r"wireup run -n 1 --output tag,timestamp,merge sh -c 'echo a >&2; echo b; echo c >&2' |
            sed -E 's/^\[\w{3} \w{3} [ 0-9]{2} [0-9:]{8} [0-9]{4}\]/DATE/'",
    );
    assert_eq!(
        result.expect_success(),
        "DATE[1,0]<stdout>: a\nDATE[1,0]<stdout>: b\nDATE[1,0]<stdout>: c\n"
    );
}
