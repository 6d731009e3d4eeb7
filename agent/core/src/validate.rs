//! Rejects requests that the client library would never send. Ranks are not trusted.

use serde::Deserialize;
use wireup_protocol::{
    client::ClientRequest,
    collective::{Annotation, CollectiveKind, Contribution, Signature},
    frame,
    service::{HostRequest, ServiceRequest},
};
use wireup_types::{
    JobId, MAX_KEY_LEN, MAX_NAME_LEN, Members, ProcId, Rank,
    limits::{CALL_BYTES, COMMIT_BATCH_BYTES, VALUE_BYTES},
};

use crate::{
    error::{InvalidRequest, RequestProblem},
    jobs::JobTable,
};

type Result = std::result::Result<(), RequestProblem>;

/// Whether a request of `length` bytes that begins with `prefix` may be buffered and decoded.
/// Decoding can take many times `length` in memory, so a driver checks this first.
pub fn is_request_length_valid(length: usize, prefix: &[u8]) -> bool {
    /// The start of [`ClientRequest::Commit`]: the variant, and the number of values.
    #[derive(Deserialize)]
    enum Prefix {
        Commit(usize),
    }
    const MAX_PREFIX_BYTES: usize = 16;
    const MAX_COMMIT_BYTES: usize = VALUE_BYTES + 8 * COMMIT_BATCH_BYTES;

    length <= CALL_BYTES.max
        || length <= MAX_COMMIT_BYTES
            && (prefix.len() < MAX_PREFIX_BYTES
                || matches!(frame::decode(prefix), Ok(Prefix::Commit(..=COMMIT_BATCH_BYTES))))
}

/// Checks that every process that `request` names exists, and that it acts only for `caller`.
pub(crate) fn validate_request(
    jobs: &JobTable,
    caller: ProcId,
    request: &ClientRequest,
) -> std::result::Result<(), InvalidRequest> {
    let validator = Validator { jobs, caller };
    let (call, result) = match request {
        ClientRequest::Commit(puts) => {
            ("commit", puts.iter().try_for_each(|(_, key, _)| check_key(key)))
        }
        ClientRequest::Collective(_, signature, contribution) => {
            ("collective", validator.check_collective(signature, contribution, false))
        }
        ClientRequest::Invitation(signature, contribution) => {
            ("invitation", validator.check_collective(signature, contribution, true))
        }
        ClientRequest::ConstructByName(_, name, proposal, contribution) => (
            "construct",
            check_name(name)
                .and(proposal.iter().try_for_each(|leader| validator.check_members(&leader.added)))
                .and(validator.check_contribution(contribution)),
        ),
        ClientRequest::Dmodex(_, dmodex) => (
            "get",
            validator.check_proc(dmodex.owner).and(dmodex.key.as_deref().map_or(Ok(()), check_key)),
        ),
        ClientRequest::Notify(targets, _) => {
            ("event", targets.iter().try_for_each(|targets| validator.check_members(targets)))
        }
        ClientRequest::Leave(leave) => (
            "leave",
            validator
                .check_is_caller(leave.member)
                .and(check_name(&leave.name))
                .and(validator.check_membership(&leave.members)),
        ),
        ClientRequest::Abort(targets, ..) => ("abort", validator.check_members(targets)),
        ClientRequest::Service(_, service) => match &**service {
            ServiceRequest::Status(query) if query.collectives => {
                ("query", Err(RequestProblem::ToolOnly))
            }
            ServiceRequest::Status(query) => ("query", validator.check_members(&query.processes)),
            ServiceRequest::RegisterCleanup(targets, _)
            | ServiceRequest::Host(HostRequest::Signal(targets, _)) => {
                ("job control", validator.check_members(targets))
            }
            _ => return Ok(()),
        },
        ClientRequest::GroupList(_, groups) => (
            "group list",
            groups.iter().try_for_each(|group| {
                check_name(&group.name).and(validator.check_members(&group.members))
            }),
        ),
        ClientRequest::Topology(_)
        | ClientRequest::Traffic(_)
        | ClientRequest::Ping(_)
        | ClientRequest::Blocked { .. }
        | ClientRequest::Quiesce(_)
        | ClientRequest::Finalize(..) => return Ok(()),
    };
    result.map_err(|problem| InvalidRequest { call, problem })
}

fn check_key(key: &str) -> Result {
    (key.len() <= MAX_KEY_LEN).ok_or(RequestProblem::KeyTooLong(key.len()))
}

fn check_name(name: &str) -> Result {
    (name.len() <= MAX_NAME_LEN).ok_or(RequestProblem::NameTooLong(name.len()))
}

struct Validator<'a> {
    jobs: &'a JobTable,
    caller: ProcId,
}

impl Validator<'_> {
    fn check_rank(&self, job: JobId, rank: Rank) -> Result {
        let Some(info) = self.jobs.get(job) else {
            // The rank may have resolved the name before the namespace expired.
            return self.jobs.has_expired(job).ok_or(RequestProblem::UnknownJob(job));
        };
        let size = info.proc_map.size();
        (rank.0 < size).ok_or(RequestProblem::RankOutOfRange { rank, size })
    }

    fn check_proc(&self, id: ProcId) -> Result {
        self.check_rank(id.job, id.rank)
    }

    fn check_members(&self, members: &Members) -> Result {
        members.ranges().try_for_each(|(job, ranks)| self.check_rank(job, Rank(ranks.end - 1)))
    }

    fn check_membership(&self, members: &Members) -> Result {
        self.check_members(members)?;
        members.contains(self.caller).ok_or(RequestProblem::NotAMember)
    }

    fn check_is_caller(&self, id: ProcId) -> Result {
        (id == self.caller).ok_or(RequestProblem::ForeignProcess)
    }

    fn check_collective(
        &self,
        signature: &Signature,
        contribution: &Contribution,
        is_invitation: bool,
    ) -> Result {
        (signature.kind.leader().is_some() == is_invitation).ok_or(RequestProblem::WrongKind)?;
        match &signature.kind {
            CollectiveKind::Construct { name, .. }
            | CollectiveKind::Bootstrap { name, .. }
            | CollectiveKind::Invite { name, .. }
            | CollectiveKind::Destruct { name, .. } => check_name(name)?,
            CollectiveKind::Fence { .. } | CollectiveKind::Connection { .. } => {}
        }
        self.check_membership(&signature.members)?;
        self.check_contribution(contribution)
    }

    fn check_contribution(&self, contribution: &Contribution) -> Result {
        contribution.annotations.iter().try_for_each(|annotation| match annotation {
            Annotation::Lost(_)
            | Annotation::Late(_)
            | Annotation::Follows(..)
            | Annotation::JobInUse(_) => Err(RequestProblem::ForeignProcess),
            Annotation::Left(id) | Annotation::Leader(id) => self.check_is_caller(*id),
            Annotation::GroupInfo(id, key, _) => self.check_is_caller(*id).and(check_key(key)),
            Annotation::Added(id) => self.check_proc(*id),
            Annotation::AllowPartial
            | Annotation::FenceInFlight
            | Annotation::MemberOrder(_)
            | Annotation::LimitExceeded => Ok(()),
        })
    }
}
