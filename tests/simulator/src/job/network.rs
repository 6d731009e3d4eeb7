//! Reliable, ordered links with random delay, which a partition can interrupt.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use rand::{RngExt, rngs::SmallRng};
use wireup_types::NodeId;

const MIN_LATENCY: Duration = Duration::from_micros(2);

/// Links that fail for a time, and then deliver all that was sent meanwhile.
#[derive(Clone, Debug)]
pub(super) struct Partition {
    pub period: Range<Duration>,
    /// The links between one of these ends and one of `other_side` are interrupted.
    pub side: Vec<NodeId>,
    pub other_side: Vec<NodeId>,
    /// Only what `side` sends is held up.
    pub is_one_way: bool,
    /// Only a message of at least this size is held up, with all that follow it on its link. As
    /// with a wrong MTU, the link connects and passes heartbeats.
    pub min_bytes: usize,
}

impl Partition {
    fn blocks(&self, sender: NodeId, receiver: NodeId, size_bytes: usize) -> bool {
        let crosses = |from, to| self.side.contains(from) && self.other_side.contains(to);
        size_bytes >= self.min_bytes
            && (crosses(&sender, &receiver) || (!self.is_one_way && crosses(&receiver, &sender)))
    }
}

pub(super) struct Network<'a> {
    max_jitter: Duration,
    partitions: &'a [Partition],
    last_arrivals: BTreeMap<(NodeId, NodeId), Duration>,
}

impl<'a> Network<'a> {
    pub fn new(max_jitter: Duration, partitions: &'a [Partition]) -> Self {
        Self { max_jitter, partitions, last_arrivals: BTreeMap::new() }
    }

    /// Returns when the partition that blocks a message at `time` ends, if there is one.
    pub fn find_outage_end(
        &self,
        time: Duration,
        sender: NodeId,
        receiver: NodeId,
        size_bytes: usize,
    ) -> Option<Duration> {
        let active = self.partitions.iter().filter(|partition| partition.period.contains(&time));
        active
            .filter(|partition| partition.blocks(sender, receiver, size_bytes))
            .map(|partition| partition.period.end)
            .max()
    }

    /// The sender and receiver of each link that holds a message until after `time`.
    pub fn blocked_links(&self, time: Duration) -> impl Iterator<Item = (NodeId, NodeId)> {
        let blocked = self.last_arrivals.iter().filter(move |&(_, &arrival)| arrival > time);
        blocked.map(|(&link, _)| link)
    }

    /// Returns the period in which a message that is sent at `now` is the oldest one in flight on its
    /// link. The message arrives at the end of that period.
    pub fn transmit(
        &mut self,
        rng: &mut SmallRng,
        now: Duration,
        sender: NodeId,
        receiver: NodeId,
        size_bytes: usize,
    ) -> Range<Duration> {
        let mut departure = now;
        while let Some(end) = self.find_outage_end(departure, sender, receiver, size_bytes) {
            departure = end;
        }
        let jitter = Duration::from_nanos(rng.random_range(0..=self.max_jitter.as_nanos() as u64));
        let last_arrival = self.last_arrivals.entry((sender, receiver)).or_default();
        let start = now.max(*last_arrival);
        *last_arrival = (departure + MIN_LATENCY + jitter).max(*last_arrival);
        start..*last_arrival
    }
}
