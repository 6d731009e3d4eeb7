//! The calls that reach the client, and how their results reach the caller.

/// Exports the blocking and `_nb` forms of a call whose last arguments are `info` and `ninfo`, and
/// whose only result is a status. `$method` is the method of [`OpCompletion`] that runs it.
macro_rules! export_blocking_and_nb {
    ($(
        $(#[$doc:meta])*
        $blocking:ident, $nb:ident($($argument:ident: $type:ty),*)
        $method:ident |$client:ident, $info:ident| $start:expr;
    )*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $blocking(
            $($argument: $type,)*
            info: *const CInfo,
            ninfo: usize,
        ) -> Status {
            // SAFETY: the caller's contract.
            unsafe { $nb($($argument,)* info, ninfo, None, Context::NULL) }
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $nb(
            $($argument: $type,)*
            info: *const CInfo,
            ninfo: usize,
            callback: Option<wireup_abi::callbacks::OpCbFunc>,
            context: Context,
        ) -> Status {
            // SAFETY: the caller's contract.
            $crate::calls::OpCompletion(callback, context).$method(|$client| unsafe {
                let $info = &read_infos(info, ninfo)?;
                $start
            })
        }
    )*};
}

pub mod attachment;
pub mod data;
pub mod directory;
pub mod event;
pub mod group;
pub mod inline_wait;
pub mod job;
mod monitor;
pub mod query;
pub mod results;
pub mod session;
pub mod topology;

use inline_wait::{DeliverResult, start_nonblocking};
use session::with_client;
use wireup_abi::callbacks::OpCbFunc;
use wireup_client::{Client, Pending, Status};

use crate::Result;
use crate::boundary::{Context, guard};

/// The `cbfunc` and `cbdata` of a call whose only result is a status. If `cbfunc` is NULL, the call
/// blocks and returns the status.
#[derive(Clone, Copy)]
pub struct OpCompletion(pub Option<OpCbFunc>, pub Context);

impl OpCompletion {
    /// Calls `cbfunc`, unless it is NULL, on this thread.
    #[inline]
    pub fn invoke(self, status: Status) {
        // SAFETY: the C caller passed the function together with this `cbdata`.
        self.0.inspect(|callback| unsafe { callback(status, self.1) });
    }

    /// Calls `cbfunc`, unless it is NULL, on the progress thread if there is one.
    pub fn defer(self, status: Status) {
        if self.0.is_some() {
            session::defer_or_run(move || self.invoke(status));
        }
    }

    /// Runs a call that waits for no other process.
    #[inline]
    fn run_local(self, start: impl FnOnce(&Client) -> Result<Pending<()>>) -> Status {
        guard(|| {
            if self.0.is_none() {
                return with_client(start)?.wait();
            }
            start_nonblocking(start)?.deliver_result(move |result| self.invoke(result.into()));
            Ok(())
        })
    }

    /// Runs a call that waits for other processes. Its blocking form is refused inside a callback.
    #[inline]
    fn run_collective(self, start: impl FnOnce(&Client) -> Result<Pending<()>>) -> Status {
        let is_blocking = self.0.is_none();
        self.run_local(|client| {
            if is_blocking {
                client.may_block()?;
            }
            start(client)
        })
    }
}
