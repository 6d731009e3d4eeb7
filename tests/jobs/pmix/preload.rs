//! The preloaded library reaches the programs that use PMIx, and disturbs no other program.

use crate::support::{
    programs::{build_mpi_program, compile_program, find_conda_environment},
    run_locally, run_on_cluster,
};

fn build_version_printer(variant: &str, flags: &str) -> String {
    let flags = format!("{flags} $(pkg-config --cflags --libs pmix)");
    compile_program("tests/jobs/pmix/c/print_version.c", variant, &flags)
}

#[test]
fn sanitized_and_rpath_programs_get_the_library() {
    for (variant, flags, wrapper) in [
        ("asan", "-fsanitize=address", "env ASAN_OPTIONS=detect_leaks=0"),
        ("asan-own-options", "-fsanitize=address -DOWN_ASAN_OPTIONS", ""),
        // Older releases of ThreadSanitizer fail under the kernel's widest address randomization.
        ("tsan", "-fsanitize=thread", "setarch -R"),
        (
            "rpath",
            "-no-pie -Wl,--disable-new-dtags,--hash-style=sysv,-rpath,$(pkg-config --variable=libdir pmix)",
            "",
        ),
    ] {
        let program = build_version_printer(variant, flags);
        let result = run_locally(&format!("wireup run -n 1 {wrapper} '{program}'"));
        assert_eq!(result.expect_success(), "wireup\n", "{variant}");
    }
}

#[test]
fn thread_sanitizer_reports_no_race_in_a_correct_program() {
    let flags = "-fsanitize=thread $(pkg-config --cflags --libs pmix)";
    let program = compile_program("tests/jobs/pmix/c/thread_sanitizer.c", "tsan", flags);
    let result = run_locally(&format!("wireup run -n 2 setarch -R '{program}'"));
    assert_eq!(result.expect_success(), "21 events\n21 events\n");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn program_for_32_bits_prints_no_loader_error() {
    let result = run_locally("wireup run -n 1 /usr/lib32/libc.so.6");
    assert!(result.expect_success().starts_with("GNU C Library"), "{result:?}");
}

/// Runs the `mpirun` at the path `mpirun` inside a rank, with `ring` as its program.
fn assert_mpirun_runs_its_own_job(mpirun: &str, ring: &str) {
    let result = run_on_cluster(
        1,
        &format!(
            r#"export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_mtl=^ofi
            LD_PRELOAD=libm.so.6 wireup run -n 1 '{mpirun}' --allow-run-as-root --oversubscribe -n 2 \
                sh -c '[ "$LD_PRELOAD" = libm.so.6 ] && exec "$0"' '{ring}'"#
        ),
    );
    assert_eq!(result.expect_success(), "2 ranks, 2 here, sums 1 1\n");
}

#[test]
fn open_mpi_4_mpirun_runs_inside_a_rank() {
    let flags = "$(pkg-config --cflags --libs ompi-c)";
    let ring = compile_program("tests/jobs/pmix/c/mpi_ring.c", "debian-openmpi", flags);
    assert_mpirun_runs_its_own_job("mpirun.openmpi", &ring);
}

#[test]
fn open_mpi_5_mpirun_runs_inside_a_rank() {
    let Some(prefix) = find_conda_environment("openmpi") else { return };
    let ring = build_mpi_program("tests/jobs/pmix/c/mpi_ring.c", &prefix);
    assert_mpirun_runs_its_own_job(&format!("{}/bin/mpirun", prefix.display()), &ring);
}

#[test]
fn open_mpi_with_renamed_pmix_functions_is_reported() {
    let result = run_locally(
        "mkdir openmpi; cc -shared -o libopen-pal.so.40 -x c /dev/null
        run_job() { wireup run -n 1 -x LD_PRELOAD=$PWD/libopen-pal.so.40 true; }
        run_job
        for symbol in PMIx_Init OPAL_MCA_PMIX3X_PMIx_Init; do
            echo $symbol >openmpi/mca_pmix_pmix3x.so; run_job
        done",
    );
    result.expect_failure(0, &["bundled PMIx", "--with-pmix=external"]);
}

#[test]
fn open_mpi_5_derives_consecutive_job_ids_from_spawned_namespaces() {
    let Some(prefix) = find_conda_environment("openmpi") else { return };
    let flags = format!(
        "$(pkg-config --cflags pmix) -L'{0}/lib' -Wl,-rpath,'{0}/lib' -lpmix -lopen-pal",
        prefix.display()
    );
    let program = compile_program("tests/jobs/pmix/c/job_ids.c", "openmpi", &flags);
    assert_eq!(run_locally(&format!("wireup run -n 1 '{program}'")).expect_success(), "1\n2\n3\n");
}
