//! The registered event handlers, in the order in which they are called, and the events that wait
//! for one.

use std::{collections::VecDeque, sync::Arc};

use wireup_protocol::{client::Event, frame};
use wireup_types::{
    Info, Proc, Range, Rank, Status, Value, keys,
    limits::{EVENT_BYTES, OVERHEAD_BYTES, UNHANDLED_EVENTS},
};

use crate::{directives::Directives, error::Result};

const DIRECTIVES: &[&str] = &[
    keys::EVENT_HDLR_NAME,
    keys::EVENT_HDLR_FIRST,
    keys::EVENT_HDLR_LAST,
    keys::EVENT_HDLR_FIRST_IN_CATEGORY,
    keys::EVENT_HDLR_LAST_IN_CATEGORY,
    keys::EVENT_HDLR_PREPEND,
    keys::EVENT_HDLR_APPEND,
    keys::EVENT_HDLR_BEFORE,
    keys::EVENT_HDLR_AFTER,
    keys::EVENT_CUSTOM_RANGE,
    keys::RANGE,
    keys::EVENT_RETURN_OBJECT,
    keys::EVENT_ONESHOT,
    keys::EVENT_AFFECTED_PROC,
    keys::EVENT_AFFECTED_PROCS,
];

/// Identifies a registered handler. It is never zero, which Open MPI reads as "no handler".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandlerId(pub usize);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Category {
    First,
    OneCode,
    SeveralCodes,
    Default,
    Last,
}

/// A handler's position within its category.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum HandlerPosition {
    First,
    Middle,
    Last,
}

type SortKey = (Category, HandlerPosition);

/// A handler, whose function is an `F`.
pub struct Handler<F> {
    id: HandlerId,
    name: Option<String>,
    function: F,
    return_object: Option<Value>,
    sort_key: SortKey,
    codes: Vec<Status>,
    range: Range,
    sources: Option<Vec<Proc>>,
    affected: Option<Vec<Proc>>,
    is_oneshot: bool,
}

struct Registration<F> {
    handler: Arc<Handler<F>>,
    /// A handler receives no event before its registration callback has run.
    is_active: bool,
}

pub struct HandlerTable<F> {
    last_id: usize,
    registrations: Vec<Registration<F>>,
    /// The events that matched no handler, kept for handlers that are registered later.
    unhandled: VecDeque<Arc<Event>>,
    has_dropped_unhandled: bool,
}

impl<F> Default for HandlerTable<F> {
    fn default() -> Self {
        Self {
            last_id: 0,
            registrations: Vec::new(),
            unhandled: VecDeque::new(),
            has_dropped_unhandled: false,
        }
    }
}

impl<F> HandlerTable<F> {
    /// Registers an inactive handler for `codes`, with the directives in `info`.
    pub fn insert(&mut self, codes: &[Status], info: &[Info], function: F) -> Result<HandlerId> {
        let directives = Directives::new(info, DIRECTIVES)?;
        let affected = match directives.get_procs(keys::EVENT_AFFECTED_PROC)? {
            None => directives.get_procs(keys::EVENT_AFFECTED_PROCS)?,
            single => single,
        };
        let range = directives.get_range()?;
        let (sort_key, index) = self.find_insertion_point(codes, directives)?;
        let handler = Handler {
            id: HandlerId(self.last_id + 1),
            name: directives.get_with(keys::EVENT_HDLR_NAME, Value::as_str)?.map(str::to_owned),
            function,
            return_object: directives.get_value(keys::EVENT_RETURN_OBJECT).cloned(),
            sort_key,
            codes: codes.to_vec(),
            range: range.unwrap_or(Range::Undefined),
            sources: directives.get_procs(keys::EVENT_CUSTOM_RANGE)?,
            affected,
            is_oneshot: directives.is_set(keys::EVENT_ONESHOT)?,
        };
        self.registrations
            .insert(index, Registration { handler: handler.into(), is_active: false });
        self.last_id += 1;
        Ok(HandlerId(self.last_id))
    }

    fn find_insertion_point(
        &self,
        codes: &[Status],
        directives: Directives<'_>,
    ) -> Result<(SortKey, usize)> {
        let category = match codes.len() {
            _ if directives.is_set(keys::EVENT_HDLR_FIRST)? => Category::First,
            _ if directives.is_set(keys::EVENT_HDLR_LAST)? => Category::Last,
            0 => Category::Default,
            1 => Category::OneCode,
            _ => Category::SeveralCodes,
        };
        let position = match category {
            Category::First | Category::Last => HandlerPosition::First,
            _ if directives.is_set(keys::EVENT_HDLR_FIRST_IN_CATEGORY)? => HandlerPosition::First,
            _ if directives.is_set(keys::EVENT_HDLR_LAST_IN_CATEGORY)? => HandlerPosition::Last,
            _ => HandlerPosition::Middle,
        };
        let sort_key = (category, position);
        let start = self.registrations.partition_point(|entry| entry.handler.sort_key < sort_key);
        let end = self.registrations.partition_point(|entry| entry.handler.sort_key <= sort_key);
        let find_named = |key| -> Result<Option<usize>> {
            let Some(name) = directives.get_with(key, Value::as_str)? else { return Ok(None) };
            let has_name = |entry: &Registration<F>| entry.handler.name() == Some(name);
            let index = self.registrations.iter().position(has_name);
            index.map(Some).ok_or(Status::ERR_EVENT_REGISTRATION)
        };
        let index =
            match (find_named(keys::EVENT_HDLR_BEFORE)?, find_named(keys::EVENT_HDLR_AFTER)?) {
                (Some(before), _) => before,
                (_, Some(after)) => after + 1,
                _ if directives.is_set(keys::EVENT_HDLR_PREPEND)? => start,
                _ => end,
            };
        // A first or last position holds one handler, and no handler may leave its category.
        let is_allowed =
            (start..=end).contains(&index) && (position == HandlerPosition::Middle || start == end);
        if is_allowed { Ok((sort_key, index)) } else { Err(Status::ERR_EVENT_REGISTRATION) }
    }

    /// Lets a handler receive events. Returns the unhandled events, to be dispatched again, and
    /// whether older ones were dropped.
    pub fn activate(&mut self, id: HandlerId) -> (VecDeque<Arc<Event>>, bool) {
        if let Some(entry) = self.registrations.iter_mut().find(|entry| entry.handler.id == id) {
            entry.is_active = true;
        }
        (std::mem::take(&mut self.unhandled), std::mem::take(&mut self.has_dropped_unhandled))
    }

    pub fn contains(&self, id: HandlerId) -> bool {
        self.registrations.iter().any(|entry| entry.handler.id == id)
    }

    pub fn remove(&mut self, id: HandlerId) {
        self.registrations.retain(|entry| entry.handler.id != id);
    }

    /// Returns whether `handler` is still registered, and deregisters it if it is one-shot.
    pub fn begin_invocation(&mut self, handler: &Handler<F>) -> bool {
        let is_registered = self.contains(handler.id);
        if handler.is_oneshot {
            self.remove(handler.id);
        }
        is_registered
    }

    /// Returns the handlers of process `me` that match `event`, in order. If there are none, the
    /// event is cached. `is_on_node` tells whether a process runs on this node.
    pub fn select_handlers(
        &mut self,
        event: &Arc<Event>,
        me: &Proc,
        is_on_node: impl Fn(&Proc) -> bool,
    ) -> VecDeque<Arc<Handler<F>>> {
        let handlers: VecDeque<_> = (self.registrations.iter())
            .filter(|entry| entry.is_active && entry.handler.matches(event, me, &is_on_node))
            .map(|entry| entry.handler.clone())
            .collect();
        if handlers.is_empty() {
            self.cache_unhandled(event.clone());
        }
        handlers
    }

    /// Keeps `event` for handlers that are registered later, unless it has `EVENT_DO_NOT_CACHE`.
    pub fn cache_unhandled(&mut self, event: Arc<Event>) {
        if !has_flag(&event, keys::EVENT_DO_NOT_CACHE) {
            if self.unhandled.len() == UNHANDLED_EVENTS.max {
                self.unhandled.pop_front();
                self.has_dropped_unhandled = true;
            }
            self.unhandled.push_back(event);
        }
    }
}

impl<F> Handler<F> {
    pub fn id(&self) -> HandlerId {
        self.id
    }

    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    pub fn function(&self) -> &F {
        &self.function
    }

    /// The `EVENT_RETURN_OBJECT` that it was registered with.
    pub fn return_object(&self) -> Option<&Value> {
        self.return_object.as_ref()
    }

    fn matches(&self, event: &Event, me: &Proc, is_on_node: impl Fn(&Proc) -> bool) -> bool {
        let matches_code = match self.codes.is_empty() {
            true => !has_flag(event, keys::EVENT_NON_DEFAULT),
            false => self.codes.contains(&event.code),
        };
        let source = &event.source;
        let is_in_range = match self.range {
            Range::ResourceManager => source.namespace.is_empty(),
            Range::ProcLocal => source == me,
            Range::Namespace => source.namespace == me.namespace,
            Range::Local => is_on_node(source),
            Range::Undefined | Range::Session | Range::Global | Range::Custom => true,
        };
        let mut affected = [keys::EVENT_AFFECTED_PROC, keys::EVENT_AFFECTED_PROCS]
            .into_iter()
            .filter_map(|key| Info::find(&event.info, key))
            .flat_map(Value::procs)
            .peekable();
        // An event that names no affected process concerns every handler.
        let concerns_all = affected.peek().is_none();
        matches_code
            && is_in_range
            && self.sources.as_ref().is_none_or(|sources| matches_any(sources, source))
            && (self.affected.as_ref())
                .is_none_or(|procs| concerns_all || affected.any(|proc| matches_any(procs, proc)))
    }
}

/// Bounds the size of the events from the agent that wait for the progress thread.
#[derive(Default)]
pub struct EventQuota {
    queued_bytes: usize,
    has_overflowed: bool,
}

/// An event was dropped.
pub struct QuotaExceeded {
    pub is_first: bool,
}

impl EventQuota {
    /// Accounts for `event`, and returns the size to [`release`](Self::release) later. An event
    /// from the resource manager is always accepted.
    pub fn reserve(&mut self, event: &Event) -> std::result::Result<usize, QuotaExceeded> {
        if self.queued_bytes > EVENT_BYTES.max && !event.source.namespace.is_empty() {
            return Err(QuotaExceeded {
                is_first: !std::mem::replace(&mut self.has_overflowed, true),
            });
        }
        let size_bytes = frame::encoded_len(event) + OVERHEAD_BYTES;
        self.queued_bytes += size_bytes;
        Ok(size_bytes)
    }

    pub fn release(&mut self, size_bytes: usize) {
        self.queued_bytes -= size_bytes;
    }
}

fn has_flag(event: &Event, key: &str) -> bool {
    Info::find(&event.info, key).and_then(Value::as_flag) == Some(true)
}

/// Whether `proc` is one of `procs`. A wildcard rank on either side matches any rank.
fn matches_any(procs: &[Proc], proc: &Proc) -> bool {
    let ranks_match = |a: Rank, b: Rank| a == b || a == Rank::WILDCARD || b == Rank::WILDCARD;
    procs
        .iter()
        .any(|other| other.namespace == proc.namespace && ranks_match(other.rank, proc.rank))
}
