//! The PMIx client, in safe Rust. With it, the processes of a parallel job exchange values,
//! synchronize and form groups.
//!
//! ```
//! use wireup_client::Client;
//!
//! // Under `wireup run` this is `Client::connect()`.
//! let client = Client::alone()?;
//! client.share("address", "10.0.0.1:4000")?;
//! client.exchange()?.wait()?;
//! let next = client.peer((client.rank() + 1) % client.size());
//! let address: String = client.get_as(&next, "address")?;
//! assert_eq!(address, "10.0.0.1:4000");
//!
//! let group = client.group("solvers").survive_losses().construct()?.wait()?;
//! group.barrier()?.wait()?;
//! group.destruct()?.wait()?;
//! client.finalize()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Waiting
//!
//! A call that may have to wait checks its arguments, starts, and returns a [`Pending`]: wait for
//! it, give it a callback, or await it on any executor.
//!
//! ```
//! # let client = wireup_client::Client::alone()?;
//! let (sender, receiver) = std::sync::mpsc::channel();
//! client.barrier()?.then(move |result| sender.send(result).unwrap());
//! receiver.recv()??;
//!
//! pollster::block_on(async {
//!     let rows = client.group("rows").construct()?;
//!     let columns = client.group("columns").construct()?;
//!     rows.await?.destruct()?.await?;
//!     columns.await?.destruct()?.await
//! })?;
//! # client.finalize()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Values and errors
//!
//! A [`Value`] is made from a Rust type with `into`, and read as one with `try_into` or
//! [`Client::get_as`]. An error is a [`Status`], PMIx's own code; match on its
//! [`kind`](Status::kind).
//!
//! Each PMIx call is also available with its directives as a slice of [`Info`]:
//!
//! ```
//! use wireup_client::{ErrorKind, Info, keys};
//!
//! # let client = wireup_client::Client::alone()?;
//! match client.fence(&[client.job()], &[Info::new(keys::TIMEOUT, 10)])?.wait() {
//!     Ok(()) => println!("all ranks arrived"),
//!     Err(status) if status.kind() == ErrorKind::MemberLost => println!("some ranks are lost"),
//!     Err(status) => return Err(status.into()),
//! }
//! # client.finalize()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each module uses only those before it in this order:
//
// | Module | Contents |
// |---|---|
// | `error`, `directives`, `procs`, `logging` | Arguments, results and the log. |
// | `protocol` | Each protocol's state and decisions, with no I/O, clock or thread. |
// | `resolve`, `reserved` | Names and reserved keys. |
// | `connection` | The pipes to the agent, or a singleton's loopback. |
// | `runtime` | The lock, polling, shared-memory barriers and the progress thread. |
// | `pending` | The result of a call in flight. |
// | `api` | The methods of `Client`. |
mod api;
mod connection;
mod directives;
mod error;
mod logging;
mod pending;
mod procs;
mod protocol;
mod qualified;
mod reserved;
mod resolve;
mod runtime;

pub use api::{
    App, Client, Group, GroupBuilder, HeartbeatMonitor, Notification, Query, ToolClient,
    query_library,
};
pub use error::{ConnectError, Result};
pub use pending::Pending;
pub use procs::{Membership, Procs};
pub use protocol::handlers::HandlerId;
pub use wireup_protocol::{client::Event, service::Published};
#[doc(hidden)]
pub use wireup_sys::ForkHandler;
pub use wireup_topology as topology;
pub use wireup_types::{
    BString, Borrowed, DataType, Encoded, ErrorKind, Info, Proc, Range, Rank, Scope, Status,
    TrafficCounters, Value, keys,
};
