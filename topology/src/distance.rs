//! The distance between a CPU set and a device.

use std::ops::RangeInclusive;

use crate::{CpuSet, Device, DeviceTypes, Machine};

/// A `pmix_device_distance_t`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Distance {
    /// The device's cluster-wide identifier.
    pub uuid: String,
    /// The device's operating-system name.
    pub name: String,
    /// The device's type, with exactly one bit set.
    pub kind: DeviceTypes,
    /// The distance from the nearest CPU of the set.
    pub min: u16,
    /// The distance from the farthest CPU of the set.
    pub max: u16,
}

/// Selects devices.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The device types to select. `None` selects every type.
    pub types: Option<DeviceTypes>,
    /// The device names or UUIDs to select. An empty list selects every device.
    pub ids: Vec<String>,
}

impl Device {
    /// Returns the distances from the nearest and the farthest of `cpus`, or `None` if `cpus` is
    /// empty or is not a subset of the machine's CPUs.
    pub fn distance(&self, cpus: &CpuSet) -> Option<RangeInclusive<u16>> {
        let (_, min) =
            self.cpu_distances.iter().find(|(local_cpus, _)| cpus.intersects(local_cpus))?;
        let (_, max) =
            self.cpu_distances.iter().find(|(local_cpus, _)| cpus.is_subset(local_cpus))?;
        Some(*min..=*max)
    }
}

impl Machine {
    /// Returns the distances from `cpus` to the devices that `filter` selects. An empty `cpus`
    /// means all CPUs. `host` is the machine's host name. Returns `None` if the machine has none of
    /// `cpus`.
    pub fn distances(&self, cpus: &CpuSet, filter: &Filter, host: &str) -> Option<Vec<Distance>> {
        let cpus = if cpus.is_empty() { self.cpus.clone() } else { cpus.intersection(&self.cpus) };
        let measure_device = |device: &Device| {
            let kind = device.types.first_among(filter.types.unwrap_or(DeviceTypes::ALL))?;
            let (uuid, name) = (device.uuid(host), &device.name);
            let matches_device =
                |id: &String| id.eq_ignore_ascii_case(name) || id.eq_ignore_ascii_case(&uuid);
            if !filter.ids.is_empty() && !filter.ids.iter().any(matches_device) {
                return None;
            }
            let (min, max) = device.distance(&cpus)?.into_inner();
            Some(Distance { uuid, name: name.clone(), kind, min, max })
        };
        (!cpus.is_empty()).then(|| self.devices.iter().filter_map(measure_device).collect())
    }
}
