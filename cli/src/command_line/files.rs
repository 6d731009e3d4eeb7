//! Reads the files of `--app` and `--tune`, and Open MPI's parameter files.

use std::{ffi::OsString, mem, path::Path};

use wireup_launcher::text_file::{number_lines, read_text_file};

use super::{
    Result, UsageError,
    reader::{Reader, Segment},
    rule::Flag,
};

/// Reads one program from each line. The flags of a line without a program belong to the next
/// program. The result is never empty.
pub fn read_app_file(reader: &mut Reader, path: &Path) -> Result<Vec<Segment>> {
    let (mut apps, mut flags) = (Vec::new(), Vec::new());
    for_each_line(path, |line| {
        for segment in reader.read_segments(split_words(line)?)? {
            flags.extend(segment.flags);
            if !segment.argv.is_empty() {
                apps.push(Segment { flags: mem::take(&mut flags), argv: segment.argv });
            }
        }
        Ok(())
    })?;
    match apps.is_empty() || !flags.is_empty() {
        true => Err(UsageError::NoProgram(path.into())),
        false => Ok(apps),
    }
}

/// Reads lines of `NAME = VALUE`, or of `-x` and `--mca` flags.
pub fn read_tune_file(reader: &mut Reader, path: &Path) -> Result<Vec<Flag>> {
    let mut flags = Vec::new();
    for_each_line(path, |line| {
        if !line.starts_with('-') {
            let (name, value) = parse_parameter(line).ok_or(UsageError::InvalidParameterLine)?;
            flags.push(Flag::new("mca", [name, value]));
            return Ok(());
        }
        let segment = reader.read_segment(&mut split_words(line)?.into(), true)?;
        for flag in segment.flags {
            flags.push(match flag.name.as_str() {
                _ if !segment.argv.is_empty() => return Err(UsageError::InvalidParameterLine),
                "export" => Flag::new("global-export", flag.values),
                "mca" | "gmca" | "prtemca" => flag,
                _ => return Err(UsageError::InvalidParameterLine),
            });
        }
        Ok(())
    })?;
    Ok(flags)
}

/// Returns the `NAME = VALUE` lines of the file at `path`, or none if it does not exist.
pub fn read_parameter_file(path: &Path) -> Result<Vec<(String, String)>> {
    let mut parameters = Vec::new();
    if path.is_file() {
        for_each_line(path, |line| {
            parameters
                .extend(parse_parameter(line).map(|(name, value)| (name.into(), value.into())));
            Ok(())
        })?;
    }
    Ok(parameters)
}

fn parse_parameter(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let (name, value) = (name.trim(), value.trim());
    let is_comment = |text: &str| text.is_empty() || text.trim_start().starts_with('#');
    let quoted = value.strip_prefix('"').and_then(|rest| rest.rsplit_once('"'));
    let value = match quoted {
        Some((text, rest)) if is_comment(rest) => text,
        _ => [" #", "\t#"]
            .iter()
            .fold(value, |text, start| text.split(start).next().unwrap_or(text))
            .trim_end(),
    };
    let is_name = !name.is_empty() && !name.contains(char::is_whitespace);
    is_name.then_some((name, value))
}

fn split_words(line: &str) -> Result<Vec<OsString>> {
    let words = shlex::split(line).ok_or(UsageError::InvalidQuoting)?;
    Ok(words.into_iter().map(Into::into).collect())
}

/// Calls `handle_line` with each line that is neither blank nor a comment.
fn for_each_line(path: &Path, mut handle_line: impl FnMut(&str) -> Result<()>) -> Result<()> {
    const MAX_FILE_BYTES: u64 = 64 << 20;
    let text = read_text_file(path, MAX_FILE_BYTES)
        .map_err(|error| UsageError::Read(path.into(), error))?;
    for (number, line) in number_lines(&text).map(|(number, line)| (number, line.trim())) {
        if !(line.is_empty() || line.starts_with('#') || line.starts_with("//")) {
            handle_line(line)
                .map_err(|error| UsageError::OnLine(path.into(), number, error.into()))?;
        }
    }
    Ok(())
}
