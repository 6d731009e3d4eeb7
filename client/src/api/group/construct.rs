//! `PMIx_Group_construct`. [`crate::protocol::construct`] describes its collectives.

use std::time::Instant;

use wireup_protocol::{
    client::{ClientRequest, LeaderProposal, Response},
    collective::{Annotation, CollectiveResult, Contribution, Signature},
};
use wireup_sys::print_diagnostic;
use wireup_types::{Info, Members, ProcId, Rank, Status, Value, keys};

use super::handle::Group;
use crate::{
    api::{client::Client, put::encode_value},
    directives::Directives,
    error::Result,
    pending::{Pending, Promise},
    procs::Procs,
    protocol::{
        collective::Collective,
        construct::{Construct, ConstructDecision},
        groups::{GroupTable, validate_group_name},
    },
    runtime::{Runtime, State},
};

const DIRECTIVES: &[&str] = &[
    keys::GROUP_ID,
    keys::GROUP_LEADER,
    keys::GROUP_OPTIONAL,
    keys::GROUP_NOTIFY_TERMINATION,
    keys::GROUP_ASSIGN_CONTEXT_ID,
    keys::GROUP_BOOTSTRAP,
    keys::GROUP_ADD_MEMBERS,
    keys::GROUP_FT_COLLECTIVE,
    keys::GROUP_INFO,
    keys::GROUP_LOCAL_ONLY,
    keys::GROUP_FINAL_MEMBERSHIP_ORDER,
    keys::TIMEOUT,
];

impl Client {
    /// Constructs group `name` of `procs`, which must all call this (`PMIx_Group_construct`). It also
    /// commits and collects the values that they have put. If `procs` is empty, the caller waits for
    /// a leader to add it.
    ///
    /// If a member is lost, the result is `GROUP_CONSTRUCT_ABORT`. With `GROUP_FT_COLLECTIVE`, the
    /// survivors form the group instead, and `GROUP_MEMBER_FAILED` is raised for each lost member.
    pub fn construct(
        &self,
        name: &str,
        procs: &(impl Procs + ?Sized),
        info: &[Info],
    ) -> Result<Pending<Group>> {
        self.retry_until_registered(procs, || self.start_construct(name, procs, info))
    }

    #[inline]
    fn start_construct(
        &self,
        name: &str,
        procs: &(impl Procs + ?Sized),
        info: &[Info],
    ) -> Result<Pending<Group>> {
        validate_group_name(name)?;
        let directives = Directives::new(info, DIRECTIVES)?;
        let notify_termination = directives.is_set(keys::GROUP_NOTIFY_TERMINATION)?;
        let leader_count = directives.get_integer::<usize>(keys::GROUP_BOOTSTRAP)?;

        let (runtime, resolver) = (&self.runtime, self.runtime.resolver());
        let (mut state, _call) = runtime.lock_for_call(directives.get_timeout()?)?;
        check_name_unused(runtime, &state.groups, name)?;
        let mut contribution = build_contribution(runtime, &state.groups, directives)?;
        let added = match directives.get_procs(keys::GROUP_ADD_MEMBERS)? {
            Some(procs) if !procs.is_empty() => resolver.resolve_members(&state.groups, &procs)?,
            _ => Members::default(),
        };
        let members = resolver.resolve_procs(&state.groups, procs)?.members;
        match (&members, leader_count) {
            (Some(members), _) if !members.contains(runtime.me.id) => {
                return Err(Status::ERR_NOT_A_MEMBER);
            }
            (None, Some(_)) | (_, Some(0)) => return Err(Status::ERR_BAD_PARAM),
            (None, None) if !added.is_empty() => return Err(Status::ERR_BAD_PARAM),
            (Some(_), None) => contribution.annotations.extend(added.iter().map(Annotation::Added)),
            _ => {}
        }
        runtime.commit_staged_puts(&mut state)?;

        let (pending, promise) = Pending::new(runtime);
        let construct = Construct::new(name.into(), notify_termination, contribution);
        state.groups.begin_construct(construct.name().clone());
        let call = ConstructCall { construct, promise };
        match (members, leader_count) {
            (Some(members), None) => call.start_first_collective(runtime, &mut state, members),
            _ => {
                let proposal =
                    leader_count.map(|leader_count| LeaderProposal { leader_count, added });
                call.start_by_name(runtime, &mut state, proposal);
            }
        }
        Ok(pending)
    }
}

/// Fails if `name` belongs to a namespace, or to a group that this process has or is constructing.
pub(super) fn check_name_unused(runtime: &Runtime, groups: &GroupTable, name: &str) -> Result<()> {
    let is_used = groups.is_name_in_use(name) || runtime.resolver().find_job(name).is_some();
    if is_used { Err(Status::ERR_EXISTS) } else { Ok(()) }
}

/// Converts the directives of a construct, invite or join to this member's contribution.
pub(super) fn build_contribution(
    runtime: &Runtime,
    groups: &GroupTable,
    directives: Directives<'_>,
) -> Result<Contribution> {
    let (me, resolver) = (runtime.me.id, runtime.resolver());
    let mut annotations = Vec::new();
    if directives.is_set(keys::GROUP_FT_COLLECTIVE)? || directives.is_set(keys::GROUP_OPTIONAL)? {
        annotations.push(Annotation::AllowPartial);
    }
    if directives.is_set(keys::GROUP_LEADER)? {
        annotations.push(Annotation::Leader(me));
    }
    if let Some(procs) = directives.get_procs(keys::GROUP_FINAL_MEMBERSHIP_ORDER)? {
        let mut order = Vec::new();
        for proc in procs {
            match resolver.find_job(&proc.namespace).filter(|_| proc.rank == Rank::WILDCARD) {
                Some(job) => order.push(ProcId { job, rank: Rank::WILDCARD }),
                None => order.extend(resolver.resolve_members(groups, &[proc])?.iter()),
            }
        }
        annotations.push(Annotation::MemberOrder(order));
    }
    let group_info = directives.get_with(keys::GROUP_INFO, |value| {
        matches!(value, Value::Info(_) | Value::Array(..)).then_some(value)
    })?;
    for info in
        group_info.into_iter().flat_map(Value::infos).filter(|info| info.key != keys::PROCID)
    {
        let value = encode_value(&info.key, &info.value)?;
        annotations.push(Annotation::GroupInfo(me, info.key.to_string(), value));
    }
    if let Some(limit) = groups.find_exceeded_limit(&annotations) {
        // This member still takes part, so that all members get the error and none waits.
        print_diagnostic(format_args!(
            "a group construct exceeds {limit}, and fails for all its members"
        ));
        annotations = vec![Annotation::LimitExceeded];
    }
    Ok(Contribution { collect: true, timeout: directives.get_timeout()?, annotations })
}

struct ConstructCall {
    construct: Construct,
    promise: Promise<Group>,
}

impl ConstructCall {
    fn start_first_collective(mut self, runtime: &Runtime, state: &mut State, members: Members) {
        let (signature, attempt) =
            state.sequence_numbers.begin_construct(self.construct.name(), members.clone());
        let contribution = self.construct.contribution().clone();
        let deadline = contribution.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let collective = Collective { signature, contribution };
        runtime.start_collective(state, collective, move |runtime, state, result| {
            let timed_out = result.as_ref().is_ok_and(|result| !result.late.is_empty());
            state.sequence_numbers.finish_construct(attempt, timed_out);
            if let Ok(result) = &result
                && let Some(signature) = self.construct.get_second_signature(&members, result)
            {
                let remaining =
                    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
                self.construct.set_timeout(remaining);
                return self.start_second_collective(runtime, state, signature);
            }
            self.finish(runtime, state, result.map(|result| (members, result)), false);
        });
    }

    fn start_second_collective(self, runtime: &Runtime, state: &mut State, signature: Signature) {
        let members = signature.members.clone();
        let collective =
            Collective { signature, contribution: self.construct.contribution().clone() };
        runtime.start_collective(state, collective, move |runtime, state, result| {
            self.finish(runtime, state, result.map(|result| (members, result)), true);
        });
    }

    /// Takes part without knowing the membership: as an added member, or as a bootstrap leader.
    fn start_by_name(self, runtime: &Runtime, state: &mut State, proposal: Option<LeaderProposal>) {
        let (name, contribution) =
            (self.construct.name().clone(), self.construct.contribution().clone());
        let continuation = move |runtime: &Runtime, state: &mut State, response| {
            let result = match response {
                Ok(Response::ConstructedByName(members, result)) => Ok((members, result)),
                Ok(Response::Status(status)) | Err(status) => Err(status),
                Ok(_) => Err(Status::ERROR),
            };
            let (name, error) = (self.construct.name(), result.as_ref().err());
            tracing::trace!(?error, "construct of group {name:?} completed at the agent");
            self.finish(runtime, state, result, true);
        };
        let build = |id| ClientRequest::ConstructByName(id, name, proposal, contribution);
        runtime.send_request(state, build, Box::new(continuation));
    }

    fn finish(
        self,
        runtime: &Runtime,
        state: &mut State,
        result: Result<(Members, CollectiveResult)>,
        has_added_members: bool,
    ) {
        let group = result.and_then(|(members, result)| {
            self.apply_result(runtime, state, &members, &result, has_added_members)
        });
        state.groups.finish_construct(self.construct.name());
        self.promise.complete(runtime, state, group);
    }

    fn apply_result(
        &self,
        runtime: &Runtime,
        state: &mut State,
        members: &Members,
        result: &CollectiveResult,
        has_added_members: bool,
    ) -> Result<Group> {
        let (group, report_lost) = match self.construct.decide(runtime.me.id, members, result)? {
            ConstructDecision::Join { group, report_lost } => (group, report_lost),
            ConstructDecision::Abort(leave) => {
                if let Some(leave) = leave {
                    runtime.send_message(state, &ClientRequest::Leave(leave))?;
                }
                return Err(Status::GROUP_CONSTRUCT_ABORT);
            }
        };
        if report_lost {
            runtime.report_failed_members(
                state,
                Status::GROUP_MEMBER_FAILED,
                group.name(),
                &result.lost,
            );
        }
        let description = runtime.describe_group(&group);
        state.groups.insert(group);
        if has_added_members || !result.lost.is_empty() {
            let mut info = description.to_results();
            info.push(Info::new(keys::EVENT_NON_DEFAULT, true));
            info.push(Info::new(keys::EVENT_DO_NOT_CACHE, true));
            runtime.raise_library_event(state, Status::GROUP_MEMBERSHIP_UPDATE, info);
        }
        Ok(Group::new(runtime, description))
    }
}
