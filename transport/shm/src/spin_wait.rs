//! Adaptive spinning and yielding before a wait blocks.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// The back-off of one wait: it spins if a core is free, then yields, then tells the caller to
/// sleep.
///
/// Sleeping and being woken costs more than most collectives take, so a short wait must not sleep.
/// A long wait must not occupy a core.
#[derive(Debug)]
pub struct SpinWait {
    spins_left: u32,
    untimed_yields: u32,
    phase: Phase,
}

#[derive(Debug)]
enum Phase {
    Initial(Duration),
    Yielding { last_yield: Instant, deadline: Instant },
    Exhausted,
}

const SPIN_COUNT: u32 = 100;
const YIELD_DURATION: Duration = Duration::from_millis(1);

/// A longer yield gave the core to a compute-bound process for a whole time slice. Beside such a
/// process, sleeping is much faster, since the scheduler runs a woken thread promptly.
const SLOW_YIELD_THRESHOLD: Duration = Duration::from_millis(1);
/// How many of this process's next waits do not yield.
static WAITS_WITHOUT_YIELD: AtomicU32 = AtomicU32::new(0);
/// Eight times the value to which the next slow yield sets [`WAITS_WITHOUT_YIELD`]. Each slow yield
/// doubles it and each fast one decrements it, so an isolated slow yield has no effect.
static PENALTY: AtomicU32 = AtomicU32::new(0);
const MAX_PENALTY: u32 = 1 << 13;

/// On an oversubscribed machine every waiter runs, with a cold TLB, before the process that has
/// work. So most waits yield this many times before they read the clock, and many never read it.
const MAX_UNTIMED_YIELDS: u32 = 4;
/// How many more yields may be untimed before one is timed, whatever its position in its wait.
static YIELDS_UNTIL_SAMPLE: AtomicU32 = AtomicU32::new(0);
const SAMPLE_INTERVAL: u32 = 32;
static YIELDING_ENABLED: AtomicBool = AtomicBool::new(true);

impl SpinWait {
    /// Makes every wait of this process sleep without yielding first. `sched_yield` cedes the core
    /// only within the caller's cgroup or session, so on a fully loaded machine it withholds the
    /// core from a process in another.
    pub fn never_yield() {
        YIELDING_ENABLED.store(false, Relaxed);
    }

    /// Makes the next wait of this process sleep without yielding first.
    pub fn skip_next_yield() {
        WAITS_WITHOUT_YIELD.store(1, Relaxed);
    }

    /// Whether yielding is enabled and no recent yield was slow.
    #[inline]
    fn is_yielding_effective() -> bool {
        PENALTY.load(Relaxed) == 0
            && WAITS_WITHOUT_YIELD.load(Relaxed) == 0
            && YIELDING_ENABLED.load(Relaxed)
    }

    /// Starts a wait. `spin` states that the awaited process has a core of its own.
    #[inline]
    pub fn new(spin: bool) -> Self {
        Self {
            spins_left: if spin { SPIN_COUNT } else { 0 },
            ..Self::with_yield_duration(YIELD_DURATION)
        }
    }

    /// Starts a wait that does not spin, and yields for at most `duration`.
    #[inline]
    pub fn with_yield_duration(duration: Duration) -> Self {
        Self { spins_left: 0, untimed_yields: 0, phase: Phase::Initial(duration) }
    }

    /// Starts a wait that sleeps at once.
    #[inline]
    pub fn exhausted() -> Self {
        Self { spins_left: 0, untimed_yields: 0, phase: Phase::Exhausted }
    }

    /// Spins or yields once. Returns false, without delay, when the caller should sleep instead.
    #[inline]
    pub fn pause(&mut self) -> bool {
        if self.spins_left == 0 {
            return self.yield_cpu();
        }
        self.spins_left -= 1;
        std::hint::spin_loop();
        true
    }

    #[inline]
    fn yield_cpu(&mut self) -> bool {
        let (last_yield, deadline) = match std::mem::replace(&mut self.phase, Phase::Exhausted) {
            Phase::Yielding { last_yield, deadline } => (last_yield, deadline),
            Phase::Initial(duration)
                if self.untimed_yields < MAX_UNTIMED_YIELDS && !must_time_yield() =>
            {
                (self.untimed_yields, self.phase) =
                    (self.untimed_yields + 1, Phase::Initial(duration));
                rustix::thread::sched_yield();
                return true;
            }
            Phase::Initial(duration)
                if YIELDING_ENABLED.load(Relaxed) && !try_decrement(&WAITS_WITHOUT_YIELD) =>
            {
                let now = Instant::now();
                (now, now + duration)
            }
            Phase::Initial(_) | Phase::Exhausted => return false,
        };
        rustix::thread::sched_yield();
        let now = Instant::now();
        if now - last_yield > SLOW_YIELD_THRESHOLD {
            let penalty = PENALTY.load(Relaxed);
            WAITS_WITHOUT_YIELD.store(penalty / 8, Relaxed);
            PENALTY.store(MAX_PENALTY.min(penalty * 2 + 8), Relaxed);
        } else {
            try_decrement(&PENALTY);
        }
        if now < deadline {
            self.phase = Phase::Yielding { last_yield: now, deadline };
        }
        true
    }
}

/// Whether the next yield must be timed or skipped.
#[inline]
fn must_time_yield() -> bool {
    let is_due = !try_decrement(&YIELDS_UNTIL_SAMPLE);
    if is_due {
        YIELDS_UNTIL_SAMPLE.store(SAMPLE_INTERVAL, Relaxed);
    }
    is_due || !SpinWait::is_yielding_effective()
}

/// Decrements `counter` if it is above zero, and returns whether it was. Concurrent updates may be
/// lost, which is harmless because the counters are heuristics.
#[inline]
fn try_decrement(counter: &AtomicU32) -> bool {
    counter.load(Relaxed).checked_sub(1).map(|value| counter.store(value, Relaxed)).is_some()
}
