//! Decides when a namespace that has ended *expires*, and all nodes drop what they know of it.
//!
//! The nodes of a collective follow from the process maps of its members, so a namespace must expire
//! at the same point in every node's view. All nodes receive the ends of namespaces in one order, and
//! so select the same candidates. Each node votes in an agreement with the candidates that it still
//! uses, and opens no collective with any other candidate until the outcome. The candidates that no node
//! uses then expire, and the others are candidates in the next round.

use std::collections::VecDeque;

use wireup_types::{JobId, limits::ENDED_NAMESPACES};

/// How many ended namespaces are kept.
#[derive(Clone, Copy, Debug)]
pub struct ExpiryPolicy {
    /// This many of the namespaces that ended last are no candidates.
    pub retained_count: usize,
    /// A round starts when there are this many new candidates. It must not be zero.
    pub batch_size: usize,
}

impl Default for ExpiryPolicy {
    fn default() -> Self {
        Self { retained_count: ENDED_NAMESPACES, batch_size: ENDED_NAMESPACES / 4 }
    }
}

#[derive(Debug)]
pub(crate) struct ExpiryRounds {
    policy: ExpiryPolicy,
    /// The namespaces that have never been candidates, in the order in which they ended.
    ended: VecDeque<JobId>,
    /// Ascending.
    candidates: Vec<JobId>,
    is_voting: bool,
}

impl ExpiryRounds {
    pub fn new(policy: ExpiryPolicy) -> Self {
        Self { policy, ended: VecDeque::new(), candidates: Vec::new(), is_voting: false }
    }

    /// The first namespace identifies the job, and never expires.
    pub fn handle_job_end(&mut self, job: JobId) {
        self.ended.extend((job != JobId(0)).then_some(job));
    }

    /// Starts a round if one is due, and returns its candidates in ascending order.
    pub fn try_start(&mut self) -> Option<Vec<JobId>> {
        let ExpiryPolicy { retained_count, batch_size } = self.policy;
        if self.is_voting || self.ended.len() < retained_count + batch_size {
            return None;
        }
        self.is_voting = true;
        self.candidates.extend(self.ended.drain(..batch_size));
        self.candidates.sort_unstable();
        Some(self.candidates.clone())
    }

    /// Ends the round, given the ascending candidates that are `in_use` on any node. Returns the
    /// namespaces that expire, in ascending order.
    pub fn finish(&mut self, in_use: Vec<JobId>) -> Vec<JobId> {
        self.is_voting = false;
        let mut expired = std::mem::replace(&mut self.candidates, in_use);
        expired.retain(|job| self.candidates.binary_search(job).is_err());
        expired
    }

    pub fn retained_count(&self) -> usize {
        self.is_voting.into()
    }
}
