//! Well-formed messages, from which mutation starts.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::Serialize;
use wireup_protocol::{
    client::{
        ClientRequest, DmodexRequest, DmodexWait, Event, GroupLeave, LeaderProposal, RequestId,
    },
    collective::{Annotation, CollectiveKind, ContextId, Contribution, Signature},
    frame,
    service::{
        DirectoryRequest, GroupStatus, HostRequest, Persistence, ServiceRequest, StatusQuery,
    },
};
use wireup_types::{Info, JobId, Members, Proc, ProcId, Rank, Scope, Status};

pub fn encode_unframed(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode_unframed(message, &mut bytes);
    bytes
}

pub fn id(rank: u32) -> ProcId {
    ProcId { job: JobId(0), rank: Rank(rank) }
}

pub fn members(ranks: Range<u32>) -> Members {
    [(JobId(0), ranks)].into_iter().collect()
}

pub fn operation(kind: CollectiveKind) -> Arc<Signature> {
    Arc::new(Signature { kind, members: members(0..3) })
}

/// One of each kind of request, as `rank` of three would make it.
pub fn requests(rank: u32) -> Vec<ClientRequest> {
    let (request_id, name, group) = (RequestId(1), Arc::<str>::from("g"), ContextId(2));
    let group_info = Annotation::GroupInfo(id(rank), "k".into(), Bytes::from_static(b"\x01\x01v"));
    let timeout = Some(Duration::from_secs(9));
    let contribution = Contribution {
        collect: true,
        timeout,
        annotations: vec![Annotation::Leader(id(rank)), group_info],
    };
    let collective =
        |kind| ClientRequest::Collective(request_id, operation(kind), contribution.clone());
    let service = |service| ClientRequest::Service(request_id, Box::new(service));
    let (range, keys) = (wireup_types::Range::Session, vec!["k".to_owned()]);
    let published = vec![("k".into(), 7.into())];
    let (source, info) = (Proc::new("job", Rank(rank)), vec![Info::new("k", true)]);
    let all_ranks = members(0..3);
    vec![
        ClientRequest::Commit(vec![(Scope::Global, "k".into(), Bytes::from_static(b"\x01\x01v"))]),
        collective(CollectiveKind::Fence { group: None, count: Some(0) }),
        collective(CollectiveKind::Construct { name: name.clone(), attempt: 0 }),
        collective(CollectiveKind::Destruct { name: name.clone(), group, attempt: 0 }),
        collective(CollectiveKind::Connection { open: true, count: Some(0) }),
        ClientRequest::ConstructByName(
            request_id,
            name.clone(),
            Some(LeaderProposal { leader_count: 3, added: members(1..2) }),
            contribution.clone(),
        ),
        ClientRequest::Invitation(
            operation(CollectiveKind::Invite { name: name.clone(), leader: id(0), serial: 0 }),
            contribution.clone(),
        ),
        ClientRequest::Dmodex(
            request_id,
            DmodexRequest {
                owner: id(2),
                key: Some("k".into()),
                wait: DmodexWait::AfterCollection,
            },
        ),
        ClientRequest::Notify(Some(all_ranks.clone()), Event { code: Status(-9000), source, info }),
        ClientRequest::Leave(GroupLeave {
            member: id(rank),
            group,
            name: name.clone(),
            members: all_ranks.clone(),
            fence_in_flight: false,
        }),
        ClientRequest::Abort(all_ranks.clone(), 1, "why".into()),
        ClientRequest::Traffic(request_id),
        service(ServiceRequest::Directory(DirectoryRequest::Publish(
            range,
            Persistence::FirstRead,
            published,
        ))),
        service(ServiceRequest::Directory(DirectoryRequest::Lookup {
            range,
            keys: keys.clone(),
            wait_for: 1,
            timeout,
        })),
        service(ServiceRequest::Directory(DirectoryRequest::Unpublish(range, keys))),
        service(ServiceRequest::Status(StatusQuery {
            processes: members(0..3),
            groups: true,
            collectives: true,
        })),
        service(ServiceRequest::ValidateCredential(vec![0; 40])),
        service(ServiceRequest::Host(HostRequest::Signal(all_ranks.clone(), 10))),
        ClientRequest::GroupList(
            1,
            vec![GroupStatus { context_id: group, name, members: all_ranks }],
        ),
        ClientRequest::Quiesce(request_id),
        ClientRequest::Finalize(Default::default(), vec![group]),
    ]
}
