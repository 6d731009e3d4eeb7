//! `WIREUP_LOG` in a resource manager's environment.

use super::{build_test_program, slurm::run_with_slurm};
use crate::support::run_on_cluster;

#[test]
fn wireup_log_in_slurmd_logs_each_phase_on_each_host() {
    let script = "as_nobody srun -Q -N2 ./steps fence";
    let result = run_with_slurm(2, "WIREUP_LOG=info", &[&build_test_program("steps")], script);
    assert_eq!(result.status, 0, "{result:#?}");
    for host in ["n0", "n1"] {
        let is_logged = |prefix: &str, text: &str| {
            let prefix = format!("wireup: on {host}{prefix}");
            result.stderr.lines().any(|line| line.contains(&prefix) && line.contains(text))
        };
        assert!(is_logged(": ", "registered a namespace"), "{result:#?}");
        assert!(is_logged(", in slurm.pmix.", "wireup_agent"), "{result:#?}");
        for phase in ["the agent is ready", "passed the startup barrier", "exchanged addresses"] {
            assert!(is_logged(": ", phase), "no {phase:?} on {host}: {result:#?}");
        }
    }
}

#[test]
fn step_without_wireup_log_prints_nothing() {
    let result =
        run_with_slurm(2, "", &[&build_test_program("steps")], "srun -Q -N2 ./steps fence");
    assert_eq!((result.status, &*result.stderr), (0, ""), "{result:#?}");
}

#[test]
fn server_init_rejects_an_invalid_log_filter() {
    let host = build_test_program("unresponsive_host");
    let script = format!("WIREUP_LOG=verbose LD_PRELOAD=$(wireup info --library) '{host}' flood");
    let result = run_on_cluster(1, &script);
    let expected = "PMIx_server_init failed: invalid WIREUP_LOG filter \"verbose\"";
    assert!(result.status != 0 && result.stderr.contains(expected), "{result:?}");
}
