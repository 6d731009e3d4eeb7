//! Support code for the fuzz targets. `fuzz/run` runs them, and `cargo test` checks their seeds.

pub mod agent;

use std::{env, fs, path::Path, time::Duration};

use rustix::time::{ClockId, clock_gettime};

/// Defines a fuzz target from a function that checks one input and a function that returns the
/// seeds.
#[macro_export]
macro_rules! target {
    ($check:path, $seeds:path) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(init: $crate::write_seeds($seeds()), |input: &[u8]| {
            $crate::assert_cpu_time_limit(|| $check(input))
        });

        /// Checks the inputs in the files that are named, or else the seeds.
        #[cfg(not(fuzzing))]
        fn main() {
            let files = std::env::args_os().skip(1).map(|file| std::fs::read(file).unwrap());
            let inputs = Some(Vec::from_iter(files)).filter(|inputs| !inputs.is_empty());
            inputs.unwrap_or_else($seeds).iter().for_each(|input| $check(input));
        }

        #[test]
        fn seeds_pass_the_check() {
            $seeds().iter().for_each(|input| $check(input));
        }
    };
}

/// Writes the seeds to the corpus, which is the first directory among libFuzzer's arguments.
pub fn write_seeds(seeds: Vec<Vec<u8>>) {
    if let Some(corpus) = env::args_os().skip(1).find(|argument| Path::new(argument).is_dir()) {
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
        }
    }
}

/// Panics if `check` exceeds the limit. It measures CPU time, which does not depend on the
/// machine's load.
pub fn assert_cpu_time_limit(check: impl FnOnce()) {
    const CPU_TIME_LIMIT: Duration = Duration::from_secs(5);

    let get_cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let start = get_cpu_time();
    check();
    let elapsed = get_cpu_time() - start;
    assert!(elapsed < CPU_TIME_LIMIT, "one input took {elapsed:?}");
}

/// Prefixes each seed with `tag`, for a target whose first byte selects the kind of input.
pub fn tagged(tag: u8, seeds: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<Vec<u8>> {
    seeds.into_iter().map(|seed| [&[tag], seed.as_ref()].concat()).collect()
}
