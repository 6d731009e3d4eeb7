//! The client's protocol logic, with no I/O, clock or thread.
//!
//! Each module has one struct with private fields. Its methods take what they read, and return what
//! the caller must send, raise or complete. A type parameter stands for a continuation or a handler
//! function, which the struct stores and returns but never calls.

pub mod agent_monitor;
pub mod barriers;
pub mod collective;
pub mod construct;
pub mod groups;
pub mod handler_chain;
pub mod handlers;
pub mod invitations;
pub mod local_store;
pub mod requests;
pub mod staged_puts;
pub mod tasks;
