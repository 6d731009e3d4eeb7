//! `PMIx_Group_invite` and `PMIx_Group_join`.

use std::sync::Arc;

use wireup_protocol::{
    client::ClientRequest,
    collective::{Annotation, Contribution, Signature},
};
use wireup_types::{Info, Members, Proc, ProcId, Status, keys};

use super::{
    construct::{build_contribution, check_name_unused},
    handle::Group,
};
use crate::{
    api::client::Client,
    directives::Directives,
    error::Result,
    pending::{Pending, Promise},
    protocol::groups::validate_group_name,
    runtime::{InvitationWaiter, Runtime, State},
};

const DIRECTIVES: &[&str] = &[
    keys::GROUP_OPTIONAL,
    keys::GROUP_FT_COLLECTIVE,
    keys::GROUP_NOTIFY_TERMINATION,
    keys::GROUP_ASSIGN_CONTEXT_ID,
    keys::GROUP_INFO,
    keys::GROUP_FINAL_MEMBERSHIP_ORDER,
    keys::TIMEOUT,
];

impl Client {
    /// Invites `procs` to group `name`, and completes when all have answered (`PMIx_Group_invite`).
    /// The caller becomes a member only if it is among `procs`.
    ///
    /// An invitee that declines, is lost or exceeds `TIMEOUT` raises `GROUP_INVITE_FAILED` in the
    /// caller, and aborts the construct unless `GROUP_OPTIONAL` is set. The result is never `None`.
    pub fn invite(
        &self,
        name: &str,
        procs: &[Proc],
        info: &[Info],
    ) -> Result<Pending<Option<Group>>> {
        validate_group_name(name)?;
        let directives = Directives::new(info, DIRECTIVES)?;
        if procs.is_empty() {
            return Err(Status::ERR_BAD_PARAM);
        }
        let (runtime, me) = (&self.runtime, self.runtime.me.id);
        let (mut state, _call) = runtime.lock_for_call(directives.get_timeout()?)?;
        let invitees = runtime.resolver().resolve_members(&state.groups, procs)?;
        let mut contribution = build_contribution(runtime, &state.groups, directives)?;
        if !invitees.contains(me) {
            contribution.annotations.push(Annotation::Left(me));
        }
        let signature = state.invitations.create_signature(name.into(), me, &invitees).into();
        let notify_termination = directives.is_set(keys::GROUP_NOTIFY_TERMINATION)?;
        check_name_unused(runtime, &state.groups, name)?;
        send_contribution(runtime, &mut state, &signature, contribution)?;
        let (pending, promise) = Pending::new(runtime);
        wait_for_result(&mut state, name, signature, notify_termination, promise);
        Ok(pending)
    }

    /// Answers the invitation from `leader` to group `name`, or the only invitation to that name if
    /// `leader` is `None` (`PMIx_Group_join`). Accepting completes with the group; declining
    /// completes with `None` as soon as the invitation has arrived.
    ///
    /// If `leader` has not sent its invitation yet, the call waits for it as a [Get](Self::get) would
    /// wait for a value of `leader`.
    pub fn join(
        &self,
        name: &str,
        leader: Option<&Proc>,
        accept: bool,
        info: &[Info],
    ) -> Result<Pending<Option<Group>>> {
        validate_group_name(name)?;
        let directives = Directives::new(info, DIRECTIVES)?;
        let (runtime, me) = (&self.runtime, self.runtime.me.id);
        let (mut state, _call) = runtime.lock_for_call(directives.get_timeout()?)?;
        runtime.poll(&mut state);
        let mut contribution = build_contribution(runtime, &state.groups, directives)?;
        // Only the leader decides whether the group may form without some invitees.
        contribution.annotations.retain(|annotation| *annotation != Annotation::AllowPartial);
        let is_leader = |id| leader.is_none_or(|leader| *leader == runtime.resolver().get_proc(id));
        let invitation = state.invitations.find_unanswered(name, is_leader);
        if accept {
            check_name_unused(runtime, &state.groups, name)?;
        }
        let (timeout, notify_termination) =
            (contribution.timeout, directives.is_set(keys::GROUP_NOTIFY_TERMINATION)?);
        let (pending, promise) = Pending::new(runtime);
        let join = Join {
            name: name.into(),
            contribution: accept.then_some(contribution),
            notify_termination,
            promise,
        };
        if let Some((leader, _)) = invitation {
            join.answer(runtime, &mut state, Ok(leader));
            return Ok(pending);
        }
        let leaders = runtime.resolver().resolve_members(&state.groups, leader.cloned().as_slice());
        let leader = leaders.ok().filter(|set| set.len() == 1).and_then(|set| set.nth(0));
        let leader = leader.filter(|&leader| leader != me).ok_or(Status::ERR_NOT_FOUND)?;
        if state.invitations.take_missed(leader, name) && timeout.is_none() {
            return Err(Status::ERR_NOT_FOUND);
        }
        let continuation = move |runtime: &Runtime, state: &mut State, result: Result<()>| {
            join.answer(runtime, state, result.map(|()| leader));
        };
        runtime.wait_for_invitation(&mut state, (leader, name), timeout, Box::new(continuation));
        Ok(pending)
    }
}

/// A call of [`Client::join`].
struct Join {
    name: Arc<str>,
    /// `None` if the caller declines.
    contribution: Option<Contribution>,
    notify_termination: bool,
    promise: Promise<Option<Group>>,
}

impl Join {
    fn answer(self, runtime: &Runtime, state: &mut State, leader: Result<ProcId>) {
        let Self { name, contribution, notify_termination, promise } = self;
        let accepts = contribution.is_some();
        match leader.and_then(|leader| send_answer(runtime, state, &name, leader, contribution)) {
            Ok(signature) if accepts => {
                wait_for_result(state, &name, signature, notify_termination, promise);
            }
            Ok(signature) => {
                state.invitations.mark_declined(signature);
                promise.complete(runtime, state, Ok(None));
            }
            Err(status) => promise.complete(runtime, state, Err(status)),
        }
    }
}

/// Accepts an invitation with `contribution`, or else declines it. Returns its signature.
fn send_answer(
    runtime: &Runtime,
    state: &mut State,
    name: &str,
    leader: ProcId,
    contribution: Option<Contribution>,
) -> Result<Arc<Signature>> {
    let (invitation, me) =
        (state.invitations.find_unanswered(name, |id| id == leader), runtime.me.id);
    let (_, signature) = invitation.ok_or(Status::ERR_NOT_FOUND)?;
    let code = match contribution {
        Some(_) => check_name_unused(runtime, &state.groups, name)
            .map(|()| Status::GROUP_INVITE_ACCEPTED)?,
        None => Status::GROUP_INVITE_DECLINED,
    };
    let event = runtime.build_member_event(code, name, me);
    runtime.send_event(state, Some(Members::from_iter([leader])), event)?;
    match contribution {
        Some(contribution) => send_contribution(runtime, state, &signature, contribution)?,
        None => {
            let decline =
                Contribution { annotations: vec![Annotation::Left(me)], ..Contribution::default() };
            runtime.send_message(state, &ClientRequest::Invitation(signature.clone(), decline))?;
        }
    }
    Ok(signature)
}

/// Takes part in invitation `signature`, as its leader or as an invitee that accepts.
fn send_contribution(
    runtime: &Runtime,
    state: &mut State,
    signature: &Arc<Signature>,
    contribution: Contribution,
) -> Result<()> {
    runtime.commit_staged_puts(state)?;
    runtime.send_message(state, &ClientRequest::Invitation(signature.clone(), contribution))
}

/// Reserves `name`, and completes `promise` when invitation `signature` has ended.
fn wait_for_result(
    state: &mut State,
    name: &str,
    signature: Arc<Signature>,
    notify_termination: bool,
    promise: Promise<Option<Group>>,
) {
    let waiter = InvitationWaiter {
        notify_termination,
        continuation: Box::new(move |runtime, state, result| {
            let group = result.map(|description| Some(Group::new(runtime, description)));
            promise.complete(runtime, state, group);
        }),
    };
    state.groups.begin_construct(name.into());
    state.invitations.mark_waiting(signature, waiter);
}
