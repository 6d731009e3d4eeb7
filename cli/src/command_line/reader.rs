//! Splits words into flags and programs. A long flag may have one dash or two.

use std::{
    collections::VecDeque,
    error::Error,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use clap::{Arg, Command, builder::PossibleValue};

use super::{
    Result, UsageError,
    foreign_flags::{self, COMMON_RULES},
    rule::{Action, Flag, expand_template, select_by_boolean},
};
use crate::personality::Personality;

/// The words between two colons.
#[derive(Default)]
pub struct Segment {
    pub flags: Vec<Flag>,
    /// The program and its arguments.
    pub argv: Vec<OsString>,
}

impl Segment {
    pub fn has_flag(&self, name: &str) -> bool {
        self.flags.iter().any(|flag| flag.name == name)
    }

    pub fn into_words(self) -> Vec<OsString> {
        let flags = self.flags.into_iter().flat_map(Flag::into_words);
        flags.chain(["--".into()]).chain(self.argv).collect()
    }
}

/// Knows every flag's spellings and number of values.
pub struct Reader<'a> {
    command: &'a Command,
    pub personality: Personality,
    pub warnings: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(command: &'a mut Command, personality: Personality) -> Self {
        // This adds --help and --version, and determines each flag's number of values.
        command.build();
        Self { command, personality, warnings: Vec::new() }
    }

    /// Reads all of `words`. The result is never empty.
    pub fn read_segments(&mut self, words: Vec<OsString>) -> Result<Vec<Segment>> {
        let mut words = VecDeque::from(words);
        let mut segments = vec![self.read_segment(&mut words, false)?];
        while let Some(_colon) = words.pop_front() {
            segments.push(self.read_segment(&mut words, false)?);
        }
        // A script that appends programs in a loop leaves a final colon.
        if segments.len() > 1 {
            segments.pop_if(|last| last.flags.is_empty() && last.argv.is_empty());
        }
        Ok(segments)
    }

    /// Takes flags and then a program from `words`, up to a colon unless `is_literal`.
    pub fn read_segment(
        &mut self,
        words: &mut VecDeque<OsString>,
        is_literal: bool,
    ) -> Result<Segment> {
        let mut segment = Segment::default();
        while let Some(word) = words.pop_front_if(|word| word.as_bytes().starts_with(b"-"))
            && word != "--"
        {
            segment.flags.extend(self.read_flag(&word, words)?);
            if segment.has_flag("help") {
                // What follows is a topic.
                words.clear();
            }
        }
        let is_literal = is_literal || segment.has_flag("literal");
        let argv_len = words.iter().position(|word| word == ":" && !is_literal);
        segment.argv = words.drain(..argv_len.unwrap_or(words.len())).collect();
        Ok(segment)
    }

    /// Translates the flag `word`, and takes its values from `words`.
    fn read_flag(&mut self, word: &OsStr, words: &mut VecDeque<OsString>) -> Result<Vec<Flag>> {
        let (typed, attached) = split_assignment(word);
        let typed = typed.to_string_lossy();
        let name = typed.trim_start_matches('-');
        let mut take_values = |count: usize| {
            let mut values = Vec::from_iter(attached.map(OsStr::to_owned));
            while values.len() < count {
                let value = words.pop_front();
                values
                    .push(value.ok_or_else(|| UsageError::MissingValue(typed.to_string(), count))?);
                // Hydra takes NAME VALUE or NAME=VALUE.
                if let ("env" | "genv", [assignment]) = (name, &values[..])
                    && let (name, Some(value)) = split_assignment(assignment)
                {
                    values = vec![name.into(), value.into()];
                }
            }
            Ok(values)
        };

        let definition = self.find_definition(name);
        let common_rules = if definition.is_some() { &[] } else { COMMON_RULES };
        let mut rules = foreign_flags::get_overrides(self.personality).iter().chain(common_rules);
        if let Some(rule) = rules.find(|rule| rule.has_name(name)) {
            let values = take_values(rule.value_count())?;
            if values.len() > rule.value_count() && !matches!(rule.action(), Action::Refuse(_)) {
                return Err(UsageError::UnexpectedValue(typed.into()));
            }
            return self.apply_action(rule.action(), &typed, &values);
        }
        if let Some(definition) = definition {
            let count = definition.get_num_args().map_or(0, |range| range.min_values());
            let name = definition.get_long().unwrap_or(name);
            let flags = vec![Flag::new(name, take_values(count)?)];
            // clap would name the flag by its long name.
            let is_long_name = typed.trim_start_matches('-') == name;
            return if is_long_name { Ok(flags) } else { self.validate_values(flags, &typed) };
        }
        self.read_short_flags(word).ok_or_else(|| UsageError::UnknownFlag {
            suggestion: self.find_similar_flag(name),
            flag: typed.to_string(),
        })
    }

    /// Reads forms such as `-vv`, `-n4` and `-xVAR`, but no misspelled long flag such as `-nolocl`.
    fn read_short_flags(&self, word: &OsStr) -> Option<Vec<Flag>> {
        let letters = &word.as_bytes()[1..];
        let verbosity = letters.iter().take_while(|&&letter| letter == b'v').count();
        let mut flags = vec![Flag { name: "verbose".into(), values: Vec::new() }; verbosity];
        if let [letter, value @ ..] = &letters[verbosity..] {
            let is_value = match letter {
                b'H' => !value.is_empty(),
                b'x' => value.contains(&b'=') || !value.first()?.is_ascii_lowercase(),
                _ => value.first()?.is_ascii_digit(),
            };
            let definition = self.find_definition(&char::from(*letter).to_string());
            let name = definition.filter(|_| is_value)?.get_long()?;
            flags.push(Flag::new(name, [OsStr::from_bytes(value)]));
        }
        (!flags.is_empty()).then_some(flags)
    }

    /// Returns the flags that `action` gives for `values`. `setting` is what the user typed.
    pub fn apply_action(
        &mut self,
        action: Action,
        setting: &str,
        values: &[OsString],
    ) -> Result<Vec<Flag>> {
        let value = values.first().map(|value| value.to_string_lossy()).unwrap_or_default();
        let refuse = |setting: String, remedy| UsageError::Unsupported { setting, remedy };
        let with_value = || format!("{setting} {value}");
        match action {
            Action::Rewrite(template) => {
                self.validate_values(expand_template(template, values), setting)
            }
            Action::RewriteIfTrue(template) => {
                let action = select_by_boolean(&value, Action::Rewrite(template), Action::Ignore);
                self.apply_action(action, &with_value(), values)
            }
            Action::Ignore => Ok(Vec::new()),
            Action::Select(select) => self.apply_action(select(&value), &with_value(), values),
            Action::Convert(convert) => {
                let flags = convert(&value).map_err(|remedy| refuse(with_value(), remedy))?;
                self.validate_values(flags, setting)
            }
            Action::Warn(remedy) => {
                self.warnings.push(format!("{setting} has no effect; {remedy}"));
                Ok(Vec::new())
            }
            Action::Refuse(remedy) => Err(refuse(setting.into(), remedy)),
        }
    }

    /// Returns `flags`, unless clap would reject one of their values. The error names `setting`.
    fn validate_values(&self, flags: Vec<Flag>, setting: &str) -> Result<Vec<Flag>> {
        for flag in flags.iter().filter(|flag| flag.values.len() == 1) {
            let Some(definition) = self.find_definition(&flag.name) else { continue };
            let argument = Arg::new("value")
                .value_parser(definition.get_value_parser().clone())
                .value_delimiter(definition.get_value_delimiter())
                .ignore_case(definition.is_ignore_case_set());
            let words = [OsStr::new(""), OsStr::new("--"), &flag.values[0]];
            if let Err(error) = Command::new("").arg(argument).try_get_matches_from(words) {
                let choices = definition.get_possible_values();
                let choices = choices.iter().filter(|choice| !choice.is_hide_set());
                let choices = Vec::from_iter(choices.map(PossibleValue::get_name));
                let reason = match error.source() {
                    Some(cause) => cause.to_string(),
                    None if choices.is_empty() => error.kind().to_string(),
                    None => format!("expected one of {}", choices.join(", ")),
                };
                let value = flag.values[0].to_string_lossy().into_owned();
                return Err(UsageError::InvalidValue { setting: setting.into(), value, reason });
            }
        }
        Ok(flags)
    }

    /// Like [`apply_action`](Self::apply_action) for a setting that may be a site's default, which
    /// the user cannot remove. It is never refused.
    pub fn apply_default(&mut self, action: Action, setting: &str, value: &OsStr) -> Vec<Flag> {
        self.apply_action(action, setting, &[value.into()]).unwrap_or_else(|error| {
            self.warnings.push(error.to_string());
            Vec::new()
        })
    }

    /// Finds wireup's flag that has `name` as its long name, its letter or an alias.
    fn find_definition(&self, name: &str) -> Option<&'a Arg> {
        let letter = name.parse::<char>().ok();
        self.command.get_arguments().find(|flag| {
            flag.get_long() == Some(name)
                || flag.get_all_aliases().unwrap_or_default().contains(&name)
                || letter.is_some_and(|letter| flag.get_short() == Some(letter))
        })
    }

    fn find_similar_flag(&self, name: &str) -> Option<String> {
        const MIN_SIMILARITY: f64 = 0.8;
        let own_names = self.command.get_arguments().flat_map(|flag| {
            flag.get_all_aliases().unwrap_or_default().into_iter().chain(flag.get_long())
        });
        let foreign_names = (COMMON_RULES.iter())
            .filter(|rule| matches!(rule.action(), Action::Rewrite(_)))
            .flat_map(|rule| rule.iter_names());
        let get_similarity = |candidate: &str| strsim::jaro_winkler(name, candidate);
        let mut names: Vec<&str> = foreign_names.collect();
        names.extend(own_names);
        let most_similar = (names.into_iter())
            .max_by(|first, second| get_similarity(first).total_cmp(&get_similarity(second)));
        let dashes = if self.personality == Personality::Hydra { "-" } else { "--" };
        most_similar
            .filter(|name| get_similarity(name) >= MIN_SIMILARITY)
            .map(|name| format!("{dashes}{name}"))
    }
}

/// Splits `NAME=VALUE` or `NAME`.
pub fn split_assignment(word: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    (parts.next().unwrap_or_default(), parts.next())
}
