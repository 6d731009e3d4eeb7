//! The errors of a command line that clap does not report.

use std::{io, path::PathBuf};

/// A command line cannot be translated. Flags are named as the user typed them.
#[derive(Debug, thiserror::Error)]
pub enum UsageError {
    #[error("{flag} is unknown; {}", format_suggestion(.suggestion.as_deref()))]
    UnknownFlag { flag: String, suggestion: Option<String> },
    #[error("invalid value {value:?} for {setting}: {reason}")]
    InvalidValue { setting: String, value: String, reason: String },
    #[error("--hostfile is given twice for one program; combine the files")]
    RepeatedHostFile,
    #[error("{setting} is not supported; {remedy}")]
    Unsupported { setting: String, remedy: &'static str },
    #[error("{} needs {}", .0, wireup_launcher::format_count(.1, "value"))]
    MissingValue(String, usize),
    #[error("{0} takes no value")]
    UnexpectedValue(String),
    #[error("--{0} applies to the whole job, so it cannot differ between programs")]
    DiffersBetweenPrograms(String),
    #[error("a file of programs (--app, -configfile) must be the end of the command line")]
    MisplacedAppFile,
    #[error("cannot read {}: {}", .0.display(), .1)]
    Read(PathBuf, io::Error),
    #[error("{}, line {}: {}", .0.display(), .1, .2)]
    OnLine(PathBuf, usize, Box<Self>),
    #[error("{} does not end with a program", .0.display())]
    NoProgram(PathBuf),
    #[error("a quotation is not closed, or the line ends with a backslash")]
    InvalidQuoting,
    #[error("expected NAME = VALUE, -x VAR[=VALUE] or --mca NAME VALUE")]
    InvalidParameterLine,
}

fn format_suggestion(similar_flag: Option<&str>) -> String {
    similar_flag
        .map_or("--help lists the flags".into(), |flag| format!("the most similar flag is {flag}"))
}
