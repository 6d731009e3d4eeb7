//! A flag that requests a wake-up by a mechanism other than the [`EventCount`](super::EventCount).

use super::sync::{AtomicU32, AtomicU64, Ordering, fence};

/// A word that one process writes and others only read.
///
/// The owner [raises](Self::raise) it and then checks for work once more. A producer publishes work
/// and then checks whether it [is raised](Self::is_raised). Either the owner sees the work or the
/// producer sees the flag.
pub trait WakeFlag {
    /// Requests a wake-up.
    fn raise(&self);
    /// Cancels the request. Other processes may not see that immediately.
    fn lower(&self);
    /// Whether the owner needs a wake-up. This works through a read-only mapping.
    fn is_raised(&self) -> bool;
}

macro_rules! impl_wake_flag {
    ($($word:ty)*) => {$(
        impl WakeFlag for $word {
            #[inline]
            fn raise(&self) {
                self.store(1, Ordering::Relaxed);
                fence(Ordering::SeqCst);
            }

            #[inline]
            fn lower(&self) {
                self.store(0, Ordering::Relaxed);
            }

            #[inline]
            fn is_raised(&self) -> bool {
                fence(Ordering::SeqCst);
                self.load(Ordering::Relaxed) != 0
            }
        }
    )*};
}

impl_wake_flag!(AtomicU32 AtomicU64);
