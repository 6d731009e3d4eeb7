//! Completes calls: polls the barriers and the connection, and blocks until either has an update.
//!
//! Any thread that waits for a call polls for all calls, so a blocking call does not depend on the
//! progress thread.

use std::time::{Duration, Instant};

use smallvec::SmallVec;
use wireup_protocol::{
    client::{AgentMessage, ClientRequest},
    segments::ClientFlags,
};
use wireup_shm::{BarrierToken, ShmBarrier, SpinWait, Waiter};
use wireup_types::Status;

use super::{
    blocked::BlockedThread,
    shared::{Runtime, State},
};
use crate::{
    connection::LIVENESS_CHECK_INTERVAL,
    protocol::agent_monitor::{CallId, MonitorAction},
    resolve::has_foreign_member,
};

/// The futex has 32 wake-up channels. Callers share the lower half, progress threads the upper.
pub(super) const CALLER_CHANNELS: u32 = 16;

/// The shared-memory words that change when a call in flight can progress. Reading them takes no lock.
struct PollSet<'a> {
    flags: &'a ClientFlags,
    update_count: u32,
    barriers: SmallVec<(&'a ShmBarrier, BarrierToken), 2>,
}

impl PollSet<'_> {
    /// Returns true at the first change, or false when `spin_wait` has expired.
    #[inline]
    fn spin_until_changed(&self, spin_wait: &mut SpinWait) -> bool {
        while spin_wait.pause() {
            if self.flags.update_count() != self.update_count
                || self.barriers.iter().any(|(barrier, token)| barrier.is_complete(*token))
            {
                return true;
            }
        }
        false
    }
}

impl Runtime {
    /// Polls until `take_result` returns a value, or until `deadline`. Between polls it spins, then
    /// yields, then sleeps.
    #[inline]
    pub fn block_on<T>(
        &self,
        deadline: Option<Instant>,
        take_result: impl Fn() -> Option<T>,
    ) -> Option<T> {
        let mut spin_wait = None;
        let (mut waiter, mut has_slept) = (None, false);
        let mut blocked_thread = BlockedThread::new(self);
        loop {
            if let Some(result) = take_result() {
                return Some(result);
            }
            let Some(mut state) = self.lock_until(deadline) else { return take_result() };
            let max_sleep = waiter.as_ref().map(|waiter| self.register_waiter(&mut state, waiter));
            let poll_set = self.poll_and_snapshot(&mut state);
            drop(state);
            if let Some(result) = take_result() {
                return Some(result);
            }
            let remaining =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if remaining.is_some_and(|remaining| remaining.is_zero()) {
                return None;
            }
            // Only a barrier can complete sooner than a yield returns.
            let spin_wait = spin_wait.get_or_insert_with(|| {
                SpinWait::new(self.may_spin && !poll_set.barriers.is_empty())
            });
            if let Some((waiter, max_sleep)) = waiter.take().zip(max_sleep) {
                waiter.sleep(remaining.map_or(max_sleep, |remaining| remaining.min(max_sleep)));
                // The first sleep usually ends with the result, so it skips this system call.
                if std::mem::replace(&mut has_slept, true) {
                    self.check_agent_liveness(deadline);
                    if deadline.is_none() {
                        blocked_thread.send_report();
                    }
                }
            } else if !poll_set.spin_until_changed(spin_wait) {
                let channel = self.client_index % CALLER_CHANNELS;
                waiter = Some(self.segments().node().event_count.prepare_wait(channel));
            }
        }
    }

    /// Completes every call that can be completed. Returns whether anything changed.
    pub fn poll(&self, state: &mut State) -> bool {
        let mut made_progress = self.poll_barriers(state, self.is_awaited_at_agent());
        while state.close_status.is_none() {
            match self.connection.receive(&mut state.pipe_ends) {
                Ok(Some(message)) => self.handle_message(state, message),
                Ok(None) => break,
                Err(_) => self.handle_agent_loss(state),
            }
            made_progress = true;
        }
        made_progress
    }

    /// Polls, and returns the words that show when to poll again.
    fn poll_and_snapshot(&self, state: &mut State) -> PollSet<'_> {
        let flags = self.segments().flags();
        let update_count = flags.update_count();
        self.poll(state);
        PollSet {
            flags,
            update_count,
            barriers: state.barriers.iter(self.segments().node()).collect(),
        }
    }

    fn handle_message(&self, state: &mut State, message: AgentMessage) {
        match message {
            AgentMessage::Response(request_id, response) => {
                state.agent_monitor.remove_call(CallId::Request(request_id));
                if let Some(continuation) = state.requests.remove(request_id) {
                    continuation(self, state, Ok(response));
                }
            }
            AgentMessage::Event(event) => self.handle_event(state, event),
            AgentMessage::MemberLeft(leave) => self.handle_member_left(state, &leave),
            AgentMessage::Invited(signature) => self.handle_invited(state, &signature),
            AgentMessage::InvitationEnded(signature, result) => {
                state.agent_monitor.remove_call(CallId::of_invitation(&signature));
                self.handle_invitation_ended(state, &signature, &result);
            }
            AgentMessage::QueryGroups(query_id) => {
                let mut groups = state.groups.list_groups();
                groups.retain(|group| !has_foreign_member(&group.members));
                let reply = ClientRequest::GroupList(query_id, groups);
                // Sending fails only if the agent is lost, which the next call detects.
                let _ = self.send_message(state, &reply);
            }
            AgentMessage::Init(..) => {}
        }
    }

    /// Registers `waiter` to be woken when any call can progress. Returns how long it may sleep.
    pub(super) fn register_waiter(&self, state: &mut State, waiter: &Waiter<'_>) -> Duration {
        waiter.register(&self.segments().flags().update_waiters);
        for (barrier, _) in state.barriers.iter(self.segments().node()) {
            waiter.register(&barrier.waiters);
        }
        state.barriers.start_timers(Instant::now).unwrap_or(LIVENESS_CHECK_INTERVAL)
    }

    /// Fails all calls if the agent has closed the connection, or blocks a call whose timeout has passed.
    /// Does nothing if another thread holds the lock until `deadline`.
    pub fn check_agent_liveness(&self, deadline: Option<Instant>) {
        let is_closed = self.connection.check_liveness().is_err();
        let Some(mut state) = self.lock_until(deadline) else { return };
        self.poll(&mut state);
        if is_closed {
            return self.handle_agent_loss(&mut state);
        }
        match state.agent_monitor.handle_tick(Instant::now()) {
            Some(MonitorAction::SendPing) => {
                let continuation =
                    |_: &Runtime, state: &mut State, _| state.agent_monitor.handle_ping_response();
                self.send_request(&mut state, ClientRequest::Ping, Box::new(continuation));
            }
            Some(MonitorAction::Expire(ids)) => {
                for id in ids {
                    if let Some(continuation) = state.requests.remove(id) {
                        continuation(self, &mut state, Err(Status::ERR_TIMEOUT));
                    }
                }
                // Another thread may be the one that waits.
                self.segments().wake_callers();
            }
            Some(MonitorAction::Disconnect(silence)) if state.close_status.is_none() => {
                self.connection.disconnect_silent_agent(silence);
                self.handle_agent_loss(&mut state);
            }
            _ => {}
        }
    }

    fn handle_agent_loss(&self, state: &mut State) {
        if state.close_status.is_none() {
            tracing::debug!("lost the connection to the agent");
            self.close(state, Status::ERR_LOST_CONNECTION);
            self.raise_library_event(state, Status::ERR_LOST_CONNECTION, Vec::new());
        }
    }

    /// Fails all calls in flight, and all later calls, with `status`.
    pub fn close(&self, state: &mut State, status: Status) {
        state.close_status = Some(status);
        self.withdraw_from_barriers(state);
        for continuation in state.requests.remove_all() {
            continuation(self, state, Err(status));
        }
        for waiter in state.invitations.remove_all() {
            (waiter.continuation)(self, state, Err(status));
        }
        self.segments().wake_callers();
    }
}
