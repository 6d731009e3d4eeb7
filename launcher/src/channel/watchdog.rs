//! Drives a [`Watchdog`] on the async runtime.

use std::time::{Duration, Instant};

use tokio::time::{Interval, MissedTickBehavior, interval_at};
use wireup_protocol::watchdog::{Watchdog, WatchdogAction};

pub struct WatchdogTimer {
    watchdog: Watchdog,
    ticks: Interval,
}

impl WatchdogTimer {
    pub fn start(node_timeout: Duration, loss_timeout: Duration) -> Self {
        let now = Instant::now();
        let watchdog = Watchdog::new(now, node_timeout, loss_timeout);
        let mut ticks = interval_at((now + watchdog.tick()).into(), watchdog.tick());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { watchdog, ticks }
    }

    pub fn record_progress(&mut self) {
        self.watchdog.record_progress();
    }

    /// Waits for the next action of `timer`, forever if there is none. This is cancel safe.
    pub async fn wait_for_action(timer: &mut Option<Self>) -> WatchdogAction {
        let Some(Self { watchdog, ticks }) = timer else { return std::future::pending().await };
        loop {
            ticks.tick().await;
            if let Some(action) = watchdog.handle_tick(Instant::now()) {
                return action;
            }
        }
    }
}
