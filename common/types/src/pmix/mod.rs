//! The types and constants of the PMIx Standard.

pub mod alloc_check;
mod data_type;
mod decoding;
mod encoded;
mod error_kind;
mod info;
pub mod keys;
mod nesting;
mod proc;
mod scope;
mod status;
mod table;
mod typed;
mod value;

pub use bstr::BString;
pub use data_type::DataType;
pub use encoded::{Borrowed, Encoded, ValueLimitError};
pub use error_kind::ErrorKind;
pub use info::Info;
pub use nesting::{MAX_NESTING, nested};
pub use proc::{Proc, Rank};
pub use scope::{Range, Scope};
pub use status::Status;
pub use value::Value;

/// The maximum length in bytes of the name of a namespace or a group.
pub const MAX_NAME_LEN: usize = 255;

/// The maximum length in bytes of a key.
pub const MAX_KEY_LEN: usize = 511;
