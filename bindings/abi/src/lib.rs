//! PMIx's C structures, for `libpmix.so.2` and for the Python module that calls it.
//!
//! | Module | Holds |
//! |---|---|
//! | [`boundary`] | Safe types for C's pointers, and the guards that catch panics. |
//! | [`callbacks`], [`signatures`] | The C types of callbacks and functions. |
//! | [`heap`] | Memory from `malloc`, which either side may free. |
//! | [`types`] | C's structures. Each frees what it owns when dropped, and converts to a `Value`. |

#![allow(unsafe_code, reason = "this crate is the C boundary")]

pub mod boundary;
pub mod callbacks;
pub mod heap;
#[allow(missing_docs, reason = "the PMIx headers document the upcalls")]
pub mod module;
pub mod signatures;
#[allow(missing_docs, reason = "the PMIx headers document the fields")]
pub mod types;

/// A directive for `PMIx_Init` and the matching `PMIx_Finalize` that hides this reference from
/// `PMIx_Initialized`.
///
/// Open MPI skips its own `PMIx_Init` if `PMIx_Initialized` returns true, and then fails because it
/// lacks its process name. With this directive the Python module can initialize before Open MPI.
pub const UNLISTED: &str = "wireup.unlisted";

type Result<T = ()> = std::result::Result<T, wireup_types::Status>;
