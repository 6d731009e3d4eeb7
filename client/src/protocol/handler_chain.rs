//! Passes one event through the handlers that match it.

use std::{collections::VecDeque, sync::Arc};

use wireup_protocol::client::Event;
use wireup_types::{Encoded, Info, Status, Value, alloc_check, keys};

use super::handlers::{Handler, HandlerTable};
use crate::error::Result;

pub struct HandlerChain<F> {
    event: Arc<Event>,
    remaining: VecDeque<Arc<Handler<F>>>,
    results: Vec<Info>,
}

impl<F> HandlerChain<F> {
    pub fn new(event: Arc<Event>, handlers: VecDeque<Arc<Handler<F>>>) -> Self {
        Self { event, remaining: handlers, results: Vec::new() }
    }

    /// For each handler so far: its status under its name, followed by its results.
    pub fn results(&self) -> &[Info] {
        &self.results
    }

    /// Removes and returns the next handler that is still registered in `table`.
    pub fn pop_handler(&mut self, table: &mut HandlerTable<F>) -> Option<Arc<Handler<F>>> {
        std::iter::from_fn(|| self.remaining.pop_front()).find(|next| table.begin_invocation(next))
    }

    /// Returns the event as `handler` receives it: with its `EVENT_RETURN_OBJECT`, if it has one.
    /// That takes a copy, which fails if memory is exhausted.
    pub fn prepare_event(&self, handler: &Handler<F>) -> Result<Arc<Event>> {
        let Some(object) = handler.return_object() else { return Ok(self.event.clone()) };
        let mut info = Vec::new();
        for Info { key, value, required, qualifier } in &self.event.info {
            // Unlike `clone`, encoding and decoding report an allocation failure.
            let mut encoded = Vec::new();
            value.try_encode(&mut encoded)?;
            let (key, value) = (key.clone(), Encoded(&encoded).decode()?);
            let copy = Info { key, value, required: *required, qualifier: *qualifier };
            alloc_check::try_push(&mut info, copy)?;
        }
        alloc_check::try_push(&mut info, Info::new(keys::EVENT_RETURN_OBJECT, object.clone()))?;
        Ok(Arc::new(Event { code: self.event.code, source: self.event.source.clone(), info }))
    }

    /// Records what `handler` returned. Returns the chain if it continues.
    pub fn finish_handler(
        mut self,
        handler: &Handler<F>,
        status: Status,
        results: Vec<Info>,
    ) -> Option<Self> {
        if status == Status::EVENT_ACTION_COMPLETE || self.remaining.is_empty() {
            return None;
        }
        let name = handler.name().unwrap_or("UNKNOWN").to_owned();
        self.results.push(Info::new(name, Value::Status(status)));
        self.results.extend(results);
        Some(self)
    }
}
