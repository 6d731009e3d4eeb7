//! The CPUs that a user lists explicitly.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::CpuSet;

/// A string is not a valid [`IndexList`] or [`CpuSelection`].
#[derive(Debug, thiserror::Error)]
#[error("expected indices such as 0-3,8, but found {0:?}")]
pub struct ParseSelectionError(String);

/// Distinct indices in the order in which the user wrote them, such as `8,0-3`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexList(pub(super) Vec<usize>);

impl FromStr for IndexList {
    type Err = ParseSelectionError;

    fn from_str(text: &str) -> Result<Self, ParseSelectionError> {
        let mut seen = fixedbitset::FixedBitSet::with_capacity(CpuSet::LIMIT);
        let mut indices = Vec::new();
        for range in text.split(',').map(str::trim) {
            let members = range.parse::<CpuSet>().ok().filter(|_| !range.ends_with('-'));
            let members = members.filter(|members| !members.is_empty());
            let members = members.ok_or_else(|| ParseSelectionError(text.into()))?;
            indices.extend(members.iter().filter(|&index| !seen.put(index)));
        }
        Ok(Self(indices))
    }
}

/// The CPUs of one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CpuSelection {
    /// Hardware threads, by their kernel indices.
    Physical(CpuSet),
    /// Pairs of packages and of units within each, by their logical indices. `None` stands for the
    /// whole host as one package, or for all units.
    Logical(Vec<(Option<IndexList>, Option<IndexList>)>),
}

/// Parses the slot list of a rankfile, such as `0-3`, `1:0-2`, `0:*`, `P1` or `0:1;1:1`.
impl FromStr for CpuSelection {
    type Err = ParseSelectionError;

    fn from_str(text: &str) -> Result<Self, ParseSelectionError> {
        let parse_list = |list: &str| (list.trim() != "*").then(|| list.parse()).transpose();
        let parse_term = |term: &str| {
            let term = term.trim();
            let without_prefix = term.strip_prefix(['P', 'p', 'S', 's']);
            match (without_prefix.unwrap_or(term).split_once(':'), without_prefix) {
                (Some((packages, units)), _) => {
                    Ok((parse_list(packages)?, parse_list(units.trim_start_matches(['C', 'c']))?))
                }
                (None, Some(packages)) => Ok((parse_list(packages)?, None)),
                (None, None) => Ok((None, parse_list(term)?)),
            }
        };
        text.split(';').map(parse_term).collect::<Result<_, _>>().map(Self::Logical)
    }
}
