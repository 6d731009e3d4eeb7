//! Limits that a real job takes too long to reach.

use std::time::{Duration, Instant};

use crate::store::Selection;
use wireup_protocol::{
    client::{AgentMessage, ClientRequest, DmodexRequest, DmodexWait, RequestId, Response},
    frame,
    host::{AgentCommand, AgentConfig, AgentEvent, Algorithm, ProcExit},
    service::{DirectoryRequest, Persistence, ServiceRequest},
    spawn::format_preput_key,
    store::{self, Block, Entry, StoreKey},
};
use wireup_shm::Arena;
use wireup_types::{
    Encoded, JobId, JobSpec, LinkSettings, NodeId, ProcId, Range, Rank, Scope, Secret, Status,
    keys,
    limits::{CLEANUP_BYTES, ENDED_NAMESPACE_BYTES, ENDED_NAMESPACES, GETS, STORED_BYTES},
};

use super::Agent;
use crate::{
    interface::{ClientId, Environment, Input, Output},
    quota::Resource,
};

const CLIENT: ClientId = ClientId(0);

fn make_id(rank: u32) -> ProcId {
    ProcId { job: JobId(0), rank: Rank(rank) }
}

/// A node with two ranks, of which the first is connected.
struct Fixture {
    agent: Agent,
    now: Instant,
}

impl Fixture {
    fn new() -> Self {
        let config = AgentConfig {
            node: NodeId(0),
            hostnames: vec!["n0".into()],
            links: LinkSettings::loopback(Secret::from([0; 32])),
            algorithm: Algorithm::Auto,
            keep_going: true,
            skip_default_handlers: false,
            under_resource_manager: false,
            host_issues_credentials: false,
            node_timeout: Duration::from_secs(10),
            loss_timeout: Duration::from_secs(10),
            processes_on_machine: 3,
            log_filter: None,
        };
        let arena = Arena::create("test").unwrap();
        let environment = Environment { arena, page_size: 64 << 10, uid: 0, gid: 0 };
        #[expect(clippy::disallowed_methods, reason = "an Instant has no other constructor")]
        let now = Instant::now();
        let mut fixture = Self { agent: Agent::new(&config, environment, true, now).unwrap(), now };
        fixture.run(Input::HostCommand(AgentCommand::RegisterJob(JobSpec {
            id: JobId(0),
            namespace: "job".into(),
            proc_map: [NodeId(0); 2].into_iter().collect(),
            app_starts: vec![Rank(0)],
            info: Vec::new(),
        })));
        fixture.agent.connect_client(CLIENT, 1);
        fixture
    }

    fn run(&mut self, input: Input) -> Vec<Output> {
        self.agent.handle_input(self.now, input);
        let outputs: Vec<_> = std::iter::from_fn(|| self.agent.poll_output()).collect();
        if outputs.iter().any(|output| matches!(output, Output::CollectPins)) {
            self.agent.handle_input(self.now, Input::PinsCollected(Vec::new()));
        }
        outputs
    }

    fn send(&mut self, request: ClientRequest) -> Vec<Output> {
        let size_bytes = frame::encoded_len(&request);
        self.run(Input::ClientRequest(CLIENT, request, size_bytes))
    }

    fn call(&mut self, request: ClientRequest) -> Response {
        let find_response = |output| match output {
            Output::Respond(CLIENT, AgentMessage::Response(_, response)) => Some(response),
            _ => None,
        };
        self.send(request).into_iter().find_map(find_response).expect("there is no response")
    }

    fn commit(&mut self, key: &str, value: &'static [u8]) -> Vec<Output> {
        self.send(ClientRequest::Commit(vec![(Scope::Global, key.into(), value.into())]))
    }

    /// Acts as if the rank had already used `amount` of `resource`.
    fn consume(&mut self, resource: Resource, amount: usize) {
        self.agent.context.clients[CLIENT].quota.add(resource, amount).unwrap();
    }

    fn is_terminated(&self) -> bool {
        self.agent.context.clients[CLIENT].is_terminated()
    }
}

#[test]
fn commit_disconnects_a_rank_whose_current_values_exceed_the_limit() {
    let mut fixture = Fixture::new();
    let put = Entry { key: StoreKey::new(make_id(0), "key"), version: 1, value: Encoded(b"1") };
    fixture.consume(Resource::StoredBytes, STORED_BYTES.max - put.size());
    for value in [b"1", b"2", b"2", b"3"] {
        fixture.commit("key", value);
    }
    assert!(!fixture.is_terminated());
    let outputs = fixture.commit("new", b"4");
    assert!(fixture.is_terminated());
    assert_eq!(fixture.agent.logs.get(CLIENT).last_version(), 3);
    let expected = format!("disconnected rank 0: it has exceeded {STORED_BYTES}");
    assert!(
        matches!(&outputs[0], Output::SendToHost(AgentEvent::Notice(text)) if *text == expected)
    );
}

#[test]
fn cleanup_releases_the_quota_of_removed_paths() {
    let mut fixture = Fixture::new();
    let register = |fixture: &mut Fixture, target| {
        let request =
            ServiceRequest::RegisterCleanup([make_id(target)].into_iter().collect(), Vec::new());
        match fixture.call(ClientRequest::Service(RequestId(0), Box::new(request))) {
            Response::Service(result) => result.map(drop),
            other => panic!("{other:?}"),
        }
    };
    // This leaves enough for one request, and not for two.
    fixture.consume(Resource::CleanupBytes, CLEANUP_BYTES.max - 200);
    assert_eq!(register(&mut fixture, 1), Ok(()));
    assert_eq!(register(&mut fixture, 0), Err(Status::ERR_OUT_OF_RESOURCE));
    fixture.run(Input::HostCommand(AgentCommand::ProcExited(make_id(1), ProcExit::Code(0))));
    assert_eq!(register(&mut fixture, 0), Ok(()));
}

#[test]
fn topology_request_is_refused_at_the_limit_of_gets() {
    let mut fixture = Fixture::new();
    fixture.consume(Resource::Gets, GETS.max);
    let response = fixture.call(ClientRequest::Topology(RequestId(0)));
    assert!(matches!(response, Response::Status(Status::ERR_OUT_OF_RESOURCE)));
    assert!(!fixture.is_terminated());
}

#[test]
fn select_from_includes_replacements_when_the_block_is_full() {
    let mut fixture = Fixture::new();
    for (key, value) in [("old", b"1"), ("new", b"2"), ("old", b"3"), ("old", b"4")] {
        fixture.commit(key, value);
    }
    let (Agent { logs, store, .. }, mut selection) = (&fixture.agent, Selection::default());
    assert_eq!(logs.get(CLIENT).select_from(1, &mut 0, &mut selection), 1);
    let block = selection.encode(store, NodeId(0));
    let entry = Entry::parse(&block[Block::compute_size(1, 0)..]).unwrap();
    assert_eq!((entry.key.name, entry.value.0), (&b"old"[..], &b"4"[..]));
    assert_eq!(Block::compute_size(1, entry.size()), block.len());
}

#[test]
fn commit_keeps_the_latest_value_of_each_scope_in_constant_memory() {
    const SCOPES: [Scope; 3] = [Scope::Local, Scope::Remote, Scope::Global];
    let (mut fixture, key) = (Fixture::new(), StoreKey::new(make_id(0), "key"));
    let (initial_bytes, mut local, mut exported) = (fixture.agent.store.used_bytes(), None, None);
    // The digits of the numbers give every sequence of four puts, in three scopes with two values.
    for digit in (0..6usize.pow(4)).flat_map(|number| [1, 6, 36, 216].map(|unit| number / unit % 6))
    {
        let (scope, value) = (SCOPES[digit % 3], vec![(digit / 3) as u8; 100]);
        fixture.send(ClientRequest::Commit(vec![(scope, "key".into(), value.clone().into())]));
        local = if scope == Scope::Remote { local } else { Some(value.clone()) };
        exported = if scope == Scope::Local { exported } else { Some(value) };
        let Agent { logs, store, .. } = &fixture.agent;
        assert_eq!(store::find(store.reader(), &key).map(|value| value.0), local.as_deref());
        let entry = logs.get(CLIENT).find_exported(store, key.owner, "key");
        assert_eq!(entry.map(|entry| entry.value.0), exported.as_deref());
        assert!(store.used_bytes() < initial_bytes + 500);
    }
    fixture.consume(Resource::StoredBytes, STORED_BYTES.max - 500);
}

/// Runs a namespace whose only rank commits `value` under "key". Its host registers the key "host".
fn run_child_namespace(fixture: &mut Fixture, job: u32, value: &bytes::Bytes) {
    fixture.run(Input::HostCommand(AgentCommand::RegisterJob(JobSpec {
        id: JobId(job),
        namespace: format!("child {job}"),
        proc_map: [NodeId(0)].into_iter().collect(),
        app_starts: vec![Rank(0)],
        info: vec![
            (Rank(0), "host".into(), true.into()),
            (Rank::WILDCARD, keys::UNIV_SIZE.into(), 9u32.into()),
        ],
    })));
    let client = fixture.agent.find_client_by_id(make_child_key(job, "").owner).unwrap();
    fixture.agent.connect_client(client, 1);
    let request = ClientRequest::Commit(vec![(Scope::Global, "key".into(), value.clone())]);
    fixture.run(Input::ClientRequest(client, request, value.len()));
    fixture.run(Input::HostCommand(AgentCommand::JobEnded(JobId(job), Status::SUCCESS, None)));
}

fn make_child_key(job: u32, name: &str) -> StoreKey<'_> {
    StoreKey::new(ProcId { job: JobId(job), rank: Rank(0) }, name)
}

#[test]
fn job_end_drops_the_oldest_values_of_ended_namespaces_beyond_the_size_limit() {
    let (mut fixture, value) = (Fixture::new(), vec![1; ENDED_NAMESPACE_BYTES / 8].into());
    fixture.commit("key", b"1");
    for job in 1..=30 {
        run_child_namespace(&mut fixture, job, &value);
        let (store, mut kept_jobs) =
            (&fixture.agent.store, (job.saturating_sub(6)..=job).chain([0]));
        assert!(store.used_bytes() < 2 * ENDED_NAMESPACE_BYTES);
        assert!(kept_jobs.all(|job| store.contains(&make_child_key(job, "key"))));
    }
    assert!(!fixture.agent.store.contains(&make_child_key(1, "key")));
}

#[test]
fn job_end_drops_all_records_of_a_namespace_beyond_the_count_limit() {
    let (mut fixture, value) = (Fixture::new(), vec![1; 2_000].into());
    for job in 1..=2_000 {
        run_child_namespace(&mut fixture, job, &value);
        let Agent { store, context, .. } = &fixture.agent;
        let oldest_kept = job.saturating_sub(ENDED_NAMESPACES as u32) + 1;
        assert!(
            ["key", "host"].iter().all(|name| store.contains(&make_child_key(oldest_kept, name)))
        );
        assert!(store.used_bytes() < 400 << 10, "{} bytes", store.used_bytes());
        assert!(context.jobs.known().iter().count() < 2 * ENDED_NAMESPACES);
        assert!(context.clients.iter().count() < 2 * ENDED_NAMESPACES);
    }
    let wildcard = ProcId { job: JobId(1), rank: Rank::WILDCARD };
    for key in [
        make_child_key(1, "key"),
        StoreKey::new(wildcard, keys::UNIV_SIZE),
        StoreKey::for_job_info(JobId(1)),
        StoreKey::for_job_id("child 1"),
    ] {
        assert!(!fixture.agent.store.contains(&key), "{key:?}");
    }
}

#[test]
fn get_of_an_expired_namespace_returns_not_found() {
    let mut fixture = Fixture::new();
    (1..=200).for_each(|job| run_child_namespace(&mut fixture, job, &bytes::Bytes::new()));
    let (owner, key) = (make_child_key(1, "").owner, Some("key".into()));
    let request = DmodexRequest { owner, key, wait: DmodexWait::Unlimited };
    let response = fixture.call(ClientRequest::Dmodex(RequestId(0), request));
    assert!(matches!(response, Response::Status(Status::ERR_NOT_FOUND)));
    assert!(!fixture.is_terminated());
}

#[test]
fn export_modex_of_an_expired_namespace_returns_no_values() {
    let mut fixture = Fixture::new();
    (1..=200).for_each(|job| run_child_namespace(&mut fixture, job, &b"value"[..].into()));
    let id = make_child_key(1, "").owner;
    let outputs = fixture.run(Input::HostCommand(AgentCommand::ExportModex(id)));
    let [Output::SendToHost(AgentEvent::ModexExported(owner, values))] = &outputs[..] else {
        panic!("{outputs:?}");
    };
    assert_eq!((*owner, values.len()), (id, 0));
}

#[test]
fn expiry_removes_the_preput_pairs_of_a_pmi_spawn() {
    let mut fixture = Fixture::new();
    let publish = |fixture: &mut Fixture| {
        let values = vec![(format_preput_key("child 1"), true.into())];
        let request = DirectoryRequest::Publish(Range::Session, Persistence::Session, values);
        let request = Box::new(ServiceRequest::Directory(request));
        let response = fixture.call(ClientRequest::Service(RequestId(0), request));
        matches!(response, Response::Service(result) if result.is_ok())
    };
    assert!(publish(&mut fixture));
    run_child_namespace(&mut fixture, 1, &bytes::Bytes::new());
    assert!(!publish(&mut fixture));
    (2..=200).for_each(|job| run_child_namespace(&mut fixture, job, &bytes::Bytes::new()));
    assert_eq!(fixture.agent.directory_replica.list_publisher_jobs().count(), 0);
    assert!(publish(&mut fixture));
}
