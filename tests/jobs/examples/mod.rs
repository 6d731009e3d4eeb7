//! The programs of `examples/`, which implement one scenario in each language.

use crate::support::{
    build_product,
    programs::{ROOT, build_pmix_program},
    python, run_locally,
};

#[track_caller]
fn assert_survivors_finish(prelude: &str, program: &str) {
    let run = "wireup run --keep-going --local-nodes 2 -n 3";
    let result =
        run_locally(&format!("{prelude}\n{run} {program} >out; status=$?; sort out; exit $status"));
    assert_eq!(
        result.expect_failure(9, &["rank 2"]).stdout,
        "rank 0: next is at port-4001, outlived rank 2\n\
         rank 1: next is at port-4002, outlived rank 2\n"
    );
}

#[test]
fn c_example_survives_a_lost_rank() {
    assert_survivors_finish("", &format!("'{}'", build_pmix_program("examples/survivor.c")));
}

#[test]
fn rust_example_survives_a_lost_rank() {
    let target_directory = build_product();
    assert_survivors_finish("", &format!("'{}/examples/survivor'", target_directory.display()));
}

#[test]
fn python_example_survives_a_lost_rank() {
    assert_survivors_finish(python::prelude(), &format!("python3 '{ROOT}/examples/survivor.py'"));
}
