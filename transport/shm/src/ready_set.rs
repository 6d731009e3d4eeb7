//! Tells one poller which of many processes have written something.

use super::sync::{AtomicU64, Ordering};

const WORD_COUNT: usize = 64;
const WORD_BITS: usize = u64::BITS as usize;

/// A set of indexes modulo 4,096. Any process can corrupt it, so the poller treats it as a hint.
#[derive(Debug)]
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[repr(C, align(128))]
pub struct ReadySet([AtomicU64; WORD_COUNT]);

impl ReadySet {
    /// Adds `index`. Call it after publishing the data.
    #[inline]
    pub fn insert(&self, index: usize) {
        self.0[index / WORD_BITS % WORD_COUNT]
            .fetch_or(1 << (index % WORD_BITS), Ordering::Release);
    }

    /// Empties the set, and passes each index below `end` that may have been added to `visit`.
    #[inline]
    pub fn drain(&self, end: usize, mut visit: impl FnMut(usize)) {
        for (word_index, word) in self.0.iter().enumerate().take(end.div_ceil(WORD_BITS)) {
            if word.load(Ordering::Relaxed) == 0 {
                continue;
            }
            let mut bits = word.swap(0, Ordering::Acquire);
            while bits != 0 {
                let first = word_index * WORD_BITS + bits.trailing_zeros() as usize;
                (first..end).step_by(WORD_COUNT * WORD_BITS).for_each(&mut visit);
                bits &= bits - 1;
            }
        }
    }
}

#[cfg(not(loom))]
#[test]
fn drain_visits_each_index_that_shares_a_bit_once() {
    let (set, mut indexes) = (<ReadySet as zerocopy::FromZeros>::new_zeroed(), Vec::new());
    [5, 4096 + 70, 5].into_iter().for_each(|index| set.insert(index));
    for _ in 0..2 {
        set.drain(4096 + 100, |index| indexes.push(index));
    }
    assert_eq!(indexes, [5, 4096 + 5, 70, 4096 + 70]);
}
