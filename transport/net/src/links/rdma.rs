//! A node's verbs ports: scanned in the background, polled with the sockets, and followed as they go
//! down and return.

use std::{
    io, mem,
    rc::Rc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use tracing::{debug, info};

use super::{LinkContext, Links, port_table::PortTable, worker::Workers};
use crate::{
    LinkError,
    verbs::{
        Device, PendingConnect, PortId, PortSelection, Registration, VerbsUnavailable,
        check_hardware, scan_ports,
    },
};
use wireup_shm::Region;
use wireup_types::{MAX_RAILS, NodeId, RegionId, RemoteKeys, Transport};

/// A buffer of this size is registered with every port that is as good as the best. For a smaller
/// one, the further registrations would take longer than the transfer.
pub(super) const MIN_STRIPED_BYTES: usize = 4 << 20;
const MIN_SCAN_DELAY: Duration = Duration::from_millis(250);
const MAX_SCAN_DELAY: Duration = Duration::from_secs(10);

/// A buffer's registrations, by port slot.
pub(super) type Registrations = [Option<Registration>; MAX_RAILS];

pub(super) enum WorkResult {
    Scan(Result<Vec<PortSelection>, VerbsUnavailable>),
    Connect { peer: NodeId, serial: u16, result: io::Result<()> },
}

#[derive(Default)]
pub(super) struct RdmaState {
    pub registrations: HashMap<RegionId, Registrations>,
    pub ports: PortTable,
    /// The first scan has finished.
    pub has_scanned: bool,
    is_scanning: bool,
    next_scan: Option<Instant>,
    scan_delay: Duration,
    workers: Option<Workers<WorkResult>>,
    /// The queue pairs that workers are connecting, by channel serial number.
    pub pending_connects: HashMap<u16, PendingConnect>,
    /// The peers whose queue pairs have failed since the sockets were last polled.
    pub failed_peers: Vec<NodeId>,
    pub channel_serial: u16,
}

impl LinkContext {
    pub(super) fn get_workers(&mut self) -> io::Result<&Workers<WorkResult>> {
        let workers = self.rdma.workers.take();
        let workers = workers.map_or_else(|| Workers::new(self.poll.registry()), Ok)?;
        Ok(self.rdma.workers.insert(workers))
    }

    pub(super) fn get_or_open_device(&mut self, id: PortId) -> io::Result<Rc<Device>> {
        self.rdma.ports.get_or_open_device(id, self.poll.registry())
    }

    /// Starts a scan unless one is running. Without RDMA hardware, it finishes at once.
    pub(super) fn start_scan(&mut self) {
        if self.rdma.is_scanning {
            return;
        }
        let (settings, is_first) = (self.settings.clone(), !self.rdma.has_scanned);
        let requested = settings.devices.first().map(String::as_str);
        let precheck = if is_first { check_hardware(requested) } else { Ok(()) };
        match precheck.and_then(|()| Ok(self.get_workers()?)) {
            Ok(workers) => {
                workers.spawn(move || WorkResult::Scan(scan_ports(&settings, is_first)));
                self.rdma.is_scanning = true;
            }
            Err(reason) => {
                self.rdma.ports.update(Err(reason));
                self.rdma.has_scanned = true;
            }
        }
    }

    /// Scans on this thread and opens the best port.
    pub(super) fn require_device(&mut self) -> Result<(), LinkError> {
        self.rdma.ports.update(scan_ports(&self.settings, true));
        self.rdma.has_scanned = true;
        let offers = self.rdma.ports.list_offers(&self.settings);
        let result = offers.and_then(|offers| Ok(self.get_or_open_device(offers[0].id)?));
        result.map(drop).map_err(|reason| LinkError::Verbs(reason.to_string()))
    }

    /// Schedules a scan. The delay doubles with each scan until a port changes.
    fn schedule_scan(&mut self, has_changed: bool) {
        let delay = if has_changed { Duration::ZERO } else { self.rdma.scan_delay * 2 };
        self.rdma.scan_delay = delay.clamp(MIN_SCAN_DELAY, MAX_SCAN_DELAY);
        let time = Instant::now() + self.rdma.scan_delay;
        self.rdma.next_scan = Some(self.rdma.next_scan.map_or(time, |earlier| earlier.min(time)));
        self.schedule_timeout(self.rdma.next_scan);
    }

    pub(super) fn deregister(&mut self, id: RegionId) {
        self.rdma.registrations.remove(&id);
    }
}

impl Links {
    /// Registers `region` with the ports that may carry it. Otherwise its bytes are sent as frame
    /// payloads.
    pub(super) fn register(&mut self, id: RegionId, region: &Region) -> Option<RemoteKeys> {
        if self.context.settings.transport == Transport::Tcp || region.is_empty() {
            return None;
        }
        self.wait_for_first_scan();
        let offers = self.context.rdma.ports.list_offers(&self.context.settings).ok()?;
        let mut is_primary = [false; MAX_RAILS];
        for port in self.links.values().filter_map(|link| link.upgrade.get_primary_port()) {
            is_primary[port.get_slot()] = true;
        }
        is_primary[offers[0].id.get_slot()] |= !is_primary.contains(&true);
        let is_striped = region.len() >= MIN_STRIPED_BYTES;
        let mut ports = Vec::from_iter(offers.iter().filter_map(|offer| {
            let is_stripe = is_striped && offer.is_as_good_as(&offers[0]);
            (is_primary[offer.id.get_slot()] || is_stripe).then_some(offer.id)
        }));
        // If `RLIMIT_MEMLOCK` allows only some registrations, the primary ports get them.
        ports.sort_by_key(|port| !is_primary[port.get_slot()]);

        let (mut registrations, mut keys) = (Registrations::default(), None);
        for port in ports {
            let device = self.context.get_or_open_device(port);
            match device.and_then(|device| device.register_buffer(region.clone())) {
                Ok(registration) => {
                    let remote = registration.remote();
                    keys.get_or_insert(RemoteKeys::new(remote.address))
                        .set_key(port.get_slot(), remote.key);
                    registrations[port.get_slot()] = Some(registration);
                }
                Err(cause) => {
                    debug!(buffer = id.0, %cause, "buffer not registered for RDMA");
                    if keys.is_none() {
                        let text = "copying large blocks instead of writing them by RDMA";
                        self.context.notify_once("registration", format!("{text}: {cause}"));
                    }
                }
            }
        }
        self.context.rdma.registrations.insert(id, registrations);
        keys
    }

    fn wait_for_first_scan(&mut self) {
        if !self.context.rdma.has_scanned {
            self.context.start_scan();
        }
        while !self.context.rdma.has_scanned
            && let Some(Ok(result)) = self.context.rdma.workers.as_ref().map(|w| w.results.recv())
        {
            self.handle_work_result(result);
        }
    }

    pub(super) fn handle_work_results(&mut self) {
        while let Some(workers) = &self.context.rdma.workers
            && let Ok(result) = workers.results.try_recv()
        {
            self.handle_work_result(result);
        }
    }

    fn handle_work_result(&mut self, result: WorkResult) {
        match result {
            WorkResult::Connect { peer, serial, result } => {
                self.context.rdma.pending_connects.remove(&serial);
                self.with_link(peer, |context, link| {
                    context.finish_connect(peer, link, serial, result);
                });
            }
            WorkResult::Scan(ports) => {
                self.context.rdma.is_scanning = false;
                self.check_devices(Device::check_presence);
                let is_first = !mem::replace(&mut self.context.rdma.has_scanned, true);
                let has_changed = self.context.rdma.ports.update(ports) && !is_first;
                if is_first || has_changed {
                    self.publish_ports();
                }
                // A port that has just returned may get its addresses a moment later.
                if has_changed || self.context.rdma.ports.is_missing_port() {
                    self.context.schedule_scan(has_changed);
                }
            }
        }
    }

    pub(super) fn run_rdma_timers(&mut self, now: Instant) {
        let rdma = &mut self.context.rdma;
        if !rdma.is_scanning && rdma.next_scan.take_if(|time| *time <= now).is_some() {
            self.context.start_scan();
        }
        let next_scan = self.context.rdma.next_scan.map(|time| time.max(now + MIN_SCAN_DELAY));
        self.context.schedule_timeout(next_scan);
        let is_in_use = |port| self.links.values().any(|link| link.upgrade.is_up_on(port));
        if self.context.rdma.ports.update_suspensions(now, is_in_use) {
            self.publish_ports();
        }
        self.context.schedule_timeout(self.context.rdma.ports.get_resume_time());
    }

    /// Tells every link and its peer that this node's ports have changed.
    fn publish_ports(&mut self) {
        for (&peer, link) in &mut self.links {
            self.context.send_ports(peer, link);
            self.context.mark_dirty(peer, link);
        }
        let RdmaState { registrations, ports, .. } = &mut self.context.rdma;
        for registration in registrations.values_mut().flatten() {
            registration.take_if(|old| !ports.iter_devices().any(|device| device.owns(old)));
        }
    }

    pub(super) fn has_channels(&self) -> bool {
        self.context.rdma.channel_serial > 0
            && self.context.rdma.ports.iter_devices().next().is_some()
    }

    pub(super) fn arm_devices(&mut self) {
        self.check_devices(Device::arm);
    }

    pub(super) fn handle_completion_event(&mut self, slot: usize) {
        let devices = self.context.rdma.ports.iter_devices();
        devices.filter(|device| device.slot == slot).for_each(|d| d.read_completion_events());
    }

    pub(super) fn handle_async_events(&mut self) {
        let mut has_port_event = false;
        self.check_devices(|device| {
            if !device.read_async_events()? {
                return Ok(());
            }
            has_port_event = true;
            device.check_presence()
        });
        if has_port_event {
            self.context.schedule_scan(true);
        }
    }

    /// Drains the completion queues. Returns whether a queue pair has failed and awaits recovery.
    pub(super) fn poll_completions(&mut self) -> bool {
        for index in 0.. {
            // The clone lets each completion handler borrow the context mutably.
            let Some(device) = self.context.rdma.ports.iter_devices().nth(index).cloned() else {
                break;
            };
            let result = device.drain(|completion| {
                if let Some(link) = self.links.get_mut(&completion.peer()) {
                    self.context.handle_completion(link, &completion);
                }
            });
            if let Err(cause) = result {
                self.close_device(device.slot, &cause);
                // The indices have shifted.
                return self.poll_completions();
            }
        }
        !self.context.rdma.failed_peers.is_empty()
    }

    pub(super) fn recover_failed_channels(&mut self) {
        if !self.context.rdma.failed_peers.is_empty() {
            self.check_devices(Device::check_presence);
        }
        for peer in mem::take(&mut self.context.rdma.failed_peers) {
            self.with_link(peer, |context, link| context.recover_rails(peer, link));
        }
    }

    /// Runs `operation` on each open device, and closes those on which it fails.
    fn check_devices(&mut self, mut operation: impl FnMut(&Device) -> io::Result<()>) {
        let devices = self.context.rdma.ports.iter_devices();
        let failures = devices.filter_map(|device| Some((device.slot, operation(device).err()?)));
        for (slot, cause) in Vec::from_iter(failures) {
            self.close_device(slot, &cause);
        }
    }

    fn close_device(&mut self, slot: usize, cause: &io::Error) {
        let Some(reason) = self.context.rdma.ports.remove_port(slot, cause) else { return };
        info!("closing a verbs device: {reason}");
        if self.context.rdma.ports.list_offers(&self.context.settings).is_ok() {
            self.context.notify_once("rail", format!("{reason}; continuing on the other ports"));
        }
        self.publish_ports();
        self.context.schedule_scan(true);
    }
}
