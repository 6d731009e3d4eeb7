//! When to retry a connection to a peer.

use std::time::{Duration, Instant};

const MIN_DELAY: Duration = Duration::from_millis(2);
const MAX_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct ReconnectBackoff {
    next_attempt: Option<Instant>,
    delay: Duration,
}

impl ReconnectBackoff {
    /// Whether an attempt is due. The delay doubles with each attempt until a frame is received.
    pub fn try_start_attempt(&mut self, now: Instant) -> bool {
        let is_due = self.next_attempt.is_none_or(|next_attempt| next_attempt <= now);
        if is_due {
            self.delay = (self.delay * 2).clamp(MIN_DELAY, MAX_DELAY);
            self.next_attempt = Some(now + self.delay);
        }
        is_due
    }

    pub fn next_attempt(&self) -> Option<Instant> {
        self.next_attempt
    }

    /// Makes the next attempt due immediately.
    pub fn reset_delay(&mut self) {
        (self.next_attempt, self.delay) = (None, Duration::ZERO);
    }
}
