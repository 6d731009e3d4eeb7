//! A shared-memory barrier that any set of processes can use without setting it up.

use super::{
    WaiterSet,
    sync::{AtomicU64, Ordering},
};

/// One cache line in which the members of one operation at a time count their arrivals.
///
/// The last member to arrive completes the barrier and frees it with a single compare-and-swap, so
/// there is no intermediate state to recover. Until then any member may [withdraw](Self::withdraw).
/// It must not arrive again, so that generation can no longer complete and all its members
/// eventually withdraw. Thus either every member sees the barrier complete, or none does. Failures,
/// timeouts and two operations that contend for one barrier are left to a slower path.
#[derive(Debug, Default)]
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[repr(C, align(64))]
pub struct ShmBarrier {
    /// The generation in the high 48 bits, and the number of waiting members in the low 16.
    state: AtomicU64,
    /// Identifies the operation. The first member to arrive writes this and `serial`.
    tag: AtomicU64,
    serial: AtomicU64,
    /// The sleeping members. The member that completes the barrier takes and notifies them.
    pub waiters: WaiterSet,
}

const COUNT_MASK: u64 = 0xffff;
const GENERATION_STEP: u64 = COUNT_MASK + 1;
/// The count while the first member writes the tag.
const OPENING: u64 = COUNT_MASK;

/// The result of [`ShmBarrier::arrive`].
#[derive(Debug)]
pub enum ArriveResult {
    /// The caller arrived last, and must notify [`ShmBarrier::waiters`]. Carries the serial number.
    Complete(u64),
    /// Other members have not arrived yet.
    Waiting(BarrierToken),
    /// Another process is initializing the barrier. Retry, but with a limit: it may have died.
    Opening,
    /// Another operation occupies the barrier.
    Occupied,
}

/// Identifies the generation of the barrier in which a member waits.
#[derive(Clone, Copy, Debug)]
pub struct BarrierToken {
    generation: u64,
    /// The serial number that the first member allocated, which is the same for all members.
    pub serial: u64,
}

impl ShmBarrier {
    /// The maximum number of members.
    pub const CAPACITY: usize = OPENING as usize - 1;

    /// Counts the caller as one of the `member_count` members of operation `tag`. The first member
    /// calls `allocate_serial`, and every member receives its result.
    pub fn arrive(
        &self,
        tag: u64,
        member_count: usize,
        allocate_serial: impl FnOnce() -> u64,
    ) -> ArriveResult {
        if member_count == 1 {
            return ArriveResult::Complete(allocate_serial());
        }
        let mut state = self.state.load(Ordering::Acquire);
        loop {
            let (generation, count) = (state & !COUNT_MASK, state & COUNT_MASK);
            let is_last = count + 1 == member_count as u64;
            let mut serial = 0;
            let next = match count {
                0 => generation.wrapping_add(GENERATION_STEP) | OPENING,
                OPENING => return ArriveResult::Opening,
                // If `tag` or `serial` already belongs to a later generation, the exchange below
                // fails.
                _ if self.tag.load(Ordering::Relaxed) != tag => return ArriveResult::Occupied,
                _ => {
                    serial = self.serial.load(Ordering::Relaxed);
                    if is_last { generation } else { state + 1 }
                }
            };
            match self.state.compare_exchange(state, next, Ordering::AcqRel, Ordering::Acquire) {
                Err(current) => state = current,
                Ok(_) if count == 0 => {
                    return ArriveResult::Waiting(self.open(
                        next & !COUNT_MASK,
                        tag,
                        allocate_serial(),
                    ));
                }
                Ok(_) if is_last => return ArriveResult::Complete(serial),
                Ok(_) => return ArriveResult::Waiting(BarrierToken { generation, serial }),
            }
        }
    }

    fn open(&self, generation: u64, tag: u64, serial: u64) -> BarrierToken {
        self.tag.store(tag, Ordering::Relaxed);
        self.serial.store(serial, Ordering::Relaxed);
        self.state.store(generation | 1, Ordering::Release);
        BarrierToken { generation, serial }
    }

    /// Whether all members have arrived. While the caller is counted, only completion can reset the
    /// count to zero.
    #[inline]
    pub fn is_complete(&self, token: BarrierToken) -> bool {
        !token.is_waiting_in(self.state.load(Ordering::Acquire))
    }

    /// Cancels the caller's arrival. Returns false if the barrier has already completed.
    pub fn withdraw(&self, token: BarrierToken) -> bool {
        let decrement = |state| token.is_waiting_in(state).then(|| state - 1);
        self.state.try_update(Ordering::AcqRel, Ordering::Acquire, decrement).is_ok()
    }
}

impl BarrierToken {
    #[inline]
    fn is_waiting_in(self, state: u64) -> bool {
        state & !COUNT_MASK == self.generation && state & COUNT_MASK != 0
    }
}
