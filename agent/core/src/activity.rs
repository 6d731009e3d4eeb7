//! Tracks whether this node can make progress by itself, for [deadlock detection](wireup_protocol::deadlock).

use std::time::{Duration, Instant};

use wireup_types::{IdMap, NodeId};

use crate::interface::ClientId;

/// The first report of a rank may have crossed a response that ends its wait.
const REPORTS_UNTIL_BLOCKED: u8 = 2;
/// Reports that are closer together have queued up while the agent was stalled, and count as one.
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Activity {
    /// Counts requests, responses and messages.
    count: u64,
    /// The messages sent to each node, less those received from it.
    message_balances: Vec<i32>,
    clients: IdMap<ClientId, ClientActivity>,
    /// The host has been told that the node is idle, and has not learned otherwise.
    is_idle_reported: bool,
}

#[derive(Clone, Copy, Default)]
struct ClientActivity {
    /// The rank's `Blocked` requests since its last other request, or since the last message to it.
    report_count: u8,
    /// The running time of the last of those requests that has been counted.
    last_report_time: Option<Instant>,
    has_other_threads: bool,
}

impl Activity {
    pub fn new(node_count: usize) -> Self {
        Self {
            count: 0,
            message_balances: vec![0; node_count],
            clients: IdMap::default(),
            is_idle_reported: false,
        }
    }

    pub fn add_client(&mut self, client: ClientId) {
        self.clients.push(client, ClientActivity::default());
    }

    pub fn remove_clients(&mut self, clients: &[ClientId]) {
        self.clients.remove_all(clients);
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// Records a message to `node` if `direction` is 1, or from it if that is -1.
    #[inline]
    pub fn record_peer_message(&mut self, node: NodeId, direction: i32) {
        self.count += 1;
        if let Some(balance) = self.message_balances.get_mut(node.0 as usize) {
            *balance = balance.wrapping_add(direction);
        }
    }

    pub fn get_message_balance(&self, node: NodeId) -> i64 {
        self.message_balances[node.0 as usize].into()
    }

    /// Records a request from `client`, or a message to it.
    #[inline]
    pub fn record_client_message(&mut self, client: ClientId) {
        self.count += 1;
        self.clients[client].report_count = 0;
    }

    pub fn record_blocked(&mut self, now: Instant, client: ClientId, has_other_threads: bool) {
        let activity = &mut self.clients[client];
        activity.has_other_threads = has_other_threads;
        if activity.last_report_time.is_none_or(|time| now - time >= MIN_REPORT_INTERVAL) {
            activity.last_report_time = Some(now);
            activity.report_count = activity.report_count.saturating_add(1);
        }
    }

    pub fn is_blocked(&self, client: ClientId) -> bool {
        self.clients[client].report_count >= REPORTS_UNTIL_BLOCKED
    }

    pub fn has_other_threads(&self, client: ClientId) -> bool {
        self.clients[client].has_other_threads
    }

    pub fn is_idle_reported(&self) -> bool {
        self.is_idle_reported
    }

    pub fn set_idle_reported(&mut self, is_reported: bool) {
        self.is_idle_reported = is_reported;
    }
}
