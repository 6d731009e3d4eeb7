//! `PMIx_Process_monitor` with `PMIX_MONITOR_HEARTBEAT`.

use std::{
    sync::mpsc::{self, RecvTimeoutError, SyncSender},
    thread,
};

use wireup_types::{Info, Range, Status, keys};

use crate::{api::client::Client, directives::Directives, error::Result};

const DIRECTIVES: &[&str] = &[
    keys::MONITOR_ID,
    keys::MONITOR_APP_CONTROL,
    keys::MONITOR_HEARTBEAT_TIME,
    keys::MONITOR_HEARTBEAT_DROPS,
    keys::RANGE,
];

/// Raises an event when this process stops sending heartbeats. Dropping it cancels the monitoring.
pub struct HeartbeatMonitor(SyncSender<()>);

impl HeartbeatMonitor {
    /// Sends a heartbeat (`PMIx_Heartbeat`). It never blocks.
    pub fn send_heartbeat(&self) {
        let _already_queued = self.0.try_send(());
    }
}

impl Client {
    /// Starts a thread that raises event `code` in `RANGE`, by default the namespace, when more than
    /// `MONITOR_HEARTBEAT_DROPS` consecutive periods of `MONITOR_HEARTBEAT_TIME` seconds have no
    /// heartbeat. The event is not raised again until a heartbeat has arrived.
    pub fn monitor_heartbeats(&self, code: Status, info: &[Info]) -> Result<HeartbeatMonitor> {
        let directives = Directives::new(info, DIRECTIVES)?;
        let get_count = |key| directives.get_integer::<u32>(key).map(|n| u64::from(n.unwrap_or(0)));
        let seconds = get_count(keys::MONITOR_HEARTBEAT_TIME)?
            * (get_count(keys::MONITOR_HEARTBEAT_DROPS)? + 1);
        let range = directives.get_range()?.unwrap_or(Range::Namespace);
        if seconds == 0 || range == Range::Custom {
            return Err(Status::ERR_BAD_PARAM);
        }
        let mut event_info = vec![Info::new(keys::EVENT_AFFECTED_PROC, self.me().clone())];
        event_info.extend(info.iter().find(|info| info.key == keys::MONITOR_ID).cloned());
        let (client, (sender, heartbeats)) = (self.clone(), mpsc::sync_channel(1));
        let watch_heartbeats = move || {
            loop {
                match heartbeats.recv_timeout(std::time::Duration::from_secs(seconds)) {
                    Ok(()) => {}
                    Err(RecvTimeoutError::Disconnected) => break,
                    Err(RecvTimeoutError::Timeout) => {
                        let result = client.notify(code, None, range, &event_info);
                        if result.and_then(|pending| pending.wait()).is_err()
                            || heartbeats.recv().is_err()
                        {
                            break;
                        }
                    }
                }
            }
        };
        let thread = thread::Builder::new().name("wireup-monitor".into()).spawn(watch_heartbeats);
        thread.map(|_| HeartbeatMonitor(sender)).map_err(|_| Status::ERR_OUT_OF_RESOURCE)
    }
}
