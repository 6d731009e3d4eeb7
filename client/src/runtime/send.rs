//! Sends requests on the connection.

use std::time::Duration;

use wireup_protocol::{
    client::{ClientRequest, RequestId},
    collective::{Annotation, Contribution},
    service::{HostRequest, ServiceRequest},
};
use wireup_types::Status;

use super::shared::{Continuation, Runtime, State};
use crate::{
    connection::{LocalState, Loopback},
    error::Result,
    protocol::barriers::BarrierTable,
    resolve::{has_foreign_member, is_foreign},
};

impl Runtime {
    pub(super) fn transmit(
        &self,
        state: &mut State,
        request: &ClientRequest,
    ) -> Result<Option<Loopback>> {
        state.check_open()?;
        if names_foreign_process(request) {
            return Err(Status::ERR_NOT_SUPPORTED);
        }
        let local = LocalState { groups: &state.groups, store: &self.local_store };
        let unsent_timeout = || self.find_unsent_timeout(&state.barriers);
        let (pipe_ends, monitor) = (&mut state.pipe_ends, &mut state.agent_monitor);
        self.connection.send(pipe_ends, monitor, &unsent_timeout, local, request)
    }

    /// Sends a request that has no response.
    pub fn send_message(&self, state: &mut State, request: &ClientRequest) -> Result<()> {
        self.transmit(state, request).map(drop)
    }

    /// Sends the request that `build` returns. `continuation` runs exactly once: with the response,
    /// or with the error if the request cannot be sent or the client is closed first.
    pub fn send_request(
        &self,
        state: &mut State,
        build: impl FnOnce(RequestId) -> ClientRequest,
        continuation: Continuation,
    ) {
        let request_id = state.requests.allocate_id();
        match self.transmit(state, &build(request_id)) {
            Ok(Some(Loopback::Response(response))) => continuation(self, state, Ok(response)),
            Ok(_) => state.requests.insert(request_id, continuation),
            Err(status) => continuation(self, state, Err(status)),
        }
    }

    /// Makes the latest request fail with `ERR_TIMEOUT` if it has no response within `timeout`.
    pub fn set_request_timeout(&self, state: &mut State, timeout: Duration) {
        if let Some(id) = state.requests.find_latest() {
            state.agent_monitor.set_timeout(id, timeout);
        }
    }

    /// Sends the staged puts to the agent. The state must be open.
    pub fn commit_staged_puts(&self, state: &mut State) -> Result<()> {
        let local = LocalState { groups: &state.groups, store: &self.local_store };
        let (pipe_ends, monitor) = (&mut state.pipe_ends, &mut state.agent_monitor);
        let unsent_timeout = || self.find_unsent_timeout(&state.barriers);
        state.staged_puts.commit(|request| {
            self.connection.send(pipe_ends, monitor, &unsent_timeout, local, request).map(drop)
        })
    }

    /// Returns the shortest timeout of the calls that the agent has not been sent.
    fn find_unsent_timeout(&self, barriers: &BarrierTable<Continuation>) -> Option<Duration> {
        self.starting_calls.find_min_timeout().into_iter().chain(barriers.find_min_timeout()).min()
    }
}

/// The agent would disconnect a rank whose request names a namespace that it does not serve.
#[inline]
fn names_foreign_process(request: &ClientRequest) -> bool {
    let adds_foreign = |contribution: &Contribution| {
        let mut annotations = contribution.annotations.iter();
        annotations
            .any(|annotation| matches!(annotation, Annotation::Added(id) if is_foreign(id.job)))
    };
    match request {
        ClientRequest::Collective(_, signature, contribution)
        | ClientRequest::Invitation(signature, contribution) => {
            has_foreign_member(&signature.members) || adds_foreign(contribution)
        }
        ClientRequest::ConstructByName(_, _, Some(leader), _) => has_foreign_member(&leader.added),
        ClientRequest::Dmodex(_, get) => is_foreign(get.owner.job),
        ClientRequest::Leave(leave) => has_foreign_member(&leave.members),
        ClientRequest::Notify(Some(members), _) | ClientRequest::Abort(members, ..) => {
            has_foreign_member(members)
        }
        ClientRequest::Service(_, service) => match &**service {
            ServiceRequest::Status(query) => has_foreign_member(&query.processes),
            ServiceRequest::RegisterCleanup(members, _)
            | ServiceRequest::Host(HostRequest::Signal(members, _)) => has_foreign_member(members),
            _ => false,
        },
        _ => false,
    }
}
