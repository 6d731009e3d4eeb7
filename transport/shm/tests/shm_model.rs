//! Model-checks the shared-memory protocols. Run it with `RUSTFLAGS="--cfg loom"`.
//!
//! To the other processes, one that stops permanently is one that takes no further step before they
//! finish. So the surviving threads never wait on a thread that may stop, and among the
//! interleavings loom runs them to completion between any two steps of that thread.
#![cfg(loom)]

use std::time::Duration;

use loom::{
    sync::{
        Arc, Notify,
        atomic::{AtomicU32, AtomicU64, Ordering},
    },
    thread,
};
use wireup_shm::{
    ArriveResult, EventCount, Generation, PinTable, Pipe, PipeReader, PipeWriter, ShmBarrier,
    WaiterSet, WakeFlag,
};

/// Tries every interleaving with up to three preemptions, or `LOOM_MAX_PREEMPTIONS`.
fn check_model(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(test);
}

/// The barrier's serial number, or `None` if the member fell back to the agent.
type Observed = Option<u64>;

/// Arrives at `barrier`, and withdraws unless all members have arrived by its next step.
fn arrive_or_withdraw(
    barrier: &ShmBarrier,
    tag: u64,
    member_count: usize,
    serial: u64,
) -> Observed {
    match barrier.arrive(tag, member_count, || serial) {
        ArriveResult::Complete(serial) => Some(serial),
        ArriveResult::Waiting(token) => {
            (barrier.is_complete(token) || !barrier.withdraw(token)).then_some(token.serial)
        }
        ArriveResult::Opening | ArriveResult::Occupied => None,
    }
}

/// Runs `member(0)` to `member(count - 1)` concurrently.
fn run_concurrently<T: Send + Sync + 'static, R: Send + 'static>(
    shared: T,
    count: u64,
    member: fn(&T, u64) -> R,
) -> Vec<R> {
    let shared = Arc::new(shared);
    let spawn = |index| {
        let shared = shared.clone();
        thread::spawn(move || member(&shared, index))
    };
    let others: Vec<_> = (1..count).map(spawn).collect();
    let first = member(&shared, 0);
    [first].into_iter().chain(others.into_iter().map(|other| other.join().unwrap())).collect()
}

#[test]
fn barrier_completes_for_all_members_or_none() {
    static COMPLETED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    check_model(|| {
        let observed = run_concurrently(ShmBarrier::default(), 3, |barrier, index| {
            arrive_or_withdraw(barrier, 7, 3, index)
        });
        assert!(observed.iter().all(|&value| value == observed[0]), "{observed:?}");
        COMPLETED.fetch_or(observed[0].is_some(), Ordering::Relaxed);
    });
    assert!(COMPLETED.load(Ordering::Relaxed), "no interleaving completed the barrier");
}

#[test]
fn barrier_counts_dead_member_for_all_or_none() {
    check_model(|| {
        let observed = run_concurrently(ShmBarrier::default(), 3, |barrier, index| match index {
            2 => {
                matches!(barrier.arrive(7, 3, || 2), ArriveResult::Opening | ArriveResult::Occupied)
                    .then_some(u64::MAX)
            }
            _ => arrive_or_withdraw(barrier, 7, 3, index),
        });
        assert_eq!(observed[0], observed[1]);
        assert!(
            observed[0].is_none() || observed[2].is_none(),
            "the barrier completed without member 2"
        );
    });
}

#[test]
fn barrier_never_mixes_two_operations() {
    check_model(|| {
        let observed = run_concurrently(ShmBarrier::default(), 3, |barrier, index| {
            arrive_or_withdraw(barrier, index / 2, 2, index)
        });
        assert!(
            observed[0] == observed[1] && observed[0] != Some(2) && observed[2].is_none(),
            "{observed:?}"
        );
    });
}

#[test]
fn barrier_distinguishes_consecutive_generations() {
    check_model(|| {
        let observed = run_concurrently(ShmBarrier::default(), 2, |barrier, index| {
            let first = arrive_or_withdraw(barrier, 7, 2, index);
            (first, first.and_then(|_| arrive_or_withdraw(barrier, 7, 2, 2 + index)))
        });
        assert_eq!(observed[0], observed[1]);
        assert!(observed[0].1.is_none_or(|serial| serial >= 2));
    });
}

#[test]
fn barrier_makes_earlier_writes_visible() {
    check_model(|| {
        let shared = (ShmBarrier::default(), [AtomicU32::new(0), AtomicU32::new(0)]);
        run_concurrently(shared, 2, |(barrier, flags), index| {
            flags[index as usize].store(1, Ordering::Relaxed);
            if arrive_or_withdraw(barrier, 7, 2, 0).is_some() {
                assert_eq!(flags[1 - index as usize].load(Ordering::Relaxed), 1);
            }
        });
    });
}

#[test]
fn barrier_completion_wakes_waiter() {
    check_model(|| {
        let barrier = ShmBarrier::default();
        let ArriveResult::Waiting(token) = barrier.arrive(7, 2, || 0) else {
            panic!("the first member must wait")
        };
        run_concurrently(
            (barrier, EventCount::default(), token),
            2,
            |(barrier, event_count, token), index| {
                if index == 1 {
                    assert!(matches!(barrier.arrive(7, 2, || 1), ArriveResult::Complete(0)));
                    return event_count.notify(barrier.waiters.take());
                }
                sleep_until(event_count, &barrier.waiters, || barrier.is_complete(*token));
            },
        );
    });
}

fn sleep_until(event_count: &EventCount, waiters: &WaiterSet, mut condition: impl FnMut() -> bool) {
    loop {
        let waiter = event_count.prepare_wait(0);
        waiter.register(waiters);
        if condition() {
            return;
        }
        waiter.sleep(Duration::MAX);
    }
}

const MESSAGE: &[u8] = b"twenty bytes of data";

#[test]
fn pipe_write_wakes_reader() {
    check_model(|| {
        let shared = (Pipe::<8>::default(), EventCount::default(), WaiterSet::default());
        run_concurrently(shared, 2, |(pipe, event_count, waiters), index| {
            if index == 1 {
                let mut writer = PipeWriter::default();
                for part in MESSAGE.chunks(12) {
                    assert_eq!(writer.write(pipe, part), part.len());
                    event_count.notify(waiters.take());
                }
                return;
            }
            let (mut reader, mut read) = (PipeReader::default(), Vec::new());
            sleep_until(event_count, waiters, || {
                reader.read(pipe, &mut read).is_ok() && read == MESSAGE
            });
        });
    });
}

#[test]
fn pipe_holds_valid_prefix_when_writer_stops() {
    check_model(|| {
        run_concurrently(Pipe::<2>::default(), 2, |pipe, index| {
            if index == 1 {
                let (mut writer, mut remaining) = (PipeWriter::default(), MESSAGE);
                (0..3).for_each(|_| remaining = &remaining[writer.write(pipe, remaining)..]);
                return;
            }
            let (mut reader, mut read) = (PipeReader::default(), Vec::new());
            (0..3).for_each(|_| reader.read(pipe, &mut read).unwrap());
            assert!(MESSAGE.starts_with(&read), "{read:?}");
        });
    });
}

#[test]
fn notify_wakes_waiter_despite_concurrent_take() {
    check_model(|| {
        let updates = [AtomicU32::new(0), AtomicU32::new(0)];
        run_concurrently(
            (updates, EventCount::default(), WaiterSet::default()),
            3,
            |(updates, event_count, waiters), index| {
                if let Some(update) = updates.get(index as usize) {
                    update.store(1, Ordering::Relaxed);
                    return event_count.notify(waiters.take());
                }
                sleep_until(event_count, waiters, || {
                    updates.iter().all(|value| value.load(Ordering::Relaxed) == 1)
                });
            },
        );
    });
}

/// A pipe between a rank, which sleeps on the event count, and its agent, which sleeps on a
/// doorbell.
#[derive(Default)]
struct ClientSegment {
    pipe: Pipe<2>,
    event_count: EventCount,
    update_waiters: WaiterSet,
    backlog: AtomicU32,
    agent_asleep: AtomicU64,
    doorbell: Notify,
}

impl ClientSegment {
    /// More than the pipe holds.
    const MESSAGE: &[u8] = b"twelve bytes";

    fn wake_agent(&self) {
        if self.agent_asleep.is_raised() {
            self.doorbell.notify();
        }
    }

    fn agent_sleep_unless(&self, has_work: impl Fn() -> bool) {
        self.agent_asleep.raise();
        if !has_work() {
            self.doorbell.wait();
        }
        self.agent_asleep.lower();
    }
}

#[test]
fn long_request_is_delivered_when_both_sides_sleep() {
    check_model(|| {
        run_concurrently(ClientSegment::default(), 2, |segment, index| {
            if index == 0 {
                let (mut writer, mut remaining) = (PipeWriter::default(), ClientSegment::MESSAGE);
                return sleep_until(&segment.event_count, &segment.update_waiters, || {
                    remaining = &remaining[writer.write(&segment.pipe, remaining)..];
                    segment.wake_agent();
                    remaining.is_empty()
                });
            }
            let (mut reader, mut read) = (PipeReader::default(), Vec::new());
            while read != ClientSegment::MESSAGE {
                segment.agent_sleep_unless(|| reader.is_ready(&segment.pipe));
                if reader.is_ready(&segment.pipe) {
                    reader.read(&segment.pipe, &mut read).unwrap();
                    segment.event_count.notify(segment.update_waiters.take());
                }
            }
        });
    });
}

#[test]
fn reply_backlog_is_delivered_when_both_sides_sleep() {
    check_model(|| {
        run_concurrently(ClientSegment::default(), 2, |segment, index| {
            if index == 0 {
                let (mut reader, mut read) = (PipeReader::default(), Vec::new());
                return sleep_until(&segment.event_count, &segment.update_waiters, || {
                    if reader.is_ready(&segment.pipe) {
                        reader.read(&segment.pipe, &mut read).unwrap();
                        if segment.backlog.is_raised() {
                            segment.wake_agent();
                        }
                    }
                    read == ClientSegment::MESSAGE
                });
            }
            let (mut writer, mut remaining) = (PipeWriter::default(), ClientSegment::MESSAGE);
            loop {
                remaining = &remaining[writer.write(&segment.pipe, remaining)..];
                segment.event_count.notify(segment.update_waiters.take());
                if remaining.is_empty() {
                    return segment.backlog.lower();
                }
                segment.backlog.raise();
                segment.agent_sleep_unless(|| writer.has_capacity(&segment.pipe));
            }
        });
    });
}

/// A store with one value of two words, which moves between two cells.
#[derive(Default)]
struct ModelStore {
    generation: AtomicU64,
    /// The index of the current cell. A pin is this index plus one.
    current: AtomicU64,
    cells: [[AtomicU64; 2]; 2],
    pins: PinTable,
}

impl ModelStore {
    /// Stores versions 1 and 2. Version 2 reuses the first cell, unless a reader has pinned that.
    fn replace_twice(&self, revokes_pins: bool) {
        let mut pins = Vec::new();
        if revokes_pins {
            self.pins.revoke(&mut pins);
        }
        self.cells[1].iter().for_each(|word| word.store(1, Ordering::Relaxed));
        self.current.store(1, Ordering::Release);
        Generation(&self.generation).advance();
        if !revokes_pins {
            self.pins.collect(&mut pins);
        }
        if !pins.contains(&1) {
            self.cells[0].iter().for_each(|word| word.store(2, Ordering::Relaxed));
            self.current.store(0, Ordering::Release);
        }
    }

    /// One attempt of `wireup_protocol::store::read`.
    fn try_read(&self) -> Option<[u64; 2]> {
        let generation = Generation(&self.generation);
        let start = generation.begin_read();
        let index = self.current.load(Ordering::Acquire);
        let copy =
            || self.cells[index as usize].each_ref().map(|word| word.load(Ordering::Relaxed));
        match self.pins.pin(index + 1) {
            Some(_pin) => generation.is_current(start).then(copy),
            None => {
                let value = copy();
                generation.is_current(start).then_some(value)
            }
        }
    }
}

/// The writer never waits, so it also finishes while the reader is stopped at any step.
#[test]
fn reader_never_sees_reused_memory() {
    for revokes_pins in [false, true] {
        check_model(move || {
            let store = Arc::new(ModelStore::default());
            let shared = store.clone();
            let reader = thread::spawn(move || shared.try_read());
            store.replace_twice(revokes_pins);
            let value = reader.join().unwrap();
            assert!(value.is_none_or(|[first, second]| first == second), "{value:?}");
        });
    }
}

/// The agent adds a block to the directory and then clears the block array. A search reads the array
/// and then the directory.
#[test]
fn reader_finds_a_block_that_moves_from_the_array_to_the_directory() {
    check_model(|| {
        let words = [AtomicU64::new(1), AtomicU64::new(0)];
        run_concurrently(words, 2, |[array, directory], index| {
            if index == 0 {
                directory.store(1, Ordering::Release);
                return array.store(0, Ordering::Release);
            }
            assert!([array, directory].iter().any(|word| word.load(Ordering::Acquire) == 1));
        });
    });
}
