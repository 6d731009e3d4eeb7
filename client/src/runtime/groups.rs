//! Handles the agent's messages about groups, and raises group events.

use std::{sync::Arc, time::Duration};

use tracing::trace;
use wireup_protocol::{
    client::{ClientRequest, DmodexRequest, DmodexWait, Event, GroupLeave, RequestId, Response},
    collective::{CollectiveKind, CollectiveResult, Signature},
};
use wireup_types::{Info, Members, ProcId, Status, keys};

use super::shared::{Continuation, InvitationWaiter, Runtime, State};
use crate::{
    error::Result,
    procs::GroupDescription,
    protocol::{agent_monitor::CallId, groups::GroupState, invitations::InvitationResult},
};

impl Runtime {
    pub fn describe_group(&self, group: &GroupState) -> GroupDescription {
        GroupDescription {
            name: group.name().clone(),
            context_id: group.context_id().0,
            members: self.resolver().get_membership(group),
        }
    }

    /// Builds an event whose source and affected process are `member` of group `name`.
    pub fn build_member_event(&self, code: Status, name: &str, member: ProcId) -> Event {
        let source = self.resolver().get_proc(member);
        let info = vec![
            Info::new(keys::EVENT_AFFECTED_PROC, source.clone()),
            Info::new(keys::GROUP_ID, name),
        ];
        Event { code, source, info }
    }

    /// Raises event `code` in this process for each of the `failed` members of group `name`.
    pub fn report_failed_members(
        &self,
        state: &mut State,
        code: Status,
        name: &str,
        failed: &Members,
    ) {
        for member in failed.iter() {
            self.raise_library_event(state, code, self.build_member_event(code, name, member).info);
        }
    }

    pub(super) fn handle_member_left(&self, state: &mut State, leave: &GroupLeave) {
        state.groups.handle_member_left(leave);
        self.raise_event(
            state,
            self.build_member_event(Status::GROUP_LEFT, &leave.name, leave.member),
        );
    }

    pub(super) fn handle_invited(&self, state: &mut State, signature: &Arc<Signature>) {
        if state.invitations.handle_invited(signature)
            && let CollectiveKind::Invite { name, leader, .. } = &signature.kind
        {
            self.raise_event(state, self.build_member_event(Status::GROUP_INVITED, name, *leader));
            let ids = state
                .invitations
                .take_early_joins(|other, other_name, _| (other, other_name) == (*leader, name));
            self.complete_early_joins(state, ids, Status::SUCCESS);
        }
    }

    /// Runs `continuation` when `leader` has invited this process to group `name`, or with an error
    /// after `timeout` or when no invitation can be expected.
    pub fn wait_for_invitation(
        &self,
        state: &mut State,
        (leader, name): (ProcId, &str),
        timeout: Option<Duration>,
        continuation: Continuation<()>,
    ) {
        let id = state.requests.allocate_id();
        let on_response = move |runtime: &Self, state: &mut State, response: Result<_>| {
            state.invitations.take_early_joins(|_, _, other| other == id);
            continuation(runtime, state, response.map(drop));
        };
        state.requests.insert(id, Box::new(on_response));
        timeout.inspect(|&timeout| self.set_request_timeout(state, timeout));
        if !state.invitations.add_early_join(leader, name.into(), id) {
            return;
        }
        // An invitation can be expected for as long as a value could, and the agent already tracks that
        // for a Get. No rank puts this key, so the Get ends only with an error.
        let get = DmodexRequest {
            owner: leader,
            key: Some("wireup.invitation".into()),
            wait: DmodexWait::WhileExpected,
        };
        let on_end = move |runtime: &Self, state: &mut State, response| {
            state.invitations.end_watch(leader);
            let ids = state.invitations.take_early_joins(|other, _, _| other == leader);
            let status = match response {
                Err(status) | Ok(Response::Status(status @ Status::ERR_TIMEOUT)) => status,
                Ok(_) => Status::ERR_NOT_FOUND,
            };
            runtime.complete_early_joins(state, ids, status);
        };
        self.send_request(state, |id| ClientRequest::Dmodex(id, get), Box::new(on_end));
    }

    fn complete_early_joins(&self, state: &mut State, ids: Vec<RequestId>, status: Status) {
        for id in ids {
            state.agent_monitor.remove_call(CallId::Request(id));
            if let Some(continuation) = state.requests.remove(id) {
                continuation(self, state, status.into_result().map(|()| Response::Status(status)));
            }
        }
    }

    pub(super) fn handle_invitation_ended(
        &self,
        state: &mut State,
        signature: &Signature,
        result: &CollectiveResult,
    ) {
        let CollectiveKind::Invite { name, leader, .. } = &signature.kind else { return };
        let Some(InvitationResult { failed, members, continuation: waiter }) =
            state.invitations.handle_ended(signature, result)
        else {
            return;
        };
        trace!(failed = failed.len(), "{} completed at the agent", signature.kind);
        if *leader == self.me.id {
            self.report_failed_members(state, Status::GROUP_INVITE_FAILED, name, &failed);
        }
        if let Err(code @ (Status::GROUP_LEADER_FAILED | Status::GROUP_CONSTRUCT_ABORT)) = members {
            self.raise_event(state, self.build_member_event(code, name, *leader));
        }

        let Some(InvitationWaiter { notify_termination, continuation }) = waiter else { return };
        let description = members.and_then(|members| {
            if result.late.contains(self.me.id) {
                return Err(Status::ERR_TIMEOUT);
            }
            let group = GroupState::new(name, members, result, notify_termination);
            let description = self.describe_group(&group);
            if group.contains(self.me.id) {
                state.groups.insert(group);
                let (code, info) = (Status::GROUP_CONSTRUCT_COMPLETE, description.to_results());
                let source = self.resolver().get_proc(*leader);
                self.raise_event(state, Event { code, source, info });
            }
            Ok(description)
        });
        state.groups.finish_construct(name);
        // The call returns after its events: a leader expects to know by then which invitees failed.
        self.complete_after_queued_tasks(state, move |runtime, state| {
            continuation(runtime, state, description);
        });

        for signature in state.invitations.list_deferred(*leader, name) {
            self.handle_invited(state, &signature);
        }
    }
}
