//! Parses a request into its `KEY=VALUE` pairs.

use std::borrow::Cow;

use wireup_types::Status;

use crate::error::CommandResult;

/// The size of the decimal length, padded with spaces, that precedes each PMI-2 message.
pub const LENGTH_BYTES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// PMI-1: `cmd=NAME KEY=VALUE ...` on one line.
    Words,
    /// PMI-1: `mcmd=NAME`, one pair on each line, and `endcmd`.
    Lines,
    /// PMI-2: the length, and `cmd=NAME;KEY=VALUE;...`. A semicolon in a value is doubled.
    Fields,
}

pub type Pair<'a> = (&'a str, Cow<'a, str>);

#[derive(Debug)]
pub struct Request<'a> {
    pub syntax: Syntax,
    pub pairs: Vec<Pair<'a>>,
    pub size_bytes: usize,
}

impl<'a> Request<'a> {
    pub fn parse(syntax: Syntax, text: &'a str) -> Self {
        let pairs = match syntax {
            Syntax::Words => parse_words(text),
            Syntax::Lines => (text.split('\n').filter_map(|line| line.split_once('=')))
                .map(|(key, value)| (key, value.into()))
                .collect(),
            Syntax::Fields => parse_fields(text),
        };
        Self { syntax, pairs, size_bytes: text.len() }
    }

    /// The name of the command, or an empty string if there is none.
    pub fn command(&self) -> &str {
        self.get("cmd").unwrap_or_default()
    }

    /// Returns the first value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        find_value(&self.pairs, key)
    }

    /// Returns the first value of `key`, or `ERR_BAD_PARAM` if it is missing.
    pub fn get_required(&self, key: &str) -> CommandResult<&str> {
        self.get(key).ok_or(Status::ERR_BAD_PARAM)
    }
}

/// Returns the first value of `key` in `pairs`.
pub fn find_value<'a>(pairs: &'a [Pair<'_>], key: &str) -> Option<&'a str> {
    pairs.iter().find(|(name, _)| *name == key).map(|(_, value)| &**value)
}

/// Values keep their backslashes, so that a client reads back exactly what it has written.
fn parse_words(mut text: &str) -> Vec<Pair<'_>> {
    let mut pairs = Vec::new();
    while let Some((words, rest)) = text.split_once('=') {
        let key = words.split_ascii_whitespace().next_back().unwrap_or_default();
        let mut is_escaped = false;
        let is_separator = |byte: u8| {
            let was_escaped = is_escaped;
            is_escaped = !was_escaped && byte == b'\\';
            !was_escaped && byte.is_ascii_whitespace()
        };
        let value_end = match key {
            // These come last on the line, and may contain spaces.
            "value" | "message" => None,
            _ => rest.bytes().position(is_separator),
        };
        let value;
        (value, text) = rest.split_at(value_end.unwrap_or(rest.len()));
        pairs.push((key, value.into()));
    }
    pairs
}

fn parse_fields(mut text: &str) -> Vec<Pair<'_>> {
    let mut pairs = Vec::new();
    while let Some((key, rest)) = text.split_once('=') {
        let find_semicolon = |start| rest[start..].find(';').map_or(rest.len(), |end| start + end);
        let mut value_end = find_semicolon(0);
        while rest[value_end..].starts_with(";;") {
            value_end = find_semicolon(value_end + 2);
        }
        let value = &rest[..value_end];
        let is_escaped = value.contains(';');
        pairs.push((key, if is_escaped { value.replace(";;", ";").into() } else { value.into() }));
        text = rest.get(value_end + 1..).unwrap_or_default();
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_pairs(syntax: Syntax, text: &str, expected: &[(&str, &str)]) {
        let request = Request::parse(syntax, text);
        let actual = Vec::from_iter(request.pairs.iter().map(|(key, value)| (*key, &**value)));
        assert_eq!(actual, expected);
    }

    #[test]
    fn parse_keeps_escaped_and_trailing_spaces_of_pmi_1() {
        let expected = [("cmd", "put"), ("key", r"a\ b\\"), ("port", ""), ("value", "c d=e ")];
        assert_pairs(Syntax::Words, r"cmd=put  key=a\ b\\ flag port= value=c d=e ", &expected);
    }

    #[test]
    fn parse_unescapes_semicolons_of_pmi_2() {
        let expected = [("cmd", "kvs-put"), ("jobid", ""), ("key", ";"), ("value", "a;b=c;")];
        assert_pairs(Syntax::Fields, "cmd=kvs-put;jobid=;key=;;;value=a;;b=c;;;", &expected);
    }
}
