//! The values that are put but not yet committed.

use bytes::Bytes;
use wireup_protocol::client::ClientRequest;
use wireup_types::{Scope, Status, limits::COMMIT_BATCH_BYTES};

use crate::error::Result;

#[derive(Default)]
pub struct StagedPuts {
    puts: Vec<(Scope, String, Bytes)>,
    commit_count: u64,
}

impl StagedPuts {
    /// How many `Commit` requests have been sent.
    pub fn commit_count(&self) -> u64 {
        self.commit_count
    }

    /// Counts an empty `Commit` request and returns true, if none has been sent before.
    pub fn count_empty_first_commit(&mut self) -> bool {
        let is_first = self.commit_count == 0;
        self.commit_count += u64::from(is_first);
        is_first
    }

    /// Allocates space for one [`push`](Self::push), or fails with `ERR_NOMEM`.
    pub fn reserve(&mut self) -> Result<()> {
        self.puts.try_reserve(1).map_err(|_| Status::ERR_NOMEM)
    }

    pub fn push(&mut self, scope: Scope, key: &str, value: Bytes) {
        self.puts.push((scope, key.to_owned(), value));
    }

    /// Passes the staged values to `send` in `Commit` requests of bounded size. If `send` fails, the
    /// unsent values stay staged, because a later commit may have enough memory.
    pub fn commit(&mut self, mut send: impl FnMut(&ClientRequest) -> Result<()>) -> Result<()> {
        let mut puts = std::mem::take(&mut self.puts).into_iter().peekable();
        while puts.peek().is_some() {
            let (mut batch, mut size_bytes) = (Vec::new(), 0);
            while let Some(put) = puts.next_if(|_| size_bytes < COMMIT_BATCH_BYTES) {
                size_bytes += put.1.len() + put.2.len();
                batch.push(put);
            }
            let request = ClientRequest::Commit(batch);
            if let (Err(status), ClientRequest::Commit(batch)) = (send(&request), request) {
                self.puts = batch.into_iter().chain(puts).collect();
                return Err(status);
            }
            self.commit_count += 1;
        }
        Ok(())
    }
}

#[test]
fn commit_keeps_the_batches_that_were_not_sent() {
    let mut staged = StagedPuts::default();
    for key in ["a", "b", "c"] {
        staged.push(Scope::Global, key, vec![0; COMMIT_BATCH_BYTES].into());
    }
    let mut results = [Ok(()), Err(Status::ERR_NOMEM)].into_iter();
    assert_eq!(staged.commit(|_| results.next().unwrap()), Err(Status::ERR_NOMEM));
    assert_eq!(staged.commit_count(), 1);
    assert!(staged.puts.iter().map(|put| &put.1).eq(["b", "c"]));
}
