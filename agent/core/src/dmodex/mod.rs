//! Direct modex: fetches a value that no collective has delivered from the node of its owner.
//!
//! The owner's node defers a query until the key is committed, the owner terminates or the wait is
//! over. A Get without a directive also ends if the owner is blocked in a collective that waits for
//! the caller. The owner's node reports such a collective once a second, and the caller's node
//! cancels the query after two reports in a row of a collective that the caller has not entered.

mod client;
mod server;

pub(crate) use client::DmodexClient;
pub(crate) use server::{CommittedValues, DmodexServer};
