//! Collectives between namespaces that have different agents.
//!
//! The server waits for the members on this node, and passes their data to a [fence](FenceQueues)
//! between the nodes. It reads none of that data. If a local member misses a timeout, the node's members
//! fail, and the node enters the fence only to make the members on the other nodes fail too.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    sync::Arc,
    time::Instant,
};

use bytes::Bytes;
use parking_lot::Mutex;
use wireup_protocol::{collective::Digest, frame, service::ServiceResponse, upcall::GatherRequest};
use wireup_types::{JobInfo, NodeId, Proc, ProcId, ProcMap, Rank, Status};

use super::{
    Callback, HostKind, ResourceManager, Result,
    agent::{HostedAgent, OtherNamespaces},
    fence_queues::{Fence, FenceQueues, WaitingMembers},
    table::{Entry, NamespaceTable},
    upcall_quota::Reservation,
};

pub(super) struct CrossNamespace {
    namespaces: NamespaceTable,
    manager: Arc<dyn ResourceManager>,
    /// The gathers that wait for local members, by user and digest. Only deferred tasks change it.
    gathers: Mutex<HashMap<(u32, Digest), Gather>>,
    fences: Arc<FenceQueues>,
}

struct Gather {
    procs: Vec<Proc>,
    has_remote_members: bool,
    start_time: Instant,
    /// The local members that have neither arrived nor ended.
    awaited: BTreeSet<Proc>,
    /// The gather's own quota, which it holds even after a timeout.
    reservation: Reservation,
    state: GatherState,
}

enum GatherState {
    /// The members that have arrived wait for the others.
    Collecting(Vec<Arrival>),
    /// The gather remains only to fail the members that are still awaited.
    TimedOut,
}

struct Arrival {
    frames: Vec<u8>,
    deadline: Option<Instant>,
    /// The quota of `frames`.
    reservation: Reservation,
    respond: Callback<ServiceResponse>,
}

fn find_deadline(arrivals: &[Arrival]) -> Option<Instant> {
    arrivals.iter().filter_map(|arrival| arrival.deadline).min()
}

impl CrossNamespace {
    pub fn new(namespaces: NamespaceTable, manager: Arc<dyn ResourceManager>) -> Self {
        let fences = Arc::new(FenceQueues::new(manager.clone()));
        Self { namespaces, manager, gathers: Mutex::default(), fences }
    }

    /// A namespace without local ranks has no known user, so the resource manager's fence decides.
    fn find_visible(&self, agent: &HostedAgent, name: &str) -> Result<Arc<Entry>> {
        let entry = self.namespaces.find(name)?;
        let is_visible = entry.namespace.host_kind == HostKind::Generic
            && entry.agent.get().is_none_or(|(other, _)| other.is_owned_by(agent.user().0));
        is_visible.then_some(entry).ok_or(Status::ERR_NOT_FOUND)
    }

    fn create_gather(
        &self,
        agent: &HostedAgent,
        (caller, reservation): (&Proc, &Reservation),
        request: &GatherRequest,
    ) -> Result<Gather> {
        let (mut awaited, mut has_remote_members) = (BTreeSet::new(), false);
        let procs = BTreeSet::from_iter(&request.procs);
        for &proc in &procs {
            let entry = self.find_visible(agent, &proc.namespace)?;
            let (hostnames, proc_map) = (
                &entry.namespace.registration.hostnames,
                &entry.namespace.registration.job.proc_map,
            );
            let is_local = |node: NodeId| hostnames[node.0 as usize] == agent.get_hostname();
            let ranks = match proc.rank {
                Rank::WILDCARD => 0..proc_map.size(),
                Rank(rank) if rank < proc_map.size() => rank..rank + 1,
                _ => return Err(Status::ERR_BAD_PARAM),
            };
            for (node, ranks) in proc_map.split_by_node(ranks) {
                match is_local(node) {
                    true => awaited.extend(ranks.map(|rank| proc.with_rank(Rank(rank)))),
                    false => has_remote_members = true,
                }
            }
        }
        awaited.retain(|proc| !self.has_ended(proc));
        // Every gather has an arrival, so only a member can create one.
        awaited.contains(caller).ok_or(Status::ERR_NOT_A_MEMBER)?;
        Ok(Gather {
            procs: procs.into_iter().cloned().collect(),
            has_remote_members,
            start_time: Instant::now(),
            awaited,
            reservation: reservation.reserve_overhead(),
            state: GatherState::Collecting(Vec::new()),
        })
    }

    fn has_ended(&self, proc: &Proc) -> bool {
        let Ok(entry) = self.namespaces.find(&proc.namespace) else { return true };
        entry.get_agent().is_ok_and(|(agent, job)| agent.has_ended(ProcId { job, rank: proc.rank }))
    }

    /// Ends the collecting state of `gather` if it is overdue or complete. Returns it if it still
    /// awaits a member.
    fn advance(&self, mut gather: Gather) -> Option<Gather> {
        if let GatherState::Collecting(arrivals) = &mut gather.state {
            if find_deadline(arrivals).is_some_and(|deadline| deadline <= Instant::now()) {
                let arrivals = mem::take(arrivals);
                self.fail_arrivals(&gather, arrivals);
                gather.state = GatherState::TimedOut;
            } else if gather.awaited.is_empty() {
                let arrivals = mem::take(arrivals);
                self.exchange_arrivals(&gather, arrivals);
            }
        }
        (!gather.awaited.is_empty()).then_some(gather)
    }

    /// Reports a timeout to `arrivals` and to the other nodes.
    fn fail_arrivals(&self, gather: &Gather, arrivals: Vec<Arrival>) {
        arrivals.into_iter().for_each(|arrival| (arrival.respond)(Err(Status::ERR_TIMEOUT)));
        if gather.has_remote_members {
            let reservations = vec![gather.reservation.reserve_overhead()];
            self.fences.push(gather.procs.clone(), Fence { members: None, reservations });
        }
    }

    /// Gives each of `arrivals` the frames of the members on all nodes.
    fn exchange_arrivals(&self, gather: &Gather, arrivals: Vec<Arrival>) {
        let deadline = find_deadline(&arrivals);
        let (mut frames, mut reservations, mut callbacks) = (Vec::new(), Vec::new(), Vec::new());
        for arrival in arrivals {
            frames.extend(arrival.frames);
            reservations.push(arrival.reservation);
            callbacks.push(arrival.respond);
        }
        let respond: Callback<Bytes> = Box::new(move |result| {
            let result = result.map(ServiceResponse::Gathered);
            callbacks.into_iter().for_each(|respond| respond(result.clone()));
        });
        if !gather.has_remote_members {
            return respond(Ok(frames.into()));
        }
        let members = Some(WaitingMembers { frames: frames.into(), deadline, respond });
        self.fences.push(gather.procs.clone(), Fence { members, reservations });
    }
}

impl OtherNamespaces for CrossNamespace {
    fn attach_spawned(&self, agent: &Arc<HostedAgent>, name: &str) {
        self.namespaces.attach_spawned(agent, name);
    }

    fn describe(&self, agent: &HostedAgent, name: &str) -> Result<JobInfo> {
        let entry = self.find_visible(agent, name)?;
        let (namespace, mut hostnames) = (&entry.namespace, agent.hostnames().to_vec());
        let is_served = match entry.agent.get() {
            Some((other, _)) => std::ptr::eq(&**other, agent),
            None => namespace.local_size > 0 && agent.can_serve(namespace),
        };
        // The caller learns of such a namespace from its agent, as the other members do.
        if is_served {
            return Err(Status::ERR_NOT_FOUND);
        }
        let mut nodes: HashMap<_, _> = agent.hostnames().iter().zip((0..).map(NodeId)).collect();
        let job = &namespace.registration.job;
        let renumber = |(node, ranks): (NodeId, std::ops::Range<u32>)| {
            let hostname = &namespace.registration.hostnames[node.0 as usize];
            let node = nodes.entry(hostname).or_insert_with(|| {
                hostnames.push(hostname.clone());
                NodeId(hostnames.len() as u32 - 1)
            });
            (*node, ranks.len() as u32)
        };
        let proc_map = ProcMap::from_rank_counts(
            job.proc_map.split_by_node(0..namespace.size()).map(renumber),
        );
        Ok(JobInfo {
            namespace: namespace.name.clone(),
            proc_map,
            app_starts: job.app_starts.clone(),
            ranks_before: Default::default(),
            hostnames: hostnames.into(),
        })
    }

    fn gather(
        self: Arc<Self>,
        agent: &HostedAgent,
        caller: Proc,
        request: GatherRequest,
        (entries, reservation): (Bytes, Reservation),
        respond: Callback<ServiceResponse>,
    ) {
        let key = (agent.user().0, request.digest);
        let existing = self.gathers.lock().remove(&key);
        let create_gather = || self.create_gather(agent, (&caller, &reservation), &request);
        let mut gather = match existing.map_or_else(create_gather, Ok) {
            Ok(gather) => gather,
            Err(status) => return respond(Err(status)),
        };
        match (gather.awaited.remove(&caller), &mut gather.state) {
            (false, _) => respond(Err(Status::ERR_NOT_A_MEMBER)),
            (true, GatherState::TimedOut) => respond(Err(Status::ERR_TIMEOUT)),
            (true, GatherState::Collecting(arrivals)) => {
                let mut frames = Vec::new();
                frame::encode(&request.data, &mut frames);
                frame::encode(&entries, &mut frames);
                let deadline =
                    request.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                arrivals.push(Arrival { frames, deadline, reservation, respond });
            }
        }
        if let Some(gather) = self.advance(gather) {
            self.gathers.lock().insert(key, gather);
        }
    }

    fn handle_tick(self: Arc<Self>) {
        if self.gathers.lock().is_empty() && self.fences.is_empty() {
            return;
        }
        self.manager.clone().defer(Box::new(move || {
            self.fences.fail_overdue_members();
            let mut gathers = Vec::from_iter(mem::take(&mut *self.gathers.lock()));
            // Every node must start the fences of one set of members in the same order.
            gathers.sort_by_key(|(_, gather)| gather.start_time);
            for (key, mut gather) in gathers {
                gather.awaited.retain(|proc| !self.has_ended(proc));
                let gather = self.advance(gather);
                self.gathers.lock().extend(gather.map(|gather| (key, gather)));
            }
        }));
    }
}
