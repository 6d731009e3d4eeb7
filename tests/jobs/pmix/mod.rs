//! Runs C programs against `libpmix.so.2` under `wireup run`.

mod allgather;
mod failures;
mod limits;
mod memory_usage;
mod mpi;
mod pmi;
mod preload;
mod scenarios;
mod services;
mod stalls;
mod topology;
mod waits;

use crate::support::programs::build_pmix_program;

/// The directory that contains this file.
const TEST_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/pmix");

/// Compiles `c/{name}.c` and returns the path of the executable.
fn build_program(name: &str) -> String {
    build_pmix_program(&format!("tests/jobs/pmix/c/{name}.c"))
}
