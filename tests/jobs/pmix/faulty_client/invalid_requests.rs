//! Requests that decode correctly but that the client library never sends.

use std::{env, sync::Arc, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use wireup_protocol::{
    client::{
        ClientRequest, DmodexRequest, DmodexWait, Event, GroupLeave, LeaderProposal, RequestId,
    },
    collective::{Annotation, CollectiveKind, ContextId, Contribution, Signature},
    service::{
        DirectoryRequest, GroupStatus, HostRequest, Persistence, ServiceRequest, StatusQuery,
    },
};
use wireup_types::{
    JobId, Members, Proc, ProcId, Range, Rank, Scope, Status, Value,
    limits::{CALL_BYTES, VALUE_BYTES},
};

use crate::raw_client::{RawClient, make_members, make_proc_id};

pub fn run_scenario(name: &str, index: usize) {
    let mut client = RawClient::connect();
    if name == "random" {
        return send_random_requests(&mut client, index as u64);
    }
    client.write(&encode_invalid_requests(client.id).swap_remove(index));
    assert!(!client.is_connected(), "the agent accepted invalid request {index}");
}

/// Returns one framed invalid request for each faulty rank.
fn encode_invalid_requests(own_id: ProcId) -> Vec<Vec<u8>> {
    let (request_id, other_proc, long_name) = (RequestId(1), make_proc_id(0), "x".repeat(70_000));
    let (only_self, oversized_set): (Members, Members) =
        ([own_id].into_iter().collect(), [(JobId(0), 0..u32::MAX)].into_iter().collect());
    let unknown_proc = ProcId { job: JobId(u32::MAX), rank: Rank(0) };
    let fence = |members: &Members, annotations| {
        let (kind, members) =
            (CollectiveKind::Fence { group: None, count: Some(0) }, members.clone());
        let contribution = Contribution { annotations, ..Contribution::default() };
        ClientRequest::Collective(request_id, Arc::new(Signature { kind, members }), contribution)
    };
    let leave = |member, members| {
        let (group, name) = (ContextId(2), "group".into());
        ClientRequest::Leave(GroupLeave { member, group, name, members, fence_in_flight: false })
    };
    let dmodex = |owner, key| {
        ClientRequest::Dmodex(
            request_id,
            DmodexRequest { owner, key, wait: DmodexWait::WhileExpected },
        )
    };
    let service = |service| ClientRequest::Service(request_id, Box::new(service));
    let proposal = LeaderProposal { leader_count: 1, added: oversized_set.clone() };
    let requests = [
        fence(&oversized_set, vec![]),
        fence(&[own_id, unknown_proc].into_iter().collect(), vec![]),
        fence(&make_members(&[0]), vec![]),
        fence(&only_self, vec![Annotation::Lost(other_proc)]),
        fence(&only_self, vec![Annotation::Left(other_proc)]),
        fence(&only_self, vec![Annotation::Added(unknown_proc)]),
        fence(
            &only_self,
            vec![Annotation::GroupInfo(other_proc, "round 0".into(), vec![1].into())],
        ),
        leave(other_proc, make_members(&[0, 1])),
        leave(own_id, make_members(&[0])),
        dmodex(unknown_proc, None),
        dmodex(ProcId { rank: Rank::WILDCARD, ..other_proc }, None),
        dmodex(other_proc, Some(long_name.clone())),
        ClientRequest::Commit(vec![(Scope::Global, long_name.clone(), vec![1].into())]),
        ClientRequest::ConstructByName(request_id, long_name.into(), None, Contribution::default()),
        ClientRequest::ConstructByName(
            request_id,
            "group".into(),
            Some(proposal),
            Contribution::default(),
        ),
        ClientRequest::Notify(Some(oversized_set.clone()), make_event(Vec::new())),
        ClientRequest::Abort(oversized_set.clone(), 1, String::new()),
        service(ServiceRequest::Status(StatusQuery {
            processes: oversized_set.clone(),
            ..StatusQuery::default()
        })),
        service(ServiceRequest::Host(HostRequest::Signal(oversized_set, 0))),
    ];
    let framed = requests.map(|request| {
        let mut bytes = Vec::new();
        wireup_protocol::frame::encode(&request, &mut bytes);
        bytes
    });
    // Truncated frames: a commit that exceeds the maximum size, a commit of 2^28 - 1 values, and an
    // oversized event.
    let truncated = [
        (2 * VALUE_BYTES, &[0, 1][..]),
        (VALUE_BYTES, &[0, 0xff, 0xff, 0xff, 0x7f]),
        (CALL_BYTES.max + 1, &[5]),
    ];
    let truncated =
        truncated.map(|(len, prefix)| [&(len as u32).to_le_bytes(), prefix, &[0; 32]].concat());
    framed.into_iter().chain(truncated).collect()
}

pub fn make_event(bytes: Vec<u8>) -> Event {
    let info = vec![wireup_types::Info::new("bytes", bytes)];
    Event { code: Status(-9999), source: Proc::new("faulty_client", Rank(0)), info }
}

/// Sends requests that refer only to existing ranks, in random order and with extreme numbers. The
/// sets of names and numbers are small, so that they collide with those of the other faulty ranks.
/// `$SEED` selects the random sequence.
fn send_random_requests(client: &mut RawClient, index: u64) {
    let seed = env::var("SEED").map_or(1, |seed| seed.parse::<u64>().unwrap());
    let mut generator =
        RequestGenerator { random: StdRng::seed_from_u64(seed << 8 | index), own_id: client.id };
    for round in 0..3000 {
        assert!(client.send(&generator.random_request()));
        if round % 100 == 0 {
            assert!(client.is_connected());
        }
        if round % 1000 == 500 {
            client.send(&ClientRequest::Quiesce(RequestId(0)));
            client.send(&ClientRequest::Finalize(
                Default::default(),
                vec![ContextId(generator.random_number())],
            ));
            *client = RawClient::connect();
        }
    }
    assert!(client.is_connected());
    client.finalize();
}

struct RequestGenerator {
    random: StdRng,
    own_id: ProcId,
}

impl RequestGenerator {
    /// The number of ranks in the job.
    const RANK_COUNT: u32 = 6;

    fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }

    fn random_bool(&mut self) -> bool {
        self.random.random()
    }

    fn random_number(&mut self) -> u64 {
        self.choose(&[0, 1, 2, u64::MAX])
    }

    fn random_name(&mut self) -> &'static str {
        self.choose(&["", "a", "job"])
    }

    fn random_proc(&mut self) -> ProcId {
        make_proc_id(self.random.random_range(0..Self::RANK_COUNT))
    }

    fn random_members(&mut self) -> Members {
        let probability = |rank| if rank < crate::CORRECT_RANK_COUNT { 0.05 } else { 0.6 };
        (0..Self::RANK_COUNT)
            .filter(|&rank| self.random.random_bool(probability(rank)))
            .map(make_proc_id)
            .collect()
    }

    fn random_members_with_self(&mut self) -> Members {
        self.random_members().iter().chain([self.own_id]).collect()
    }

    fn random_timeout(&mut self) -> Option<Duration> {
        self.choose(&[
            None,
            Some(Duration::ZERO),
            Some(Duration::from_millis(3)),
            Some(Duration::MAX),
        ])
    }

    fn random_contribution(&mut self) -> Contribution {
        let (unknown_proc, bytes) =
            (ProcId { job: JobId(9), rank: Rank::WILDCARD }, vec![0xff; 9].into());
        let mut annotations = vec![
            Annotation::Left(self.own_id),
            Annotation::Leader(self.own_id),
            Annotation::Added(self.random_proc()),
            Annotation::MemberOrder(vec![unknown_proc, self.random_proc()]),
            Annotation::GroupInfo(self.own_id, self.random_name().into(), bytes),
            Annotation::AllowPartial,
            Annotation::FenceInFlight,
            Annotation::LimitExceeded,
        ];
        annotations.retain(|_| self.random.random_bool(0.2));
        Contribution { collect: self.random_bool(), timeout: self.random_timeout(), annotations }
    }

    fn random_signature(&mut self, kind: CollectiveKind) -> Arc<Signature> {
        Arc::new(Signature { kind, members: self.random_members_with_self() })
    }

    fn random_request(&mut self) -> ClientRequest {
        let (request_id, number, group) =
            (RequestId(0), self.random_number(), ContextId(self.random_number()));
        let (name, key): (Arc<str>, String) =
            (self.random_name().into(), self.random_name().into());
        let range = self.choose(&[Range::Undefined, Range::Custom, Range::Local, Range::ProcLocal]);
        let service = |service| ClientRequest::Service(request_id, Box::new(service));
        let directory_request = |request| service(ServiceRequest::Directory(request));
        let kind = match self.random.random_range(0..18) {
            0 => CollectiveKind::Fence {
                group: self.random_bool().then_some(group),
                count: Some(number),
            },
            1 => CollectiveKind::Construct { name, attempt: number },
            2 => CollectiveKind::Bootstrap { name, origin: number.into() },
            3 => CollectiveKind::Destruct { name, group, attempt: number },
            4 => CollectiveKind::Connection { open: self.random_bool(), count: Some(number) },
            5 | 6 => {
                let kind =
                    CollectiveKind::Invite { name, leader: self.random_proc(), serial: number };
                return ClientRequest::Invitation(
                    self.random_signature(kind),
                    self.random_contribution(),
                );
            }
            7 => {
                let proposal = self.random_bool().then(|| LeaderProposal {
                    leader_count: number as usize,
                    added: self.random_members(),
                });
                return ClientRequest::ConstructByName(
                    request_id,
                    name,
                    proposal,
                    self.random_contribution(),
                );
            }
            8 => {
                let scope =
                    self.choose(&[Scope::Local, Scope::Remote, Scope::Global, Scope::Internal]);
                let value = vec![self.random_number() as u8; self.choose(&[0, 1, 70_000])];
                return ClientRequest::Commit(vec![(scope, key, value.into())]);
            }
            9 => {
                let (owner, key) = (self.random_proc(), self.random_bool().then_some(key));
                return ClientRequest::Dmodex(
                    request_id,
                    DmodexRequest {
                        owner,
                        key,
                        wait: self
                            .random_timeout()
                            .map_or(DmodexWait::WhileExpected, DmodexWait::Timeout),
                    },
                );
            }
            10 => {
                let (member, members, fence_in_flight) =
                    (self.own_id, self.random_members_with_self(), self.random_bool());
                return ClientRequest::Leave(GroupLeave {
                    member,
                    group,
                    name,
                    members,
                    fence_in_flight,
                });
            }
            11 => {
                return ClientRequest::Notify(
                    self.random_bool().then(|| self.random_members()),
                    make_event(Vec::new()),
                );
            }
            12 => {
                let group_status =
                    GroupStatus { context_id: group, name, members: self.random_members() };
                return ClientRequest::GroupList(
                    self.random.random_range(0..99),
                    vec![group_status],
                );
            }
            13 => {
                let persistence = self.choose(&[Persistence::FirstRead, Persistence::Process]);
                let data = vec![(key, Value::Undef); self.choose(&[0, 1, 1, 2])];
                return directory_request(DirectoryRequest::Publish(range, persistence, data));
            }
            14 => {
                let (keys, timeout) = (vec![key; self.choose(&[0, 1, 2])], self.random_timeout());
                return directory_request(DirectoryRequest::Lookup {
                    range,
                    keys,
                    wait_for: number as usize,
                    timeout,
                });
            }
            15 => {
                return directory_request(DirectoryRequest::Unpublish(
                    range,
                    vec![key; self.choose(&[0, 1, 2])],
                ));
            }
            16 => {
                let (processes, groups) = (self.random_members(), self.random.random_bool(0.1));
                return service(ServiceRequest::Status(StatusQuery {
                    processes,
                    groups,
                    collectives: false,
                }));
            }
            _ if self.random_bool() => {
                return service(ServiceRequest::ValidateCredential(key.into()));
            }
            _ => {
                return service(ServiceRequest::RegisterCleanup(self.random_members(), Vec::new()));
            }
        };
        ClientRequest::Collective(
            request_id,
            self.random_signature(kind),
            self.random_contribution(),
        )
    }
}
