//! Discovers the node's topology. That can take seconds on a node with GPUs.

use tracing::debug;
use wireup_topology::Discovery;
use wireup_types::encoding;

/// Returns the encoded topology, if there is one.
pub(crate) fn discover_topology() -> Option<Vec<u8>> {
    // The user gets no notice of a failure: each rank then tries the hwloc of its own process.
    let discovery = Discovery::run().inspect_err(|error| debug!("no topology: {error}")).ok()?;
    let mut encoded = Vec::new();
    encoding::append(&discovery, &mut encoded);
    Some(encoded)
}
