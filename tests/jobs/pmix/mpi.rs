//! Runs unmodified MPI programs across three hosts.

use crate::support::{
    ScriptResult,
    programs::{build_mpi_program, compile_program, find_conda_environment},
    run_on_cluster,
};

const RUN: &str = "wireup run -H n0:2,n1:1,n2:2";

/// An MPI implementation, represented by its builds of `c/mpi_ring.c` and `c/mpi_cases.c`.
struct Mpi([String; 2]);

impl Mpi {
    fn from_builder(build: impl Fn(&str) -> String) -> Self {
        Self(["ring", "cases"].map(|name| build(&format!("tests/jobs/pmix/c/mpi_{name}.c"))))
    }

    fn from_conda(name: &str) -> Option<Self> {
        find_conda_environment(name)
            .map(|prefix| Self::from_builder(|source| build_mpi_program(source, &prefix)))
    }

    fn from_debian() -> Option<Self> {
        let flags = "$(pkg-config --cflags --libs ompi-c)";
        Some(Self::from_builder(|source| compile_program(source, "debian-openmpi", flags)))
    }

    fn run_script(&self, script: &str) -> ScriptResult {
        run_on_cluster(3, &format!("ring='{}' cases='{}'\n{script}", self.0[0], self.0[1]))
    }

    fn run_case(&self, name: &str) -> ScriptResult {
        self.run_script(&format!("{RUN} $cases {name}"))
    }

    fn ring_passes_messages(&self) {
        assert_eq!(
            self.run_script(&format!("{RUN} $ring")).expect_success(),
            "5 ranks, 2 here, sums 10 10\n"
        );
    }

    fn comm_spawn_succeeds(&self) {
        // UCX prints its own messages on standard output.
        let result = self.run_case("spawn");
        assert!(
            result.expect_success().contains("merged sizes 8 and 7 in 5 slots\n"),
            "{result:?}"
        );
    }

    fn comm_connect_succeeds(&self) {
        assert_eq!(self.run_case("connect").expect_success(), "5 connected\n");
    }

    fn session_init_succeeds_repeatedly(&self) {
        // Open MPI 5's UCX component crashes in a second session, under any launcher.
        let result = self.run_script(&format!("{RUN} --mca pml ob1 $cases sessions"));
        assert_eq!(result.expect_success(), "15 in three sessions\n");
    }

    fn rank_failure_ends_job(&self) {
        for (case, status, message) in [("abort", 42, "called"), ("exit", 1, "exited without")] {
            let result = self.run_case(case);
            let names_failed_rank =
                result.stderr.contains(&format!("wireup: rank 4 on n2 {message}"));
            assert!(result.status == status && names_failed_rank, "{result:#?}");
        }
    }

    fn exit_before_init_ends_job(&self) {
        let result =
            self.run_script("wireup run -H n0:2 sh -c \"[ \\$PMI_RANK = 1 ] || exec $ring\"");
        let names_rank = result.stderr.contains("rank 1 on n0 exited without calling MPI_Init");
        assert!(result.status == 1 && names_rank, "{result:#?}");
    }

    fn comm_shrink_excludes_failed_rank(&self) {
        let result = self.run_script(&format!("{RUN} --with-ft ulfm $cases shrink"));
        assert!(result.status == 137 && result.stdout == "4 survive\n", "{result:#?}");
    }

    fn spawned_ranks_share_memory_in_the_parent_directory(&self) {
        let result = self.run_script("wireup run -H n1:1,n2:4 -n 1 --mca osc ^ucx $cases window");
        assert!(result.expect_success().contains("window on n2 in /work\n"), "{result:?}");
    }

    fn rank_and_singleton_can_launch_a_job(&self) {
        let result = self.run_script(
            r#"inner="wireup run -H n0,n1 $ring"
            export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp
            wireup run -n 1 $cases system "$inner" && $cases system "$inner"
            # An Open MPI 4 singleton's daemon outlives it, and removes its own files.
            has_daemon_exited() { ! pgrep --exact --runstates D,R,S orted >/dev/null; }
            wait_until has_daemon_exited
            # An Open MPI 5 singleton leaves its session directory behind.
            rm -rf "$TMPDIR"/ompi.*"#,
        );
        assert_eq!(result.expect_success(), "2 ranks, 1 here, sums 1 1\n".repeat(2));
    }

    fn ring_needs_only_the_variables_that_containers_forward(&self) {
        let result = self.run_script(
            r#"wireup run -H n1:2 bash -c \
                'exec env -i HOME=/ $(env | grep -E "^(PMIX|PMI|SLURM|LD)_") $0' $ring"#,
        );
        assert_eq!(result.expect_success(), "2 ranks, 2 here, sums 1 1\n");
    }

    fn comm_spawn_uses_idle_hosts(&self) {
        let result = self.run_script(&format!("{RUN} -n 1 $cases spawn"));
        assert_eq!(result.expect_success(), "merged sizes 4 and 3 in 5 slots\n");
    }
}

macro_rules! define_mpi_tests {
    ($($name:ident = $mpi:expr => $($case:ident)*;)*) => {$(
        mod $name {$(
            #[test]
            fn $case() {
                use super::Mpi;
                $mpi.iter().for_each(Mpi::$case);
            }
        )*}
    )*};
}

define_mpi_tests! {
    open_mpi_5 = Mpi::from_conda("openmpi") => ring_passes_messages comm_spawn_succeeds
        comm_connect_succeeds session_init_succeeds_repeatedly rank_failure_ends_job
        comm_shrink_excludes_failed_rank comm_spawn_uses_idle_hosts
        spawned_ranks_share_memory_in_the_parent_directory
        ring_needs_only_the_variables_that_containers_forward
        rank_and_singleton_can_launch_a_job;
    open_mpi_4 = Mpi::from_debian() => ring_passes_messages comm_spawn_succeeds
        comm_connect_succeeds rank_failure_ends_job rank_and_singleton_can_launch_a_job
        ring_needs_only_the_variables_that_containers_forward;
    // Under any launcher, MPICH cannot open a port over UCX and intermittently hangs over OFI.
    mpich = Mpi::from_conda("mpich") => ring_passes_messages comm_spawn_succeeds
        session_init_succeeds_repeatedly rank_failure_ends_job exit_before_init_ends_job
        spawned_ranks_share_memory_in_the_parent_directory
        ring_needs_only_the_variables_that_containers_forward;
}

#[test]
fn mpi4py_gathers_processor_names() {
    let Some(prefix) = find_conda_environment("openmpi") else { return };
    let program = "from mpi4py import MPI
hosts = MPI.COMM_WORLD.gather(MPI.Get_processor_name())
if hosts: print(*hosts)";
    let result =
        run_on_cluster(3, &format!("{RUN} '{}/bin/python' -c '{program}'", prefix.display()));
    assert_eq!(result.expect_success(), "n0 n0 n1 n2 n2\n");
}

#[test]
fn open_mpi_5_passes_messages_between_local_nodes() {
    let Some(mpi) = Mpi::from_conda("openmpi") else { return };
    let result = mpi.run_script("wireup run --local-nodes 2 -n 4 $ring");
    assert_eq!(result.expect_success(), "4 ranks, 2 here, sums 6 6\n");
}
