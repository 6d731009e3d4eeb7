//! Writes the [store](wireup_protocol::store): the node's key-value store, which ranks map read-only.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `writer` | The [`Store`], which combines the next four. |
//! | `heap` | Allocates shared memory, and reuses it once no rank reads it. |
//! | `index` | The entries that are stored one by one. |
//! | `blocks` | The blocks that collectives have delivered. |
//! | `node_maps` | The node of each rank, by which a search finds its blocks. |
//! | `commit_log` | What local ranks have committed for other nodes. |
//! | `selection` | The entries that one collective sends. |
//! | `retention` | Drops the entries of ended namespaces. |

mod blocks;
mod commit_log;
mod heap;
mod index;
mod node_maps;
mod retention;
mod selection;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use commit_log::{CommitLog, CommitLogs};
pub(crate) use retention::EndedNamespaces;
pub(crate) use selection::Selection;
pub use writer::{Store, StoreExtent};

const IS_MAPPED: &str = "the writer has mapped all that it wrote";
