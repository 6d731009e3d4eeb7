//! How another launcher's flag, parameter or variable maps to wireup's flags.

use std::{
    ffi::{OsStr, OsString},
    iter,
};

/// One of wireup's flags with its values.
#[derive(Clone, Debug, PartialEq)]
pub struct Flag {
    /// The long name, without dashes.
    pub name: String,
    pub values: Vec<OsString>,
}

/// The translation of a setting.
#[derive(Clone, Copy)]
pub enum Action {
    /// It stands for these flags, in which `{0}` and `{1}` are its values.
    Rewrite(&'static str),
    /// Like `Rewrite` if its value is true, and like `Ignore` otherwise.
    RewriteIfTrue(&'static str),
    /// The action depends on its value.
    Select(fn(&str) -> Action),
    /// This function converts its value to flags, or returns a remedy.
    Convert(fn(&str) -> Result<Vec<Flag>, &'static str>),
    /// It requests what wireup does anyway, or tunes a mechanism that wireup does not have.
    Ignore,
    /// It requests only diagnostics, so the job runs after a warning with this remedy.
    Warn(&'static str),
    /// It would change the job, so the job is refused with this remedy.
    Refuse(&'static str),
}

/// The names of a setting, separated by spaces; its number of values; and its translation.
pub struct Rule(pub &'static str, pub usize, pub Action);

impl Rule {
    pub fn value_count(&self) -> usize {
        self.1
    }

    pub fn action(&self) -> Action {
        self.2
    }

    pub fn iter_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.0.split_whitespace()
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.iter_names().any(|candidate| candidate == name)
    }
}

impl Flag {
    pub fn new(name: &str, values: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { name: name.into(), values: values.into_iter().map(Into::into).collect() }
    }

    /// A single value is attached, so that clap accepts one that starts with a dash.
    pub fn into_words(self) -> Vec<OsString> {
        let mut word = OsString::from(format!("--{}", self.name));
        if let [value] = &self.values[..] {
            word.extend([OsStr::new("="), value]);
            return vec![word];
        }
        iter::once(word).chain(self.values).collect()
    }
}

/// Builds the flags of `template`. A value stays one word, whatever it contains.
pub fn expand_template(template: &str, values: &[OsString]) -> Vec<Flag> {
    let expand_word = |word: &str| {
        // The odd parts are the indices of values.
        let parts = word.split(['{', '}']).enumerate();
        OsString::from_iter(parts.map(|(position, part)| match part.parse::<usize>() {
            Ok(index) if position % 2 == 1 => values[index].as_os_str(),
            _ => part.as_ref(),
        }))
    };
    let parse_flag = |text: &str| {
        let mut words = text.split_whitespace();
        Some(Flag::new(words.next()?, words.map(expand_word)))
    };
    template.split("--").filter_map(parse_flag).collect()
}

/// Returns the action for `value`, which Open MPI reads as a Boolean.
pub fn select_by_boolean(value: &str, if_true: Action, if_false: Action) -> Action {
    match parse_boolean(value) {
        Some(true) => if_true,
        Some(false) => if_false,
        None => Action::Refuse("the value must be true, false or a number"),
    }
}

pub fn parse_boolean(value: &str) -> Option<bool> {
    match &*value.to_ascii_lowercase() {
        "" | "f" | "false" | "n" | "no" | "off" | "disabled" => Some(false),
        "t" | "true" | "y" | "yes" | "on" | "enabled" => Some(true),
        number => number.parse::<i64>().ok().map(|number| number != 0),
    }
}
