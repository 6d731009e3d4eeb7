//! Which processes will not call a collective: those that have terminated, or are out of its group.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use foldhash::{HashMap, HashSet};
use wireup_protocol::collective::{Annotation, CollectiveResult, Signature};
use wireup_types::{JobId, Members, NodeId, ProcId, Rank};

use crate::{context::Context, group_absences::GroupAbsences, interface::ClientId};

#[derive(Default)]
pub(crate) struct Liveness {
    /// All local ranks that have terminated, and the remote ones that this node has learned of.
    terminated: BTreeSet<ProcId>,
    /// The failures that local ranks were told of. A collective can find a rank terminated earlier.
    reported_failures: HashSet<ProcId>,
    /// The same, in order.
    failure_log: Vec<ProcId>,
    /// Failures have been removed from the log, because their namespaces have expired.
    has_expired_failures: bool,
    acknowledgements: BTreeMap<ClientId, Acknowledgements>,
    /// The ranks that their last group collective lost. They may only have finalized.
    suspected: BTreeSet<ProcId>,
    pub groups: GroupAbsences,
}

/// The failures that the result of one of a rank's calls has reported to that rank.
struct Acknowledgements {
    /// They include all failures that have been removed from the log.
    includes_expired: bool,
    /// A call was aborted when the failure log had this length.
    log_length: usize,
    /// The processes that a collective has reported as lost.
    lost: Members,
}

impl Acknowledgements {
    /// Lists the failures in `log` that have not been reported to the rank.
    fn list_unacknowledged<'a>(&self, log: &'a [ProcId]) -> impl Iterator<Item = &'a ProcId> {
        log[self.log_length..].iter().filter(|&&id| !self.lost.contains(id))
    }
}

impl Liveness {
    pub fn is_terminated(&self, id: ProcId) -> bool {
        self.terminated.contains(&id)
    }

    pub fn mark_terminated(&mut self, id: ProcId) {
        self.terminated.insert(id);
    }

    /// Returns whether local ranks have yet to be told of this failure.
    pub fn mark_failed(&mut self, id: ProcId) -> bool {
        self.mark_terminated(id);
        let is_new = self.reported_failures.insert(id);
        self.failure_log.extend(is_new.then_some(id));
        is_new
    }

    /// Whether a process has failed that no call of `client` has reported. Such a failure ends the
    /// rank's waits for an unknown process, as it ends a receive from any source in ULFM.
    pub fn has_unacknowledged_failure(&self, client: ClientId) -> bool {
        match self.acknowledgements.get(&client) {
            Some(known) => {
                !known.includes_expired
                    || known.list_unacknowledged(&self.failure_log).next().is_some()
            }
            None => self.has_expired_failures || !self.failure_log.is_empty(),
        }
    }

    fn get_acknowledgements(&mut self, client: ClientId) -> &mut Acknowledgements {
        let includes_expired = !self.has_expired_failures;
        let none = Acknowledgements { includes_expired, log_length: 0, lost: Members::default() };
        self.acknowledgements.entry(client).or_insert(none)
    }

    /// A collective has told `client` that these processes are `lost`.
    pub fn acknowledge_lost(&mut self, client: ClientId, lost: &Members) {
        let known = self.get_acknowledgements(client);
        known.lost = known.lost.union(lost);
    }

    /// The failures so far have aborted a call of `client`.
    pub fn acknowledge_all(&mut self, client: ClientId) {
        let log_length = self.failure_log.len();
        let known = self.get_acknowledgements(client);
        (known.includes_expired, known.log_length) = (true, log_length);
    }

    /// Drops what is recorded for the processes of expired namespaces.
    pub fn handle_expiry(&mut self, context: &mut Context) {
        let is_known = |id: &ProcId| !context.jobs.has_expired(id.job);
        for known in self.acknowledgements.values_mut() {
            let others_are_known = known.list_unacknowledged(&self.failure_log).all(is_known);
            known.includes_expired &= others_are_known;
            known.log_length =
                self.failure_log[..known.log_length].iter().filter(|id| is_known(id)).count();
            known.lost.retain_jobs(|job| !context.jobs.has_expired(job));
        }
        self.has_expired_failures |= !self.failure_log.iter().all(is_known);
        self.failure_log.retain(is_known);
        self.reported_failures.retain(is_known);
        self.terminated.retain(is_known);
        self.suspected.retain(is_known);
        self.groups.remove_obsolete(context);
    }

    /// Drops what is recorded for a local rank that has terminated.
    pub fn remove_client(&mut self, context: &mut Context, client: ClientId) {
        let id = context.clients[client].id;
        self.mark_terminated(id);
        self.acknowledgements.remove(&client);
        self.groups.handle_termination(context, id);
    }

    /// Whether any member of the collective is known or suspected not to call it.
    pub fn may_lack_members(&self, signature: &Signature) -> bool {
        let has_absent_rank = |(job, ranks): (JobId, Range<u32>)| {
            let ids =
                ProcId { job, rank: Rank(ranks.start) }..ProcId { job, rank: Rank(ranks.end) };
            [&self.terminated, &self.suspected]
                .iter()
                .any(|set| set.range(ids.clone()).next().is_some())
        };
        signature.kind.group().is_some_and(|group| self.groups.has_absences(group))
            || signature.members.ranges().any(has_absent_rank)
    }

    /// Returns why `id` will not call the collective, if it will not.
    pub fn find_absence(&self, id: ProcId, signature: &Signature) -> Option<Annotation> {
        let in_group = signature.kind.group().and_then(|group| self.groups.find_absence(group, id));
        in_group.or_else(|| self.is_terminated(id).then_some(Annotation::Lost(id)))
    }

    /// Returns the leader of an invitation, if it has terminated.
    pub fn find_lost_leader(&self, signature: &Signature) -> Option<ProcId> {
        signature.kind.leader().filter(|&leader| self.is_terminated(leader))
    }

    /// What this node adds to its vote about members on other nodes, in case those nodes are lost.
    pub fn remote_annotations(&self, signature: &Signature) -> impl Iterator<Item = Annotation> {
        let left =
            signature.kind.group().into_iter().flat_map(|group| self.groups.iter_leaves(group));
        left.chain(self.find_lost_leader(signature).map(Annotation::Lost))
    }

    /// Whether another live node seems to have no member left that would open the collective there.
    pub fn has_node_without_callers(&self, context: &Context, signature: &Signature) -> bool {
        let will_call =
            |id| self.find_absence(id, signature).is_none() && !self.suspected.contains(&id);
        let mut has_caller: HashMap<NodeId, bool> = HashMap::default();
        for (node, job, mut ranks) in signature.members.split_by_node(context.jobs.known()) {
            *has_caller.entry(node).or_default() |=
                ranks.any(|rank| will_call(ProcId { job, rank: Rank(rank) }));
        }
        has_caller.into_iter().any(|(node, has_caller)| {
            !has_caller && node != context.local_node() && !context.is_node_lost(node)
        })
    }

    /// Learns from the result of a collective which of its members are lost.
    pub fn handle_result(&mut self, signature: &Signature, result: &CollectiveResult) {
        self.suspected.retain(|&id| !signature.members.contains(id));
        match signature.kind.group() {
            Some(_) => self.suspected.extend(result.lost.iter()),
            None => self.terminated.extend(result.lost.iter()),
        }
    }
}
