//! Selects the ports and GIDs that a node offers to its peers, and logs the reasons.

use std::{cmp::Reverse, fmt};

use serde::{Deserialize, Serialize};
use tracing::{Level, info};

use super::{
    DeviceReport, GidKind, GidReport, PortReport, VerbsUnavailable,
    inventory::{
        describe_device, format_memlock_advice, get_memlock_limit, list_devices, sort_by_locality,
        unknown_device,
    },
};
use wireup_types::{LinkSettings, MAX_RAILS, Transport};

/// Below this `RLIMIT_MEMLOCK`, a large modex cannot be registered.
pub const RECOMMENDED_MEMLOCK: u64 = 64 << 20;

/// This machine's verbs devices, and what a job would do with them.
#[derive(Clone, Debug)]
pub struct DeviceInventory {
    /// The devices that libibverbs lists.
    pub devices: Vec<DeviceReport>,
    /// The port that a job with default settings would try first.
    pub selection: Option<PortSelection>,
    /// How many bytes a process may pin, if that is limited.
    pub memlock: Option<u64>,
    /// What would prevent or limit the use of verbs.
    pub problems: Vec<String>,
}

/// A device, port and GID to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortSelection {
    /// The device's name.
    pub device: String,
    /// The port.
    pub port: PortReport,
    /// The GID.
    pub gid: GidReport,
}

impl PortSelection {
    pub(crate) fn get_rank(&self) -> PortRank {
        PortRank::new(&self.port, &self.gid)
    }

    /// Whether a queue pair on `self` stays valid if the port is now described by `other`.
    pub(crate) fn has_same_address(&self, other: &Self) -> bool {
        let (old, new) = (&self.port, &other.port);
        (&self.device, self.gid, old.number, old.lid, old.mtu, &old.partition_keys)
            == (&other.device, other.gid, new.number, new.lid, new.mtu, &new.partition_keys)
    }
}

impl fmt::Display for PortSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}, {}", self.device, self.port.number, self.gid)
    }
}

/// Opens each device in turn and describes it.
pub fn query_devices() -> DeviceInventory {
    let (devices, ports) = match list_devices(None) {
        Ok(list) => {
            let devices: Vec<_> = sort_by_locality(&list).iter().map(describe_device).collect();
            let ports = select_ports(&devices, Constraints::default());
            (devices, ports)
        }
        Err(reason) => (Vec::new(), Err(reason)),
    };
    let memlock = get_memlock_limit();
    let low_memlock = memlock.filter(|&limit| limit < RECOMMENDED_MEMLOCK && !devices.is_empty());
    let error = ports.as_ref().err().map(VerbsUnavailable::to_string);
    let problems = error.into_iter().chain(low_memlock.map(format_memlock_advice)).collect();
    DeviceInventory { devices, selection: ports.into_iter().flatten().next(), memlock, problems }
}

/// Returns the ports that links with `settings` would use, the best first. A machine without RDMA
/// hardware has none, which is an error only if `settings` ask for verbs or for a device.
pub fn list_usable_ports(settings: &LinkSettings) -> Result<Vec<PortSelection>, String> {
    let requested = settings.devices.first().map(String::as_str);
    match super::check_hardware(requested).and_then(|()| scan_ports(settings, true)) {
        Err(reason) if reason.is_expected() && settings.transport != Transport::Verbs => {
            Ok(Vec::new())
        }
        result => result.map_err(|reason| reason.to_string()),
    }
}

/// Returns the ports that `settings` allow, the best first. Opening each device takes milliseconds.
/// With `requires_all_devices`, every named device must exist.
pub(crate) fn scan_ports(
    settings: &LinkSettings,
    requires_all_devices: bool,
) -> Result<Vec<PortSelection>, VerbsUnavailable> {
    let list = list_devices(settings.devices.first().map(String::as_str))?;
    let names: Vec<_> = list.iter().map(|device| device.name()).collect();
    let unknown_name = settings.devices.iter().find(|name| !names.contains(name));
    if let Some(name) = unknown_name.filter(|_| requires_all_devices) {
        return Err(unknown_device(name, format!("choose from {}", names.join(", "))));
    }
    let mut devices = Vec::new();
    for device in sort_by_locality(&list) {
        if settings.devices.is_empty() || settings.devices.contains(&device.name()) {
            devices.push(describe_device(&device));
        } else if requires_all_devices {
            info!("skipped {}: another device was requested", device.name());
        }
    }
    let constraints =
        Constraints { port_number: settings.device_port, gid_index: settings.gid_index };
    let ports = select_ports(&devices, constraints)?;
    if requires_all_devices && tracing::enabled!(Level::INFO) {
        explain_selection(&devices, constraints, &ports).iter().for_each(|line| info!("{line}"));
    }
    Ok(ports)
}

/// The port and GID that the user has requested, if any.
#[derive(Clone, Copy, Default)]
pub(super) struct Constraints {
    port_number: Option<u8>,
    gid_index: Option<u8>,
}

impl Constraints {
    /// Returns why `gid` of `port` cannot be used, or `None` if it can.
    fn find_violation(self, port: &PortReport, gid: &GidReport) -> Option<&'static str> {
        if !port.active {
            Some("the port is not active")
        } else if self.port_number.is_some_and(|number| number != port.number) {
            Some("another port was requested")
        } else if self.gid_index.is_some_and(|index| index != gid.index) {
            Some("another GID index was requested")
        } else {
            None
        }
    }
}

/// The rank of a port with one of its GIDs. The lowest is preferred, and the fields are compared in
/// order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PortRank {
    is_roce_v1: bool,
    /// An Ethernet port that has only a link-local address is usually not configured for RoCE.
    is_link_local: bool,
    rate_mbps: Reverse<u32>,
    is_ethernet: bool,
    is_ipv6: bool,
}

impl PortRank {
    fn new(port: &PortReport, gid: &GidReport) -> Self {
        let (ipv4, is_ethernet) = (gid.address.to_ipv4_mapped(), gid.kind != GidKind::InfiniBand);
        let is_link_local =
            gid.address.is_unicast_link_local() || ipv4.is_some_and(|ipv4| ipv4.is_link_local());
        Self {
            is_roce_v1: gid.kind == GidKind::RoceV1,
            is_link_local: is_ethernet && is_link_local,
            rate_mbps: Reverse(port.rate_mbps),
            is_ethernet,
            is_ipv6: is_ethernet && ipv4.is_none(),
        }
    }

    /// Names the first criterion by which `selected` is preferred to this.
    fn explain_rejection(self, selected: Self) -> &'static str {
        if self.is_roce_v1 != selected.is_roce_v1 {
            "RoCE v2 is preferred to RoCE v1"
        } else if self.is_link_local != selected.is_link_local {
            "a routable address is preferred to a link-local one"
        } else if self.is_ipv6 != selected.is_ipv6 {
            "IPv4 is preferred to IPv6"
        } else {
            "an equivalent GID has a lower index"
        }
    }
}

/// Returns each usable port with its best GID. Among equals, the order is that of `devices`.
pub(super) fn select_ports(
    devices: &[DeviceReport],
    constraints: Constraints,
) -> Result<Vec<PortSelection>, VerbsUnavailable> {
    let mut selections = Vec::new();
    for device in devices {
        for port in device.ports.iter().flatten() {
            let gids =
                port.gids.iter().filter(|gid| constraints.find_violation(port, gid).is_none());
            if let Some(&gid) = gids.min_by_key(|gid| PortRank::new(port, gid)) {
                let (device, port) = (device.name.clone(), port.clone());
                selections.push(PortSelection { device, port, gid });
            }
        }
    }
    selections.sort_by_key(PortSelection::get_rank);
    selections.truncate(MAX_RAILS);
    if !selections.is_empty() {
        return Ok(selections);
    }
    let reasons: Vec<_> =
        devices.iter().map(|device| explain_unusable(device, constraints)).collect();
    Err(VerbsUnavailable::NoActivePort(format!("{}; see `wireup info`", reasons.join("; "))))
}

/// Explains why `device` has no GID that satisfies `constraints`.
fn explain_unusable(
    DeviceReport { name, ports }: &DeviceReport,
    constraints: Constraints,
) -> String {
    match ports {
        Err(reason) => format!("{name}: {reason}"),
        Ok(_) => format!(
            "{name} has no active port{} with a GID{}",
            constraints.port_number.map(|number| format!(" {number}")).unwrap_or_default(),
            constraints.gid_index.map(|index| format!(" at index {index}")).unwrap_or_default(),
        ),
    }
}

/// Returns one line for each rejected device or GID, and then one for each of `selections`.
fn explain_selection(
    devices: &[DeviceReport],
    constraints: Constraints,
    selections: &[PortSelection],
) -> Vec<String> {
    let mut lines = Vec::new();
    for device @ DeviceReport { name, ports } in devices {
        if ports.iter().flatten().all(|port| port.gids.is_empty()) {
            lines.push(format!("rejected a device: {}", explain_unusable(device, constraints)));
        }
        for port in ports.iter().flatten() {
            let selected = selections
                .iter()
                .find(|selection| selection.device == *name && selection.port == *port);
            for gid in &port.gids {
                let reason = match (constraints.find_violation(port, gid), selected) {
                    (Some(violation), _) => violation,
                    (None, None) => "enough better ports are available",
                    (None, Some(selected)) if selected.gid == *gid => continue,
                    (None, Some(selected)) => {
                        PortRank::new(port, gid).explain_rejection(selected.get_rank())
                    }
                };
                lines.push(format!("rejected {name} port {}, {gid}: {reason}", port.number));
            }
        }
    }
    for (selection, position) in selections.iter().zip(1..) {
        let (PortReport { mtu, rate_mbps, .. }, count) = (&selection.port, selections.len());
        let rate = f64::from(*rate_mbps) / 1e3;
        lines.push(format!(
            "selected {selection}, MTU {mtu}, {rate} Gb/s: it ranks {position} of {count}"
        ));
    }
    lines
}

#[cfg(test)]
pub(super) mod tests {
    use super::{GidKind::*, *};

    pub fn build_device(name: &str, rate_gbps: u32, gids: &[(&str, GidKind)]) -> DeviceReport {
        let build_entry = |(index, &(address, kind)): (u8, &(&str, _))| GidReport {
            index,
            address: address.parse().unwrap(),
            kind,
        };
        let port = PortReport {
            number: 1,
            active: rate_gbps > 0,
            lid: (gids[0].1 == InfiniBand).then_some(7),
            mtu: 1024,
            rate_mbps: rate_gbps * 1000,
            partition_keys: vec![0xffff],
            gids: (0..).zip(gids).map(build_entry).collect(),
            ..PortReport::default()
        };
        DeviceReport { name: name.into(), ports: Ok(vec![port]) }
    }

    fn build_devices() -> [DeviceReport; 3] {
        let roce = [
            ("fe80::1", RoceV2),
            ("::ffff:10.0.0.1", RoceV1),
            ("fd00::1", RoceV2),
            ("::ffff:10.0.0.1", RoceV2),
        ];
        let infiniband = [("fe80::2", InfiniBand)];
        [
            build_device("down", 0, &infiniband),
            build_device("roce", 100, &roce),
            build_device("ib", 100, &infiniband),
        ]
    }

    #[test]
    fn select_ports_follows_preference_order_unless_constrained() {
        let devices = build_devices();
        let select = |device_count, gid_index| {
            select_ports(&devices[..device_count], Constraints { port_number: None, gid_index })
                .map(|ports| (ports[0].device.clone(), ports[0].gid.index))
        };
        assert_eq!(select(3, None).unwrap(), ("ib".into(), 0));
        assert_eq!(select(2, None).unwrap(), ("roce".into(), 3));
        assert_eq!(select(3, Some(1)).unwrap(), ("roce".into(), 1));
        let error = select(2, Some(9)).unwrap_err().to_string();
        assert!(error.contains("roce has no active port with a GID at index 9"), "{error}");
    }

    #[test]
    fn explain_selection_gives_reason_for_each_rejection() {
        let [down, roce, _] = build_devices();
        let broken = DeviceReport { name: "broken".into(), ports: Err("cannot open".into()) };
        let (devices, constraints) = ([broken, down, roce], Constraints::default());
        let selections = select_ports(&devices, constraints).unwrap();
        let expected = [
            "rejected a device: broken: cannot open",
            "rejected down port 1, GID 0 (fe80::2, InfiniBand): the port is not active",
            "rejected roce port 1, GID 0 (fe80::1, RoCE v2): a routable address is preferred to a \
             link-local one",
            "rejected roce port 1, GID 1 (10.0.0.1, RoCE v1): RoCE v2 is preferred to RoCE v1",
            "rejected roce port 1, GID 2 (fd00::1, RoCE v2): IPv4 is preferred to IPv6",
            "selected roce port 1, GID 3 (10.0.0.1, RoCE v2), MTU 1024, 100 Gb/s: it ranks 1 of 1",
        ];
        assert_eq!(explain_selection(&devices, constraints, &selections), expected);
    }
}
