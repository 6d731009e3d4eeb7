//! Credit-based flow control for the two ring buffers of a channel. It has no I/O, and both ends
//! compute the same positions.
//!
//! A write consumes one of the receiver's posted receives and a range of its ring buffer. The
//! receiver returns credits by sending the number of writes that it has consumed in the immediate
//! data of its own writes.

use std::{collections::VecDeque, ops::Range};

use super::completions::RECEIVE_DEPTH;

/// Reserved for writes that only return credits, so that two full windows cannot deadlock.
const RESERVED_RECEIVES: usize = 2;
/// A quarter of this, the maximum write length, must fit in 16 bits of the immediate data.
pub(super) const MAX_RING_BYTES: usize = 128 << 10;

/// A position in a ring buffer. A write never wraps: it skips the remaining bytes instead.
#[derive(Clone, Copy, Default)]
struct Cursor(usize);

impl Cursor {
    /// Returns the range for the next `len` bytes, and its cost in bytes, including any skipped.
    fn next(self, len: usize, ring_len: usize) -> (Range<usize>, usize) {
        match self.0 + len {
            end if end <= ring_len => (self.0..end, len),
            _ => (0..len, ring_len - self.0 + len),
        }
    }
}

pub(super) struct Credits {
    ring_len: usize,
    outbound: Cursor,
    /// The cost of each write for which the peer has not returned the credit, and their sum.
    outstanding: VecDeque<usize>,
    outstanding_bytes: usize,
    inbound: Cursor,
    /// The writes that have been consumed but not reported to the peer, and their total cost.
    unreturned: usize,
    unreturned_bytes: usize,
}

impl Credits {
    pub fn new(ring_len: usize) -> Self {
        let (outbound, inbound) = Default::default();
        let outstanding = VecDeque::with_capacity(RECEIVE_DEPTH);
        Self {
            ring_len,
            outbound,
            outstanding,
            outstanding_bytes: 0,
            inbound,
            unreturned: 0,
            unreturned_bytes: 0,
        }
    }

    /// With this limit, a blocked sender has more than half of the ring outstanding, which is the
    /// threshold at which the receiver returns credits unprompted.
    pub fn max_write_len(&self) -> usize {
        self.ring_len / 4
    }

    /// Spends the credits for a write of `len` bytes. Returns its range in the peer's ring buffer
    /// and its immediate data, or `None` if there are too few credits.
    pub fn spend(&mut self, len: usize) -> Option<(Range<usize>, u32)> {
        let (range, cost) = self.outbound.next(len, self.ring_len);
        let window = if len == 0 { RECEIVE_DEPTH } else { RECEIVE_DEPTH - RESERVED_RECEIVES };
        if self.outstanding.len() >= window || self.outstanding_bytes + cost > self.ring_len {
            return None;
        }
        self.outbound = Cursor(range.end);
        self.outstanding.push_back(cost);
        self.outstanding_bytes += cost;
        let immediate = (self.unreturned << 16 | len) as u32;
        (self.unreturned, self.unreturned_bytes) = (0, 0);
        Some((range, immediate))
    }

    /// Whether the peer may be blocked on credits, so that an empty write must return them.
    pub fn must_return_credits(&self) -> bool {
        self.unreturned >= RECEIVE_DEPTH / 2 || self.unreturned_bytes >= self.ring_len / 2
    }

    /// Accounts for a write from the peer. Returns its range in the local ring buffer, or `None` if
    /// `immediate` is invalid. The bytes must be consumed before the next `spend`.
    pub fn receive(&mut self, immediate: u32) -> Option<Range<usize>> {
        let (returned, len) = (immediate as usize >> 16, immediate as usize & 0xffff);
        if returned > self.outstanding.len() || len > self.max_write_len() {
            return None;
        }
        self.outstanding_bytes -= self.outstanding.drain(..returned).sum::<usize>();
        let (range, cost) = self.inbound.next(len, self.ring_len);
        self.inbound = Cursor(range.end);
        self.unreturned += 1;
        self.unreturned_bytes += cost;
        Some(range)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn credits_prevent_overwrite_and_deadlock_in_random_schedules() {
        for seed in 0..300 {
            let mut rng = StdRng::seed_from_u64(seed);
            let mut sides = [Credits::new(4096), Credits::new(4096)];
            let mut in_flight: [VecDeque<(Range<usize>, u32)>; 2] = Default::default();
            let max_len = [8, 100, 1024][seed as usize % 3];
            let mut to_send = [500, 500 * (seed % 2)].map(|count| {
                (0..count).map(|_| rng.random_range(1..=max_len)).collect::<Vec<usize>>()
            });
            for _ in 0..2000 {
                let (side, burst) = (rng.random_range(0..2), rng.random_range(0..80));
                for _ in 0..burst {
                    let Some((range, immediate)) = in_flight[1 - side].pop_front() else { break };
                    assert_eq!(sides[side].receive(immediate), Some(range));
                }
                loop {
                    let data = to_send[side].last().and_then(|&len| sides[side].spend(len));
                    let data = data.inspect(|_| _ = to_send[side].pop());
                    let credit =
                        || sides[side].must_return_credits().then(|| sides[side].spend(0))?;
                    let Some((new, immediate)) = data.or_else(credit) else { break };
                    let is_disjoint =
                        |old: &Range<usize>| old.end.min(new.end) <= old.start.max(new.start);
                    assert!(in_flight[side].iter().all(|(old, _)| is_disjoint(old)), "seed {seed}");
                    in_flight[side].push_back((new, immediate));
                    assert!(in_flight[side].len() <= RECEIVE_DEPTH, "seed {seed}");
                }
            }
            assert!(to_send.iter().all(Vec::is_empty), "seed {seed} deadlocks");
            assert!(in_flight.iter().all(VecDeque::is_empty), "seed {seed} never quiesces");
        }
    }
}
