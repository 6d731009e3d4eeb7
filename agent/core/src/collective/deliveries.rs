//! Records which versions of the local ranks' values other nodes have, so that a collective sends
//! only what some node of its team lacks.

use foldhash::HashMap;
use wireup_collectives::{LamportTime, OperationId, Team};
use wireup_protocol::collective::Annotation;

use crate::interface::ClientId;

/// A set of deliveries, with one bit for each index.
type DeliverySet = u32;
/// Forgetting a delivery only makes a later collective send some values again.
const MAX_DELIVERIES: usize = DeliverySet::BITS as usize;

/// A completed collective. A node of `team` that has completed it too has `versions`.
pub(super) struct Delivery {
    pub team: Team,
    pub id: OperationId,
    pub timestamp: LamportTime,
    /// In ascending order of client.
    pub versions: Vec<(ClientId, u64)>,
}

impl Delivery {
    fn find_version(&self, client: ClientId) -> Option<u64> {
        let index = self.versions.binary_search_by_key(&client, |&(client, _)| client).ok()?;
        Some(self.versions[index].1)
    }

    fn supersedes(&self, other: &Self) -> bool {
        other.versions.iter().all(|&(client, version)| self.find_version(client) >= Some(version))
            && self.team.includes(&other.team)
    }
}

/// The deliveries, oldest first.
#[derive(Default)]
pub(super) struct Deliveries(Vec<Delivery>);

impl Deliveries {
    pub fn add(&mut self, delivery: Delivery) {
        self.0.retain(|old| !delivery.supersedes(old));
        if self.0.len() == MAX_DELIVERIES {
            let get_weight = |&index: &usize| {
                let Delivery { team, versions, .. } = &self.0[index];
                team.nodes().len() * versions.len()
            };
            let least_useful = (0..self.0.len()).min_by_key(get_weight);
            self.0.remove(least_useful.expect("the list is full"));
        }
        self.0.push(delivery);
    }

    /// Returns, for each of `clients`, a version up to which all nodes of `team` have its values.
    /// Adds an [`Annotation::Follows`] to `annotations` for each delivery on which that relies.
    pub fn list_known_versions(
        &self,
        team: &Team,
        clients: &[ClientId],
        annotations: &mut Vec<Annotation>,
    ) -> Vec<(ClientId, u64)> {
        let (mut covers, mut followed) = (HashMap::default(), 0);
        let find_known_version = |&client: &ClientId| {
            let has_client = |&index: &usize| self.0[index].find_version(client).is_some();
            let candidates = (0..self.0.len()).filter(has_client).map(|index| 1 << index).sum();
            let cover =
                *covers.entry(candidates).or_insert_with(|| self.find_cover(team, candidates));
            followed |= cover;
            let versions =
                self.list(cover).filter_map(|(_, delivery)| delivery.find_version(client));
            (client, versions.min().unwrap_or(0))
        };
        let versions = clients.iter().map(find_known_version).collect();
        for (_, delivery) in self.list(followed) {
            annotations.push(Annotation::Follows(delivery.id, delivery.timestamp));
        }
        versions
    }

    /// Returns the deliveries in `set` with their indexes, newest first.
    fn list(&self, set: DeliverySet) -> impl Iterator<Item = (usize, &Delivery)> {
        self.0.iter().enumerate().rev().filter(move |(index, _)| set >> index & 1 == 1)
    }

    /// Returns the newest of `candidates` whose teams together include `team`, or else none.
    fn find_cover(&self, team: &Team, candidates: DeliverySet) -> DeliverySet {
        let (mut cover, mut uncovered) = (0, None);
        for (index, delivery) in self.list(candidates) {
            if delivery.team.includes(team) {
                return 1 << index;
            }
            let uncovered = uncovered.get_or_insert_with(|| team.nodes().to_vec());
            let count = uncovered.len();
            uncovered.retain(|&node| !delivery.team.contains(node));
            cover |= DeliverySet::from(uncovered.len() < count) << index;
            if uncovered.is_empty() {
                return cover;
            }
        }
        0
    }
}

#[cfg(test)]
mod tests {
    use wireup_types::NodeId;

    use super::*;

    const CLIENT: ClientId = ClientId(0);

    fn create_team(nodes: &[u32]) -> Team {
        nodes.iter().copied().map(NodeId).collect()
    }

    fn add_delivery(deliveries: &mut Deliveries, nodes: &[u32], version: u64) {
        let (id, timestamp) = (OperationId([0; 16]), LamportTime(version));
        let (team, versions) = (create_team(nodes), vec![(CLIENT, version)]);
        deliveries.add(Delivery { team, id, timestamp, versions });
    }

    /// Returns the known version, and the number of deliveries on which it relies.
    fn find_known_version(deliveries: &Deliveries, nodes: &[u32]) -> (u64, usize) {
        let mut annotations = Vec::new();
        let versions =
            deliveries.list_known_versions(&create_team(nodes), &[CLIENT], &mut annotations);
        (versions[0].1, annotations.len())
    }

    #[test]
    fn list_known_versions_returns_the_version_of_the_node_that_has_least() {
        let mut deliveries = Deliveries::default();
        add_delivery(&mut deliveries, &[0, 1, 2, 3], 1);
        add_delivery(&mut deliveries, &[0, 1], 2);
        add_delivery(&mut deliveries, &[0, 2], 3);
        assert_eq!(find_known_version(&deliveries, &[0, 2]), (3, 1));
        assert_eq!(find_known_version(&deliveries, &[0, 1, 2]), (2, 2));
        assert_eq!(find_known_version(&deliveries, &[0, 1, 3]), (1, 1));
        assert_eq!(find_known_version(&deliveries, &[0, 1, 4]), (0, 0));
    }

    #[test]
    fn add_keeps_the_largest_team_when_the_list_is_full() {
        let mut deliveries = Deliveries::default();
        add_delivery(&mut deliveries, &Vec::from_iter(0..100), 1);
        (1..100).for_each(|node| add_delivery(&mut deliveries, &[0, node], u64::from(node) + 1));
        assert_eq!(deliveries.0.len(), MAX_DELIVERIES);
        assert_eq!(find_known_version(&deliveries, &[0, 1]), (1, 1));
    }
}
