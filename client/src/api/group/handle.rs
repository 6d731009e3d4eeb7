//! The caller's handle to a constructed group.

use std::{sync::Arc, time::Duration};

use wireup_types::{Info, Proc, Rank, Status, Value, keys};

use crate::{
    api::{client::Client, events::Notification},
    error::Result,
    pending::Pending,
    procs::{GroupDescription, Membership, build_group_results},
    protocol::handlers::HandlerId,
    runtime::Runtime,
};

/// A constructed group. [`Client::group`] has an example.
///
/// Dropping it does not destruct the group, because a destruct is a collective.
#[derive(Clone, Debug)]
pub struct Group {
    /// The group's name, which can be used as a namespace.
    pub name: Arc<str>,
    /// A number that is unique among all past and future groups of the job.
    pub context_id: u64,
    /// The group's members.
    pub members: Membership,
    client: Client,
}

/// `PMIX_TIMEOUT` is in whole seconds, and zero means no timeout.
pub(super) fn build_timeout_directive(timeout: Duration) -> Info {
    let seconds = timeout.as_nanos().div_ceil(1_000_000_000).clamp(1, u32::MAX.into());
    Info::new(keys::TIMEOUT, seconds as u32)
}

impl Group {
    pub(super) fn new(runtime: &Runtime, description: GroupDescription) -> Self {
        let GroupDescription { name, context_id, members } = description;
        Self { name, context_id, members, client: Client { runtime: runtime.clone() } }
    }

    /// The group as `PMIx_Group_construct` returns it.
    pub fn results(&self) -> Vec<Info> {
        build_group_results(&self.name, self.context_id, &self.members)
    }

    /// The number of members that the group was constructed with.
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// The caller's rank in the group. A leader that did not invite itself has none.
    pub fn rank(&self) -> Option<u32> {
        self.members.ids().position(|id| id == self.client.runtime.me.id).map(|rank| rank as u32)
    }

    /// The member that has `rank` in the group.
    pub fn member(&self, rank: u32) -> Option<Proc> {
        let (namespace, rank) = self.members.iter().nth(rank as usize)?;
        Some(Proc::new(namespace.clone(), rank))
    }

    /// Runs a fence over the group.
    pub fn barrier(&self) -> Result<Pending<()>> {
        self.fence(&[])
    }

    /// Runs a fence over the group that collects all committed values on this node.
    pub fn exchange(&self) -> Result<Pending<()>> {
        self.fence(&[Info::new(keys::COLLECT_DATA, true)])
    }

    /// Calls [`Client::fence`] over the group, with the directives in `info`.
    pub fn fence(&self, info: &[Info]) -> Result<Pending<()>> {
        self.get_client()?.fence(&[Proc::new(self.name.clone(), Rank::WILDCARD)], info)
    }

    /// Destructs the group, once every surviving member has called. See [`Client::destruct`].
    pub fn destruct(&self) -> Result<Pending<()>> {
        self.get_client()?.destruct(&self.name, &[])
    }

    /// Like [`destruct`](Self::destruct), but fails after `timeout`, rounded up to whole seconds.
    /// The group then still exists.
    pub fn destruct_within(&self, timeout: Duration) -> Result<Pending<()>> {
        let _call = self.client.runtime.starting_calls.add_call(Some(timeout));
        self.get_client()?.destruct(&self.name, &[build_timeout_directive(timeout)])
    }

    /// Leaves the group immediately. It continues to exist for the other members.
    pub fn leave(self) -> Result<()> {
        self.get_client()?.leave(&self.name, &[])?.wait()
    }

    /// Calls `callback` on the progress thread with each member that a construct or destruct of
    /// this group's name reports lost, until [`Client::remove_handler`].
    pub fn on_loss(&self, callback: impl Fn(Proc) + Send + Sync + 'static) -> Result<HandlerId> {
        let name = self.name.clone();
        let handler = move |notification: Notification| {
            let find_info = |key| Info::find(&notification.event().info, key);
            if find_info(keys::GROUP_ID).and_then(Value::as_str) == Some(&name)
                && let Some(Value::Proc(member)) = find_info(keys::EVENT_AFFECTED_PROC)
            {
                callback(member.clone());
            }
        };
        self.client.on_event(&[Status::GROUP_MEMBER_FAILED], &[], handler, |_| ())
    }

    /// Returns the client, unless the group no longer exists: another group may now have its name.
    fn get_client(&self) -> Result<&Client> {
        let current = self.client.runtime.lock_open()?.groups.get(&self.name)?.context_id();
        if current.0 == self.context_id { Ok(&self.client) } else { Err(Status::ERR_NOT_FOUND) }
    }
}

impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        (self.context_id, &self.name, &self.members)
            == (other.context_id, &other.name, &other.members)
    }
}

impl Eq for Group {}
