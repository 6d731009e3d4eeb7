//! Decides which pairs of ports a link connects, and when it retries. It has no I/O or clock.
//!
//! A link needs one working pair, a *rail*, for its messages, and all equally good rails for
//! striping. Addresses only hint at which ports share a fabric, so the probe of each queue pair
//! decides.

use std::{
    cmp::max,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{GidKind, PortSelection, path::PortAddress, selection::PortRank};
use wireup_types::MAX_RAILS;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// A pair counts as unusable after this many consecutive failures, although it is still retried.
const MAX_FAILURES: u32 = 3;
/// A failed probe has already been retransmitted for seconds, so it counts as this many failures.
const PROBE_FAILURE_WEIGHT: u32 = 7;
/// This many consecutive short-lived queue pairs count as a failed probe.
const MAX_EARLY_FAILURES: u32 = 16;
/// Each port is tried with at least this many of the peer's ports, rather than with all of them.
const PARTNERS_PER_PORT: u8 = 2;

/// Identifies a port of one node. It changes whenever the port is offered anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PortId(pub u32);

impl PortId {
    /// The index in the node's port table, and in the keys of its buffers.
    pub fn get_slot(self) -> usize {
        self.0 as usize % MAX_RAILS
    }
}

/// A port on which a node accepts queue pairs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PortOffer {
    pub id: PortId,
    name: String,
    rank: PortRank,
    /// The subnet manager's LID or the IP subnet. Separate fabrics may have the same value.
    fabric_hint: u64,
    address: PortAddress,
}

impl PortOffer {
    /// Ports that the user has named (`is_requested`) all rank equally.
    pub fn new(id: PortId, selection: &PortSelection, is_requested: bool) -> Result<Self, String> {
        let PortSelection { device, port, gid } = selection;
        let fabric_hint = match (gid.kind, gid.address.to_ipv4_mapped()) {
            (GidKind::InfiniBand, _) => port.subnet_manager_lid.into(),
            (_, Some(ipv4)) => (ipv4.to_bits() >> 8).into(),
            (_, None) => (gid.address.to_bits() >> 64) as u64,
        };
        Ok(Self {
            id,
            name: format!("{device}:{}", port.number),
            rank: if is_requested { PortRank::default() } else { selection.get_rank() },
            fabric_hint,
            address: PortAddress::new(port, gid)?,
        })
    }

    pub fn is_as_good_as(&self, other: &Self) -> bool {
        self.rank <= other.rank
    }
}

/// The two ports of a rail, as seen from one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PortPair {
    pub local: PortId,
    pub remote: PortId,
}

/// How far a queue pair came before it failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FailureStage {
    /// It could not be connected, as when neighbour discovery times out.
    Connect,
    /// It could not be created, or its probe failed.
    Probe,
    /// It carried traffic, though only briefly if `is_early`.
    Established { is_early: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle { retry_time: Option<Instant> },
    Connecting,
    Up,
}

#[derive(Clone, Copy)]
struct Candidate {
    ports: PortPair,
    /// The rank of the worse port.
    rank: PortRank,
    state: State,
    failure_count: u32,
    early_failure_count: u32,
}

impl Candidate {
    fn is_busy(&self) -> bool {
        !matches!(self.state, State::Idle { .. })
    }

    fn is_unusable(&self) -> bool {
        self.failure_count >= MAX_FAILURES
    }
}

/// The planner of one link. It runs on the node with the lower ID.
#[derive(Default)]
pub(crate) struct RailPlanner {
    /// The most promising pair comes first.
    candidates: Vec<Candidate>,
    last_error: String,
}

impl RailPlanner {
    /// Replaces the ports of both ends, each list in its node's order of preference. Pairs that
    /// remain keep their state.
    pub fn set_ports(&mut self, local_ports: &[PortOffer], remote_ports: &[PortOffer]) {
        let mut pairs = Vec::new();
        for (local_index, local) in local_ports.iter().enumerate().rev() {
            for (remote_index, remote) in remote_ports.iter().enumerate().rev() {
                if let Err(mismatch) = local.address.resolve_path(&remote.address) {
                    self.last_error = mismatch;
                    continue;
                }
                // The pairs of one diagonal share no port, so they can be tried concurrently.
                let diagonal = (local.name != remote.name)
                    .then(|| (remote_index + MAX_RAILS - local_index % MAX_RAILS) % MAX_RAILS);
                let is_other_fabric = local.fabric_hint != remote.fabric_hint;
                let key = (max(local.rank, remote.rank), is_other_fabric, diagonal, local_index);
                pairs.push((key, PortPair { local: local.id, remote: remote.id }));
            }
        }
        pairs.sort_by_key(|&(key, _)| key);
        let previous = std::mem::take(&mut self.candidates);
        let (mut local_counts, mut remote_counts) = ([0; MAX_RAILS], [0; MAX_RAILS]);
        for ((rank, ..), ports) in pairs {
            let known = previous.iter().copied().find(|candidate| candidate.ports == ports);
            let counts = [
                &mut local_counts[ports.local.get_slot()],
                &mut remote_counts[ports.remote.get_slot()],
            ];
            if known.is_some() || counts.iter().any(|count| **count < PARTNERS_PER_PORT) {
                counts.into_iter().for_each(|count| *count += 1);
                self.candidates.push(known.unwrap_or(Candidate {
                    ports,
                    rank,
                    state: State::Idle { retry_time: None },
                    failure_count: 0,
                    early_failure_count: 0,
                }));
            }
        }
    }

    /// Returns the next pair to connect now. Its result must be recorded.
    pub fn poll_connect(&mut self, now: Instant, is_striping: bool) -> Option<PortPair> {
        let all = || self.candidates.iter();
        let best_busy_rank = all().filter(|other| other.is_busy()).map(|other| other.rank).min();
        // After a failure, the remaining pairs are tried concurrently, and before any retry.
        let is_searching = self.get_best_up_rank().is_none()
            && all().any(|other| other.failure_count > 0)
            && !all().all(Candidate::is_unusable);
        let index =
            all().position(|&Candidate { ports, rank, state, failure_count, .. }| {
                let is_due = matches!(state, State::Idle { retry_time } if retry_time <= Some(now));
                let is_needed = match is_searching {
                    true => failure_count < MAX_FAILURES,
                    false => {
                        best_busy_rank.is_none_or(|best| rank < best || is_striping && rank == best)
                    }
                };
                let shares_port = |other: &Candidate| {
                    other.ports.local == ports.local || other.ports.remote == ports.remote
                };
                is_due && is_needed && !all().any(|other| other.is_busy() && shares_port(other))
            })?;
        self.candidates[index].state = State::Connecting;
        Some(self.candidates[index].ports)
    }

    /// When [`poll_connect`](Self::poll_connect) may next return a pair without any other input.
    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let retry_times = self.candidates.iter().filter_map(|candidate| match candidate.state {
            State::Idle { retry_time } => retry_time,
            _ => None,
        });
        retry_times.filter(|&time| time > now).min()
    }

    /// Records that the probe of `ports` has succeeded, which makes all worse pairs obsolete.
    pub fn record_success(&mut self, ports: PortPair) {
        if let Some(candidate) = self.find_candidate(ports) {
            candidate.state = State::Up;
        }
        let best_rank = self.get_best_up_rank();
        for candidate in &mut self.candidates {
            if candidate.is_busy() && best_rank.is_some_and(|best| candidate.rank > best) {
                candidate.state = State::Idle { retry_time: None };
            }
        }
    }

    pub fn record_failure(
        &mut self,
        now: Instant,
        ports: PortPair,
        stage: FailureStage,
        error: String,
    ) {
        let Some(candidate) = self.find_candidate(ports) else { return };
        let Candidate { failure_count, early_failure_count, .. } = candidate;
        *failure_count = match stage {
            FailureStage::Connect => *failure_count + 1,
            FailureStage::Established { is_early: false } => {
                *early_failure_count = 0;
                0
            }
            FailureStage::Established { .. } if *early_failure_count < MAX_EARLY_FAILURES => {
                *early_failure_count += 1;
                0
            }
            _ => max(*failure_count + 1, PROBE_FAILURE_WEIGHT),
        };
        let retry_time = failure_count.checked_sub(1).map(|exponent| {
            now + MAX_RETRY_DELAY.min(MIN_RETRY_DELAY * 2u32.saturating_pow(exponent))
        });
        candidate.state = State::Idle { retry_time };
        self.last_error = error;
    }

    /// Whether the rail on `ports` is to stay open.
    pub fn is_planned(&self, ports: PortPair) -> bool {
        self.candidates.iter().any(|candidate| candidate.ports == ports && candidate.is_busy())
    }

    /// Returns the last error if every pair has been tried in vain.
    pub fn get_error(&self) -> Option<&str> {
        let has_failed = |candidate: &Candidate| candidate.is_unusable() && !candidate.is_busy();
        self.candidates.iter().all(has_failed).then_some(&self.last_error)
    }

    fn get_best_up_rank(&self) -> Option<PortRank> {
        let up = self.candidates.iter().filter(|candidate| candidate.state == State::Up);
        up.map(|candidate| candidate.rank).min()
    }

    fn find_candidate(&mut self, ports: PortPair) -> Option<&mut Candidate> {
        self.candidates.iter_mut().find(|candidate| candidate.ports == ports)
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{
            DeviceReport,
            GidKind::*,
            selection::{Constraints, select_ports, tests::build_device},
        },
        *,
    };

    fn offer_ports(devices: &[DeviceReport]) -> Vec<PortOffer> {
        let ports = select_ports(devices, Constraints::default()).unwrap();
        let offers = (0..).zip(&ports).map(|(id, port)| PortOffer::new(PortId(id), port, false));
        offers.collect::<Result<_, _>>().unwrap()
    }

    fn build_infiniband(name: &str, rate_gbps: u32, subnet_manager_lid: u16) -> DeviceReport {
        let mut device = build_device(name, rate_gbps, &[("fe80::1", InfiniBand)]);
        device.ports.as_mut().unwrap()[0].subnet_manager_lid = subnet_manager_lid;
        device
    }

    /// Runs a planner until it has nothing to connect at once. Returns the names of the working
    /// rails, and the number of failed probes.
    fn connect_rails(
        hosts: [&[DeviceReport]; 2],
        is_striping: bool,
        is_reachable: impl Fn(&str, &str) -> bool,
    ) -> (Vec<String>, usize) {
        let ([local, remote], now) = (hosts.map(offer_ports), Instant::now());
        let get_names = |ports: PortPair| {
            (&local[ports.local.get_slot()].name, &remote[ports.remote.get_slot()].name)
        };
        let (mut planner, mut rails, mut failure_count) = (RailPlanner::default(), Vec::new(), 0);
        planner.set_ports(&local, &remote);
        while let Some(ports) = planner.poll_connect(now, is_striping) {
            let (from, to) = get_names(ports);
            if is_reachable(from, to) {
                planner.record_success(ports);
                rails.push(format!("{from}-{to}").replace(":1", ""));
            } else {
                planner.record_failure(now, ports, FailureStage::Probe, "timeout".into());
                failure_count += 1;
            }
        }
        assert_eq!(planner.get_error(), rails.is_empty().then_some("timeout"));
        (rails, failure_count)
    }

    #[test]
    fn dgx_b200_stripes_over_its_eight_compute_ports() {
        // The four NVSwitch management ports are active InfiniBand ports that come first by name.
        // An unprivileged process cannot read their product data, and sees only their lower rate.
        let management = (0..4).map(|index| build_infiniband(&format!("mlx5_{index}"), 100, 1));
        let storage = (4..6).map(|index| build_infiniband(&format!("mlx5_{index}"), 200, 1));
        let compute = (6..14).map(|index| build_infiniband(&format!("mlx5_{index}"), 400, 1));
        let host: Vec<_> = management.chain(storage).chain(compute).collect();
        // The peer's agent runs on the other socket, which reverses its order of preference.
        let peer: Vec<_> = host.iter().rev().cloned().collect();
        let expected = Vec::from_iter((6..14).map(|index| format!("mlx5_{index}-mlx5_{index}")));
        assert_eq!(connect_rails([&host, &peer], true, |_, _| true), (expected.clone(), 0));
        assert_eq!(connect_rails([&host, &peer], false, |_, _| true).0, expected[..1]);
    }

    #[test]
    fn hosts_with_storage_and_compute_fabrics_agree_on_one_that_both_reach() {
        let is_reachable = |from: &str, to: &str| (from == "mlx5_0:1") == (to == "mlx5_1:1");
        let build_host = |lids: [u16; 2]| {
            [build_infiniband("mlx5_0", 200, lids[0]), build_infiniband("mlx5_1", 200, lids[1])]
        };
        // The peer is cabled the other way round, which the subnet managers' LIDs reveal.
        let expected = vec!["mlx5_0-mlx5_1".to_owned()];
        let result = connect_rails([&build_host([1, 9]), &build_host([9, 1])], false, is_reachable);
        assert_eq!(result, (expected.clone(), 0));
        // With equal LIDs, only the probes reveal it.
        let host = build_host([1, 1]);
        assert_eq!(connect_rails([&host, &host], false, is_reachable), (expected, 2));
        assert_eq!(connect_rails([&host, &host], false, |_, _| false), (vec![], 4));
    }

    #[test]
    fn bonded_roce_is_preferred_to_faster_unconfigured_port_and_slower_port() {
        let build_host = |host: u8| {
            let [bond, management] = [1, 2].map(|subnet| format!("::ffff:10.0.{subnet}.{host}"));
            let link_local = [("fe80::1", RoceV1), ("fe80::1", RoceV2)];
            let bond_gids = [&link_local[..], &[(&bond, RoceV1), (&bond, RoceV2)]].concat();
            [
                build_device("mlx5_0", 400, &link_local),
                build_device("mlx5_1", 25, &[(&management, RoceV2)]),
                build_device("mlx5_bond_0", 100, &bond_gids),
            ]
        };
        let (host, peer) = (build_host(1), build_host(2));
        assert_eq!(select_ports(&host, Constraints::default()).unwrap()[0].gid.index, 3);
        assert_eq!(connect_rails([&host, &peer], true, |_, _| true).0, ["mlx5_bond_0-mlx5_bond_0"]);
        let is_reachable = |from: &str, to: &str| from == to && !from.contains("bond");
        assert_eq!(connect_rails([&host, &peer], true, is_reachable).0, ["mlx5_1-mlx5_1"]);
    }

    #[test]
    fn connect_timeout_is_retried_with_backoff_and_reported_after_three_attempts() {
        let ports = offer_ports(&[build_infiniband("mlx5_0", 100, 1)]);
        let (mut planner, mut now, mut delays) = (RailPlanner::default(), Instant::now(), vec![]);
        planner.set_ports(&ports, &ports);
        for attempt in 1..=50 {
            let pair = planner.poll_connect(now, false).unwrap();
            planner.record_failure(now, pair, FailureStage::Connect, "timeout".into());
            assert_eq!(planner.get_error().is_some(), attempt >= 3);
            assert_eq!(planner.poll_connect(now, false), None);
            let retry_time = planner.poll_timeout(now).unwrap();
            delays.push((retry_time - now).as_millis());
            now = retry_time;
        }
        assert_eq!((&delays[..3], delays[49]), (&[100, 200, 400][..], 60_000));
    }

    #[test]
    fn better_port_replaces_worse_rail_when_it_returns() {
        let ports = offer_ports(&[build_infiniband("a", 400, 1), build_infiniband("b", 100, 2)]);
        let (mut planner, now) = (RailPlanner::default(), Instant::now());
        planner.set_ports(&ports[1..], &ports[1..]);
        let slow = planner.poll_connect(now, false).unwrap();
        planner.record_success(slow);
        planner.set_ports(&ports, &ports);
        let fast = planner.poll_connect(now, false).unwrap();
        assert!(planner.is_planned(slow));
        planner.record_success(fast);
        assert!(planner.is_planned(fast) && !planner.is_planned(slow));
    }
}
