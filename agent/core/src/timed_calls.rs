//! The Gets and lookups that have a `PMIX_TIMEOUT`. Another node enforces that timeout, so the
//! caller's node must notice when the call outlives it.

use std::{collections::BTreeMap, time::Instant};

use wireup_protocol::client::ClientRequest;
use wireup_types::ProcId;

use crate::clients::{PendingRequest, RequestKey};

#[derive(Default)]
pub(crate) struct TimedCalls(BTreeMap<RequestKey, (Instant, Responder)>);

#[derive(Clone, Copy)]
pub(crate) enum Responder {
    NodeOf(ProcId),
    DirectoryPrimary,
}

impl TimedCalls {
    /// Records `request`, which a rank has made at `now`, if it is such a call.
    #[inline]
    pub fn insert(&mut self, now: Instant, pending: &PendingRequest, request: &ClientRequest) {
        let responder = match request {
            ClientRequest::Dmodex(_, get) => Responder::NodeOf(get.owner),
            ClientRequest::Service(..) => Responder::DirectoryPrimary,
            _ => return,
        };
        if let Some(deadline) = request.get_timeout().and_then(|timeout| now.checked_add(timeout)) {
            self.0.insert(pending.get_key(), (deadline, responder));
        }
    }

    #[inline]
    pub fn remove(&mut self, request: &PendingRequest) {
        if !self.0.is_empty() {
            self.0.remove(&request.get_key());
        }
    }

    /// Who owes a response to each call whose timeout has passed at `now`.
    pub fn overdue_responders(&self, now: Instant) -> impl Iterator<Item = Responder> {
        let calls = self.0.values();
        calls.filter_map(move |&(deadline, responder)| (deadline <= now).then_some(responder))
    }

    pub fn retained_count(&self) -> usize {
        self.0.len()
    }
}
