//! Executes the requests of a singleton: a job of one process, with no launcher and no agent.

use std::{sync::atomic::Ordering, time::Duration};

use parking_lot::RwLock;
use wireup_protocol::{
    client::{ClientInit, ClientRequest, Event, Response},
    collective::{Annotation, CollectiveResult, ContextId, Contribution},
    service::{NodeStatus, ProcStatus, ServiceRequest, ServiceResponse, ServiceResult},
    store::StoreKey,
};
use wireup_types::{JobId, JobInfo, NodeId, ProcId, Rank, Status};

use super::segments::Segments;
use crate::{
    error::{Result, get_hostname},
    protocol::{groups::GroupTable, local_store::LocalStore},
};

const ID: ProcId = ProcId { job: JobId(0), rank: Rank(0) };
const NODE: NodeId = NodeId(0);

pub struct Singleton {
    pid: u32,
}

/// The client's state that a singleton uses in place of an agent's.
#[derive(Clone, Copy)]
pub struct LocalState<'a> {
    pub groups: &'a GroupTable,
    pub store: &'a RwLock<LocalStore>,
}

/// A singleton's immediate answer to a request.
pub enum Loopback {
    Response(Response),
    Event(Event),
}

impl Singleton {
    pub fn create_job() -> (Self, ClientInit, JobInfo) {
        let (hostname, pid) = (get_hostname(), std::process::id());
        let job = JobInfo {
            namespace: format!("singleton.{hostname}.{pid}").into(),
            proc_map: [NODE].into_iter().collect(),
            app_starts: vec![ID.rank],
            hostnames: [hostname].into(),
            ranks_before: Default::default(),
        };
        let init = ClientInit {
            id: ID,
            node: NODE,
            processes_on_machine: 1,
            node_timeout: Duration::MAX,
            sequence_numbers: Default::default(),
        };
        (Self { pid }, init, job)
    }

    /// Fails with `ERR_UNREACH` if `request` needs an agent or a launcher.
    pub fn handle_request(
        &self,
        segments: &Segments,
        local: LocalState<'_>,
        request: &ClientRequest,
    ) -> Result<Option<Loopback>> {
        let response = match request {
            ClientRequest::Collective(_, _, contribution) => {
                Response::Collective(complete_collective(segments, local, contribution)?)
            }
            ClientRequest::Service(_, service) => {
                Response::Service(self.handle_service(local, service).into())
            }
            // The client then discovers the topology itself.
            ClientRequest::Topology(_) => Response::Status(Status::ERR_NOT_SUPPORTED),
            ClientRequest::Notify(_, event) => return Ok(Some(Loopback::Event(event.clone()))),
            ClientRequest::Finalize(..) => return Ok(None),
            _ => return Err(Status::ERR_UNREACH),
        };
        Ok(Some(Loopback::Response(response)))
    }

    fn handle_service(&self, local: LocalState<'_>, request: &ServiceRequest) -> ServiceResult {
        let ServiceRequest::Status(_) = request else { return Err(Status::ERR_UNREACH) };
        let process = ProcStatus { id: ID, pid: self.pid as i32, initialized: true, exit: None };
        let (processes, groups) = (vec![process], local.groups.list_groups());
        Ok(ServiceResponse::Status(NodeStatus { processes, groups, ..NodeStatus::default() }))
    }
}

/// Completes a collective that carries data, and stores its `PMIX_GROUP_INFO` as an agent would.
fn complete_collective(
    segments: &Segments,
    local: LocalState<'_>,
    contribution: &Contribution,
) -> Result<CollectiveResult> {
    let serial = segments.node().group_serial.fetch_add(1, Ordering::Relaxed);
    let context_id = ContextId::from_local_barrier(NODE, serial);
    for annotation in &contribution.annotations {
        if let Annotation::GroupInfo(owner, name, value) = annotation {
            for context in [0, context_id.0] {
                let key = StoreKey { context, ..StoreKey::new(*owner, name) };
                local.store.write().insert(&key, value.clone())?;
            }
        }
    }
    Ok(CollectiveResult::success(context_id))
}
