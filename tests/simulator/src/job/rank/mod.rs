//! A modelled rank: performs its steps of the script with the requests that the client library sends.

mod groups;

use std::{collections::BTreeMap, sync::Arc};

use wireup_protocol::{
    client::{AgentMessage, ClientRequest, DmodexRequest, DmodexWait, Event, RequestId, Response},
    collective::{CollectiveKind, ContextId, Contribution, Digest, Signature},
    service::{DirectoryRequest, ServiceRequest, ServiceResponse, ServiceResult, StatusQuery},
};
use wireup_shm::ArenaReader;
use wireup_types::{Info, JobId, Members, Proc, ProcId, Range, Status, Value, keys};

use self::groups::{Group, Invitations};
use super::{
    invariants::{CollectiveId, History, create_value},
    script::{Call, KEYS, PUBLISHED_KEYS, Step},
};

/// The code of the events that ranks raise.
const USER_EVENT: Status = Status(-4000);

/// What a rank can see and do.
pub(super) struct RankContext<'a, 'scenario> {
    pub script: &'scenario [Step],
    pub store: &'a ArenaReader,
    pub history: &'a mut History<'scenario>,
    /// The requests to pass to the agent, in order.
    pub requests: &'a mut Vec<ClientRequest>,
}

/// A call in flight.
#[derive(Debug)]
struct PendingCall {
    step: usize,
    state: CallState,
}

#[derive(Debug)]
enum CallState {
    /// The signature is unknown to a caller by name.
    Collective(CollectiveId, Option<Arc<Signature>>),
    Get {
        must_find: bool,
    },
    Lookup {
        durable_publisher: Option<ProcId>,
    },
    /// It waits to be invited, or for the end of its invitation.
    Invitation,
    Other,
}

#[derive(Debug)]
pub(super) struct Rank {
    id: ProcId,
    /// The index of the first step that it has not started.
    next_step: usize,
    pending: BTreeMap<u64, PendingCall>,
    last_request_id: u64,
    /// How many fences, or constructs in a row that timed out, each set has had.
    sequence_numbers: BTreeMap<u128, u64>,
    groups: BTreeMap<Arc<str>, Group>,
    invitations: Invitations,
}

pub(super) fn format_namespace(job: JobId) -> String {
    job.0.to_string()
}

fn parse_proc(proc: &Proc) -> ProcId {
    ProcId { job: JobId(proc.namespace.parse().expect("namespaces are numbers")), rank: proc.rank }
}

impl Rank {
    pub fn new(id: ProcId) -> Self {
        let (pending, sequence_numbers, groups, invitations) = Default::default();
        Self {
            id,
            next_step: 0,
            pending,
            last_request_id: 0,
            sequence_numbers,
            groups,
            invitations,
        }
    }

    pub fn has_pending_calls(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn is_blocked(&self, script: &[Step]) -> bool {
        self.pending.values().any(|call| script[call.step].is_blocking)
    }

    /// Returns the index of the rank's next step, or the length of the script if there is none.
    pub fn find_next_step(&self, script: &[Step]) -> usize {
        (self.next_step..script.len())
            .find(|&index| script[index].ranks.contains(self.id))
            .unwrap_or(script.len())
    }

    /// Drops the calls in flight, and returns the request that `PMIx_Finalize` sends.
    pub fn finalize(&mut self) -> ClientRequest {
        self.pending.clear();
        self.invitations = Invitations::default();
        let groups: Vec<ContextId> =
            std::mem::take(&mut self.groups).values().map(Group::id).collect();
        ClientRequest::Finalize(Default::default(), groups)
    }

    fn add_pending(&mut self, step: usize, state: CallState) -> RequestId {
        self.last_request_id += 1;
        self.pending.insert(self.last_request_id, PendingCall { step, state });
        RequestId(self.last_request_id)
    }

    fn call_service(
        &mut self,
        step: usize,
        state: CallState,
        request: ServiceRequest,
    ) -> ClientRequest {
        ClientRequest::Service(self.add_pending(step, state), Box::new(request))
    }

    fn call_collective(
        &mut self,
        context: &mut RankContext<'_, '_>,
        id: CollectiveId,
        signature: Signature,
        contribution: Contribution,
    ) {
        context.history.record_call(id, self.id);
        let signature = Arc::new(signature);
        let request_id = self.add_pending(id.0, CallState::Collective(id, Some(signature.clone())));
        context.requests.push(ClientRequest::Collective(request_id, signature, contribution));
    }

    pub fn start_step(
        &mut self,
        context: &mut RankContext<'_, '_>,
        index: usize,
    ) -> Result<(), String> {
        self.next_step = index + 1;
        let (Step { ranks, call, timeout, .. }, history) =
            (&context.script[index], &mut *context.history);
        let timeout = *timeout;
        let request = match *call {
            Call::Put { key, size_bytes } => {
                let value = create_value(self.id, history.record_commit(self.id, key), size_bytes);
                ClientRequest::Commit(vec![(KEYS[key].1, KEYS[key].0.into(), value.into())])
            }
            Call::Get { owner, key } => {
                if owner == self.id || history.read_value(context.store, self.id, owner, key)? > 0 {
                    return Ok(());
                }
                let state = CallState::Get { must_find: history.is_readable(self.id, owner, key) };
                let waits =
                    [DmodexWait::WhileExpected, DmodexWait::AfterCollection, DmodexWait::Unlimited];
                let wait = timeout.map_or(waits[index % waits.len()], DmodexWait::Timeout);
                let request = DmodexRequest { owner, key: Some(KEYS[key].0.into()), wait };
                ClientRequest::Dmodex(self.add_pending(index, state), request)
            }
            Call::Fence { collect } => {
                // The client library numbers the fences of whole namespaces. Any rule on which all
                // members agree is valid.
                let count = (!ranks.spans_jobs() && ranks.len() % 2 == 0).then(|| {
                    let count = self.sequence_numbers.entry(Digest::of(ranks).0).or_default();
                    std::mem::replace(count, *count + 1)
                });
                let kind = CollectiveKind::Fence { group: None, count };
                let contribution = Contribution { collect, timeout, annotations: Vec::new() };
                self.call_collective(
                    context,
                    (index, 0),
                    Signature { kind, members: ranks.clone() },
                    contribution,
                );
                return Ok(());
            }
            Call::Publish { key } => {
                history.record_publish_call(index, self.id, key);
                let (name, persistence) = PUBLISHED_KEYS[key];
                let values = vec![(name.into(), Value::Size(index))];
                let request = DirectoryRequest::Publish(Range::Session, persistence, values);
                self.call_service(index, CallState::Other, ServiceRequest::Directory(request))
            }
            Call::Lookup { key, waits } => {
                let state =
                    CallState::Lookup { durable_publisher: history.find_durable_publisher(key) };
                let (keys, wait_for) = (vec![PUBLISHED_KEYS[key].0.into()], usize::from(waits));
                let request =
                    DirectoryRequest::Lookup { range: Range::Session, keys, wait_for, timeout };
                self.call_service(index, state, ServiceRequest::Directory(request))
            }
            Call::Unpublish { key } => {
                history.record_unpublish_call(key);
                let request =
                    DirectoryRequest::Unpublish(Range::Session, vec![PUBLISHED_KEYS[key].0.into()]);
                self.call_service(index, CallState::Other, ServiceRequest::Directory(request))
            }
            Call::Notify { ref targets } => {
                history.record_event_sent(index, self.id, targets);
                let source = Proc::new(format_namespace(self.id.job), self.id.rank);
                let info = vec![Info::new("step", Value::Size(index))];
                ClientRequest::Notify(
                    Some(targets.clone()),
                    Event { code: USER_EVENT, source, info },
                )
            }
            Call::QueryStatus => {
                let query =
                    StatusQuery { processes: ranks.clone(), groups: true, collectives: false };
                self.call_service(index, CallState::Other, ServiceRequest::Status(query))
            }
            Call::RegisterCleanup => self.call_service(
                index,
                CallState::Other,
                ServiceRequest::RegisterCleanup(ranks.clone(), Vec::new()),
            ),
            Call::Reinitialize => {
                history.record_disconnect(self.id, false);
                self.finalize()
            }
            _ => return self.start_group_step(context, index),
        };
        context.requests.push(request);
        Ok(())
    }

    pub fn handle_message(
        &mut self,
        context: &mut RankContext<'_, '_>,
        message: AgentMessage,
    ) -> Result<(), String> {
        match message {
            AgentMessage::Response(id, response) => match self.pending.remove(&id.0) {
                Some(call) => self.handle_response(context, call, response),
                None => Err(format!("{:?} got {response:?} for no call", self.id)),
            },
            AgentMessage::Event(event) => self.handle_event(context.history, &event),
            AgentMessage::Invited(signature) => self.handle_invited(context, signature),
            AgentMessage::InvitationEnded(signature, result) => {
                self.handle_invitation_end(context, &signature, &result)
            }
            AgentMessage::QueryGroups(id) => {
                context.requests.push(ClientRequest::GroupList(id, Vec::new()));
                Ok(())
            }
            AgentMessage::MemberLeft(_) | AgentMessage::Init(..) => Ok(()),
        }
    }

    fn handle_event(&self, history: &mut History<'_>, event: &Event) -> Result<(), String> {
        match (event.code, &event.info[0].value) {
            (USER_EVENT, &Value::Size(step)) => history.check_event(self.id, step),
            (Status::EVENT_PROC_TERMINATED, _) => {
                let affected = Info::find(&event.info, keys::EVENT_AFFECTED_PROC)
                    .and_then(|value| value.procs().next());
                history.check_failure_event(
                    self.id,
                    parse_proc(affected.ok_or("an event names no process")?),
                )
            }
            _ => Ok(()),
        }
    }

    fn handle_response(
        &mut self,
        context: &mut RankContext<'_, '_>,
        PendingCall { step, state }: PendingCall,
        response: Response,
    ) -> Result<(), String> {
        let (Step { call, timeout, .. }, history) = (&context.script[step], &mut *context.history);
        match (call, state, response) {
            (_, CallState::Collective(id, Some(signature)), Response::Collective(result)) => {
                self.handle_result(context, id, &signature.members, signature.kind.group(), &result)
            }
            (_, CallState::Collective(id, None), Response::ConstructedByName(members, result)) => {
                self.handle_result(context, id, &members, None, &result)
            }
            (
                Call::Fence { .. } | Call::Construct { .. } | Call::Bootstrap { .. },
                CallState::Collective(id, _),
                Response::Status(Status::ERR_NOT_FOUND),
            ) => history.check_rejection(id, self.id),
            (_, CallState::Collective(_, None), Response::Status(status)) => {
                let is_allowed = status == Status::GROUP_CONSTRUCT_ABORT
                    || status == Status::ERR_TIMEOUT && timeout.is_some();
                require!(is_allowed, "the construct of step {step} ended with {status}");
                Ok(())
            }
            (&Call::Get { owner, key }, CallState::Get { must_find }, Response::Status(_)) => {
                if history.read_value(context.store, self.id, owner, key)? == 0 && must_find {
                    history.record_failed_get(self.id, owner, key);
                }
                Ok(())
            }
            (&Call::Publish { key }, _, Response::Service(result)) => {
                history.check_publish(self.id, key, result.err().unwrap_or(Status::SUCCESS))
            }
            (
                &Call::Lookup { key, .. },
                CallState::Lookup { durable_publisher },
                Response::Service(result),
            ) => history.check_lookup(self.id, key, parse_lookup(*result)?, durable_publisher),
            (Call::Unpublish { .. }, _, Response::Service(_)) => Ok(()),
            (Call::QueryStatus | Call::RegisterCleanup, _, Response::Service(result))
                if result.is_ok() =>
            {
                Ok(())
            }
            (_, _, response) => Err(format!("{:?} got {response:?} in step {step}", self.id)),
        }
    }
}

/// Returns the step and the publisher of the value that a lookup has found.
fn parse_lookup(result: ServiceResult) -> Result<Option<(usize, ProcId)>, String> {
    match &result {
        Ok(ServiceResponse::Found(values))
            if let [found] = &values[..]
                && let Value::Size(step) = found.value =>
        {
            Ok(Some((step, parse_proc(&found.publisher))))
        }
        Err(Status::ERR_NOT_FOUND | Status::ERR_TIMEOUT | Status::ERR_LOST_CONNECTION) => Ok(None),
        other => Err(format!("a lookup ended with {other:?}")),
    }
}

fn single(id: ProcId) -> Members {
    [id].into_iter().collect()
}
