//! Constructs a group without naming directives.

use std::time::Duration;

use wireup_types::{Info, Proc, Status, keys};

use super::handle::{Group, build_timeout_directive};
use crate::{api::client::Client, error::Result, pending::Pending};

/// The options of a group to [construct](Self::construct). [`Client::group`] creates it.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `construct` is called"]
pub struct GroupBuilder<'a> {
    client: &'a Client,
    name: &'a str,
    members: Vec<Proc>,
    directives: Vec<Info>,
}

impl Client {
    /// Starts building group `name`. Its default [members](GroupBuilder::members) are the caller's
    /// namespace.
    ///
    /// ```
    /// use std::time::Duration;
    /// use wireup_client::{Client, ErrorKind};
    ///
    /// let client = Client::alone()?;
    /// let evens = (0..client.size()).step_by(2).map(|rank| client.peer(rank));
    /// let builder = client.group("evens").members(evens).timeout(Duration::from_secs(30));
    /// let group = builder.clone().construct()?.wait()?;
    /// assert_eq!((group.rank(), group.size()), (Some(0), 1));
    /// group.barrier()?.wait()?;
    /// group.destruct()?.wait()?;
    ///
    /// // The name is free again, and the old handle does not refer to the new group.
    /// let next = builder.construct()?.wait()?;
    /// assert_eq!(group.barrier().err().map(|status| status.kind()), Some(ErrorKind::NotFound));
    /// next.destruct_within(Duration::from_secs(5))?.wait()?;
    /// client.group("alone").members([client.me().clone()]).construct()?.wait()?.leave()?;
    /// # client.finalize()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn group<'a>(&'a self, name: &'a str) -> GroupBuilder<'a> {
        GroupBuilder { client: self, name, members: vec![self.job()], directives: Vec::new() }
    }
}

impl GroupBuilder<'_> {
    /// Sets the members. Each member must give the same set, in any order, including itself.
    pub fn members(self, members: impl IntoIterator<Item = Proc>) -> Self {
        Self { members: members.into_iter().collect(), ..self }
    }

    /// Sets how long to wait for all members to call, rounded up to whole seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.directive(build_timeout_directive(timeout))
    }

    /// If members are lost, the survivors still form the group, and its destruct still succeeds.
    /// [`Group::on_loss`] reports the lost members.
    pub fn survive_losses(self) -> Self {
        self.directive(Info::new(keys::GROUP_FT_COLLECTIVE, true))
            .directive(Info::new(keys::GROUP_NOTIFY_TERMINATION, true))
    }

    /// Adds any other directive of [`Client::construct`].
    pub fn directive(mut self, directive: Info) -> Self {
        self.directives.push(directive);
        self
    }

    /// Constructs the group: waits for its members, and collects their values on this node.
    ///
    /// ```
    /// use wireup_client::{Client, Status};
    ///
    /// let client = Client::alone()?;
    /// let odds = (1..client.size()).step_by(2).map(|rank| client.peer(rank));
    /// let error = client.group("odds").members(odds).construct().err();
    /// assert_eq!(error, Some(Status::ERR_NOT_A_MEMBER));
    /// # client.finalize()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn construct(self) -> Result<Pending<Group>> {
        // In PMIx, an empty list would wait for a leader to add the caller.
        if self.members.is_empty() {
            return Err(Status::ERR_NOT_A_MEMBER);
        }
        self.client.construct(self.name, &self.members, &self.directives)
    }
}
