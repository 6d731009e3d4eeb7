//! The agent's traffic counters.

use wireup_protocol::client::{ClientRequest, Response};
use wireup_types::{Status, TrafficCounters};

use crate::{api::client::Client, error::Result, pending::Pending};

impl Client {
    /// Counts what this node's agent has sent to other nodes so far.
    pub fn traffic(&self) -> Result<Pending<TrafficCounters>> {
        let runtime = &self.runtime;
        Pending::from_request(
            runtime,
            &mut runtime.lock(),
            ClientRequest::Traffic,
            |_, response| match response {
                Response::Traffic(counters) => Ok(counters),
                _ => Err(Status::ERROR),
            },
        )
    }
}
