//! Drives the [protocol logic](crate::protocol) over a [`Connection`], under one lock.
//!
//! Each module uses only those before it: `shared`, `send`, `tasks`, `events`, `expiry`,
//! `collective`, `foreign_collective`, `groups`, `poll`, `progress`.
//!
//! [`Connection`]: crate::connection::Connection

mod blocked;
mod collective;
mod events;
mod expiry;
mod foreign_collective;
mod groups;
mod poll;
mod progress;
mod send;
mod shared;
mod starting_calls;
mod tasks;

pub use progress::is_progress_thread;
pub use shared::{HandlerFunction, HandlerInvocation, InvitationWaiter, Runtime, State};
