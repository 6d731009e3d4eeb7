//! Records what ranks do and observe, and checks that against PMIx's semantics.
//!
//! Only nodes that survive the run must agree. So an observation that is wrong unless some node is
//! lost becomes a [`Suspicion`], which is judged at the end.

use std::collections::{BTreeMap, BTreeSet};

use wireup_protocol::{
    collective::{Annotation, CollectiveResult, ContextId},
    service::Persistence,
    store::{self, StoreKey},
};
use wireup_shm::ArenaReader;
use wireup_types::{JobId, Members, NodeId, ProcId, Scope, Status};

use super::{
    scenario::Scenario,
    script::{KEYS, PUBLISHED_KEYS},
};

/// One collective: the index of its step, and 1 for the second half of a construct that adds members.
pub(super) type CollectiveId = (usize, u8);
/// The version of each of [`KEYS`]. Zero means that the key has not been put.
pub(super) type Versions = [u32; KEYS.len()];

/// A violation, unless one of `nodes` is lost.
struct Suspicion {
    nodes: [NodeId; 2],
    message: String,
}

#[derive(Default)]
struct RankHistory {
    committed: Versions,
    /// The rank has been killed, or has finalized at least once.
    has_disconnected: bool,
    has_failed: bool,
    /// The highest version that the rank has read, by owner and key.
    read_versions: BTreeMap<(ProcId, usize), u32>,
    /// The steps whose events the rank has received.
    received_events: BTreeSet<usize>,
    reported_failures: BTreeSet<ProcId>,
}

#[derive(Default)]
struct CollectiveHistory {
    /// What each caller had committed when it called.
    callers: BTreeMap<ProcId, Versions>,
    /// The first result on each node.
    results: Vec<(NodeId, CollectiveResult)>,
    /// The callers whose timeout has passed before the collective opened.
    queue_timeouts: Vec<ProcId>,
    /// The nodes that have refused a call because a member's namespace has expired.
    rejections: Vec<NodeId>,
}

#[derive(Default)]
struct KeyHistory {
    /// The callers of `PMIx_Publish`, by step.
    attempts: BTreeSet<(usize, ProcId)>,
    /// The publishers whose call has succeeded.
    publishers: Vec<ProcId>,
    was_unpublished: bool,
    /// The values that lookups have returned, each with the reader's node.
    reads: BTreeMap<(usize, ProcId), NodeId>,
}

pub(super) struct History<'a> {
    scenario: &'a Scenario,
    ranks: BTreeMap<ProcId, RankHistory>,
    collectives: BTreeMap<CollectiveId, CollectiveHistory>,
    published: [KeyHistory; PUBLISHED_KEYS.len()],
    /// The step, sender and targets of each event.
    sent_events: Vec<(usize, ProcId, &'a Members)>,
    /// The groups that agents may still need to remember.
    open_groups: BTreeSet<ContextId>,
    /// The groups that a member left or destructed with a fence in flight.
    fenced_groups: BTreeSet<ContextId>,
    suspicions: Vec<Suspicion>,
    has_deadlocked: bool,
    /// The namespaces that have expired on each node.
    expired_jobs: BTreeMap<NodeId, BTreeSet<JobId>>,
}

impl<'a> History<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        Self {
            scenario,
            ranks: scenario.ranks.iter().map(|rank| (rank.id, RankHistory::default())).collect(),
            collectives: BTreeMap::new(),
            published: Default::default(),
            sent_events: Vec::new(),
            open_groups: BTreeSet::new(),
            fenced_groups: BTreeSet::new(),
            suspicions: Vec::new(),
            has_deadlocked: false,
            expired_jobs: BTreeMap::new(),
        }
    }

    fn get_node(&self, id: ProcId) -> NodeId {
        let ranks = &self.scenario.ranks;
        ranks[ranks.binary_search_by_key(&id, |rank| rank.id).expect("the rank exists")].node
    }

    fn get_rank(&mut self, id: ProcId) -> &mut RankHistory {
        self.ranks.get_mut(&id).expect("the rank exists")
    }

    /// Records a violation that only the loss of the node of `first` or `second` excuses.
    fn suspect(&mut self, first: ProcId, second: ProcId, message: String) {
        self.suspicions
            .push(Suspicion { nodes: [first, second].map(|id| self.get_node(id)), message });
    }

    /// The launcher has made collectives time out to break a deadlock.
    pub fn record_deadlock(&mut self) {
        self.has_deadlocked = true;
    }

    pub fn has_deadlocked(&self) -> bool {
        self.has_deadlocked
    }

    pub fn record_expiry(&mut self, node: NodeId, jobs: &[JobId]) {
        self.expired_jobs.entry(node).or_default().extend(jobs);
    }

    fn has_expired(&self, node: NodeId, job: JobId) -> bool {
        self.expired_jobs.get(&node).is_some_and(|jobs| jobs.contains(&job))
    }

    /// Checks that `caller` may be told that a member of the collective does not exist.
    pub fn check_rejection(&mut self, id: CollectiveId, caller: ProcId) -> Result<(), String> {
        let node = self.get_node(caller);
        let mut jobs = self.scenario.script[id.0].ranks.jobs();
        require!(jobs.any(|job| self.has_expired(node, job)), "{id:?} has no expired member");
        self.collectives.entry(id).or_default().rejections.push(node);
        Ok(())
    }

    pub fn record_queue_timeout(&mut self, id: CollectiveId, caller: ProcId) {
        self.collectives.entry(id).or_default().queue_timeouts.push(caller);
    }

    /// Names each outcome that an agent has given without the other nodes.
    pub fn list_rare_outcomes(&self) -> Vec<&'static str> {
        let outcomes = self.collectives.values().flat_map(|collective| {
            let rejections = collective.rejections.iter().map(|_| "call with an expired member");
            rejections.chain(collective.queue_timeouts.iter().map(|_| "timeout of a queued call"))
        });
        outcomes.collect()
    }

    pub fn record_disconnect(&mut self, id: ProcId, has_failed: bool) {
        let rank = self.get_rank(id);
        (rank.has_disconnected, rank.has_failed) = (true, has_failed);
    }

    /// Returns the version of the new value.
    pub fn record_commit(&mut self, owner: ProcId, key: usize) -> u32 {
        let version = &mut self.get_rank(owner).committed[key];
        *version += 1;
        *version
    }

    /// Whether the scope of `key` lets `reader` read the value of `owner`.
    fn is_in_scope(&self, reader: ProcId, owner: ProcId, key: usize) -> bool {
        let is_local = self.get_node(reader) == self.get_node(owner);
        KEYS[key].1 != if is_local { Scope::Remote } else { Scope::Local }
    }

    /// Whether a Get that starts now must find the key.
    pub fn is_readable(&self, reader: ProcId, owner: ProcId, key: usize) -> bool {
        self.is_in_scope(reader, owner, key) && self.ranks[&owner].committed[key] > 0
    }

    /// Reads a value from the store of `reader`, and returns its version or zero. A value must be one
    /// that its owner has committed, in scope, intact, and no older than the last one read.
    pub fn read_value(
        &mut self,
        store: &ArenaReader,
        reader: ProcId,
        owner: ProcId,
        key: usize,
    ) -> Result<u32, String> {
        let value = store::find(store, &StoreKey::new(owner, KEYS[key].0)).map(|value| value.0);
        let version =
            value.and_then(|value| value.first()).map_or(0, |&version| u32::from(version));
        if let Some(value) = value {
            let is_allowed = self.is_in_scope(reader, owner, key)
                && version <= self.ranks[&owner].committed[key]
                && value == create_value(owner, version, value.len());
            require!(is_allowed, "{reader:?} read {value:?} for key {key} of {owner:?}");
        }
        if value.is_none() && self.has_expired(self.get_node(reader), owner.job) {
            return Ok(0);
        }
        let previous = self.get_rank(reader).read_versions.insert((owner, key), version);
        require!(previous <= Some(version), "{reader:?} read version {version} after {previous:?}");
        Ok(version)
    }

    pub fn record_failed_get(&mut self, reader: ProcId, owner: ProcId, key: usize) {
        if [reader, owner].iter().any(|&id| self.has_expired(self.get_node(id), owner.job)) {
            return;
        }
        self.suspect(
            reader,
            owner,
            format!("{reader:?} did not get committed key {key} of {owner:?}"),
        );
    }

    pub fn record_call(&mut self, id: CollectiveId, caller: ProcId) {
        let committed = self.ranks[&caller].committed;
        self.collectives.entry(id).or_default().callers.insert(caller, committed);
    }

    /// Checks the result that `caller` gets. If `store` is given, the collective has collected data.
    pub fn check_result(
        &mut self,
        id: CollectiveId,
        caller: ProcId,
        members: &Members,
        result: &CollectiveResult,
        store: Option<&ArenaReader>,
    ) -> Result<(), String> {
        let node = self.get_node(caller);
        let results = &mut self.collectives.entry(id).or_default().results;
        if let Some((_, earlier)) = results.iter().find(|(other, _)| *other == node) {
            require!(
                are_equal(earlier, result),
                "{id:?} has {earlier:?} and {result:?} on {node:?}"
            );
            return Ok(());
        }
        results.push((node, result.clone()));
        for member in result.lost.iter() {
            if !self.ranks[&member].has_disconnected {
                self.suspect(caller, member, format!("{id:?} reports live {member:?} as lost"));
            }
        }
        let absent = result.lost.union(&result.left).union(&result.late);
        for member in members.difference(&absent).iter() {
            let Some(&committed) = self.collectives[&id].callers.get(&member) else {
                return Err(format!(
                    "{id:?} ended on {node:?} before {member:?} called: {result:?}"
                ));
            };
            let Some(store) = store.filter(|_| !self.has_expired(node, member.job)) else {
                continue;
            };
            for key in (0..KEYS.len()).filter(|&key| committed[key] > 0) {
                let is_stale = self.is_in_scope(caller, member, key)
                    && self.read_value(store, caller, member, key)? < committed[key];
                require!(!is_stale, "{id:?} did not deliver key {key} of {member:?} to {node:?}");
            }
        }
        Ok(())
    }

    pub fn record_group_formed(&mut self, group: ContextId) {
        self.open_groups.insert(group);
    }

    pub fn record_fence_in_flight(&mut self, group: ContextId) {
        self.fenced_groups.insert(group);
    }

    /// Returns how many groups were not destructed, or were with a fence in flight.
    pub fn count_open_groups(&self) -> usize {
        self.open_groups.union(&self.fenced_groups).count()
    }

    pub fn record_group_destructed(&mut self, group: ContextId) {
        self.open_groups.remove(&group);
    }

    pub fn record_publish_call(&mut self, step: usize, publisher: ProcId, key: usize) {
        self.published[key].attempts.insert((step, publisher));
    }

    pub fn record_unpublish_call(&mut self, key: usize) {
        self.published[key].was_unpublished = true;
    }

    /// Returns a publisher whose value a lookup that starts now must find, unless it is unpublished.
    pub fn find_durable_publisher(&self, key: usize) -> Option<ProcId> {
        let is_durable =
            PUBLISHED_KEYS[key].1 == Persistence::Session && !self.published[key].was_unpublished;
        self.published[key].publishers.last().copied().filter(|_| is_durable)
    }

    pub fn check_publish(
        &mut self,
        publisher: ProcId,
        key: usize,
        status: Status,
    ) -> Result<(), String> {
        if status != Status::SUCCESS {
            let is_contended = self.published[key].attempts.len() > 1;
            require!(
                status == Status::ERR_DUPLICATE_KEY && is_contended,
                "a publish ended with {status}"
            );
            return Ok(());
        }
        if let Some(other) = self.find_durable_publisher(key) {
            self.suspect(
                publisher,
                other,
                format!("{publisher:?} and {other:?} both published key {key}"),
            );
        }
        self.published[key].publishers.push(publisher);
        Ok(())
    }

    /// `found` is the step and publisher of the value. `expected` is the durable publisher as of the
    /// start of the lookup.
    pub fn check_lookup(
        &mut self,
        reader: ProcId,
        key: usize,
        found: Option<(usize, ProcId)>,
        expected: Option<ProcId>,
    ) -> Result<(), String> {
        let Some(value) = found else {
            if let Some(publisher) = expected.filter(|_| !self.published[key].was_unpublished) {
                self.suspect(
                    reader,
                    publisher,
                    format!("{reader:?} did not find published key {key}"),
                );
            }
            return Ok(());
        };
        require!(self.published[key].attempts.contains(&value), "nobody published {value:?}");
        let node = self.get_node(reader);
        if let Some(other) = self.published[key].reads.insert(value, node)
            && PUBLISHED_KEYS[key].1 == Persistence::FirstRead
        {
            // A fail-over can restore a value that the first primary has returned.
            let message = format!("first-read value {value:?} was read on {other:?} and {node:?}");
            self.suspicions.push(Suspicion { nodes: [NodeId(0); 2], message });
        }
        Ok(())
    }

    pub fn record_event_sent(&mut self, step: usize, sender: ProcId, targets: &'a Members) {
        self.sent_events.push((step, sender, targets));
    }

    pub fn check_event(&mut self, receiver: ProcId, step: usize) -> Result<(), String> {
        let is_target =
            |&(other, _, targets): &(_, _, &Members)| other == step && targets.contains(receiver);
        require!(
            self.sent_events.iter().any(is_target),
            "{receiver:?} got the event of step {step}"
        );
        require!(
            self.get_rank(receiver).received_events.insert(step),
            "{receiver:?} got event {step} twice"
        );
        Ok(())
    }

    pub fn check_failure_event(&mut self, receiver: ProcId, failed: ProcId) -> Result<(), String> {
        if !self.ranks[&failed].has_failed {
            self.suspect(receiver, failed, format!("{receiver:?} was told that {failed:?} failed"));
        }
        let is_first = self.get_rank(receiver).reported_failures.insert(failed);
        require!(is_first, "{receiver:?} was told twice that {failed:?} failed");
        Ok(())
    }

    /// Checks that `receiver`, which has stayed until the job was idle, has got every event for it.
    pub fn check_all_events_received(&mut self, receiver: ProcId) {
        let rank = &self.ranks[&receiver];
        if rank.has_disconnected {
            return;
        }
        let events = self.sent_events.iter().filter(|(step, _, targets)| {
            targets.contains(receiver) && !rank.received_events.contains(step)
        });
        let failures = self
            .ranks
            .iter()
            .filter(|(id, other)| other.has_failed && !rank.reported_failures.contains(id));
        let missed: Vec<ProcId> =
            events.map(|event| event.1).chain(failures.map(|(&id, _)| id)).collect();
        for source in missed {
            self.suspect(
                receiver,
                source,
                format!("{receiver:?} missed an event of or about {source:?}"),
            );
        }
    }

    /// Makes the checks that depend on which nodes have survived. A node that has shut down in an
    /// orderly way is `is_gone` but not `has_failed`: its values are gone, but its results count.
    pub fn check_survivors(
        &self,
        is_gone: impl Fn(NodeId) -> bool,
        has_failed: impl Fn(NodeId) -> bool,
    ) -> Result<(), String> {
        for suspicion in &self.suspicions {
            require!(suspicion.nodes.into_iter().any(&is_gone), "{}", suspicion.message);
        }
        let mut owners = BTreeMap::new();
        for (id, collective) in &self.collectives {
            let mut results = collective.results.iter().filter(|(node, _)| !has_failed(*node));
            let Some((first_node, first)) = results.next() else { continue };
            for (node, result) in results {
                require!(
                    are_equal(first, result),
                    "{id:?} has {first:?} on {first_node:?}, but {result:?} on {node:?}"
                );
            }
            let rejection = collective.rejections.iter().find(|&&node| !has_failed(node));
            require!(rejection.is_none(), "{id:?} has {first:?}, but {rejection:?} has refused it");
            for &caller in &collective.queue_timeouts {
                let is_late = first.late.union(&first.lost).contains(caller)
                    || has_failed(self.get_node(caller));
                require!(is_late, "{id:?} has timed out in {caller:?}, but has {first:?}");
            }
            let other = owners.insert(first.context_id, id);
            require!(other.is_none(), "{id:?} and {other:?} have the same context ID");
        }
        Ok(())
    }
}

/// Returns a value from which its owner and its version, in the first byte, can be verified.
pub(super) fn create_value(owner: ProcId, version: u32, size_bytes: usize) -> Vec<u8> {
    let mut value = vec![(owner.job.0 * 101 + owner.rank.0) as u8; size_bytes];
    value[0] = version as u8;
    value
}

fn are_equal(first: &CollectiveResult, second: &CollectiveResult) -> bool {
    fn get_fields(result: &CollectiveResult) -> (ContextId, [&Members; 3], &[Annotation]) {
        (result.context_id, [&result.lost, &result.left, &result.late], &result.annotations)
    }
    get_fields(first) == get_fields(second)
}
