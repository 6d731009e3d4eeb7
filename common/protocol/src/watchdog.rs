//! Watches one process by sending it pings, with no I/O, clock or thread.

use std::{
    mem,
    time::{Duration, Instant},
};

use wireup_types::RunningClock;

/// Decides when a process is silent, and when it is lost.
///
/// Call [`record_progress`](Self::record_progress) for each message of the process, and
/// [`handle_tick`](Self::handle_tick) once in each [`tick`](Self::tick).
#[derive(Debug)]
pub struct Watchdog {
    clock: RunningClock,
    node_timeout: Duration,
    loss_timeout: Duration,
    has_progress: bool,
    state: State,
}

/// Each instant is the running time of the last tick before the silence.
#[derive(Clone, Copy, Debug)]
enum State {
    Responsive,
    Pinged(Instant),
    Silent(Instant),
    Lost,
}

/// What the owner of a [`Watchdog`] must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchdogAction {
    /// Send the process a message that it answers. At most one is unanswered.
    SendPing,
    /// Report that the process has been silent for the node timeout.
    ReportSilence,
    /// Report that the silent process responds again.
    ReportRecovery,
    /// The process has been silent for the loss timeout. No action follows this one.
    DeclareLost,
}

impl Watchdog {
    /// Starts to watch a process at `now`.
    pub fn new(now: Instant, node_timeout: Duration, loss_timeout: Duration) -> Self {
        let clock = RunningClock::new(now, node_timeout);
        Self { clock, node_timeout, loss_timeout, has_progress: false, state: State::Responsive }
    }

    /// The interval between the calls of [`handle_tick`](Self::handle_tick).
    pub fn tick(&self) -> Duration {
        self.clock.tick()
    }

    /// Records that the process has sent a message.
    pub fn record_progress(&mut self) {
        self.has_progress = true;
    }

    /// Returns the action that is due at `now`.
    pub fn handle_tick(&mut self, now: Instant) -> Option<WatchdogAction> {
        use {State::*, WatchdogAction::*};

        let previous_tick = self.clock.running_time();
        self.clock.advance(now);
        let has_elapsed = |since, timeout| self.clock.running_time() - since >= timeout;
        let (state, action) = match (self.state, mem::take(&mut self.has_progress)) {
            (Responsive, _) | (Pinged(_), true) => (Pinged(previous_tick), SendPing),
            (Silent(_), true) => (Responsive, ReportRecovery),
            (Pinged(since) | Silent(since), _) if has_elapsed(since, self.loss_timeout) => {
                (Lost, DeclareLost)
            }
            (Pinged(since), _) if has_elapsed(since, self.node_timeout) => {
                (Silent(since), ReportSilence)
            }
            _ => return None,
        };
        self.state = state;
        Some(action)
    }
}

#[cfg(test)]
mod tests {
    use super::{WatchdogAction::*, *};

    const SECOND: Duration = Duration::from_secs(1);

    /// Ticks at each of `seconds`, after a message at each of `message_seconds`.
    fn list_actions(
        seconds: impl Iterator<Item = u32>,
        message_seconds: &[u32],
    ) -> Vec<(u32, WatchdogAction)> {
        let start = Instant::now();
        let mut watchdog = Watchdog::new(start, 10 * SECOND, 300 * SECOND);
        let tick = |second| {
            if message_seconds.contains(&second) {
                watchdog.record_progress();
            }
            Some((second, watchdog.handle_tick(start + second * SECOND)?))
        };
        seconds.filter_map(tick).collect()
    }

    #[test]
    fn handle_tick_reports_silence_and_then_loss_once() {
        let expected = [(1, SendPing), (10, ReportSilence), (300, DeclareLost)];
        assert_eq!(list_actions(1..999, &[400]), expected);
    }

    #[test]
    fn handle_tick_reports_recovery_and_pings_again() {
        let expected = [(1, SendPing), (10, ReportSilence), (15, ReportRecovery), (16, SendPing)];
        assert_eq!(list_actions(1..20, &[15]), expected);
    }

    #[test]
    fn handle_tick_excludes_a_stall_of_the_watching_process() {
        assert_eq!(list_actions([1, 1000, 1001].into_iter(), &[]), [(1, SendPing)]);
    }
}
