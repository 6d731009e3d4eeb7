//! Answers a [`ProbeRequest`], and relays the answers of this node's subtree.

use tokio::sync::mpsc;

use super::uplink::Uplink;
use crate::{
    channel::{EventSender, NodeEvent, NodeSetup, ProbeRequest, StartError},
    placement::{HostCapacity, find_variable, load_this_machine},
    process::{Reaper, block_on},
};

/// An error is returned only if no event has been sent.
pub fn answer_probe(setup: &NodeSetup, request: &ProbeRequest) -> Result<(), StartError> {
    let ProbeRequest { policy, variables } = request;
    let allocator = load_this_machine(policy.assigns_gpus)?;
    let capacity =
        HostCapacity::measure(&allocator, policy, &|name| find_variable(variables, name))?;
    block_on(async {
        let (queue, event_queue) = mpsc::unbounded_channel();
        let events = EventSender { node: setup.target.node, queue };
        let uplink = Uplink::start(setup, &Reaper::start()?, &events, event_queue).await?;
        events.send(NodeEvent::Capacity(capacity));
        drop(events);
        uplink.flush().await;
        Ok(())
    })
}
