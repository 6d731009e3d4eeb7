//! A single-producer, single-consumer byte stream between two processes.

use super::sync::{AtomicU64, Ordering};

/// A ring buffer of `WORDS` 64-bit words with one writer and one reader.
///
/// It holds chunks: a word with the length in bytes, then the bytes. A chunk is published
/// atomically, so a writer that dies leaves a truncated stream, never a corrupt one. Each end keeps
/// its own position in private memory.
#[derive(Debug)]
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[repr(C)]
pub struct Pipe<const WORDS: usize> {
    written: Position,
    read: Position,
    words: [AtomicU64; WORDS],
}

#[derive(Debug, Default)]
#[cfg_attr(not(loom), derive(zerocopy::FromBytes))]
#[repr(C, align(128))]
struct Position(AtomicU64);

impl<const WORDS: usize> Default for Pipe<WORDS> {
    fn default() -> Self {
        let words = std::array::from_fn(|_| AtomicU64::new(0));
        Self { written: Position::default(), read: Position::default(), words }
    }
}

impl<const WORDS: usize> Pipe<WORDS> {
    fn word_at(&self, position: u64) -> &AtomicU64 {
        &self.words[(position % WORDS as u64) as usize]
    }
}

const WORD_BYTES: usize = size_of::<u64>();

/// The pipe holds an impossible write position or chunk length.
#[derive(Debug, thiserror::Error)]
#[error("its shared memory has been overwritten")]
pub struct CorruptPipe;

/// The writing end.
#[derive(Debug, Default)]
pub struct PipeWriter {
    written: u64,
    /// A cached copy of the reader's position. Loading it for each write would cost a cache miss.
    read: u64,
}

impl PipeWriter {
    /// Whether [`write`](Self::write) would accept at least one byte.
    pub fn has_capacity<const WORDS: usize>(&self, pipe: &Pipe<WORDS>) -> bool {
        self.free_bytes::<WORDS>(pipe.read.0.load(Ordering::Relaxed)) > 0
    }

    fn free_bytes<const WORDS: usize>(&self, read: u64) -> usize {
        let used = self.written.wrapping_sub(read).min(WORDS as u64) as usize;
        (WORDS - used).saturating_sub(1) * WORD_BYTES
    }

    /// Writes as much of `bytes` as fits, and returns the number of bytes written.
    pub fn write<const WORDS: usize>(&mut self, pipe: &Pipe<WORDS>, bytes: &[u8]) -> usize {
        if self.free_bytes::<WORDS>(self.read) < bytes.len() {
            self.read = pipe.read.0.load(Ordering::Acquire);
        }
        let chunk = &bytes[..bytes.len().min(self.free_bytes::<WORDS>(self.read))];
        if chunk.is_empty() {
            return 0;
        }

        let (full_words, remainder) = chunk.as_chunks::<WORD_BYTES>();
        let mut padded_word = [0; WORD_BYTES];
        padded_word[..remainder.len()].copy_from_slice(remainder);
        let header = (chunk.len() as u64).to_ne_bytes();
        let mut position = self.written;
        [header]
            .iter()
            .chain(full_words)
            .chain((!remainder.is_empty()).then_some(&padded_word))
            .for_each(|bytes| {
                pipe.word_at(position).store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
                position += 1;
            });
        self.written = position;
        pipe.written.0.store(position, Ordering::Release);
        chunk.len()
    }
}

/// The reading end.
#[derive(Debug, Default)]
pub struct PipeReader {
    read: u64,
}

impl PipeReader {
    /// Whether `pipe` has unread data.
    pub fn is_ready<const WORDS: usize>(&self, pipe: &Pipe<WORDS>) -> bool {
        pipe.written.0.load(Ordering::Relaxed) != self.read
    }

    /// Appends all unread bytes of `pipe` to `output`.
    pub fn read<const WORDS: usize>(
        &mut self,
        pipe: &Pipe<WORDS>,
        output: &mut Vec<u8>,
    ) -> Result<(), CorruptPipe> {
        let written = pipe.written.0.load(Ordering::Acquire);
        if written.wrapping_sub(self.read) > WORDS as u64 {
            return Err(CorruptPipe);
        }
        while self.read != written {
            let len = pipe.word_at(self.read).load(Ordering::Relaxed);
            let (payload_start, word_count) = (self.read + 1, len.div_ceil(WORD_BYTES as u64));
            if word_count > written - payload_start {
                return Err(CorruptPipe);
            }
            let start = output.len();
            output.resize(start + word_count as usize * WORD_BYTES, 0);
            for (position, bytes) in
                (payload_start..).zip(output[start..].as_chunks_mut::<WORD_BYTES>().0)
            {
                *bytes = pipe.word_at(position).load(Ordering::Relaxed).to_ne_bytes();
            }
            output.truncate(start + len as usize);
            self.read = payload_start + word_count;
        }
        pipe.read.0.store(written, Ordering::Release);
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn read_returns_written_bytes_of_any_length_across_wraparound() {
        let pipe = Pipe::<8>::default();
        let (mut writer, mut reader) = (PipeWriter::default(), PipeReader::default());
        for len in 0..200 {
            let sent: Vec<u8> = (0..len).collect();
            let (mut remaining, mut received) = (&sent[..], Vec::new());
            while !remaining.is_empty() {
                remaining = &remaining[writer.write(&pipe, remaining)..];
                reader.read(&pipe, &mut received).unwrap();
            }
            assert_eq!(received, sent);
        }
    }

    #[test]
    fn read_rejects_corrupt_position_or_length() {
        for (written, len) in [(9, 0), (u64::MAX, 0), (2, 9), (8, u64::MAX)] {
            let pipe = Pipe::<8>::default();
            pipe.written.0.store(written, Ordering::Relaxed);
            pipe.words[0].store(len, Ordering::Relaxed);
            assert!(PipeReader::default().read(&pipe, &mut Vec::new()).is_err());
        }
    }
}
