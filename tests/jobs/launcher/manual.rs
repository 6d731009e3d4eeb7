//! Help texts, completions, manual pages and `wireup info`.

use crate::support::{run_locally, run_on_cluster};

#[test]
fn run_help_examples_are_valid() {
    let result = run_on_cluster(
        1,
        r"echo a >hosts
        wireup run --help | grep '^  wireup run' | sed 's/^ *wireup run//; s/  .*//' |
            while read -r example; do wireup run --dry-run $example; done",
    );
    assert_eq!(result.expect_success().matches("RANK").count(), 5, "{result:?}");
}

#[test]
fn bash_completes_flags_and_their_values() {
    let result = run_locally(
        r#"source <(wireup completions bash)
        complete_last() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _wireup wireup "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}"
        }
        complete_last wireup run --keep; complete_last wireup run --algorithm r"#,
    );
    assert_eq!(result.expect_success(), "--keep-going\nring\n");
}

#[test]
fn man_pages_describe_the_flags() {
    let result = run_locally(r"wireup man pages; test -s pages/wireup.1 && cat pages/wireup-run.1");
    assert!(result.expect_success().contains(r"\-\-local\-nodes"), "{result:?}");
}

#[test]
fn info_names_the_version_the_library_and_the_transport() {
    let result = run_locally("test -f \"$(wireup info --library)\" && wireup info");
    for expected in [env!("CARGO_PKG_VERSION"), "libpmix.so", "between nodes"] {
        assert!(result.expect_success().contains(expected), "{result:?}");
    }
}
