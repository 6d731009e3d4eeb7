//! The flags that label the ranks' output or send it to files.

use std::ffi::OsString;

use clap::Args;
use wireup_launcher::{InvalidPattern, OutputFormat, OutputOptions, Pattern};

#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Output")]
pub struct OutputArgs {
    /// Prefix each line with its job, rank and stream
    #[arg(long)]
    tag_output: bool,

    /// Like --tag-output, with the rank's host
    #[arg(long)]
    tag_output_detailed: bool,

    /// Prefix each line with the time at which the rank's host read it
    #[arg(long)]
    timestamp_output: bool,

    /// Prefix each line with this text, in which %r is the rank and %h is the host
    #[arg(long, value_name = "PATTERN", conflicts_with_all = ["tag_output", "tag_output_detailed"])]
    prepend_pattern: Option<OsString>,

    /// Give each rank one stream for its standard output and its standard error
    #[arg(long)]
    merge_stderr_to_stdout: bool,

    /// Copy each rank's output to NAME.RANK; with :nocopy, do not print it
    #[arg(long, value_name = "NAME[:nocopy]", group = "files")]
    output_filename: Option<String>,

    /// Copy each rank's output to DIR/JOB/rank.RANK/stdout and stderr; with :nocopy, do not print it
    #[arg(long, value_name = "DIR[:nocopy]", group = "files")]
    output_directory: Option<String>,

    /// Write standard output to this file instead, in which %r is the rank and %h is the host
    #[arg(long, value_name = "PATTERN", conflicts_with = "files")]
    outfile_pattern: Option<OsString>,

    /// Like --outfile-pattern, for standard error
    #[arg(long, value_name = "PATTERN", conflicts_with_all = ["files", "merge_stderr_to_stdout"])]
    errfile_pattern: Option<OsString>,
}

/// An output flag has an invalid value.
#[derive(Debug, thiserror::Error)]
pub enum OutputFlagError {
    #[error("the pattern {0:?} is invalid: {1}")]
    Pattern(OsString, InvalidPattern),
    #[error("the name of the output file or directory is empty")]
    EmptyName,
}

impl OutputArgs {
    pub fn into_options(self) -> Result<OutputOptions, OutputFlagError> {
        let label = self.build_label().map(parse_pattern).transpose()?;
        let format = OutputFormat { label, merge_stderr: self.merge_stderr_to_stdout };
        let (name, suffix) = match (self.output_filename, self.output_directory) {
            (Some(name), _) => (name, ".%J%R"),
            (None, Some(name)) => (name, "/%j/rank.%R/%s"),
            (None, None) => {
                return Ok(OutputOptions {
                    format,
                    stdout_file: self.outfile_pattern.map(parse_pattern).transpose()?,
                    stderr_file: self.errfile_pattern.map(parse_pattern).transpose()?,
                    copy_to_console: false,
                });
            }
        };
        let (name, copy_to_console) = match name.rsplit_once(':') {
            Some((name, qualifier)) if qualifier.eq_ignore_ascii_case("nocopy") => (name, false),
            _ => (name.as_str(), true),
        };
        if name.is_empty() {
            return Err(OutputFlagError::EmptyName);
        }
        let file = Some(parse_pattern(suffix.into())?.with_prefix(name));
        Ok(OutputOptions { format, stdout_file: file.clone(), stderr_file: file, copy_to_console })
    }

    /// The formats are those of `mpirun`.
    fn build_label(&self) -> Option<OsString> {
        let mut label = OsString::from(if self.timestamp_output { "[%d]" } else { "" });
        label.push(match &self.prepend_pattern {
            Some(pattern) => pattern.as_os_str(),
            None if self.tag_output_detailed => "[%j,%r][%h]<%s>: ".as_ref(),
            None if self.tag_output => "[%j,%r]<%s>: ".as_ref(),
            None if self.timestamp_output => "<%s>: ".as_ref(),
            None => return None,
        });
        Some(label)
    }
}

fn parse_pattern(text: OsString) -> Result<Pattern, OutputFlagError> {
    Pattern::parse(&text).map_err(|error| OutputFlagError::Pattern(text, error))
}
