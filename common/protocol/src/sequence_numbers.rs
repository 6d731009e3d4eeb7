//! The counters that distinguish successive collectives over one set of processes.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use wireup_types::{JobId, Members, Status};

use crate::collective::{CollectiveKind, Digest, Signature};

/// Every member counts independently and gets the same [`Signature`]. The counters must outlive
/// `PMIx_Finalize`, so the agent keeps them until the next `PMIx_Init`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SequenceTable {
    counters: BTreeMap<Digest, u64>,
    /// Each set that has open connections, and their number, by the set's digest.
    connections: BTreeMap<Digest, (Members, u64)>,
    /// An unnumbered collective of local members has timed out, or the rank has finalized during one. A
    /// member may still be in its barrier, where it would count as having entered the next.
    pub avoids_unnumbered_barriers: bool,
}

/// Identifies one attempt to construct a group of a given name and membership.
pub struct ConstructAttempt {
    counter: Digest,
    number: u64,
}

impl SequenceTable {
    /// Numbers an [unnumbered](CollectiveKind::is_unnumbered) `signature` with the count of earlier
    /// calls for it. That counter is never removed.
    pub fn add_number(&mut self, mut signature: Signature) -> Signature {
        let counter = self.counters.entry(Digest::of(&signature)).or_default();
        if let CollectiveKind::Fence { count, .. } | CollectiveKind::Connection { count, .. } =
            &mut signature.kind
        {
            *count = Some(*counter);
        }
        *counter += 1;
        signature
    }

    /// Returns the signature of the next construct of group `name` by `members`.
    pub fn begin_construct(
        &self,
        name: &Arc<str>,
        members: Members,
    ) -> (Signature, ConstructAttempt) {
        let kind = |attempt| CollectiveKind::Construct { name: name.clone(), attempt };
        let first = Signature { kind: kind(0), members };
        let counter = Digest::of(&first);
        let number = self.counters.get(&counter).copied().unwrap_or(0);
        (Signature { kind: kind(number), ..first }, ConstructAttempt { counter, number })
    }

    /// Only a timeout leaves members that have yet to call. In every other case the counter is
    /// removed, so that a job can use any number of group names and retain nothing for them.
    pub fn finish_construct(&mut self, attempt: ConstructAttempt, timed_out: bool) {
        match timed_out {
            true => self.counters.insert(attempt.counter, attempt.number + 1),
            false => self.counters.remove(&attempt.counter),
        };
    }

    /// Whether exactly `members` have an open connection.
    pub fn is_connected(&self, members: &Members) -> bool {
        self.connections.contains_key(&Digest::of(members))
    }

    /// Records the `result` of a connect, or of a disconnect if `open` is false. A disconnect closes a
    /// connection unless it timed out.
    pub fn finish_connection(&mut self, open: bool, members: Members, result: Result<(), Status>) {
        let digest = Digest::of(&members);
        let open_count = self.connections.remove(&digest).map_or(0, |(_, count)| count);
        let open_count = match (open, result) {
            (true, Ok(())) => open_count.saturating_add(1),
            (true, Err(_)) | (false, Err(Status::ERR_TIMEOUT)) => open_count,
            (false, _) => open_count.saturating_sub(1),
        };
        self.connections.extend((open_count > 0).then_some((digest, (members, open_count))));
    }

    /// Removes the connections with a namespace that does not satisfy `is_known`.
    pub fn retain_connections(&mut self, mut is_known: impl FnMut(JobId) -> bool) {
        self.connections.retain(|_, (members, _)| members.jobs().all(&mut is_known));
    }
}

#[test]
fn finish_construct_keeps_a_counter_only_after_a_timeout() {
    let (mut table, name) = (SequenceTable::default(), Arc::from("group"));
    let (first, attempt) = table.begin_construct(&name, Members::default());
    table.finish_construct(attempt, true);
    let (second, attempt) = table.begin_construct(&name, Members::default());
    assert_ne!(first, second);
    table.finish_construct(attempt, false);
    assert!(table.counters.is_empty());
}

#[test]
fn encoding_does_not_depend_on_the_order_of_connects() {
    let encode = |jobs: &mut dyn Iterator<Item = u32>| {
        let mut table = SequenceTable::default();
        for job in jobs {
            table.finish_connection(true, Members::from_iter([(JobId(job), 0..1)]), Ok(()));
        }
        Digest::of(&table)
    };
    assert_eq!(encode(&mut (0..20)), encode(&mut (0..20).rev()));
}
