//! A futex-based event count, on which a process sleeps until another publishes an update.

use std::time::Duration;

use super::sync::{AtomicU32, Ordering, fence};

/// One futex on which all of a node's waiters sleep, each with a bit of the futex bitset, so that
/// one system call wakes any number of them.
///
/// A waiter calls [`prepare_wait`](Self::prepare_wait), registers with each [`WaiterSet`], checks
/// its condition once more, and only then sleeps. A notifier publishes its update,
/// [takes](WaiterSet::take) the waiter set, and calls [`notify`](Self::notify). Either the waiter
/// sees the update or the notifier sees the waiter.
#[derive(Debug, Default)]
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[repr(C, align(128))]
pub struct EventCount {
    generation: AtomicU32,
}

/// The bits of the waiters that sleep on one condition.
#[derive(Debug, Default)]
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[repr(C)]
pub struct WaiterSet(AtomicU32);

/// A thread that is about to sleep.
#[derive(Debug)]
pub struct Waiter<'a> {
    event_count: &'a EventCount,
    observed_generation: u32,
    bit: u32,
}

impl EventCount {
    /// Prepares to sleep. Waiters whose `waiter_index` is equal modulo 32 share a bit, and may be
    /// woken spuriously.
    pub fn prepare_wait(&self, waiter_index: u32) -> Waiter<'_> {
        Waiter {
            event_count: self,
            observed_generation: self.generation.load(Ordering::Acquire),
            bit: 1 << (waiter_index % 32),
        }
    }

    /// Wakes the waiters in `waiter_mask`, which [`WaiterSet::take`] returned. Makes no system call
    /// if the mask is zero.
    pub fn notify(&self, waiter_mask: u32) {
        if waiter_mask != 0 {
            self.generation.fetch_add(1, Ordering::Release);
            futex::wake(&self.generation, waiter_mask);
        }
    }
}

impl WaiterSet {
    /// Empties the set and returns its mask, for [`EventCount::notify`]. Call it after publishing
    /// the update.
    pub fn take(&self) -> u32 {
        fence(Ordering::SeqCst);
        if self.0.load(Ordering::Relaxed) == 0 { 0 } else { self.0.swap(0, Ordering::Acquire) }
    }
}

impl Waiter<'_> {
    /// Adds this waiter to `waiters`, so that it is woken when that set is next taken.
    pub fn register(&self, waiters: &WaiterSet) {
        waiters.0.fetch_or(self.bit, Ordering::Release);
        fence(Ordering::SeqCst);
    }

    /// Sleeps until this waiter is notified or `timeout` elapses. It may wake spuriously.
    pub fn sleep(self, timeout: Duration) {
        futex::wait(&self.event_count.generation, self.observed_generation, self.bit, timeout);
    }
}

#[cfg(not(loom))]
mod futex {
    use std::{num::NonZeroU32, time::Duration};

    use rustix::{
        thread::futex::{Flags, wait_bitset, wake_bitset},
        time::{ClockId, Timespec, clock_gettime},
    };

    use super::AtomicU32;

    pub fn wait(word: &AtomicU32, expected: u32, bits: u32, timeout: Duration) {
        let timeout = Timespec::try_from(timeout).ok();
        let deadline =
            timeout.and_then(|timeout| clock_gettime(ClockId::Monotonic).checked_add(timeout));
        if let Some(bits) = NonZeroU32::new(bits) {
            // After each possible error (`EAGAIN`, `EINTR`, `ETIMEDOUT`) the caller checks again.
            let _ = wait_bitset(word, Flags::empty(), expected, deadline.as_ref(), bits);
        }
    }

    pub fn wake(word: &AtomicU32, bits: u32) {
        if let Some(bits) = NonZeroU32::new(bits) {
            // This fails only for an invalid address, and `word` is a reference.
            let _ = wake_bitset(word, Flags::empty(), i32::MAX as u32, bits);
        }
    }
}

/// A futex that never times out, so that loom reports a lost wake-up as a deadlock.
#[cfg(loom)]
mod futex {
    use loom::sync::{Condvar, Mutex};

    use super::{AtomicU32, Duration, Ordering};

    loom::lazy_static! {
        static ref KERNEL: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
    }

    pub fn wait(word: &AtomicU32, expected: u32, _bits: u32, _timeout: Duration) {
        let guard = KERNEL.0.lock().unwrap();
        if word.load(Ordering::Relaxed) == expected {
            drop(KERNEL.1.wait(guard));
        }
    }

    pub fn wake(_word: &AtomicU32, _bits: u32) {
        drop(KERNEL.0.lock().unwrap());
        KERNEL.1.notify_all();
    }
}
