//! Routes `tracing` events to a sink that the process chooses.
//!
//! Without a call to [`init`], each `tracing` macro costs one relaxed load and a branch.

use std::io;

use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// The environment variable that holds the log filter, such as `debug` or
/// `info,wireup_transport=trace`.
pub const FILTER_VARIABLE: &str = "WIREUP_LOG";

/// A log filter does not parse.
#[derive(Debug, thiserror::Error)]
#[error(
    "invalid {FILTER_VARIABLE} filter {0:?}: expected a level (off, info, debug or trace), or \
     TARGET=LEVEL pairs separated by commas"
)]
pub struct InvalidFilter(String);

/// Checks that `filter` parses and that each of its directives names a level.
pub fn validate_filter(filter: &str) -> Result<(), InvalidFilter> {
    parse_filter(filter).map(drop)
}

fn parse_filter(filter: &str) -> Result<Targets, InvalidFilter> {
    // `Targets` reads any other bare word as a target name, which would hide a misspelled level.
    let has_level = |directive: &str| {
        let level = directive.split_once('=').map_or(directive, |(_target, level)| level);
        !level.is_empty() && level.parse::<tracing::level_filters::LevelFilter>().is_ok()
    };
    let targets = filter.parse().ok().filter(|_| filter.split(',').all(has_level));
    targets.ok_or_else(|| InvalidFilter(filter.into()))
}

/// Passes each event that `filter` selects to `sink`, as one line without a line terminator.
///
/// Only the first call in a process has an effect.
pub fn init(
    filter: &str,
    sink: impl Fn(&str) + Clone + Send + Sync + 'static,
) -> Result<(), InvalidFilter> {
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(move || LineWriter(sink.clone()))
        .with_filter(parse_filter(filter)?);
    let _already_initialized = tracing_subscriber::registry().with(layer).try_init();
    Ok(())
}

/// The formatter writes each event with a single call.
struct LineWriter<F>(F);

impl<F: Fn(&str)> io::Write for LineWriter<F> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        (self.0)(String::from_utf8_lossy(line).trim_end());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn validate_filter_rejects_a_misspelled_level() {
    for filter in ["debug", "info,wireup_transport=trace", "off"] {
        assert!(validate_filter(filter).is_ok(), "{filter}");
    }
    for filter in ["verbose", "info,debg", "wireup=loud", "wireup=", "info,"] {
        assert!(validate_filter(filter).is_err(), "{filter}");
    }
}
