//! The modex: the committed values that a collective sends to other nodes, and those it receives.

use std::time::Duration;

use foldhash::HashMap;
use wireup_collectives::{Block, BulkLayout, OperationId, Outcome, Team};
use wireup_protocol::collective::Annotation;
use wireup_shm::Region;
use wireup_types::{NodeId, RegionId, limits::CONTRIBUTION_BYTES};

use super::deliveries::{Deliveries, Delivery};
use crate::{
    error::Result,
    interface::ClientId,
    jobs::Participants,
    store::{CommitLogs, Selection, Store, StoreExtent},
    timers::{Timer, Timers},
};

/// Any delay lets the driver wake the ranks first.
const INDEXING_DELAY: Duration = Duration::from_nanos(1);

/// What this node sends in a collective that is in flight.
struct Outgoing {
    /// The versions that the team has once the collective is complete.
    versions: Vec<(ClientId, u64)>,
    /// The entries of a bulk block. It is empty if the block was sent inline.
    bulk_selection: Selection,
}

pub(super) struct ModexState {
    local_node: NodeId,
    deliveries: Deliveries,
    outgoing: HashMap<OperationId, Outgoing>,
    /// The extent that the bulk allgather of a collective fills.
    extents: HashMap<OperationId, StoreExtent>,
    /// The registrations of those extents, in both directions.
    regions: HashMap<OperationId, RegionId>,
    operations: HashMap<RegionId, OperationId>,
}

impl ModexState {
    pub fn new(local_node: NodeId) -> Self {
        let (deliveries, outgoing, extents, regions, operations) = Default::default();
        Self { local_node, deliveries, outgoing, extents, regions, operations }
    }

    /// Returns the block of what the local members have committed and some node of their team lacks.
    /// Adds to `annotations` the earlier collectives that have delivered the rest.
    pub fn create_block(
        &mut self,
        (store, logs): (&Store, &CommitLogs),
        id: OperationId,
        Participants { team, clients }: &Participants,
        max_inline_bytes: usize,
        annotations: &mut Vec<Annotation>,
    ) -> Option<Block> {
        if clients.iter().all(|&client| logs.get(client).last_version() == 0) {
            return None;
        }
        let mut versions = self.deliveries.list_known_versions(team, clients, annotations);
        let (mut selection, mut free_bytes) = (Selection::default(), CONTRIBUTION_BYTES);
        for (client, version) in &mut versions {
            *version = logs.get(*client).select_from(*version, &mut free_bytes, &mut selection);
        }
        let (block, bulk_selection) = match selection.size_bytes() {
            0 => return None,
            size_bytes if size_bytes > max_inline_bytes => (Block::Bulk(size_bytes), selection),
            _ => (
                Block::Inline(selection.encode(store, self.local_node).into()),
                Selection::default(),
            ),
        };
        self.outgoing.insert(id, Outgoing { versions, bulk_selection });
        Some(block)
    }

    /// Whether this node has sent a block in the collective `id`, which is not complete.
    pub fn is_sending(&self, id: OperationId) -> bool {
        self.outgoing.contains_key(&id)
    }

    /// Returns the offsets of the entries that a bulk allgather may still have to copy.
    pub fn list_pins(&self) -> impl Iterator<Item = u64> {
        self.outgoing.values().flat_map(|outgoing| outgoing.bulk_selection.offsets()).copied()
    }

    /// Allocates the extent for a bulk allgather, and writes this node's block to its start. After a
    /// node is lost, it replaces the earlier extent.
    pub fn allocate_extent(
        &mut self,
        store: &mut Store,
        id: OperationId,
        local_bytes: usize,
        size_bytes: usize,
    ) -> Result<Region> {
        if let Some(extent) = self.extents.remove(&id) {
            store.free_extent(extent);
        }
        let extent =
            self.extents.entry(id).or_insert(store.allocate_extent(local_bytes, size_bytes)?);
        if let Some(Outgoing { bulk_selection, .. }) = self.outgoing.get(&id) {
            bulk_selection.encode_into(store, self.local_node, &extent.region, local_bytes);
        }
        Ok(extent.region.clone())
    }

    pub fn add_registration(&mut self, id: OperationId, region: RegionId) {
        self.regions.insert(id, region);
        self.operations.insert(region, id);
    }

    pub fn take_registration(&mut self, id: OperationId) -> Option<RegionId> {
        self.regions.remove(&id).inspect(|region| _ = self.operations.remove(region))
    }

    pub fn get_region(&self, id: OperationId) -> RegionId {
        self.regions[&id]
    }

    pub fn find_operation(&self, region: RegionId) -> Option<OperationId> {
        self.operations.get(&region).copied()
    }

    /// Makes the values that a completed collective has delivered visible to ranks: its
    /// inline blocks, and its extent if that is filled. The extent must be deregistered.
    pub fn publish(
        &mut self,
        store: &mut Store,
        timers: &mut Timers,
        id: OperationId,
        team: &Team,
        outcome: &Outcome<Annotation>,
    ) -> Result<()> {
        if let Some(Outgoing { versions, .. }) = self.outgoing.remove(&id) {
            let (team, timestamp) = (team.clone(), outcome.timestamp);
            self.deliveries.add(Delivery { team, id, timestamp, versions });
        }
        match (self.extents.remove(&id), outcome.bulk_layout) {
            (Some(extent), Some(BulkLayout::Padded(block_bytes)))
                if let Some(nodes) = team.to_range()
                    && outcome.lost.is_empty() =>
            {
                store.publish_block_array(extent, block_bytes, nodes, self.local_node)?;
                timers.start(INDEXING_DELAY, Timer::IndexBlockArray);
            }
            (Some(extent), Some(_)) => store.publish_extent(extent)?,
            (Some(extent), None) => store.free_extent(extent),
            (None, _) => {}
        }
        store.insert_blocks(&outcome.blocks)
    }

    pub fn has_extents(&self) -> bool {
        !self.extents.is_empty()
    }

    pub fn retained_count(&self) -> usize {
        self.outgoing.len() + self.extents.len() + self.regions.len()
    }
}
