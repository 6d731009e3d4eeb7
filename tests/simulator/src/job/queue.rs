//! The virtual clock and the events that are scheduled on it.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

/// Events with equal times leave the queue in the order in which they entered it.
pub(super) struct EventQueue<E> {
    now: Duration,
    order: BinaryHeap<Reverse<(Duration, usize)>>,
    /// Indexed by the second element in `order`.
    events: Vec<Option<E>>,
}

impl<E> EventQueue<E> {
    pub fn new() -> Self {
        Self { now: Duration::ZERO, order: BinaryHeap::new(), events: Vec::with_capacity(256) }
    }

    /// The time since the start of the run.
    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn schedule_at(&mut self, time: Duration, event: E) {
        self.order.push(Reverse((time.max(self.now), self.events.len())));
        self.events.push(Some(event));
    }

    pub fn schedule_after(&mut self, delay: Duration, event: E) {
        self.schedule_at(self.now + delay, event);
    }

    /// Advances the clock to the next event, and returns that.
    pub fn pop(&mut self) -> Option<E> {
        let Reverse((time, index)) = self.order.pop()?;
        self.now = time;
        self.events[index].take()
    }

    /// The number of events that have been scheduled.
    pub fn event_count(&self) -> usize {
        self.events.len()
    }
}
