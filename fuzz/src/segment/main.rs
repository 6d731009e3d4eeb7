//! Shared memory that another process has corrupted: pipes, barriers and the store.
#![cfg_attr(fuzzing, no_main)]

use std::{fs::File, os::unix::fs::FileExt};

use wireup_fuzz::tagged;
use wireup_protocol::{
    collective::ContextId,
    store::{self, Entry, ROOT_WORDS, Root, RootWord, StoreKey, TaggedOffset},
};
use wireup_shm::{
    Arena, ArenaReader, ArriveResult, Pipe, PipeReader, PipeWriter, Shared, ShmBarrier,
};
use wireup_types::{Encoded, JobId, NodeId, ProcId, Rank, Value};

const WORD: usize = size_of::<u64>();

wireup_fuzz::target!(check, seeds);

fn seeds() -> Vec<Vec<u8>> {
    let script = |steps: &[[u8; 2]]| {
        Vec::from_iter(steps.iter().flat_map(|step| [&step[..], &3u64.to_le_bytes()].concat()))
    };
    let scripts = [
        script(&[[0, 2], [0, 2], [1, 0], [0, 200], [1, 0], [0, 3], [0, 3], [0, 3]]),
        script(&[[0, 2], [2, 0], [1, 0], [0, 2], [2, 16], [1, 0]]),
    ];
    [tagged(0, &scripts), tagged(1, &scripts), tagged(2, [sample_store()]), tagged(3, &scripts)]
        .concat()
}

fn check(input: &[u8]) {
    match input {
        [0, script @ ..] => check_pipe(steps(script)),
        [1, script @ ..] => check_barrier(steps(script)),
        [2, contents @ ..] => check_store(contents),
        [3, script @ ..] => check_arena(steps(script)),
        _ => {}
    }
}

/// An action and its two operands.
type Step = (u8, u8, u64);

fn steps(script: &[u8]) -> impl Iterator<Item = Step> {
    let step = |&[action, byte_operand, ref word_operand @ ..]: &[u8; 2 + WORD]| {
        (action % 3, byte_operand, u64::from_le_bytes(*word_operand))
    };
    script.as_chunks().0.iter().map(step)
}

/// Overwrites one word of a segment that holds a `T`.
fn corrupt_word<T>(segment: &File, word: u8, value: u64) {
    let offset = usize::from(word) * WORD % size_of::<T>();
    segment.write_all_at(&value.to_ne_bytes(), offset as u64).unwrap();
}

/// An uncorrupted pipe delivers exactly what was written, and no read exceeds the pipe's capacity.
fn check_pipe(steps: impl Iterator<Item = Step>) {
    const WORDS: usize = 16;

    let (pipe, segment) = Shared::<Pipe<WORDS>>::create("pipe").unwrap();
    let segment = File::from(segment);
    let (mut writer, mut reader) = (PipeWriter::default(), PipeReader::default());
    let (mut sent, mut is_intact) = (Vec::<u8>::new(), true);
    for (action, byte_operand, word_operand) in steps {
        match action {
            0 => {
                let bytes =
                    word_operand.to_le_bytes().into_iter().cycle().take(byte_operand.into());
                let (bytes, had_capacity) = (Vec::from_iter(bytes), writer.has_capacity(&pipe));
                let written = writer.write(&pipe, &bytes);
                assert!(!is_intact || (written > 0) == (had_capacity && byte_operand > 0));
                sent.extend(&bytes[..written]);
            }
            1 => {
                let (mut read, was_ready) = (Vec::new(), reader.is_ready(&pipe));
                let result = reader.read(&pipe, &mut read);
                assert!(read.len() < WORDS * WORD);
                assert!(
                    !is_intact || result.is_ok() && sent == read && was_ready != sent.is_empty()
                );
                sent.clear();
            }
            _ => {
                corrupt_word::<Pipe<WORDS>>(&segment, byte_operand, word_operand);
                is_intact = false;
            }
        }
    }
}

/// An uncorrupted barrier completes exactly when its last member arrives.
fn check_barrier(steps: impl Iterator<Item = Step>) {
    let (barrier, segment) = Shared::<ShmBarrier>::create("barrier").unwrap();
    let segment = File::from(segment);
    let (mut waiting, mut is_intact) = (Vec::new(), true);
    for (action, byte_operand, word_operand) in steps {
        match action {
            0 => {
                // An operation's tag implies its size.
                let (tag, size) = (u64::from(byte_operand), usize::from(byte_operand % 4) + 2);
                let is_free = waiting.first().is_none_or(|&(other, _)| other == tag);
                let is_last = waiting.len() + 1 == size;
                match barrier.arrive(tag, size, || word_operand) {
                    ArriveResult::Waiting(token) => {
                        assert!(!is_intact || is_free && !is_last && !barrier.is_complete(token));
                        waiting.push((tag, token));
                    }
                    ArriveResult::Complete(serial) => {
                        assert!(!is_intact || is_free && is_last);
                        for (_, token) in waiting.drain(..).filter(|_| is_intact) {
                            assert!(barrier.is_complete(token) && !barrier.withdraw(token));
                            assert_eq!(token.serial, serial);
                        }
                        assert_ne!(
                            ContextId::from_local_barrier(NodeId(0), serial),
                            ContextId::from_agreement(serial)
                        );
                    }
                    ArriveResult::Opening | ArriveResult::Occupied => {
                        assert!(!is_intact || !is_free)
                    }
                }
            }
            1 => {
                if let Some((_, token)) = waiting.pop() {
                    assert!(barrier.withdraw(token) || !is_intact);
                }
            }
            _ => {
                corrupt_word::<ShmBarrier>(&segment, byte_operand, word_operand);
                is_intact = false;
            }
        }
    }
}

const KEY: StoreKey =
    StoreKey { owner: ProcId { job: JobId(0), rank: Rank(1) }, context: 0, name: b"addr" };

/// The root, an index of four slots, and one entry.
fn sample_store() -> Vec<u8> {
    let (mut arena, mut value) = (Arena::create("store").unwrap(), Vec::new());
    Value::from("text").encode(&mut value);
    let mut entry = Vec::new();
    Entry { key: KEY, version: 1, value: Encoded(&value) }.write(|piece| entry.extend(piece));
    let (_, region) = arena.allocate((ROOT_WORDS + 4) * WORD + entry.len(), WORD).unwrap();
    region.write((ROOT_WORDS + 4) * WORD, &entry);
    let words = arena.reader().words(0, ROOT_WORDS + 4).unwrap();
    TaggedOffset::to_table((ROOT_WORDS * WORD) as u64, 4).store(&words[1]);
    TaggedOffset::to_entry(((ROOT_WORDS + 4) * WORD) as u64, KEY.hash())
        .store(&words[ROOT_WORDS + KEY.hash() as usize % 4]);
    assert_eq!(store::find(arena.reader(), &KEY), Some(Encoded(&value)));
    region.read(0..region.len()).to_vec()
}

/// A reader finds a value or none, and an entry is written as it was read.
fn check_store(contents: &[u8]) {
    let mut arena = Arena::create("store").unwrap();
    arena.allocate(contents.len(), WORD).unwrap().1.write(0, contents);
    let reader = ArenaReader::new(arena.share().unwrap()).unwrap();
    if let Some(value) = store::find(&reader, &KEY)
        && let (Some(_), Err(status)) = (value.borrowed(), value.decode())
    {
        panic!("it can be borrowed, but decodes as {status}");
    }
    for pointer in Root::of(&reader).get_table(RootWord::Index).unwrap_or_default().iter().take(8) {
        if let Some(entry) =
            TaggedOffset::load(pointer).and_then(|tagged| Entry::read_at(&reader, tagged.offset()))
        {
            std::hint::black_box((store::find(&reader, &entry.key), entry.value.0.last().copied()));
        }
    }
    let mut remaining = contents;
    while let Some(entry) = Entry::parse(remaining) {
        entry.write(|piece| remaining = remaining.strip_prefix(piece).unwrap());
    }
}

/// Allocations do not overlap, and a reader sees each, or nothing where there is none.
fn check_arena(steps: impl Iterator<Item = Step>) {
    let mut arena = Arena::create("arena").unwrap();
    let reader = ArenaReader::new(arena.share().unwrap()).unwrap();
    let mut end = 0;
    for (action, byte_operand, word_operand) in steps.take(8) {
        if action == 0 {
            // Only rarely large enough to need a new mapping, since all its pages are touched.
            let max_len = if byte_operand == u8::MAX { 5 << 20 } else { 64 << 10 };
            let (len, align) = (word_operand as usize % max_len + 1, 1 << (byte_operand % 17));
            let (offset, region) = arena.allocate(len, align).unwrap();
            assert!(offset >= end && offset % align as u64 == 0);
            end = offset + len as u64;
            region.write(len - 1, &[byte_operand]);
            assert_eq!(reader.bytes(offset, len).unwrap().last(), Some(&byte_operand));
        } else {
            std::hint::black_box(
                reader.bytes(word_operand, byte_operand.into()).map(<[u8]>::to_vec),
            );
        }
    }
}
