//! Executes the commands of one rank.

use wireup_agent_core::Agent;
use wireup_protocol::spawn::SpawnRequest;
use wireup_protocol::{
    client::{AgentMessage, ClientInit, ClientRequest, RequestId, Response},
    collective::{Contribution, Signature},
    sequence_numbers::SequenceTable,
    service::{DirectoryRequest, HostRequest, Persistence, ServiceRequest, ServiceResponse},
};
use wireup_types::{
    Info, JobInfo, MAX_KEY_LEN, Members, Proc, ProcId, Range, Scope, Status, Value, keys,
};

use crate::{
    cleanup::build_cleanup_request,
    decoder::Decoder,
    error::{CommandResult, MAX_REQUEST_BYTES, SessionError},
    node::{NodeState, find_host_value},
    reply::{MAX_VALUE_BYTES, Reply},
    request::Request,
    spawn::{self, SpawnBuilder},
};

const MAPPING_KEY: &str = "PMI_process_mapping";
/// The ID of the requests whose responses are ignored.
const UNAWAITED_ID: RequestId = RequestId(0);
/// The ID of all other requests. A session has only one of those in flight.
const AWAITED_ID: RequestId = RequestId(1);

/// The protocol state of one rank's socket.
///
/// Call [`step`](Self::step), and act on its result, until the session needs input or is waiting.
/// Only then send the rank the output, because a reply may confirm a request of the same step.
/// Commands are executed in order, one at a time.
#[derive(Debug)]
pub struct Session {
    decoder: Decoder,
    executor: Executor,
}

/// What the caller of [`Session::step`] must do next.
#[derive(Debug)]
pub enum Step {
    /// [Feed](Session::feed) the session more bytes.
    NeedsInput,
    /// Step again after [`Session::handle_message`], or once the rank is among
    /// [`NodeState::take_attribute_waiters`].
    Waiting,
    /// Step again.
    Continue,
    /// Connect the rank to the agent, and call [`Session::handle_init`].
    Connect,
    /// Pass the request to the agent.
    Send(ClientRequest),
    /// Pass the request to the agent, and step the sessions that wait for a node attribute.
    PutNodeAttribute(ClientRequest),
}

#[derive(Debug)]
struct Executor {
    id: ProcId,
    /// Present between `init` and `finalize`.
    sequence_numbers: Option<SequenceTable>,
    /// The command that has started and has no reply yet.
    pending: Option<(Reply, Continuation)>,
    response: Option<Response>,
    /// Requests that no command has caused.
    unsent_requests: Vec<ClientRequest>,
    spawn: SpawnBuilder,
}

/// What a command still has to do.
#[derive(Debug)]
enum Continuation {
    Barrier,
    /// Reports the status of a service request.
    Status,
    Lookup,
    /// Publishes these preput pairs for the new namespace.
    Spawn(Vec<Info>),
    /// Reports this namespace, once its preput pairs are published.
    Spawned(String),
    /// Reads this key from the parent's preput pairs.
    Preput(String),
    /// Waits for the node attribute with this store key.
    NodeAttribute(String),
}

/// What a step reads and writes outside its session.
struct Context<'a> {
    agent: &'a Agent,
    job: &'a JobInfo,
    node: &'a mut NodeState,
    output: &'a mut Vec<u8>,
}

impl Session {
    /// Creates the session of the local rank `id`.
    pub fn new(id: ProcId) -> Self {
        let (decoder, sequence_numbers, pending, response, unsent_requests, spawn) =
            Default::default();
        let executor = Executor { id, sequence_numbers, pending, response, unsent_requests, spawn };
        Self { decoder, executor }
    }

    /// Whether the rank is between `init` and `finalize`.
    pub fn is_initialized(&self) -> bool {
        self.executor.sequence_numbers.is_some()
    }

    /// Adds bytes that the rank has written.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.decoder.feed(bytes);
    }

    /// Completes [`Step::Connect`].
    pub fn handle_init(&mut self, agent: &Agent, init: ClientInit) {
        let executor = &mut self.executor;
        executor.sequence_numbers = Some(init.sequence_numbers);
        let cleanup =
            agent.get_job(init.id.job).and_then(|job| build_cleanup_request(job, init.id));
        let to_request = |cleanup| ClientRequest::Service(UNAWAITED_ID, Box::new(cleanup));
        executor.unsent_requests.extend(cleanup.map(to_request));
    }

    /// Accepts a message from the agent. PMI has no events or groups, so most are dropped.
    pub fn handle_message(&mut self, message: AgentMessage) {
        match message {
            AgentMessage::Response(AWAITED_ID, response) => self.executor.response = Some(response),
            AgentMessage::QueryGroups(id) => {
                self.executor.unsent_requests.push(ClientRequest::GroupList(id, Vec::new()));
            }
            _ => {}
        }
    }

    /// Executes at most one command, and appends its reply to `output`.
    pub fn step(
        &mut self,
        agent: &Agent,
        node: &mut NodeState,
        output: &mut Vec<u8>,
    ) -> Result<Step, SessionError> {
        let executor = &mut self.executor;
        let job = agent.get_job(executor.id.job).expect("a local rank's namespace is registered");
        let context = &mut Context { agent, job, node, output };
        if let Some(request) = executor.unsent_requests.pop() {
            Ok(Step::Send(request))
        } else if let Some((reply, continuation)) = executor.pending.take() {
            executor.resume(context, reply, continuation)
        } else if let Some(request) = self.decoder.pop()? {
            executor.execute(context, &request)
        } else {
            Ok(Step::NeedsInput)
        }
    }
}

impl Executor {
    fn execute(
        &mut self,
        context: &mut Context<'_>,
        request: &Request<'_>,
    ) -> Result<Step, SessionError> {
        let command = request.command();
        // The name goes into a message, and a request can have megabytes.
        let get_name = || command[..command.floor_char_boundary(64)].to_owned();
        if self.sequence_numbers.is_none() && !matches!(command, "init" | "finalize") {
            return Err(SessionError::NotInitialized(get_name()));
        }
        if command == "abort" {
            return Ok(self.abort(context, request));
        }
        if self.spawn.size_bytes + request.size_bytes > MAX_REQUEST_BYTES {
            return Err(SessionError::RequestTooLong);
        }
        let reply = Reply::for_request(request);
        let reply = reply.ok_or_else(|| SessionError::UnknownCommand(get_name()))?;
        match self.start_command(context, request, &reply) {
            Ok((step, continuation)) => {
                self.pending = continuation.map(|continuation| (reply, continuation));
                Ok(step)
            }
            Err(status) => {
                reply.write_error(context.output, status);
                Ok(Step::Continue)
            }
        }
    }

    /// Writes the reply, unless it returns a continuation or an error.
    fn start_command(
        &mut self,
        context: &mut Context<'_>,
        request: &Request<'_>,
        reply: &Reply,
    ) -> CommandResult<(Step, Option<Continuation>)> {
        let name_key = if reply.is_pmi_2() { "name" } else { "service" };
        let get_name = || validate_key(request.get_required(name_key)?).map(str::to_owned);
        let (service, continuation) = match request.command() {
            "init" => return Ok((self.initialize(context, request), None)),
            "finalize" => {
                reply.write_pairs(context.output, &[]);
                let finalize = |table| ClientRequest::Finalize(table, Vec::new());
                let request = self.sequence_numbers.take().map(finalize);
                return Ok((request.map_or(Step::Continue, Step::Send), None));
            }
            "put" | "kvs-put" => {
                let commit =
                    self.put(context, Scope::Global, request.get_required("key")?, request)?;
                reply.write_pairs(context.output, &[]);
                return Ok((Step::Send(commit), None));
            }
            "info-putnodeattr" => {
                let commit =
                    self.put(context, Scope::Local, &get_attribute_key(request)?, request)?;
                reply.write_pairs(context.output, &[]);
                return Ok((Step::PutNodeAttribute(commit), None));
            }
            "info-getnodeattr" => {
                let key = get_attribute_key(request)?;
                if request.get("wait") == Some("TRUE") {
                    return Ok((Step::Continue, Some(Continuation::NodeAttribute(key))));
                }
                let value = context.node.find_value(context.agent, self.id.job, &key);
                reply.write_value(context.output, value);
                return Ok((Step::Continue, None));
            }
            "barrier_in" | "kvs-fence" => {
                let table = self.sequence_numbers.as_mut().ok_or(Status::ERR_INIT)?;
                let signature = table
                    .add_number(Signature::for_fence(get_members(context.job, self.id)))
                    .into();
                let contribution = Contribution { collect: true, ..Contribution::default() };
                let fence = ClientRequest::Collective(AWAITED_ID, signature, contribution);
                return Ok((Step::Send(fence), Some(Continuation::Barrier)));
            }
            "get" | "kvs-get" => match self.get(context, request, reply)? {
                Some(preput) => (build_preput_lookup(context.job), preput),
                None => return Ok((Step::Continue, None)),
            },
            "spawn" => match self.spawn(context, request)? {
                Some(spawn) => spawn,
                None => return Ok((Step::Continue, None)),
            },
            "publish_name" | "name-publish" => {
                let values = vec![(get_name()?, request.get_required("port")?.into())];
                let publish =
                    DirectoryRequest::Publish(Range::Session, Persistence::Namespace, values);
                (ServiceRequest::Directory(publish), Continuation::Status)
            }
            "lookup_name" | "name-lookup" => {
                let (range, keys) = (Range::Session, vec![get_name()?]);
                let lookup = DirectoryRequest::Lookup { range, keys, wait_for: 0, timeout: None };
                (ServiceRequest::Directory(lookup), Continuation::Lookup)
            }
            "unpublish_name" | "name-unpublish" => {
                let unpublish = DirectoryRequest::Unpublish(Range::Session, vec![get_name()?]);
                (ServiceRequest::Directory(unpublish), Continuation::Status)
            }
            _ => {
                return self.answer_query(context, request, reply).map(|()| (Step::Continue, None));
            }
        };
        Ok((send_service_request(service), Some(continuation)))
    }

    fn initialize(&self, context: &mut Context<'_>, request: &Request<'_>) -> Step {
        let (version, subversion, return_code) = match request.get("pmi_version") {
            Some("1") => (1, 1, 0),
            Some("2") => (2, 0, 0),
            _ => (2, 0, -1),
        };
        let reply = format!(
            "cmd=response_to_init pmi_version={version} pmi_subversion={subversion} rc={return_code}\n"
        );
        context.output.extend(reply.bytes());
        match return_code == 0 && self.sequence_numbers.is_none() {
            true => Step::Connect,
            false => Step::Continue,
        }
    }

    fn abort(&self, context: &Context<'_>, request: &Request<'_>) -> Step {
        let targets = match request.get("isworld") {
            Some("FALSE") => Members::from_iter([self.id]),
            _ => get_members(context.job, self.id),
        };
        let status = request.get("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1);
        // MPICH prints its `message` itself, whereas Slurm's library only sends its `msg`.
        let message = request.get("msg").unwrap_or_default().to_owned();
        Step::Send(ClientRequest::Abort(targets, status, message))
    }

    fn put(
        &self,
        context: &mut Context<'_>,
        scope: Scope,
        key: &str,
        request: &Request<'_>,
    ) -> CommandResult<ClientRequest> {
        let (key, mut encoded) = (validate_key(key)?, Vec::new());
        Value::from(request.get_required("value")?).encode(&mut encoded);
        context.node.add_owner(self.id, key.as_bytes());
        Ok(ClientRequest::Commit(vec![(scope, key.to_owned(), encoded.into())]))
    }

    /// Returns a continuation instead of writing the reply, if only the parent can have put the key.
    fn get(
        &self,
        context: &mut Context<'_>,
        request: &Request<'_>,
        reply: &Reply,
    ) -> CommandResult<Option<Continuation>> {
        let key = validate_key(request.get_required("key")?)?;
        let job = match request.get("kvsname").or(request.get("jobid")) {
            Some(name) if !name.is_empty() && name != &*context.job.namespace => {
                context.agent.find_job_id(name)
            }
            _ => Some(self.id.job),
        };
        let value = match job {
            _ if key == MAPPING_KEY => context.node.get_process_mapping(self.id.job, context.job),
            Some(job) => match context.node.find_value(context.agent, job, key) {
                Err(Status::ERR_NOT_FOUND) if self.find_parent(context).is_some() => {
                    return Ok(Some(Continuation::Preput(key.to_owned())));
                }
                value => value,
            },
            None => Err(Status::ERR_NOT_FOUND),
        };
        reply.write_value(context.output, value);
        Ok(None)
    }

    /// Returns `None` if further requests belong to this spawn.
    fn spawn(
        &mut self,
        context: &Context<'_>,
        request: &Request<'_>,
    ) -> CommandResult<Option<(ServiceRequest, Continuation)>> {
        let directory = find_host_value(context.agent.store(), self.id, keys::WDIR);
        let directory = directory.as_ref().and_then(Value::as_bytes).unwrap_or(b"/");
        if !self.spawn.add_request(request, directory) {
            return Ok(None);
        }
        let SpawnBuilder { apps, preput, .. } = std::mem::take(&mut self.spawn);
        (!apps.is_empty()).ok_or(Status::ERR_BAD_PARAM)?;
        let spawn = SpawnRequest {
            input_rank: None,
            apps: apps.into_iter().collect::<CommandResult<_>>()?,
            parent: Proc::new(context.job.namespace.clone(), self.id.rank),
            notify: false,
            map_by: None,
            bind_to: None,
        };
        Ok(Some((
            ServiceRequest::Host(HostRequest::Spawn(spawn.into())),
            Continuation::Spawn(preput),
        )))
    }

    /// Replies to a command that only reads the description of the job.
    fn answer_query(
        &self,
        context: &mut Context<'_>,
        request: &Request<'_>,
        reply: &Reply,
    ) -> CommandResult<()> {
        let (job, store) = (context.job, context.agent.store());
        let format_app_number = || {
            let app_count = job.app_starts.partition_point(|&start| start <= self.id.rank);
            app_count.saturating_sub(1).to_string()
        };
        let format_universe_size = || {
            let size = find_host_value(store, self.id, keys::UNIV_SIZE);
            size.and_then(|size| size.as_integer())
                .unwrap_or(job.proc_map.size().into())
                .to_string()
        };
        let parent = self.find_parent(context);
        let mut write = |pairs: &[(&str, &str)]| reply.write_pairs(context.output, pairs);
        match request.command() {
            "get_maxes" => write(&[
                ("kvsname_max", "256"),
                ("keylen_max", "64"),
                ("vallen_max", &MAX_VALUE_BYTES.to_string()),
            ]),
            "get_appnum" => write(&[("appnum", &format_app_number())]),
            "get_universe_size" => write(&[("size", &format_universe_size())]),
            "get_my_kvsname" => write(&[("kvsname", &job.namespace)]),
            "job-getid" => write(&[("jobid", &job.namespace)]),
            "fullinit" => {
                let (rank, size) = (self.id.rank.0.to_string(), job.proc_map.size().to_string());
                let app_number = format_app_number();
                let mut pairs = vec![
                    ("pmi-version", "2"),
                    ("pmi-subversion", "0"),
                    ("rank", &rank),
                    ("size", &size),
                    ("appnum", &app_number),
                    ("debugged", "FALSE"),
                    ("pmiverbose", "FALSE"),
                ];
                pairs.extend(parent.as_ref().map(|parent| ("spawner-jobid", &*parent.namespace)));
                write(&pairs);
            }
            "info-getjobattr" => {
                let universe_size = format_universe_size();
                let value = match request.get_required("key")? {
                    MAPPING_KEY => context.node.get_process_mapping(self.id.job, job),
                    "universeSize" => Ok(&*universe_size),
                    "hasNameServ" => Ok("TRUE"),
                    _ => Err(Status::ERR_NOT_FOUND),
                };
                reply.write_value(context.output, value);
            }
            _ => return Err(Status::ERR_NOT_SUPPORTED),
        }
        Ok(())
    }

    fn find_parent(&self, context: &Context<'_>) -> Option<Proc> {
        find_host_value(context.agent.store(), self.id, keys::PARENT_ID)?.procs().next().cloned()
    }

    /// Continues the pending command, or makes it pending again.
    fn resume(
        &mut self,
        context: &mut Context<'_>,
        reply: Reply,
        continuation: Continuation,
    ) -> Result<Step, SessionError> {
        let Context { agent, node, output, .. } = context;
        let (step, continuation) = match (continuation, self.response.take()) {
            (Continuation::NodeAttribute(key), _) => {
                let value = node.find_value(agent, self.id.job, &key);
                if value != Err(Status::ERR_NOT_FOUND) || !node.add_attribute_waiter(agent, self.id)
                {
                    reply.write_value(output, value);
                    return Ok(Step::Continue);
                }
                (Step::Waiting, Continuation::NodeAttribute(key))
            }
            (continuation, None) => (Step::Waiting, continuation),
            (Continuation::Barrier, Some(response)) => {
                node.handle_barrier();
                match check_barrier(&response) {
                    Err(status) if !reply.is_pmi_2() => {
                        return Err(SessionError::BarrierFailed(status));
                    }
                    result => reply.write_status(output, result),
                }
                return Ok(Step::Continue);
            }
            (continuation, Some(response)) => {
                match handle_service_response(context, &reply, continuation, response) {
                    Ok(Some((request, next))) => (send_service_request(request), next),
                    Ok(None) => return Ok(Step::Continue),
                    Err(status) => {
                        reply.write_error(context.output, status);
                        return Ok(Step::Continue);
                    }
                }
            }
        };
        self.pending = Some((reply, continuation));
        Ok(step)
    }
}

/// Writes the reply, unless it returns a further request or an error.
fn handle_service_response(
    context: &mut Context<'_>,
    reply: &Reply,
    continuation: Continuation,
    response: Response,
) -> CommandResult<Option<(ServiceRequest, Continuation)>> {
    let Response::Service(result) = response else { return Err(Status::ERROR) };
    let output = &mut *context.output;
    match (continuation, (*result)?) {
        (Continuation::Status, _) => reply.write_pairs(output, &[]),
        (Continuation::Lookup, ServiceResponse::Found(found)) => {
            let port = convert_to_string(found.first().map(|published| &published.value))?;
            // Slurm's PMI-2 library reads `value`, and MPICH's reads `port`.
            let pairs = [("port", port), ("value", port), ("found", "TRUE")];
            reply.write_pairs(output, if reply.is_pmi_2() { &pairs } else { &pairs[..1] });
        }
        (Continuation::Preput(key), ServiceResponse::Found(found)) => {
            let mut pairs = found.iter().flat_map(|published| published.value.infos());
            let value = pairs.find(|info| info.key == key).map(|info| &info.value);
            reply.write_value(output, convert_to_string(value));
        }
        (Continuation::Spawn(preput), ServiceResponse::Namespace(namespace)) => {
            let publish = spawn::build_preput_publication(&namespace, preput);
            let next = Continuation::Spawned(namespace);
            return Ok(Some((ServiceRequest::Directory(publish), next)));
        }
        (Continuation::Spawned(namespace), _) if reply.is_pmi_2() => {
            reply.write_pairs(output, &[("jobid", &namespace)]);
        }
        (Continuation::Spawned(_), _) => reply.write_pairs(output, &[]),
        _ => return Err(Status::ERROR),
    }
    Ok(None)
}

fn check_barrier(response: &Response) -> CommandResult<()> {
    match response {
        Response::Collective(result) if !result.late.is_empty() => Err(Status::ERR_TIMEOUT),
        Response::Collective(result) => result.lost.is_empty().ok_or(Status::ERR_LOST_CONNECTION),
        Response::Status(status) => Err(*status),
        _ => Err(Status::ERROR),
    }
}

fn build_preput_lookup(job: &JobInfo) -> ServiceRequest {
    ServiceRequest::Directory(spawn::build_preput_lookup(&job.namespace))
}

fn send_service_request(request: ServiceRequest) -> Step {
    Step::Send(ClientRequest::Service(AWAITED_ID, Box::new(request)))
}

fn get_members(job: &JobInfo, id: ProcId) -> Members {
    Members::from_iter([(id.job, 0..job.proc_map.size())])
}

fn validate_key(key: &str) -> CommandResult<&str> {
    (1..=MAX_KEY_LEN).contains(&key.len()).then_some(key).ok_or(Status::ERR_BAD_PARAM)
}

/// A node attribute is a value of local scope, whose key has a prefix.
fn get_attribute_key(request: &Request<'_>) -> CommandResult<String> {
    Ok(format!("wireup.pmi.node.{}", request.get_required("key")?))
}

/// PMI has only string values: any other type is `ERR_TYPE_MISMATCH`.
fn convert_to_string(value: Option<&Value>) -> CommandResult<&str> {
    value.ok_or(Status::ERR_NOT_FOUND)?.as_str().ok_or(Status::ERR_TYPE_MISMATCH)
}
