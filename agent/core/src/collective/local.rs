//! The local members of one collective: which have called, and what they have contributed.

use std::{sync::Arc, time::Duration};

use wireup_collectives::{Flood, LamportTime, OperationId};
use wireup_protocol::{
    client::Response,
    collective::{Annotation, CollectiveResult, Contribution, Signature},
    host::CollectiveStatus,
};
use wireup_types::Status;

use crate::{
    clients::PendingRequest,
    context::Context,
    interface::{ClientId, Output},
    jobs::Participants,
    liveness::Liveness,
    quota::Resource,
    timers::{Timer, TimerId},
};

/// How long a collective waits before it announces itself to its other nodes, one of which may have
/// no member left to open it. Failures and leaves are broadcast and need no such delay; a clean exit
/// is not.
const ANNOUNCE_DELAY: Duration = Duration::from_secs(1);

/// A member's call. The variant decides the form of the response.
#[derive(Clone, Copy)]
pub(crate) enum Caller {
    /// It knows the members, and gets the result.
    WithMembers(PendingRequest),
    /// It knows only the group's name, and gets the members with the result.
    ByName(PendingRequest),
    /// It makes or answers an invitation, whose result is sent to all members.
    Invitation(PendingRequest),
}

impl Caller {
    pub fn request(self) -> PendingRequest {
        let (Self::WithMembers(request) | Self::ByName(request) | Self::Invitation(request)) = self;
        request
    }
}

#[derive(Clone, Copy)]
enum MemberState {
    Awaited,
    Called(Caller),
    /// It is lost, has left the group, or has its result already.
    Done,
}

pub(super) struct LocalCollective {
    id: OperationId,
    signature: Arc<Signature>,
    participants: Arc<Participants>,
    has_voted: bool,
    /// The greatest timestamp of any outcome when this collective was opened. The timestamp of its
    /// own outcome is greater, but may be less than that of an outcome that arrived before the vote.
    preceding_timestamp: LamportTime,
    /// Parallel to `participants.clients`.
    members: Vec<MemberState>,
    awaited_count: usize,
    annotations: Vec<Annotation>,
    collects_data: bool,
    /// Runs for the earliest timeout of any caller.
    timeout_timer: Option<TimerId>,
    announce_timer: Option<TimerId>,
    /// The timeout of a caller on some node has passed.
    has_timed_out: bool,
}

impl LocalCollective {
    pub fn open(
        context: &mut Context,
        id: OperationId,
        signature: Arc<Signature>,
        preceding_timestamp: LamportTime,
    ) -> Self {
        let participants = context.get_participants(&signature.members);
        let announce = Timer::Collective(id, Flood::Announce);
        let collective = Self {
            id,
            signature,
            has_voted: false,
            preceding_timestamp,
            members: vec![MemberState::Awaited; participants.clients.len()],
            awaited_count: participants.clients.len(),
            annotations: Vec::new(),
            collects_data: false,
            timeout_timer: None,
            has_timed_out: false,
            announce_timer: (participants.spans_nodes())
                .then(|| context.timers.start(ANNOUNCE_DELAY, announce)),
            participants,
        };
        for &client in &collective.participants.clients {
            collective.update_agent_collectives(context, client, 1);
        }
        collective
    }

    pub fn signature(&self) -> &Arc<Signature> {
        &self.signature
    }

    pub fn participants(&self) -> &Arc<Participants> {
        &self.participants
    }

    pub fn has_voted(&self) -> bool {
        self.has_voted
    }

    /// A time that distinguishes this collective from the others with its ID on this node.
    pub fn preceding_timestamp(&self) -> LamportTime {
        self.preceding_timestamp
    }

    /// Whether its timeout has passed, and the nodes have not agreed on a result yet.
    pub fn is_overdue(&self) -> bool {
        self.has_timed_out && self.has_voted
    }

    /// Whether the outcome with `timestamp`, of a collective with this ID, is still to be applied.
    pub fn awaits_outcome(&self, timestamp: LamportTime) -> bool {
        self.has_voted && self.preceding_timestamp < timestamp
    }

    pub fn awaits_members(&self) -> bool {
        self.awaited_count > 0
    }

    /// Whether every local member has called or is absent, and the node has yet to vote.
    pub fn is_ready_to_vote(&self) -> bool {
        !self.has_voted && !self.awaits_members()
    }

    pub fn awaits(&self, client: ClientId) -> bool {
        self.find_awaited(client).is_some()
    }

    fn find_awaited(&self, client: ClientId) -> Option<usize> {
        let index = self.participants.clients.binary_search(&client).ok()?;
        matches!(self.members[index], MemberState::Awaited).then_some(index)
    }

    /// The members that have called and have no result yet.
    pub fn callers(&self) -> impl Iterator<Item = PendingRequest> {
        self.members.iter().filter_map(|state| match state {
            MemberState::Called(caller) => Some(caller.request()),
            _ => None,
        })
    }

    /// The members of a node-local collective may be waiting in a shared-memory barrier. This count
    /// makes them fall back to the agent.
    fn update_agent_collectives(&self, context: &mut Context, client: ClientId, change: i32) {
        if !self.participants.spans_nodes() && !self.signature.kind.needs_announcement() {
            let count = context.clients[client].add_agent_collectives(change);
            context.emit(Output::SetAgentCollectives(client, count));
        }
    }

    fn stop_awaiting(&mut self, context: &mut Context, index: usize, state: MemberState) {
        self.members[index] = state;
        self.awaited_count -= 1;
        self.update_agent_collectives(context, self.participants.clients[index], -1);
    }

    pub fn add_caller(
        &mut self,
        context: &mut Context,
        caller: Caller,
        contribution: Contribution,
    ) {
        let Some(index) = self.find_awaited(caller.request().client) else {
            return match caller {
                Caller::Invitation(request) => context.discard(request),
                _ => context
                    .respond(caller.request(), Response::Status(Status::ERR_INVALID_OPERATION)),
            };
        };
        self.collects_data |= contribution.collect;
        self.annotations.extend(contribution.annotations);
        if let Some(timeout) = contribution.timeout {
            self.set_earliest_timeout(context, timeout);
        }
        self.stop_awaiting(context, index, MemberState::Called(caller));
    }

    /// Adds a member whose call has timed out before the collective opened, which makes it time out.
    pub fn add_timed_out_caller(&mut self, context: &mut Context, client: ClientId) {
        if let Some(index) = self.find_awaited(client) {
            self.annotations.push(Annotation::Late(context.clients[client].id));
            self.set_earliest_timeout(context, Duration::ZERO);
            self.stop_awaiting(context, index, MemberState::Done);
        }
    }

    /// Makes the collective time out after `timeout`, unless it does so earlier.
    pub fn set_earliest_timeout(&mut self, context: &mut Context, timeout: Duration) {
        let is_earliest =
            self.timeout_timer.is_none_or(|timer| timeout < context.timers.remaining_time(timer));
        if is_earliest {
            let timer = context.timers.start(timeout, Timer::Collective(self.id, Flood::Timeout));
            context.timers.cancel(self.timeout_timer.replace(timer));
        }
    }

    /// Stops waiting for the members that will not call.
    pub fn mark_absent_members(&mut self, context: &mut Context, liveness: &Liveness) {
        for index in 0..self.members.len() {
            let id = context.clients[self.participants.clients[index]].id;
            if matches!(self.members[index], MemberState::Awaited)
                && let Some(reason) = liveness.find_absence(id, &self.signature)
            {
                self.annotations.push(reason);
                self.stop_awaiting(context, index, MemberState::Done);
            }
        }
    }

    /// Cancels the timers that `flood` makes redundant.
    pub fn cancel_timers(&mut self, context: &mut Context, flood: Flood) {
        context.timers.cancel(self.announce_timer.take());
        if flood == Flood::Timeout {
            // The loss of an invitation's leader causes this flood too.
            self.has_timed_out |= self.signature.kind.leader().is_none()
                || context.timers.has_expired(self.timeout_timer);
            context.timers.cancel(self.timeout_timer.take());
        }
    }

    /// Ends the gathering. Returns the annotations for the vote, in which the members that are still
    /// awaited are late, and whether the vote must carry committed values.
    pub fn take_vote(&mut self, context: &Context) -> (Vec<Annotation>, bool) {
        self.has_voted = true;
        let mut annotations = std::mem::take(&mut self.annotations);
        let members = self.participants.clients.iter().zip(&self.members);
        let awaited = members.filter(|(_, state)| matches!(state, MemberState::Awaited));
        annotations
            .extend(awaited.map(|(&client, _)| Annotation::Late(context.clients[client].id)));
        (annotations, self.collects_data && self.participants.spans_nodes())
    }

    /// Sends `result` to the members that have called.
    pub fn complete(&mut self, context: &mut Context, result: &CollectiveResult) {
        self.cancel_timers(context, Flood::Timeout);
        respond_to_callers(context, &mut self.members, &self.signature, result);
    }

    /// Sends the `result` of a collective that has timed out to the late members that have now called.
    pub fn respond_to_late_callers(&mut self, context: &mut Context, result: &CollectiveResult) {
        respond_to_callers(context, &mut self.members, &self.signature, result);
        if !self.awaits_members() {
            for &client in &self.participants.clients {
                context.clients[client].quota.reset(Resource::ConsecutiveTimeouts);
            }
        }
    }

    pub fn get_status(&self, context: &Context) -> CollectiveStatus {
        let arrived = self.participants.clients.iter().filter(|&&client| !self.awaits(client));
        CollectiveStatus {
            id: u128::from_le_bytes(self.id.0),
            operation: self.signature.kind.to_string(),
            members: self.signature.members.clone(),
            arrived: arrived.map(|&client| context.clients[client].id).collect(),
        }
    }
}

fn respond_to_callers(
    context: &mut Context,
    members: &mut [MemberState],
    signature: &Signature,
    result: &CollectiveResult,
) {
    for state in members {
        let MemberState::Called(caller) = *state else { continue };
        *state = MemberState::Done;
        let response = match caller {
            Caller::WithMembers(_) => Response::Collective(result.clone()),
            Caller::ByName(_) => {
                Response::ConstructedByName(signature.members.clone(), result.clone())
            }
            Caller::Invitation(request) => {
                context.discard(request);
                continue;
            }
        };
        // Each timeout leaves a collective at the nodes of its late members, so a rank may cause only
        // a limited number in a row.
        let client = caller.request().client;
        if result.late.is_empty() || result.late.contains(context.clients[client].id) {
            context.clients[client].quota.reset(Resource::ConsecutiveTimeouts);
        } else {
            context.charge(client, Resource::ConsecutiveTimeouts, 1);
        }
        context.respond(caller.request(), response);
    }
}
