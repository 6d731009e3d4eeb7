//! Exchanges the data of a collective between nodes, through the resource manager's fence.
//!
//! A resource manager may ignore a fence's timeout, and then completes the fence for a late node after
//! the members on other nodes have failed. If any node has a deadline, the exchange is therefore a
//! two-phase commit: a second fence follows at once, in which each node votes to commit if its members
//! still wait. They succeed only if all nodes vote to commit. No rank can delay the second fence.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use wireup_protocol::{frame, upcall::CONFIRMATION_TIMEOUT};
use wireup_types::{Proc, Status};

use super::{Callback, ResourceManager, Result, upcall_quota::Reservation};

pub(super) struct FenceQueues {
    manager: Arc<dyn ResourceManager>,
    /// For each set of members, the fence in progress and those that follow it. A resource manager
    /// identifies a fence only by its members.
    queues: Mutex<HashMap<Vec<Proc>, VecDeque<Fence>>>,
}

/// This node's part in one collective.
pub(super) struct Fence {
    /// `None` if the members have timed out.
    pub members: Option<WaitingMembers>,
    /// The quota, which is held until the resource manager has completed the fence.
    pub reservations: Vec<Reservation>,
}

pub(super) struct WaitingMembers {
    pub frames: Bytes,
    pub deadline: Option<Instant>,
    /// Receives the frames of all nodes.
    pub respond: Callback<Bytes>,
}

/// What one node passes to the resource manager's fence.
#[derive(Serialize, Deserialize)]
enum NodeMessage {
    /// The first phase. `frames` is `None` if the node's members have timed out.
    Data { frames: Option<Bytes>, has_deadline: bool },
    /// The second phase.
    Confirmation { is_waiting: bool },
}

/// Returns the frames of all nodes, and whether they need a confirmation.
fn merge_data(messages: Vec<NodeMessage>) -> Result<(Bytes, bool)> {
    let (mut all_frames, mut needs_confirmation) = (Vec::new(), false);
    for message in messages {
        let NodeMessage::Data { frames, has_deadline } = message else {
            return Err(Status::ERR_INVALID_OPERATION);
        };
        all_frames.extend_from_slice(&frames.ok_or(Status::ERR_TIMEOUT)?);
        needs_confirmation |= has_deadline;
    }
    Ok((all_frames.into(), needs_confirmation))
}

fn check_confirmations(messages: Vec<NodeMessage>) -> Result {
    messages.iter().try_for_each(|message| match message {
        NodeMessage::Confirmation { is_waiting } => is_waiting.ok_or(Status::ERR_TIMEOUT),
        NodeMessage::Data { .. } => Err(Status::ERR_INVALID_OPERATION),
    })
}

fn decode_messages(data: Vec<u8>) -> Result<Vec<NodeMessage>> {
    let (mut unread, mut messages) = (&data[..], Vec::new());
    while !unread.is_empty() {
        messages.push(frame::read(&mut unread).map_err(|_| Status::ERR_UNPACK_FAILURE)?);
    }
    Ok(messages)
}

impl FenceQueues {
    pub fn new(manager: Arc<dyn ResourceManager>) -> Self {
        Self { manager, queues: Mutex::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.queues.lock().is_empty()
    }

    /// Runs `fence` after the earlier fences of `procs`.
    pub fn push(self: &Arc<Self>, procs: Vec<Proc>, fence: Fence) {
        let mut queues = self.queues.lock();
        let queue = queues.entry(procs.clone()).or_default();
        queue.push_back(fence);
        let is_first = queue.len() == 1;
        drop(queues);
        if is_first {
            self.exchange_data(procs);
        }
    }

    /// Fails the members whose deadline has passed. Their fences continue, to tell the other nodes.
    pub fn fail_overdue_members(&self) {
        let now = Instant::now();
        let is_overdue =
            |members: &mut WaitingMembers| members.deadline.is_some_and(|deadline| deadline <= now);
        let mut queues = self.queues.lock();
        let fences = queues.values_mut().flatten();
        let overdue = Vec::from_iter(fences.filter_map(|fence| fence.members.take_if(is_overdue)));
        drop(queues);
        overdue.into_iter().for_each(|members| (members.respond)(Err(Status::ERR_TIMEOUT)));
    }

    /// Passes `visit` the members of the fence of `procs` that is in progress, unless they have failed.
    fn visit_members<T>(
        &self,
        procs: &[Proc],
        visit: impl FnOnce(&mut WaitingMembers) -> T,
    ) -> Option<T> {
        self.queues.lock().get_mut(procs)?.front_mut()?.members.as_mut().map(visit)
    }

    fn exchange_data(self: &Arc<Self>, procs: Vec<Proc>) {
        let (frames, deadline) = self
            .visit_members(&procs, |members| (mem::take(&mut members.frames), members.deadline))
            .unzip();
        let timeout =
            deadline.flatten().map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let message = NodeMessage::Data { frames, has_deadline: timeout.is_some() };
        self.start_fence(procs, timeout, &message, |queues, procs, messages| {
            match messages.and_then(merge_data) {
                Ok((frames, true)) => queues.exchange_confirmations(procs, frames),
                result => queues.finish_fence(procs, result.map(|(frames, _)| frames)),
            }
        });
    }

    fn exchange_confirmations(self: &Arc<Self>, procs: Vec<Proc>, frames: Bytes) {
        self.fail_overdue_members();
        // Members that are reported as waiting must not time out, because the other nodes may succeed.
        let is_waiting = self.visit_members(&procs, |members| members.deadline = None).is_some();
        let (message, timeout) = (NodeMessage::Confirmation { is_waiting }, CONFIRMATION_TIMEOUT);
        self.start_fence(procs, Some(timeout), &message, |queues, procs, messages| {
            queues.finish_fence(procs, messages.and_then(check_confirmations).map(|()| frames));
        });
    }

    fn start_fence(
        self: &Arc<Self>,
        procs: Vec<Proc>,
        timeout: Option<Duration>,
        message: &NodeMessage,
        on_complete: impl FnOnce(&Arc<Self>, Vec<Proc>, Result<Vec<NodeMessage>>) + Send + 'static,
    ) {
        let (queues, members, mut data) = (self.clone(), procs.clone(), Vec::new());
        frame::encode(message, &mut data);
        let callback =
            move |result: Result<_>| on_complete(&queues, procs, result.and_then(decode_messages));
        self.manager.start_fence(members, timeout, data, Box::new(callback));
    }

    /// Ends the fence of `procs` that is in progress, and starts the next one.
    fn finish_fence(self: &Arc<Self>, procs: Vec<Proc>, result: Result<Bytes>) {
        let mut queues = self.queues.lock();
        let Some(queue) = queues.get_mut(&procs) else { return };
        let (finished, has_next) = (queue.pop_front(), !queue.is_empty());
        if !has_next {
            queues.remove(&procs);
        }
        drop(queues);
        if let Some(Fence { members: Some(members), reservations }) = finished {
            // A member that has its response may start its next collective at once.
            drop(reservations);
            (members.respond)(result);
        }
        if has_next {
            self.exchange_data(procs);
        }
    }
}
