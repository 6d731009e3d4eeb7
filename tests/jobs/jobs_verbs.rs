//! Runs whole jobs over a verbs device. `hw-tests/suite` runs these tests one at a time.

#[allow(dead_code, reason = "the other test binary uses the rest")]
mod support;

use support::{ScriptResult, programs::ROOT};

/// Runs `script`. `$PROGRAMS` is the directory of the C programs that `hw-tests/suite` has built.
fn run_on_hardware(script: &str) -> ScriptResult {
    assert!(
        std::env::var_os("PROGRAMS").is_some(),
        "CANNOT RUN: PROGRAMS is not set; run this test through hw-tests/suite"
    );
    support::run_locally(script)
}

/// Defines `count_sent_packets`, which prints the total number of packets sent by all RDMA ports.
const COUNTERS: &str = r#"
    count_sent_packets() { cat /sys/class/infiniband/*/ports/*/{hw_counters/sent_pkts,counters/port_xmit_packets} 2>/dev/null | awk '{ n += $1 } END { print n }'; }
"#;
/// The maximum payload of a packet, in bytes.
const MTU: u64 = 4096;

#[test]
#[ignore = "needs a verbs device"]
fn modex_uses_verbs_device_with_each_algorithm() {
    let (nodes, ranks, bytes) = (3, 6, 200_000);
    for algorithm in ["auto", "tree", "bruck", "ring"] {
        let result = run_on_hardware(&format!(
            "{COUNTERS} before=$(count_sent_packets)
            wireup run --local-nodes {nodes} -n {ranks} --transport verbs --algorithm {algorithm} \
                $PROGRAMS/pmix_bench 2 {bytes} >/dev/null && echo $(($(count_sent_packets) - before))"
        ));
        let packets: u64 = result.expect_success().trim().parse().unwrap();
        let min_packets = (nodes - 1) * ranks * bytes / MTU;
        println!("{algorithm}: {packets} packets sent, at least {min_packets} expected");
        assert!(
            packets >= min_packets,
            "{packets} packets sent, but the payload needs {min_packets}"
        );
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn job_finishes_with_64_kib_memlock_limit() {
    let result = run_on_hardware(
        "ulimit -l 64; [ $(id -u) != 0 ] || unprivileged='setpriv --bounding-set -ipc_lock'
        $unprivileged wireup run --local-nodes 3 -n 6 $PROGRAMS/pmix_bench 5 200000",
    );
    assert!(result.status == 0 && result.stdout.contains("destruct "), "{result:?}");
}

#[test]
#[ignore = "needs a verbs device"]
fn bench_reports_verbs_transport() {
    let result = run_on_hardware(
        "wireup bench --local-nodes 2 -n 2 --transport verbs --iterations 5 --format csv",
    );
    assert_eq!(result.expect_success().matches(",verbs,").count(), 4, "{result:?}");
}

#[test]
#[ignore = "needs a verbs device"]
fn destruct_posts_two_work_requests_per_node_and_large_modex_is_zero_copy() {
    let (nodes, size) = (4, 256 << 10);
    let read_counters = |flags: &str, name: &str| {
        let result = run_on_hardware(&format!(
            "wireup bench --local-nodes {nodes} -N 1 --transport verbs --format json {flags}"
        ));
        let rows: serde_json::Value = serde_json::from_str(result.expect_success()).unwrap();
        println!("{rows}");
        name.split(' ').map(|name| rows[0][name].as_u64().unwrap()).collect::<Vec<_>>()
    };
    // The bound allows for the measured calls plus the first call, a barrier, and the final
    // acknowledgements of both.
    let destructs = read_counters("--operations destruct --iterations 200", "messages");
    assert!(destructs[0] <= 2 * (nodes - 1) * (200 + 4), "{destructs:?}");
    let bytes = read_counters(
        &format!("--operations modex --sizes {size} --iterations 1"),
        "bytes_placed bytes_copied",
    );
    assert!(bytes[0] >= 2 * nodes * (nodes - 1) * size && bytes[1] < size / 10, "{bytes:?}");
}

#[test]
#[ignore = "needs a verbs device"]
fn destruct_scenarios_pass_over_verbs() {
    for (victim, flags) in [(1, "--local-nodes 2"), (0, "--local-nodes 4 --algorithm ring")] {
        let runner = format!("{ROOT}/tests/jobs/pmix/run-scenarios");
        let result = run_on_hardware(&format!(
            "CONCURRENCY=2 VICTIM={victim} '{runner}' $PROGRAMS/destruct --transport verbs {flags}"
        ));
        assert!(result.expect_success().ends_with(" passed\n"), "{result:?}");
    }
}

/// Tests that need two machines and reconfigure their network.
mod guest {
    use super::*;

    /// Runs the shell command `inject_fault` during a job on both guests, and asserts that all four
    /// ranks survive and agree.
    fn assert_job_survives(flags: &str, inject_fault: &str) -> ScriptResult {
        let result = run_on_hardware(&format!(
            "{COUNTERS} before=$(count_sent_packets)
            has_traffic() {{ grep -qs started log && (($(count_sent_packets) > before + 100)); }}
            set -o pipefail
            {{ wait_until has_traffic || exit; {inject_fault} }} |
                wireup run -H n0:2,n1:2 --launch-agent $GUEST_SSH --interface wire0 --wdir / --node-timeout 60 \
                    {flags} $PROGRAMS/chaos 0 40 >log && grep survived log | uniq -c | awk '{{ print $1, $3 }}'"
        ));
        assert!(result.status == 0 && result.stdout == "4 4\n", "{result:?}");
        result
    }

    #[test]
    #[ignore = "needs a pair of guests"]
    fn job_finishes_under_packet_loss() {
        let format_netem_command = |change| {
            format!("for host in n0 n1; do $GUEST_SSH $host tc qdisc {change} </dev/null; done")
        };
        run_on_hardware(&format_netem_command("add dev wire0 root netem loss 5%")).expect_success();
        assert_job_survives("--transport verbs", "");
        let dropped = run_on_hardware(&format!(
            "tc -s qdisc show dev wire0; {}",
            format_netem_command("del dev wire0 root")
        ));
        assert!(!dropped.expect_success().contains("dropped 0,"), "{dropped:?}");
    }

    /// Defines `add_device N`, which creates the device `rxeN` on the new interface `railN`.
    const ADD_DEVICE: &str = r#"add_device() {
        ip link add rail$1 up mtu 4200 type dummy && ip addr add 10.80.$1.1/24 dev rail$1 &&
            rdma link add rxe$1 type rxe netdev rail$1
    }"#;

    #[test]
    #[ignore = "needs a pair of guests"]
    fn job_stripes_over_two_rails_and_survives_the_loss_of_either() {
        let result = run_on_hardware(&format!(
            r#"{ADD_DEVICE}; add_device 6; add_device 7
            trap 'touch stop; wait; ip link del rail6; ip link del rail7' EXIT
            count_packets() {{ cat /sys/class/infiniband/rxe$1/ports/1/hw_counters/sent_pkts; }}
            has_sent() {{ (($(count_packets $1) > $2 + 300)); }}
            wait_for_packets() {{ for n; do wait_until has_sent $n $(count_packets $n) || exit; done; }}
            has_rounds() {{ (($(wc -l <log) > $1 + 1)); }}
            wireup run --local-nodes 2 -n 2 --transport verbs --device rxe6,rxe7 --node-timeout 60 \
                $PROGRAMS/modex_loop 2200000 >log &
            wait_for_packets 6 7
            for lost in 6 7; do
                ip link set rail$lost down
                wait_until has_rounds $(wc -l <log) || exit
                wait_for_packets $((13 - lost))
                ip link set rail$lost up
                wait_for_packets 6 7
            done
            touch stop; wait $!"#
        ));
        assert!(result.status == 0 && !result.stderr.contains("TCP"), "{result:?}");
    }

    #[test]
    #[ignore = "needs a pair of guests"]
    fn job_finishes_on_tcp_if_arp_is_unanswered() {
        // Without its local route, the device's address must be resolved on an interface that drops
        // every packet.
        let result = run_on_hardware(&format!(
            r#"{ADD_DEVICE}; add_device 8; trap 'touch stop; wait; ip link del rail8' EXIT
            ip link set rail8 arp on; ip route del local 10.80.8.1 dev rail8 table local
            wireup run --local-nodes 6 -n 6 --device rxe8 $PROGRAMS/modex_loop 100 >log 2>errors &
            until test -s log && grep -q 'using TCP' errors; do kill -0 $! || break; sleep 1; done
            touch stop; wait $! || {{ cat errors; false; }}"#
        ));
        assert_eq!(result.expect_success(), "");
    }

    #[test]
    #[ignore = "needs a pair of guests"]
    fn job_finishes_after_device_removal() {
        // Without arp_ignore, wire0 would answer ARP requests for the new address, and its RDMA
        // device would receive the packets.
        run_on_hardware(
            r#"for n in 0 1; do $GUEST_SSH n$n "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore &&
                ip link add removable link wire0 up type macvlan &&
                ip addr add 10.79.0.$((n + 1))/24 dev removable && rdma link add rxe9 type rxe netdev removable" </dev/null
            done"#,
        )
        .expect_success();
        let result = assert_job_survives(
            "--transport verbs --device rxe9",
            "$GUEST_SSH n1 'ip link del removable' </dev/null;",
        );
        run_on_hardware("ip link del removable").expect_success();
        assert!(result.stderr.contains("TCP"), "{result:?}");
    }
}
