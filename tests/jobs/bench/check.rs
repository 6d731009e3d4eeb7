//! `wireup check`.

use crate::support::run_on_cluster;

#[test]
fn check_passes_a_healthy_cluster() {
    let result =
        run_on_cluster(4, "wireup check -H n0:2,n1,n2,n3 --plot out.svg && test -s out.svg");
    assert!(result.expect_success().ends_with("tested 6 of 6 links: 0 problems\n"), "{result:?}");
}

#[test]
fn check_names_blocked_pair_throttled_host_and_wrong_mtu() {
    for (fault, expected) in [
        ("$CLUSTER_SSH n2 ip route add blackhole 10.77.0.4", "n2 - n3: unreachable"),
        (
            "$CLUSTER_SSH n2 tc qdisc add dev eth0 root tbf rate 1mbit burst 4k latency 1s",
            "n2: slow",
        ),
        ("$CLUSTER_SSH n3 ip link set eth0 mtu 9000", "n3: the ends have MTU 1500 and 9000"),
    ] {
        let result = run_on_cluster(4, &format!("{fault}; wireup check -H n0,n1,n2,n3"));
        let expected = format!(": 1 problem\n{expected}");
        assert!(result.status == 1 && result.stdout.contains(&expected), "{result:?}");
    }
}

#[test]
fn check_names_every_unavailable_host_and_tests_the_others() {
    let result = run_on_cluster(4, "$CLUSTER_CABLE n2 down; wireup check -H n0,n8,n1,n2,n9,n3");
    let (_, problems) =
        result.stdout.split_once("tested 3 of 3 links: 3 problems\n").unwrap_or_default();
    let hosts = Vec::from_iter(problems.lines().map(|line| &line[..2]));
    assert!(result.status == 1 && hosts == ["n8", "n2", "n9"], "{result:?}");
}

#[test]
fn check_names_a_missing_device() {
    let result = run_on_cluster(1, "wireup check -H n0 --device absent0");
    assert!(result.status == 1 && result.stdout.contains("absent0"), "{result:?}");
}
