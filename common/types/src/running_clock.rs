//! A clock that excludes the time in which its process did not run.

use std::time::{Duration, Instant};

/// Converts wall-clock time to running time, which does not advance while the process is stopped,
/// swapped out or starved of CPU. A timeout on a peer uses it, since the process could not have
/// received anything from the peer in that time.
///
/// While it has a deadline, the owner calls [`advance`](Self::advance) at least once in each
/// [`tick`](Self::tick). Whatever exceeds two ticks between two calls is a stall.
#[derive(Clone, Copy, Debug)]
pub struct RunningClock {
    tick: Duration,
    wall_time: Instant,
    running_time: Instant,
}

impl RunningClock {
    const MIN_TICK: Duration = Duration::from_millis(5);
    const MAX_TICK: Duration = Duration::from_secs(1);

    /// Creates a clock that reads `now`, and is precise enough to measure `timeout`.
    pub fn new(now: Instant, timeout: Duration) -> Self {
        let tick = (timeout / 10).clamp(Self::MIN_TICK, Self::MAX_TICK);
        Self { tick, wall_time: now, running_time: now }
    }

    /// The longest time for which the owner may sleep.
    pub fn tick(&self) -> Duration {
        self.tick
    }

    /// The running time of the last update.
    #[inline]
    pub fn running_time(&self) -> Instant {
        self.running_time
    }

    /// The wall-clock time of the last update.
    pub fn wall_time(&self) -> Instant {
        self.wall_time
    }

    /// Updates the clock to the wall-clock time `now`. Returns whether it has excluded a stall.
    #[inline]
    pub fn advance(&mut self, now: Instant) -> bool {
        let (elapsed, max_gap) = (now.saturating_duration_since(self.wall_time), 2 * self.tick);
        self.wall_time += elapsed;
        self.running_time += elapsed.min(max_gap);
        elapsed > max_gap
    }

    /// Updates the clock to the wall-clock time `now`, and excludes all time since the last update.
    pub fn skip_to(&mut self, now: Instant) {
        self.wall_time = self.wall_time.max(now);
    }

    /// Returns the wall-clock time of the next update, given a `deadline` in running time.
    #[inline]
    pub fn get_wake_time(&self, deadline: Instant) -> Instant {
        self.wall_time + deadline.saturating_duration_since(self.running_time).min(self.tick)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn advance_counts_a_stall_as_two_ticks() {
        let start = Instant::now();
        let mut clock = RunningClock::new(start, 10 * SECOND);
        assert!(!clock.advance(start + SECOND));
        assert!(clock.advance(start + 100 * SECOND));
        assert_eq!(clock.running_time(), start + 3 * SECOND);
        assert_eq!(clock.get_wake_time(start + 10 * SECOND), start + 101 * SECOND);
        assert_eq!(clock.get_wake_time(start), start + 100 * SECOND);
    }
}
