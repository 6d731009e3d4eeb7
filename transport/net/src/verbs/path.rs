//! Path parameters that two ports must agree on. Each end computes the same result independently.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::{GidKind, GidReport, PortReport};

/// The membership bit of a partition key. Two limited members cannot communicate.
const FULL_MEMBER: u16 = 0x8000;
const MAX_PARTITIONS: usize = 32;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Partition {
    /// The index in the port's partition key table.
    index: u16,
    key: u16,
}

/// The parameters that a peer needs to reach a port.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PortAddress {
    kind: GidKind,
    pub gid: Ipv6Addr,
    /// The port's base LID, which needs no path bits.
    pub lid: u16,
    /// Whether its packets need a global route header (GRH) even within a subnet.
    needs_grh: bool,
    mtu: u32,
    /// Never empty. Partitions of which the port is a full member come first.
    partitions: Vec<Partition>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Path {
    /// Whether packets carry a global route header.
    pub global: bool,
    /// An `ibv_mtu` value: 1 is 256 bytes.
    pub mtu_code: u32,
    /// An index in the local port's partition key table.
    pub partition_index: u16,
}

/// Each key in `table` may cost a firmware command, so the table is read only up to the first gap
/// after a full membership.
pub(super) fn take_partition_keys(table: impl Iterator<Item = u16>) -> Vec<u16> {
    let mut is_full_member = false;
    let keys = table.take_while(|&key| {
        is_full_member |= key > FULL_MEMBER;
        key & !FULL_MEMBER != 0 || !is_full_member
    });
    keys.collect()
}

impl PortAddress {
    pub fn new(port: &PortReport, gid: &GidReport) -> Result<Self, String> {
        match port.lid {
            Some(_) => Self::infiniband(port, gid),
            None => Ok(Self::ethernet(port, gid)),
        }
    }

    /// RoCE has only the default partition, and no addresses but GIDs.
    fn ethernet(port: &PortReport, gid: &GidReport) -> Self {
        let partitions = vec![Partition { index: 0, key: 0xffff }];
        Self {
            kind: gid.kind,
            gid: gid.address,
            lid: 0,
            needs_grh: true,
            mtu: port.mtu,
            partitions,
        }
    }

    fn infiniband(port: &PortReport, gid: &GidReport) -> Result<Self, String> {
        let mut partitions: Vec<_> = ((0..=u16::MAX).zip(&port.partition_keys))
            .map(|(index, &key)| Partition { index, key })
            .filter(|partition| partition.key & !FULL_MEMBER != 0)
            .collect();
        if partitions.is_empty() {
            return Err(format!("port {} has no valid partition key", port.number));
        }
        partitions.sort_by_key(|partition| partition.key & FULL_MEMBER == 0);
        partitions.truncate(MAX_PARTITIONS);
        let lid = port.lid.unwrap_or(0);
        Ok(Self {
            lid,
            needs_grh: port.requires_grh || lid == 0,
            partitions,
            ..Self::ethernet(port, gid)
        })
    }

    /// The partition to use until the peer is known.
    pub fn first_partition_index(&self) -> u16 {
        self.partitions[0].index
    }

    /// Computes the path to `remote`, or describes a mismatch that would otherwise appear only as a
    /// timeout.
    pub fn resolve_path(&self, remote: &Self) -> Result<Path, String> {
        let gids = || format!("GIDs {} and {}", self.gid.to_canonical(), remote.gid.to_canonical());
        let subnet = |port: &Self| port.gid.to_bits() >> 64;
        if self.kind != remote.kind {
            return Err(format!("one end uses {} and the other {}", self.kind, remote.kind));
        }
        if self.gid.to_canonical().is_ipv4() != remote.gid.to_canonical().is_ipv4() {
            return Err(format!("{} are of different IP versions", gids()));
        }
        // The peer's LID would identify a different port in this subnet.
        if self.kind == GidKind::InfiniBand && subnet(self) != subnet(remote) {
            return Err(format!("{} are in different InfiniBand subnets", gids()));
        }
        Ok(Path {
            global: self.needs_grh || remote.needs_grh,
            mtu_code: self.mtu.min(remote.mtu).clamp(256, 4096).ilog2() - 7,
            partition_index: self.select_partition(remote)?.index,
        })
    }

    /// Selects, among the partitions in which both ports can communicate, the one with the lowest
    /// sum of positions in the two lists.
    fn select_partition(&self, remote: &Self) -> Result<Partition, String> {
        let pairs =
            self.partitions.iter().enumerate().flat_map(|(i, local_partition)| {
                remote.partitions.iter().enumerate().map(move |(j, remote_partition)| {
                    (i + j, *local_partition, remote_partition.key)
                })
            });
        let shared = pairs.filter(|(_, local_partition, remote_key)| {
            (local_partition.key ^ remote_key) & !FULL_MEMBER == 0
                && (local_partition.key | remote_key) & FULL_MEMBER != 0
        });
        let best = shared.min_by_key(|&(combined_index, local_partition, _)| {
            (combined_index, local_partition.key & !FULL_MEMBER)
        });
        best.map(|(_, local_partition, _)| local_partition).ok_or_else(|| {
            format!(
                "partition keys {} and {} are incompatible",
                self.format_keys(),
                remote.format_keys()
            )
        })
    }

    fn format_keys(&self) -> String {
        self.partitions
            .iter()
            .map(|partition| format!("{:#06x}", partition.key))
            .collect::<Vec<_>>()
            .join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_reports(
        gid: &str,
        kind: GidKind,
        lid: Option<u16>,
        mtu: u32,
    ) -> (PortReport, GidReport) {
        let gid = GidReport { index: 0, address: gid.parse().unwrap(), kind };
        (
            PortReport {
                number: 1,
                active: true,
                lid,
                mtu,
                gids: vec![gid],
                ..PortReport::default()
            },
            gid,
        )
    }

    fn roce_address(gid: &str, kind: GidKind, mtu: u32) -> PortAddress {
        let (port, gid) = build_reports(gid, kind, None, mtu);
        PortAddress::ethernet(&port, &gid)
    }

    fn infiniband_address(gid: &str, lid: u16, requires_grh: bool, table: &[u16]) -> PortAddress {
        let (port, gid) = build_reports(gid, GidKind::InfiniBand, Some(lid), 4096);
        let partition_keys = take_partition_keys(table.iter().copied());
        PortAddress::new(&PortReport { requires_grh, partition_keys, ..port }, &gid).unwrap()
    }

    fn address_with_partitions(table: &[u16]) -> PortAddress {
        infiniband_address("fe80::1", 1, false, table)
    }

    #[test]
    fn resolve_path_uses_grh_if_either_port_needs_it() {
        let without_grh = address_with_partitions(&[0xffff]);
        assert!(!without_grh.resolve_path(&without_grh).unwrap().global);
        for with_grh in [
            infiniband_address("fe80::2", 2, true, &[0xffff]),
            infiniband_address("fe80::2", 0, false, &[0xffff]),
        ] {
            assert!(
                without_grh.resolve_path(&with_grh).unwrap().global
                    && with_grh.resolve_path(&without_grh).unwrap().global
            );
        }
    }

    #[test]
    fn resolve_path_uses_smaller_mtu() {
        let large = roce_address("fd00:1::1", GidKind::RoceV2, 4096);
        for (mtu, mtu_code) in [(256, 1), (1024, 3), (4096, 5)] {
            let small = roce_address("fd00:2::1", GidKind::RoceV2, mtu);
            for path in [large.resolve_path(&small), small.resolve_path(&large)] {
                assert_eq!(path, Ok(Path { global: true, mtu_code, partition_index: 0 }));
            }
        }
    }

    #[test]
    fn resolve_path_selects_same_partition_at_both_ends() {
        let pkeys = [0xffff, 0x7fff, 0x8001, 0x0001, 0x8002];
        let tables: Vec<_> =
            (0..125).map(|n| [n % 5, n / 5 % 5, n / 25].map(|i| pkeys[i])).collect();
        let is_compatible = |a: u16, b: u16| a << 1 == b << 1 && (a | b) >= FULL_MEMBER;
        for (local, remote) in
            tables.iter().flat_map(|local| tables.iter().map(move |remote| (local, remote)))
        {
            let select_key = |from: &[u16], to: &[u16]| {
                let path = address_with_partitions(from).resolve_path(&address_with_partitions(to));
                path.ok().map(|path| from[usize::from(path.partition_index)])
            };
            let agreed = select_key(local, remote)
                .zip(select_key(remote, local))
                .map(|(a, b)| is_compatible(a, b));
            let possible = local.iter().any(|&a| remote.iter().any(|&b| is_compatible(a, b)));
            assert_eq!(agreed, possible.then_some(true), "{local:x?} and {remote:x?}");
        }
    }

    #[test]
    fn infiniband_stops_at_first_gap_after_full_membership() {
        assert_eq!(
            address_with_partitions(&[0x7fff, 0, 0x8000, 0x8005, 0, 0x8006]).format_keys(),
            "0x8005,0x7fff"
        );
        assert_eq!(address_with_partitions(&[0x7fff, 0, 0x8005]).first_partition_index(), 2);
    }

    #[test]
    fn resolve_path_reports_each_mismatch() {
        let (limited, v4) = (
            address_with_partitions(&[0x7fff]),
            roce_address("::ffff:10.0.0.1", GidKind::RoceV2, 1024),
        );
        for (local, remote, expected) in [
            (&limited, limited.clone(), "keys 0x7fff and 0x7fff"),
            (
                &limited,
                infiniband_address("fe80:0:0:1::2", 1, false, &[0xffff]),
                "different InfiniBand subnets",
            ),
            (&limited, v4.clone(), "InfiniBand and the other RoCE v2"),
            (&v4, roce_address("fd00::1", GidKind::RoceV2, 1024), "different IP versions"),
        ] {
            let error = local.resolve_path(&remote).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
