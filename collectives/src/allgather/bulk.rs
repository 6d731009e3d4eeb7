//! The bulk allgather: moves large blocks between two agreements.
//!
//! The first decision announces that there are such blocks. The nodes exchange the sizes, unless the
//! blocks are [padded](super::padding) to one size. Each node then allocates a receive buffer and
//! sends `ClearToSend` to its writers, which move the bytes. A second, closing agreement decides
//! whether every buffer is complete. If the closing decision lists a lost node, the survivors start a
//! new attempt without that node.

use std::{
    collections::VecDeque,
    ops::{ControlFlow, Range},
};

use wireup_types::NodeId;

use super::{bruck, ring, sizes::SizeExchange, transfers::Transfers};
use crate::{
    AlgorithmConfig, BulkLayout, BulkMessage, BulkSizes, EngineTypes, LamportTime, MergedVotes,
    Message, OperationId, Outcome, Output, Team, agreement::MembershipView, inline,
    selection::BulkAlgorithm,
};

/// A received [`Message::Bulk`].
#[derive(Debug)]
pub(crate) struct ReceivedMessage<C: EngineTypes> {
    pub sender: NodeId,
    pub timestamp: LamportTime,
    pub step: usize,
    pub message: BulkMessage<C::RemoteBuffer>,
}

/// The part of another node's buffer that this node has yet to fill.
#[derive(Clone, Debug)]
struct Offer<RemoteBuffer> {
    buffer: RemoteBuffer,
    unfilled: Range<usize>,
}

/// The bulk blocks that remain to be moved after a decision.
#[derive(Debug)]
pub(crate) struct BulkPlan<C: EngineTypes> {
    team: Team,
    /// The timestamp of the decision, which identifies the attempt that follows it.
    timestamp: LamportTime,
    /// The sizes of the blocks that remain to be moved.
    sizes: BulkSizes,
    /// The operation's outcome so far.
    outcome: Outcome<C::Annotation>,
}

impl<C: EngineTypes> BulkPlan<C> {
    /// Derives the plan from an operation's first decision.
    pub fn new(team: Team, decision: MergedVotes<C::Annotation>, local_node: NodeId) -> Self {
        let MergedVotes { timestamp, lost, annotations, blocks, bulk_sizes } = decision;
        let blocks = inline::list_remote_data(blocks, local_node);
        let outcome = Outcome { timestamp, lost, annotations, blocks, bulk_layout: None };
        Self { team, timestamp, sizes: bulk_sizes, outcome }
    }

    /// Starts an attempt among the survivors, or breaks with the outcome if no block has to move.
    pub fn start(
        mut self,
        config: &AlgorithmConfig,
        local_node: NodeId,
        local_block_bytes: usize,
    ) -> ControlFlow<Outcome<C::Annotation>, BulkAllgather<C>> {
        if self.sizes.max_bytes > 0 && !self.outcome.lost.is_empty() {
            let is_survivor = |node: &NodeId| self.outcome.lost.binary_search(node).is_err();
            self.team = self.team.nodes().iter().copied().filter(is_survivor).collect();
        }
        let node_count = self.team.nodes().len();
        if self.sizes.max_bytes == 0 || node_count == 1 {
            return ControlFlow::Break(self.outcome);
        }
        let steps = bruck::list_steps(&self.team, local_node);
        ControlFlow::Continue(BulkAllgather {
            algorithm: config.select_bulk(node_count, self.sizes.max_bytes),
            offers: vec![None; steps.len()],
            sizes: match self.sizes.find_padded_size() {
                Some(block_bytes) => SizeExchange::for_equal_blocks(steps, block_bytes),
                None => SizeExchange::new(steps, local_block_bytes),
            },
            transfers: None,
            has_buffer: false,
            has_voted: false,
            plan: self,
        })
    }
}

/// One attempt to move the bulk blocks of an operation.
#[derive(Debug)]
pub(crate) struct BulkAllgather<C: EngineTypes> {
    plan: BulkPlan<C>,
    algorithm: BulkAlgorithm,
    sizes: SizeExchange,
    /// Present once all sizes are known.
    transfers: Option<Transfers>,
    /// The offer of each step's destination, once it has arrived.
    offers: Vec<Option<Offer<C::RemoteBuffer>>>,
    has_buffer: bool,
    /// Whether this node has voted in the closing agreement.
    has_voted: bool,
}

impl<C: EngineTypes> BulkAllgather<C> {
    /// Returns the nodes that take part in this attempt.
    pub fn team(&self) -> &Team {
        &self.plan.team
    }

    /// Returns the ID of the closing agreement. The driver's IDs are hashes, so they do not collide
    /// with this ID.
    pub fn closing_id(&self) -> OperationId {
        OperationId((u128::MAX << 64 | u128::from(self.plan.timestamp.0)).to_le_bytes())
    }

    /// Adds the outputs that are now possible. Removes the messages that it has used from `received`.
    pub fn advance(
        &mut self,
        id: OperationId,
        received: &mut Vec<ReceivedMessage<C>>,
        outputs: &mut VecDeque<Output<C>>,
    ) {
        received.retain(|received| !self.try_accept(received));
        let Some(transfers) = &mut self.transfers else { return self.exchange_sizes(id, outputs) };
        while self.has_buffer
            && let step = transfers.send_index()
            && let Some(Some(offer)) = self.offers.get_mut(step)
            && let Some((range, offset)) = transfers.take_next_write(&mut offer.unfilled)
        {
            let (to, buffer) = (self.sizes.steps[step].destination, offer.buffer);
            outputs.push_back(Output::WriteRemote { id, to, buffer, range, offset });
        }
    }

    /// Records a message, unless it belongs to another attempt. A node that is about to be lost can
    /// have another decision with this attempt's timestamp, and so other peers.
    fn try_accept(&mut self, received: &ReceivedMessage<C>) -> bool {
        let &ReceivedMessage { sender, timestamp, step, ref message } = received;
        let peers = self.sizes.steps.get(step).filter(|_| timestamp == self.plan.timestamp);
        match (message, peers) {
            (&BulkMessage::Size(size_bytes), Some(peers)) if sender == peers.source => {
                self.sizes.add_size(step, size_bytes);
            }
            (BulkMessage::ClearToSend(buffer, range), Some(peers))
                if sender == peers.destination =>
            {
                self.offers[step] = Some(Offer { buffer: *buffer, unfilled: range.clone() });
            }
            _ => return false,
        }
        true
    }

    fn exchange_sizes(&mut self, id: OperationId, outputs: &mut VecDeque<Output<C>>) {
        let sizes = &mut self.sizes;
        while let Some((node, step, size_bytes)) = sizes.take_next_size() {
            let message =
                Message::Bulk(id, self.plan.timestamp, step, BulkMessage::Size(size_bytes));
            outputs.push_back(Output::Send(node, message));
        }
        if !sizes.is_complete() {
            return;
        }
        let list = match self.algorithm {
            BulkAlgorithm::Bruck => bruck::list_transfers(&sizes.steps, &sizes.ends),
            BulkAlgorithm::Ring => ring::list_transfers(sizes.steps[0], &sizes.ends),
        };
        // The total is zero if the owners of all bulk blocks are lost.
        if let len @ 1.. = sizes.get_total() {
            let writers = list.iter().map(|transfer| transfer.source).collect();
            let local_len = sizes.ends[0];
            outputs.push_back(Output::AllocateBuffer { id, len, local_len, writers });
        }
        self.transfers = Some(Transfers::new(list));
    }

    /// Offers `buffer` to each node from which this node expects bytes.
    pub fn offer_buffer(
        &mut self,
        id: OperationId,
        buffer: C::RemoteBuffer,
        outputs: &mut VecDeque<Output<C>>,
    ) {
        let Some(transfers) = &self.transfers else { return };
        self.has_buffer = true;
        for (step, transfer) in transfers.list.iter().enumerate() {
            if !transfer.unreceived.is_empty() {
                let offer = BulkMessage::ClearToSend(buffer, transfer.unreceived.clone());
                let message = Message::Bulk(id, self.plan.timestamp, step, offer);
                outputs.push_back(Output::Send(transfer.source, message));
            }
        }
    }

    /// Records a remote write that ends at offset `end` of the receive buffer.
    pub fn handle_remote_write(&mut self, end: usize) {
        if let Some(transfers) = &mut self.transfers {
            transfers.mark_received(end);
        }
    }

    /// Returns true once, when this node must vote in the closing agreement.
    ///
    /// A node loss ends the attempt early. The transfers are not repaired: the vote lists the lost
    /// node, and the survivors start again.
    pub fn poll_closing_vote(&mut self, view: &MembershipView) -> bool {
        let has_lost_node = || view.lost.iter().any(|&node| self.plan.team.contains(node));
        let is_complete = || self.transfers.as_ref().is_some_and(Transfers::is_complete);
        let must_vote = !self.has_voted && (is_complete() || has_lost_node());
        self.has_voted |= must_vote;
        must_vote
    }

    /// Applies the closing decision, and returns what remains to be moved.
    pub fn close(self, decision: MergedVotes<C::Annotation>) -> BulkPlan<C> {
        let mut plan = BulkPlan { timestamp: decision.timestamp, ..self.plan };
        if decision.lost.is_empty() {
            let layout =
                plan.sizes.find_padded_size().map_or(BulkLayout::Packed, BulkLayout::Padded);
            plan.outcome.bulk_layout = self.has_buffer.then_some(layout);
            plan.sizes = BulkSizes::NO_BLOCKS;
        }
        plan.outcome.lost.extend(decision.lost);
        plan.outcome.lost.sort_unstable();
        plan
    }
}
