//! Lists this machine's verbs devices, and describes their ports and GIDs.

use std::{cmp::Reverse, fmt, fs, io, net::Ipv6Addr, path::Path};

use super::library::{
    IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2, IBV_LINK_LAYER_ETHERNET,
    ibv_port_attr,
    ibv_port_state::{IBV_PORT_ACTIVE, IBV_PORT_ACTIVE_DEFER},
};
use rustix::process::{Resource, getrlimit};
use tracing::debug;

use super::{
    VerbsUnavailable,
    handles::{Context, DeviceList, GidEntry, ListedDevice},
    numa::DeviceLocality,
    operation_error,
    path::take_partition_keys,
};

const SYSFS_DIRECTORY: &str = "/sys/class/infiniband";
const IBV_QPF_GRH_REQUIRED: u8 = 1;

/// Returns whether the kernel lists any device. This opens none.
pub(crate) fn has_devices() -> bool {
    std::fs::read_dir(SYSFS_DIRECTORY).is_ok_and(|mut entries| entries.next().is_some())
}

/// One device.
#[derive(Clone, Debug)]
pub struct DeviceReport {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Its ports, or why the device cannot be used.
    pub ports: Result<Vec<PortReport>, String>,
}

/// One port of a device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortReport {
    /// The port number, starting at 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub active: bool,
    /// Its InfiniBand address; `None` on Ethernet.
    pub lid: Option<u16>,
    /// The largest payload of a packet, in bytes.
    pub mtu: u32,
    /// The link's rate in Mbit/s, or 0 if it is unknown.
    pub rate_mbps: u32,
    /// The LID of the InfiniBand subnet manager.
    pub subnet_manager_lid: u16,
    /// Whether InfiniBand packets need a global route header, as on a virtual function.
    pub requires_grh: bool,
    /// The start of the InfiniBand partition key table.
    pub partition_keys: Vec<u16>,
    /// The entries in use in its GID table.
    pub gids: Vec<GidReport>,
}

/// One entry of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidReport {
    /// Its index in the table.
    pub index: u8,
    /// The GID.
    pub address: Ipv6Addr,
    /// The protocol that it selects.
    pub kind: GidKind,
}

/// The protocol that a GID selects, from the most to the least preferred.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand,
    /// Over UDP, and so routable.
    RoceV2,
    /// Directly over Ethernet.
    RoceV1,
}

/// Fails unless the kernel has an InfiniBand or RoCE device. That produces a notice only if the
/// user has `requested` a device by name.
pub(crate) fn check_hardware(requested: Option<&str>) -> Result<(), VerbsUnavailable> {
    check_sysfs(Path::new(SYSFS_DIRECTORY)).map_err(|reason| match requested {
        Some(name) if reason.is_expected() => unknown_device(name, reason),
        _ => reason,
    })
}

fn check_sysfs(directory: &Path) -> Result<(), VerbsUnavailable> {
    let devices: Vec<_> = match fs::read_dir(directory) {
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
            return Err(operation_error("list the devices", &error).into());
        }
        entries => entries.into_iter().flatten().flatten().map(|entry| entry.path()).collect(),
    };
    // A channel adapter has node type 1. iWARP has 4, and EFA has 7.
    let is_other_type = |device: &Path| {
        fs::read_to_string(device.join("node_type")).is_ok_and(|text| !text.starts_with("1:"))
    };
    if devices.is_empty() {
        Err(VerbsUnavailable::NoHardware)
    } else if devices.iter().all(|device| is_other_type(device)) {
        Err(VerbsUnavailable::UnsupportedHardware)
    } else {
        Ok(())
    }
}

/// Whether the device in the sysfs `directory` only manages a switch inside this machine. Only root
/// can read the product data; for other users, such a port's low rate ranks it last.
fn is_management_device(directory: &Path) -> bool {
    let is_tagged = |data: Vec<u8>| data.windows(6).any(|window| window == b"SW_MNG");
    directory.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"smi"))
        || fs::read(directory.join("device/vpd")).is_ok_and(is_tagged)
}

/// Returns the traffic class that the administrator has set for all of a port's queue pairs.
pub(super) fn read_global_traffic_class(device: &str, port_number: u8) -> Option<u8> {
    let path = format!("{SYSFS_DIRECTORY}/{device}/tc/{port_number}/traffic_class");
    let text = fs::read_to_string(path).ok()?;
    text.lines().next()?.strip_prefix("Global tclass=")?.trim().parse().ok()
}

/// Reads a rate such as `400 Gb/sec (4X NDR)`. Unlike `ibv_port_attr`, sysfs has room for every speed.
fn read_rate_mbps(directory: &Path, port_number: u8) -> Option<u32> {
    let text = fs::read_to_string(directory.join(format!("ports/{port_number}/rate"))).ok()?;
    Some((text.split(' ').next()?.parse::<f64>().ok()? * 1e3) as u32)
}

/// Lists at least one device, or fails as [`check_hardware`] does.
pub(super) fn list_devices(requested: Option<&str>) -> Result<DeviceList, VerbsUnavailable> {
    check_hardware(requested)?;
    let list = DeviceList::new().inspect_err(|error| debug!(%error, "ibv_get_device_list failed"));
    list.ok().filter(|list| !list.is_empty()).ok_or_else(|| {
        VerbsUnavailable::Other(
            "the kernel has RDMA devices but libibverbs lists none: install libibverbs1 and \
             ibverbs-providers, load ib_uverbs, and in a container mount /dev/infiniband"
                .into(),
        )
    })
}

pub(super) fn unknown_device(name: &str, advice: impl fmt::Display) -> VerbsUnavailable {
    VerbsUnavailable::Other(format!("no device is named {name}; {advice}"))
}

/// Orders the devices by how many of this thread's CPUs are local to them, the most first. Ties are
/// ordered by name, since the order of libibverbs may differ between identical nodes.
pub(super) fn sort_by_locality(list: &DeviceList) -> Vec<ListedDevice<'_>> {
    let mut devices: Vec<_> = list.iter().collect();
    let cpus = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    devices.sort_by_cached_key(|device| {
        let name = device.name();
        let local_cpus = DeviceLocality::for_device(&name).count_local_cpus(&cpus);
        debug!(device = name, local_cpus, "found a verbs device");
        (Reverse(local_cpus), name)
    });
    devices
}

/// Opens `device` and queries its ports.
pub(super) fn describe_device(device: &ListedDevice) -> DeviceReport {
    let ports = describe_ports(device).map_err(|error| error.to_string());
    DeviceReport { name: device.name(), ports }
}

fn describe_ports(device: &ListedDevice) -> io::Result<Vec<PortReport>> {
    if !device.has_infiniband_transport() {
        return Err(io::Error::other("the device is neither InfiniBand nor RoCE"));
    }
    let directory = Path::new(SYSFS_DIRECTORY).join(device.name());
    if is_management_device(&directory) {
        return Err(io::Error::other("the device only manages a switch"));
    }
    let context = device.open().map_err(|error| operation_error("open the device", &error))?;
    let ports = context.query_ports()?;
    let gid_table = context.query_gid_table(&ports)?;
    let numbered = (1..=u8::MAX).zip(&ports);
    let describe = |(number, port)| PortReport {
        rate_mbps: read_rate_mbps(&directory, number).unwrap_or(0),
        ..describe_port(&context, number, port, &gid_table)
    };
    Ok(numbered.map(describe).collect())
}

fn describe_port(
    context: &Context,
    number: u8,
    port: &ibv_port_attr,
    gid_table: &[GidEntry],
) -> PortReport {
    let entries = gid_table.iter().filter(|entry| entry.port_number == number.into());
    let gids = entries.filter_map(|entry| {
        let kind = match entry.gid_type {
            IBV_GID_TYPE_IB => GidKind::InfiniBand,
            IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => return None,
        };
        Some(GidReport { index: entry.index.try_into().ok()?, address: entry.address, kind })
    });
    let (active, is_infiniband) = (is_active(port), port.link_layer != IBV_LINK_LAYER_ETHERNET);
    let key_count = if active && is_infiniband { port.pkey_tbl_len } else { 0 };
    let keys = (0..key_count).map_while(|index| context.query_partition_key(number, index));
    PortReport {
        number,
        active,
        lid: is_infiniband.then_some(port.lid),
        // A port that is down may report a value that is not a valid `ibv_mtu`.
        mtu: if active { 128 << port.active_mtu } else { 0 },
        rate_mbps: 0,
        subnet_manager_lid: port.sm_lid,
        requires_grh: port.flags & IBV_QPF_GRH_REQUIRED != 0,
        partition_keys: take_partition_keys(keys),
        gids: gids.collect(),
    }
}

pub(super) fn is_active(port: &ibv_port_attr) -> bool {
    matches!(port.state, IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER)
}

/// Returns `RLIMIT_MEMLOCK` in bytes, or `None` if it is unlimited.
pub(super) fn get_memlock_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

pub(super) fn format_memlock_advice(limit: u64) -> String {
    format!("only {} KiB of memory may be locked; raise `ulimit -l`", limit >> 10)
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV2 => "RoCE v2",
            Self::RoceV1 => "RoCE v1",
        })
    }
}

impl fmt::Display for GidReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {} ({}, {})", self.index, self.address.to_canonical(), self.kind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sysfs_identifies_unsupported_and_management_devices_and_rates() {
        let root = tempfile::tempdir().unwrap();
        let write_file = |path: &str, contents: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        };
        assert!(matches!(check_sysfs(root.path()), Err(VerbsUnavailable::NoHardware)));
        write_file("efa_0/node_type", "7: unspecified\n");
        write_file("iwp1s0/node_type", "4: RNIC\n");
        assert!(check_sysfs(root.path()).unwrap_err().is_expected());
        write_file("mlx5_0/node_type", "1: CA\n");
        write_file("mlx5_0/device/vpd", "MLX:MN=MLNX:SMDL=SW_MNG");
        write_file("mlx5_4/device/vpd", "MLX:MN=MLNX:MODL=CX7");
        write_file("mlx5_4/ports/1/rate", "400 Gb/sec (4X NDR)\n");
        check_sysfs(root.path()).unwrap();
        let is_management = |name| is_management_device(&root.path().join(name));
        assert_eq!(["mlx5_0", "smi0", "mlx5_4"].map(is_management), [true, true, false]);
        assert_eq!(read_rate_mbps(&root.path().join("mlx5_4"), 1), Some(400_000));
    }
}
