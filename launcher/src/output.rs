//! How the ranks' output is labelled, and which files receive it.

use std::{
    ffi::OsStr,
    io::Write,
    os::unix::ffi::OsStrExt,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use wireup_types::{JobId, NodeId, ProcId};

use crate::format::get_job_number;

/// An output stream of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// What happens to the ranks' standard output and standard error.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OutputOptions {
    /// What the nodes do to the streams.
    pub format: OutputFormat,
    /// The file that receives a rank's standard output.
    pub stdout_file: Option<Pattern>,
    /// The file that receives a rank's standard error.
    pub stderr_file: Option<Pattern>,
    /// A stream that has a file is written to the launcher's own stream too.
    pub copy_to_console: bool,
}

/// The part of [`OutputOptions`] that the nodes apply.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputFormat {
    /// The prefix of each line.
    pub label: Option<Pattern>,
    /// A rank's standard error is the same pipe as its standard output.
    pub merge_stderr: bool,
}

/// A label or a file name, with fields such as `%r` for the rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pattern(Vec<Segment>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Segment {
    Text(Vec<u8>),
    Rank,
    PaddedRank,
    JobIndex,
    JobNumber,
    SpawnPrefix,
    NodeIndex,
    Hostname,
    Stream,
    ElapsedSeconds,
    Date,
}

/// A pattern has an unknown field.
#[derive(Debug, thiserror::Error)]
#[error("a % must be followed by one of r, R, g, j, J, p, h, s, t, d and %")]
pub struct InvalidPattern;

/// The values of a pattern's fields for one stream of one rank.
pub(crate) struct StreamSource<'a> {
    pub id: ProcId,
    pub stream: Stream,
    pub node: NodeId,
    pub hostname: &'a str,
    /// The number of ranks, which determines the width of `%R`.
    pub rank_count: u32,
    pub elapsed: Duration,
}

impl Pattern {
    /// Parses `text`. The fields `%r`, `%g`, `%p`, `%h` and `%t` are those of MPICH's `mpiexec`.
    pub fn parse(text: impl AsRef<OsStr>) -> Result<Self, InvalidPattern> {
        let mut segments = Vec::new();
        let mut rest = text.as_ref().as_bytes();
        while let Some(index) = rest.iter().position(|&byte| byte == b'%') {
            let field = match rest.get(index + 1).ok_or(InvalidPattern)? {
                b'r' => Segment::Rank,
                b'R' => Segment::PaddedRank,
                b'g' => Segment::JobIndex,
                b'j' => Segment::JobNumber,
                b'J' => Segment::SpawnPrefix,
                b'p' => Segment::NodeIndex,
                b'h' => Segment::Hostname,
                b's' => Segment::Stream,
                b't' => Segment::ElapsedSeconds,
                b'd' => Segment::Date,
                b'%' => Segment::Text(b"%".into()),
                _ => return Err(InvalidPattern),
            };
            segments.extend([Segment::Text(rest[..index].into()), field]);
            rest = &rest[index + 2..];
        }
        segments.push(Segment::Text(rest.into()));
        Ok(Self(segments))
    }

    /// Prepends `text`, in which `%` is an ordinary character.
    pub fn with_prefix(mut self, text: impl AsRef<OsStr>) -> Self {
        self.0.insert(0, Segment::Text(text.as_ref().as_bytes().into()));
        self
    }

    pub(crate) fn expand(&self, source: &StreamSource) -> Vec<u8> {
        let ProcId { job, rank } = source.id;
        let mut text = Vec::new();
        for segment in &self.0 {
            // Writing to a `Vec` cannot fail.
            let _ = match segment {
                Segment::Text(bytes) => text.write_all(bytes),
                Segment::Rank => write!(text, "{}", rank.0),
                Segment::PaddedRank => {
                    let last_rank = source.rank_count.saturating_sub(1);
                    let width = last_rank.checked_ilog10().unwrap_or(0) as usize + 1;
                    write!(text, "{:0width$}", rank.0)
                }
                Segment::JobIndex => write!(text, "{}", job.0),
                Segment::JobNumber => write!(text, "{}", get_job_number(job)),
                Segment::SpawnPrefix if job == JobId(0) => Ok(()),
                Segment::SpawnPrefix => write!(text, "{}.", get_job_number(job)),
                Segment::NodeIndex => write!(text, "{}", source.node.0),
                Segment::Hostname => write!(text, "{}", source.hostname),
                Segment::Stream if source.stream == Stream::Stdout => write!(text, "stdout"),
                Segment::Stream => write!(text, "stderr"),
                Segment::ElapsedSeconds => write!(text, "{}", source.elapsed.as_secs()),
                Segment::Date => text.write_all(&format_local_time()),
            };
        }
        text
    }
}

/// Formats the current time as `mpirun` does, such as `Thu Jan  7 21:43:15 2027`.
#[allow(unsafe_code)]
fn format_local_time() -> Vec<u8> {
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as libc::time_t;
    let mut buffer = [0u8; 26];
    // SAFETY: `ctime_r` writes at most 26 bytes.
    unsafe { libc::ctime_r(&seconds, buffer.as_mut_ptr().cast()) };
    buffer.into_iter().take_while(|byte| !b"\n\0".contains(byte)).collect()
}

#[cfg(test)]
mod tests {
    use wireup_types::Rank;

    use super::*;

    fn expand_pattern(pattern: &Pattern, job: u32, rank_count: u32) -> String {
        let source = StreamSource {
            id: ProcId { job: JobId(job), rank: Rank(7) },
            stream: Stream::Stderr,
            node: NodeId(3),
            hostname: "a",
            rank_count,
            elapsed: Duration::from_millis(5900),
        };
        String::from_utf8(pattern.expand(&source)).unwrap()
    }

    #[test]
    fn expand_replaces_each_field() {
        let pattern = Pattern::parse("%r %J%R %g %j %p %h %s %t %%r.").unwrap().with_prefix("%r ");
        assert_eq!(expand_pattern(&pattern, 0, 10), "%r 7 7 0 1 3 a stderr 5 %r.");
        assert_eq!(expand_pattern(&pattern, 1, 101), "%r 7 2.007 1 2 3 a stderr 5 %r.");
    }

    #[test]
    fn parse_rejects_unknown_and_incomplete_fields() {
        assert!(Pattern::parse("%x").is_err() && Pattern::parse("100%").is_err());
    }
}
