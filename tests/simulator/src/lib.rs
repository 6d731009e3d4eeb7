//! Runs wireup's real state machines on a virtual clock, through seeded schedules of delay and failure.
//! A seed replays its run exactly.
//!
//! | Module | Simulates | Used for |
//! |---|---|---|
//! | [`job`] | Whole agents and the failure detector, with modelled ranks that make random PMIx calls. | `wireup-simulator faults` |
//! | [`engine`] | The collective engine alone, which is cheap enough for 16,384 nodes and for every crash point. | `wireup-simulator scale` |

/// Returns an `Err` with the formatted message from the enclosing function unless `$condition` holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

pub mod engine;
pub mod job;
pub mod scale;
