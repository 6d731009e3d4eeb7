//! Draws the parameters of a run.

use std::time::Duration;

use rand::{RngExt, rngs::SmallRng, seq::IndexedRandom};

/// Returns one of `choices`.
pub(super) fn choose<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(rng).expect("there is a choice")
}

/// Returns a duration below one of the `max_micros`.
pub(super) fn draw_duration(rng: &mut SmallRng, max_micros: &[u64]) -> Duration {
    let max_nanos = choose(rng, max_micros) * 1_000;
    Duration::from_nanos(rng.random_range(0..max_nanos))
}
