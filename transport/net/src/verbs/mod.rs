//! Reliable-connection queue pairs on InfiniBand and RoCE devices.
//!
//! The calls go through `library`, which loads libibverbs on first use. Where libibverbs is
//! missing, listing the devices fails and no other call is made. Destructors ignore errors, since
//! destroying a resource may fail once its device has been removed.

mod completions;
mod credits;
mod device;
mod handles;
mod inventory;
mod library;
mod numa;
mod path;
mod planner;
mod queue_pair;
mod rdma_channel;
mod selection;

use std::{io, ptr::NonNull};

pub(crate) use completions::Completion;
pub(crate) use device::Device;
pub(crate) use handles::Registration;
pub(crate) use inventory::check_hardware;
pub(crate) use inventory::has_devices;
pub use inventory::{DeviceReport, GidKind, GidReport, PortReport};
pub(crate) use planner::{FailureStage, PortId, PortOffer, PortPair, RailPlanner};
pub(crate) use queue_pair::PendingConnect;
pub(crate) use rdma_channel::{Endpoint, RdmaChannel};
pub(crate) use selection::scan_ports;
pub use selection::{
    DeviceInventory, PortSelection, RECOMMENDED_MEMLOCK, list_usable_ports, query_devices,
};

/// Why verbs cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum VerbsUnavailable {
    #[error("this machine has no RDMA device")]
    NoHardware,
    #[error("this machine's RDMA devices are neither InfiniBand nor RoCE")]
    UnsupportedHardware,
    #[error("{0}")]
    NoActivePort(String),
    #[error("{0}")]
    Other(String),
}

impl VerbsUnavailable {
    /// Whether TCP is the right transport for this machine, so that no notice is due.
    pub fn is_expected(&self) -> bool {
        matches!(self, Self::NoHardware | Self::UnsupportedHardware)
    }
}

impl From<io::Error> for VerbsUnavailable {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}

/// Prefixes `error` with the `operation` that failed.
fn operation_error(operation: &str, error: &io::Error) -> io::Error {
    io::Error::other(format!("cannot {operation}: {error}"))
}

/// Checks the result of a call that returns an error number.
fn check_code(code: i32, operation: &str) -> io::Result<()> {
    match code {
        0 => Ok(()),
        // Some calls and providers return -1 and set `errno` instead.
        ..0 => Err(operation_error(operation, &io::Error::last_os_error())),
        1.. => Err(operation_error(operation, &io::Error::from_raw_os_error(code))),
    }
}

/// Checks the result of a call that pins memory, and returns null and sets `errno` on failure.
fn check_created<T>(pointer: *mut T, operation: &str) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| pinning_error(operation, &io::Error::last_os_error()))
}

/// Like [`operation_error`], and names `RLIMIT_MEMLOCK`, the usual reason why pinning fails.
fn pinning_error(operation: &str, error: &io::Error) -> io::Error {
    let error = operation_error(operation, error);
    match inventory::get_memlock_limit() {
        Some(limit) => {
            io::Error::other(format!("{error} ({})", inventory::format_memlock_advice(limit)))
        }
        None => error,
    }
}
