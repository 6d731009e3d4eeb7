//! The `PMIx_Group_*` calls.

mod builder;
mod construct;
mod destruct;
mod handle;
mod invite;
mod leave;

pub use builder::GroupBuilder;
pub use handle::Group;
