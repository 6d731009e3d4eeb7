//! Registers event handlers and raises events.

use wireup_protocol::client::Event;
use wireup_sys::report_value_limit;
use wireup_types::{Info, Proc, Range, Status, keys};

use super::client::Client;
use crate::{
    directives::Directives,
    error::Result,
    pending::Pending,
    protocol::{handler_chain::HandlerChain, handlers::HandlerId},
    runtime::{HandlerFunction, HandlerInvocation, is_progress_thread},
};

/// The delivery of one event to one handler. The next handler is called when this is
/// [finished](Self::finish) or dropped, which may happen later and on any thread.
pub struct Notification(HandlerInvocation);

impl Notification {
    /// The handler that is being called.
    pub fn handler(&self) -> HandlerId {
        self.0.handler.id()
    }

    /// The event. Its `info` includes the handler's `EVENT_RETURN_OBJECT`.
    pub fn event(&self) -> &Event {
        &self.0.event
    }

    /// For each earlier handler: its status under its name, followed by its results.
    pub fn results(&self) -> &[Info] {
        self.0.chain.as_ref().map_or(&[], HandlerChain::results)
    }

    /// Ends this handler's call. With `EVENT_ACTION_COMPLETE`, no later handler is called; with any
    /// other `status`, later handlers receive `results`.
    pub fn finish(mut self, status: Status, results: Vec<Info>) {
        self.0.finish(status, results);
    }
}

impl Drop for Notification {
    fn drop(&mut self) {
        self.0.finish(Status::SUCCESS, Vec::new());
    }
}

impl Client {
    /// Calls `handler` on the progress thread for each event with one of `codes`, or for every event
    /// if `codes` is empty (`PMIx_Register_event_handler`). It also receives the cached events that
    /// have matched no handler so far.
    ///
    /// `registered` runs on that thread first, with the ID that this returns.
    pub fn on_event(
        &self,
        codes: &[Status],
        info: &[Info],
        handler: impl Fn(Notification) + Send + Sync + 'static,
        registered: impl FnOnce(HandlerId) + Send + 'static,
    ) -> Result<HandlerId> {
        let mut state = self.runtime.lock_open()?;
        self.runtime.ensure_progress_thread(&mut state)?;
        let function =
            HandlerFunction(Box::new(move |invocation| handler(Notification(invocation))));
        let id = state.handlers.insert(codes, info, function)?;
        let runtime = self.runtime.clone();
        self.runtime.enqueue(&mut state, move || {
            registered(id);
            runtime.activate_handler(id);
        });
        drop(state);
        self.forward_event_registration(codes);
        Ok(id)
    }

    /// Deregisters a handler (`PMIx_Deregister_event_handler`). The call completes after the events
    /// that were already queued have been handled.
    pub fn remove_handler(&self, id: HandlerId) -> Result<Pending<()>> {
        let runtime = &self.runtime;
        let mut state = runtime.lock();
        // A handler can still be removed after the agent is lost.
        if state.check_open() == Err(Status::ERR_INIT) {
            return Err(Status::ERR_INIT);
        }
        if !state.handlers.contains(id) {
            // Some programs guess IDs, and wait for the callback without checking the return value.
            return Ok(Pending::ready(runtime, Err(Status::ERR_BAD_PARAM)));
        }
        if is_progress_thread() {
            state.handlers.remove(id);
            return Ok(Pending::ready(runtime, Ok(())));
        }
        let (pending, promise) = Pending::new(runtime);
        runtime.complete_after_queued_tasks(&mut state, move |runtime, state| {
            state.handlers.remove(id);
            promise.complete(runtime, state, Ok(()));
        });
        Ok(pending)
    }

    /// Raises event `code` in each process in `range`, including the caller (`PMIx_Notify_event`).
    /// `source` defaults to the caller.
    pub fn notify(
        &self,
        code: Status,
        source: Option<&Proc>,
        range: Range,
        info: &[Info],
    ) -> Result<Pending<()>> {
        info.iter()
            .try_for_each(|info| info.value.stored_len().map(drop))
            .map_err(report_value_limit)?;
        match self.forward_event(code, range, info) {
            Some(forwarded) if range == Range::ResourceManager => return forwarded,
            forwarded => drop(forwarded.transpose()?),
        }
        // `info` is also the event's payload, so it may contain any key.
        let custom_range = Directives::unchecked(info).get_procs(keys::EVENT_CUSTOM_RANGE)?;
        let event =
            Event { code, source: source.unwrap_or(self.me()).clone(), info: info.to_vec() };
        let (runtime, resolver) = (&self.runtime, self.runtime.resolver());
        let mut state = runtime.lock_open()?;
        // This process's own handlers may receive the event.
        wireup_sys::thread_sanitizer::annotate_release();
        let recipients = match (range, custom_range) {
            (Range::ResourceManager, _) => return Err(Status::ERR_NOT_SUPPORTED),
            (Range::Custom, None) => return Err(Status::ERR_BAD_PARAM),
            (Range::Custom, Some(procs)) if procs.is_empty() => {
                return Ok(Pending::ready(runtime, Ok(())));
            }
            (Range::Custom, Some(procs)) => Some(resolver.resolve_members(&state.groups, &procs)?),
            (Range::ProcLocal, _) => {
                runtime.raise_event(&mut state, event);
                return Ok(Pending::ready(runtime, Ok(())));
            }
            (Range::Local, _) => {
                Some(resolver.resolve_members(&state.groups, &resolver.list_peers(None, None)?)?)
            }
            (Range::Namespace, _) => Some(resolver.get_own_members()),
            (Range::Undefined | Range::Session | Range::Global, _) => None,
        };
        runtime.send_event(&mut state, recipients, event)?;
        Ok(Pending::ready(runtime, Ok(())))
    }
}
