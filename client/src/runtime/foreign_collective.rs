//! Runs a collective that includes a [foreign](is_foreign) namespace.
//!
//! The members that the agent serves first run a collective of their own, which exchanges their values
//! and detects their losses. The resource manager then gathers one [`Vote`] from each member.

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use wireup_protocol::{
    client::{ClientRequest, Response},
    collective::{
        Annotation, CollectiveKind, CollectiveResult, ContextId, Contribution, Digest, Signature,
    },
    frame,
    service::{HostRequest, ServiceRequest, ServiceResponse},
    store::{Entry, StoreKey},
    upcall::{CONFIRMATION_TIMEOUT, GatherRequest, Upcall},
};
use wireup_types::{JobId, Members, Proc, ProcId, Rank, Status};

use super::shared::{Continuation, Runtime, State};
use crate::{
    error::Result,
    protocol::collective::Collective,
    resolve::{has_foreign_member, is_foreign},
};

/// The agent's members run their part as a construct, for its context ID. Reports show this name.
const LOCAL_PART_NAME: &str = "collective between namespaces";

/// One member's data. Its job IDs are [shared](JobNumbering).
#[derive(Serialize, Deserialize)]
struct Vote {
    digest: Digest,
    member: ProcId,
    /// The context ID of the collective among the members that this member's agent serves.
    context_id: ContextId,
    annotations: Vec<Annotation>,
}

/// The IDs of a collective's namespaces in this process, in the order of their names. A *shared* ID
/// is an index into this list, and is the same in all members.
struct JobNumbering(Vec<JobId>);

impl JobNumbering {
    fn to_shared(&self, id: ProcId) -> Option<ProcId> {
        Some(ProcId { job: JobId(self.0.iter().position(|&job| job == id.job)? as u32), ..id })
    }

    fn to_local(&self, id: ProcId) -> Option<ProcId> {
        Some(ProcId { job: *self.0.get(id.job.0 as usize)?, ..id })
    }
}

/// Returns `None` if such a collective does not support `annotation`, or if `convert` fails.
fn convert_annotation(
    annotation: Annotation,
    convert: impl Fn(ProcId) -> Option<ProcId>,
) -> Option<Annotation> {
    Some(match annotation {
        Annotation::AllowPartial | Annotation::FenceInFlight | Annotation::LimitExceeded => {
            annotation
        }
        Annotation::Leader(id) => Annotation::Leader(convert(id)?),
        Annotation::GroupInfo(id, key, value) => Annotation::GroupInfo(convert(id)?, key, value),
        Annotation::MemberOrder(order) => {
            Annotation::MemberOrder(order.into_iter().filter_map(convert).collect())
        }
        _ => return None,
    })
}

/// A collective in flight.
struct ForeignCollective {
    members: Members,
    numbering: JobNumbering,
    digest: Digest,
}

impl Runtime {
    /// Starts `collective`, and passes its result to `complete`, possibly before returning.
    #[inline]
    pub fn start_collective(
        &self,
        state: &mut State,
        collective: Collective,
        complete: impl FnOnce(&Self, &mut State, Result<CollectiveResult>) + Send + 'static,
    ) {
        match has_foreign_member(&collective.signature.members) {
            true => self.start_foreign_collective(state, collective, Box::new(complete)),
            false => self.start_agent_collective(state, collective, complete),
        }
    }

    #[cold]
    fn start_foreign_collective(
        &self,
        state: &mut State,
        Collective { signature, contribution }: Collective,
        complete: Continuation<CollectiveResult>,
    ) {
        // The resource manager does not queue successive collectives as the agent does.
        let Signature { kind, members } = match signature.kind.is_unnumbered() {
            true => state.sequence_numbers.add_number(signature),
            false => signature,
        };
        let mut jobs = Vec::from_iter(members.ranges().map(|(job, _)| job));
        jobs.dedup();
        jobs.sort_by_cached_key(|&job| {
            self.resolver().with_job(job, |info| info.namespace.clone())
        });
        let numbering = JobNumbering(jobs);
        let convert = |annotation| convert_annotation(annotation, |id| numbering.to_shared(id));
        let Contribution { timeout, annotations, .. } = contribution;
        let Some(annotations) = annotations.into_iter().map(convert).collect() else {
            return complete(self, state, Err(Status::ERR_NOT_SUPPORTED));
        };
        let procs = self.list_procs(&members, &numbering);
        let digest = Digest::of(&(&kind, &procs));

        // No other collective of these members has this signature.
        let signature = Signature {
            kind: CollectiveKind::Construct {
                name: LOCAL_PART_NAME.into(),
                attempt: digest.0 as u64,
            },
            members: members.ranges().filter(|&(job, _)| !is_foreign(job)).collect(),
        };
        let contribution = Contribution { collect: true, timeout, annotations: Vec::new() };
        let member = numbering.to_shared(self.me.id).expect("the caller is a member");
        let collective = ForeignCollective { members, numbering, digest };
        let local_part = Collective { signature, contribution };
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.start_agent_collective(state, local_part, move |runtime, state, result| {
            let CollectiveResult { late, context_id, .. } = match result {
                Ok(result) => result,
                Err(status) => return complete(runtime, state, Err(status)),
            };
            // After a timeout the other namespaces still need a vote, which makes them fail too.
            let remaining =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = if late.is_empty() { remaining } else { Some(Duration::ZERO) };
            let vote = Vote { digest, member, context_id, annotations };
            runtime.send_vote(state, collective, (procs, timeout), &vote, complete);
        });
    }

    /// Lists `members` in the same way in every member, with a wildcard for each whole namespace.
    fn list_procs(&self, members: &Members, numbering: &JobNumbering) -> Vec<Proc> {
        let (resolver, mut procs) = (self.resolver(), Vec::new());
        for &job in &numbering.0 {
            let size = resolver.with_job(job, |info| info.proc_map.size());
            for (_, ranks) in members.ranges().filter(|&(other, _)| other == job) {
                let get_proc = |rank| resolver.get_proc(ProcId { job, rank });
                match Some(ranks.len() as u32) == size {
                    true => procs.push(get_proc(Rank::WILDCARD)),
                    false => procs.extend(ranks.map(Rank).map(get_proc)),
                }
            }
        }
        procs
    }

    fn send_vote(
        &self,
        state: &mut State,
        collective: ForeignCollective,
        (procs, timeout): (Vec<Proc>, Option<Duration>),
        vote: &Vote,
        complete: Continuation<CollectiveResult>,
    ) {
        let mut data = Vec::new();
        frame::encode_unframed(vote, &mut data);
        let includes_entries = state.staged_puts.commit_count() > 0;
        let request = GatherRequest {
            procs,
            digest: vote.digest,
            data: data.into(),
            includes_entries,
            timeout,
        };
        let request = ServiceRequest::Host(HostRequest::Upcall(Upcall::Gather(request.into())));
        let continuation = move |runtime: &Self, state: &mut State, response: Result<_>| {
            let response = response.and_then(|response| match response {
                Response::Service(result) => *result,
                _ => Err(Status::ERROR),
            });
            let result = response.and_then(|response| match response {
                ServiceResponse::Gathered(frames) => collective.merge_votes(runtime, &frames),
                _ => Err(Status::ERROR),
            });
            let result = match result {
                Err(Status::ERR_TIMEOUT) => Ok(CollectiveResult {
                    late: collective.members,
                    ..CollectiveResult::success(ContextId::NO_AGREEMENT)
                }),
                result => result,
            };
            complete(runtime, state, result);
        };
        let _call = self.starting_calls.add_call(timeout);
        self.send_request(
            state,
            |id| ClientRequest::Service(id, request.into()),
            Box::new(continuation),
        );
        timeout.inspect(|&timeout| {
            self.set_request_timeout(state, timeout.saturating_add(CONFIRMATION_TIMEOUT))
        });
    }
}

impl ForeignCollective {
    /// Stores the foreign members' values. A member without a vote is lost.
    fn merge_votes(&self, runtime: &Runtime, mut frames: &[u8]) -> Result<CollectiveResult> {
        let (mut votes, mut store) = (Vec::new(), runtime.local_store.write());
        runtime.has_values_of_others.store(true, Ordering::Relaxed);
        while !frames.is_empty() {
            let mut read_frame =
                || frame::read::<Bytes>(&mut frames).map_err(|_| Status::ERR_UNPACK_FAILURE);
            let (vote, entries) = (read_frame()?, read_frame()?);
            let vote: Vote = frame::decode(&vote).map_err(|_| Status::ERR_UNPACK_FAILURE)?;
            // The resource manager matches fences by their members alone.
            let owner = self.numbering.to_local(vote.member).filter(|_| vote.digest == self.digest);
            let owner = owner.ok_or(Status::ERR_INVALID_OPERATION)?;
            let mut entries = if is_foreign(owner.job) { &entries[..] } else { &[] };
            while let Some(entry) = Entry::parse(entries) {
                store.insert(
                    &StoreKey { owner, ..entry.key },
                    Bytes::copy_from_slice(entry.value.0),
                )?;
                entries = &entries[entry.size()..];
            }
            votes.push((owner, vote));
        }
        let first = votes.iter().map(|(_, vote)| (vote.member, vote.context_id)).min();
        // The IDs that agents assign are far below this range.
        let context_id = ContextId(Digest::of(&(self.digest, first)).0 as u64 >> 2 | 1 << 62);
        let lost = self.members.difference(&votes.iter().map(|&(owner, _)| owner).collect());
        let mut annotations = Vec::new();
        for annotation in votes.into_iter().flat_map(|(_, vote)| vote.annotations) {
            match convert_annotation(annotation, |id| self.numbering.to_local(id)) {
                Some(Annotation::GroupInfo(owner, name, value)) => {
                    // Without a context, the value would hide what a rank of this agent puts later.
                    for context in
                        [context_id.0].into_iter().chain(is_foreign(owner.job).then_some(0))
                    {
                        store.insert(
                            &StoreKey { context, ..StoreKey::new(owner, &name) },
                            value.clone(),
                        )?;
                    }
                }
                annotation => annotations.extend(annotation),
            }
        }
        annotations.sort_unstable();
        annotations.dedup();
        self.add_member_order(&mut annotations);
        Ok(CollectiveResult { lost, annotations, ..CollectiveResult::success(context_id) })
    }

    /// The order of job IDs differs between members, so it must not determine a group's ranks.
    fn add_member_order(&self, annotations: &mut Vec<Annotation>) {
        if !annotations.iter().any(|annotation| matches!(annotation, Annotation::MemberOrder(_))) {
            annotations.push(Annotation::MemberOrder(Vec::new()));
        }
        for annotation in annotations {
            if let Annotation::MemberOrder(order) = annotation {
                order.extend(
                    self.numbering.0.iter().map(|&job| ProcId { job, rank: Rank::WILDCARD }),
                );
            }
        }
    }
}
