//! The process that `wireup check` runs on each host.

use std::{
    env,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    process::ExitCode,
    time::{Duration, Instant},
};

use rustix::net::sockopt;
use wireup_client::Client;
use wireup_transport::{LinkEvent, Links, verbs};
use wireup_types::{LinkSettings, ListenAddresses, NodeId, Transport};

use super::protocol::{
    COORDINATOR, HostReport, JobEvent, LinkReport, Message, SETUP_VARIABLE, VerbsPort, to_node,
};
use crate::CliResult;

/// The hidden subcommand that runs a rank.
pub const RANK_SUBCOMMAND: &str = "check-rank";
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than a failing probe with the default retry time.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(10);
const PING_COUNT: usize = 20;
/// The transfers stop early once two have each taken [`LONG_TRANSFER`].
const TRANSFER_SIZES: [usize; 5] = [32 << 10, 32 << 10, 256 << 10, 2 << 20, 8 << 20];
const LONG_TRANSFER: Duration = Duration::from_millis(50);

pub fn serve_rank() -> CliResult {
    let (mut settings, coordinator): (LinkSettings, ListenAddresses) =
        serde_json::from_str(&env::var(SETUP_VARIABLE)?)?;
    let client = Client::connect()?;
    let (index, host_count) = (client.me().rank.0 as usize, client.size() as usize);
    client.finalize()?;

    let host = describe_host(&settings);
    let expects_verbs = !host.verbs_ports.is_empty() && settings.transport != Transport::Tcp;
    if settings.transport == Transport::Verbs {
        // A link without verbs is a result here, not an error.
        settings.transport = Transport::Auto;
    }
    settings.link_timeout = RESPONSE_TIMEOUT / 2;
    let mut links = Links::open(to_node(index), settings)?;
    links.set_peers(vec![coordinator.clone()]);
    links.set_tcp_only(COORDINATOR);
    links.connect(COORDINATOR);
    let addresses = links.listen_addresses();
    Message::Register { addresses, host }.send(&mut links, COORDINATOR, 0);

    let mut peers = vec![ListenAddresses::default(); host_count + 1];
    peers[0] = coordinator;
    let mut prober = Prober { index, links, expects_verbs, notice: None };
    loop {
        match prober.receive_message(COORDINATOR, None)? {
            Some(Message::Measure(peer_index, addresses)) => {
                peers[peer_index + 1] = addresses.clone();
                prober.links.set_peers(peers.clone());
                let mut report = LinkReport { hosts: [index, peer_index], ..LinkReport::default() };
                report.mtu[0] = find_route_mtu(&addresses);
                prober.measure_link(to_node(peer_index), &mut report)?;
                prober.links.remove_peer(to_node(peer_index));
                report.notice = prober.notice.take();
                Message::Report(report).send(&mut prober.links, COORDINATOR, 0);
            }
            _ => return Ok(ExitCode::SUCCESS),
        }
    }
}

fn describe_host(settings: &LinkSettings) -> HostReport {
    let inventory = verbs::query_devices();
    let mut verbs_problems =
        if inventory.devices.is_empty() { Vec::new() } else { inventory.problems };
    let ports = verbs::list_usable_ports(settings).unwrap_or_else(|problem| {
        verbs_problems = vec![problem];
        Vec::new()
    });
    let to_report = |selection: verbs::PortSelection| VerbsPort {
        name: format!("{}:{}", selection.device, selection.port.number),
        mbit_per_s: selection.port.rate_mbps,
        mtu: selection.port.mtu,
    };
    HostReport {
        name: wireup_launcher::hosts::get_hostname(),
        version: env!("CARGO_PKG_VERSION").into(),
        kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
        memlock_bytes: inventory.memlock,
        verbs_ports: ports.into_iter().map(to_report).collect(),
        verbs_problems,
    }
}

/// Returns the MTU of the route to the first of `peer`'s addresses that this host does not have too.
fn find_route_mtu(peer: &ListenAddresses) -> Option<u32> {
    peer.addresses.iter().find_map(|&address| {
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0)).ok()?;
        socket.connect(address).ok()?;
        socket.local_addr().ok().filter(|local| local.ip() != address.ip())?;
        if address.is_ipv4() {
            sockopt::ip_mtu(&socket).ok()
        } else {
            sockopt::ipv6_mtu(&socket).ok()
        }
    })
}

struct Prober {
    index: usize,
    links: Links,
    expects_verbs: bool,
    notice: Option<String>,
}

impl Prober {
    /// Serves other hosts' requests until `sender` sends anything else, or until `deadline`.
    fn receive_message(
        &mut self,
        sender: NodeId,
        deadline: Option<Instant>,
    ) -> CliResult<Option<Message>> {
        loop {
            let timeout = deadline.map(|time| time.saturating_duration_since(Instant::now()));
            match self.links.next_event() {
                Some(LinkEvent::Message(from, bytes)) => match Message::parse(&bytes)? {
                    Message::Request(size) => Message::Response.send(&mut self.links, from, size),
                    Message::MtuRequest(addresses) => Message::MtuResponse(find_route_mtu(
                        &addresses,
                    ))
                    .send(&mut self.links, from, 0),
                    message if from == sender => return Ok(Some(message)),
                    _ => {}
                },
                Some(LinkEvent::Unreachable(COORDINATOR, reason)) => {
                    JobEvent::Isolated(self.index, reason).print();
                    // The coordinator counts this host as failed, and gives it no further task.
                    std::process::exit(0);
                }
                Some(LinkEvent::Unreachable(peer, text)) if peer == sender => {
                    self.notice = Some(text)
                }
                Some(LinkEvent::Notice(text)) => self.notice = Some(text),
                Some(_) => {}
                None if timeout == Some(Duration::ZERO) => return Ok(None),
                None => self.links.poll(timeout, &mut Vec::new())?,
            }
        }
    }

    /// Times a request and its response, each with the given padding. `None` is a timeout.
    fn time_exchange(
        &mut self,
        peer: NodeId,
        [sent, received]: [usize; 2],
    ) -> CliResult<Option<Duration>> {
        let start = Instant::now();
        Message::Request(received).send(&mut self.links, peer, sent);
        Ok(self.receive_message(peer, Some(start + RESPONSE_TIMEOUT))?.map(|_| start.elapsed()))
    }

    /// Fills `report` up to the first timeout. It keeps the best samples, which other load on the
    /// hosts affects least.
    fn measure_link(&mut self, peer: NodeId, report: &mut LinkReport) -> CliResult<()> {
        let start = Instant::now();
        Message::MtuRequest(self.links.listen_addresses()).send(&mut self.links, peer, 0);
        let response = self.receive_message(peer, Some(start + RESPONSE_TIMEOUT))?;
        let Some(Message::MtuResponse(mtu)) = response else { return Ok(()) };
        report.mtu[1] = mtu;
        let (mut ping_count, verbs_bytes) = (0, self.links.traffic().verbs_bytes);
        while ping_count < PING_COUNT {
            let Some(time) = self.time_exchange(peer, [0, 0])? else { return Ok(()) };
            let time_us = time.as_secs_f64() * 1e6;
            report.round_trip_us =
                Some(report.round_trip_us.map_or(time_us, |best| best.min(time_us)));
            report.uses_verbs = self.links.traffic().verbs_bytes > verbs_bytes;
            let may_upgrade = self.expects_verbs && !report.uses_verbs && self.notice.is_none();
            ping_count += usize::from(!may_upgrade || start.elapsed() > UPGRADE_TIMEOUT);
        }
        for (direction, mbit_per_s) in report.mbit_per_s.iter_mut().enumerate() {
            let (mut best, mut long_count) = (0.0, 0);
            for size in TRANSFER_SIZES {
                let sizes = if direction == 0 { [size, 0] } else { [0, size] };
                let Some(time) = self.time_exchange(peer, sizes)? else { return Ok(()) };
                best = f64::max(best, size as f64 * 8e-6 / time.as_secs_f64());
                long_count += usize::from(time > LONG_TRANSFER);
                if long_count == 2 {
                    break;
                }
            }
            *mbit_per_s = Some(best);
        }
        Ok(())
    }
}
