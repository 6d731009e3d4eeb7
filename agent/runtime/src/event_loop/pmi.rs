//! Serves the PMI sockets that the host has passed on.

use std::{error::Error, io};

use tracing::debug;
use wireup_agent_core::{ClientId, Input};
use wireup_pmi::Step;
use wireup_protocol::{client::ClientRequest, frame, host::AgentEvent};
use wireup_types::ProcId;

use super::EventLoop;
use crate::{
    error::{ErrorContext, Result},
    pmi::{PmiSocket, READ_BYTES, ReadResult},
    source::Source,
};

/// How many commands and reads one rank gets before the other ranks have their turn.
const MAX_STEPS_PER_TURN: usize = 32;
/// Enough turns for the requests that fit in a socket, which an orphan may keep filling.
const MAX_DRAIN_TURNS: usize = 1024;
/// A rank's commands wait while this many bytes of its replies are unsent.
const MAX_OUTPUT_BYTES: usize = 64 << 10;

/// Why a rank's turn has ended.
enum TurnEnd {
    /// An event of the poll set or a message of the core schedules the rank again.
    Blocked,
    /// The rank has used all its steps.
    Preempted,
    Closed,
    Failed(Box<dyn Error>),
}

impl EventLoop<'_> {
    /// Takes the socket of the `AdoptPmiSocket` command that was received last.
    pub(super) fn adopt_pmi_socket(&mut self, id: ProcId) {
        // The kernel drops a descriptor for which the receiver has no room.
        let descriptor = self.host.take_descriptor().ok_or(rustix::io::Errno::MFILE.into());
        let Some(client) = self.agent.find_client_by_id(id) else { return };
        let socket = descriptor.and_then(|descriptor| -> io::Result<_> {
            PmiSocket::register(
                descriptor,
                self.overlay.links.registry(),
                Source::Pmi(client).into(),
            )
        });
        match socket.context("accept the socket") {
            Ok(socket) => self.pmi.insert(client, id, socket),
            Err(error) => self.report_pmi_error(id, &error),
        }
    }

    /// Gives a turn to each scheduled rank. Returns whether there was any.
    #[inline]
    pub(super) fn serve_pmi_clients(&mut self) -> Result<bool> {
        if self.pmi.scheduled_count() == 0 {
            return Ok(false);
        }
        self.overlay.links.record_socket_activity(self.now);
        // The second round sends the replies of a barrier that the first has completed.
        for _ in 0..2 {
            for _ in 0..self.pmi.scheduled_count() {
                if let Some(client) = self.pmi.pop_scheduled() {
                    self.serve_pmi_client(client)?;
                }
            }
            self.overlay.links.flush();
        }
        Ok(true)
    }

    /// Executes the commands that a rank has written before its exit, such as `abort`.
    pub(super) fn drain_pmi_client(&mut self, client: ClientId) -> Result<()> {
        for _ in 0..MAX_DRAIN_TURNS {
            self.pmi.handle_readiness(client);
            if !self.serve_pmi_client(client)? {
                break;
            }
        }
        Ok(())
    }

    /// Gives a rank one turn, and sends its replies. Returns whether it needs another turn.
    fn serve_pmi_client(&mut self, client: ClientId) -> Result<bool> {
        let end = self.run_pmi_session(client)?;
        let Some((connection, _)) = self.pmi.get_mut(client) else { return Ok(false) };
        let (id, socket) = (connection.id, &mut connection.socket);
        let was_readable = socket.may_be_readable;
        match (end, socket.flush(self.overlay.links.registry())) {
            (TurnEnd::Failed(error), _) => self.report_pmi_error(id, &*error),
            (TurnEnd::Closed, _) => {}
            (_, Err(error)) => self.report_pmi_error(id, &error),
            (end, Ok(())) => {
                let has_work = matches!(end, TurnEnd::Preempted)
                    && socket.output.len() < MAX_OUTPUT_BYTES
                    || socket.may_be_readable && !was_readable;
                if has_work {
                    self.pmi.schedule(client);
                }
                return Ok(has_work);
            }
        }
        if self.pmi.remove(client).is_some_and(|connection| connection.session.is_initialized()) {
            self.dispatch(Input::ClientClosed(client))?;
        }
        Ok(false)
    }

    fn run_pmi_session(&mut self, client: ClientId) -> Result<TurnEnd> {
        let mut buffer = [0; READ_BYTES];
        // A short read has drained the socket, but may have hidden its end. Sending a reply detects
        // that too, so the socket is read again only if the bytes have led to none.
        let mut is_unanswered = false;
        for _ in 0..MAX_STEPS_PER_TURN {
            let Some((connection, node)) = self.pmi.get_mut(client) else {
                return Ok(TurnEnd::Closed);
            };
            let (session, socket) = (&mut connection.session, &mut connection.socket);
            if socket.output.len() >= MAX_OUTPUT_BYTES {
                break;
            }
            let output_bytes = socket.output.len();
            let step = match session.step(&self.agent, node, &mut socket.output) {
                Ok(step) => step,
                Err(error) => return Ok(TurnEnd::Failed(error.into())),
            };
            is_unanswered &= socket.output.len() == output_bytes;
            match step {
                Step::NeedsInput if socket.may_be_readable || is_unanswered => {
                    match socket.read(&mut buffer) {
                        ReadResult::Data(bytes) => session.feed(bytes),
                        ReadResult::WouldBlock => return Ok(TurnEnd::Blocked),
                        ReadResult::Closed => return Ok(TurnEnd::Closed),
                    }
                    is_unanswered = true;
                }
                Step::NeedsInput | Step::Waiting => return Ok(TurnEnd::Blocked),
                Step::Continue => {}
                Step::Connect => {
                    if let Some(failure) = self.connect_pmi_client(client)? {
                        return Ok(failure);
                    }
                }
                Step::Send(request) => self.dispatch_pmi_request(client, request)?,
                Step::PutNodeAttribute(request) => {
                    self.dispatch_pmi_request(client, request)?;
                    self.pmi.schedule_attribute_waiters(&self.agent);
                }
            }
        }
        if let Some((connection, _)) = self.pmi.get_mut(client) {
            connection.socket.may_be_readable |= is_unanswered;
        }
        Ok(TurnEnd::Preempted)
    }

    /// Handles a rank's `init`. Returns the failure if the rank is refused.
    fn connect_pmi_client(&mut self, client: ClientId) -> Result<Option<TurnEnd>> {
        // The `Finalize` of an earlier PMIx client of this rank may still be in its pipe.
        self.drain_client(client)?;
        let Some((connection, _)) = self.pmi.get_mut(client) else { return Ok(None) };
        if let Err(refusal) = self.agent.check_connection(client) {
            connection.socket.output.clear();
            return Ok(Some(TurnEnd::Failed(refusal.into())));
        }
        debug!(rank = connection.id.rank.0, "a rank has connected through PMI");
        // The host reports the process ID.
        let init = self.agent.connect_client(client, 0);
        connection.session.handle_init(&self.agent, init);
        let job = connection.id.job;
        if self.last_pmi_job.replace(job) != Some(job) {
            self.host.send(&AgentEvent::PmiInitialized(job));
        }
        self.listener.close_established(client);
        self.channels.attach_external(client);
        self.last_connection = Some(self.now);
        self.perform_outputs().map(|()| None)
    }

    fn dispatch_pmi_request(&mut self, client: ClientId, request: ClientRequest) -> Result<()> {
        let size_bytes = frame::encoded_len(&request);
        self.dispatch(Input::ClientRequest(client, request, size_bytes))
    }

    fn report_pmi_error(&mut self, id: ProcId, error: &dyn Error) {
        let text = format!("closed the PMI socket of rank {}: {error}", id.rank);
        self.host.send(&AgentEvent::Notice(text));
    }
}
