//! Accounts for the resources that the agent holds on behalf of each rank.

use wireup_protocol::{
    client::ClientRequest,
    service::{DirectoryRequest, ServiceRequest},
};
use wireup_types::limits::{self, Limit};

/// A resource with a limit for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Collectives,
    Gets,
    OtherCalls,
    InFlightBytes,
    ConsecutiveTimeouts,
    AbandonedGroups,
    StoredBytes,
    CleanupBytes,
}

impl Resource {
    const COUNT: usize = Self::CleanupBytes as usize + 1;

    fn limit(self) -> Limit {
        match self {
            Self::Collectives => limits::COLLECTIVES,
            Self::Gets => limits::GETS,
            Self::OtherCalls => limits::OTHER_CALLS,
            Self::InFlightBytes => limits::IN_FLIGHT_BYTES,
            Self::ConsecutiveTimeouts => limits::TIMEOUTS,
            Self::AbandonedGroups => limits::ABANDONED_GROUPS,
            Self::StoredBytes => limits::STORED_BYTES,
            Self::CleanupBytes => limits::CLEANUP_BYTES,
        }
    }
}

/// The resources that a request holds until it completes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reservation {
    resource: Resource,
    count: u32,
    size_bytes: u32,
}

impl Reservation {
    /// A request that completes at once reserves nothing.
    pub fn for_request(request: &ClientRequest, size_bytes: usize) -> Self {
        let (resource, count) = match request {
            ClientRequest::Collective(..) | ClientRequest::Invitation(..) => {
                (Resource::Collectives, 1)
            }
            ClientRequest::Dmodex(..) | ClientRequest::Topology(_) => (Resource::Gets, 1),
            ClientRequest::ConstructByName(..) => (Resource::OtherCalls, 1),
            ClientRequest::Service(_, service) => match &**service {
                ServiceRequest::Directory(DirectoryRequest::Lookup { keys, .. }) => {
                    (Resource::OtherCalls, keys.len().max(1))
                }
                _ => (Resource::OtherCalls, 1),
            },
            _ => return Self { resource: Resource::OtherCalls, count: 0, size_bytes: 0 },
        };
        Self { resource, count: count as u32, size_bytes: size_bytes as u32 }
    }

    /// The size of the encoded request.
    pub fn size_bytes(self) -> usize {
        self.size_bytes as usize
    }
}

/// One rank's use of each resource. Like the resources, it outlives `PMIx_Finalize`.
#[derive(Debug, Default)]
pub(crate) struct Quota {
    used: [usize; Resource::COUNT],
    reported_limits: Vec<Limit>,
}

impl Quota {
    /// Adds `amount`, even if the sum exceeds the limit, which is then returned.
    pub fn add(&mut self, resource: Resource, amount: usize) -> Result<(), Limit> {
        let used = &mut self.used[resource as usize];
        *used += amount;
        if *used <= resource.limit().max { Ok(()) } else { Err(resource.limit()) }
    }

    pub fn subtract(&mut self, resource: Resource, amount: usize) {
        self.used[resource as usize] -= amount;
    }

    pub fn reset(&mut self, resource: Resource) {
        self.used[resource as usize] = 0;
    }

    /// Like [`add`](Self::add), it takes effect even if it returns an error.
    pub fn reserve(&mut self, reservation: Reservation) -> Result<(), Limit> {
        let count = self.add(reservation.resource, reservation.count as usize);
        count.and(self.add(Resource::InFlightBytes, reservation.size_bytes()))
    }

    pub fn release(&mut self, reservation: Reservation) {
        self.subtract(reservation.resource, reservation.count as usize);
        self.subtract(Resource::InFlightBytes, reservation.size_bytes());
    }

    /// Returns whether this is the first time that the user is told of `limit`.
    pub fn mark_reported(&mut self, limit: Limit) -> bool {
        let is_first = !self.reported_limits.contains(&limit);
        self.reported_limits.extend(is_first.then_some(limit));
        is_first
    }

    /// Whether some protocol will release a resource later.
    pub fn is_in_use(&self) -> bool {
        [Resource::Collectives, Resource::Gets, Resource::OtherCalls, Resource::CleanupBytes]
            .into_iter()
            .any(|resource| self.used[resource as usize] > 0)
    }

    pub fn has_requests_in_flight(&self) -> bool {
        self.used[Resource::InFlightBytes as usize] > 0
    }
}
