//! `libpmix.so.2`: the PMIx C interface to wireup. It converts types and holds no PMIx logic.
//! The types themselves are in `wireup_abi`.
//!
//! | Module | Holds |
//! |---|---|
//! | `calls` | The calls that reach the client. |
//! | `server` | The calls of resource managers and tools, which reach the `host` crate. |
//! | `support` | The functions behind the headers' macros, which work without `PMIx_Init`. |
//! | `unsupported` | The functions that are exported but not supported. |
//! | `boundary`, `reserve` | Converting a panic or an allocation failure to a status. |
//! | `preload` | What runs when the library is loaded. |
//! | `signature_check` | A compile-time check against the signatures in `wireup_abi`. |
//!
//! # Safety
//!
//! Every exported function has one precondition, called "the caller's contract" in the `SAFETY`
//! comments: each pointer is NULL or points to the type that the PMIx headers declare, and an array
//! has as many items as its count parameter says. Everything else is checked.

#![allow(unsafe_code, reason = "this crate is the C boundary")]
#![allow(non_snake_case, reason = "the PMIx Standard fixes the exported names")]

mod boundary;
mod calls;
mod preload;
mod reserve;
mod server;
mod signature_check;
mod support;
mod unsupported;

use wireup_abi::{heap, types};

type Result<T = ()> = std::result::Result<T, wireup_types::Status>;
