//! Derives the reserved keys that follow from the process map, so that no node stores a table of
//! all ranks.

use wireup_types::{JobInfo, NodeId, ProcId, Rank, Status, Value, keys};

use crate::{
    directives::Directives,
    error::Result,
    resolve::{Identity, Resolver, find_node},
};

/// Derives the value of `key` for `owner`, which is a process of `job` or its wildcard.
pub(crate) fn derive_value(
    resolver: Resolver<'_>,
    job: &JobInfo,
    owner: ProcId,
    key: &str,
    directives: Directives<'_>,
) -> Result<Option<Value>> {
    let (me, proc_map) = (resolver.identity(), &job.proc_map);
    // Without a rank, node and application keys refer to the caller's node and application.
    let rank = Some(owner.rank).filter(|rank| rank.is_valid());
    if rank.is_some_and(|rank| rank.0 >= proc_map.size()) {
        return Ok(None);
    }
    let effective_rank = rank.or((owner.job == me.id.job).then_some(me.id.rank));
    let node = match (
        directives.get_integer(keys::NODEID)?,
        directives.get_with(keys::HOSTNAME, Value::as_str)?,
    ) {
        (Some(node), _) => NodeId(node),
        (_, Some(name)) => find_node(job, name).ok_or(Status::ERR_NOT_FOUND)?,
        _ => rank.and_then(|rank| proc_map.node_of(rank)).unwrap_or(me.node),
    };
    let app = match directives.get_integer(keys::APPNUM)? {
        Some(app) => app,
        None => job
            .app_starts
            .partition_point(|&start| start <= effective_rank.unwrap_or(Rank(0)))
            .saturating_sub(1),
    };
    Ok(derive_job_value(job, key)
        .or_else(|| derive_node_value(resolver, job, node, key))
        .or_else(|| derive_app_value(job, app, key))
        .or_else(|| derive_rank_value(me, job, effective_rank?, key)))
}

fn derive_job_value(job: &JobInfo, key: &str) -> Option<Value> {
    let proc_map = &job.proc_map;
    Some(match key {
        keys::NSPACE | keys::JOBID => Value::from(&*job.namespace),
        keys::JOB_SIZE | keys::MAX_PROCS | keys::UNIV_SIZE => Value::U32(proc_map.size()),
        keys::JOB_NUM_APPS => Value::U32(job.app_starts.len().max(1) as u32),
        keys::NPROC_OFFSET => Value::Rank(Rank(job.ranks_before.total)),
        keys::NUM_NODES => Value::U32(proc_map.nodes().count() as u32),
        keys::NODE_LIST => {
            join_with_commas(proc_map.nodes().map(|node| &job.hostnames[node.0 as usize]))
        }
        keys::NUM_ALLOCATED_NODES => Value::U32(job.hostnames.len() as u32),
        keys::ALLOCATED_NODELIST => join_with_commas(job.hostnames.iter()),
        _ => return None,
    })
}

fn derive_node_value(
    resolver: Resolver<'_>,
    job: &JobInfo,
    node: NodeId,
    key: &str,
) -> Option<Value> {
    let hostname = job.hostnames.get(node.0 as usize)?;
    let mut ranks = job.proc_map.ranks_on(node);
    let list_node_procs = || resolver.list_peers(Some(hostname), None).ok();
    Some(match key {
        keys::HOSTNAME => Value::from(hostname.as_str()),
        keys::NODEID => Value::U32(node.0),
        keys::LOCAL_SIZE => Value::U32(ranks.count() as u32),
        keys::LOCALLDR => Value::Rank(ranks.next()?),
        // Open MPI crashes on an empty list, which a spawned namespace has on some nodes.
        keys::LOCAL_PEERS => {
            join_with_commas([ranks.next()?].into_iter().chain(ranks).map(|rank| rank.0))
        }
        keys::NODE_SIZE => Value::U32(list_node_procs()?.len() as u32),
        keys::LOCAL_PROCS => Value::from(list_node_procs()?),
        _ => return None,
    })
}

fn derive_app_value(job: &JobInfo, app: usize, key: &str) -> Option<Value> {
    let start = *job.app_starts.get(app)?;
    let end = job.app_starts.get(app + 1).map_or(job.proc_map.size(), |next| next.0);
    Some(match key {
        keys::APPNUM => Value::U32(app as u32),
        keys::APP_SIZE => Value::U32(end - start.0),
        keys::APPLDR => Value::Rank(start),
        _ => return None,
    })
}

fn derive_rank_value(me: &Identity, job: &JobInfo, rank: Rank, key: &str) -> Option<Value> {
    let (node, local_rank) = (job.proc_map.node_of(rank)?, job.proc_map.local_rank(rank)?);
    Some(match key {
        keys::RANK => Value::Rank(rank),
        keys::PROCID => Value::Proc(wireup_types::Proc::new(job.namespace.clone(), rank)),
        keys::GLOBAL_RANK => Value::Rank(Rank(job.ranks_before.total + rank.0)),
        keys::APP_RANK => {
            Value::Rank(Rank(rank.0 - job.app_starts.iter().rfind(|&&start| start <= rank)?.0))
        }
        keys::LOCAL_RANK => Value::U16(local_rank.try_into().ok()?),
        keys::NODE_RANK => {
            Value::U16((job.ranks_before.get_count(node) + local_rank).try_into().ok()?)
        }
        keys::PROC_PID if job.namespace == me.proc.namespace && rank == me.proc.rank => {
            Value::Pid(std::process::id() as i32)
        }
        _ => return None,
    })
}

fn join_with_commas(items: impl IntoIterator<Item = impl ToString>) -> Value {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",").into()
}
