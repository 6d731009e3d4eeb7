//! Merges the nodes' [`CollectiveStatus`] reports, to find the ranks that a collective waits for.

use std::collections::BTreeMap;

use wireup_types::{
    Members,
    rank_list::{ProcLocator, RankListStyle},
};

use crate::status::CollectiveStatus;

/// An unfinished collective, as seen from all nodes.
#[derive(Debug, PartialEq, Eq)]
pub struct PendingCollective<'a> {
    /// Its description, such as `destruct of group "solver"`.
    pub operation: &'a str,
    /// The members that no node reported as arrived.
    pub missing: Members,
}

impl<'a> PendingCollective<'a> {
    /// Returns one entry for each collective in `statuses`, sorted by description.
    pub fn merge_statuses(statuses: &'a [CollectiveStatus]) -> Vec<Self> {
        let mut collectives = BTreeMap::new();
        for CollectiveStatus { id, operation, members, arrived } in statuses {
            let collective = (collectives.entry((operation, id)))
                .or_insert_with(|| Self { operation, missing: members.clone() });
            collective.missing = collective.missing.difference(arrived);
        }
        collectives.into_values().collect()
    }

    /// Formats one line, such as `fence 1 waits for rank 3 on n1`.
    pub fn format_line(&self, locator: &impl ProcLocator, style: RankListStyle) -> String {
        let Self { operation, missing } = self;
        match missing.is_empty() {
            true => format!("{operation} has all its members"),
            false => format!("{operation} waits for {}", missing.format_by_host(locator, style)),
        }
    }
}

#[test]
fn merge_statuses_counts_ranks_of_unreporting_nodes_as_missing() {
    let to_members = |ranks| Members::from_iter([(wireup_types::JobId(0), ranks)]);
    let statuses = [1..3, 4..8].map(|arrived| CollectiveStatus {
        id: 7,
        operation: "fence".into(),
        members: to_members(0..12),
        arrived: to_members(arrived),
    });
    let missing = to_members(0..1).union(&to_members(3..4)).union(&to_members(8..12));
    assert_eq!(
        PendingCollective::merge_statuses(&statuses),
        [PendingCollective { operation: "fence", missing }]
    );
}
