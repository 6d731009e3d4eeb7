//! Puts the node's topology in the store when a rank first asks for it.

use wireup_protocol::{
    client::Response,
    store::{Entry, StoreKey},
};
use wireup_types::{Encoded, Status};

use crate::{
    clients::PendingRequest, context::Context, error::Result, interface::Output, store::Store,
};

#[derive(Default)]
pub(crate) struct TopologyCache {
    waiters: Vec<PendingRequest>,
    /// The store has the topology, unless discovery has failed.
    is_discovered: bool,
}

impl TopologyCache {
    pub fn is_discovering(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn handle_request(&mut self, context: &mut Context, request: PendingRequest) {
        if self.is_discovered {
            return context.respond(request, Response::Status(Status::SUCCESS));
        }
        if self.waiters.is_empty() {
            context.emit(Output::DiscoverTopology);
        }
        self.waiters.push(request);
    }

    pub fn handle_discovery(
        &mut self,
        context: &mut Context,
        store: &mut Store,
        topology: Option<&[u8]>,
    ) -> Result<()> {
        if let Some(topology) = topology {
            store.insert(&Entry {
                key: StoreKey::TOPOLOGY,
                version: 0,
                value: Encoded(topology),
            })?;
        }
        self.is_discovered = true;
        for request in std::mem::take(&mut self.waiters) {
            context.respond(request, Response::Status(Status::SUCCESS));
        }
        Ok(())
    }
}
