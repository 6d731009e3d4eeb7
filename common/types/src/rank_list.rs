//! Formats a set of processes as ranks on hosts, such as `ranks 0-2,5 on a; rank 7 on b`.

use std::{collections::BTreeMap, ops::Range};

use crate::{IdMap, JobId, JobInfo, Members, NodeId, ProcMap};

/// How many hosts, or rank ranges on one host, a message lists before it counts the rest.
pub const MAX_LISTED_ITEMS: usize = 8;

/// Maps processes to hosts.
pub trait ProcLocator {
    /// Returns the process map of `job`, or `None` if `job` is unknown.
    fn proc_map(&self, job: JobId) -> Option<&ProcMap>;
    /// Returns the name of `job`, which is known. The first job's name is never printed.
    fn job_name(&self, job: JobId) -> String;
    /// Returns the host name of a `node` that occurs in a process map.
    fn hostname(&self, node: NodeId) -> &str;
}

impl ProcLocator for IdMap<JobId, JobInfo> {
    fn proc_map(&self, job: JobId) -> Option<&ProcMap> {
        self.get(job).map(|info| &info.proc_map)
    }

    fn job_name(&self, job: JobId) -> String {
        self[job].namespace.to_string()
    }

    fn hostname(&self, node: NodeId) -> &str {
        &self[JobId(0)].hostnames[node.0 as usize]
    }
}

/// The form of a rank list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankListStyle {
    /// For a sentence: `ranks 0-2,5 on a; rank 7 on b`, truncated after [`MAX_LISTED_ITEMS`].
    Message,
    /// For a status listing: `0-2,5 on a; 7 on b`, never truncated.
    Listing,
}

impl Members {
    /// Splits the set into rank ranges that each lie on one node. Unknown processes are omitted.
    pub fn split_by_node(
        &self,
        locator: &impl ProcLocator,
    ) -> impl Iterator<Item = (NodeId, JobId, Range<u32>)> {
        self.ranges().flat_map(|(job, ranks)| {
            let ranges = locator.proc_map(job).map(|proc_map| proc_map.split_by_node(ranks));
            ranges.into_iter().flatten().map(move |(node, ranks)| (node, job, ranks))
        })
    }

    /// Formats the set by job and host. Ranks of a spawned job are followed by `of NAME`.
    pub fn format_by_host(&self, locator: &impl ProcLocator, style: RankListStyle) -> String {
        let mut ranges_by_host = BTreeMap::<_, Vec<_>>::new();
        for (node, job, ranks) in self.split_by_node(locator) {
            ranges_by_host.entry((job, node)).or_default().push(ranks);
        }
        let max_items = match style {
            RankListStyle::Message => MAX_LISTED_ITEMS,
            RankListStyle::Listing => usize::MAX,
        };
        let hosts = ranges_by_host.into_iter().map(|((job, node), ranges)| {
            let noun = match (style, ranges.as_slice()) {
                (RankListStyle::Listing, _) => "",
                (RankListStyle::Message, [range]) if range.len() == 1 => "rank ",
                (RankListStyle::Message, _) => "ranks ",
            };
            let ranks = join_truncated(ranges.iter().map(format_range), ",", max_items);
            let job_suffix = match job {
                JobId(0) => String::new(),
                _ => format!(" of {}", locator.job_name(job)),
            };
            format!("{noun}{ranks}{job_suffix} on {}", locator.hostname(node))
        });
        join_truncated(hosts, "; ", max_items)
    }
}

fn format_range(ranks: &Range<u32>) -> String {
    match ranks.len() {
        1 => ranks.start.to_string(),
        _ => format!("{}-{}", ranks.start, ranks.end - 1),
    }
}

/// Joins the first `max_items` of `items` with `separator`, and appends `and N more` for the rest.
pub fn join_truncated(
    mut items: impl Iterator<Item = String>,
    separator: &str,
    max_items: usize,
) -> String {
    let listed = items.by_ref().take(max_items).collect::<Vec<_>>().join(separator);
    match items.count() {
        0 => listed,
        omitted_count => format!("{listed} and {omitted_count} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::{RankListStyle::*, *};

    /// A job with `ranks_per_node` consecutive ranks on each of ten nodes.
    fn create_job(namespace: &str, ranks_per_node: u32) -> JobInfo {
        JobInfo {
            namespace: namespace.into(),
            proc_map: ProcMap::from_rank_counts((0..10).map(|node| (NodeId(node), ranks_per_node))),
            app_starts: Vec::new(),
            hostnames: (0..10).map(|node| format!("n{node}")).collect(),
            ranks_before: Default::default(),
        }
    }

    #[test]
    fn format_by_host_groups_ranks_by_job_and_host() {
        let jobs = [create_job("parent", 6), create_job("child", 1)];
        let jobs = &IdMap::from_iter((0..).map(JobId).zip(jobs));
        let ranges = [(0, 0..3), (0, 5..7), (1, 2..3), (2, 0..1)];
        let members = Members::from_iter(ranges.map(|(job, ranks)| (JobId(job), ranks)));
        assert_eq!(
            members.format_by_host(jobs, Message),
            "ranks 0-2,5 on n0; rank 6 on n1; rank 2 of child on n2"
        );
        assert_eq!(members.format_by_host(jobs, Listing), "0-2,5 on n0; 6 on n1; 2 of child on n2");
    }

    #[test]
    fn format_by_host_truncates_only_messages() {
        let jobs = &IdMap::from_iter([(JobId(0), create_job("parent", 1))]);
        let members = Members::from_iter([(JobId(0), 0..10)]);
        assert!(members.format_by_host(jobs, Message).ends_with("; rank 7 on n7 and 2 more"));
        assert!(members.format_by_host(jobs, Listing).ends_with("; 8 on n8; 9 on n9"));
    }
}
