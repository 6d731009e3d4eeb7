//! Which host names are one machine, and which hosts become nodes.

use crate::support::run_on_cluster;

/// Adds the host name `$2`, with address `$3`, for the test host `$1`.
const ADD_NAME: &str = r#"add_name() {
    cp /run/cluster/$1 /run/cluster/$2
    [[ -z $3 ]] || echo "$3 $2" >>/run/hosts
}"#;

#[test]
fn host_that_shares_the_first_label_is_remote() {
    let result = run_on_cluster(
        3,
        &format!(
            "{ADD_NAME}; add_name n1 n0.east.test 10.77.0.2; add_name n2 n0.unresolved.test
            wireup run -H n0.east.test hostname; wireup run -H n0.unresolved.test hostname"
        ),
    );
    assert_eq!(result.expect_success(), "n1\nn2\n");
}

#[test]
fn second_address_and_ssh_alias_merge_with_their_host() {
    let result = run_on_cluster(
        3,
        &format!(
            "{ADD_NAME}; add_name n1 n1-ib 10.77.0.102; add_name n0 alias
            $CLUSTER_SSH n1 ip address add 10.77.0.102/24 dev eth0
            wireup run -H n0,n1,n2,n1-ib,alias sh -c 'echo $PMIX_RANK $(hostname) $MPI_LOCALNRANKS'"
        ),
    );
    assert_eq!(result.expect_sorted_lines(), ["0 n0 2", "1 n0 2", "2 n1 2", "3 n1 2", "4 n2 1"]);
}

#[test]
fn unreachable_host_without_ranks_does_not_fail_the_job() {
    let result = run_on_cluster(2, "wireup run -H n0,n1,n7 -n 2 echo ok");
    assert_eq!(result.expect_failure(0, &["cannot start on n7", "no ranks"]).stdout, "ok\nok\n");
}
