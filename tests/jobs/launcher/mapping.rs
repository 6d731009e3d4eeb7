//! Mapping by the topologies of the hosts themselves.

use crate::support::{programs::ROOT, run_on_cluster};

/// Writes `./login`, a launch agent under which n1 has no GPU and n2 has four.
/// It records each login in `logins`.
fn write_launch_agent() -> String {
    format!(
        r#"cat >login <<END
#!/bin/sh
echo \$1 >>$PWD/logins
[ \$1 = n1 ] && machine=split-l3 || machine=four-gpus
exec $CLUSTER_SSH \$1 "export HWLOC_XMLFILE={ROOT}/topology/tests/machines/\$machine.xml; \$2"
END
        chmod +x login; export WIREUP_LAUNCH_AGENT=$PWD/login"#
    )
}

#[test]
fn ppr_counts_the_objects_of_each_host() {
    let cpus = wireup_topology::CpuSet::of_this_thread().unwrap();
    let first_cpu = cpus.iter().next().unwrap();
    // n1 starts n2, so only the login to n2 may be restricted.
    let script = format!(
        r#"printf '%s\n' '#!/bin/sh' '[ $1 = n2 ] && prefix="taskset -c {first_cpu}"' \
            "exec \$prefix $CLUSTER_SSH \"\$@\"" >login; chmod +x login
        wireup run -H n1,n2 --launch-agent $PWD/login --launch-fanout 1 --map-by ppr:1:hwthread \
            hostname | sort | uniq -c | xargs"#
    );
    assert_eq!(run_on_cluster(3, &script).expect_success(), format!("{} n1 1 n2\n", cpus.len()));
}

#[test]
fn job_that_needs_no_topology_logs_in_once() {
    let script = format!("{}\nwireup run -H n1,n2 -N 2 true && cat logins", write_launch_agent());
    assert_eq!(run_on_cluster(3, &script).expect_sorted_lines(), ["n1", "n2"]);
}

#[test]
fn nearest_gpu_narrows_the_visibility_list_of_each_rank() {
    let script = format!(
        "{}\nCUDA_VISIBLE_DEVICES=2,0 wireup run -H n2 --nearest-gpu --bind-to none \
         sh -c 'echo $PMIX_RANK $CUDA_VISIBLE_DEVICES $UCX_NET_DEVICES'",
        write_launch_agent()
    );
    assert_eq!(run_on_cluster(3, &script).expect_sorted_lines(), ["0 2 mlx5_0:1", "1 0 mlx5_2:1"]);
}

#[test]
fn failed_probe_names_the_host() {
    let run_job = |flags: &str| {
        run_on_cluster(3, &format!("{}\nwireup run -H n1,n2 {flags} true", write_launch_agent()))
    };
    run_job("--nearest-gpu").expect_failure(1, &["on n1", "no GPU is visible"]);
    run_job("--npersocket 1 --launch-agent false").expect_failure(1, &["on n", "false exited"]);
}
