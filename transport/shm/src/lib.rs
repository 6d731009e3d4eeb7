//! Shared-memory primitives for the processes of one node.
//!
//! A process that shares these structures may be killed or stopped between any two instructions, or
//! may corrupt them. So they contain no locks, and a reader validates whatever another process
//! wrote.

mod barrier;
mod event_count;
mod pins;
mod pipe;
mod ready_set;
mod spin_wait;
mod wake_flag;

#[cfg(not(loom))]
mod arena;
#[cfg(not(loom))]
mod prefault;
#[cfg(not(loom))]
mod region;
#[cfg(not(loom))]
mod segment;

#[cfg(not(loom))]
pub use arena::{Arena, ArenaReader};
pub use barrier::{ArriveResult, BarrierToken, ShmBarrier};
pub use event_count::{EventCount, Waiter, WaiterSet};
pub use pins::{Generation, Pin, PinTable};
pub use pipe::{CorruptPipe, Pipe, PipeReader, PipeWriter};
#[cfg(not(loom))]
pub use prefault::prefault_pages;
pub use ready_set::ReadySet;
#[cfg(not(loom))]
pub use region::Region;
#[cfg(not(loom))]
pub use segment::Shared;
pub use spin_wait::SpinWait;
pub use wake_flag::WakeFlag;

/// The standard atomics, or loom's when the protocols are model-checked.
mod sync {
    #[cfg(not(loom))]
    pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

    #[cfg(loom)]
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}
