//! Translates a command line of Open MPI's `mpirun`, MPICH's `mpiexec` or `wireup run` to the flags
//! that clap parses.
//!
//! [`reader`] splits the words into flags and programs, and rewrites the [`foreign_flags`]. This
//! module then expands `--app` and `--tune`, and adds the flags that launcher [`parameters`] and
//! [`variables`] stand for.

mod error;
mod files;
mod foreign_flags;
mod parameters;
mod reader;
mod rule;
#[cfg(test)]
mod tests;
mod variables;

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    mem,
    path::Path,
};

use clap::Command;

pub use self::{error::UsageError, reader::split_assignment};
use self::{
    reader::{Reader, Segment},
    rule::Flag,
};
use crate::personality::Personality;

type Result<T> = std::result::Result<T, UsageError>;

/// The launcher's environment variables.
pub type Environment = BTreeMap<OsString, OsString>;

/// The flags that apply to one program. Any other flag applies to the job, wherever it stands.
const APP_FLAGS: &[&str] = &[
    "append-env",
    "envnone",
    "export",
    "host",
    "hostfile",
    "mca",
    "np",
    "path",
    "prefix",
    "prepend-env",
    "pset",
    "wdir",
];

/// The flags that select a mapping policy. Any of them overrides a default for another.
const MAPPING_POLICY_FLAGS: &[&str] =
    &["map-by", "pernode", "rankfile", "ranks-per-node", "ranks-per-package"];

/// The other flags that determine a rank's CPUs or number.
const BINDING_FLAGS: &[&str] = &["bind-to", "cpu-list", "cpus-per-rank", "rank-by"];

/// A translated command line.
#[derive(Debug)]
pub struct CommandLine {
    /// The flags of the job and of its first program, followed by that program.
    pub job_words: Vec<OsString>,
    /// The flags, name and arguments of each further program.
    pub other_apps: Vec<Vec<OsString>>,
    /// The settings that have no effect.
    pub warnings: Vec<String>,
}

/// Rewrites only the spelling of `words`, for a command that starts no program of the user's.
pub fn normalize_flags(command: &mut Command, words: Vec<OsString>) -> Result<Vec<OsString>> {
    let segment =
        Reader::new(command, Personality::Wireup).read_segment(&mut words.into(), true)?;
    Ok(segment.into_words())
}

/// Translates `words` to the flags that `command` defines.
pub fn translate(
    command: &mut Command,
    personality: Personality,
    words: Vec<OsString>,
    environment: &Environment,
) -> Result<CommandLine> {
    let mut reader = Reader::new(command, personality);
    let mut segments = reader.read_segments(words)?;
    expand_app_file(&mut reader, &mut segments)?;
    hoist_job_flags(&mut segments, personality)?;
    let count_host_files =
        |segment: &Segment| segment.flags.iter().filter(|flag| flag.name == "hostfile").count();
    if personality != Personality::Wireup
        && segments.iter().any(|segment| count_host_files(segment) > 1)
    {
        return Err(UsageError::RepeatedHostFile);
    }

    let mut tune_flags = Vec::new();
    for flag in segments[0].flags.extract_if(.., |flag| flag.name == "tune") {
        for path in flag.values[0].to_string_lossy().split(',') {
            tune_flags.extend(files::read_tune_file(&mut reader, Path::new(path))?);
        }
    }
    let tune_parameter_flags = parameters::translate_flags(&mut reader, &mut tune_flags, true)?;
    let mut parameter_flags = Vec::new();
    for segment in &mut segments {
        let is_global = personality == Personality::OpenMpi;
        parameter_flags.extend(parameters::translate_flags(
            &mut reader,
            &mut segment.flags,
            is_global,
        )?);
    }

    let mut default_flags = vec![Flag::new("mapping-defaults", [personality.get_name()])];
    default_flags.extend(parameters::translate_defaults(&mut reader, environment)?);
    default_flags.extend(variables::translate_variables(
        &mut reader,
        environment,
        &segments[0].flags,
    ));
    if environment.contains_key(OsStr::new("WIREUP_LAUNCH_AGENT")) {
        default_flags.retain(|flag| flag.name != "launch-agent");
    }

    // In ascending order of precedence.
    let layers = [
        default_flags,
        tune_parameter_flags,
        tune_flags,
        parameter_flags,
        mem::take(&mut segments[0].flags),
    ];
    segments[0].flags = layers.into_iter().fold(Vec::new(), override_flags);
    let mut apps = segments.into_iter().map(Segment::into_words);
    let job_words = apps.next().unwrap_or_default();
    Ok(CommandLine { job_words, other_apps: apps.collect(), warnings: reader.warnings })
}

/// Replaces the last of `segments`, if it has `--app`, with the programs of that file.
fn expand_app_file(reader: &mut Reader, segments: &mut Vec<Segment>) -> Result<()> {
    let mut last = segments.pop().unwrap_or_default();
    let index = last.flags.iter().position(|flag| flag.name == "app");
    match index.filter(|_| last.argv.is_empty()) {
        Some(index) => {
            let flag = last.flags.remove(index);
            let mut apps = files::read_app_file(reader, Path::new(&flag.values[0]))?;
            apps[0].flags.splice(..0, last.flags);
            segments.extend(apps);
        }
        None => segments.push(last),
    }
    match segments.iter().any(|segment| segment.has_flag("app")) {
        true => Err(UsageError::MisplacedAppFile),
        false => Ok(()),
    }
}

/// Moves the job's flags from the later `segments` to the first.
fn hoist_job_flags(segments: &mut [Segment], personality: Personality) -> Result<()> {
    let Some((first, others)) = segments.split_first_mut() else { return Ok(()) };
    for segment in others {
        for flag in segment.flags.extract_if(.., |flag| !APP_FLAGS.contains(&&*flag.name)) {
            let is_list = ["global-export", "gmca", "prtemca", "tune"].contains(&&*flag.name);
            let earlier = first.flags.iter().rfind(|earlier| earlier.name == flag.name);
            // Open MPI applies these to the one program, whereas they would move the first one too.
            let is_per_program = personality != Personality::Hydra
                && [MAPPING_POLICY_FLAGS, BINDING_FLAGS].concat().contains(&&*flag.name);
            if !is_list && earlier.map_or(is_per_program, |earlier| earlier.values != flag.values) {
                return Err(UsageError::DiffersBetweenPrograms(flag.name));
            }
            first.flags.push(flag);
        }
    }
    Ok(())
}

/// Appends `flags` to the `defaults` that they do not replace.
fn override_flags(mut defaults: Vec<Flag>, flags: Vec<Flag>) -> Vec<Flag> {
    const EXCLUSIVE_GROUPS: [&[&str]; 3] =
        [MAPPING_POLICY_FLAGS, &["oversubscribe", "nooversubscribe"], &["genvall", "genvnone"]];
    let is_same_setting = |first: &str, second: &str| {
        first == second
            || EXCLUSIVE_GROUPS
                .iter()
                .any(|group| group.contains(&first) && group.contains(&second))
    };
    defaults.retain(|default| {
        default.name == "global-export"
            || !flags.iter().any(|flag| is_same_setting(&default.name, &flag.name))
    });
    defaults.extend(flags);
    defaults
}
