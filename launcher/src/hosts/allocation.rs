//! The hosts that a batch scheduler allocated to this job.

use std::{env, iter, num::NonZeroU16, path::Path};

use super::{
    Host, HostListError, HostOrigin, MAX_HOSTS, list::read_file_with, parse_list, read_file,
};

const SLURM_NODES_VARIABLE: &str = "SLURM_JOB_NODELIST";

/// Converts the value of a scheduler's variable.
type AllocationReader = fn(&str) -> Result<Vec<Host>, HostListError>;

/// The variables of Slurm, PBS, Grid Engine and LSF, in order of precedence.
const SCHEDULER_VARIABLES: [(&str, AllocationReader); 6] = [
    (SLURM_NODES_VARIABLE, read_slurm_hosts),
    ("PBS_NODEFILE", |path| read_file(Path::new(path))),
    ("PE_HOSTFILE", |path| read_file_with(Path::new(path), parse_grid_engine_hosts)),
    ("LSB_MCPU_HOSTS", parse_lsf_hosts),
    ("LSB_DJOB_HOSTFILE", |path| read_file(Path::new(path))),
    ("LSB_HOSTS", |names| parse_list(&names.replace(' ', ","))),
];

/// Returns whether this process runs inside a Slurm allocation.
pub fn is_inside_slurm() -> bool {
    env::var_os(SLURM_NODES_VARIABLE).is_some()
}

/// Returns whether this process runs inside an LSF allocation.
pub fn is_inside_lsf() -> bool {
    SCHEDULER_VARIABLES
        .iter()
        .any(|(name, _)| name.starts_with("LSB_") && env::var_os(name).is_some())
}

/// Returns the hosts and slots of the enclosing allocation, if there is one.
pub fn read_allocation() -> Result<Option<Vec<Host>>, HostListError> {
    let Some((name, hosts)) = SCHEDULER_VARIABLES.iter().find_map(|(name, read_hosts)| {
        Some((name, read_hosts(&env::var_os(name)?.to_string_lossy())))
    }) else {
        return Ok(None);
    };
    let hosts = hosts.map_err(|error| HostListError::InAllocation(name, error.into()))?;
    let mark_allocated =
        |host| Host { may_oversubscribe: false, origin: HostOrigin::Scheduler, ..host };
    Ok(Some(hosts.into_iter().map(mark_allocated).collect()))
}

/// Parses lines of a host, its slots, its queue and its processors.
fn parse_grid_engine_hosts(text: &str) -> Result<Vec<Host>, HostListError> {
    parse_pairs(text.lines().map(|line| Vec::from_iter(line.split_whitespace())))
}

/// Parses alternating hosts and slot counts.
fn parse_lsf_hosts(text: &str) -> Result<Vec<Host>, HostListError> {
    parse_pairs(Vec::from_iter(text.split_whitespace()).chunks(2).map(<[_]>::to_vec))
}

/// Parses `records` that start with a host and its slots.
fn parse_pairs<'a>(
    records: impl Iterator<Item = Vec<&'a str>>,
) -> Result<Vec<Host>, HostListError> {
    let entries = records.map(|words| match words[..] {
        [] => Ok(String::new()),
        [name] => Err(HostListError::MissingSlotCount(name.into())),
        [name, slots, ..] => Ok(format!("{name} slots={slots},")),
    });
    parse_list(&entries.collect::<Result<String, _>>()?)
}

fn read_slurm_hosts(nodes: &str) -> Result<Vec<Host>, HostListError> {
    let counts = env::var("SLURM_TASKS_PER_NODE").or_else(|_| env::var("SLURM_JOB_CPUS_PER_NODE"));
    parse_slurm_hosts(nodes, counts.ok().as_deref())
}

fn parse_slurm_hosts(nodes: &str, counts: Option<&str>) -> Result<Vec<Host>, HostListError> {
    let hosts = parse_list(nodes)?;
    let Some(counts) = counts else { return Ok(hosts) };
    let slot_counts = parse_slurm_counts(counts)
        .filter(|slot_counts| slot_counts.len() == hosts.len())
        .ok_or_else(|| HostListError::InvalidSlurmCounts(counts.into(), hosts.len()))?;
    Ok(iter::zip(hosts, slot_counts).map(|(host, slots)| Host { slots, ..host }).collect())
}

/// Expands counts such as `2(x3),1`.
fn parse_slurm_counts(text: &str) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for item in text.split(',') {
        let (count, repeats) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        let repeats =
            repeats.parse().ok().filter(|&repeats| repeats <= MAX_HOSTS - counts.len())?;
        counts.extend(iter::repeat_n(u32::from(count.parse::<NonZeroU16>().ok()?.get()), repeats));
    }
    Some(counts)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hosts::list::format_hosts;

    #[test]
    fn parse_grid_engine_hosts_reads_the_first_two_columns() {
        let hosts = parse_grid_engine_hosts("a 2 all.q@a UNDEFINED\n\nb.x 16 long.q@b.x 0,1:0,2\n");
        assert_eq!(format_hosts(&hosts.unwrap()), "a*2 b.x*16");
    }

    #[test]
    fn parse_lsf_hosts_requires_a_count_for_each_host() {
        assert_eq!(format_hosts(&parse_lsf_hosts("a 2 b 16 ").unwrap()), "a*2 b*16");
        assert_eq!(parse_lsf_hosts("a 2 b").unwrap_err().to_string(), "\"b\" has no slot count");
        assert!(parse_lsf_hosts("a b").is_err());
    }

    #[test]
    fn parse_slurm_hosts_expands_repeated_counts() {
        let hosts = parse_slurm_hosts("n[1-3],gpu7", Some("2(x3),16")).unwrap();
        let slots: Vec<_> = hosts.iter().map(|host| (host.name.as_str(), host.slots)).collect();
        assert_eq!(slots, [("n1", 2), ("n2", 2), ("n3", 2), ("gpu7", 16)]);
    }

    #[test]
    fn parse_slurm_hosts_rejects_counts_that_do_not_match_the_nodes() {
        for counts in ["2", "2(x3)", "2(x99999999999)", "two,2", "0,2"] {
            let error = parse_slurm_hosts("n[1-2]", Some(counts)).unwrap_err();
            assert!(error.to_string().contains(counts));
        }
    }
}
