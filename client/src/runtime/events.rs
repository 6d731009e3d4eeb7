//! Sends, queues and dispatches events.

use std::sync::Arc;

use wireup_protocol::client::{ClientRequest, Event};
use wireup_sys::print_diagnostic;
use wireup_types::{
    Info, Members, Proc, Status,
    limits::{EVENT_BYTES, UNHANDLED_EVENTS},
};

use super::shared::{HandlerFunction, HandlerInvocation, Runtime, State};
use crate::{
    connection::Loopback,
    error::Result,
    protocol::{
        handler_chain::HandlerChain,
        handlers::{HandlerId, QuotaExceeded},
    },
};

impl Runtime {
    /// Sends `event` to `recipients`, or to all processes if that is `None`.
    pub fn send_event(
        &self,
        state: &mut State,
        recipients: Option<Members>,
        event: Event,
    ) -> Result<()> {
        let loopback = self.transmit(state, &ClientRequest::Notify(recipients, event))?;
        if let Some(Loopback::Event(event)) = loopback {
            self.raise_event(state, event);
        }
        Ok(())
    }

    /// Queues `event` for this process's handlers.
    pub fn raise_event(&self, state: &mut State, event: Event) {
        if !state.tasks.has_worker() {
            // Without a progress thread, no handler is registered yet or none will run again.
            return state.handlers.cache_unhandled(Arc::new(event));
        }
        let runtime = self.clone();
        self.enqueue(state, move || runtime.dispatch_event(Arc::new(event)));
    }

    /// Queues an event that the library generates. Its source is the resource manager.
    pub fn raise_library_event(&self, state: &mut State, code: Status, info: Vec<Info>) {
        self.raise_event(state, Event::from_resource_manager(code, info));
    }

    /// Queues an event from the agent. An event from a rank is dropped if the queue is full.
    pub(super) fn handle_event(&self, state: &mut State, event: Event) {
        if !state.tasks.has_worker() {
            return self.raise_event(state, event);
        }
        match state.event_quota.reserve(&event) {
            Ok(size_bytes) => {
                let runtime = self.clone();
                self.enqueue(state, move || {
                    runtime.lock().event_quota.release(size_bytes);
                    runtime.dispatch_event(Arc::new(event));
                });
            }
            Err(QuotaExceeded { is_first: true }) => print_diagnostic(format_args!(
                "rank {} exceeds {EVENT_BYTES}; new events are dropped until its handlers catch up",
                self.me.id.rank.0
            )),
            Err(QuotaExceeded { is_first: false }) => {}
        }
    }

    /// Activates handler `id`, and dispatches the cached events again before any queued task.
    pub fn activate_handler(&self, id: HandlerId) {
        let (unhandled, has_dropped) = self.lock().handlers.activate(id);
        if has_dropped {
            print_diagnostic(format_args!(
                "a new event handler will not receive the oldest events, which exceeded \
                 {UNHANDLED_EVENTS}"
            ));
        }
        for event in unhandled.into_iter().rev() {
            let runtime = self.clone();
            self.enqueue_first(move || runtime.dispatch_event(event));
        }
    }

    /// Calls the first handler that matches `event`. Only the progress thread calls this.
    fn dispatch_event(self, event: Arc<Event>) {
        let is_on_node = |proc: &Proc| {
            self.resolver()
                .list_peers(None, Some(&proc.namespace))
                .is_ok_and(|peers| peers.contains(proc))
        };
        let handlers = self.lock().handlers.select_handlers(&event, &self.me.proc, is_on_node);
        self.invoke_next_handler(HandlerChain::new(event, handlers));
    }

    fn invoke_next_handler(self, mut chain: HandlerChain<HandlerFunction>) {
        loop {
            let Some(handler) = chain.pop_handler(&mut self.lock().handlers) else { return };
            match chain.prepare_event(&handler) {
                Ok(event) => {
                    let (runtime, chain) = (self, Some(chain));
                    let invocation =
                        HandlerInvocation { runtime, handler: handler.clone(), event, chain };
                    return handler.function().0(invocation);
                }
                Err(status) => print_diagnostic(format_args!(
                    "cannot copy an event for a handler, which will not receive it: {status}"
                )),
            }
        }
    }
}

impl HandlerInvocation {
    /// Records the handler's `status` and `results`, and queues the next handler, if the chain
    /// continues. Only the first call has an effect.
    pub fn finish(&mut self, status: Status, results: Vec<Info>) {
        if let Some(chain) = self.chain.take()
            && let Some(chain) = chain.finish_handler(&self.handler, status, results)
        {
            let runtime = self.runtime.clone();
            self.runtime.enqueue_first(move || runtime.invoke_next_handler(chain));
        }
    }
}
