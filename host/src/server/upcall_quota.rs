//! Limits the memory of upcalls that the resource manager has not completed, and may never
//! complete.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use wireup_types::Status;

use super::{Callback, Result};

/// The bytes that pending upcalls use. Clones share the counter.
#[derive(Clone, Default)]
pub(super) struct UpcallQuota(Arc<AtomicUsize>);

/// One upcall's part of the quota, which is released on drop.
pub(super) struct Reservation(UpcallQuota, usize);

impl UpcallQuota {
    const MAX_BYTES: usize = 16 << 20;
    /// The fixed cost of an upcall, which limits their number to 4,096.
    const OVERHEAD_BYTES: usize = 4 << 10;

    /// Reserves quota for an upcall, or returns `ERR_OUT_OF_RESOURCE`.
    pub fn reserve(&self, argument_bytes: usize) -> Result<Reservation> {
        let cost_bytes = argument_bytes + Self::OVERHEAD_BYTES;
        let (used_bytes, reservation) = (
            self.0.fetch_add(cost_bytes, Ordering::Relaxed),
            Reservation(self.clone(), cost_bytes),
        );
        (used_bytes + cost_bytes <= Self::MAX_BYTES)
            .then_some(reservation)
            .ok_or(Status::ERR_OUT_OF_RESOURCE)
    }
}

impl Reservation {
    /// Reserves the fixed cost of one more upcall in the same quota, even beyond its limit.
    pub fn reserve_overhead(&self) -> Self {
        self.0.0.fetch_add(UpcallQuota::OVERHEAD_BYTES, Ordering::Relaxed);
        Self(self.0.clone(), UpcallQuota::OVERHEAD_BYTES)
    }

    /// Wraps `callback` so that calling it releases this reservation.
    pub fn release_on_call<T: 'static>(
        self,
        callback: impl FnOnce(Result<T>) + Send + 'static,
    ) -> Callback<T> {
        Box::new(move |result| {
            drop(self);
            callback(result);
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}
