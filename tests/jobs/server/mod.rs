//! `libpmix.so.2` as the server of a resource manager, and as a tool.

mod callbacks;
mod logging;
mod resource_limits;
mod slurm;
mod tools;

use crate::support::programs::build_pmix_program;

/// Builds `c/NAME.c`.
fn build_test_program(name: &str) -> String {
    build_pmix_program(&format!("tests/jobs/server/c/{name}.c"))
}

/// The output of `wireup ps`, without its first line, for `steps stall` with two ranks on each of
/// n0 and n1.
const STALLED_PS_OUTPUT: &str = r#"  initialized: 0-1 on n0; 2-3 on n1
  group "all": 0-1 on n0; 2-3 on n1
  group "pair": 0-1 on n0
  destruct of group "all" waits for 3 on n1
"#;
