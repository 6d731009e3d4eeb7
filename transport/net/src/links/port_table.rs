//! The ports that a node offers to its peers, and their open devices.

use std::{
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use mio::Registry;
use tracing::info;

use crate::verbs::{Device, PortId, PortOffer, PortSelection, VerbsUnavailable};
use wireup_types::{LinkSettings, MAX_RAILS};

/// A port without a working queue pair is suspended after this many consecutive failures.
const MAX_PORT_FAILURES: u32 = 16;
const MIN_SUSPENSION: Duration = Duration::from_secs(30);

struct Port {
    id: PortId,
    selection: PortSelection,
    /// Opened when the first queue pair or registration needs it.
    device: Option<Rc<Device>>,
    failure_count: u32,
    suspension_count: u32,
    /// The port is not offered before this time.
    resume_time: Option<Instant>,
}

#[derive(Default)]
pub(super) struct PortTable {
    /// The best port comes first.
    ports: Vec<Port>,
    id_count: u32,
    /// The largest number of ports that the table has had.
    max_port_count: usize,
    /// Why no port is offered, whenever none is.
    last_error: Option<VerbsUnavailable>,
}

impl PortTable {
    /// Makes the table match the result of a scan. Returns whether it has changed.
    pub fn update(&mut self, scan: Result<Vec<PortSelection>, VerbsUnavailable>) -> bool {
        let selections = scan.unwrap_or_else(|reason| {
            if !self.ports.is_empty() || self.last_error.is_none() {
                info!("verbs are unavailable: {reason}");
                self.last_error = Some(reason);
            }
            Vec::new()
        });
        let previous_count = self.ports.len();
        self.ports.retain(|port| selections.iter().any(|new| port.selection.has_same_address(new)));
        let has_changed = self.ports.len() != previous_count || selections.len() != previous_count;
        for selection in selections {
            if let Some(port) =
                self.ports.iter_mut().find(|port| port.selection.has_same_address(&selection))
            {
                port.selection = selection;
                continue;
            }
            let slot = (0..MAX_RAILS).find(|&slot| self.find_slot(slot).is_none());
            let id = self.create_id(slot.expect("a scan returns at most `MAX_RAILS` ports"));
            let (device, failure_count, suspension_count, resume_time) = Default::default();
            let port = Port { id, selection, device, failure_count, suspension_count, resume_time };
            self.ports.push(port);
        }
        self.ports.sort_by_key(|port| port.selection.get_rank());
        self.max_port_count = self.max_port_count.max(self.ports.len());
        has_changed
    }

    /// Whether a later scan may find a port that is down now.
    pub fn is_missing_port(&self) -> bool {
        self.ports.len() < self.max_port_count
            || self.ports.is_empty()
                && matches!(self.last_error, Some(VerbsUnavailable::NoActivePort(_)))
    }

    /// Returns at least one offer, or why there is none.
    pub fn list_offers(&self, settings: &LinkSettings) -> Result<Vec<PortOffer>, VerbsUnavailable> {
        let (mut offers, mut error) = (Vec::new(), self.last_error.clone());
        for port in self.ports.iter().filter(|port| port.resume_time.is_none()) {
            match PortOffer::new(port.id, &port.selection, !settings.devices.is_empty()) {
                Ok(offer) => offers.push(offer),
                Err(reason) => error = Some(VerbsUnavailable::Other(reason)),
            }
        }
        match offers.is_empty() {
            true => Err(error.unwrap_or(VerbsUnavailable::NoHardware)),
            false => Ok(offers),
        }
    }

    pub fn is_offered(&self, id: PortId) -> bool {
        self.ports.iter().any(|port| port.id == id && port.resume_time.is_none())
    }

    pub fn get_selection(&self, id: PortId) -> Option<&PortSelection> {
        self.ports.iter().find(|port| port.id == id).map(|port| &port.selection)
    }

    pub fn get_or_open_device(
        &mut self,
        id: PortId,
        registry: &Registry,
    ) -> io::Result<Rc<Device>> {
        let is_first = self.iter_devices().next().is_none();
        let port = self.ports.iter_mut().find(|port| port.id == id && port.resume_time.is_none());
        let port = port.ok_or_else(|| io::Error::other("the port is no longer offered"))?;
        if let Some(device) = &port.device {
            return Ok(device.clone());
        }
        let device = Device::open(port.selection.clone(), id.get_slot(), is_first, registry)?;
        Ok(port.device.insert(Rc::new(device)).clone())
    }

    pub fn iter_devices(&self) -> impl Iterator<Item = &Rc<Device>> {
        self.ports.iter().filter_map(|port| port.device.as_ref())
    }

    /// Removes the port in `slot`, and returns a description of the loss.
    pub fn remove_port(&mut self, slot: usize, cause: &io::Error) -> Option<String> {
        let index = self.find_slot(slot)?;
        let reason = format!("lost device {}: {cause}", self.ports.remove(index).selection.device);
        self.last_error = Some(VerbsUnavailable::Other(reason.clone()));
        Some(reason)
    }

    pub fn record_success(&mut self, id: PortId) {
        for port in self.ports.iter_mut().filter(|port| port.id == id) {
            (port.failure_count, port.suspension_count) = (0, 0);
        }
    }

    /// Counts a queue pair that never worked.
    pub fn record_failure(&mut self, id: PortId) {
        self.ports.iter_mut().filter(|port| port.id == id).for_each(|port| port.failure_count += 1);
    }

    /// Suspends the ports that keep failing unless they are in use, and resumes those whose
    /// suspension is over. Returns whether the offers have changed.
    pub fn update_suspensions(&mut self, now: Instant, is_in_use: impl Fn(PortId) -> bool) -> bool {
        let mut has_changed = false;
        for index in 0..self.ports.len() {
            let port = &mut self.ports[index];
            if port.resume_time.take_if(|time| *time <= now).is_some() {
                let slot = port.id.get_slot();
                (self.ports[index].id, has_changed) = (self.create_id(slot), true);
            } else if port.failure_count >= MAX_PORT_FAILURES {
                port.failure_count = 0;
                if port.resume_time.is_none() && !is_in_use(port.id) {
                    port.resume_time = Some(now + MIN_SUSPENSION * (1 << port.suspension_count));
                    (port.suspension_count, has_changed) = (6.min(port.suspension_count + 1), true);
                    let reason = format!(
                        "{MAX_PORT_FAILURES} consecutive queue pairs failed on {}",
                        port.selection
                    );
                    info!("suspended a port: {reason}");
                    self.last_error = Some(VerbsUnavailable::Other(reason));
                }
            }
        }
        has_changed
    }

    /// When a suspension next ends.
    pub fn get_resume_time(&self) -> Option<Instant> {
        self.ports.iter().filter_map(|port| port.resume_time).min()
    }

    fn find_slot(&self, slot: usize) -> Option<usize> {
        self.ports.iter().position(|port| port.id.get_slot() == slot)
    }

    fn create_id(&mut self, slot: usize) -> PortId {
        self.id_count += 1;
        PortId(self.id_count.wrapping_mul(MAX_RAILS as u32) + slot as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::{GidKind, GidReport, PortReport};
    use wireup_types::Secret;

    #[test]
    fn port_that_keeps_failing_is_suspended_unless_in_use_and_then_offered_anew() {
        let gid =
            GidReport { index: 0, address: "fd00::1".parse().unwrap(), kind: GidKind::RoceV2 };
        let selection = PortSelection { device: "rxe0".into(), port: PortReport::default(), gid };
        let settings = LinkSettings::loopback(Secret::from([0; 32]));
        let (mut table, now) = (PortTable::default(), Instant::now());
        assert!(table.update(Ok(vec![selection.clone()])) && !table.update(Ok(vec![selection])));
        let id = table.list_offers(&settings).unwrap()[0].id;
        for is_in_use in [true, false] {
            (0..MAX_PORT_FAILURES).for_each(|_| table.record_failure(id));
            assert_eq!(table.update_suspensions(now, |_| is_in_use), !is_in_use);
            assert_eq!(table.list_offers(&settings).is_ok(), is_in_use);
        }
        assert!(table.update_suspensions(table.get_resume_time().unwrap(), |_| false));
        let new_id = table.list_offers(&settings).unwrap()[0].id;
        assert!(new_id != id && new_id.get_slot() == id.get_slot());
    }
}
