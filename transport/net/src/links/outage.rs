//! When to report a peer as unreachable.
//!
//! An outage starts when queued data has no connection, and ends when the peer acknowledges data.
//! A handshake does not end it: a path with too small an MTU passes handshakes and drops frames.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use wireup_types::RunningClock;

pub(super) struct Outage {
    clock: RunningClock,
    /// The running time at which to report the outage; `None` once it is reported.
    deadline: Option<Instant>,
    /// The sequence number of the oldest unacknowledged frame.
    pub first_seq: u32,
    /// A connection has been established since an attempt last failed.
    has_connected: bool,
    lacks_descriptors: bool,
    causes: BTreeMap<SocketAddr, String>,
}

impl Outage {
    /// Starts an outage that is reported after `timeout` of running time.
    pub fn start(now: Instant, timeout: Duration, first_seq: u32) -> Self {
        let (clock, deadline) = (RunningClock::new(now, timeout), Some(now + timeout));
        let (has_connected, lacks_descriptors, causes) = Default::default();
        Self { clock, deadline, first_seq, has_connected, lacks_descriptors, causes }
    }

    pub fn is_reported(&self) -> bool {
        self.deadline.is_none()
    }

    pub fn record_connection(&mut self) {
        self.has_connected = true;
    }

    pub fn record_failure(&mut self, address: SocketAddr, cause: &io::Error) {
        self.has_connected = false;
        self.lacks_descriptors = matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
        let cause = match cause.kind() {
            io::ErrorKind::UnexpectedEof => "answered, but not as that node of this job".into(),
            _ => cause.to_string(),
        };
        self.causes.insert(address, cause);
    }

    /// Returns true once, when the report is due.
    pub fn poll_report(&mut self, now: Instant) -> bool {
        self.clock.advance(now);
        self.deadline.take_if(|deadline| *deadline <= self.clock.running_time()).is_some()
    }

    /// When to call [`poll_report`](Self::poll_report) next.
    pub fn next_timeout(&self) -> Option<Instant> {
        self.deadline.map(|deadline| self.clock.get_wake_time(deadline))
    }

    /// Describes the outage of a peer that listens at `addresses`.
    pub fn format_report(&self, addresses: &[SocketAddr]) -> String {
        if self.has_connected {
            return "connections are established but deliver no data; check that the MTU of every \
                    interface and switch port between the two hosts is the same"
                .into();
        } else if addresses.is_empty() {
            return "the node's addresses are not known".into();
        }
        let describe = |address| {
            let cause = self.causes.get(address).map_or("no response", String::as_str);
            format!("{address} ({cause})")
        };
        let tried = addresses.iter().map(describe).collect::<Vec<_>>().join(", ");
        let remedy = match self.lacks_descriptors {
            true => "raise `ulimit -n`",
            false => "check that the host is running and that no firewall blocks that TCP port",
        };
        format!("tried {tried}; {remedy}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn poll_report_excludes_a_stall_of_this_process() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut outage = Outage::start(start, 10 * second, 0);
        let reports = (1000..1020).filter(|&count| outage.poll_report(start + count * second));
        assert_eq!(reports.collect::<Vec<_>>(), [1008]);
    }
}
