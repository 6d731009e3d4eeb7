//! Locality strings, such as `SK0:L30:L22:L12:CR2:HT4-5:NM0`. A string lists the logical indices of
//! the parts on which a process may run.

use crate::{CpuSet, Level, Machine};

/// Each level's tag in a string, and its bit in a [`Locality`].
const LEVELS: [(Level, &str, u16); 7] = [
    (Level::Package, "SK", 0x20),
    (Level::L3, "L3", 0x10),
    (Level::L2, "L2", 0x08),
    (Level::L1, "L1", 0x04),
    (Level::Core, "CR", 0x02),
    (Level::Thread, "HT", 0x01),
    (Level::Numa, "NM", 0x40),
];

/// A `pmix_locality_t`: the levels of the topology that two processes share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Locality(pub u16);

impl Locality {
    const SHARE_NODE: u16 = 0x4000;

    /// Compares the locality strings of two processes on one node. Returns `None` if either string
    /// is malformed.
    pub fn between(first: &str, second: &str) -> Option<Self> {
        let (first, second) = (parse_locality(first)?, parse_locality(second)?);
        let shared = first.iter().filter(|(bit, indices)| {
            second.iter().any(|(second_bit, second_indices)| {
                bit == second_bit && indices.intersects(second_indices)
            })
        });
        Some(Self(shared.fold(Self::SHARE_NODE, |bits, (bit, _)| bits | bit)))
    }
}

/// Returns each level's bit and indices. Some releases of OpenPMIx prefix the string with `hwloc:`.
fn parse_locality(text: &str) -> Option<Vec<(u16, CpuSet)>> {
    let parse_field = |field: &str| {
        let (tag, indices) = field.split_at_checked(2)?;
        let (.., bit) = LEVELS.iter().find(|(_, level_tag, _)| *level_tag == tag)?;
        Some((*bit, indices.parse().ok()?))
    };
    text.strip_prefix("hwloc:").unwrap_or(text).split_terminator(':').map(parse_field).collect()
}

impl Machine {
    /// Returns the locality string of a process bound to `cpus`. The string has no `hwloc:` prefix,
    /// because Open MPI would parse the prefix as a level.
    pub fn locality(&self, cpus: &CpuSet) -> String {
        let fields = LEVELS.iter().filter_map(|&(level, tag, _)| {
            let indices: CpuSet = self.find_intersecting_parts(level, cpus).collect();
            (!indices.is_empty()).then(|| format!("{tag}{indices}"))
        });
        fields.collect::<Vec<_>>().join(":")
    }

    /// Returns the logical indices of the parts at `level` that contain any of `cpus`.
    pub fn find_intersecting_parts(
        &self,
        level: Level,
        cpus: &CpuSet,
    ) -> impl Iterator<Item = usize> {
        let parts = self.parts(level).iter().enumerate();
        parts.filter(|(_, part)| part.cpus.intersects(cpus)).map(|(index, _)| index)
    }
}
