//! Moves a link from TCP to RDMA channels, and back when they fail.
//!
//! On a new TCP connection each node sends its `Ports`. The initiator's planner selects a pair of
//! them. Each node creates a queue pair and sends `Offer`. On the peer's `Offer` it has a worker
//! connect the queue pair, and then sends `Ready`. On the peer's `Ready` it probes the path, and
//! when the probe completes its frames move to the rail. The link uses TCP whenever no rail is up.

use std::{io, mem, time::Instant};

use tracing::{debug, info};

use super::{
    LinkContext,
    control::ControlMessage,
    link::Link,
    rail::{Rail, Stage, StripedStream},
    rdma::WorkResult,
    session::Session,
};
use crate::{
    LinkError,
    verbs::{
        Completion, Endpoint, FailureStage, PortId, PortOffer, PortPair, RailPlanner, RdmaChannel,
    },
};
use wireup_types::{NodeId, Transport};

#[derive(Default)]
pub(super) struct Upgrade {
    /// In the order of their IDs. The first that is up is the primary rail.
    rails: Vec<Rail>,
    next_stripe_index: usize,
    last_rail_id: u32,
    peer_ports: Option<Result<Vec<PortOffer>, String>>,
    /// Present on the initiator while both nodes have ports.
    planner: Option<Box<RailPlanner>>,
    /// When to consult the planner again.
    retry_time: Option<Instant>,
    is_striping: bool,
    /// This node has sent its ports.
    has_started: bool,
    /// No further attempt is made over this TCP connection.
    is_abandoned: bool,
}

impl Upgrade {
    /// Whether the link's frames are sent over RDMA channels.
    pub fn is_active(&self) -> bool {
        self.rails.iter().any(Rail::is_up)
    }

    pub fn is_up_on(&self, port: PortId) -> bool {
        self.rails.iter().any(|rail| rail.is_up() && rail.ports.local == port)
    }

    /// The local port of the primary rail, or of the rail that is about to become that.
    pub fn get_primary_port(&self) -> Option<PortId> {
        let rail = self.rails.iter().find(|rail| rail.is_up()).or(self.rails.first());
        rail.map(|rail| rail.ports.local)
    }

    pub fn is_drained(&mut self) -> bool {
        self.rails.iter_mut().filter(|rail| rail.is_up()).all(|rail| {
            rail.stream_state.unsent.is_empty() && rail.channel.poll_drained().unwrap_or(false)
        })
    }

    /// Closes the rails and resets all state, as when the TCP connection is lost.
    pub fn reset(&mut self, session: &mut Session) {
        while self.take_rail(session, |_| true).is_some() {}
        *self = Self::default();
    }

    /// Removes the first rail that satisfies `predicate`. Its frames will be retransmitted.
    fn take_rail(
        &mut self,
        session: &mut Session,
        predicate: impl Fn(&Rail) -> bool,
    ) -> Option<Rail> {
        let rail = self.rails.remove(self.rails.iter().position(predicate)?);
        if rail.is_up() {
            session.restart();
            session.retransmit_queue.invalidate_remote_keys();
        }
        Some(rail)
    }

    fn find_rail(&mut self, rail_id: u32) -> Option<&mut Rail> {
        self.rails.iter_mut().find(|rail| rail.id == rail_id)
    }
}

impl LinkContext {
    /// Starts the upgrade on a new TCP connection.
    pub(super) fn begin_upgrade(&mut self, peer: NodeId, link: &mut Link) {
        if self.is_verbs_allowed(link) && !self.rdma.has_scanned {
            self.start_scan();
        }
        self.send_ports(peer, link);
    }

    /// Sends this node's current ports, and closes the rails on any others.
    pub(super) fn send_ports(&mut self, peer: NodeId, link: &mut Link) {
        let is_open = link.connection.is_some() && !link.upgrade.is_abandoned;
        if !(is_open && self.rdma.has_scanned && self.is_verbs_allowed(link)) {
            return;
        }
        let offers = self.rdma.ports.list_offers(&self.settings);
        if let Err(reason) = &offers {
            if !reason.is_expected() {
                info!(peer = peer.0, "link uses TCP: {reason}");
                self.report_fallback(link, reason.to_string());
            } else if link.upgrade.peer_ports.is_none() {
                // A node without a device sends nothing unless its peer has one.
                return;
            }
        }
        link.upgrade.has_started = true;
        ControlMessage::Ports(offers.map_err(|reason| reason.to_string())).send(link);
        let is_withdrawn = |rail: &Rail| !self.rdma.ports.is_offered(rail.ports.local);
        close_rails(peer, link, is_withdrawn, "its port is no longer available");
        self.update_planner(peer, link);
    }

    /// Asks for every rail, because a large block is about to be sent.
    pub(super) fn request_striping(&mut self, peer: NodeId, link: &mut Link) {
        if link.connection.is_some() && !mem::replace(&mut link.upgrade.is_striping, true) {
            ControlMessage::Stripe.send(link);
            self.plan_rails(peer, link);
        }
    }

    pub(super) fn handle_control(
        &mut self,
        peer: NodeId,
        link: &mut Link,
        payload: &[u8],
    ) -> io::Result<()> {
        match ControlMessage::parse(payload)? {
            _ if link.upgrade.is_abandoned => {}
            ControlMessage::Declined => {
                info!(
                    peer = peer.0,
                    "link uses TCP: the peer is configured not to use verbs on it"
                );
                link.awaits_verbs = false;
                abandon_upgrade(link);
            }
            _ if !self.is_verbs_allowed(link) => decline_upgrade(link),
            ControlMessage::Ports(ports) => {
                link.upgrade.peer_ports = Some(ports);
                match link.upgrade.has_started {
                    true => self.update_planner(peer, link),
                    false => self.send_ports(peer, link),
                }
            }
            ControlMessage::Offer { rail_id, ports, endpoint } => {
                if peer < self.me {
                    let ports = PortPair { local: ports.remote, remote: ports.local };
                    self.open_rail(peer, link, rail_id, ports);
                }
                if let Some(rail) = link.upgrade.find_rail(rail_id) {
                    rail.try_run(|rail| self.start_connect(peer, rail, &endpoint));
                }
            }
            ControlMessage::Ready { rail_id } => {
                if let Some(rail) = link.upgrade.find_rail(rail_id) {
                    rail.is_peer_ready = true;
                    probe_if_ready(rail);
                }
            }
            ControlMessage::Close { rail_id, stage, reason } => {
                let is_closed = |rail: &Rail| rail.id == rail_id;
                if let Some(rail) = link.upgrade.take_rail(&mut link.session, is_closed) {
                    info!(peer = peer.0, rail_id, "the peer closed a rail: {reason}");
                    self.record_failure(link, rail.ports, stage, reason);
                    self.plan_rails(peer, link);
                }
            }
            ControlMessage::Stripe => {
                link.upgrade.is_striping = true;
                self.plan_rails(peer, link);
            }
            ControlMessage::NoPath(reason) => {
                info!(peer = peer.0, "link uses TCP: {reason}");
                self.report_fallback(link, format!("node {} reports: {reason}", peer.0));
            }
        }
        self.note_failures(peer, link);
        Ok(())
    }

    /// Handles the result of the worker that connected the channel `serial`.
    pub(super) fn finish_connect(
        &mut self,
        peer: NodeId,
        link: &mut Link,
        serial: u16,
        result: io::Result<()>,
    ) {
        let rail = link.upgrade.rails.iter_mut().find(|rail| rail.channel.get_serial() == serial);
        if let Some(rail) = rail
            && rail.try_run(|_| result).is_some()
        {
            rail.stage = Stage::Connected;
            probe_if_ready(rail);
            ControlMessage::Ready { rail_id: rail.id }.send(link);
        }
        self.note_failures(peer, link);
    }

    /// Retries what is due, transmits on the rails, and returns credits.
    pub(super) fn write_rdma(&mut self, peer: NodeId, link: &mut Link, now: Instant) {
        if !link.upgrade.has_started {
            return;
        } else if link.is_tcp_only {
            return decline_upgrade(link);
        }
        match link.upgrade.retry_time {
            Some(time) if time <= now => self.plan_rails(peer, link),
            Some(time) => self.schedule_timeout(Some(time)),
            None => {}
        }
        let Upgrade { rails, next_stripe_index, .. } = &mut link.upgrade;
        let traffic = &mut self.traffic;
        if let Some(primary_index) = rails.iter().position(Rail::is_up)
            && rails[primary_index].failure.is_none()
        {
            let (next_index, registrations) = (next_stripe_index, &self.rdma.registrations);
            StripedStream { rails, primary_index, next_index, registrations, traffic }
                .transmit(&mut link.session);
        }
        for rail in rails {
            rail.try_run(|rail| {
                rail.drain_unsent(traffic)?;
                rail.channel.return_credits(traffic)
            });
        }
        self.note_failures(peer, link);
    }

    pub(super) fn handle_completion(&mut self, link: &mut Link, completion: &Completion) {
        let (peer, was_active) = (completion.peer(), link.upgrade.is_active());
        let Some(rail) = link.upgrade.rails.iter_mut().find(|rail| rail.channel.owns(completion))
        else {
            return;
        };
        let is_probe = rail.try_run(|Rail { channel, stream_state, stage, .. }| {
            let Some(bytes) = channel.handle_completion(completion)? else {
                return Ok(*stage == Stage::Connected);
            };
            stream_state.deframer.feed(bytes, |header, payload| {
                link.session.receive_unordered(peer, header, payload, &mut self.sink)
            })?;
            Ok(false)
        });
        if is_probe == Some(true) {
            let ports = rail.ports;
            rail.stage = Stage::Up { since: Instant::now() };
            if was_active {
                info!(peer = peer.0, rail_id = rail.id, "link gained a rail");
            } else {
                info!(peer = peer.0, "link moved to verbs");
                link.session.restart();
            }
            link.awaits_verbs = false;
            self.rdma.ports.record_success(ports.local);
            if let Some(planner) = &mut link.upgrade.planner {
                planner.record_success(ports);
                // No queue pair may be created while the completion queues are being drained.
                link.upgrade.retry_time = Some(Instant::now());
            }
        }
        self.note_failures(peer, link);
        self.mark_dirty(peer, link);
    }

    /// Closes the failed rails, which the initiator then replaces.
    pub(super) fn recover_rails(&mut self, peer: NodeId, link: &mut Link) {
        let has_failed = |rail: &Rail| rail.failure.is_some();
        while let Some(rail) = link.upgrade.take_rail(&mut link.session, has_failed) {
            let (rail_id, ports, stage) = (rail.id, rail.ports, rail.get_failure_stage());
            let port = self.rdma.ports.get_selection(ports.local).map(|port| format!(" on {port}"));
            let cause = rail.failure.expect("`has_failed` returned true");
            let reason = format!("the queue pair{} failed: {cause}", port.unwrap_or_default());
            self.fail_rail(peer, link, (rail_id, ports), stage, reason);
        }
        self.plan_rails(peer, link);
    }

    fn is_verbs_allowed(&self, link: &Link) -> bool {
        !link.is_tcp_only && self.settings.transport != Transport::Tcp
    }

    fn report_fallback(&mut self, link: &Link, reason: String) {
        if link.awaits_verbs {
            self.fatal_error.get_or_insert(LinkError::Verbs(reason));
        } else {
            self.notify_once("fall-back", format!("using TCP instead of verbs: {reason}"));
        }
    }

    /// Schedules the recovery of the link's failed rails, if it has any.
    fn note_failures(&mut self, peer: NodeId, link: &Link) {
        if link.upgrade.rails.iter().any(|rail| rail.failure.is_some())
            && !self.rdma.failed_peers.contains(&peer)
        {
            self.rdma.failed_peers.push(peer);
        }
    }

    /// Applies a change to either node's ports.
    fn update_planner(&mut self, peer: NodeId, link: &mut Link) {
        let upgrade = &mut link.upgrade;
        match (self.rdma.ports.list_offers(&self.settings), &upgrade.peer_ports) {
            (Ok(local_ports), Some(Ok(remote_ports))) if self.me < peer => {
                upgrade.planner.get_or_insert_default().set_ports(&local_ports, remote_ports);
                self.plan_rails(peer, link);
            }
            (Ok(_), Some(Err(reason))) => {
                info!(peer = peer.0, "link uses TCP: the peer cannot use verbs: {reason}");
                let reason = format!("node {} reports: {reason}", peer.0);
                upgrade.planner = None;
                close_rails(peer, link, |_| true, "the peer has no port");
                self.report_fallback(link, reason);
            }
            _ => upgrade.planner = None,
        }
    }

    /// On the initiator, closes and opens rails as the planner requires.
    fn plan_rails(&mut self, peer: NodeId, link: &mut Link) {
        let now = Instant::now();
        link.upgrade.retry_time = None;
        let Some(planner) = link.upgrade.planner.take() else { return };
        close_rails(peer, link, |rail| !planner.is_planned(rail.ports), "it is no longer needed");
        link.upgrade.planner = Some(planner);
        while let Some(planner) = &mut link.upgrade.planner {
            if let Some(ports) = planner.poll_connect(now, link.upgrade.is_striping) {
                link.upgrade.last_rail_id += 1;
                self.open_rail(peer, link, link.upgrade.last_rail_id, ports);
                continue;
            }
            link.upgrade.retry_time = planner.poll_timeout(now);
            self.schedule_timeout(link.upgrade.retry_time);
            if let Some(reason) = planner.get_error().map(str::to_owned) {
                info!(peer = peer.0, "link uses TCP: {reason}");
                self.report_fallback(link, format!("with node {}, {reason}", peer.0));
                ControlMessage::NoPath(reason).send(link);
            }
            break;
        }
    }

    fn open_rail(&mut self, peer: NodeId, link: &mut Link, rail_id: u32, ports: PortPair) {
        debug!(peer = peer.0, rail_id, ?ports, "offering a queue pair");
        let serial = self.rdma.channel_serial.checked_add(1).unwrap_or(1);
        let device = self.get_or_open_device(ports.local);
        match device.and_then(|device| RdmaChannel::new(&device, peer, serial)) {
            Ok(channel) => {
                self.rdma.channel_serial = serial;
                ControlMessage::Offer { rail_id, ports, endpoint: channel.endpoint() }.send(link);
                let (id, stage) = (rail_id, Stage::Offered);
                let (stream_state, is_peer_ready, failure) = Default::default();
                let rail = Rail { id, ports, channel, stream_state, stage, is_peer_ready, failure };
                link.upgrade.rails.push(rail);
            }
            Err(cause) => {
                self.fail_rail(peer, link, (rail_id, ports), FailureStage::Probe, cause.to_string())
            }
        }
    }

    fn start_connect(
        &mut self,
        peer: NodeId,
        rail: &mut Rail,
        remote: &Endpoint,
    ) -> io::Result<()> {
        let device = self.get_or_open_device(rail.ports.local)?;
        let (job, pending) = rail.channel.prepare_connect(&device, remote, &self.settings.path)?;
        let serial = rail.channel.get_serial();
        self.get_workers()?.spawn(move || WorkResult::Connect { peer, serial, result: job.run() });
        self.rdma.pending_connects.insert(serial, pending);
        rail.stage = Stage::Connecting;
        Ok(())
    }

    fn fail_rail(
        &mut self,
        peer: NodeId,
        link: &mut Link,
        (rail_id, ports): (u32, PortPair),
        stage: FailureStage,
        reason: String,
    ) {
        info!(peer = peer.0, rail_id, "rail closed: {reason}");
        ControlMessage::Close { rail_id, stage, reason: reason.clone() }.send(link);
        self.record_failure(link, ports, stage, reason);
    }

    fn record_failure(
        &mut self,
        link: &mut Link,
        ports: PortPair,
        stage: FailureStage,
        reason: String,
    ) {
        let now = Instant::now();
        if !matches!(stage, FailureStage::Established { .. }) {
            self.rdma.ports.record_failure(ports.local);
            // The timers suspend a port that keeps failing.
            self.schedule_timeout(Some(now));
        }
        if let Some(planner) = &mut link.upgrade.planner {
            planner.record_failure(now, ports, stage, reason);
        }
    }
}

fn probe_if_ready(rail: &mut Rail) {
    if rail.is_peer_ready && rail.stage == Stage::Connected {
        rail.try_run(|rail| rail.channel.probe());
    }
}

/// Closes the rails that satisfy `predicate` although they have not failed.
fn close_rails(peer: NodeId, link: &mut Link, predicate: impl Fn(&Rail) -> bool, reason: &str) {
    while let Some(Rail { id: rail_id, .. }) = link.upgrade.take_rail(&mut link.session, &predicate)
    {
        info!(peer = peer.0, rail_id, "rail closed: {reason}");
        let stage = FailureStage::Established { is_early: false };
        ControlMessage::Close { rail_id, stage, reason: reason.into() }.send(link);
    }
}

fn decline_upgrade(link: &mut Link) {
    ControlMessage::Declined.send(link);
    abandon_upgrade(link);
}

fn abandon_upgrade(link: &mut Link) {
    link.upgrade.reset(&mut link.session);
    link.upgrade.is_abandoned = true;
}
