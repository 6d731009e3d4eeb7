//! MPICH's shared-memory files, which outlive a failed job.

use wireup_protocol::service::ServiceRequest;
use wireup_types::{CleanupEntry, JobInfo, Members, ProcId};

/// Returns the request that registers the files for removal, if `id` is the first rank of its node.
/// Their names contain the FNV-1a hash of the namespace, and the node's number in the process mapping.
pub fn build_cleanup_request(job: &JobInfo, id: ProcId) -> Option<ServiceRequest> {
    if job.proc_map.local_rank(id.rank)? > 0 {
        return None;
    }
    let fnv = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let hash = job.namespace.bytes().fold(0x811c_9dc5, fnv);
    let local_node = job.proc_map.node_of(id.rank)?;
    let node_number = job.proc_map.nodes().position(|node| node == local_node)?;
    let entries = ["shm", "vci"].map(|kind| CleanupEntry {
        path: format!("/dev/shm/mpich_{kind}_{hash:x}_{node_number}").into(),
        is_directory: false,
        recursive: false,
        only_empty: false,
        keep_top: false,
        ignored: Vec::new(),
    });
    let targets = Members::from_iter([(id.job, 0..job.proc_map.size())]);
    Some(ServiceRequest::RegisterCleanup(targets, entries.into()))
}
