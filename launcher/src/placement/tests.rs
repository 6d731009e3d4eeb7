//! Tests of the initial placement.

use super::*;
use crate::hosts::{HostOrigin, parse_list};

const BY_SLOT: Mapping = Mapping {
    by: MapBy::Slot,
    rank_by: RankBy::Slot,
    ranks_per_node: None,
    ranks_per_object: None,
    oversubscribe: false,
    counts_cpus_as_slots: false,
    counts_threads_as_slots: false,
    prefers_capacity: false,
    fills_capacity: false,
};
const BY_NODE: Mapping = Mapping { by: MapBy::Node, rank_by: RankBy::Node, ..BY_SLOT };

/// Returns hosts whose names are not resolved.
fn parse_hosts(list: &str) -> Vec<Host> {
    let mark_allocated = |host| Host { origin: HostOrigin::Scheduler, ..host };
    parse_list(list).unwrap().into_iter().map(mark_allocated).collect()
}

/// Returns the host of each rank, or the error message. A count of 0 requests every slot.
fn place_ranks(list: &str, counts: &[u32], mapping: Mapping) -> String {
    let to_requirements =
        |&count| AppRequirements { rank_count: (count > 0).then_some(count), hosts: None };
    let apps: Vec<_> = counts.iter().map(to_requirements).collect();
    Placement::new(&parse_hosts(list), &apps, mapping).map_or_else(
        |error| error.to_string(),
        |placement| placement.iter_ranks().map(|(_, host, _)| host).collect(),
    )
}

#[test]
fn placement_maps_by_slot_or_round_robin() {
    assert_eq!(place_ranks("a:3,b:1,c:2", &[0], BY_SLOT), "aaabcc");
    assert_eq!(place_ranks("a:3,b:1,c:2", &[0], BY_NODE), "abcaca");
    assert_eq!(place_ranks("a:3,b:1,c:2", &[2], BY_NODE), "ab");
}

#[test]
fn placement_sums_the_entries_of_one_machine() {
    assert_eq!(place_ranks("a,b,A,me@a.cluster.test", &[0], BY_SLOT), "aaab");
}

#[test]
fn placement_enforces_only_stated_slots() {
    assert!(place_ranks("a:2,b:1", &[4], BY_SLOT).starts_with("cannot place 4 ranks in 3 free"));
    assert_eq!(place_ranks("a:2,b:1", &[6], Mapping { oversubscribe: true, ..BY_SLOT }), "aaaabb");
    assert_eq!(place_ranks("a,b,c", &[7], BY_SLOT), "aaabbcc");
    assert_eq!(place_ranks("a:1,b", &[4], BY_SLOT), "abbb");
}

#[test]
fn ranks_per_node_sets_and_limits_the_rank_count() {
    let two_per_node = Mapping { ranks_per_node: Some(2), ..BY_SLOT };
    assert_eq!(place_ranks("a:8,b", &[0], two_per_node), "aabb");
    assert_eq!(place_ranks("a:8,b", &[3], two_per_node), "aab");
    assert!(place_ranks("a:8,b", &[5], two_per_node).starts_with("5 ranks do not fit"));
    assert!(place_ranks("a:8,b:1", &[0], two_per_node).starts_with("cannot place 4 ranks"));
}

#[test]
fn apps_share_slots_unless_they_have_their_own_hosts() {
    assert_eq!(place_ranks("a:2,b:2", &[1, 0], BY_SLOT), "aabb");
    assert_eq!(place_ranks("a,b", &[3, 1], BY_SLOT), "aabb");
    assert!(place_ranks("a:2", &[0, 0], BY_SLOT).starts_with("cannot place 1 rank"));

    let apps = [
        AppRequirements::default(),
        AppRequirements { rank_count: None, hosts: Some(parse_hosts("b:1,a:1")) },
    ];
    let placement = Placement::new(&parse_hosts("a:1"), &apps, BY_SLOT).unwrap();
    let ranks: Vec<_> = placement.iter_ranks().map(|(_, host, app)| (host, app)).collect();
    assert_eq!((ranks, placement.node_count()), (vec![("a", 0), ("b", 1), ("a", 1)], 2));
}

#[test]
fn placement_error_names_the_exceeded_limit() {
    assert!(place_ranks("a", &[u32::MAX], BY_SLOT).contains("16777216"));
    assert!(place_ranks("a", &[70_000], BY_SLOT).contains("65535"));
}
