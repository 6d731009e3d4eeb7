//! CPU sets, their text format, and thread affinity.

use std::{fmt, fs, io, str::FromStr};

use fixedbitset::FixedBitSet;
use rustix::thread::{self, Pid};
use serde::{Deserialize, Serialize};

/// A set of hardware threads, by their kernel indices. The text format is a list such as `0-3,8`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CpuSet(FixedBitSet);

/// A string is not a valid CPU list.
#[derive(Debug, thiserror::Error)]
#[error("expected a list of CPUs, such as 0-3,8")]
pub struct ParseCpuListError;

impl CpuSet {
    /// The exclusive upper bound of CPU indices. An infinite set is truncated at this index.
    pub const LIMIT: usize = 1 << 16;

    /// Returns the CPU indices in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.ones()
    }

    /// Returns the number of CPUs.
    pub fn len(&self) -> usize {
        self.0.count_ones(..)
    }

    /// Returns whether the set is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_clear()
    }

    /// Returns whether the two sets have a CPU in common.
    pub fn intersects(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }

    /// Returns whether every CPU of `self` is in `other`.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    /// Returns the CPUs that are in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    /// Returns the CPUs that are in any of `sets`.
    pub fn union_of<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut union = FixedBitSet::new();
        sets.into_iter().for_each(|set| union.union_with(&set.0));
        Self(union)
    }

    /// Returns the affinity of the calling thread.
    pub fn of_this_thread() -> io::Result<Self> {
        Self::get_affinity(None)
    }

    /// Returns the union of the affinities of all threads of this process.
    pub fn of_this_process() -> io::Result<Self> {
        let mut union = Self::of_this_thread()?;
        for task in fs::read_dir("/proc/self/task")? {
            let thread_id = task?
                .file_name()
                .to_str()
                .and_then(|thread_id| Pid::from_raw(thread_id.parse().ok()?));
            // A thread may exit during the scan.
            union.0.union_with(&Self::get_affinity(thread_id).unwrap_or_default().0);
        }
        Ok(union)
    }

    fn get_affinity(thread_id: Option<Pid>) -> io::Result<Self> {
        let mask = thread::sched_getaffinity(thread_id)?;
        let members = (0..thread::CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu));
        Ok(members.take(mask.count() as usize).collect())
    }

    /// Sets the affinity of the calling thread. Processes that the thread starts later inherit it.
    pub fn bind_this_thread(&self) -> io::Result<()> {
        let mut mask = thread::CpuSet::new();
        self.iter().take_while(|&cpu| cpu < thread::CpuSet::MAX_CPU).for_each(|cpu| mask.set(cpu));
        Ok(thread::sched_setaffinity(None, &mask)?)
    }

    /// Formats the set as a `PMIX_CPUSET` value, such as `hwloc:0-3,8`.
    pub fn to_pmix(&self) -> String {
        format!("hwloc:{self}")
    }

    /// Parses the format of [`to_pmix`](Self::to_pmix).
    pub fn from_pmix(text: &str) -> Result<Self, ParseCpuListError> {
        match text.split_once(':') {
            Some((source, list)) if source.eq_ignore_ascii_case("hwloc") => list.parse(),
            _ => Err(ParseCpuListError),
        }
    }
}

impl PartialEq for CpuSet {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl FromStr for CpuSet {
    type Err = ParseCpuListError;

    fn from_str(list: &str) -> Result<Self, ParseCpuListError> {
        let parse_index = |text: &str| {
            text.parse().ok().filter(|&index| index < Self::LIMIT).ok_or(ParseCpuListError)
        };
        let mut set = FixedBitSet::new();
        for range in list.split_terminator(',') {
            let (first, last) = match range.split_once('-') {
                None => (parse_index(range)?, parse_index(range)?),
                Some((first, "")) => (parse_index(first)?, Self::LIMIT - 1),
                Some((first, last)) => (parse_index(first)?, parse_index(last)?),
            };
            if first > last {
                return Err(ParseCpuListError);
            }
            set.grow(last + 1);
            set.insert_range(first..last + 1);
        }
        Ok(Self(set))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<usize> = self.iter().collect();
        let ranges = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|range| match range {
            [first, .., last] => format!("{first}-{last}"),
            _ => range[0].to_string(),
        });
        f.pad(&ranges.collect::<Vec<_>>().join(","))
    }
}

impl From<CpuSet> for String {
    fn from(cpus: CpuSet) -> Self {
        cpus.to_string()
    }
}

impl TryFrom<String> for CpuSet {
    type Error = ParseCpuListError;

    fn try_from(list: String) -> Result<Self, ParseCpuListError> {
        list.parse()
    }
}
