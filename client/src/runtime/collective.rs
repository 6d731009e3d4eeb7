//! Runs a collective: in a shared-memory barrier if it can, and otherwise at the agent.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use tracing::{Level, trace};
use wireup_protocol::{
    client::{ClientRequest, Response},
    collective::{CollectiveKind, CollectiveResult, ContextId, Digest, Signature},
};
use wireup_shm::{ArriveResult, SpinWait};
use wireup_types::Status;

use super::shared::{Continuation, Runtime, State};
use crate::{
    error::Result,
    protocol::{barriers::BarrierExit, collective::Collective},
};

/// How long a collective waits for the agent to store this rank's commits, before it runs at the
/// agent instead of in a shared-memory barrier.
const COMMIT_TIMEOUT: Duration = Duration::from_micros(100);

impl Runtime {
    /// Like [`start_collective`](Self::start_collective), if the agent serves all members.
    pub(super) fn start_agent_collective(
        &self,
        state: &mut State,
        collective: Collective,
        complete: impl FnOnce(&Self, &mut State, Result<CollectiveResult>) + Send + 'static,
    ) {
        let signature = &collective.signature;
        trace!(members = signature.members.len(), "{} started", signature.kind);
        let group = signature.kind.group();
        if signature.members.spans_jobs() {
            self.count_cross_namespace_call(state);
        }
        let local_digest =
            self.resolver().are_local(&signature.members).then(|| Digest::of(signature));
        let unnumbered = local_digest.filter(|_| signature.kind.is_unnumbered());
        let is_overlapping =
            unnumbered.is_some_and(|digest| state.barriers.begin_unnumbered(digest));
        let new_peers = (collective.contribution.collect
            && !signature.members.is_subset(&state.collected_peers))
        .then(|| Box::new(signature.members.clone()));
        let continuation = move |runtime: &Self, state: &mut State, response| {
            let result = match response {
                Ok(Response::Collective(result)) => Ok(result),
                Ok(Response::Status(status)) | Err(status) => Err(status),
                Ok(_) => Err(Status::ERROR),
            };
            if let Some(digest) = unnumbered {
                let has_timed_out = result.as_ref().is_ok_and(|result| !result.late.is_empty());
                state.sequence_numbers.avoids_unnumbered_barriers |= has_timed_out;
                state.barriers.finish_unnumbered(digest);
            }
            if let Ok(result) = &result {
                state.barriers.record_result(group, result);
                if let Some(peers) = new_peers.filter(|_| result.late.is_empty()) {
                    state.collected_peers =
                        state.collected_peers.union(&peers.difference(&result.left));
                }
            }
            complete(runtime, state, result);
        };
        if is_overlapping {
            // The agent must receive the earlier call first.
            self.withdraw_from_barriers(state);
        } else if let Some(digest) =
            local_digest.filter(|_| self.can_use_barrier(state, &collective))
        {
            match self.arrive_at_barrier(digest, signature) {
                ArriveResult::Complete(serial) => {
                    let response = self.build_barrier_response(&signature.kind, serial);
                    return continuation(self, state, Ok(response));
                }
                ArriveResult::Waiting(token) => {
                    return state.barriers.insert(
                        digest,
                        token,
                        collective,
                        Box::new(continuation),
                    );
                }
                ArriveResult::Opening | ArriveResult::Occupied => {}
            }
        }
        self.send_collective(state, collective, Box::new(continuation));
    }

    fn can_use_barrier(&self, state: &State, collective: &Collective) -> bool {
        state.barriers.is_eligible(collective)
            && !(state.sequence_numbers.avoids_unnumbered_barriers
                && collective.signature.kind.is_unnumbered())
            && !self.is_awaited_at_agent()
            && self.wait_for_stored_commits(state.staged_puts.commit_count())
    }

    /// Whether other members already wait for this rank in a node-local collective at the agent.
    #[inline]
    pub(super) fn is_awaited_at_agent(&self) -> bool {
        self.segments().flags().agent_collectives.load(Ordering::Relaxed) != 0
    }

    /// Waits briefly until the agent has stored `commit_count` commits, which must be readable when
    /// the other members leave the barrier. That is faster than running the collective at the agent.
    fn wait_for_stored_commits(&self, commit_count: u64) -> bool {
        let mut spin_wait = SpinWait::with_yield_duration(COMMIT_TIMEOUT);
        while self.segments().flags().stored_commits.load(Ordering::Acquire) != commit_count {
            if !spin_wait.pause() {
                return false;
            }
        }
        true
    }

    fn arrive_at_barrier(&self, digest: Digest, signature: &Signature) -> ArriveResult {
        let segment = self.segments().node();
        let (barrier, tag) = segment.select_barrier(digest);
        let allocate_serial = || match signature.kind {
            CollectiveKind::Construct { .. } => {
                segment.group_serial.fetch_add(1, Ordering::Relaxed)
            }
            _ => 0,
        };
        let mut spin_wait = SpinWait::new(true);
        loop {
            let result = barrier.arrive(tag, signature.members.len(), allocate_serial);
            match result {
                ArriveResult::Opening if spin_wait.pause() => continue,
                ArriveResult::Complete(_) => segment.event_count.notify(barrier.waiters.take()),
                _ => {}
            }
            return result;
        }
    }

    fn build_barrier_response(&self, kind: &CollectiveKind, serial: u64) -> Response {
        trace!("{kind} completed in shared memory");
        let context_id = ContextId::from_local_barrier(self.me.node, serial);
        Response::Collective(CollectiveResult::success(context_id))
    }

    fn send_collective(
        &self,
        state: &mut State,
        collective: Collective,
        continuation: Continuation,
    ) {
        let Collective { signature, contribution } = collective;
        let continuation = trace_agent_response(&signature.kind, continuation);
        let build = |id| ClientRequest::Collective(id, Arc::new(signature), contribution);
        self.send_request(state, build, continuation);
    }

    /// Withdraws from all barriers, and sends their collectives to the agent.
    pub fn withdraw_from_barriers(&self, state: &mut State) {
        self.poll_barriers(state, true);
    }

    /// Completes the collectives whose barriers are complete. Sends to the agent those that have
    /// timed out, or all others if `withdraw_all` is set. Returns whether any left its barrier.
    pub(super) fn poll_barriers(&self, state: &mut State, withdraw_all: bool) -> bool {
        let (segment, mut cursor, mut made_progress) = (self.segments().node(), 0, false);
        while let Some((exit, continuation)) =
            state.barriers.pop_finished(segment, &mut cursor, withdraw_all, Instant::now)
        {
            made_progress = true;
            match exit {
                BarrierExit::Completed { kind, serial } => {
                    continuation(self, state, Ok(self.build_barrier_response(&kind, serial)));
                }
                BarrierExit::Withdrawn(collective) => {
                    trace!("{} withdrawn from shared memory", collective.signature.kind);
                    // Another thread may be waiting on this barrier, which will now never complete.
                    self.segments().wake_callers();
                    self.send_collective(state, collective, continuation);
                }
            }
        }
        made_progress
    }
}

/// If tracing is enabled, wraps `continuation` so that it logs the response to collective `kind`.
fn trace_agent_response(kind: &CollectiveKind, continuation: Continuation) -> Continuation {
    if !tracing::enabled!(Level::TRACE) {
        return continuation;
    }
    let kind = kind.clone();
    Box::new(move |runtime, state, response| {
        match &response {
            Ok(Response::Collective(result)) => {
                let (lost, late) = (result.lost.len(), result.late.len());
                trace!(lost, late, "{kind} completed at the agent");
            }
            Ok(Response::Status(status)) | Err(status) => trace!("{kind} failed: {status}"),
            Ok(response) => trace!("{kind} failed: unexpected response {response:?}"),
        }
        continuation(runtime, state, response);
    })
}
