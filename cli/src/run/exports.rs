//! Resolves `-x` and the flags that extend a variable against the launcher's environment.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use crate::command_line::{Environment, split_assignment};

/// The variables that one program's flags set.
pub struct Exports<'a> {
    pub environment: &'a Environment,
    /// A later entry overrides an earlier one.
    pub variables: Vec<(OsString, OsString)>,
    pub warnings: &'a mut Vec<String>,
}

/// Where a value is added to a list such as `PATH`.
#[derive(Clone, Copy)]
pub enum ListEnd {
    Front,
    Back,
}

/// The value of `-x` has no variable name.
#[derive(Debug, thiserror::Error)]
#[error("-x {0:?}: expected VAR, VAR=VALUE or PREFIX*")]
pub struct InvalidExport(OsString);

impl Exports<'_> {
    /// Adds `VAR=VALUE`, `VAR` or `PREFIX*`.
    pub fn add_export(&mut self, word: &OsStr) -> Result<(), InvalidExport> {
        let (name, value) = split_assignment(word);
        if name.is_empty() {
            return Err(InvalidExport(word.into()));
        }
        if let Some(value) = value.or(self.environment.get(name).map(OsString::as_os_str)) {
            self.variables.push((name.into(), value.into()));
        } else if let Some(prefix) = name.as_bytes().strip_suffix(b"*") {
            let matches =
                self.environment.iter().filter(|(name, _)| name.as_bytes().starts_with(prefix));
            self.variables.extend(matches.map(|(name, value)| (name.clone(), value.clone())));
        } else {
            self.warnings.push(format!("{} is not set, so it is not exported", name.display()));
        }
        Ok(())
    }

    /// Adds `item` to the list in the variable `name`. `VAR[c]` selects the separator `c` instead
    /// of a colon.
    pub fn extend_list(&mut self, name: &OsStr, item: &OsStr, end: ListEnd) {
        let (name, separator) = match name.as_bytes() {
            [name @ .., b'[', separator, b']'] => (OsStr::from_bytes(name), [*separator]),
            _ => (name, *b":"),
        };
        let exported = self.variables.iter().rfind(|(exported, _)| exported == name);
        let list = exported.map(|(_, value)| value).or(self.environment.get(name));
        let value = match (list.filter(|list| !list.is_empty()), end) {
            (None, _) => item.into(),
            (Some(list), ListEnd::Front) => [item, list].join(OsStr::from_bytes(&separator)),
            (Some(list), ListEnd::Back) => [list, item].join(OsStr::from_bytes(&separator)),
        };
        self.variables.push((name.into(), value));
    }
}
