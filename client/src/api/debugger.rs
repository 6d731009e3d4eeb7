//! `PMIX_DEBUG_STOP_IN_INIT`: holds a rank until a debugger has attached to it.

use std::sync::{
    atomic::{AtomicBool, Ordering},
    mpsc,
};

use wireup_sys::print_diagnostic;
use wireup_types::{Info, Range, Rank, Status, keys};

use super::{client::Client, events::Notification};
use crate::error::Result;

/// A debugger releases a process once, however often the process initializes.
static HAS_STOPPED: AtomicBool = AtomicBool::new(false);

impl Client {
    /// If the host has requested that, tells it that this rank is ready for a debugger, and waits for
    /// `DEBUGGER_RELEASE`.
    pub(super) fn wait_for_debugger(&self) {
        let me = self.me();
        let read = |rank| {
            self.peek(&me.namespace, rank, keys::DEBUG_STOP_IN_INIT, |value| value.decode().ok())?
        };
        let is_requested = read(me.rank).or_else(|| read(Rank::WILDCARD)).is_some_and(|value| {
            value.as_flag() == Some(true)
                || [me.rank.into(), Rank::WILDCARD.into()].contains(&value)
        });
        if is_requested
            && !HAS_STOPPED.swap(true, Ordering::Relaxed)
            && let Err(status) = self.wait_for_release()
        {
            print_diagnostic(format_args!("rank {} cannot wait for a debugger: {status}", me.rank));
        }
    }

    #[cold]
    fn wait_for_release(&self) -> Result<()> {
        let (sender, events) = mpsc::channel();
        let handler = move |_: Notification| _ = sender.send(());
        let codes = [Status::DEBUGGER_RELEASE, Status::ERR_LOST_CONNECTION];
        let id = self.on_event(&codes, &[], handler, |_| ())?;
        let info = [Info::new(keys::EVENT_NON_DEFAULT, true)];
        // A host that takes no events expects its debugger to poll the ranks.
        drop(self.notify(Status::READY_FOR_DEBUG, None, Range::ResourceManager, &info));
        events.recv().map_err(|_| Status::ERR_INIT)?;
        self.remove_handler(id)?.wait()
    }
}
