//! What the launch tree needs to deliver each message once and in order when it loses an inner node.
//!
//! The nodes on both sides of an inner node retain what they have sent through it, until the final
//! receiver has acknowledged that. They send it again over the channel that replaces the lost ones,
//! and the final receiver drops duplicates by their serial numbers.

use std::collections::{BTreeMap, HashMap, VecDeque, btree_map::Entry};

use wireup_types::NodeId;

/// A receiver acknowledges once in this many messages, so an idle job sends nothing.
const MESSAGES_PER_ACK: u32 = 16;

/// Messages that await an acknowledgement. Each node has its own sequence of serial numbers.
pub struct ReplayLog<T> {
    /// Each message with its number of missing acknowledgements, by order of insertion.
    messages: BTreeMap<u64, (T, usize)>,
    /// For each node, the serial numbers of its messages and their keys in `messages`.
    pending: HashMap<NodeId, VecDeque<(u64, u64)>>,
    next_key: u64,
}

impl<T> ReplayLog<T> {
    /// Creates a log that retains messages only for `nodes`.
    pub fn new(nodes: impl IntoIterator<Item = NodeId>) -> Self {
        let pending = nodes.into_iter().map(|node| (node, VecDeque::new())).collect();
        Self { messages: BTreeMap::new(), pending, next_key: 0 }
    }

    /// Retains a message until `node`, or else every node, has acknowledged `serial`.
    pub fn push(&mut self, node: Option<NodeId>, serial: u64, create_message: impl FnOnce() -> T) {
        let queues: Vec<_> = match node {
            Some(node) => self.pending.get_mut(&node).into_iter().collect(),
            None => self.pending.values_mut().collect(),
        };
        if !queues.is_empty() {
            self.next_key += 1;
            self.messages.insert(self.next_key, (create_message(), queues.len()));
            queues.into_iter().for_each(|queue| queue.push_back((serial, self.next_key)));
        }
    }

    /// Releases the messages of `node` up to `serial`.
    pub fn acknowledge(&mut self, node: NodeId, serial: u64) {
        let Some(queue) = self.pending.get_mut(&node) else { return };
        while let Some((_, key)) = queue.pop_front_if(|(other, _)| *other <= serial) {
            if let Entry::Occupied(mut entry) = self.messages.entry(key) {
                entry.get_mut().1 -= 1;
                if entry.get().1 == 0 {
                    entry.remove();
                }
            }
        }
    }

    /// Releases all messages of `node`, and retains no further ones.
    pub fn remove_node(&mut self, node: NodeId) {
        self.acknowledge(node, u64::MAX);
        self.pending.remove(&node);
    }

    /// Iterates over the retained messages in their original order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.messages.values().map(|(message, _)| message)
    }
}

/// The final receiver's state for the messages of one sender. Serial numbers start at one.
#[derive(Default)]
pub struct DuplicateFilter {
    last_serial: u64,
    unacknowledged_count: u32,
}

impl DuplicateFilter {
    /// Returns whether the message with `serial` is new.
    pub fn accept(&mut self, serial: u64) -> bool {
        let is_new = serial > self.last_serial;
        self.last_serial = self.last_serial.max(serial);
        self.unacknowledged_count += 1;
        is_new
    }

    /// Returns the serial number to acknowledge, if an acknowledgement is due.
    pub fn poll_ack(&mut self) -> Option<u64> {
        (self.unacknowledged_count >= MESSAGES_PER_ACK).then(|| {
            self.unacknowledged_count = 0;
            self.last_serial
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn receivers_get_each_message_once_in_order_although_the_relay_loses_its_queue() {
        for seed in 0..100 {
            let rng = &mut SmallRng::seed_from_u64(seed);
            let mut log = ReplayLog::new([0, 1].map(NodeId));
            let mut filters = [(); 2].map(|()| DuplicateFilter::default());
            let (mut expected, mut received) = ([vec![], vec![]], [vec![], vec![]]);
            let mut relay = VecDeque::new();
            for serial in 1..=500 {
                let to = [None, Some(NodeId(0)), Some(NodeId(1))][rng.random_range(0..3)];
                let list_receivers = |to: Option<NodeId>| to.map_or(0..2, |to| to.0..to.0 + 1);
                list_receivers(to).for_each(|node| expected[node as usize].push(serial));
                log.push(to, serial, || (to, serial));
                relay.push_back((to, serial));
                if rng.random_ratio(1, 20) {
                    relay = log.iter().copied().collect();
                }
                let count =
                    if serial == 500 { relay.len() } else { rng.random_range(0..=relay.len()) };
                for (to, serial) in relay.drain(..count) {
                    for node in list_receivers(to) {
                        let filter = &mut filters[node as usize];
                        received[node as usize].extend(filter.accept(serial).then_some(serial));
                        filter.poll_ack().inspect(|&ack| log.acknowledge(NodeId(node), ack));
                    }
                }
            }
            assert_eq!(received, expected, "seed {seed}");
            assert!(log.iter().count() < 2 * MESSAGES_PER_ACK as usize, "seed {seed}");
        }
    }
}
