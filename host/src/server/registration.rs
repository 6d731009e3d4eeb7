//! Parses the arguments of `PMIx_server_register_nspace`.

use std::collections::BTreeMap;

use wireup_types::{
    DataType, Info, JobId, JobSpec, NodeId, ProcMap, Rank, Status, Value, keys, limits,
};

use super::{Result, slurm::HostKind};

/// Marks a map as an uncompressed list.
const RAW_PREFIX: &str = "raw:";

/// The keys that clients compute from the process map. Slurm passes some of them with the wrong
/// type, and its own node's ID for every rank.
const DERIVED_KEYS: &[&str] = &[
    keys::APPLDR,
    keys::APPNUM,
    keys::APP_RANK,
    keys::APP_SIZE,
    keys::HOSTNAME,
    keys::LOCALLDR,
    keys::LOCAL_PEERS,
    keys::LOCAL_RANK,
    keys::LOCAL_SIZE,
    keys::NODEID,
    keys::RANK,
];

/// The keys that clients can compute too, but that a resource manager with several namespaces knows
/// better. Slurm passes them with the wrong type.
const OVERRIDABLE_KEYS: &[&str] = &[keys::GLOBAL_RANK, keys::JOB_SIZE, keys::NODE_RANK];

/// A namespace as the resource manager has described it.
#[derive(Debug)]
pub struct NamespaceRegistration {
    /// Its ranks, their placement and its job-level values.
    pub job: JobSpec,
    /// The name of each node, by `NodeId`.
    pub hostnames: Vec<String>,
    /// Whether the job continues after a rank or a node has failed.
    pub is_recoverable: bool,
}

/// The value of `PMIX_NODE_MAP` for a list such as `a,b`, or of `PMIX_PROC_MAP` for `0-2;3,4`.
pub fn encode_map(list: &str) -> String {
    format!("{RAW_PREFIX}{list}")
}

/// Returns the list in a map, which is a string or a `pmix_regex2_t` of this library.
pub fn decode_map(map: &Value) -> Option<&str> {
    match map {
        Value::Record(DataType::REGEX2, fields)
            if fields.first()?.as_str() == RAW_PREFIX.strip_suffix(':') =>
        {
            str::from_utf8(fields.get(1)?.as_bytes()?).ok()?.split('\0').next()
        }
        _ => map.as_str().map(|text| text.strip_prefix(RAW_PREFIX).unwrap_or(text)),
    }
}

impl NamespaceRegistration {
    /// Adds those of the job-level `defaults` whose keys the namespace lacks.
    pub(super) fn add_defaults(&mut self, defaults: &[Info]) {
        for Info { key, value, .. } in defaults {
            if !self.job.info.iter().any(|entry| entry.0 == Rank::WILDCARD && entry.1 == **key) {
                self.job.info.push((Rank::WILDCARD, key.to_string(), value.clone()));
            }
        }
    }
}

/// Parses the `info` of the namespace `name`. Without node and process maps, the namespace consists
/// of `local_size` ranks on this node.
pub fn parse_registration(
    name: &str,
    local_size: u32,
    info: &[Info],
) -> Result<NamespaceRegistration> {
    let mut entries = Vec::new();
    flatten_info(Rank::WILDCARD, info.iter(), &mut entries)?;
    let find = |key| {
        entries
            .iter()
            .find(|entry| entry.0 == Rank::WILDCARD && entry.1 == key)
            .map(|entry| entry.2)
    };
    let map = |key, raw_key| decode_map(find(key).or_else(|| find(raw_key))?);

    let maps = (map(keys::NODE_MAP, keys::NODE_MAP_RAW), map(keys::PROC_MAP, keys::PROC_MAP_RAW));
    let (hostnames, proc_map): (Vec<String>, _) = match maps {
        (Some(names), Some(ranks)) => {
            (names.split(',').map(str::to_owned).collect(), parse_proc_map(ranks)?)
        }
        (None, None) if local_size <= limits::RANKS => {
            let hostname = super::get_hostname();
            (vec![hostname], ProcMap::from_rank_counts([(NodeId(0), local_size)]))
        }
        _ => return Err(Status::ERR_BAD_PARAM),
    };
    if hostnames.len() > limits::NODES as usize
        || proc_map.nodes().any(|node| node.0 as usize >= hostnames.len())
    {
        return Err(Status::ERR_BAD_PARAM);
    }

    let is_recoverable = find(keys::JOB_RECOVERABLE).and_then(Value::as_flag) == Some(true);
    let mut app_starts = BTreeMap::from([(Some(0), Rank(0))]);
    for &(rank, _, app) in
        entries.iter().filter(|entry| entry.0.is_valid() && entry.1 == keys::APPNUM)
    {
        let start = app_starts.entry(app.as_integer()).or_insert(rank);
        *start = rank.min(*start);
    }
    let is_slurm = HostKind::from_namespace(name) == HostKind::Slurm;
    let is_derived =
        |key| DERIVED_KEYS.contains(&key) || is_slurm && OVERRIDABLE_KEYS.contains(&key);
    let retained = entries.into_iter().filter(|entry| !is_derived(entry.1));
    let job = JobSpec {
        id: JobId(0),
        namespace: name.to_owned(),
        proc_map,
        app_starts: app_starts.into_values().collect(),
        info: retained.map(|(rank, key, value)| (rank, key.to_owned(), value.clone())).collect(),
    };
    Ok(NamespaceRegistration { job, hostnames, is_recoverable })
}

/// Lists each value with the rank that it is about.
fn flatten_info<'a>(
    rank: Rank,
    infos: impl Iterator<Item = &'a Info>,
    entries: &mut Vec<(Rank, &'a str, &'a Value)>,
) -> Result {
    for Info { key, value, .. } in infos {
        match &**key {
            keys::SESSION_INFO_ARRAY | keys::JOB_INFO_ARRAY => {
                flatten_info(rank, value.infos(), entries)?
            }
            keys::PROC_INFO_ARRAY => {
                let rank = value.infos().find(|info| info.key == keys::RANK);
                let rank = rank.and_then(|info| info.value.as_integer()?.try_into().ok());
                flatten_info(Rank(rank.ok_or(Status::ERR_BAD_PARAM)?), value.infos(), entries)?;
            }
            key => entries.push((rank, key, value)),
        }
    }
    Ok(())
}

/// Parses a `PMIX_PROC_MAP`, which must list each rank from 0 up exactly once.
fn parse_proc_map(map: &str) -> Result<ProcMap> {
    let mut ranges = Vec::new();
    for (node, list) in (0..).map(NodeId).zip(map.split(';')) {
        for range in list.split(',').filter(|range| !range.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let parse_rank = |text: &str| {
                text.parse::<u32>()
                    .ok()
                    .filter(|&rank| rank < limits::RANKS)
                    .ok_or(Status::ERR_BAD_PARAM)
            };
            ranges.push((parse_rank(first)?, parse_rank(last)?, node));
        }
    }
    ranges.sort_unstable();
    let check_contiguous =
        |next, &(first, last, _)| (first == next && first <= last).then_some(last + 1);
    ranges.iter().try_fold(0, check_contiguous).ok_or(Status::ERR_BAD_PARAM)?;
    Ok(ProcMap::from_rank_counts(
        ranges.into_iter().map(|(first, last, node)| (node, last - first + 1)),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_proc_map_requires_each_rank_exactly_once() {
        assert_eq!(parse_proc_map("0,3;;1-2"), Ok(ProcMap::from_iter([0, 2, 2, 0].map(NodeId))));
        for invalid in ["1", "0;0", "0,2", "0,2-1", "0;x", "0-4294967295"] {
            assert_eq!(parse_proc_map(invalid), Err(Status::ERR_BAD_PARAM), "{invalid}");
        }
    }
}
