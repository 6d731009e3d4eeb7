//! Logging in a rank.

use wireup_sys::{
    logging::{self, FILTER_VARIABLE},
    print_diagnostic,
};
use wireup_types::Rank;

/// If `WIREUP_LOG` is set, sends the log to standard error with `rank` on each line. A subscriber
/// that the program has installed stays in effect.
pub fn init_from_environment(rank: Rank) {
    let Some(filter) = std::env::var(FILTER_VARIABLE).ok().filter(|text| !text.is_empty()) else {
        return;
    };
    let sink = move |line: &str| print_diagnostic(format_args!("rank {}: {line}", rank.0));
    if let Err(error) = logging::init(&filter, sink) {
        sink(&error.to_string());
    }
}
