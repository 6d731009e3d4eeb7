//! Lists of processes, as arguments and as results.

use std::{fmt, sync::Arc};

use smallvec::SmallVec;
use wireup_types::{Info, JobId, Members, Proc, ProcId, Rank, Value, keys};

use crate::error::Result;

/// A list of processes as an argument. It is implemented for slices, arrays and vectors of
/// [`Proc`]. A binding can implement it for its own type to avoid a copy.
pub trait Procs {
    /// Calls `visit` with the namespace and rank of each process, and stops at the first error.
    fn each(&self, visit: impl FnMut(&str, Rank) -> Result<()>) -> Result<()>;
}

impl Procs for [Proc] {
    fn each(&self, mut visit: impl FnMut(&str, Rank) -> Result<()>) -> Result<()> {
        self.iter().try_for_each(|proc| visit(&proc.namespace, proc.rank))
    }
}

impl<const N: usize> Procs for [Proc; N] {
    fn each(&self, visit: impl FnMut(&str, Rank) -> Result<()>) -> Result<()> {
        self.as_slice().each(visit)
    }
}

impl Procs for Vec<Proc> {
    fn each(&self, visit: impl FnMut(&str, Rank) -> Result<()>) -> Result<()> {
        self.as_slice().each(visit)
    }
}

impl Procs for Membership {
    fn each(&self, mut visit: impl FnMut(&str, Rank) -> Result<()>) -> Result<()> {
        self.iter().try_for_each(|(namespace, rank)| visit(namespace, rank))
    }
}

/// The members of a group. A member's index is its rank in the group.
///
/// It stores ranges of ranks, so a regular group takes constant space.
#[derive(Clone, PartialEq, Eq)]
pub struct Membership {
    set: Members,
    /// The members by group rank, if that differs from the order of `set`.
    order: Option<Arc<[ProcId]>>,
    /// The name of each job in the set.
    namespaces: SmallVec<(JobId, Arc<str>), 1>,
}

impl Membership {
    pub(crate) fn new(
        set: Members,
        order: Option<Arc<[ProcId]>>,
        namespaces: SmallVec<(JobId, Arc<str>), 1>,
    ) -> Self {
        Self { set, order, namespaces }
    }

    /// The number of members.
    pub fn len(&self) -> usize {
        self.set.len()
    }

    /// Whether there are no members.
    pub fn is_empty(&self) -> bool {
        self.set.is_empty()
    }

    /// The namespace and rank of each member.
    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, Rank)> {
        self.ids().map(|id| {
            let entry = self.namespaces.iter().find(|(job, _)| *job == id.job);
            (&entry.expect("each job in the set has a name").1, id.rank)
        })
    }

    /// Each member as a [`Proc`].
    pub fn to_vec(&self) -> Vec<Proc> {
        self.iter().map(|(namespace, rank)| Proc::new(namespace.clone(), rank)).collect()
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = ProcId> {
        let (mut explicit, mut sorted) =
            (self.order.as_deref().map(<[ProcId]>::iter), self.set.iter());
        std::iter::from_fn(move || match &mut explicit {
            Some(explicit) => explicit.next().copied(),
            None => sorted.next(),
        })
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_vec().fmt(f)
    }
}

/// A group as it is reported to the caller.
pub(crate) struct GroupDescription {
    pub name: Arc<str>,
    pub context_id: u64,
    pub members: Membership,
}

impl GroupDescription {
    pub fn to_results(&self) -> Vec<Info> {
        build_group_results(&self.name, self.context_id, &self.members)
    }
}

/// Builds the results of `PMIx_Group_construct`.
pub(crate) fn build_group_results(name: &str, context_id: u64, members: &Membership) -> Vec<Info> {
    vec![
        Info::new(keys::GROUP_CONTEXT_ID, Value::Size(context_id as usize)),
        Info::new(keys::GROUP_MEMBERSHIP, members.to_vec()),
        Info::new(keys::GROUP_ID, name),
    ]
}
