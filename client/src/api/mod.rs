//! The methods of [`Client`], in one module per family of PMIx calls.
//!
//! A method validates its arguments, asks the [protocol logic](crate::protocol) what to send, and
//! passes that to the [runtime](crate::runtime) with a continuation that completes its `Pending`.

mod callbacks;
mod client;
mod connect;
mod convenience;
mod debugger;
mod events;
mod fence;
mod get;
mod group;
mod lifecycle;
mod put;
mod service;
mod topology;

pub use client::Client;
pub use events::Notification;
pub use group::{Group, GroupBuilder};
pub use service::{App, HeartbeatMonitor, Query, ToolClient, query_library};
