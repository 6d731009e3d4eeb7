//! Host ranges in the syntax of Slurm and pdsh: `n[01-04,7]`.

use std::ops::RangeInclusive;

use super::{HostListError, MAX_HOSTS, MAX_NAME_BYTES};

/// Splits `text` at each separator that is outside brackets, and omits empty parts.
pub fn split_outside_brackets(
    text: &str,
    is_separator: impl Fn(char) -> bool,
) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    text.split(move |c| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        !in_brackets && is_separator(c)
    })
    .filter(|part| !part.is_empty())
}

/// Returns the names in a comma-separated list of patterns.
pub fn expand_list(list: &str) -> Result<Vec<String>, HostListError> {
    let names = split_outside_brackets(list, |c| c == ',').map(expand_pattern);
    Ok(names.collect::<Result<Vec<_>, _>>()?.concat())
}

/// Returns the names that `pattern` denotes, in order.
pub fn expand_pattern(pattern: &str) -> Result<Vec<String>, HostListError> {
    // The size is checked before any name is built, because a short pattern can denote many.
    let (mut groups, mut remainder) = (Vec::new(), pattern);
    let (mut name_count, mut max_name_len) = (1usize, 0);
    while let Some((prefix, tail)) = remainder.split_once('[') {
        let (list, tail) =
            tail.split_once(']').ok_or_else(|| HostListError::UnclosedBracket(pattern.into()))?;
        let parse_range = |text: &str| {
            NumberRange::parse(text)
                .ok_or_else(|| HostListError::InvalidRange(pattern.into(), text.into()))
        };
        let ranges = list.split(',').map(parse_range).collect::<Result<Vec<_>, _>>()?;
        name_count = name_count.saturating_mul(ranges.iter().map(NumberRange::count).sum());
        max_name_len += prefix.len() + ranges.iter().map(NumberRange::max_width).max().unwrap_or(0);
        groups.push((prefix, ranges));
        remainder = tail;
    }
    if name_count > MAX_HOSTS {
        return Err(HostListError::PatternTooLarge(pattern.into()));
    }
    if max_name_len + remainder.len() > MAX_NAME_BYTES {
        return Err(HostListError::NameTooLong(pattern.into()));
    }

    let mut names = vec![String::new()];
    for (prefix, ranges) in groups {
        let suffixes = Vec::from_iter(ranges.iter().flat_map(|range| range.format_numbers(prefix)));
        match &suffixes[..] {
            [suffix] => names.iter_mut().for_each(|name| *name += suffix),
            _ => {
                let append_each = |name: &String| {
                    Vec::from_iter(suffixes.iter().map(|suffix| name.clone() + suffix))
                };
                names = names.iter().flat_map(append_each).collect();
            }
        }
    }
    Ok(names.into_iter().map(|name| name + remainder).collect())
}

/// Numbers such as `01-04` or `7`, zero-padded to the width of the first.
struct NumberRange {
    numbers: RangeInclusive<u32>,
    width: usize,
}

impl NumberRange {
    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let numbers = first.trim().parse().ok()?..=last.trim().parse().ok()?;
        (!numbers.is_empty()).then_some(Self { numbers, width: first.trim().len() })
    }

    fn count(&self) -> usize {
        (self.numbers.end() - self.numbers.start()) as usize + 1
    }

    fn max_width(&self) -> usize {
        self.width.max(self.numbers.end().to_string().len())
    }

    fn format_numbers(&self, prefix: &str) -> impl Iterator<Item = String> {
        self.numbers
            .clone()
            .map(move |number| format!("{prefix}{number:0width$}", width = self.width))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expand_pattern_keeps_padding_and_multiplies_groups() {
        assert_eq!(expand_pattern("n[08-10,3]").unwrap(), ["n08", "n09", "n10", "n3"]);
        assert_eq!(
            expand_pattern("r[1-2]n[0,1].x").unwrap(),
            ["r1n0.x", "r1n1.x", "r2n0.x", "r2n1.x"]
        );
        assert_eq!(expand_pattern("plain").unwrap(), ["plain"]);
    }

    #[test]
    fn expand_pattern_rejects_malformed_and_oversized_ranges() {
        for pattern in ["n[1-", "n[]", "n[3-1]", "n[a-c]", "n[0-4294967295]", "[0-999][0-999]"] {
            assert!(expand_pattern(pattern).unwrap_err().to_string().contains(pattern));
        }
    }

    #[test]
    fn expand_pattern_rejects_a_long_name_before_expansion() {
        let (zeros, ones) = ("0".repeat(1 << 20), "[1]".repeat(1 << 16));
        for pattern in
            [format!("n{zeros}[0-99999]"), format!("n[{zeros}]"), format!("[0-99]{ones}")]
        {
            assert!(
                expand_pattern(&pattern).unwrap_err().to_string().ends_with("limit of 255 bytes")
            );
        }
        assert_eq!(
            expand_pattern(&format!("{}[9-10]", &zeros[..253])).unwrap()[1].len(),
            MAX_NAME_BYTES
        );
    }

    #[test]
    fn split_outside_brackets_ignores_commas_inside_brackets() {
        assert_eq!(
            split_outside_brackets("a[1,2]:3,,b", |c| c == ',').collect::<Vec<_>>(),
            ["a[1,2]:3", "b"]
        );
    }
}
