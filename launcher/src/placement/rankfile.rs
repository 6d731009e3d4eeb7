//! Parses a rankfile, whose lines look like `rank 0=a slot=1:0-2`.

use std::{collections::BTreeMap, io, path::Path};

use wireup_topology::{CpuSelection, ParseSelectionError};

use crate::hosts::{Host, HostListError, identity::strip_user, parse_list};
use crate::text_file::{number_lines, read_text_file};

/// A rankfile is invalid.
#[derive(Debug, thiserror::Error)]
pub enum RankfileError {
    /// The file cannot be read.
    #[error(transparent)]
    Read(#[from] io::Error),
    /// The line with this number has this error.
    #[error("line {0}: {1}")]
    OnLine(usize, Box<Self>),
    /// A line has the wrong form.
    #[error("expected `rank N=HOST slot=LIST`")]
    Syntax,
    /// A host name is invalid.
    #[error(transparent)]
    Host(#[from] HostListError),
    /// A slot list is invalid.
    #[error(transparent)]
    Slots(#[from] ParseSelectionError),
    /// `+nK` exceeds the host list, which has this many hosts.
    #[error("the relative host index is out of range for a list of {0}")]
    RelativeHost(usize),
    /// This rank has two lines.
    #[error("rank {0} is listed twice")]
    Duplicate(usize),
    /// This rank has no line, although a later rank has one or the file is empty.
    #[error("rank {0} is not listed")]
    Missing(usize),
}

/// The host and the CPUs of one rank.
pub type RankEntry = (Host, Option<CpuSelection>);

/// Returns the entries of the file at `path` in rank order. `hosts` is the job's host list.
pub fn read_rankfile(path: &Path, hosts: &[Host]) -> Result<Vec<RankEntry>, RankfileError> {
    /// A line of 100 bytes for each of ten million ranks.
    const MAX_FILE_BYTES: u64 = 1 << 30;
    parse_rankfile(&read_text_file(path, MAX_FILE_BYTES)?, hosts)
}

pub fn parse_rankfile(text: &str, hosts: &[Host]) -> Result<Vec<RankEntry>, RankfileError> {
    // A PBS node file lists a host once for each slot.
    let mut hosts_by_name = BTreeMap::new();
    let is_first = |host: &&Host| {
        let name = strip_user(&host.name).to_ascii_lowercase();
        hosts_by_name.insert(name, (*host).clone()).is_none()
    };
    let distinct_hosts: Vec<&Host> = hosts.iter().filter(is_first).collect();
    let find_host = |name: &str| match name.to_ascii_lowercase().strip_prefix("+n") {
        Some(index) => {
            let host =
                distinct_hosts.get(index.parse::<usize>().map_err(|_| RankfileError::Syntax)?);
            host.map(|&host| host.clone()).ok_or(RankfileError::RelativeHost(distinct_hosts.len()))
        }
        None => match hosts_by_name.get(&name.to_ascii_lowercase()) {
            Some(host) => Ok(host.clone()),
            None => <[Host; 1]>::try_from(parse_list(name)?)
                .map(|[host]| host)
                .map_err(|_| RankfileError::Syntax),
        },
    };

    let mut entries = BTreeMap::new();
    let mut parse_line = |line: &str| {
        let line = line.split('#').next().unwrap_or_default().replace('=', " ");
        let (rank, name, slots) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => return Ok(()),
            [keyword, rank, name, ref rest @ ..] if keyword.eq_ignore_ascii_case("rank") => {
                match rest {
                    [] => (rank, name, None),
                    [key, list @ ..] if ["slot", "slots"].contains(&&*key.to_ascii_lowercase()) => {
                        (rank, name, Some(list.join(" ").parse()?))
                    }
                    _ => return Err(RankfileError::Syntax),
                }
            }
            _ => return Err(RankfileError::Syntax),
        };
        let rank: usize = rank.parse().map_err(|_| RankfileError::Syntax)?;
        entries
            .insert(rank, (find_host(name)?, slots))
            .map_or(Ok(()), |_| Err(RankfileError::Duplicate(rank)))
    };
    for (number, line) in number_lines(text) {
        parse_line(line).map_err(|error| RankfileError::OnLine(number, error.into()))?;
    }
    match (0..entries.len().max(1)).find(|rank| !entries.contains_key(rank)) {
        Some(rank) => Err(RankfileError::Missing(rank)),
        None => Ok(entries.into_values().collect()),
    }
}
