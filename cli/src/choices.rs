//! Parses a flag that takes one of several names.

use clap::builder::{PossibleValuesParser, TypedValueParser};

/// Accepts the names in `table`, and lists them in the help.
pub fn build_choice_parser<T: Copy + Send + Sync>(
    table: &'static [(&str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(table.iter().map(|&(name, _)| name)).try_map(move |given| {
        table
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(&given))
            .map(|&(_, value)| value)
            .ok_or("unknown")
    })
}
