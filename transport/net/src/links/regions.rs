//! The registered buffers, each with the peers that may write to it.

use foldhash::HashMap;

use wireup_shm::Region;
use wireup_types::{NodeId, RegionId};

#[derive(Default)]
pub(super) struct RegionTable {
    registered: HashMap<RegionId, (Vec<NodeId>, Region)>,
    last_id: u32,
}

impl RegionTable {
    pub fn register(&mut self, writer: NodeId, region: Region) -> RegionId {
        self.last_id = self.last_id.wrapping_add(1);
        self.registered.insert(RegionId(self.last_id), (vec![writer], region));
        RegionId(self.last_id)
    }

    pub fn add_writer(&mut self, id: RegionId, writer: NodeId) {
        self.registered.entry(id).and_modify(|(writers, _)| writers.push(writer));
    }

    pub fn deregister(&mut self, id: RegionId) {
        self.registered.remove(&id);
    }

    pub fn get(&self, id: RegionId) -> Option<&Region> {
        self.registered.get(&id).map(|(_, region)| region)
    }

    /// Whether `peer` may write to any buffer.
    #[inline]
    pub fn has_writer(&self, peer: NodeId) -> bool {
        self.registered.values().any(|(writers, _)| writers.contains(&peer))
    }

    pub fn writable_by(&self, peer: NodeId, id: RegionId) -> Option<&Region> {
        let (writers, region) = self.registered.get(&id)?;
        writers.contains(&peer).then_some(region)
    }
}
