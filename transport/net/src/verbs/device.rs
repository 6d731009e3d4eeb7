//! One open port of a device: its address, its memory registrations and its asynchronous events.

use std::{io, os::fd::AsRawFd, rc::Rc};

use super::library::{ibv_access_flags, ibv_event_type};
use mio::{Interest, Registry, unix::SourceFd};

use super::{
    Completion, GidKind, PortSelection, Registration,
    completions::CompletionQueues,
    handles::{Context, DeviceList, ProtectionDomain},
    inventory,
    numa::DeviceLocality,
    operation_error,
    path::PortAddress,
};
use crate::poll_source::PollSource;
use wireup_shm::Region;

const IBV_ACCESS_RELAXED_ORDERING: ibv_access_flags = ibv_access_flags(1 << 20);
/// DSCP 26 with ECN, the class that RoCE v2 fabrics conventionally make lossless.
const ROCE_V2_TRAFFIC_CLASS: u8 = 106;

pub(crate) struct Device {
    /// The index of the port in the keys of a buffer.
    pub slot: usize,
    pub(super) default_traffic_class: u8,
    pub(super) selection: PortSelection,
    pub(super) address: PortAddress,
    pub(super) completions: CompletionQueues,
    pub(super) domain: Rc<ProtectionDomain>,
    context: Rc<Context>,
}

impl Device {
    /// Opens the port, and adds its descriptors to `registry`. If it `is_first`, this thread then
    /// allocates memory near it.
    pub fn open(
        selection: PortSelection,
        slot: usize,
        is_first: bool,
        registry: &Registry,
    ) -> io::Result<Self> {
        let PortSelection { device: name, port, gid } = &selection;
        if is_first {
            DeviceLocality::for_device(name).prefer_local_memory();
        }
        let open_context = || {
            let list = DeviceList::new()?;
            let listed = list.iter().find(|device| device.name() == *name);
            listed.ok_or(io::ErrorKind::NotFound)?.open()
        };
        let context =
            open_context().map_err(|error| operation_error(&format!("open {name}"), &error))?;
        let context = Rc::new(context);
        let device = Self {
            slot,
            default_traffic_class: match gid.kind {
                GidKind::RoceV2 => inventory::read_global_traffic_class(name, port.number)
                    .unwrap_or(ROCE_V2_TRAFFIC_CLASS),
                _ => 0,
            },
            address: PortAddress::new(port, gid).map_err(io::Error::other)?,
            completions: CompletionQueues::new(&context)?,
            domain: Rc::new(ProtectionDomain::new(&context)?),
            context,
            selection,
        };
        rustix::io::ioctl_fionbio(device.context.async_fd(), true)?;
        for (fd, source) in [
            (device.completions.channel_fd(), PollSource::CompletionChannel(slot)),
            (device.context.async_fd(), PollSource::AsyncEvents),
        ] {
            registry.register(&mut SourceFd(&fd.as_raw_fd()), source.into(), Interest::READABLE)?;
        }
        Ok(device)
    }

    pub fn owns(&self, registration: &Registration) -> bool {
        registration.is_in_domain(&self.domain)
    }

    /// Registers a ring buffer so that a peer with its remote key can write to it.
    pub(super) fn register_target(&self, region: Region) -> io::Result<Registration> {
        Registration::new(&self.domain, region, get_target_access())
    }

    /// Registers a buffer for remote writes, with relaxed PCIe ordering where that exists. That is
    /// safe because the data is read only after a later, strictly ordered write to a ring buffer.
    pub fn register_buffer(&self, region: Region) -> io::Result<Registration> {
        let access = get_target_access() | IBV_ACCESS_RELAXED_ORDERING;
        Registration::new(&self.domain, region.clone(), access)
            .or_else(|_| self.register_target(region))
    }

    /// Registers `region` without remote access.
    pub(super) fn register_source(&self, region: Region) -> io::Result<Registration> {
        // Write access makes the kernel pin private pages rather than the shared zero page.
        Registration::new(&self.domain, region, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)
    }

    /// See [`CompletionQueues::arm`].
    pub fn arm(&self) -> io::Result<()> {
        self.completions.arm()
    }

    /// To be called when the completion channel is readable.
    pub fn read_completion_events(&self) {
        self.completions.read_events();
    }

    /// Passes every pending completion to `handle`.
    pub fn drain(&self, handle: impl FnMut(Completion)) -> io::Result<()> {
        self.completions.drain(handle)
    }

    /// Reads the asynchronous events, and fails if the device is unusable. Returns whether a port's
    /// state, addresses or partitions have changed.
    pub fn read_async_events(&self) -> io::Result<bool> {
        let mut has_port_event = false;
        loop {
            match self.context.read_async_event() {
                Ok(ibv_event_type::IBV_EVENT_DEVICE_FATAL) => {
                    return Err(io::Error::other("the device has failed or been removed"));
                }
                Ok(ibv_event_type::IBV_EVENT_CQ_ERR) => {
                    return Err(io::Error::other("a completion queue has failed"));
                }
                Ok(
                    ibv_event_type::IBV_EVENT_PORT_ACTIVE
                    | ibv_event_type::IBV_EVENT_PORT_ERR
                    | ibv_event_type::IBV_EVENT_LID_CHANGE
                    | ibv_event_type::IBV_EVENT_GID_CHANGE
                    | ibv_event_type::IBV_EVENT_PKEY_CHANGE
                    | ibv_event_type::IBV_EVENT_SM_CHANGE,
                ) => has_port_event = true,
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(has_port_event);
                }
                Err(error) => return Err(operation_error("read asynchronous events", &error)),
            }
        }
    }

    /// Fails if the port is down or has lost the selected GID. The removal of a software device
    /// deletes its GIDs, and then blocks until the device is closed.
    pub fn check_presence(&self) -> io::Result<()> {
        let PortSelection { port, gid, .. } = &self.selection;
        if !inventory::is_active(&self.context.query_port(port.number)?) {
            return Err(io::Error::other(format!("port {} is down", port.number)));
        }
        match self.context.query_gid(port.number, gid.index.into()) {
            Ok(address) if address == self.address.gid => Ok(()),
            _ => Err(io::Error::other(format!("{gid} has been removed"))),
        }
    }
}

fn get_target_access() -> ibv_access_flags {
    ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE
}
