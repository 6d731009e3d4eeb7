//! Exchanges the sizes of blocks, by the steps of Bruck's algorithm.
//!
//! Each message holds one sum. A list of all sizes in the decision would cost the root time in
//! proportion to the number of nodes for each of its children.

use wireup_types::NodeId;

use super::bruck::Step;

#[derive(Debug)]
pub(super) struct SizeExchange {
    pub steps: Vec<Step>,
    /// The size of this node's block, and then the bytes that it holds after each finished step.
    pub ends: Vec<usize>,
    /// The size that each step's source has sent, which may arrive before those of earlier steps.
    received: Vec<Option<usize>>,
    sent_count: usize,
}

impl SizeExchange {
    pub fn new(steps: Vec<Step>, local_block_bytes: usize) -> Self {
        let received = vec![None; steps.len()];
        Self { steps, ends: vec![local_block_bytes], received, sent_count: 0 }
    }

    /// Returns the result of an exchange in which every block has `block_bytes`.
    pub fn for_equal_blocks(steps: Vec<Step>, block_bytes: usize) -> Self {
        let mut sizes = Self::new(steps, block_bytes);
        while let Some((_, index, size_bytes)) = sizes.take_next_size() {
            sizes.add_size(index, size_bytes);
        }
        sizes
    }

    pub fn is_complete(&self) -> bool {
        self.ends.len() > self.steps.len()
    }

    /// Records the size that the step with `index` receives.
    pub fn add_size(&mut self, index: usize, size_bytes: usize) {
        self.received[index] = Some(size_bytes);
        while let Some(&Some(size_bytes)) = self.received.get(self.ends.len() - 1) {
            self.ends.push(self.get_total().saturating_add(size_bytes));
        }
    }

    pub fn get_total(&self) -> usize {
        self.ends[self.ends.len() - 1]
    }

    /// Returns the next size that can be sent, after its destination and the index of its step.
    pub fn take_next_size(&mut self) -> Option<(NodeId, usize, usize)> {
        let index = self.sent_count;
        let step = self.steps.get(index).filter(|_| index < self.ends.len())?;
        self.sent_count += 1;
        Some((step.destination, index, step.get_sent_range(index, &self.ends).len()))
    }
}
