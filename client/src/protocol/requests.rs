//! The requests that await a response from the agent.

use foldhash::HashMap;
use wireup_protocol::client::RequestId;

/// The continuation `C` of each outstanding request.
pub struct RequestTable<C> {
    last_id: u64,
    continuations: HashMap<RequestId, C>,
}

impl<C> Default for RequestTable<C> {
    fn default() -> Self {
        Self { last_id: 0, continuations: HashMap::default() }
    }
}

impl<C> RequestTable<C> {
    pub fn allocate_id(&mut self) -> RequestId {
        self.last_id += 1;
        RequestId(self.last_id)
    }

    /// Returns the ID that was allocated last, if its request is outstanding.
    pub fn find_latest(&self) -> Option<RequestId> {
        Some(RequestId(self.last_id)).filter(|id| self.continuations.contains_key(id))
    }

    pub fn insert(&mut self, id: RequestId, continuation: C) {
        self.continuations.insert(id, continuation);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<C> {
        self.continuations.remove(&id)
    }

    pub fn remove_all(&mut self) -> impl Iterator<Item = C> + use<C> {
        std::mem::take(&mut self.continuations).into_values()
    }
}
